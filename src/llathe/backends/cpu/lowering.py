"""Lowers a graph to stages, fusing norms into a matmul's input and residuals into its store."""

import re
from collections.abc import Hashable, Mapping

import numpy as np

from llathe.backends.cpu.kernels import attention, packing, rows
from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.cache import HeadPage
from llathe.backends.cpu.launchers import Attend, ByRow, MatmulPlan, Multiply, RotateAndCache
from llathe.backends.cpu.stages import (
    UNLIMITED,
    Argument,
    Buffer,
    CacheLayer,
    Launcher,
    Rows,
    Stage,
    Weights,
)
from llathe.backends.cpu.weights import Packing
from llathe.backends.program import Settings
from llathe.formats.tensor import Floats, Tensor
from llathe.graph import (
    Add,
    Attention,
    Embed,
    GatedLinear,
    Graph,
    Linear,
    Node,
    Norm,
    SelectRows,
    SoftCap,
)
from llathe.jit import Kernel, Tier


class Lowering:
    """`stages` compute `logits`, with a KV cache whose pages take `page_bytes`."""

    def __init__(self, graph: Graph, settings: Settings, tier: Tier) -> None:
        self._graph, self._settings, self._tier = graph, settings, tier
        self._layers: dict[Attention, CacheLayer] = {}
        self.page_bytes = 0
        for layer in graph.attentions:
            self._layers[layer] = CacheLayer(self.page_bytes)
            self.page_bytes += layer.kv_heads * HeadPage(settings.kv, layer.head_size).bytes

        self.stages: list[Stage] = []
        self._buffers: dict[Node, Buffer] = {}
        self._prepared: dict[tuple[Node, Activations], Buffer] = {}
        for node in graph.nodes:
            # What may fuse is left to its users, which lower it by itself only if they must.
            if not (graph.feeds_only_matmuls(node) or graph.feeds_only_a_sum(node)):
                self._buffer(node)
        self.logits = self._buffer(graph.logits)

    def _buffer(self, node: Node) -> Buffer:
        if node not in self._buffers:
            self._buffers[node] = self._lower(node)
        return self._buffers[node]

    def _lower(self, node: Node) -> Buffer:
        match node:
            case Embed():
                shape = Packing.of_tensor(self._tier, node.table)
                constants = {"layout": shape.layout, "blocks": shape.blocks, "scale": node.scale}
                variant = packing.embed.specialize(self._tier, **constants)
                launcher = ByRow(
                    variant, "tokens", "tokens" if node.index == "token" else "positions"
                )
                return self._emit(
                    "embed", launcher, _rows_of(node, "tokens"), panels=Weights(node.table)
                )
            case Norm():
                norm, parameters = _normalization(node)
                arguments: dict[str, Argument] = {
                    "x": self._buffer(node.x),
                    "parameters": parameters,
                }
                return self._by_row(rows.normalize, node, arguments, norm=norm)
            case Linear():
                return self._linear(node)
            case GatedLinear():
                return self._gated(node)
            case Attention():
                return self._attention(node)
            case Add():
                if fused := self._graph.as_residual(node):
                    return self._linear(fused[0], residual=self._buffer(fused[1]))
                terms = {"left": self._buffer(node.left), "right": self._buffer(node.right)}
                return self._by_row(rows.combine, node, terms, multiply=False)
            case SoftCap():
                return self._by_row(rows.soft_cap, node, {"x": self._buffer(node.x)}, cap=node.cap)
            case SelectRows():
                variant = rows.gather.specialize(self._tier, width=node.width)
                launcher, out = ByRow(variant, "outputs", "outputs"), _rows_of(node, "outputs")
                return self._emit("select_rows", launcher, out, x=self._buffer(node.x))
        raise NotImplementedError(type(node).__name__)

    def _emit(self, name: str, launcher: Launcher, out: Buffer, **arguments: Argument) -> Buffer:
        self.stages.append(Stage(name, launcher, {**arguments, "out": out}))
        return out

    def _by_row(
        self, kernel: Kernel, node: Node, arguments: Mapping[str, Argument], **constants: Hashable
    ) -> Buffer:
        domain = next(value.rows for value in arguments.values() if isinstance(value, Buffer))
        launcher = ByRow(kernel.specialize(self._tier, width=node.width, **constants), domain)
        return self._emit(kernel.function.__name__, launcher, _rows_of(node, domain), **arguments)

    def _linear(self, node: Linear, residual: Buffer | None = None) -> Buffer:
        shape = Packing.of_tensor(self._tier, node.weight)
        streams = (Weights(node.weight), Weights(node.weight, shape.bytes // 2))
        bias = 0 if node.bias is None else _padded(node.bias, rows.stride_of(node.width))
        return self._multiply(node, shape, streams, shape.panels // 2, bias, residual or 0)

    def _gated(self, node: GatedLinear) -> Buffer:
        if node.gate.type != node.up.type:
            gate = self._linear(Linear(node.x, node.gate, activation=node.activation))
            factors = {"left": gate, "right": self._linear(Linear(node.x, node.up))}
            return self._by_row(rows.combine, node, factors, multiply=True)
        shape = Packing.of_tensor(self._tier, node.gate)
        return self._multiply(node, shape, (Weights(node.gate), Weights(node.up)), shape.panels)

    def _multiply(
        self,
        node: Linear | GatedLinear,
        shape: Packing,
        streams: tuple[Weights, Weights],
        pairs: int,
        bias: Argument = 0,
        residual: Argument = 0,
    ) -> Buffer:
        plan = MatmulPlan.of(self._tier, shape, self._settings.compute)
        x, gated = self._prepare(node.x, plan), isinstance(node, GatedLinear)
        return self._emit(
            _role(streams[0].tensor) + ("_up" if gated else ""),
            Multiply(plan, x.rows, pairs, node.activation, gated),
            _rows_of(node, x.rows),
            activations=x,
            first=streams[0],
            second=streams[1],
            pairs=pairs,
            slices=plan.slices,
            bias=bias,
            residual=residual,
            stride=rows.stride_of(node.width),
        )

    def _prepare(self, node: Node, plan: MatmulPlan) -> Buffer:
        """`node` as a matmul's input, made once for all the matmuls that take it in this form."""
        activations = plan.arithmetic.activations
        if (node, activations) not in self._prepared:
            source, norm, parameters = node, None, None
            if isinstance(node, Norm) and self._graph.feeds_only_matmuls(node):
                source, (norm, parameters) = node.x, _normalization(node)
            x = self._buffer(source)
            self._prepared[node, activations] = self._emit(
                "norm_prepare" if norm else "prepare",
                ByRow(plan.preparer(node.width, norm), x.rows),
                Buffer(plan.token_bytes, x.rows),
                x=x,
                parameters=0 if parameters is None else parameters,
            )
        return self._prepared[node, activations]

    def _attention(self, node: Attention) -> Buffer:
        page = HeadPage(self._settings.kv, node.head_size)
        heads = attention.Heads(node.kv_heads, node.heads // node.kv_heads, page, node.soft_cap)
        rotation = attention.Rotation(0, False)
        if node.rotary:
            rotation = attention.Rotation(len(node.rotary.frequencies), node.rotary.interleaved)
        cache: dict[str, Argument] = {"cache": self._layers[node], "page_bytes": self.page_bytes}
        variant = attention.rotate_and_cache.specialize(
            self._tier, heads=heads, rotation=rotation, scale=node.scale
        )
        queries = self._emit(
            "rope_cache",
            RotateAndCache(variant, node.kv_heads),
            _rows_of(node, "tokens"),
            table=node.rotary or 0,
            **{name: self._buffer(source) for name, source in node.inputs.items()},
            **cache,
        )
        window, out = min(node.window or UNLIMITED, UNLIMITED), _rows_of(node, "tokens")
        attend, merge = (
            Attend(kernel.specialize(self._tier, heads=heads), heads, window)
            for kernel in (attention.attend, attention.merge_pages)
        )
        self._emit("attention", attend, out, queries=queries, window=window, **cache)
        return self._emit("attention_merge", merge, out)


def _rows_of(node: Node, domain: Rows) -> Buffer:
    return Buffer(4 * rows.stride_of(node.width), domain)


def _normalization(node: Norm) -> tuple[rows.Normalization, Floats]:
    parameters = [node.weight] if node.bias is None else [node.weight, node.bias]
    norm = rows.Normalization(len(node.weight), node.epsilon, node.centered, node.bias is not None)
    return norm, np.array(parameters, np.float32)


def _padded(values: Floats, size: int) -> Floats:
    return np.pad(values.astype(np.float32), (0, size - len(values)))


def _role(tensor: Tensor) -> str:
    """A name that the same matrix of every layer shares: `attn_q` for `blk.3.attn_q.weight`."""
    name = re.sub(r"^blk\.\d+\.|\.weight", "", tensor.name)
    return "output" if name == "token_embd" else name
