"""Anonymous memory mappings: zeroed, aligned, and committed only where they are touched."""

import mmap
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from llathe.errors import LlatheError
from llathe.formats.tensor import Bytes, Floats
from llathe.jit import CACHE_LINE, address_of

HUGE_PAGE = 2**21
_LINUX_NO_RESERVE = 0x4000


def reserve(size: int, purpose: str, *, huge: bool = True) -> Bytes:
    """Map `size` bytes, which are unmapped when the last view of them is dropped.

    Huge pages spare a stream of weights a TLB miss every 4 KiB, where prefetchers also stop.
    """
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, size + HUGE_PAGE)
        else:
            lazy = _LINUX_NO_RESERVE if sys.platform == "linux" else 0
            mapping = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | lazy)
    except (OSError, OverflowError) as error:
        raise LlatheError(
            f"cannot reserve {size / 2**20:,.0f} MiB for {purpose}: {error}"
        ) from None
    if huge and sys.platform == "linux":
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -address_of(memory) % HUGE_PAGE
    return memory[start : start + size]


class Recycler:
    """Allocates arrays of logits, reusing the previous one if the caller has dropped it.

    malloc maps a large array afresh each time, and for a batch's logits the page faults take a
    sixth as long as the matmul.
    """

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._lent: Callable[[], object] = lambda: None

    def take(self, rows: int, columns: int) -> Floats:
        size = 4 * rows * columns + CACHE_LINE
        if self._lent() is not None or not size <= len(self._memory) <= 2 * size:
            self._memory = np.empty(size, np.uint8)
        # The base of this array is no array, so NumPy makes it the base of all its views.
        offset = -address_of(self._memory) % CACHE_LINE
        array = np.frombuffer(self._memory.data, np.float32, rows * columns, offset)
        self._lent = weakref.ref(array)
        return array.reshape(rows, columns)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
