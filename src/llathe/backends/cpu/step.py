"""A batch's metadata as the kernels take it, and the division of its attention into work items."""

from typing import Any, Literal, NamedTuple

import numpy as np

from llathe.backends.cpu.kernels.attention import Heads
from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.graph import Batch, Rows, Span, SpanRows
from llathe.graph.batch import Integers
from llathe.jit import address_of
from llathe.plan import AttentionShape, query_tiles

PARTIAL_BYTES = 2**26
"""Room for attention's results by page. A step that would need more does without split-KV."""

BatchArray = Literal[
    "tokens", "positions", "output_positions", "token_types", "outputs", "first_rows", "pooled"
]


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
        self._arrays: list[Any] = []
        self._followed: dict[BatchArray, Integers] = {}
        self._tasks: dict[tuple[AttentionShape, Rows], Tasks] = {}
        self._scales: dict[Rows, int] = {}

    @classmethod
    def sample(cls, rows: int, threads: int) -> "Step":
        """A step of `rows` tokens, all with logits, to ask launchers about. It is never run."""
        return cls(Batch.of([Span([0] * rows, 0, [0], outputs=rows)]), threads, partials=0)

    def address(self, values: Any) -> int:
        self._arrays.append(array := np.array(values, np.int64))
        return address_of(array)

    def follow(self, name: BatchArray) -> int:
        """The address of a copy of one of the batch's arrays, which `refresh` keeps up to date."""
        if name not in self._followed:
            self._followed[name] = np.array(getattr(self.batch, name), np.int64)
        return address_of(self._followed[name])

    def positions(self, kind: Rows) -> int:
        return self.follow("positions" if kind == "tokens" else "output_positions")

    def refresh(self, batch: Batch) -> None:
        """Take the followed arrays from a later batch that has the same outline: see `replay`."""
        for name, array in self._followed.items():
            array[...] = getattr(batch, name)

    def adapter_scales(self, kind: Rows, adapters: int) -> int:
        """The address of float32 [rows, adapters]."""
        if kind not in self._scales:
            scales = self.batch.adapter_scales(adapters)
            scales = scales if kind == "tokens" else scales[self.batch.outputs]
            self._arrays.append(array := np.array(scales, np.float32, order="C"))
            self._scales[kind] = address_of(array)
        return self._scales[kind]

    def tasks(self, heads: Heads, shape: AttentionShape, kind: Rows) -> Tasks:
        if (shape, kind) not in self._tasks:
            self._tasks[shape, kind] = self._divide(heads, shape, self.batch.spans_of(kind))
        return self._tasks[shape, kind]

    def _divide(self, heads: Heads, shape: AttentionShape, spans: list[SpanRows]) -> Tasks:
        if not spans:
            return Tasks(0, 0, 0, 0)
        group = shape.group
        tiles = query_tiles(spans, shape, heads.task_tokens * group, PAGE_SIZE)
        # The longest go first, so that no thread starts one when the others are nearly done.
        tiles.sort(key=lambda tile: -tile.queries * tile.page_count)
        tasks = [
            (row + first // group, queries // group, table)
            for (row, _, _, table), first, queries, *_ in tiles
        ]
        costs = [tile.queries * tile.page_count for tile in tiles]
        rows, pages = max(tile.queries for tile in tiles), max(tile.page_count for tile in tiles)
        needed = len(tiles) * shape.kv_heads * pages * rows * heads.partial_size * 4
        # Split-KV, a page an item, where the longest item would be half of a thread's share, or
        # even the shortest too long to fill the gaps at the end.
        share = sum(costs) * shape.kv_heads / self.threads
        unbalanced = self.threads > 1 and max(2 * max(costs), 8 * min(costs)) > share
        split = unbalanced and pages > 1 and needed <= PARTIAL_BYTES
        return Tasks(self.address(tasks), len(tasks), pages if split else 0, rows)
