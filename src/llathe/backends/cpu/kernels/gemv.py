"""The matmul of decoding (GEMV): a few tokens in one register tile, past which the weights stream.

It waits for memory, and a core draws more from several streams than from one: a quarter more from
two, and on Zen 3 up to a tenth more again from four.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain, product

from llathe.backends.cpu.kernels.arithmetic.base import Unpacked
from llathe.backends.cpu.kernels.layouts import FloatLayout, panel_rows
from llathe.backends.cpu.kernels.operands import Finish, Operands, clear_totals
from llathe.backends.cpu.kernels.prefetch import prefetching
from llathe.jit import Index, Pointer, Value, Work, f32, loop, tier, u8

PREFETCH_BYTES, WIDE_PREFETCH_BYTES = 1024, 2048
"""For each of two streams: memory's latency times what a core can draw is about 2 KiB. Tiers with
512-bit vectors mostly run on servers, whose memory is farther away."""
TURNS_PREFETCH_BYTES, FLOAT_TURNS_PREFETCH_BYTES = 2048, 256
"""For panels that take turns with 256-bit vectors, by the end of a turn. A slice of floats is so
long that its prefetches are far ahead for most of it in any case."""
FOUR_STREAM_PREFETCH_BYTES = 384, 512
"""The bounds for each of four streams, which is fetched one block ahead. Farther is slower than not
prefetching at all."""


def gemv(
    work: Work,
    operands: Operands,
    begin: Callable[[Value], None],
    finish: Finish,
    tokens: int,
    sides: int,
) -> None:
    """An item is `sides` panels of a pair, with which `begin` is called before they are read."""
    arithmetic = operands.arithmetic
    room = tokens + -tokens % arithmetic.token_unit
    totals = work.scratch(f32, 2, 2, room, panel_rows())

    def multiply(first: Value, count: int, apart: Index = 0) -> None:
        """`count` items at once."""
        for index in loop(count):
            begin(first + index * apart)
        clear_totals(totals, 2 * count * room)
        for piece in loop(operands.slices):
            if tokens <= 2 or sides == 1:
                pairs = [first + index * apart for index in range(count)]
                _together(operands, totals, room, pairs, sides, piece)
            else:
                _in_turns(operands, totals, room, first, piece)
        arithmetic.order_totals(totals, count * sides * room)
        for index in loop(count):
            for token in loop(tokens):
                own = totals[index, 0, token].view(f32, room * panel_rows())
                finish(token, first + index * apart, own)

    half: Index = 0
    # A tile has one input, and the pairs of a matrix that is split into parts have several.
    if tokens == 1 and sides == 2 and operands.parts == 1 and arithmetic.takes_two_pairs(tier()):
        half = (work.stop - work.start) // 2
        for pair in loop(work.start, work.start + half):
            multiply(pair, 2, apart=half)
    for pair in loop(work.start + 2 * half, work.stop):
        multiply(pair, 1)


def _together(
    operands: Operands, totals: Pointer, tokens: int, pairs: list[Value], sides: int, piece: Value
) -> None:
    """One or two tokens leave registers for all panels, and need them to hide latency.

    `totals` is [pairs, 2, tokens, panel rows].
    """
    cells = list(product(range(len(pairs)), range(sides)))
    panels = [operands.weights(side, pairs[index], piece) for index, side in cells]
    ahead, size = _prefetch_bytes(operands, streams=len(panels)), operands.block_bytes

    def groups(block: Value) -> list[Unpacked]:
        own = (prefetching(operands.unpack(p[block]), p[block, ahead], size) for p in panels)
        return list(chain.from_iterable(own))

    inputs = operands.input_slice(pairs[0], piece)
    operands.tile([totals[cell] for cell in cells], inputs, 0, tokens, groups, rolled=False)


def _in_turns(operands: Operands, totals: Pointer, tokens: int, pair: Value, piece: Value) -> None:
    """A pair's panels take turns, but both are prefetched all the while, each at half the pace."""
    ahead, size = _prefetch_bytes(operands, streams=2, in_turns=True), operands.block_bytes
    # The first is read in the first half of the time, and so needs a start of half a slice.
    leads = enumerate((ahead + operands.blocks * size // 2, ahead))
    streams = [operands.weights(side, pair, piece).view(u8)[lead] for side, lead in leads]

    def groups(side: Value, panel: Pointer, block: Value) -> list[Unpacked]:
        unpacked, done = operands.unpack(panel[block]), side * operands.blocks + block
        for stream in streams:
            unpacked = prefetching(unpacked, stream[done * (size // 2)], size // 2)
        return unpacked

    inputs = operands.input_slice(pair, piece)
    for side in loop(2):
        own = partial(groups, side, operands.weights(side, pair, piece))
        operands.tile([totals[0, side]], inputs, 0, tokens, own, rolled=False)


def _prefetch_bytes(operands: Operands, streams: int, *, in_turns: bool = False) -> int:
    """How far ahead of its reads each of so many streams of weights is prefetched."""
    if streams == 4:
        nearest, farthest = FOUR_STREAM_PREFETCH_BYTES
        return min(max(operands.block_bytes, nearest), farthest)
    if in_turns and tier().lanes == 8:
        floats = issubclass(operands.arithmetic.layout, FloatLayout)
        return FLOAT_TURNS_PREFETCH_BYTES if floats else TURNS_PREFETCH_BYTES
    return WIDE_PREFETCH_BYTES if tier().lanes >= 16 else PREFETCH_BYTES
