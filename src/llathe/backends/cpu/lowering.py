"""Says which kernels run each kind of stage on the CPU, and with what arguments."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from llathe.backends.cpu.calls import Argument, CacheLayer, Call, Launcher, MatmulInput, Weights
from llathe.backends.cpu.kernels import attention, packing, rows
from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.cache import HeadPage
from llathe.backends.cpu.launchers import Attend, ByRow, Matmul, MatmulBlocking, RotateAndCache
from llathe.backends.cpu.weights import Packing
from llathe.backends.program import Settings
from llathe.formats.tensor import Floats
from llathe.graph import (
    Add,
    Attention,
    Cache,
    Embed,
    GatedLinear,
    Graph,
    Linear,
    Multiply,
    Norm,
    SelectRows,
    SoftCap,
)
from llathe.jit import Kernel, Tier
from llathe.plan import AttentionShape, Buffer, Stage, plan


class Lowering:
    """`calls` compute `logits`. `page_bytes` has the size of a page in each cache that is used."""

    def __init__(self, graph: Graph, settings: Settings, tier: Tier) -> None:
        self._settings, self._tier = settings, tier
        self.page_bytes: dict[Cache, int] = {}
        self._layers: dict[Attention, CacheLayer] = {}
        for node in graph.attentions:
            cache, head = node.state.cache, HeadPage(settings.kv, node.head_size)
            self._layers[node] = layer = CacheLayer(cache, self.page_bytes.get(cache, 0))
            self.page_bytes[cache] = layer.offset + node.kv_heads * head.bytes

        self.calls: list[Call] = []
        self._matmul_inputs: dict[tuple[Buffer, Norm | None, Activations], Buffer] = {}
        for stage in plan(graph):
            self._lower(stage)
        self.logits = stage.out

    def _lower(self, stage: Stage) -> None:
        match node := stage.node:
            case Embed():
                shape = Packing.of_tensor(self._tier, node.table)
                constants = {"layout": shape.layout, "blocks": shape.blocks, "scale": node.scale}
                variant = packing.embed.specialize(self._tier, **constants)
                launcher = ByRow(
                    variant, "tokens", "tokens" if node.index == "token" else "positions"
                )
                self._call(stage, launcher, panels=Weights(node.table))
            case Norm():
                norm, parameters = _normalization(node)
                launcher = self._by_row(stage, rows.normalize, norm=norm)
                self._call(stage, launcher, parameters=parameters, **stage.inputs)
            case Linear() | GatedLinear():
                self._matmul(stage, node)
            case Attention():
                self._attention(stage, node)
            case Add() | Multiply():
                launcher = self._by_row(stage, rows.combine, multiply=isinstance(node, Multiply))
                self._call(stage, launcher, **stage.inputs)
            case SoftCap():
                self._call(stage, self._by_row(stage, rows.soft_cap, cap=node.cap), **stage.inputs)
            case SelectRows():
                launcher = replace(self._by_row(stage, rows.gather), indices="outputs")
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

    def _matmul(self, stage: Stage, node: Linear | GatedLinear) -> None:
        """The kernel reads two streams of weights: gate and up, or a matrix's two halves."""
        shape, stride = Packing.of_tensor(self._tier, node.matrices[0]), rows.stride_of(node.width)
        bias: Argument = 0
        if isinstance(node, GatedLinear):
            second, pairs = Weights(node.up), shape.panels
        else:
            second, pairs = Weights(node.weight, shape.bytes // 2), shape.panels // 2
            if node.bias is not None:
                bias = np.pad(node.bias.astype(np.float32), (0, stride - node.width))
        blocking = MatmulBlocking.of(self._tier, shape, self._settings.compute)
        self._call(
            stage,
            Matmul(blocking, stage.out.rows, pairs, node.activation, isinstance(node, GatedLinear)),
            activations=self._matmul_input(stage.inputs["x"], stage.norm, blocking),
            first=Weights(node.matrices[0]),
            second=second,
            pairs=pairs,
            slices=blocking.slices,
            bias=bias,
            residual=stage.inputs.get("residual", 0),
            stride=stride,
        )

    def _matmul_input(self, x: Buffer, norm: Norm | None, blocking: MatmulBlocking) -> Buffer:
        """`x` as a matmul's input, made once for all the matmuls that take it in this form."""
        key = (x, norm, blocking.arithmetic.activations)
        if key not in self._matmul_inputs:
            self._matmul_inputs[key] = out = MatmulInput(x.rows, blocking.token_bytes)
            normalization, parameters = _normalization(norm) if norm else (None, 0)
            launcher = ByRow(blocking.preparer(x.width, normalization), x.rows)
            arguments: dict[str, Argument] = {"x": x, "parameters": parameters, "out": out}
            self.calls.append(Call("norm_prepare" if norm else "prepare", launcher, arguments))
        return self._matmul_inputs[key]

    def _attention(self, stage: Stage, node: Attention) -> None:
        shape, page = AttentionShape.of(node), HeadPage(self._settings.kv, node.head_size)
        heads = attention.Heads(shape.kv_heads, shape.group, page, node.soft_cap)
        rotation = attention.Rotation(0, False)
        if node.rotary:
            rotation = attention.Rotation(len(node.rotary.frequencies), node.rotary.interleaved)
        layer: dict[str, Argument] = {"cache": self._layers[node]}
        layer["page_bytes"] = self.page_bytes[shape.cache]
        variant = attention.rotate_and_cache.specialize(
            self._tier, heads=heads, rotation=rotation, scale=node.scale
        )
        queries = Buffer("tokens", node.width)
        arguments = {"table": node.rotary or 0, **stage.inputs, **layer, "out": queries}
        self.calls.append(
            Call("rope_cache", RotateAndCache(variant, shape.kv_heads, shape.cache), arguments)
        )
        attend, merge = (
            Attend(kernel.specialize(self._tier, heads=heads), heads, shape)
            for kernel in (attention.attend, attention.merge_pages)
        )
        self._call(stage, attend, queries=queries, window=shape.window, **layer)
        self.calls.append(Call("attention_merge", merge, {"out": stage.out}))


def _normalization(node: Norm) -> tuple[rows.Normalization, Floats]:
    parameters = [node.weight] if node.bias is None else [node.weight, node.bias]
    norm = rows.Normalization(len(node.weight), node.epsilon, node.centered, node.bias is not None)
    return norm, np.array(parameters, np.float32)
