"""A turn multiplies one slice of one panel by a chunk of tokens, in vectors or on a tile unit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llathe.backends.cpu.kernels.activations import SLACK_BYTES
from llathe.backends.cpu.kernels.arithmetic.base import LEAD_TILE, Unpacked
from llathe.backends.cpu.kernels.arithmetic.tiled import DIGIT_BITS, BfloatTiles, ByteTiles, Digits
from llathe.backends.cpu.kernels.feeding import PacedPrefetch, Strip
from llathe.backends.cpu.kernels.layouts import GROUPS, panel_rows
from llathe.backends.cpu.kernels.operands import Operands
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
    tiles,
    u8,
    when,
    zero_tile,
)


class Turn(NamedTuple):
    weights: Pointer
    """[blocks, bytes], packed."""
    upcoming: Pointer
    """The next turn's weights."""
    piece: Value
    """The slice's number."""
    start: Value
    tokens: Value
    """The chunk's first token, and how many it has."""
    totals: Pointer
    """[tokens, panel rows]."""


@contextmanager
def turn_taker(work: Work, operands: Operands) -> Iterator[Callable[[Turn], None]]:
    if not isinstance(arithmetic := operands.arithmetic, ByteTiles | BfloatTiles):
        yield partial(_in_vectors, operands, _strip(work, operands))
        return
    depth = min(TILE_ROW_BYTES, arithmetic.layout.size * arithmetic.activations.type.bytes)
    with tile_registers(work, _Square.shapes(depth)) as registers:
        square = _Square(registers, operands.blocks * arithmetic.activations.bytes)
        if isinstance(arithmetic, ByteTiles):
            yield _InByteTiles(work, operands, arithmetic.digits, square)
        else:
            yield partial(_in_bfloat_tiles, operands, square)


def _strip(work: Work, operands: Operands) -> Strip:
    return Strip(work, operands.blocks, operands.unpack(operands.streams[0])[0])


def _in_vectors(operands: Operands, strip: Strip, turn: Turn) -> None:
    """The first tile unpacks the weights as they stream by, and keeps them for the others."""
    widest, rest = operands.arithmetic.widest_tile(tier()), turn.tokens - LEAD_TILE
    least = min(operands.arithmetic.single_tile(tier()) + 1 - LEAD_TILE, (widest + 1) // 2)
    fetching = PacedPrefetch(turn.upcoming, operands.block_bytes, 1 + (rest + widest - 1) // widest)

    def unpacking(block: Value) -> list[Unpacked]:
        return fetching(strip.record(block, operands.unpack(turn.weights[block])))

    def reusing(block: Value) -> list[Unpacked]:
        return fetching(strip.replay(block))

    operands.tile([turn.totals], turn.piece, turn.start, LEAD_TILE, unpacking, rolled=False)
    for offset, size in tiles(rest, range(least, widest + 1)):
        token = LEAD_TILE + offset
        totals = [turn.totals[token]]
        operands.tile(totals, turn.piece, turn.start + token, size, reusing, rolled=True)


class _Square:
    """Two tiles of tokens times two of weights, into four of sums: every load is used twice.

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
        """For products over `depth` bytes."""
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
        """Each tile of sums, with its place and its stride in `memory` [tokens, panel rows]."""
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


def _squares(turn: Turn) -> Value:
    return (turn.tokens + _Square.TOKENS - 1) // _Square.TOKENS


def _in_bfloat_tiles(operands: Operands, square: _Square, turn: Turn) -> None:
    """The weights need no unpacking, and sums stay in the unit through the slice."""
    fetching = PacedPrefetch(turn.upcoming, operands.block_bytes, _squares(turn))
    for first in loop(0, turn.tokens, square.TOKENS):
        inputs = operands.inputs(turn.piece, turn.start + first)
        for height in square.heights(turn.tokens - first):
            for place in square.sums(height, turn.totals[first]):
                load_tile(*place)
            for block in loop(operands.blocks):
                fetching.all_at_once()
                tokens, weights = inputs[0, block], turn.weights[block]
                square.multiply(add_bfloat_tiles, height, tokens, weights, 4 * panel_rows())
            for place in square.sums(height, turn.totals[first]):
                store_tile(*place)


class _InByteTiles:
    """A job is one block for a square of tokens: the unit sums it, and vectors then scale it.

    The unit runs one job ahead, so the two overlap and no load waits for a tile's store.
    """

    def __init__(self, work: Work, operands: Operands, digits: Digits, square: _Square) -> None:
        self._operands, self._digits = replace(operands, arithmetic=digits), digits
        self._square, self._strip = square, _strip(work, self._operands)
        self._dots = work.scratch(i32, 2, digits.count, square.TOKENS, GROUPS, tier().lanes)

    def __call__(self, turn: Turn) -> None:
        operands = self._operands
        for block in loop(operands.blocks):
            self._strip.fill(block, operands.unpack(turn.weights[block]))
        fetching = PacedPrefetch(turn.upcoming, operands.block_bytes, _squares(turn))
        jobs = _squares(turn) * operands.blocks
        for job in loop(jobs + 1):
            with when(job < jobs):
                fetching.all_at_once()
                self._sum(turn, *self._parts(job))
            with when(job > 0):
                self._scale(turn, *self._parts(job - 1))

    def _parts(self, job: Value) -> tuple[Value, Value, Pointer]:
        """A job's first token, its block, and the room for its dot products."""
        blocks = self._operands.blocks
        return job // blocks * _Square.TOKENS, job % blocks, self._dots[job % 2]

    def _sum(self, turn: Turn, first: Value, block: Value, dots: Pointer) -> None:
        square, digits = self._square, self._digits
        tokens = self._operands.inputs(turn.piece, turn.start + first)[0, block]
        add = partial(add_byte_tiles, unsigned=digits.zero is None)
        stride = digits.count * GROUPS * TILE_ROW_BYTES
        for height in square.heights(turn.tokens - first):
            for place in loop(digits.count):
                for tile, _, _ in square.sums(height, dots):
                    zero_tile(tile)
                for column in range(0, digits.layout.size, square.depth):
                    weights = self._strip.weights(block, column // 4 * digits.count + place)
                    square.multiply(add, height, tokens[column], weights, stride)
                for where in square.sums(height, dots[place]):
                    store_tile(*where)

    def _scale(self, turn: Turn, first: Value, block: Value, dots: Pointer) -> None:
        lanes, inputs = tier().lanes, self._operands.inputs(turn.piece, turn.start + first)
        adders = [self._digits.block_adder(group) for group in self._strip.replay(block)]
        totals = turn.totals[first].view(f32, GROUPS, lanes)
        for token in loop(minimum(_Square.TOKENS, turn.tokens - first)):
            for group, plus_block in enumerate(adders):
                dot = dots[0, token, group].load(lanes)
                for place in range(1, self._digits.count):
                    dot += dots[place, token, group].load(lanes) << place * DIGIT_BITS
                total = totals[token, group]
                total.store(plus_block(total.load(lanes), dot, inputs[token, block]))
