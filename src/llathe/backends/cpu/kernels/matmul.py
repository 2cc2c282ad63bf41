"""The matmul kernel: out [tokens, rows] = activations [tokens, columns] @ weights.T.

A panel is a run of interleaved weight rows. Panels are taken in pairs from two places: gate and up,
or the two halves of a matrix. A work item is a pair and a chunk of tokens or, where pairs are too
few for the threads, a panel.

A few tokens make one tile, which unpacks weights as they stream by: see `gemv`. With more, a slice
of a panel is unpacked once into the L1 cache, and all tokens run over that copy: see `gemm`.
"""

from collections.abc import Callable
from itertools import product

from llathe.backends.cpu.kernels.arithmetic.base import Arithmetic, TileShape
from llathe.backends.cpu.kernels.gemm import slice_gemm
from llathe.backends.cpu.kernels.gemv import gemv
from llathe.backends.cpu.kernels.layouts import GROUPS, panel_rows
from llathe.backends.cpu.kernels.low_rank import LowRank
from llathe.backends.cpu.kernels.operands import Finish, GemmSlice, Operands, clear_totals
from llathe.backends.cpu.kernels.rows import activate, gated_product
from llathe.graph import Gate
from llathe.jit import (
    Index,
    Pointer,
    Tier,
    Value,
    Variable,
    Work,
    clamp,
    f32,
    kernel,
    loop,
    minimum,
    repeat,
    select,
    u8,
    when,
)

SLICE_COLUMNS = 256
SLICE_BYTES = 2**14
"""A tile's slice, unpacked, fills at most half of a 32 KiB L1 cache."""
CHUNK_TOKENS = 192
"""A slice of this many tokens' activations, and their totals, stay in a 512 KiB L2 cache."""
SHORTEST_RUN, LONGEST_RUN = 4, 16
"""Pairs of panels that reuse a slice of activations while it is there. A short run keeps its totals
near. But the more slices there are, the farther away the cache that the next one comes from."""


