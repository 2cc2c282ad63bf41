"""Software prefetch of weights and activations, interleaved with a tile's multiplies.

It works by wrapping the lazy vectors that a tile reads. Prefetches must be spread out like this: in
a burst they fill the queue of cache misses, and are slower than none.
"""

import math
from collections.abc import Callable
from itertools import count
from typing import Any

from llathe.backends.cpu.kernels.arithmetic.base import Stretched, Unpacked, Vectors
from llathe.jit import CACHE_LINE, Index, Pointer, Value, Variable, loop


def _before_each_step(groups: list[Unpacked], action: Callable[[Any], None]) -> list[Unpacked]:
    """Wrap `groups` so that `action(step)` runs before each load of weights."""
    first, *others = groups

    def weights(step: Index | Stretched) -> Value:
        action(step)
        return first.weights.at(step)

    return [first._replace(weights=Vectors(first.weights.length, weights)), *others]


def prefetching(groups: list[Unpacked], upcoming: Pointer, size: int) -> list[Unpacked]:
    """Wrap a block so that it prefetches `size` bytes at `upcoming` over its steps."""
    total = groups[0].weights.length

    def fetch(step: int | Stretched) -> None:
        if isinstance(step, Stretched):
            spread(step.stretch, step.length, step.place)
        else:
            spread(0, total, step)

    def spread(stretch: Index, steps: int, place: int) -> None:
        share = size * steps // total
        lines = math.ceil(share / CACHE_LINE)
        for line in range(place * lines // steps, (place + 1) * lines // steps):
            upcoming[stretch * share + line * CACHE_LINE].prefetch(once=True)

    return _before_each_step(groups, fetch)


class PacedPrefetch:
    """Prefetches `block_bytes` for each block, from `upcoming` on, evenly over a slice's `tiles`.

    There are at least `fewest` of those.
    """

    def __init__(self, upcoming: Pointer, block_bytes: int, tiles: Index, fewest: int = 2) -> None:
        self._address, self._block_bytes = Variable(upcoming.address), block_bytes
        self._tiles, self._fewest = tiles, fewest

    def __call__(self, groups: list[Unpacked]) -> list[Unpacked]:
        steps = groups[0].weights.length
        # The longest period at which the fewest tiles still reach every cache line.
        steps_a_line = self._fewest * steps * CACHE_LINE // self._block_bytes
        if steps_a_line >= steps:
            self._fetch(self._pace(1))
            return groups
        # Within a block it is at most four, the fewest steps in the body of a rolled loop.
        period = 4 if steps_a_line >= 4 else 2 if steps_a_line >= 2 else 1
        pace, traced = self._pace(steps // period), count()

        def fetch(_: object) -> None:
            if next(traced) % period == 0:
                self._fetch(pace)

        return _before_each_step(groups, fetch)

    def all_at_once(self) -> None:
        """Prefetch one tile's share of one block in a burst: AMX has too few steps to pace by."""
        share = self._pace(1)
        for offset in loop(0, share, CACHE_LINE):
            Pointer.at(self._address.value)[offset].prefetch()
        self._address.value += share

    def _pace(self, fetches: int) -> Index:
        """The bytes from one prefetch to the next, if each tile has `fetches` for a block."""
        total = self._tiles * fetches
        return (self._block_bytes + total - 1) // total

    def _fetch(self, pace: Index) -> None:
        Pointer.at(self._address.value).prefetch()
        self._address.value += pace
