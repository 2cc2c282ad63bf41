"""Row-wise kernels: norms, activation quantization and elementwise operators. An item is a row."""

import math
from collections.abc import Callable, Iterator
from typing import assert_never

from llathe.backends.cpu.kernels.activations import Activations
from llathe.frozen import Frozen
from llathe.graph import Gate
from llathe.graph.experts import GATE_LIMIT, GATE_SLOPE
from llathe.jit import (
    Pointer,
    Value,
    Variable,
    Work,
    clamp,
    constant,
    exact_gelu,
    f32,
    i64,
    kernel,
    loop,
    minimum,
    multiply_add,
    select,
    sigmoid,
    spans,
    square_root,
    tanh,
    u8,
)

WIDE = 32
"""Floats in one iteration: several registers, so that a sum is not one chain of latencies."""
ROW_UNIT = 64
"""A pair of the widest tier's panels."""


def stride_of(width: int) -> int:
    """The row stride in floats. Matmuls write whole panels, so rows end in unused padding."""
    return math.ceil(width / ROW_UNIT) * ROW_UNIT


def row_parts(work: Work, parts: Value, units: int) -> Iterator[tuple[Value, Value, Value]]:
    """(row, first unit, last unit + 1) for items that are each one of a row's `parts`."""
    for item in work.items():
        yield item // parts, item % parts * units // parts, (item % parts + 1) * units // parts


def activate(activation: Gate | None, x: Value) -> Value:
    match activation:
        case None:
            return x
        case "silu":
            return x * sigmoid(x)
        case "gelu":
            # (1 + tanh(y)) / 2 is sigmoid(2 y).
            return x * sigmoid(2 * math.sqrt(2 / math.pi) * x * multiply_add(x * x, 0.044715, 1))
        case "exact_gelu":
            return exact_gelu(x)
        case "tanh":
            return tanh(x)
        case "sigmoid":
            return sigmoid(x)
        case "relu_squared":
            return select(x < 0, 0, x * x)
        case "clamped":
            x = minimum(GATE_LIMIT, x)
            return x * sigmoid(GATE_SLOPE * x)
        case _:
            assert_never(activation)


def gated_product(activation: Gate | None, gate: Value, up: Value) -> Value:
    if activation == "clamped":
        up = clamp(up, -GATE_LIMIT, GATE_LIMIT) + 1
    return activate(activation, gate) * up


class Normalization(Frozen):
    """RMSNorm over `size` columns, or LayerNorm if `centered`. Its weight spans `groups` such."""

    size: int
    epsilon: float
    centered: bool
    biased: bool
    groups: int = 1

    def apply(self, x: Pointer, parameters: Pointer, out: Pointer) -> None:
        """`parameters` is the weight and, if `biased`, the bias: f32 [2, groups * size]."""
        weight, bias = (parameters.view(f32, self.groups * self.size)[i] for i in range(2))
        mean = self._mean(x, lambda value: value) if self.centered else constant(f32, 0)
        variance = self._mean(x, lambda value: (value - mean) * (value - mean))
        scale = 1 / square_root(variance + self.epsilon)
        for column, lanes in spans(self.size, WIDE):
            y = (x[column].load(lanes) - mean) * scale * weight[column].load(lanes)
            out[column].store(y + bias[column].load(lanes) if self.biased else y)

    def _mean(self, x: Pointer, term: Callable[[Value], Value]) -> Value:
        total = Variable(constant(f32[WIDE], 0))
        for column, lanes in spans(self.size, WIDE):
            total.value += term(x[column].load(lanes)).padded(WIDE)
        return total.value.sum() / self.size


@kernel
def normalize(
    work: Work, x: Pointer, parameters: Pointer, out: Pointer, *, width: int, norm: Normalization
) -> None:
    x, out = x.view(f32, stride_of(width)), out.view(f32, stride_of(width))
    for row in work.items():
        for column in loop(0, width, norm.size):
            own = parameters.view(f32)[column % (norm.groups * norm.size)]
            norm.apply(x[row, column], own, out[row, column])


