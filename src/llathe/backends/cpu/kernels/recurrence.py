"""The kernels with a recurrent state: a causal convolution, and the DeltaNet and Mamba-2 scans.

An item is one sequence's head. It takes the sequence's tokens in order, by one formula, so prompts
and decoding give the same bits. States are read from one slot and written to another as a part of
that work, and so a snapshot needs no copy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from llathe.backends.cpu.kernels.rows import WIDE, Normalization, activate, stride_of
from llathe.frozen import Frozen
from llathe.graph.recurrence import UNIT_NORM_EPSILON
from llathe.jit import (
    CACHE_LINE,
    LOG2_E,
    Pointer,
    Registers,
    Value,
    Variable,
    Work,
    constant,
    exp2,
    f32,
    i64,
    kernel,
    loop,
    minimum,
    multiply_add,
    sigmoid,
    softplus,
    spans,
    square_root,
    tier,
    u8,
)

BLOCK_TOKENS = 64
"""Tokens that pass over a strip of a state while it is in the L1 cache."""
PREFETCH_ROWS = 4
"""A head's columns of the next token are too far away for the processor to foresee."""
PREFETCH_BYTES = 2048
UNROLL = 4


class _Block(NamedTuple):
    """Up to BLOCK_TOKENS rows of a sequence, and a head's state before and after them."""

    first_row: Value
    rows: Value
    source: Pointer
    target: Pointer


def _blocks(
    work: Work, segments: Pointer, starts: Pointer, states: Pointer, heads: int, head_floats: int
) -> Iterator[tuple[Value, _Block]]:
    """Each item's head and blocks. `states` is [slots, heads, ?], and its slot -1 holds zeros.

    Sequence s has the `Segment`s from starts[s] to starts[s + 1].
    """
    starts = starts.view(i64)
    for item in work.items():
        sequence, head = item // heads, item % heads
        for index in loop(starts[sequence].load(), starts[sequence + 1].load()):
            first, rows, *slots = (segments.view(i64, 4)[index, n].load() for n in range(4))
            source, target = (states[slot].view(f32, head_floats)[head] for slot in slots)
            for done in loop(0, rows, BLOCK_TOKENS):
                current = Pointer.either(done == 0, source, target)
                yield (
                    head,
                    _Block(first + done, minimum(BLOCK_TOKENS, rows - done), current, target),
                )


class _Filter:
    """The causal convolution of one head's channels, which are runs of columns of these `sizes`."""

    def __init__(self, work: Work, sizes: Sequence[int], taps: int) -> None:
        self._sizes, self._width, self._taps = sizes, sum(sizes), taps
        self._inputs = work.scratch(f32, taps - 1 + BLOCK_TOKENS, self._width)

    def load(self, x: Pointer, columns: Sequence[Value], block: _Block) -> None:
        """Gather the block's inputs behind the state's earlier ones, and save the last as those."""
        history = (self._taps - 1) * self._width
        _copy(block.source, self._inputs.view(f32), history)
        for token in loop(block.rows):
            row, target = block.first_row + token, self._inputs[self._taps - 1 + token]
            for size, column in zip(self._sizes, columns, strict=True):
                _copy(x[row, column], target, size, upcoming=x[row + PREFETCH_ROWS, column])
                target = target[size]
        _copy(self._inputs[block.rows], block.target, history)

    def apply(
        self, token: Value, weights: Pointer, out: Pointer, finish: Callable[[Value], Value]
    ) -> None:
        """`weights` is [1 + taps, channels], with the bias first."""
        weights = weights.view(f32, self._width)
        for column, lanes in spans(self._width, WIDE):
            y = weights[0, column].load(lanes)
            for tap in range(self._taps):
                x = self._inputs[token + tap, column].load(lanes)
                y = multiply_add(x, weights[1 + tap, column].load(lanes), y)
            out[column].store(finish(y))


@kernel
def convolve(
    work: Work,
    segments: Pointer,
    segment_starts: Pointer,
    states: Pointer,
    slot_bytes: Value,
    x: Pointer,
    weights: Pointer,
    out: Pointer,
    *,
    width: int,
    size: int,
    taps: int,
) -> None:
    """A head is `size` channels, which divides the rows' stride."""
    x, out = x.view(f32, stride_of(width)), out.view(f32, stride_of(width))
    convolution, heads = _Filter(work, [size], taps), stride_of(width) // size
    slots = states.view(u8, slot_bytes)
    for head, block in _blocks(work, segments, segment_starts, slots, heads, (taps - 1) * size):
        convolution.load(x, [head * size], block)
        for token in loop(block.rows):
            own = weights.view(f32, (1 + taps) * size)[head]
            convolution.apply(token, own, out[block.first_row + token, head * size], lambda y: y)


class ScanShape(Frozen):
    """A Gated DeltaNet's sizes if it has a `norm`, and otherwise Mamba-2's."""

    channels: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    norm: Normalization | None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of a head's query, key and value."""
        return self.key_size, self.key_size, self.value_size

    @property
    def history(self) -> int:
        """The floats of a head's state that come before its matrix."""
        return (self.taps - 1) * sum(self.sizes)


