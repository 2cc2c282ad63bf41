"""A batch's metadata as the kernels take it, and the division of its attention into work items."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from llathe.backends.cpu.kernels.attention import Heads
from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.graph import Batch
from llathe.jit import address_of

PARTIAL_BYTES = 2**26
"""Room for attention's results by page. A step that would need more keeps its tasks whole."""


class Tasks(NamedTuple):
    """The arguments of `attend` that list its query tiles, and how they are split by page."""

    address: int
    number: int
    split_pages: int
    split_rows: int


class Step:
    """One batch's metadata. It keeps alive every array whose address it hands out."""

    def __init__(self, batch: Batch, threads: int, partials: int) -> None:
        self.batch, self.threads, self.partials = batch, threads, partials
        self.rows = {"tokens": len(batch.tokens), "outputs": len(batch.outputs)}
        self._arrays: list[Any] = []
        self._tasks: dict[tuple[Heads, int], Tasks] = {}
        positions, pages = batch.positions.tolist(), batch.pages.tolist()
        bounds = zip(pairwise(batch.starts.tolist()), batch.page_starts.tolist(), strict=False)
        self.sequences = [
            (start, stop - start, positions[start], at) for (start, stop), at in bounds
        ]
        """Each sequence's first row, number of rows, position, and the start of its page table."""
        self.page_numbers = self.address(
            [
                pages[table + (position + offset) // PAGE_SIZE]
                for _, count, position, table in self.sequences
                for offset in range(count)
            ]
        )
        """The page that each token's key and value go to."""

    def address(self, values: Any) -> int:
        self._arrays.append(array := np.ascontiguousarray(values, np.int64))
        return address_of(array)

    def tasks(self, heads: Heads, window: int) -> Tasks:
        if (heads, window) not in self._tasks:
            self._tasks[heads, window] = self._divide(heads, window)
        return self._tasks[heads, window]

    def _divide(self, heads: Heads, window: int) -> Tasks:
        size = heads.task_tokens
        tasks = [
            (start + offset, min(size, count - offset), position + offset, table)
            for start, count, position, table in self.sequences
            for offset in range(0, count, size)
        ]
        # The longest go first, so that no thread starts one when the others are nearly done.
        tasks.sort(key=lambda task: -task[1] * min(task[2] + 1, window))
        pages = [
            (position + count - 1) // PAGE_SIZE - max(0, position + 1 - window) // PAGE_SIZE + 1
            for _, count, position, _ in tasks
        ]
        costs = [task[1] * count for task, count in zip(tasks, pages, strict=True)]
        rows = max(task[1] for task in tasks) * heads.group
        needed = len(tasks) * heads.kv_heads * max(pages) * rows * heads.partial_size * 4
        # Split by page where one item would be a large part of a thread's share.
        lumpy = self.threads > 1 and 8 * self.threads * max(costs) > sum(costs) * heads.kv_heads
        split = lumpy and max(pages) > 1 and needed <= PARTIAL_BYTES
        return Tasks(self.address(tasks), len(tasks), max(pages) if split else 0, rows)
