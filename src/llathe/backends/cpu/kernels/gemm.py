"""The inner GEMM of a prompt: one slice of one weight panel, times a chunk of tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from llathe.backends.cpu.kernels.amx_gemm import amx_gemm
from llathe.backends.cpu.kernels.arithmetic.amx import AmxBf16, AmxInt8
from llathe.backends.cpu.kernels.arithmetic.base import UNPACKING_TILE, Unpacked
from llathe.backends.cpu.kernels.operands import GemmSlice, Operands
from llathe.backends.cpu.kernels.prefetch import PacedPrefetch
from llathe.backends.cpu.kernels.unpacked_slice import UnpackedSlice
from llathe.jit import Value, Work, tier, tiles


@contextmanager
def slice_gemm(work: Work, operands: Operands) -> Iterator[Callable[[GemmSlice], None]]:
    """Gives a function that adds one slice's product to its totals, on AMX or in vectors."""
    if isinstance(arithmetic := operands.arithmetic, AmxInt8 | AmxBf16):
        with amx_gemm(work, operands, arithmetic) as multiply:
            yield multiply
    else:
        yield partial(_vector_gemm, operands, UnpackedSlice(work, operands))


def _vector_gemm(operands: Operands, unpacked: UnpackedSlice, gemm: GemmSlice) -> None:
    """The first register tile unpacks the weights from memory, and the others reuse its copy."""
    widest, rest = operands.arithmetic.widest_tile(tier()), gemm.tokens - UNPACKING_TILE
    least = min(operands.arithmetic.single_tile(tier()) + 1 - UNPACKING_TILE, (widest + 1) // 2)
    prefetch = PacedPrefetch(gemm.upcoming, operands.block_bytes, 1 + (rest + widest - 1) // widest)

    def unpacking(block: Value) -> list[Unpacked]:
        return prefetch(unpacked.record(block, operands.unpack(gemm.weights[block])))

    def reusing(block: Value) -> list[Unpacked]:
        return prefetch(unpacked.replay(block))

    operands.tile([gemm.totals], gemm.piece, gemm.start, UNPACKING_TILE, unpacking, rolled=False)
    for offset, size in tiles(rest, range(least, widest + 1)):
        token = UNPACKING_TILE + offset
        totals = [gemm.totals[token]]
        operands.tile(totals, gemm.piece, gemm.start + token, size, reusing, rolled=True)