def slice_blocks(tier: Tier, arithmetic: Arithmetic, blocks: int) -> int:
    """How many of a row's `blocks` make a slice."""
    panels = shape.panels if (shape := arithmetic.long_tile(tier)) else 1
    column_bytes = panels * GROUPS * tier.lanes * arithmetic.activations.type.bytes
    most = min(SLICE_COLUMNS, SLICE_BYTES // column_bytes) // arithmetic.layout.size
    return max(count for count in range(1, max(most, 1) + 1) if blocks % count == 0)


@kernel
def matmul(
    work: Work,
    rows: Value,
    input_rows: Value,
    chunks: Value,
    activations: Pointer,
    first: Pointer,
    second: Pointer,
    pairs: Value,
    slices: Value,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    stride: Value,
    shrunk: Pointer,
    ups: Pointer,
    *,
    arithmetic: Arithmetic,
    blocks: int,
    tokens: int | None,
    long_tile: TileShape | None,
    sides: int,
    activation: Gate | None,
    gated: bool,
    scale: float,
    low_rank: LowRank | None = None,
    parts: int = 1,
) -> None:
    """Multiply, then apply the fused epilogue: any `low_rank` updates and bias, and then a gate or
    else activation, scale and residual.

    `tokens` is `rows` if those fit one tile, else None. `long_tile` needs LONG_TOKENS in each
    chunk. With `tokens` and no gate, `sides` may be 1: an item is then one panel of the matrix.
    `bias` and `residual` may be null.
    `activations` has `input_rows` tokens in each slice, of which the first `rows` are multiplied.
    With `parts` (split-K), that many panels in a row are the columns of one, `slices` each.
    """
    activations = activations.view(u8, input_rows, blocks, arithmetic.activations.bytes)
    operands = Operands(arithmetic, blocks, slices, pairs, (first, second), activations, parts)
    height = panel_rows()

    def column_of(side: Index, pair: Value) -> Value:
        """Where a panel's results start in a row of `out`. A gate's two sides share theirs."""
        return (pair if gated else side * pairs + pair) * height

    def finish(token: Value, pair: Value, totals: Pointer) -> None:
        """Write a token's results for a pair of panels, from `totals` [side]."""
        target, addend = (array.view(f32, stride)[token] for array in (out, residual))

        def biased(side: Index) -> Value:
            y = Variable(totals[side].load(height))
            if low_rank:
                low_rank.expand(y, shrunk, ups, token, side if gated else 0, side * pairs + pair)
            with when(bias.address != 0):
                y.value += bias.view(f32, pairs, height)[side, pair].load(height)
            return y.value

        if gated:
            target[column_of(0, pair)].store(gated_product(activation, biased(0), biased(1)))
            return
        for side in loop(sides):
            column = column_of(side, pair)
            y = Variable(activate(activation, biased(side)) * scale)
            with when(residual.address != 0):
                y.value += addend[column].load(height)
            target[column].store(y.value)

    def begin(pair: Value) -> None:
        """Fetch what `finish` will need. Its stores, if they miss, hold up the next pair's."""
        for side, token in product(range(1 if gated else sides), range(tokens or 0)):
            out.view(f32, stride)[token, column_of(side, pair)].prefetch(4 * height, write=True)
        for side in range(sides):
            if low_rank:
                low_rank.prefetch(shrunk, ups, side if gated else 0, side * pairs + pair)

    def ending(token: Value, side: Value, pair: Value, slices_left: Value) -> tuple[Pointer, Value]:
        """The last slice fetches where results go, and the one before it any residual. Another
        core often has those lines, and `finish` would spend a fifth of a small matmul waiting.
        """
        array = select(slices_left == 0, out.address, select(slices_left == 1, residual.address, 0))
        column = column_of(side, pair)
        return Pointer.at(array).view(f32, stride)[token, column], select(array != 0, stride, 0)

    if tokens:
        gemv(work, operands, begin, finish, tokens, sides)
    else:
        _many_tokens(work, operands, finish, ending, rows, chunks, long_tile)


def _many_tokens(
    work: Work,
    operands: Operands,
    finish: Finish,
    ending: Callable[[Value, Value, Value, Value], tuple[Pointer, Value]],
    rows: Value,
    chunks: Value,
    long_tile: TileShape | None,
) -> None:
    """The prefill path (GEMM): cache-blocked over chunks of tokens and slices of columns."""
    memory = work.scratch(f32, 2 * LONGEST_RUN, CHUNK_TOKENS, panel_rows())
    item, full_run = Variable(work.start), clamp(operands.slices // 2, SHORTEST_RUN, LONGEST_RUN)
    panels = long_tile.panels if long_tile else 1
    with slice_gemm(work, operands, long_tile, CHUNK_TOKENS) as multiply, repeat() as go_on_while:
        go_on_while(item.value < work.stop)
        chunk, pair = item.value // operands.pairs, item.value % operands.pairs
        # Chunks differ by one token at most, so none is too short for the tiles.
        start = chunk * rows // chunks
        count = (chunk + 1) * rows // chunks - start
        run = minimum(full_run, minimum(work.stop - item.value, operands.pairs - pair))
        room = (count + operands.arithmetic.token_unit - 1) & -operands.arithmetic.token_unit
        totals = memory.view(f32, room, panel_rows())
        clear_totals(totals, 2 * run * room)
        for first in loop(0, operands.slices * 2 * run, panels):
            gemms = []
            for visit in (first + panel for panel in range(panels)):
                weights, upcoming = (_weights(operands, pair, run, visit + n) for n in (0, panels))
                piece, panel = first // (2 * run), visit % (2 * run)
                own_pair = pair + panel // 2
                needed = ending(start, panel % 2, own_pair, operands.slices - 1 - piece)
                inputs = operands.input_slice(own_pair, piece), start, count
                gemms.append(GemmSlice(weights, upcoming, *inputs, totals[panel], *needed))
            multiply(gemms)
        operands.arithmetic.order_totals(totals, 2 * run * room)
        for token in loop(count):
            for index in loop(run):
                own = totals[2 * index, token].view(f32, room * panel_rows())
                finish(start + token, pair + index, own)
        item.value += run


def _weights(operands: Operands, first_pair: Value, run: Value, visit: Value) -> Pointer:
    """The `visit`th slice, in the order: the panels of `run` pairs, then slices, then runs."""
    panel, piece = visit % (2 * run), visit // (2 * run)
    pair = first_pair + select(piece == operands.slices, run, 0) + panel // 2
    return operands.weights(panel % 2, pair, piece % operands.slices)
