"""The base class of the types whose weights come from a codebook, four or eight at a time.

No vector instruction looks a few hundred entries up quickly: a gather is microcode on AMD's cores,
and on Intel's that are patched against Downfall. So each lane is loaded by itself. Unrolled, those
loads would overflow the instruction caches. A small loop decodes a block to the stack instead, and
tiles read their codes from there.
"""

import operator
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from llathe.backends.cpu.kernels.layouts import QuantizedLayout, Words, bits
from llathe.jit import (
    Index,
    Pointer,
    Value,
    constant,
    constant_array,
    i32,
    i64,
    look_up,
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
Bits = Sequence[int]
"""A number, as the places of its bits in the file's block, the lowest first."""


class CodebookLayout(QuantizedLayout):
    """weight = scale * part_scale * sign * codebook[index][place in the entry].

    Part scales are odd, and the file has only their upper bits.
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
        table, codebook = [(x + offset) % 256 for x in levels], constant_array(u32, entries)
        indices, signs = self._spread_indices(), stack_array(u32, stretches, lanes)
        words = [self.signs(stretch) for stretch in range(stretches)]
        for index, word in enumerate(words):
            if word is not None:
                signs[index].store(word)
        codes = stack_array(i32, stretches, STRETCH // 4, lanes)
        for stretch in loop(stretches):
            negative = signs[stretch].load(lanes)
            for entry in range(STRETCH // self.entry_size):
                places = indices[stretch, entry // 4]
                word = vector_of(
                    codebook[places[row, entry % 4].load().to(i64)].load() for row in range(lanes)
                )
                if self.entry_size == 4:
                    quads = [word | bits(negative, entry % 2 * 4 + entry // 2, 1, to=3)]
                else:
                    if words[0] is not None:
                        word |= negative << 3 - entry & 0x88888888
                    quads = [bits(word, 0, 4), bits(word, 4, 4)]
                for step, quad in enumerate(quads, entry * len(quads)):
                    codes[stretch, step].store(look_up(table, quad.view(u8)).view(i32))
        return codes.view(i32, lanes)

    def _spread_indices(self) -> Pointer:
        """The block's indices, where one load gets each: u16 [stretches, quads, lanes, 4]."""
        lanes, quads = tier().lanes, STRETCH // self.entry_size // 4
        indices = stack_array(u16, self.size // STRETCH, quads, lanes, 4)
        for quad in range(self.size // self.entry_size // 4):
            low, high = self.indices(4 * quad)
            high = constant(low.type, 0) if high is None else high
            order = (at + side for at in range(4 * lanes) for side in (0, 4 * lanes))
            indices[divmod(quad, quads)].store(low.view(u8).shuffle(order, high.view(u8)).view(u16))
        return indices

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
