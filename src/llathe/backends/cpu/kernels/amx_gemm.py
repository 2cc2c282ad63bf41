"""The inner GEMM on Intel AMX tiles, for int8 and BF16."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from llathe.backends.cpu.kernels.activations import SLACK_BYTES
from llathe.backends.cpu.kernels.arithmetic.amx import DIGIT_BITS, AmxBf16, AmxDigits, AmxInt8
from llathe.backends.cpu.kernels.arithmetic.integers import Trailer
from llathe.backends.cpu.kernels.layouts import GROUPS, panel_rows
from llathe.backends.cpu.kernels.operands import GemmSlice, Operands
from llathe.backends.cpu.kernels.prefetch import PacedPrefetch
from llathe.backends.cpu.kernels.unpacked_slice import UnpackedSlice
from llathe.jit import (
    TILE_HEIGHT,
    TILE_ROW_BYTES,
    Pointer,
    Tile,
    Value,
    Work,
    add_bfloat_tiles,
    add_byte_tiles,
    f32,
    i32,
    load_tile,
    loop,
    minimum,
    store_tile,
    tier,
    tile_registers,
    u8,
    when,
    zero_tile,
)


@contextmanager
def amx_gemm(
    work: Work, operands: Operands, arithmetic: AmxInt8 | AmxBf16
) -> Iterator[Callable[[GemmSlice], None]]:
    """Configures the tile registers, and gives a function that multiplies one slice."""
    depth = min(TILE_ROW_BYTES, arithmetic.layout.size * arithmetic.activations.type.bytes)
    with tile_registers(work, _TileGrid.shapes(depth)) as registers:
        grid = _TileGrid(registers, operands.blocks * arithmetic.activations.bytes)
        if isinstance(arithmetic, AmxInt8):
            yield _Int8Gemm(work, operands, arithmetic.digits, grid)
        else:
            yield partial(_bf16_gemm, operands, grid)


class _TileGrid:
    """AMX's 2x2 register blocking: two token tiles by two weight tiles, into four accumulators.

    A tile of weights is the panel's own layout: a row is a word from each of a group's rows.
    """

    TOKENS = 2 * TILE_HEIGHT

    def __init__(self, registers: list[Tile], token_bytes: int) -> None:
        assert (TILE_HEIGHT - 1) * token_bytes <= SLACK_BYTES
        self._sums = [registers[:GROUPS], registers[GROUPS : 2 * GROUPS]]
        self._tokens, self._weights = registers[2 * GROUPS : -GROUPS], registers[-GROUPS:]
        self._token_bytes, self.depth = token_bytes, 4 * self._tokens[0].words

    @staticmethod
    def shapes(depth: int) -> list[tuple[int, int]]:
        """Each tile register's (rows, bytes in a row), for dot products over `depth` bytes."""
        sums, weights = (TILE_HEIGHT, TILE_ROW_BYTES), (depth // 4, TILE_ROW_BYTES)
        return [sums] * 2 * GROUPS + [(TILE_HEIGHT, depth)] * 2 + [weights] * GROUPS

    @staticmethod
    def heights(tokens: Value) -> Iterator[int]:
        """The body is traced for one tile of tokens and for two, and one of them runs."""
        with when(tokens <= TILE_HEIGHT):
            yield 1
        with when(tokens > TILE_HEIGHT):
            yield 2

    def sums(self, height: int, memory: Pointer) -> Iterator[tuple[Tile, Pointer, int]]:
        """Each accumulator tile, with its address and stride in `memory` [tokens, panel rows]."""
        rows = memory.view(u8, TILE_HEIGHT, GROUPS, TILE_ROW_BYTES)
        for half in range(height):
            for group, tile in enumerate(self._sums[half]):
                yield tile, rows[half, 0, group], GROUPS * TILE_ROW_BYTES

    def multiply(
        self, add: Callable[..., None], height: int, tokens: Pointer, weights: Pointer, stride: int
    ) -> None:
        """`weights` is [steps, groups, TILE_ROW_BYTES], with `stride` bytes from step to step."""
        for half in range(height):
            first = tokens.view(u8, TILE_HEIGHT * self._token_bytes)[half]
            load_tile(self._tokens[half], first, self._token_bytes)
            for group, tile in enumerate(self._weights):
                # Tiles are not renamed, so each is loaded as late as can be, while others multiply.
                if not half:
                    load_tile(tile, weights.view(u8, TILE_ROW_BYTES)[group], stride)
                add(self._sums[half][group], self._tokens[half], tile)


def _grids(gemm: GemmSlice) -> Value:
    return (gemm.tokens + _TileGrid.TOKENS - 1) // _TileGrid.TOKENS


def _bf16_gemm(operands: Operands, grid: _TileGrid, gemm: GemmSlice) -> None:
    """BF16 weights need no unpacking, and the accumulators stay in tiles through the slice."""
    prefetch = PacedPrefetch(gemm.upcoming, operands.block_bytes, _grids(gemm))
    for first in loop(0, gemm.tokens, grid.TOKENS):
        inputs = operands.inputs(gemm.piece, gemm.start + first)
        for height in grid.heights(gemm.tokens - first):
            for place in grid.sums(height, gemm.totals[first]):
                load_tile(*place)
            for block in loop(operands.blocks):
                prefetch.all_at_once()
                tokens, weights = inputs[0, block], gemm.weights[block]
                grid.multiply(add_bfloat_tiles, height, tokens, weights, 4 * panel_rows())
            for place in grid.sums(height, gemm.totals[first]):
                store_tile(*place)


class _Int8Gemm:
    """The int8 GEMM: AMX sums one block for 32 tokens (a job), and vectors then apply its scales.

    AMX runs one job ahead, so the two overlap and no load waits for a tile's store.
    """

    def __init__(self, work: Work, operands: Operands, digits: AmxDigits, grid: _TileGrid) -> None:
        self._operands, self._digits = replace(operands, arithmetic=digits), digits
        self._grid, self._unpacked = grid, UnpackedSlice(work, self._operands)
        self._dots = work.scratch(i32, 2, digits.count, grid.TOKENS, GROUPS, tier().lanes)

    def __call__(self, gemm: GemmSlice) -> None:
        operands = self._operands
        for block in loop(operands.blocks):
            self._unpacked.fill(block, operands.unpack(gemm.weights[block]))
        prefetch = PacedPrefetch(gemm.upcoming, operands.block_bytes, _grids(gemm))
        jobs = _grids(gemm) * operands.blocks
        for job in loop(jobs + 1):
            with when(job < jobs):
                prefetch.all_at_once()
                self._sum(gemm, *self._parts(job))
            with when(job > 0):
                self._scale(gemm, *self._parts(job - 1))

    def _parts(self, job: Value) -> tuple[Value, Value, Pointer]:
        """A job's first token, its block, and the room for its dot products."""
        blocks = self._operands.blocks
        return job // blocks * _TileGrid.TOKENS, job % blocks, self._dots[job % 2]

    def _sum(self, gemm: GemmSlice, first: Value, block: Value, dots: Pointer) -> None:
        grid, digits = self._grid, self._digits
        tokens = self._operands.inputs(gemm.piece, gemm.start + first)[0, block]
        add = partial(add_byte_tiles, unsigned=digits.zero is None)
        stride = digits.count * GROUPS * TILE_ROW_BYTES
        for height in grid.heights(gemm.tokens - first):
            for place in loop(digits.count):
                for tile, _, _ in grid.sums(height, dots):
                    zero_tile(tile)
                for column in range(0, digits.layout.size, grid.depth):
                    weights = self._unpacked.weights(block, column // 4 * digits.count + place)
                    grid.multiply(add, height, tokens[column], weights, stride)
                for where in grid.sums(height, dots[place]):
                    store_tile(*where)

    def _scale(self, gemm: GemmSlice, first: Value, block: Value, dots: Pointer) -> None:
        lanes, inputs = tier().lanes, self._operands.inputs(gemm.piece, gemm.start + first)
        adders = [self._digits.block_adder(group) for group in self._unpacked.replay(block)]
        totals = gemm.totals[first].view(f32, GROUPS, lanes)
        for token in loop(minimum(_TileGrid.TOKENS, gemm.tokens - first)):
            trailer = Trailer.of(self._digits.activations, inputs[token, block])
            for group, plus_block in enumerate(adders):
                dot = dots[0, token, group].load(lanes)
                for place in range(1, self._digits.count):
                    dot += dots[place, token, group].load(lanes) << place * DIGIT_BITS
                total = totals[token, group]
                total.store(plus_block(total.load(lanes), dot, trailer))