@kernel
def scan(
    work: Work,
    segments: Pointer,
    segment_starts: Pointer,
    states: Pointer,
    slot_bytes: Value,
    x: Pointer,
    gate: Pointer,
    steps: Pointer,
    strengths: Pointer,
    columns: Pointer,
    weights: Pointer,
    numbers: Pointer,
    norm_weight: Pointer,
    out: Pointer,
    *,
    shape: ScanShape,
) -> None:
    """The convolution, the recurrence, the norm and the gate of a `Scan`.

    For each head, `columns` has where its query, key and value start in `x`, as i64, `weights` has
    their filter, and `numbers` has its decay rate, step bias and skip weight.
    """
    keys, values = shape.key_size, shape.value_size
    x, convolution = x.view(f32, stride_of(shape.channels)), _Filter(work, shape.sizes, shape.taps)
    gate, out = (array.view(f32, stride_of(shape.heads * values)) for array in (gate, out))
    steps, strengths = (array.view(f32, stride_of(shape.heads)) for array in (steps, strengths))
    tokens = _Tokens(
        work.scratch(f32, BLOCK_TOKENS, sum(shape.sizes)),
        work.scratch(f32, BLOCK_TOKENS, 2),
        work.scratch(f32, BLOCK_TOKENS, values),
    )
    sizes = shape.heads, shape.history + keys * values
    for head, block in _blocks(work, segments, segment_starts, states.view(u8, slot_bytes), *sizes):
        rate, bias, skip = (numbers.view(f32, 3)[head, n].load() for n in range(3))
        convolution.load(x, [columns.view(i64, 3)[head, n].load() for n in range(3)], block)
        own = weights.view(f32, (1 + shape.taps) * sum(shape.sizes))[head]
        for token in loop(block.rows):
            row, channels = block.first_row + token, tokens.channels[token]
            convolution.apply(token, own, channels, lambda y: activate("silu", y))
            step = softplus(steps[row, head].load() + bias)
            tokens.factors[token, 0].store(exp2(rate * step * LOG2_E))
            tokens.factors[token, 1].store(
                sigmoid(strengths[row, head].load()) if shape.norm else step
            )
            if shape.norm:
                _scale_to_length(channels, keys, keys**-0.5)
                _scale_to_length(channels[keys], keys, 1)
            for offset in range(0, values, CACHE_LINE // 4):
                gate[row, head * values + offset].prefetch()

        _recur(shape, block, tokens)

        for token in loop(block.rows):
            row, y = block.first_row + token, tokens.results[token]
            if shape.norm:
                shape.norm.apply(y, norm_weight, y)
            for column, lanes in spans(values, WIDE):
                result = y[column].load(lanes)
                if not shape.norm:
                    value = tokens.channels[token, 2 * keys + column].load(lanes)
                    result = multiply_add(value, skip, result)
                z = gate[row, head * values + column].load(lanes)
                out[row, head * values + column].store(result * activate("silu", z))


class _Tokens(NamedTuple):
    """A block's rows: the query, key and value; the decay and the update's factor; and y."""

    channels: Pointer
    factors: Pointer
    results: Pointer


def _recur(shape: ScanShape, block: _Block, tokens: _Tokens) -> None:
    """S's columns are independent, so it is kept as [strip, key_size, columns], and a strip takes
    all of the block's tokens before the next one starts.

    A token is one sweep of the strip, which updates it and multiplies it by the query and, for the
    delta rule, by the next token's key. Sums run down the rows, and so need no shuffles.
    """
    keys, delta = shape.key_size, shape.norm is not None
    # Either way, four chains of sums or more hide a multiply-add's latency.
    width = math.gcd(shape.value_size, tier().lanes * (2 if delta and tier().lanes > 4 else 4))
    sums = Registers()
    for strip in loop(shape.value_size // width):
        source, target = (
            state[shape.history].view(f32, keys, width)[strip]
            for state in (block.source, block.target)
        )

        def prefetch(row: Value, source: Pointer = source) -> None:
            for offset in range(0, 4 * width, CACHE_LINE):
                source[row].view(u8)[PREFETCH_BYTES + offset].prefetch()

        sums["key"] = constant(f32[width], 0)
        for row in _rows(keys) if delta else ():
            prefetch(row)
            key = tokens.channels[0, keys + row].load()
            sums["key"] = multiply_add(source[row].load(width), key, sums["key"])
        for token in loop(block.rows):
            own, following = (tokens.channels[minimum(token + n, block.rows - 1)] for n in range(2))
            decay, factor = (tokens.factors[token, n].load() for n in range(2))
            value = own[2 * keys + strip * width].load(width)
            update = factor * (multiply_add(sums["key"], -decay, value) if delta else value)
            before = Pointer.either(token == 0, source, target)
            sums["key"] = sums["query"] = constant(f32[width], 0)
            for row in _rows(keys):
                if not delta:
                    prefetch(row)
                state = multiply_add(
                    update, own[keys + row].load(), before[row].load(width) * decay
                )
                target[row].store(state)
                sums["query"] = multiply_add(state, own[row].load(), sums["query"])
                if delta:
                    sums["key"] = multiply_add(state, following[keys + row].load(), sums["key"])
            tokens.results[token, strip * width].store(sums["query"])


def _rows(count: int) -> Iterator[Value]:
    unroll = math.gcd(count, UNROLL)
    return (first + offset for first in loop(0, count, unroll) for offset in range(unroll))


def _scale_to_length(x: Pointer, size: int, length: float) -> None:
    squares = Variable(constant(f32[WIDE], 0))
    for column, lanes in spans(size, WIDE):
        value = x[column].load(lanes).padded(WIDE)
        squares.value = multiply_add(value, value, squares.value)
    scale = length / square_root(squares.value.sum() + UNIT_NORM_EPSILON)
    for column, lanes in spans(size, WIDE):
        x[column].store(x[column].load(lanes) * scale)


def _copy(source: Pointer, target: Pointer, count: int, upcoming: Pointer | None = None) -> None:
    for offset, lanes in spans(count, CACHE_LINE // 4):
        target[offset].store(source[offset].load(lanes))
        if upcoming:
            upcoming[offset].prefetch()
