"""From a graph to stages, with its weights uploaded on the way.

Queries, keys and values come from one matrix, and so do a gate and what it gates. Biases,
activations and residuals fuse into a matmul's store, and an RMS norm fuses into its load.
"""

from collections import defaultdict
from itertools import accumulate
from typing import Any

import numpy as np
import wgpu

from llathe.backends.gpu.device import Device
from llathe.backends.gpu.memory import Activations, Buffer, CacheLayer, Columns, head_page_bytes
from llathe.backends.gpu.shader import (
    ACTIVATIONS,
    PAGE_SIZE,
    PANEL,
    ROW_THREADS,
    Section,
    Shader,
    ceil_div,
)
from llathe.backends.gpu.stages import Attend, ByRow, CopyPages, Multiply, Stage
from llathe.backends.gpu.step import Heads
from llathe.backends.gpu.weights import Matrix, MatrixPart
from llathe.backends.program import Settings
from llathe.errors import ModelError
from llathe.formats.tensor import Floats
from llathe.graph import (
    Activation,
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

UNLIMITED = 2**31


class Lowering:
    """`stages` compute `logits`. `activations` has one of those that share each buffer."""

    def __init__(self, graph: Graph, settings: Settings, device: Device) -> None:
        self._graph, self._kv, self._device = graph, settings.kv, device
        self._int8 = settings.compute == "int8"
        self.rotaries = list(dict.fromkeys(n.rotary for n in graph.attentions if n.rotary))
        self.kinds = list(dict.fromkeys(map(_heads_of, graph.attentions)))
        self.layers: list[CacheLayer] = []
        self.turned, self.partials = Buffer(device, "queries"), Buffer(device, "attention")
        self.prepared = Buffer(device, "a matmul's input")
        self._nothing = Columns(Activations(Section.TOKENS, 0, Buffer(device, "nothing")))

        self.stages: list[Stage] = []
        self._results: dict[Node, Columns] = {}
        self._matrices: dict[Matrix, list[MatrixPart]] = {}
        self._fused_norms: dict[Node, dict[str, Any]] = {}
        for node in graph.nodes:
            # Such a matmul is left to the sum, which lowers it by itself only if it must.
            if not graph.feeds_only_a_sum(node):
                self._result(node)
        self.logits = self._result(graph.logits).of
        self.stages[:0] = [CopyPages("copy_pages", Section.TOKENS, {}, x) for x in self.layers]
        self.activations = self._share_buffers()
        del self._graph, self._results, self._matrices, self._fused_norms  # They hold files open.

    def _result(self, node: Node) -> Columns:
        if node not in self._results:
            self._results[node] = self._lower(node)
        return self._results[node]

    def _lower(self, node: Node) -> Columns:
        match node:
            case Embed():
                return self._embed(node)
            case Norm():
                return self._norm(node)
            case Linear():
                return self._stacked(node)
            case GatedLinear():
                return self._gated(node)
            case Attention():
                return self._attention(node)
            case Add():
                if fused := self._graph.as_residual(node):
                    return self._linear(fused[0], residual=self._result(fused[1]))
                left, right = self._result(node.left), self._result(node.right)
                return self._by_float("add", node, left, other=right)
            case SoftCap():
                return self._by_float("soft_cap", node, self._result(node.x), cap=node.cap)
            case SelectRows():
                return self._by_float("select_rows", node, self._result(node.x))
        raise NotImplementedError(type(node).__name__)

    def _by_float(self, operator: str, node: Node, x: Columns, **arguments: Any) -> Columns:
        rows = Section.OUTPUTS if isinstance(node, SelectRows) else x.of.rows
        out, shader = Columns(Activations(rows, node.width)), Shader.of("rows", operator=operator)
        arguments |= {"x": x, "out": out, "width": node.width}
        workgroups = ceil_div(node.width, ROW_THREADS)
        self.stages.append(ByRow(operator, rows, arguments, shader, workgroups))
        return out

    def _embed(self, node: Embed) -> Columns:
        out = Columns(Activations(Section.TOKENS, node.width))
        indices = Section.TOKENS if node.index == "token" else Section.POSITIONS
        shader = Shader.of("embed", type=node.table.type)
        for part in self._parts(Matrix((node.table,))):
            arguments = part._asdict() | {"out": out, "indices": indices, "scale": node.scale}
            workgroups = ceil_div(8 * part.runs, ROW_THREADS)
            self.stages.append(ByRow("embed", Section.TOKENS, arguments, shader, workgroups))
        return out

    def _norm(self, node: Norm) -> Columns:
        x, size = self._result(node.x), len(node.weight)
        if self._graph.feeds_only_matmuls(node) and not node.centered and node.bias is None:
            gain = self._upload(_padded(node.weight))
            self._fused_norms[node] = {
                "gain": gain,
                "inverse_width": 1 / size,
                "epsilon": node.epsilon,
            }
            return x
        pair = (node.weight, np.zeros(size) if node.bias is None else node.bias)
        gain = self._upload(np.stack([_padded(each).reshape(-1, 4) for each in pair], 1))
        out = Columns(Activations(x.of.rows, node.width))
        arguments = {"x": x, "out": out, "gain": gain, "norm_size": size, "epsilon": node.epsilon}
        shader = Shader.of("norm", centered=node.centered, biased=node.bias is not None)
        self.stages.append(ByRow("norm", x.of.rows, arguments, shader, node.width // size))
        return out

    def _stacked(self, node: Linear) -> Columns:
        """Together with the other plain matrices of its type that take the same input."""
        stack = [
            user
            for user in self._graph.users[node.x]
            if isinstance(user, Linear)
            and user.weight.type == node.weight.type
            and not (user.activation or user.width % PANEL or self._graph.feeds_only_a_sum(user))
        ]
        if node not in stack:
            return self._linear(node)
        biases = [np.zeros(n.width, np.float32) if n.bias is None else n.bias for n in stack]
        bias = None if all(n.bias is None for n in stack) else np.concatenate(biases)
        out = self._multiply(node.x, Matrix(tuple(n.weight for n in stack)), bias=bias)
        starts = accumulate((n.width for n in stack), initial=0)
        self._results |= {n: Columns(out.of, s) for n, s in zip(stack, starts, strict=False)}
        return self._results[node]

    def _linear(self, node: Linear, residual: Columns | None = None) -> Columns:
        return self._multiply(node.x, Matrix((node.weight,)), node.activation, node.bias, residual)

    def _gated(self, node: GatedLinear) -> Columns:
        if node.gate.type == node.up.type:
            return self._multiply(node.x, Matrix((node.gate, node.up), gated=True), node.activation)
        gate = self._multiply(node.x, Matrix((node.gate,)), node.activation)
        up = self._multiply(node.x, Matrix((node.up,)))
        return self._by_float("multiply", node, gate, other=up)

    def _multiply(
        self,
        source: Node,
        matrix: Matrix,
        activation: Activation | None = None,
        bias: Floats | None = None,
        residual: Columns | None = None,
    ) -> Columns:
        x, width = self._result(source), matrix.rows // (2 if matrix.gated else 1)
        out = Columns(Activations(x.of.rows, width))
        arguments = self._fused_norms.get(source, {"inverse_width": 0, "epsilon": 0}) | {
            "prepared": self.prepared,
            "x": x,
            "out": out,
            "residual": residual or self._nothing,
            "tokens": x.of.rows,
            "width": width,
            "bias": self._nothing if bias is None else self._upload(_padded(bias)),
            "biased": bias is not None,
            "activation": ACTIVATIONS.index(activation),
            "gated": matrix.gated,
        }
        int8 = self._int8 and matrix.type.quantized
        for part in self._parts(matrix):
            self.stages.append(Multiply(matrix.role, x.of.rows, arguments, matrix.type, part, int8))
        return out

    def _attention(self, node: Attention) -> Columns:
        heads, rotary = _heads_of(node), node.rotary
        if heads.chunks > PAGE_SIZE:
            raise ModelError(f"the GPU takes heads of up to {8 * PAGE_SIZE}, not {heads.size}")
        layer = CacheLayer(self._device, heads.kv_heads, head_page_bytes(self._kv, heads.size))
        self.layers.append(layer)
        out = Columns(Activations(Section.TOKENS, node.width))
        arguments = {name: self._result(source) for name, source in node.inputs.items()} | {
            "out": out,
            "turned": self.turned,
            "partials": self.partials,
            "kv_heads": heads.kv_heads,
            "group": heads.group,
            "head_size": heads.size,
            "window": heads.window,
            "scale": node.scale,
            "soft_cap": node.soft_cap or 0,
            "angles": len(Section) + self.rotaries.index(rotary) if rotary else 0,
            "pairs": len(rotary.frequencies) if rotary else 0,
            "interleaved": bool(rotary and rotary.interleaved),
        }
        section = len(Section) + len(self.rotaries) + 2 * self.kinds.index(heads)
        self.stages.append(
            Attend("attention", Section.TOKENS, arguments, heads, self._kv, layer, section)
        )
        return out

    def _parts(self, matrix: Matrix) -> list[MatrixPart]:
        """Tied embeddings are uploaded once."""
        if matrix not in self._matrices:
            self._matrices[matrix] = matrix.upload(self._device)
        return self._matrices[matrix]

    def _upload(self, values: Floats) -> wgpu.GPUBuffer:
        buffer = self._device.allocate(values.nbytes, "a vector of weights")
        self._device.write(buffer, 0, values)
        return buffer

    def _share_buffers(self) -> list[Activations]:
        """Give each stage's result a buffer of its shape whose last reader has run."""
        touched = [
            list(dict.fromkeys(x.of for x in stage.arguments.values() if isinstance(x, Columns)))
            for stage in self.stages
        ]
        last_use = {x: index for index, xs in enumerate(touched) for x in xs}
        free: dict[tuple[Section, int], list[Buffer | None]] = defaultdict(list)
        owners = []
        for index, xs in enumerate(touched):
            for x in xs:
                if not x.buffer and (spare := free[x.rows, x.width]):
                    x.buffer = spare.pop()
                elif not x.buffer:
                    x.buffer = Buffer(self._device, "activations")
                    owners.append(x)
            for x in xs:
                if last_use[x] == index:
                    free[x.rows, x.width].append(x.buffer)
        return owners


def _heads_of(node: Attention) -> Heads:
    window = min(node.window or UNLIMITED, UNLIMITED)
    return Heads(node.kv_heads, node.heads // node.kv_heads, node.head_size, window)


def _padded(values: Any) -> Floats:
    return np.pad(np.asarray(values, np.float32), (0, -len(values) % 32))
