"""Says which kernels run each kind of stage on the CPU, and with what arguments."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

import numpy as np

from llathe.backends.cpu.calls import (
    Argument,
    ByteBuffer,
    CacheLayer,
    Call,
    Launcher,
    StateLayer,
    Weights,
)
from llathe.backends.cpu.kernels import attention, bidirectional, low_rank, packing, rows
from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.cache import HeadPage
from llathe.backends.cpu.launchers import (
    Attend,
    AttendBothWays,
    ByRow,
    Matmul,
    MatmulBlocking,
    RotateAndCache,
    Shrink,
)
from llathe.backends.cpu.low_rank import PackedUpdates
from llathe.backends.cpu.phases import in_phases
from llathe.backends.cpu.recurrence import lower_convolution, lower_scan, state_bytes
from llathe.backends.cpu.stacks import (
    Stack,
    lower_experts,
    lower_head_linear,
    lower_router,
    router_parts,
)
from llathe.backends.cpu.step import BatchArray
from llathe.backends.cpu.weights import Packing
from llathe.backends.program import Settings
from llathe.formats.tensor import Floats, Tensor
from llathe.graph import (
    Add,
    Attention,
    BidirectionalAttention,
    Cache,
    Concatenate,
    Convolution,
    Cost,
    Embed,
    Experts,
    GatedLinear,
    Graph,
    HeadLinear,
    Input,
    Linear,
    Multiply,
    Norm,
    Pool,
    Rotary,
    ScaleByPosition,
    Scan,
    SelectRows,
    SharedAttention,
    Slice,
    SoftCap,
)
from llathe.jit import Kernel, Tier
from llathe.plan import AttentionShape, Buffer, Stage, plan

_INDICES: dict[str, BatchArray] = {
    "token": "tokens",
    "position": "positions",
    "segment": "token_types",
}


class Lowering:
    """`calls`, grouped as `phases`, compute `logits`.

    `page_bytes` has the size of a page in each cache that is used,
    and `slot_bytes` is that of a sequence's recurrent state. `input` and `hidden` are the buffers
    of the graph's nodes of those names, if it has them.
    """

    def __init__(self, graph: Graph, settings: Settings, tier: Tier) -> None:
        self._settings, self._tier = settings, tier
        self._adapters = graph.adapters
        self.page_bytes: dict[Cache, int] = {}
        self._layers: dict[Attention, CacheLayer] = {}
        for node in graph.attentions:
            kind, head = node.state.cache, HeadPage.of(node, settings.kv)
            self._layers[node] = layer = CacheLayer(kind, self.page_bytes.get(kind, 0))
            self.page_bytes[kind] = layer.offset + node.kv_heads * head.bytes

        recurrent = [node for node in graph.nodes if isinstance(node, Convolution | Scan)]
        *offsets, self.slot_bytes = [0, *accumulate(map(state_bytes, recurrent))]
        layers = (StateLayer(offset, self.slot_bytes) for offset in offsets)
        self._states = dict(zip(recurrent, layers, strict=True))

        self.calls: list[Call] = []
        self._blocking = cache(partial(MatmulBlocking.of, tier, compute=settings.compute))
        self._matmul_inputs: dict[tuple[Buffer, Norm | None, Activations, int], Buffer] = {}
        stages = plan(graph)
        self._routers = {node.logits for node in graph.nodes if isinstance(node, Experts)}
        self._head_norms = _head_norms(stages, graph)
        for stage in stages:
            if stage.out not in self._head_norms:
                self._lower(stage)
        self.logits, self.phases = stage.out, in_phases(self.calls)
        self.calls = [call for phase in self.phases for call in phase]
        buffers: dict[object, Buffer] = {stage.node: stage.out for stage in stages}
        self.input, self.hidden = buffers.get(graph.input), buffers.get(graph.hidden)

    def _lower(self, stage: Stage) -> None:
        match node := stage.node:
            case Embed():
                shape = Packing.of_tensor(self._tier, node.table)
                constants = {"layout": shape.layout, "blocks": shape.blocks, "scale": node.scale}
                variant = packing.embed.specialize(self._tier, **constants)
                launcher = ByRow(variant, "tokens", _INDICES[node.index])
                self._call(stage, launcher, panels=Weights(node.table))
            case Input():
                pass  # The program writes it before the step.
            case Norm():
                norm, parameters = _normalization(node)
                launcher = self._by_row(stage, rows.normalize, norm=norm)
                self._call(stage, launcher, parameters=parameters, **stage.inputs)
            case Linear() | GatedLinear():
                self._matmul(stage, node)
            case HeadLinear():
                self.calls += lower_head_linear(stage, node, self._stack(node.weight))
            case Experts():
                stacks = list(map(self._stack, node.matrices, node.biases))
                x, sides = stage.inputs["x"], stacks[:-1]
                prepared = [self._matmul_input(x, stage.norm, side.blocking) for side in sides]
                self.calls += lower_experts(stage, node, stacks, prepared)
            case Attention():
                self._attention(stage, node)
            case SharedAttention():
                self._attention(stage, node.owner)
            case BidirectionalAttention():
                self._bidirectional_attention(stage, node)
            case Convolution():
                self.calls.append(lower_convolution(self._tier, stage, node, self._states[node]))
            case Scan():
                self.calls.append(lower_scan(self._tier, stage, node, self._states[node]))
            case Slice():
                launcher = self._by_row(stage, rows.slice_columns, whole=node.x.width)
                scale = np.array([node.scale], np.float32)
                self._call(stage, launcher, start=node.start, scale=scale, **stage.inputs)
            case Add() | Multiply():
                launcher = self._by_row(stage, rows.combine, multiply=isinstance(node, Multiply))
                self._call(stage, launcher, **stage.inputs)
            case SoftCap():
                self._call(stage, self._by_row(stage, rows.soft_cap, cap=node.cap), **stage.inputs)
            case Concatenate():
                sizes = node.left.width // node.heads, node.right.width // node.heads
                variant = rows.concatenate.specialize(
                    self._tier, heads=node.heads, sizes=sizes, pitch=sizes[0]
                )
                self._call(stage, ByRow(variant, stage.out.rows), **stage.inputs)
            case ScaleByPosition():
                launcher = replace(self._by_row(stage, rows.scale_by_position), indices="positions")
                factors, last = node.factors.astype(np.float32), len(node.factors) - 1
                self._call(
                    stage, launcher, factors=factors, period=node.period, last=last, **stage.inputs
                )
            case SelectRows():
                launcher = replace(self._by_row(stage, rows.gather), indices="outputs")
                self._call(stage, launcher, **stage.inputs)
            case Pool(kind="first"):
                launcher = replace(self._by_row(stage, rows.gather), indices="first_rows")
                self._call(stage, launcher, **stage.inputs)
            case Pool():
                launcher = replace(self._by_row(stage, rows.mean), indices="pooled")
                self._call(stage, launcher, **stage.inputs)
            case _:
                raise NotImplementedError(f"the CPU has no kernel for {stage.name}")

    def _call(self, stage: Stage, launcher: Launcher, **arguments: Argument) -> None:
        """Add the call that writes a stage's result."""
        self.calls.append(
            Call(stage.name, launcher, {**arguments, "out": stage.out}, stage.node.cost)
        )

    def _by_row(self, stage: Stage, kernel: Kernel, **constants: Hashable) -> ByRow:
        variant = kernel.specialize(self._tier, width=stage.out.width, **constants)
        return ByRow(variant, stage.out.rows)

    def _stack(self, tensor: Tensor, bias: Floats | None = None) -> Stack:
        return Stack.of(self._tier, self._settings.compute, tensor, bias)

    def _matmul(self, stage: Stage, node: Linear | GatedLinear) -> None:
        """The kernel reads two streams of weights: gate and up, or a matrix's two halves."""
        shape, stride = Packing.of_tensor(self._tier, node.matrices[0]), rows.stride_of(node.width)
        bias: Argument = 0
        if gated := isinstance(node, GatedLinear):
            second, pairs, scale = Weights(node.up), shape.panels, 1.0
        else:
            second, pairs = Weights(node.weight, shape.second_stream(node.width)), shape.panels // 2
            scale = node.scale
            if node.bias is not None:
                bias = np.pad(node.bias.astype(np.float32), (0, stride - node.width))
        blocking = self._blocking(shape)
        updates = PackedUpdates.of(node.matrices, shape.panels, shape.panel_rows)
        x = self._matmul_input(stage.inputs["x"], stage.norm, blocking)
        plain = node in self._routers and not updates and "residual" not in stage.inputs
        if plain and isinstance(node, Linear) and router_parts(node, blocking) > 1:
            self.calls += lower_router(stage, node, shape, blocking, x)
            return
        ranks = updates.shape if updates else None
        self._call(
            stage,
            Matmul(blocking, stage.out.rows, pairs, node.activation, gated, scale, ranks),
            activations=x,
            first=Weights(node.matrices[0]),
            second=second,
            pairs=pairs,
            slices=blocking.slices,
            bias=bias,
            residual=stage.inputs.get("residual", 0),
            stride=stride,
            shrunk=self._shrink(stage, updates) if updates else 0,
            ups=updates.ups if updates else 0,
        )

    def _shrink(self, stage: Stage, updates: PackedUpdates) -> Buffer:
        """The matmul's input in the ranks of its LoRA updates."""
        x, shape = stage.inputs["x"], updates.shape
        norm, parameters = _normalization(stage.norm) if stage.norm else (None, 0)
        variant = low_rank.shrink.specialize(self._tier, width=x.width, norm=norm, shape=shape)
        launcher = Shrink(variant, x.rows, updates.owners.size, self._adapters)
        out = Buffer(x.rows, shape.width)
        arguments: dict[str, Argument] = {"x": x, "parameters": parameters, "downs": updates.downs}
        arguments |= {"owners": updates.owners, "factors": updates.factors, "out": out}
        cost = Cost(updates.downs.nbytes, updates.downs.size)
        self.calls.append(Call("lora_shrink", launcher, arguments, cost))
        return out

    def _matmul_input(self, x: Buffer, norm: Norm | None, blocking: MatmulBlocking) -> Buffer:
        """`x` as a matmul's input, made once for all the matmuls that take it in this form."""
        key = (x, norm, blocking.arithmetic.activations, blocking.blocks)
        if key not in self._matmul_inputs:
            self._matmul_inputs[key] = out = ByteBuffer(x.rows, blocking.token_bytes)
            normalization, parameters = _normalization(norm) if norm else (None, 0)
            # Each part of a row would repeat its norm, or the copy that pads it.
            whole = norm is not None or x.width % blocking.arithmetic.layout.size
            variant = blocking.preparer(x.width, normalization)
            launcher = ByRow(variant, x.rows, divisible=0 if whole else x.width)
            arguments: dict[str, Argument] = {"x": x, "parameters": parameters, "out": out}
            self.calls.append(Call("norm_prepare" if norm else "prepare", launcher, arguments))
        return self._matmul_inputs[key]

    def _attention(self, stage: Stage, node: Attention) -> None:
        """`node` owns the cache, which the stage writes only if it is that same node's."""
        kind = stage.out.rows
        shape, page = AttentionShape.of(node), HeadPage.of(node, self._settings.kv)
        heads = attention.Heads(
            shape.kv_heads, shape.group, page, node.soft_cap, node.sinks is not None
        )
        rotation = _rotation(node.rotary)
        layer: dict[str, Argument] = {"cache": self._layers[node]}
        layer["page_bytes"] = self.page_bytes[shape.cache]
        queries = Buffer(kind, node.queries.width)
        arguments = {"table": node.rotary or 0, **stage.inputs, **layer, "out": queries}
        norms: list[rows.Normalization | None] = [None, None]
        for index, name in enumerate(("queries", "keys")):
            if name in stage.inputs and (fused := self._head_norms.get(stage.inputs[name])):
                norms[index], arguments[f"{name}_norm"] = _normalization(fused[0])
                arguments[name] = fused[1]
        variant = attention.rotate_and_cache.specialize(
            self._tier,
            heads=heads,
            rotation=rotation,
            scale=node.scale,
            caches=stage.node is node,
            norms=tuple(norms),
        )
        self.calls.append(
            Call(
                "rope_cache", RotateAndCache(variant, shape.kv_heads, shape.cache, kind), arguments
            )
        )
        attend, merge = (
            Attend(kernel.specialize(self._tier, heads=heads), heads, shape, kind)
            for kernel in (attention.attend, attention.merge_pages)
        )
        sinks: Argument = 0 if node.sinks is None else node.sinks.astype(np.float32)
        self._call(stage, attend, queries=queries, window=shape.window, sinks=sinks, **layer)
        self.calls.append(Call("attention_merge", merge, {"sinks": sinks, "out": stage.out}))

    def _bidirectional_attention(self, stage: Stage, node: BidirectionalAttention) -> None:
        inputs, size = dict(stage.inputs), node.head_size
        for name in ("queries", "keys") if node.rotary else ():
            x = inputs[name]
            inputs[name] = out = Buffer(x.rows, x.width)
            variant = bidirectional.rotate.specialize(
                self._tier, width=x.width, size=size, rotation=_rotation(node.rotary)
            )
            arguments: dict[str, Argument] = {"x": x, "table": node.rotary or 0, "out": out}
            self.calls.append(Call("rope", ByRow(variant, x.rows, "positions"), arguments))
        variant = bidirectional.attend_both_ways.specialize(
            self._tier,
            kv_heads=node.kv_heads,
            group=node.width // node.keys.width,
            size=size,
            scale=node.scale,
            reach=node.reach,
        )
        self._call(stage, AttendBothWays(variant, node.width // size), **inputs)


def _head_norms(stages: list[Stage], graph: Graph) -> dict[Buffer, tuple[Norm, Buffer]]:
    """The norms of queries' and keys' heads that RoPE can apply, with their inputs, by result."""
    readers = Counter(x for stage in stages for x in stage.inputs.values())
    sizes = {
        stage.inputs[name]: stage.node.head_size
        for stage in stages
        if isinstance(stage.node, Attention) and not stage.node.latent_size
        for name in ("queries", "keys")
    }
    return {
        stage.out: (node, stage.inputs["x"])
        for stage in stages
        if isinstance(node := stage.node, Norm) and node is not graph.hidden
        if readers[stage.out] == 1 and sizes.get(stage.out) == node.size == len(node.weight)
    }


def _rotation(rotary: Rotary | None) -> attention.Rotation:
    pairs, interleaved = (len(rotary.frequencies), rotary.interleaved) if rotary else (0, False)
    return attention.Rotation(pairs, interleaved)


def _normalization(node: Norm) -> tuple[rows.Normalization, Floats]:
    parameters = [node.weight] if node.bias is None else [node.weight, node.bias]
    norm = rows.Normalization(
        node.size, node.epsilon, node.centered, node.bias is not None, node.groups
    )
    return norm, np.array(parameters, np.float32)
