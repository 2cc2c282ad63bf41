"""Anonymous memory mappings: zeroed, aligned, and committed only where they are touched."""

import mmap
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from llathe.backends.capacity import OutOfMemoryError, spare_address_space
from llathe.formats.tensor import Bytes, Floats
from llathe.graph.batch import Integers
from llathe.jit import CACHE_LINE, address_of

HUGE_PAGE = 2**21
_LINUX_NO_RESERVE = 0x4000
LEAST_GROWTH = 2**26
"""The bytes by which `Blocks` grow, or by a quarter if that is more."""


def reserve(size: int, purpose: str, *, huge: bool = True) -> Bytes:
    """Map `size` bytes, which are unmapped when the last view of them is dropped.

    Huge pages spare a stream of weights a TLB miss every 4 KiB, where prefetchers also stop.
    """
    failure = f"out of memory: cannot reserve {size / 2**20:,.0f} MiB for {purpose}"
    if (room := spare_address_space()) is not None and size > room:
        raise OutOfMemoryError(f"{failure}: ulimit -v leaves {room / 2**20:,.0f} MiB")
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, size + HUGE_PAGE)
        else:
            lazy = _LINUX_NO_RESERVE if sys.platform == "linux" else 0
            mapping = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | lazy)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"{failure}: {error}") from None
    if huge and sys.platform == "linux":
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -address_of(memory) % HUGE_PAGE
    return memory[start : start + size]


class Blocks:
    """Up to `most` numbered blocks of `size` bytes, which are mapped as they are first needed.

    Even untouched memory counts against `ulimit -v`, and against Windows's commit limit. No block
    is ever moved or copied. Instead each mapping is put a whole number of blocks away from the
    first, so kernels take them all as one array at `address`, given `indices` in place of numbers.
    `place` is called on each new mapping.
    """

    def __init__(self, most: int, size: int, purpose: str, place: Callable[[Bytes], None]) -> None:
        self._most, self._size, self._purpose, self._place = most, size, purpose, place
        self._blocks: list[Bytes] = []
        self._indices: Integers = np.empty(0, np.int64)
        self.address, self.contiguous = 0, True
        self.grow(1)

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, number: int) -> Bytes:
        return self._blocks[number]

    def indices(self, numbers: Integers) -> Integers:
        """They equal the `numbers` while the blocks are `contiguous`, and may then be negative."""
        return self._indices[numbers]

    def grow(self, count: int) -> None:
        """Have at least `count` blocks."""
        if (missing := count - len(self)) > 0:
            step = min(max(LEAST_GROWTH // self._size, len(self) // 4), self._most - len(self))
            try:
                self._map(max(missing, step))
            except OutOfMemoryError:
                self._map(missing)

    def _map(self, count: int) -> None:
        size, is_first = self._size, not self._blocks
        self._place(memory := reserve((count + (not is_first)) * size, self._purpose))
        self.address, self.contiguous = self.address or address_of(memory), is_first
        start = (self.address - address_of(memory)) % size
        first = (address_of(memory) + start - self.address) // size
        self._indices = np.concatenate([self._indices, first + np.arange(count)])
        self._blocks += list(memory[start : start + count * size].reshape(count, size))


class Recycler:
    """Allocates arrays of logits, reusing the previous one if the caller has dropped it.

    malloc maps a large array afresh each time, and for a batch's logits the page faults take a
    sixth as long as the matmul.
    """

    def __init__(self) -> None:
        self._allocate(0)
        self._lent: Callable[[], object] = lambda: None

    def _allocate(self, size: int) -> None:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        offset = -address_of(memory) % CACHE_LINE
        self._memory, self.address = (
            memory.data[offset : offset + size],
            address_of(memory) + offset,
        )

    def take(self, rows: int, columns: int) -> Floats:
        """The array is at `address`."""
        size = 4 * rows * columns
        if self._lent() is not None or not size <= len(self._memory) <= 2 * size:
            self._allocate(size)
        # The base of this array is no array, so NumPy makes it the base of all its views.
        array = np.frombuffer(self._memory, np.float32, rows * columns)
        self._lent = weakref.ref(array)
        return array.reshape(rows, columns)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
