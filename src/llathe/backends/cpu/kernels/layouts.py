"""Packed weight layouts: the base classes that describe a weight type and unpack its blocks.

At load, the rows of a matrix are interleaved in panels, four bytes at a time (two for half
floats). A vector load then brings the same word of the same block from neighbouring rows, one row
a lane. So each type is unpacked with the bit operations that define it, a packed matrix is the
size of the file's, sums never cross lanes, and one layout serves decoding and prompts.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import ClassVar, Self

from llathe.jit import Index, Pointer, Value, from_half, i32, look_up, tier, u8, u16, u32

GROUPS = 2
"""Vectors across a panel. Two make a tile whose every activation load feeds two multiplies."""
STRETCH = 32
"""Weights. A long block's codes are packed in stretches of this many, so a loop can unpack them."""

Words = Callable[[int], Value]
"""Reads the u32 at a byte offset of a block."""


def panel_rows() -> int:
    return GROUPS * tier().lanes


def bits(word: Value, first: int, count: int, to: int = 0) -> Value:
    """From each byte of a word, `count` bits from bit `first` on, moved to bit `to`."""
    moved = word >> (first - to) if first >= to else word << (to - first)
    return moved & ((1 << count) - 1 << to) * 0x01010101


def field(words: Words, offset: int, first: int, width: int, run: int, to: int = 0) -> Value:
    """Numbers `first` to `first + 3` of an array of `width` bits each, as the bytes of a word.

    In GGUF's order, `run` bytes hold `run` numbers in their lowest bits, the next `run` numbers in
    the bits above, and so on until they are full.
    """
    filled, turn = divmod(first // run, 8 // width)
    return bits(words(offset + filled * run + first % run), turn * width, width, to)


class Layout:
    """A subclass describes a type. An instance reads one block of a vector's worth of rows."""

    size: ClassVar[int] = 32
    """Weights in a block."""
    bytes: ClassVar[int]
    halves: ClassVar[tuple[int, ...]] = ()
    """Byte offsets of the block's 16-bit fields."""
    singles: ClassVar[tuple[int, ...]] = ()
    """Byte offsets of its 8-bit fields. The rest is moved in 32-bit words."""

    def __init__(self, panel_block: Pointer, group: Index) -> None:
        self._block, self._group = panel_block.view(u8, panel_rows()), group
        self._first_row = group * tier().lanes

    @classmethod
    def repack(cls, offset: int, stored: Words) -> Value:
        """The word to keep at `offset`. A type may move its bits here, to spare every read."""
        return stored(offset)

    def word(self, offset: int) -> Value:
        return self._block[offset].view(u32)[self._first_row].load(tier().lanes)

    def short(self, offset: int) -> Value:
        return self._block[offset].view(u16)[self._first_row].load(tier().lanes)

    def single(self, offset: int) -> Value:
        return self._block[offset][self._first_row].load(tier().lanes)

    def half(self, offset: int) -> Value:
        return from_half(self.short(offset))


class FloatLayout(Layout, ABC):
    """An unquantized type: F32, F16 or BF16."""

    @abstractmethod
    def weight(self, index: int) -> Value: ...


class QuantizedLayout(Layout, ABC):
    """A block-quantized type. A part is a sub-block with its own integer scale, as in K-quants.

    weight = scale * part_scale * (code - zero) - minimum * part_minimum.

    A type has a `zero` or, where that is None, a minimum. Codes are signed if `zero` is 0. Types
    without parts leave out the two integer factors.

    Small numbers come four at a time, from number `first` on, as the bytes of a u32 or, if they
    are signed, of an i32.
    """

    width: ClassVar[int]
    """Bits in a code."""
    zero: ClassVar[int | None] = None
    largest: ClassVar[int] = 128
    """The greatest magnitude of a signed code."""
    parts: ClassVar[int] = 1
    stretch_bytes: ClassVar[int] = 0
    """Unless it is zero, each STRETCH of codes is laid out like the first, this much farther on."""

    @abstractmethod
    def codes(self, first: int) -> Value: ...

    def stretch(self, index: Value) -> Self:
        """A block whose first codes are those of this one's `index`th stretch."""
        return type(self)(self._block[index * self.stretch_bytes], self._group)

    def codes_plus(self, offset: int, first: int) -> Value:
        """Each code plus `offset`, in a byte that wraps."""
        codes = self.codes(first)
        return (codes.view(u8) + offset % 256).view(codes.type.element)

    def scale(self) -> Value:
        return self.half(0)

    def minimum(self) -> Value:
        raise NotImplementedError

    def part_scales(self, first: int) -> Value:
        raise NotImplementedError

    def part_minima(self, first: int) -> Value:
        raise NotImplementedError


class NonLinearLayout(QuantizedLayout):
    """A type whose file has four bits a weight, which choose among signed `levels`."""

    width, zero = 8, 0
    levels: ClassVar[tuple[int, ...]]

    @abstractmethod
    def nibbles(self, first: int) -> Value: ...

    def codes(self, first: int) -> Value:
        return self.codes_plus(0, first)

    def codes_plus(self, offset: int, first: int) -> Value:
        table = [(level + offset) % 256 for level in self.levels]
        return look_up(table, self.nibbles(first).view(u8)).view(i32)


class RegroupedLayout(QuantizedLayout):
    """A type whose codes GGUF splits between two arrays, or interleaves with those of other parts.

    At load, a stretch of codes is regrouped into `width` words so that most lie whole in a byte,
    and only the rest are pieced together from the bits left over. That halves the work of reading
    3, 5 or 6 bits, and makes all stretches alike. They go after the block's scales, so that a block
    is read in the order of its addresses.
    """

    start: ClassVar[int]
    """Where the regrouped codes begin."""
    scales: ClassVar[int] = 0
    """Where the file has the words that go before them."""

    def __init_subclass__(cls) -> None:
        cls.stretch_bytes = STRETCH * cls.width // 8

    @staticmethod
    @abstractmethod
    def stored_codes(stored: Words, first: int) -> Value: ...

    @classmethod
    def repack(cls, offset: int, stored: Words) -> Value:
        if offset < cls.start:
            return stored(cls.scales + offset)
        stretch, own = divmod((offset - cls.start) // 4, cls.width)
        first = STRETCH * stretch
        return _merged(
            *(
                bits(cls.stored_codes(stored, first + 4 * quad), in_code, count, in_byte)
                for quad, word, in_byte, count, in_code in cls._pieces()
                if word == own
            )
        )

    def codes(self, first: int) -> Value:
        offset = self.start + first // STRETCH * self.stretch_bytes
        return _merged(
            *(
                bits(self.word(offset + 4 * word), in_byte, count, in_code)
                for quad, word, in_byte, count, in_code in self._pieces()
                if quad == first % STRETCH // 4
            )
        )

    @classmethod
    def _pieces(cls) -> list[tuple[int, int, int, int, int]]:
        """(four codes, word, first bit in the byte, bits, first bit in the code)."""
        whole, spare = divmod(8, cls.width)
        pieces = [
            (word * whole + slot, word, slot * cls.width, cls.width, 0)
            for word in range(cls.width)
            for slot in range(whole)
        ]
        # The spare bits of all the words, laid end to end, are cut into the remaining codes.
        total = spare * cls.width
        cuts = sorted({*range(0, total, spare or 1), *range(0, total + 1, cls.width)})
        for start, stop in pairwise(cuts):
            (quad, in_code), (word, bit) = divmod(start, cls.width), divmod(start, spare)
            pieces.append((whole * cls.width + quad, word, 8 - spare + bit, stop - start, in_code))
        return pieces


def _merged(*words: Value) -> Value:
    return reduce(operator.or_, words)
