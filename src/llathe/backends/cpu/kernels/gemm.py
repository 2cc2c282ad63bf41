"""The inner GEMM of a prompt: one slice of a weight panel or two, times a chunk of tokens."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product

from llathe.backends.cpu.kernels.amx_gemm import amx_gemm
from llathe.backends.cpu.kernels.arithmetic.amx import AmxBf16, AmxInt8
from llathe.backends.cpu.kernels.arithmetic.arm import Smmla
from llathe.backends.cpu.kernels.arithmetic.base import UNPACKING_TILE, TileShape, Unpacked
from llathe.backends.cpu.kernels.interleaved_slice import InterleavedSlice
from llathe.backends.cpu.kernels.layouts import panel_rows
from llathe.backends.cpu.kernels.operands import GemmSlice, Operands
from llathe.backends.cpu.kernels.prefetch import PacedPrefetch
from llathe.backends.cpu.kernels.unpacked_slice import UnpackedSlice
from llathe.jit import Pointer, Value, Work, f32, loop, tier, tiles, when

LONG_TOKENS = 32
"""From this many on, a prompt takes its arithmetic's long tile."""


@contextmanager
def slice_gemm(
    work: Work, operands: Operands, long_tile: TileShape | None, most_tokens: int
) -> Iterator[Callable[[Sequence[GemmSlice]], None]]:
    """Gives a function that adds a slice's product to its totals, for each of a tile's panels."""
    if isinstance(arithmetic := operands.arithmetic, AmxInt8 | AmxBf16):
        with amx_gemm(work, operands, arithmetic) as multiply:
            yield lambda panels: multiply(*panels)
        return
    shape = long_tile or TileShape(1, arithmetic.widest_tile(tier()))
    fewest = LONG_TOKENS if long_tile else arithmetic.single_tile(tier()) + 1
    unpacked = UnpackedSlice(work, operands, shape.panels)
    gemm = partial(
        _vector_gemm, unpacked, shape.tokens, fewest - UNPACKING_TILE, long=bool(long_tile)
    )
    if isinstance(arithmetic, Smmla):
        copy = InterleavedSlice(work, operands, arithmetic, most_tokens)
        yield lambda panels: gemm(copy.operands, [copy.of(panel) for panel in panels])
    else:
        yield partial(gemm, operands)


def _vector_gemm(
    unpacked: UnpackedSlice,
    widest: int,
    least_rest: int,
    operands: Operands,
    panels: Sequence[GemmSlice],
    *,
    long: bool,
) -> None:
    """A panel's first tile unpacks its weights from memory, and the other tiles reuse that copy.

    At least `least_rest` tokens are left for those, in tiles of up to `widest`.
    """
    assert len(panels) <= 2  # They are one pair, and so meet the same slice of activations.
    first, last = panels[0], panels[-1]
    unit = operands.arithmetic.token_unit  # From here on, tokens are counted in these.
    rest = (first.tokens - UNPACKING_TILE + (unit - 1)) // unit
    widest, least_rest = widest // unit, math.ceil(least_rest / unit)
    count = len(panels) + (rest + widest - 1) // widest
    fewest = len(panels) + math.ceil(least_rest / widest)
    prefetches = [PacedPrefetch(x.upcoming, operands.block_bytes, count, fewest) for x in panels]

    def prefetching(groups: list[Unpacked]) -> list[Unpacked]:
        for prefetch in prefetches:
            groups = prefetch(groups)
        return groups

    def unpacking(panel: Value, block: Value) -> list[Unpacked]:
        groups = operands.unpack(Pointer.either(panel == 0, first.weights, last.weights)[block])
        return prefetching(unpacked.record(panel * operands.blocks + block, groups))

    def reusing(next_inputs: PacedPrefetch | None, block: Value) -> list[Unpacked]:
        blocks = (panel * operands.blocks + block for panel in range(len(panels)))
        groups = prefetching([group for each in blocks for group in unpacked.replay(each)])
        return next_inputs(groups) if next_inputs else groups

    for panel in loop(len(panels)):
        totals = [Pointer.either(panel == 0, first.totals, last.totals)]
        groups = partial(unpacking, panel)
        operands.tile(totals, first.piece, first.start, UNPACKING_TILE, groups, rolled=False)
    narrowest = min(n // math.ceil(n / widest) for n in range(least_rest, least_rest + widest))
    for offset, size in tiles(rest, range(narrowest, widest + 1)):
        token = UNPACKING_TILE + offset * unit
        totals = [panel.totals[token] for panel in panels]
        with when(first.ending_stride != 0):
            for own, each in product(panels, range(size * unit)):
                row = own.ending.view(f32, first.ending_stride)[token + each]
                row.prefetch(4 * panel_rows(), write=True)
        start, tokens = first.start + token, size * unit
        ahead = _next_inputs(operands, first.piece, start + tokens, tokens, len(panels), long=long)
        operands.tile(totals, first.piece, start, tokens, partial(reusing, ahead), rolled=True)


def _next_inputs(
    operands: Operands, piece: Value, start: Value, tokens: int, panels: int, *, long: bool
) -> PacedPrefetch | None:
    """Brings the next tile's activations from the outer caches, where that pays for its
    instructions: in AVX2's tiles of one panel, if they are `long` or go through wide activations.
    """
    activations = operands.arithmetic.activations
    if tier().lanes != 8 or panels > 1 or (activations.type.bytes == 1 and not long):
        return None
    return PacedPrefetch(operands.inputs(piece, start), tokens * activations.bytes, 1, fewest=1)
