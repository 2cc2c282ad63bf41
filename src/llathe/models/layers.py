"""The layers that families share, built from a checkpoint's tensors with their shapes checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from llathe.errors import ModelError, RequestError
from llathe.formats.checkpoint import Checkpoint
from llathe.formats.fields import Fields
from llathe.formats.tensor import Floats, Tensor
from llathe.graph import (
    Activation,
    Attention,
    Embed,
    GatedLinear,
    Linear,
    Node,
    Norm,
    Rotary,
    SoftCap,
)


class Transformer:
    """Builds graph nodes from a checkpoint. `settings` are the family's GGUF keys."""

    def __init__(self, checkpoint: Checkpoint, family: str, context: int | None) -> None:
        self.checkpoint = checkpoint
        self.settings = settings = Fields(checkpoint.metadata, str(checkpoint.path), f"{family}.")
        self.notes: list[str] = []
        self._used: set[str] = set()

        self.depth = settings.integer("block_count")
        self.width = settings.integer("embedding_length")
        self.heads = settings.integer("attention.head_count")
        self.kv_heads = settings.integer("attention.head_count_kv", self.heads)
        usual_size = self.width // self.heads
        self.head_size = settings.integer("attention.key_length", usual_size, most=4096)
        if settings.integer("attention.value_length", self.head_size) != self.head_size:
            settings.refuse("attention.value_length", f"{self.head_size}, as for keys")
        self.has_experts = settings.integer("expert_count", 0, least=0) > 0
        if not settings.flag("attention.causal", True):
            raise ModelError(f"{checkpoint.path} is an encoder: it does not generate text")

        trained = settings.integer("context_length")
        self.context = trained if context is None else context
        if type(self.context) is not int or not 0 < self.context < 2**31:
            raise RequestError(f"context must be a whole number from 1 to 2**31, not {context!r}")
        if self.context > trained:
            self.notes.append(f"a context of {context} is past the model's own {trained}")

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def unused(self) -> list[str]:
        """The names of the tensors that no layer has asked for."""
        return [name for name in self.checkpoint.tensors if name not in self._used]

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor `name`, which must have `shape`; None stands for any size."""
        if not self.has(name):
            raise ModelError(f"{self.checkpoint.path} lacks tensor {name}")
        tensor = self.checkpoint.tensors[name]
        if len(shape) != len(tensor.shape) or any(
            size not in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True)
        ):
            expected = ", ".join(str(size or "any") for size in shape)
            raise ModelError(
                f"{self.checkpoint.path}: tensor {name} has shape {list(tensor.shape)}, "
                f"but the model's hyperparameters call for [{expected}]"
            )
        self._used.add(name)
        return tensor

    def vector(self, name: str, size: int) -> Floats:
        values: Floats = self.tensor(name, size).floats()[0]
        return values

    def bias(self, name: str, size: int) -> Floats | None:
        return self.vector(f"{name}.bias", size) if self.has(f"{name}.bias") else None

    def blocks(self) -> Iterator["Block"]:
        return (Block(self, index) for index in range(self.depth))

    def embed(self, scale: float = 1.0) -> Node:
        """The token embeddings [rows, width], times `scale`."""
        return Embed(self.tensor("token_embd.weight", None, self.width), scale)

    def rms_norm(self, x: Node, name: str, size: int | None = None) -> Node:
        """RMSNorm of whole rows or, with `size`, of each head of that size."""
        epsilon = self.settings.number("attention.layer_norm_rms_epsilon")
        return Norm(x, self.vector(f"{name}.weight", size or x.width), epsilon)

    def layer_norm(self, x: Node, name: str) -> Node:
        epsilon = self.settings.number("attention.layer_norm_epsilon")
        weight = self.vector(f"{name}.weight", x.width)
        return Norm(x, weight, epsilon, self.bias(name, x.width), centered=True)

    def linear(
        self, x: Node, name: str, width: int | None = None, activation: Activation | None = None
    ) -> Node:
        weight = self.tensor(f"{name}.weight", width, x.width)
        return Linear(x, weight, self.bias(name, weight.rows), activation)

    def logits(self, x: Node, soft_cap: float = 0) -> Node:
        """The LM head [rows, vocabulary]: the output matrix, or else the tied embeddings."""
        vocabulary = self.tensor("token_embd.weight", None, self.width).rows
        name = "output.weight" if self.has("output.weight") else "token_embd.weight"
        y = Linear(x, self.tensor(name, vocabulary, x.width), self.bias("output", vocabulary))
        return SoftCap(y, soft_cap) if soft_cap else y


@dataclass(frozen=True)
class Block:
    """One decoder layer of `model`. Its methods take tensor names without `blk.N.`."""

    model: Transformer
    index: int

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
    ) -> Node:
        """Self-attention with its QKV and output projections: [rows, width] to [rows, width]."""
        model, size = self.model, self.model.head_size
        queries, keys, values = self._project(x)
        if qk_norm:
            queries = model.rms_norm(queries, self.named("attn_q_norm"), size)
            keys = model.rms_norm(keys, self.named("attn_k_norm"), size)
        scale = model.settings.number("attention.scale", scale or size**-0.5)
        scores = model.vector(self.named("attn_sinks.weight"), model.heads) if sinks else None
        y = Attention(queries, keys, values, size, scale, rotary, window, soft_cap or None, scores)
        return model.linear(y, self.named("attn_output"), model.width)

    def mlp(self, x: Node, activation: Activation) -> Node:
        """down(activation(up(x)))."""
        hidden = self.model.linear(x, self.named("ffn_up"), activation=activation)
        return self.model.linear(hidden, self.named("ffn_down"), self.model.width)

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

    def _project(self, x: Node) -> list[Node]:
        """Queries, keys and values, from three matrices or from one fused QKV matrix."""
        model, fused = self.model, self.named("attn_qkv")
        heads = {"attn_q": model.heads, "attn_k": model.kv_heads, "attn_v": model.kv_heads}
        widths = {self.named(name): count * model.head_size for name, count in heads.items()}
        if not model.has(f"{fused}.weight"):
            return [model.linear(x, name, width) for name, width in widths.items()]
        weight = model.tensor(f"{fused}.weight", sum(widths.values()), x.width)
        bias = model.bias(fused, weight.rows)
        return [
            Linear(x, weight.slice_rows(start, stop), None if bias is None else bias[start:stop])
            for start, stop in pairwise([0, *accumulate(widths.values())])
        ]

    def named(self, name: str) -> str:
        return f"blk.{self.index}.{name}"
