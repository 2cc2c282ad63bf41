"""Lowers the operators whose weights are stacks of matrices: experts, and one for each head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from llathe.backends.cpu.calls import Argument, ByteBuffer, Call, Weights
from llathe.backends.cpu.kernels import routing, rows
from llathe.backends.cpu.kernels.grouped_matmul import Group
from llathe.backends.cpu.kernels.rows import stride_of
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.backends.cpu.launchers import ByRow, GroupedMatmul, Matmul, MatmulBlocking, Once
from llathe.backends.cpu.weights import Packing
from llathe.formats.stacks import pad_each
from llathe.formats.tensor import Floats, Tensor
from llathe.frozen import Frozen
from llathe.graph import Cost, Experts, Gate, HeadLinear, Linear, Rows
from llathe.jit import Tier
from llathe.plan import Buffer, Stage, tensor_role

MOST_ROUTER_PARTS = 16


class Stack(Frozen):
    """A tensor [matrices, rows, columns]. `packing` and `blocking` are those of one matrix."""

    tensor: Tensor
    packing: Packing
    blocking: MatmulBlocking
    bias: Floats | None

    @classmethod
    def of(cls, tier: Tier, compute: str, tensor: Tensor, bias: Floats | None = None) -> "Stack":
        packing = Packing.of(tier, LAYOUTS[tensor.type.name], *tensor.shape[1:])
        return cls(tensor, packing, MatmulBlocking.of(tier, packing, compute), bias)

    @property
    def padded_rows(self) -> int:
        return self.packing.panels * self.packing.panel_rows

    def padded_bias(self) -> Floats:
        count, height, _ = self.tensor.shape
        bias = np.zeros((count, self.padded_rows), np.float32)
        bias[:, :height] = 0 if self.bias is None else self.bias
        return bias


def router_parts(node: Linear, blocking: MatmulBlocking) -> int:
    """How many threads share each of a router's sums, for all batches and numbers of threads.

    Its few panels would leave most cores idle while every expert waits for them.
    """
    if node.activation or node.scale != 1:
        return 1
    return max(n for n in range(1, MOST_ROUTER_PARTS + 1) if blocking.slices % n == 0)


def lower_router(
    stage: Stage, node: Linear, shape: Packing, blocking: MatmulBlocking, x: Buffer
) -> Iterator[Call]:
    """A split-K matmul of the prepared input `x`, and the sum of its parts."""
    parts, kind, stride = router_parts(node, blocking), stage.out.rows, stride_of(node.width)
    pairs, each = shape.panels // 2 * parts, replace(blocking, slices=blocking.slices // parts)
    sums = Buffer(kind, 2 * pairs * shape.panel_rows)
    second = Weights(node.weight, shape.second_stream(node.width))
    arguments: dict[str, Argument] = {"activations": x, "pairs": pairs, "slices": each.slices}
    arguments |= {"first": Weights(node.weight), "second": second}
    arguments |= {"stride": stride_of(sums.width), "out": sums}
    yield Call(stage.name, Matmul(each, kind, pairs, parts=parts), arguments, node.cost)
    bias = np.zeros(stride, np.float32)
    bias[: node.width] = 0 if node.bias is None else node.bias
    sizes = {"panels": shape.panels, "parts": parts, "stride": stride}
    launcher = ByRow(routing.sum_parts.specialize(blocking.tier, **sizes), kind)
    yield Call("sum_parts", launcher, {"x": sums, "bias": bias, "out": stage.out})


def lower_experts(
    stage: Stage, node: Experts, stacks: Sequence[Stack], prepared: Sequence[Buffer]
) -> Iterator[Call]:
    """`stacks` are any gate, up and down. `prepared` has the inputs of all but the last."""
    (*inward, down), used, kind = stacks, node.router.used, stage.out.rows
    tier = down.blocking.tier
    chosen, slots, weights = (ByteBuffer(kind, size * used) for size in (8, 8, 4))
    groups = ByteBuffer(kind, Group.list_bytes(used))

    def for_slots(width: int) -> Buffer:
        return Buffer(kind, used * stride_of(width))

    def multiply(sides: Sequence[Stack], x: Buffer, out: Buffer, gate: Gate | None = None) -> Call:
        call = _multiply(sides, kind, used, gate, groups=groups, activations=x, out=out)
        return replace(call, item_count=groups)

    def scatter(stack: Stack, x: Buffer, out: Buffer) -> Call:
        blocking = stack.blocking
        variant = routing.scatter.specialize(tier, used=used, slice_bytes=blocking.slice_bytes)
        arguments: dict[str, Argument] = {"x": x, "slots": slots, "slices": blocking.slices}
        arguments["out"] = out
        return Call("scatter", ByRow(variant, kind), arguments)

    rule, bias = routing.Routing.of(node.router, node.count), node.router.bias
    bias = np.zeros(node.count, np.float32) if bias is None else bias.astype(np.float32)
    arguments: dict[str, Argument] = {"logits": stage.inputs["logits"], "bias": bias}
    scales = np.ones(node.count) if node.router.expert_scales is None else node.router.expert_scales
    arguments["scales"] = (node.router.scale * scales).astype(np.float32)
    arguments |= {"chosen": chosen, "weights": weights}
    launcher = ByRow(routing.route.specialize(tier, rule=rule), kind)
    yield Call("route", launcher, arguments, outputs=("chosen", "weights"))
    launcher = Once(routing.sort_by_expert.specialize(tier, experts=node.count), kind, per_row=used)
    arguments = {"chosen": chosen, "slots": slots, "groups": groups}
    yield Call("sort_by_expert", launcher, arguments, outputs=("slots", "groups"))

    hidden = for_slots(node.hidden)
    inputs = [ByteBuffer(kind, used * x.width) for x in prepared]
    yield scatter(inward[0], prepared[0], inputs[0])
    if inward[0].tensor.type == node.up.type:
        yield multiply(inward, inputs[0], hidden, node.activation)
    else:
        (gate, up), left, right = inward, for_slots(node.hidden), for_slots(node.hidden)
        yield scatter(up, prepared[1], inputs[1])
        yield multiply([gate], inputs[0], left)
        yield multiply([up], inputs[1], right)
        variant = rows.apply_gate.specialize(tier, width=node.hidden, activation=node.activation)
        arguments = {"gate": left, "up": right, "out": hidden}
        yield Call("gate", ByRow(variant, kind, per_row=used), arguments)

    x, results = ByteBuffer(kind, used * down.blocking.token_bytes), for_slots(node.width)
    launcher = ByRow(down.blocking.preparer(node.hidden), kind, per_row=used)
    yield Call("prepare", launcher, {"x": hidden, "out": x})
    yield multiply([down], x, results)
    variant = routing.sum_experts.specialize(tier, used=used, width=node.width)
    launcher = ByRow(variant, kind, divisible=used * node.width)
    arguments = {"x": results, "slots": slots, "weights": weights}
    arguments |= {"residual": stage.inputs.get("residual", 0), "out": stage.out}
    yield Call("sum_experts", launcher, arguments)


def lower_head_linear(stage: Stage, node: HeadLinear, stack: Stack) -> Iterator[Call]:
    (heads, height, columns), kind, blocking = node.weight.shape, stage.out.rows, stack.blocking
    x = ByteBuffer(kind, heads * blocking.token_bytes)
    launcher = ByRow(blocking.preparer(columns, heads=heads), kind, per_row=heads)
    yield Call("prepare", launcher, {"x": stage.inputs["x"], "out": x})
    out = stage.out if height == stack.padded_rows else Buffer(kind, heads * stack.padded_rows)
    yield _multiply([stack], kind, heads, None, activations=x, out=out)
    if out is not stage.out:
        sizes = {"heads": heads, "sizes": (height, 0), "pitch": stack.padded_rows}
        variant = rows.concatenate.specialize(blocking.tier, **sizes)
        yield Call("concatenate", ByRow(variant, kind), {"left": out, "out": stage.out})


def _multiply(
    sides: Sequence[Stack], kind: Rows, per_row: int, activation: Gate | None, **buffers: Buffer
) -> Call:
    """The grouped matmul of one stack, or of a gate and its `up`. Without `groups`, by heads."""
    gated = len(sides) == 2
    first, packing, blocking = sides[0], sides[0].packing, sides[0].blocking
    (count, height, columns), routed = first.tensor.shape, "groups" in buffers
    tensors = [pad_each(side.tensor, side.padded_rows) for side in sides]
    pairs = packing.panels * len(sides) // 2
    biased = any(side.bias is not None for side in sides)
    arguments: dict[str, Argument] = {
        "first": Weights(tensors[0]),
        "second": Weights(tensors[-1], 0 if gated else packing.bytes // 2),
        "matrix_bytes": packing.bytes,
        "pairs": pairs,
        "slices": blocking.slices,
        "slice_bytes": blocking.slice_bytes,
        "bias": np.hstack([side.padded_bias() for side in sides]) if biased else 0,
        "stride": stride_of(height if routed else buffers["out"].width),
    }
    each = Matmul(blocking, kind, pairs, activation, gated)
    size = sum(side.tensor.nbytes for side in sides)
    return Call(
        tensor_role(first.tensor) + "_up" * gated,
        GroupedMatmul(each, count, per_row, routed),
        arguments | buffers,
        Cost(size // count if routed else size, len(sides) * per_row * height * columns),
        items_per_count=pairs,
    )
