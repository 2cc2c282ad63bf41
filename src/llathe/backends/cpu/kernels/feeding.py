"""Keeping a tile fed: prefetches among its multiplies, and unpacked weights kept for reuse.

Both work by wrapping the lazy vectors that a tile reads. Prefetches must be spread out like this:
in a burst they fill the queue of misses, and are slower than none.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any

from llathe.backends.cpu.kernels.arithmetic.base import Unpacked, Vectors
from llathe.backends.cpu.kernels.layouts import GROUPS
from llathe.jit import CACHE_LINE, Index, Pointer, Type, Value, Variable, Work, loop, tier, u8


def _before_each_step(groups: list[Unpacked], action: Callable[[int], None]) -> list[Unpacked]:
    """`action` gets the number of steps that have been traced so far."""
    (first, *others), traced = groups, count()

    def weights(step: Index) -> Value:
        action(next(traced))
        return first.weights.at(step)

    return [first._replace(weights=Vectors(first.weights.length, weights)), *others]


def prefetching(groups: list[Unpacked], upcoming: Pointer, size: int) -> list[Unpacked]:
    """A block that, unrolled, fetches `size` bytes at `upcoming` in the course of its steps."""
    steps, lines = groups[0].weights.length, math.ceil(size / CACHE_LINE)

    def fetch(step: int) -> None:
        for line in range(step * lines // steps, (step + 1) * lines // steps):
            upcoming[line * CACHE_LINE].prefetch()

    return _before_each_step(groups, fetch)


class PacedPrefetch:
    """Fetches the slice at `upcoming` in the time that `tiles` spend on this one."""

    def __init__(self, upcoming: Pointer, block_bytes: int, tiles: Value) -> None:
        self._address, self._block_bytes, self._tiles = (
            Variable(upcoming.address),
            block_bytes,
            tiles,
        )

    def __call__(self, groups: list[Unpacked]) -> list[Unpacked]:
        steps = groups[0].weights.length
        # As seldom as lets two tiles reach every line. No rolled loop has under four steps a turn.
        steps_a_line = 2 * steps * CACHE_LINE // self._block_bytes
        period = 4 if steps_a_line >= 4 else 2 if steps_a_line >= 2 else 1
        fetches = self._tiles * (steps // period)
        pace = (self._block_bytes + fetches - 1) // fetches

        def fetch(step: int) -> None:
            if step % period == 0:
                Pointer.at(self._address.value).prefetch()
                self._address.value += pace

        return _before_each_step(groups, fetch)

    def all_at_once(self) -> None:
        """One tile's share of one block, for a tile unit, whose steps are too few to pace by."""
        share = (self._block_bytes + self._tiles - 1) // self._tiles
        for offset in loop(0, share, CACHE_LINE):
            Pointer.at(self._address.value)[offset].prefetch()
        self._address.value += share


class Strip:
    """Room for `blocks` blocks of a panel, each unpacked like `sample`: [block, vector, group]."""

    def __init__(self, work: Work, blocks: int, sample: Unpacked) -> None:
        self._lengths = [vectors.length if vectors else 0 for vectors in sample]
        self._types: dict[int, Type] = {}
        self._memory = work.scratch(u8, blocks, sum(self._lengths), GROUPS, 4 * tier().lanes)

    def record(self, block: Value, groups: list[Unpacked]) -> list[Unpacked]:
        """The same vectors, each also stored here when a tile reads it."""

        def read(group: int, field: int, index: int) -> Value:
            vectors = groups[group][field]
            assert vectors
            vector = vectors.at(index)
            self._types[field] = vector.type
            self._place(block, group, field, index).store(vector)
            return vector

        return self._groups(cache(read))

    def fill(self, block: Value, groups: list[Unpacked]) -> None:
        for group in self.record(block, groups):
            for vectors in filter(None, group):
                for index in range(vectors.length):
                    vectors.at(index)

    def replay(self, block: Value) -> list[Unpacked]:
        return self._groups(lambda *where: self._place(block, *where).load())

    def weights(self, block: Value, index: Index) -> Pointer:
        """[?, group, bytes], from the `index`th vector on."""
        return self._memory[block, index]

    def _groups(self, read: Callable[..., Value]) -> list[Unpacked]:
        def vectors(group: int, field: int) -> Any:
            length = self._lengths[field]
            return Vectors(length, partial(read, group, field)) if length else None

        fields = range(len(self._lengths))
        return [Unpacked(*(vectors(group, field) for field in fields)) for group in range(GROUPS)]

    def _place(self, block: Value, group: int, field: int, index: Index) -> Pointer:
        place = self._memory[block, sum(self._lengths[:field]) + index, group]
        return place.view(self._types[field])
