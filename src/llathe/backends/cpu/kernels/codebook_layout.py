"""The base class of the types whose weights come from a codebook, four or eight at a time.

A gather is microcode on AMD's cores, and on Intel's that are patched against Downfall. So a small
codebook is held in AVX-512's registers and permuted, and otherwise each lane is loaded by itself.
Unrolled, either would overflow the instruction caches. A small loop decodes a block to the stack
instead, and tiles read their codes from there.
"""

import operator
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from llathe.backends.cpu.kernels.layouts import QuantizedLayout, Words, bits
from llathe.jit import (
    CACHE_LINE,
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
    vector_of,
)

STRETCH = 32
"""Weights whose signs make one word: four octets."""
LARGEST_PERMUTED = 1024
"""Entries in a codebook. Permuting takes time in proportion to them, and loading does not."""
Bits = Sequence[int]
"""A number, as the places of its bits in the file's block, the lowest first."""

_EVEN_BYTES = 0x00FF00FF


class CodebookLayout(QuantizedLayout):
    """weight = scale * part_scale * sign * codebook[index][place in the entry].

    Part scales are odd, and the file has only their upper bits. An octet is eight weights in a
    row. Its word has a nibble for each, the first four in the bytes' low halves: a sign, above the
    number of a value in the codebook.
    """

    size, width, zero = 256, 8, 0
    entry_size: ClassVar[int] = 8
    """Weights in an entry of the codebook."""
    unit: ClassVar[float]
    """What the file's scale is multiplied by, for codes and part scales to be whole."""

    def __init__(self, panel_block: Pointer, group: Index) -> None:
        super().__init__(panel_block, group)
        self._decoded = cache(self._decode)

    @classmethod
    @abstractmethod
    def codebook(cls) -> NDArray[np.int64]:
        """[entries, entry_size], with at most eight different values."""

    @classmethod
    @abstractmethod
    def moves(cls) -> Mapping[int, Bits]:
        """By its offset, each word that is kept in another form than the file's."""

    @abstractmethod
    def indices(self, first: int) -> tuple[Value, Value | None]:
        """Four indices, from number `first` on: their low bytes, and their high ones if any."""

    def signs(self, stretch: int) -> Value | None:
        """Weight `4 * half + i` of an octet is negative if byte i has bit `4 * half + octet`."""
        return None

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
        return self._decoded(offset)[first // 4].load(tier().lanes)

    def _decode(self, offset: int) -> Pointer:
        """The block's codes plus `offset`: [size / 4, lanes] words."""
        lanes, stretches = tier().lanes, self.size // STRETCH
        levels, entries = self._tables()
        table = [(level + offset) % 256 for level in levels]
        permutes = tier().has(look_up_shorts) and len(entries) <= LARGEST_PERMUTED
        octets_of = self._permuted if permutes else self._loaded
        indices, signs = self._spread_indices(), stack_array(u32, stretches, lanes)
        words = [self.signs(stretch) for stretch in range(stretches)]
        for index, word in enumerate(words):
            if word is not None:
                signs[index].store(word)
        codes = stack_array(i32, stretches, STRETCH // 8, 2, lanes)
        for stretch in loop(stretches):
            self._prefetch(stretch)
            quads = range(STRETCH // self.entry_size // 4)
            octets = (word for quad in quads for word in octets_of(indices[stretch, quad]))
            for octet, word in enumerate(octets):
                if words[0] is not None:
                    word |= signs[stretch].load(lanes) << 3 - octet & 0x88888888
                for half in range(2):
                    nibbles = bits(word, 4 * half, 4).view(u8)
                    codes[stretch, octet, half].store(look_up(table, nibbles).view(i32))
        return codes.view(i32, lanes)

    def _prefetch(self, stretch: Value) -> None:
        """A share of the panel's next block. Most of a tile's time is spent in decoding's loop."""
        share = self.bytes * tier().lanes * STRETCH // self.size
        upcoming = self._block[self.bytes, self._first_row * self.bytes + stretch * share]
        for offset in range(0, share, CACHE_LINE):
            upcoming[offset].prefetch()

    def _spread_indices(self) -> Pointer:
        """The block's indices, four at a time: u16 [stretches, quads, even or odd, lanes, 2]."""
        quads = STRETCH // self.entry_size // 4
        indices = stack_array(u16, self.size // STRETCH, quads, 2, tier().lanes, 2)
        for quad in range(self.size // self.entry_size // 4):
            low, high = self.indices(4 * quad)
            even, odd = low & _EVEN_BYTES, low >> 8 & _EVEN_BYTES
            if high is not None:
                even, odd = even | high << 8 & _EVEN_BYTES << 8, odd | high & _EVEN_BYTES << 8
            for side, pairs in enumerate((even, odd)):
                indices[divmod(quad, quads)][side].store(pairs.view(u16))
        return indices

    def _loaded(self, indices: Pointer) -> Iterator[Value]:
        """The words of the octets that four indices give, without signs, loaded lane by lane."""
        codebook = constant_array(u32, self._tables()[1])
        for pair in range(2):
            even, odd = (
                vector_of(
                    codebook[indices[side, row, pair].load().to(i64)].load()
                    for row in range(tier().lanes)
                )
                for side in range(2)
            )
            yield from (even, odd) if self.entry_size == 8 else [even | odd << 4]

    def _permuted(self, indices: Pointer) -> Iterator[Value]:
        """The same, from entries of 16 bits, whose high half is folded into the low one's gaps."""
        lanes, gap = tier().lanes, 16 // self.entry_size
        own = 0xFFFF // ((1 << gap) + 1)
        table = [word & own | word >> 16 << gap for word in self._tables()[1]]
        even, odd = (look_up_shorts(table, indices[side].load(2 * lanes)) for side in range(2))
        # Unfolded, the odd entry lies in the gaps of the even one.
        low, high = even & own | odd << gap & ~own, even >> gap & own | odd & ~own
        for pair in range(2):
            order = (at + side for at in range(pair, 2 * lanes, 2) for side in (0, 2 * lanes))
            word = low.shuffle(order, high).view(u32)
            yield from (word & 0x33333333, word >> 2 & 0x33333333) if gap == 2 else [word]

    @classmethod
    @cache
    def _tables(cls) -> tuple[list[int], list[int]]:
        """Sixteen levels, the last eight negated, and each entry as a word of their numbers.

        An entry's first four weights are the word's low nibbles, and any others the high ones.
        """
        codebook = cls.codebook()
        levels = np.unique(codebook)
        shifts = [8 * (place % 4) + 4 * (place // 4) for place in range(cls.entry_size)]
        entries = (np.searchsorted(levels, codebook) << shifts).sum(1)
        eight = np.resize(levels, 8)
        return [*eight.tolist(), *(-eight).tolist()], entries.tolist()
