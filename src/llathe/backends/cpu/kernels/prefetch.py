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
        # The longest period at which the fewest tiles still reach every cache line. It is at most
        # four, the fewest steps in the body of a rolled loop.
        steps_a_line = self._fewest * steps * CACHE_LINE // self._block_bytes
        period = 4 if steps_a_line >= 4 else 2 if steps_a_line >= 2 else 1
        fetches = self._tiles * (steps // period)
        pace = (self._block_bytes + fetches - 1) // fetches

        traced = count()

        def fetch(_: object) -> None:
            if next(traced) % period == 0:
                Pointer.at(self._address.value).prefetch()
                self._address.value += pace

        return _before_each_step(groups, fetch)

    def all_at_once(self) -> None:
        """Prefetch one tile's share of one block in a burst: AMX has too few steps to pace by."""
        share = (self._block_bytes + self._tiles - 1) // self._tiles
        for offset in loop(0, share, CACHE_LINE):
            Pointer.at(self._address.value)[offset].prefetch()
        self._address.value += share
