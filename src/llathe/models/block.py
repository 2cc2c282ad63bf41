"""One layer, with the attention and the MLPs that most families share."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from llathe.errors import ModelError
from llathe.formats.tensor import Floats
from llathe.frozen import Frozen
from llathe.graph import (
    Activation,
    Attention,
    BidirectionalAttention,
    GatedLinear,
    Linear,
    Multiply,
    Node,
    Rotary,
)
from llathe.models.projections import split_groups

if TYPE_CHECKING:
    from llathe.models.transformer import Transformer


class Block(Frozen):
    """One layer of `model`. Its methods take tensor names without `blk.N.`."""

    model: "Transformer"
    index: int

    def named(self, name: str) -> str:
        return f"blk.{self.index}.{name}"

    def has(self, name: str) -> bool:
        return self.model.has(self.named(name))

    def count(self, key: str, default: int | None = None) -> int:
        """A setting that is one number or a list of one for each layer. It may be 0."""
        if (counts := self.model.by_layer(key)) is None:
            return self.model.settings.integer(key, default, least=0)
        # A prediction head is past the list's end, and is like the fullest of the layers.
        return counts[self.index] if self.index < len(counts) else max(counts)

    @property
    def heads(self) -> int:
        return self.count("attention.head_count")

    @property
    def kv_heads(self) -> int:
        """0 in the layers of a hybrid that have no attention."""
        return self.count("attention.head_count_kv", self.heads)

    def finite(self, name: str, *shape: int) -> Floats:
        """A small tensor's rows, checked now because one NaN among them would spoil every token."""
        tensor = self.model.tensor(self.named(name), *shape)
        if not np.isfinite(values := tensor.floats()).all():
            path = self.model.checkpoint.path
            raise ModelError(f"{path} is damaged: tensor {tensor.name} holds NaN or infinity")
        return values

    def rms_norm(self, x: Node, name: str) -> Node:
        return self.model.rms_norm(x, self.named(name))

    def layer_norm(self, x: Node, name: str) -> Node:
        return self.model.layer_norm(x, self.named(name))

    def window(self, period: int = 0, size: int = 0) -> int | None:
        """This layer's sliding window in tokens, or None for full attention.

        Every `period`-th layer has no window. `period` and `size` are the family's defaults; the
        file may give others, or a flag for each layer.
        """
        settings, key = self.model.settings, "attention.sliding_window_pattern"
        if isinstance(settings.get(key, period), int):
            period = settings.integer(key, period, least=0)
            slides = not period or (self.index + 1) % period != 0
        else:
            slides = settings.array(key, (bool, int), self.model.depth)[self.index]
        size = settings.integer("attention.sliding_window", size, least=0)
        return size if slides and size else None

    def attention(
        self,
        x: Node,
        rotary: Rotary | None,
        *,
        window: int | None = None,
        qk_norm: bool = False,
        scale: float | None = None,
        soft_cap: float = 0,
        sinks: bool = False,
        gated: bool = False,
        adjust_queries: Callable[[Node], Node] | None = None,
    ) -> Node:
        """Self-attention with its QKV and output projections: [rows, width] to [rows, width].

        If `gated`, a gate follows each head's query, and its sigmoid multiplies the head's result.
        In an encoder, a `window` reaches half its size each way.
        """
        model, size = self.model, self.model.head_size
        if model.settings.integer("attention.value_length", size) != size:
            model.settings.refuse("attention.value_length", f"{size}, as for keys")
        queries: Node
        keys: Node
        queries, keys, values = projections = self._project(x, 2 if gated else 1)
        if gated:
            queries, gate = split_groups(projections[0], size, size)
        if qk_norm:
            queries = model.rms_norm(queries, self.named("attn_q_norm"), size)
            keys = model.rms_norm(keys, self.named("attn_k_norm"), size)
        if adjust_queries:
            queries = adjust_queries(queries)
        scale = model.settings.number("attention.scale", scale or size**-0.5)
        scores = model.vector(self.named("attn_sinks.weight"), self.heads) if sinks else None
        y: Node
        if model.causal:
            y = Attention(
                queries, keys, values, size, scale, rotary, window, soft_cap or None, scores
            )
        else:
            y = BidirectionalAttention(
                queries, keys, values, size, scale, rotary, window and window // 2
            )
        result = Multiply(y, replace(gate, activation="sigmoid")) if gated else y
        return model.linear(result, self.named("attn_output"), model.width)

    def mlp(self, x: Node, activation: Activation, *, suffix: str = "") -> Node:
        """down(activation(up(x))). `suffix` follows ffn_up and ffn_down in the tensors' names."""
        hidden = self.model.linear(x, self.named(f"ffn_up{suffix}"), activation=activation)
        return self.model.linear(hidden, self.named(f"ffn_down{suffix}"), self.model.width)

    def gated_mlp(
        self, x: Node, activation: Activation, *, fused: bool = False, suffix: str = ""
    ) -> Node:
        """down(activation(gate(x)) * up(x)). If `fused`, ffn_up holds the gate's rows first.

        `suffix` follows ffn_gate, ffn_up and ffn_down in the tensors' names.
        """
        model = self.model
        for name in map(self.named, (f"ffn_gate{suffix}.bias", f"ffn_up{suffix}.bias")):
            if model.has(name):
                raise ModelError(f"{model.checkpoint.path}: tensor {name} is not supported")
        up = model.tensor(self.named(f"ffn_up{suffix}.weight"), None, x.width)
        if fused:
            gate, up = up.slice_rows(0, up.rows // 2), up.slice_rows(up.rows // 2, up.rows)
        else:
            gate = model.tensor(self.named(f"ffn_gate{suffix}.weight"), *up.shape)
        hidden = GatedLinear(x, gate, up, activation)
        return model.linear(hidden, self.named(f"ffn_down{suffix}"), model.width)

    def _project(self, x: Node, query_parts: int = 1) -> list[Linear]:
        """Queries, keys and values, from three matrices or from one fused QKV matrix."""
        model, fused = self.model, self.named("attn_qkv")
        queries, keys = query_parts * self.heads, self.kv_heads
        if not queries or not keys:
            raise ModelError(
                f"{model.checkpoint.path}: layer {self.index} has attention, but no heads"
            )
        heads = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        widths = {self.named(name): count * model.head_size for name, count in heads.items()}
        if not model.has(f"{fused}.weight"):
            return [model.linear(x, name, width) for name, width in widths.items()]
        return model.fused_linear(x, fused, *widths.values())
