"""Primitives for Intel AMX, whose tile registers each hold up to 16 rows of 64 bytes.

The portable definitions follow Intel's manual, and keep the registers in memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llathe.jit.control import loop
from llathe.jit.memory import Pointer, Variable
from llathe.jit.primitives import add_flushed, add_quads, add_signed_quads, bfloat_pair, primitive
from llathe.jit.types import f32, i8, i32, u8, u32
from llathe.jit.values import constant
from llathe.jit.variants import Work

TILE_REGISTERS, TILE_HEIGHT, TILE_ROW_BYTES = 8, 16, 64


class Tile(NamedTuple):
    """One AMX tile register, and its configured shape."""

    number: int
    rows: int
    words: int
    """Four bytes each, in a row."""
    memory: Pointer
    """Where the portable definitions keep it: [rows, words]."""


@contextmanager
def tile_registers(work: Work, shapes: Sequence[tuple[int, int]]) -> Iterator[list[Tile]]:
    """Configure AMX tiles of the given (rows, bytes in a row), and release them afterwards.

    Shapes belong to a thread, and other libraries set their own, so each call of a kernel does.
    """
    memory = work.scratch(u8, 64)
    memory.store(constant(u8, configuration(shapes)))
    configure_tiles(memory)
    yield [
        Tile(number, rows, size // 4, work.scratch(u32, rows, size // 4))
        for number, (rows, size) in enumerate(shapes)
    ]
    release_tiles()


def configuration(shapes: Sequence[tuple[int, int]]) -> list[int]:
    """The 64 bytes that ldtilecfg reads: palette 1, then widths as u16 and heights as u8."""
    data = [1] + [0] * 63
    for number, (rows, size) in enumerate(shapes):
        fits = number < TILE_REGISTERS and 0 < rows <= TILE_HEIGHT and 0 < size <= TILE_ROW_BYTES
        if not fits or size % 4:
            raise TypeError(f"tile {number} cannot have {rows} rows of {size} bytes")
        data[16 + 2 * number], data[48 + number] = size, rows
    return data


@primitive
def configure_tiles(configuration: Pointer) -> None:
    """`ldtilecfg`: set the shapes of this thread's tiles."""


@primitive
def release_tiles() -> None:
    """`tilerelease`, which spares the system saving 8 KiB at each context switch."""


@primitive
def zero_tile(tile: Tile) -> None:
    for row in loop(tile.rows):
        tile.memory[row].store(constant(u32[tile.words], 0))


@primitive
def load_tile(tile: Tile, source: Pointer, stride: int) -> None:
    """`stride` is in bytes."""
    for row in loop(tile.rows):
        tile.memory[row].store(source.view(u8, stride)[row].view(u32).load(tile.words))


@primitive
def store_tile(tile: Tile, target: Pointer, stride: int) -> None:
    for row in loop(tile.rows):
        target.view(u8, stride)[row].view(u32).store(tile.memory[row].load(tile.words))


@primitive
def add_byte_tiles(total: Tile, a: Tile, b: Tile, unsigned: bool) -> None:
    """total[m, n] += a[m, k] . b[k, n] for every k, in i32. A word is four i8, or in `b` u8."""
    _check_product(total, a, b)
    for m in loop(total.rows):
        sums = Variable(total.memory[m].load(total.words).view(i32))
        for k in loop(a.words):
            left, right = a.memory[m, k].load().broadcast(b.words), b.memory[k].load(b.words)
            add, type = (add_quads, u8) if unsigned else (add_signed_quads, i8)
            sums.value = add(sums.value, right.view(type), left.view(i8))
        total.memory[m].store(sums.value.view(u32))


@primitive
def add_bfloat_tiles(total: Tile, a: Tile, b: Tile) -> None:
    """The same in f32, for words of two BF16. Even and odd products are summed apart, from zero."""
    _check_product(total, a, b)
    for m in loop(total.rows):
        even, odd = (Variable(constant(f32[total.words], 0)) for _ in range(2))
        for k in loop(a.words):
            left, right = a.memory[m, k].load().broadcast(b.words), b.memory[k].load(b.words)
            for sums, x, y in zip((even, odd), bfloat_pair(left), bfloat_pair(right), strict=True):
                sums.value = add_flushed(sums.value, x, y)
        place = total.memory[m].view(f32)
        place.store(add_flushed(place.load(total.words), add_flushed(even.value, odd.value)))


def _check_product(total: Tile, a: Tile, b: Tile) -> None:
    """Refuse operands that would be an illegal instruction on the processor."""
    distinct = len({total.number, a.number, b.number}) == 3
    if not distinct or (total.rows, total.words, a.words) != (a.rows, b.words, b.rows):
        raise TypeError("these tiles cannot be multiplied")
