"""The base class of the types whose weights come from a codebook, four or eight at a time.

A gather is microcode on AMD's cores, and on Intel's that are patched against Downfall. So a small
codebook is held in AVX-512's registers and permuted, and otherwise each entry is loaded by itself.
Unrolled, either would overflow the instruction caches. A small loop looks a block's entries up and
leaves them on the stack, and tiles add the signs as they read them from there.
"""

import operator
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llathe.backends.cpu.kernels.layouts import QuantizedLayout, Words, bits
from llathe.jit import (
    Index,
    Pointer,
    Value,
    constant_array,
    i32,
    i64,
    look_up,
    look_up_shorts,
    loop,
    stack_array,
    tier,
    u8,
    u16,
    u32,
)

LARGEST_PERMUTED = 1024
"""Entries in a codebook. Permuting takes time in proportion to them, and loading does not."""
Bits = Sequence[int]
"""A number, as the places of its bits in the file's block, the lowest first."""

_EVEN_BYTES = 0x00FF00FF


class _Tables(NamedTuple):
    levels: list[int]
    """The code that each nibble stands for."""
    words: list[int]
    """The codebook. Each entry is the start of an octet's word, or all of it, without signs."""


class CodebookLayout(QuantizedLayout):
    """weight = scale * part_scale * sign * codebook[index][place in the entry].

    Part scales are odd, and the file has only their upper bits. An octet is eight weights in a
    row. Its word has a nibble for each: the first four are the bytes' low nibbles.
    """

    size, width, zero = 256, 8, 0
    entry_size: ClassVar[int] = 8
    """Weights in an entry of the codebook."""
    unit: ClassVar[float]
    """What the file's scale is multiplied by, for codes and part scales to be whole."""

    def __init__(self, panel_block: Pointer, group: Index) -> None:
        super().__init__(panel_block, group)
        self._entries, self._octet = cache(self._look_up_block), cache(self._read_octet)

    @classmethod
    @abstractmethod
    def codebook(cls) -> NDArray[np.int64]:
        """[entries, entry_size], with at most 2 ** (16 / entry_size) values, and at most 8."""

    @classmethod
    @abstractmethod
    def moves(cls) -> Mapping[int, Bits]:
        """By its offset, each word that is kept in another form than the file's."""

    @abstractmethod
    def indices(self, first: int) -> tuple[Value, Value | None]:
        """Four indices, from number `first` on: their low bytes, and their high ones if any."""

    @abstractmethod
    def signs(self, octet: int) -> Value:
        """An octet's word, in which a nibble's top bit is its sign. Other bits are ignored."""

    @classmethod
    def with_sign(cls, level: int) -> int:
        """What a set sign bit makes of a value in the codebook."""
        return -level

    @classmethod
    def repack(cls, offset: int, stored: Words) -> Value:
        if (places := cls.moves().get(offset)) is None:
            return stored(offset)
        # Bits that go the same way move together.
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for bit, place in enumerate(places):
            words, source = divmod(place - 8 * offset, 32)
            masks[offset + 4 * words, bit - source] |= 1 << bit
        moved = (
            (stored(at) << shift if shift > 0 else stored(at) >> -shift) & mask
            for (at, shift), mask in masks.items()
        )
        return reduce(operator.or_, moved)

    def scale(self) -> Value:
        return self.half(0) * self.unit

    def codes(self, first: int) -> Value:
        return self.codes_plus(0, first)

    def codes_plus(self, offset: int, first: int) -> Value:
        table = [(level + offset) % 256 for level in self._tables().levels]
        return look_up(table, bits(self._octet(first // 8), first % 8, 4).view(u8)).view(i32)

    def _read_octet(self, octet: int) -> Value:
        """An octet's word, whose nibbles choose among the sixteen levels."""
        word, turn = divmod(octet, self.entry_size // 4)
        entries = self._entries()[word].load(tier().lanes) >> 2 * turn
        return entries & 0x77777777 | self.signs(octet) & 0x88888888

    def _look_up_block(self) -> Pointer:
        """The block's entries, two in a word, the second in the gaps of the first: [?, lanes]."""
        lanes, quads = tier().lanes, self.size // self.entry_size // 4
        indices, entries = (stack_array(u32, quads, 2, lanes) for _ in range(2))
        for quad in range(quads):
            low, high = self.indices(4 * quad)
            even, odd = low & _EVEN_BYTES, low >> 8 & _EVEN_BYTES
            if high is not None:
                even, odd = even | high << 8 & ~_EVEN_BYTES, odd | high & ~_EVEN_BYTES
            indices[quad, 0].store(even)
            indices[quad, 1].store(odd)
        permutes = tier().has(look_up_shorts) and len(self._tables().words) <= LARGEST_PERMUTED
        for index in loop(quads):
            (self._permute if permutes else self._load)(indices[index], entries[index])
        return entries.view(u32, lanes)

    def _load(self, indices: Pointer, entries: Pointer) -> None:
        """Two words of `entries` from four `indices`: u16 [even or odd, lanes, 2]."""
        codebook = constant_array(u32, self._tables().words)
        indices = indices.view(u16, tier().lanes, 2)
        for word in loop(2):
            for row in range(tier().lanes):
                even, odd = (codebook[indices[x, row, word].load().to(i64)].load() for x in (0, 1))
                entries[word, row].store(even + (odd << self._field_bits()))

    def _permute(self, indices: Pointer, entries: Pointer) -> None:
        """The same, from entries of 16 bits: a word's high half is folded into its low one."""
        lanes, gap = tier().lanes, self._field_bits()
        own = 0xFFFF // ((1 << gap) + 1)
        table = [word & own | word >> 16 << gap for word in self._tables().words]
        even, odd = (look_up_shorts(table, indices[x].view(u16).load(2 * lanes)) for x in (0, 1))
        low, high = even & own | odd << gap & ~own, even >> gap & own | odd & ~own
        for word in range(2):
            halves = (at + side for at in range(word, 2 * lanes, 2) for side in (0, 2 * lanes))
            entries[word].store(low.shuffle(halves, high).view(u32))

    @classmethod
    def _field_bits(cls) -> int:
        """Of a weight in an entry."""
        return 16 // cls.entry_size

    @classmethod
    @cache
    def _tables(cls) -> _Tables:
        codebook = cls.codebook()
        values = np.unique(codebook)
        shifts = [8 * (place % 4) + 4 * (place // 4) for place in range(cls.entry_size)]
        words = (np.searchsorted(values, codebook) << shifts).sum(1)
        # Four values come twice, so that a nibble's third bit may belong to another entry.
        eight = np.resize(np.resize(values, min(8, 1 << cls._field_bits())), 8).tolist()
        return _Tables([*eight, *map(cls.with_sign, eight)], words.tolist())