@kernel
def prepare(
    work: Work,
    rows: Value,
    parts: Value,
    x: Pointer,
    parameters: Pointer,
    out: Pointer,
    *,
    width: int,
    norm: Normalization | None,
    activations: Activations,
    slice_blocks: int,
    heads: int,
) -> None:
    """Normalize, if there is a norm, and encode as `activations` [slice, rows, slice_blocks].

    A token of `x` has `heads` times `width` columns. The `rows` go head by head. An item is one of
    a row's `parts`.
    """
    blocks = math.ceil(width / activations.size)
    padding = blocks * activations.size - width
    out = out.view(u8, rows, slice_blocks, activations.bytes)
    copy = work.scratch(f32, width + padding if norm or padding else 0)
    peaks = work.scratch(f32, blocks // slice_blocks, slice_blocks)
    if padding:
        copy[width].store(constant(f32[padding], 0))
    for row, first, stop in row_parts(work, parts, blocks // slice_blocks):
        token, head = (row % (rows // heads), row // (rows // heads)) if heads > 1 else (row, 0)
        source = x.view(f32, stride_of(heads * width))[token, head * width]
        if norm:
            norm.apply(source, parameters, copy)
        elif padding:
            for column, lanes in spans(width, WIDE):
                copy[column].store(source[column].load(lanes))
        values = (copy if norm or padding else source).view(f32, slice_blocks, activations.size)
        next_row = source[stride_of(heads * width)].view(f32, slice_blocks, activations.size)
        # A block is two long chains of latencies. In loops of their own, many blocks' overlap.
        for piece in loop(first, stop) if activations.quantized else ():
            for block in loop(slice_blocks):
                next_row[piece, block].prefetch(4 * activations.size)
                peaks[piece, block].store(activations.peak(values[piece, block]))
        for piece in loop(first, stop):
            for block in loop(slice_blocks):
                out[piece, row + 1, block].prefetch(activations.bytes, write=True)
                peak = peaks[piece, block].load()
                activations.encode(values[piece, block], peak, out[piece, row, block])


@kernel
def combine(
    work: Work, left: Pointer, right: Pointer, out: Pointer, *, width: int, multiply: bool
) -> None:
    """The elementwise sum or product of two rows, for when it cannot fuse into a matmul."""
    left, right, out = (array.view(f32, stride_of(width)) for array in (left, right, out))
    for row in work.items():
        for column, lanes in spans(width, WIDE):
            a, b = left[row, column].load(lanes), right[row, column].load(lanes)
            out[row, column].store(a * b if multiply else a + b)


@kernel
def apply_gate(
    work: Work, gate: Pointer, up: Pointer, out: Pointer, *, width: int, activation: Gate
) -> None:
    """A gated MLP's product, for when its two matrices differ in type and so cannot fuse."""
    gate, up, out = (array.view(f32, stride_of(width)) for array in (gate, up, out))
    for row in work.items():
        for column, lanes in spans(width, WIDE):
            a, b = gate[row, column].load(lanes), up[row, column].load(lanes)
            out[row, column].store(gated_product(activation, a, b))


@kernel
def concatenate(
    work: Work,
    left: Pointer,
    right: Pointer,
    out: Pointer,
    *,
    heads: int,
    sizes: tuple[int, int],
    pitch: int,
) -> None:
    """Join each head's `sizes` columns. In `left`, heads start `pitch` columns apart."""
    pieces = ((left, pitch, sizes[0], 0), (right, sizes[1], sizes[1], sizes[0]))
    for row in work.items():
        for head in loop(heads):
            target = out.view(f32, stride_of(heads * sum(sizes)))[row, head * sum(sizes)]
            for x, step, size, offset in pieces:
                source = x.view(f32, stride_of(heads * step))[row, head * step]
                for column, lanes in spans(size, WIDE):
                    target[offset + column].store(source[column].load(lanes))


@kernel
def slice_columns(
    work: Work, x: Pointer, start: Value, scale: Pointer, out: Pointer, *, width: int, whole: int
) -> None:
    """out = scale * x[:, start : start + width], where `x` is `whole` columns wide."""
    x, out = x.view(f32, stride_of(whole)), out.view(f32, stride_of(width))
    for row in work.items():
        for column, lanes in spans(width, WIDE):
            out[row, column].store(x[row, start + column].load(lanes) * scale.view(f32).load())


@kernel
def scale_by_position(
    work: Work,
    indices: Pointer,
    x: Pointer,
    factors: Pointer,
    period: Value,
    last: Value,
    out: Pointer,
    *,
    width: int,
) -> None:
    """out[row] = x[row] * factors[min(indices[row] // period, last)]."""
    x, out = x.view(f32, stride_of(width)), out.view(f32, stride_of(width))
    for row in work.items():
        factor = factors.view(f32)[minimum(indices.view(i64)[row].load() // period, last)].load()
        for column, lanes in spans(width, WIDE):
            out[row, column].store(x[row, column].load(lanes) * factor)


@kernel
def soft_cap(work: Work, x: Pointer, out: Pointer, *, width: int, cap: float) -> None:
    """out = cap * tanh(x / cap)."""
    x, out = x.view(f32, stride_of(width)), out.view(f32, stride_of(width))
    for row in work.items():
        for column, lanes in spans(width, WIDE):
            out[row, column].store(cap * tanh(x[row, column].load(lanes) / cap))


@kernel
def gather(work: Work, indices: Pointer, x: Pointer, out: Pointer, *, width: int) -> None:
    """out[row] = x[indices[row]]."""
    x, out = x.view(f32, stride_of(width)), out.view(f32, stride_of(width))
    for row in work.items():
        source = x[indices.view(i64)[row].load()]
        for column, lanes in spans(width, WIDE):
            out[row, column].store(source[column].load(lanes))


@kernel
def mean(work: Work, indices: Pointer, x: Pointer, out: Pointer, *, width: int) -> None:
    """out[row] is the mean of x[indices[row, 0] : indices[row, 1]]."""
    x, out = x.view(f32, stride_of(width)), out.view(f32, stride_of(width))
    for row in work.items():
        first, stop = (indices.view(i64, 2)[row, side].load() for side in range(2))
        for column, lanes in spans(width, 2 * WIDE):
            total = Variable(constant(f32[lanes], 0))
            for source in loop(first, stop):
                total.value += x[source, column].load(lanes)
            out[row, column].store(total.value / (stop - first).to(f32))
