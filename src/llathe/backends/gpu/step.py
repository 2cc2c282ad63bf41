"""A batch as the shaders read it: one array of sections, with attention's tiles as tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any

import numpy as np

from llathe.backends.gpu.shader import PAGE_SIZE, Section, ceil_div
from llathe.graph import Batch, Cache, Rotary, SpanRows
from llathe.graph.batch import Integers
from llathe.plan import AttentionShape, query_tiles

SPLIT_TOKENS = 32
"""With more, a sequence's rows alone are enough workgroups."""
MOST_TASKS = 2**13


class ChunkedShape(AttentionShape):
    """Attention's shape, and the sizes that follow from heads in chunks of eight columns."""

    @property
    def chunks(self) -> int:
        return ceil_div(self.size, 8)

    @property
    def most_queries(self) -> int:
        """In a task, such that no thread sums values for more than four."""
        return min(32, 4 * (PAGE_SIZE // self.chunks))

    @property
    def query_bytes(self) -> int:
        """Of one token, after RoPE."""
        return self.kv_heads * self.group * 32 * self.chunks

    @property
    def partial_bytes(self) -> int:
        """Of one row's result for one page."""
        return self.kv_heads * 4 * (2 + self.size)


@dataclass
class TaskList:
    """The tiles of `spans` for one shader. Each has up to `height` rows, and sees up to `pages`."""

    height: int
    spans: list[SpanRows] = field(default_factory=list)
    records: list[tuple[int, ...]] = field(default_factory=list)
    pages: int = 0


class Step:
    """`words` goes to the device. Steps of the same `shape` take the same dispatches.

    The first word is left for a serial number. After the fixed sections come the angles of each
    rotation, and then the flash and the split-KV tasks of each shape of attention. `pages` says how
    many each cache must have.
    """

    def __init__(
        self, batch: Batch, rotaries: Sequence[Rotary], shapes: Sequence[ChunkedShape], room: int
    ) -> None:
        self.rows, self.sequences, self.partial_bytes = batch.rows, len(batch.spans), 0
        self.pages = {shape.cache: 0 for shape in shapes}
        tables: list[int] = []
        written: list[int] = []
        copies: list[int] = []
        for cache in Cache:
            table, moved = batch.pages_in(cache).tolist(), batch.copies_in(cache).tolist()
            used = (
                table[
                    span.table_offset : span.table_offset
                    + ceil_div(span.position + span.length, PAGE_SIZE)
                ]
                for span in batch.spans
            )
            if cache in self.pages:
                self.pages[cache] = 1 + max(chain(*moved, *used))
                copies += chain(*((cache, *pair) for pair in moved))
            tables += table
            written += batch.written_pages(cache, PAGE_SIZE)
        self.copies = bool(copies)
        self.tasks = {shape: self._divide(batch, shape, room) for shape in shapes}
        tasks = list(chain(*self.tasks.values()))
        # Flash tasks' pages change no grid, but they do the work that submissions are cut by.
        self.shape = (
            *self.rows.values(),
            self.copies,
            self.sequences == 1,
            *((each.height, len(each.records), each.pages) for each in tasks),
        )
        sections: list[Any] = [
            *(batch.tokens, batch.positions, written, batch.outputs, tables, copies),
            *(rotary.table(batch.positions).view(np.uint32).ravel() for rotary in rotaries),
            *(list(chain(*each.records)) for each in tasks),
        ]
        starts = list(accumulate(map(len, sections), initial=len(sections) + 2))
        self.words = np.concatenate([[0], starts, *sections], dtype=np.uint32, casting="unsafe")

    def replace_tokens(self, tokens: Integers) -> None:
        start = self.words[1 + Section.TOKENS]
        self.words[start : start + len(tokens)] = tokens

    def _divide(self, batch: Batch, shape: ChunkedShape, room: int) -> tuple[TaskList, TaskList]:
        """Into flash attention's tasks, which go through all their pages, and split-KV's, whose
        results for each page take `room` bytes at most. Either way gives the same bits.
        """
        decoding = all(span.length == 1 or span.length > SPLIT_TOKENS for span in batch.spans)
        flash = TaskList(shape.most_queries)
        split = TaskList(min(shape.group if decoding else 8, 8, shape.most_queries))
        partials = 0
        for span in batch.spans:
            tasks = split if span.length <= SPLIT_TOKENS else flash
            tiles = query_tiles([span], shape, tasks.height, PAGE_SIZE)
            needed = (partials + sum(x.queries * x.page_count for x in tiles)) * shape.partial_bytes
            if tasks is split and (needed > room or len(split.records) + len(tiles) > MOST_TASKS):
                tasks, tiles = flash, query_tiles([span], shape, flash.height, PAGE_SIZE)
            tasks.spans.append(span)
            start = (
                span.first_row,
                span.position,
                span.table_offset + shape.cache * len(batch.pages),
            )
            for _, first, queries, first_page, pages in tiles:
                # In the order of TASK_FIELDS.
                tasks.records.append(
                    (*start, first, first + queries - 1, first_page, pages, partials)
                )
                tasks.pages = max(tasks.pages, _coarse(pages))
                partials += queries * pages if tasks is split else 0
        self.partial_bytes = max(self.partial_bytes, partials * shape.partial_bytes)
        return flash, split


def _coarse(pages: int) -> int:
    """Rounded up by a quarter at most, so that a growing sequence seldom needs new dispatches."""
    unit = 1 << max(0, pages.bit_length() - 3)
    return ceil_div(pages, unit) * unit


def cut(batch: Batch, start: int, stop: int) -> Batch:
    """Rows `start` to `stop`, with the pages' copies if they are the first."""
    first = int(np.searchsorted(batch.starts, start, "right")) - 1
    last = int(np.searchsorted(batch.starts, stop))
    tables = batch.page_starts[first : last + 1]
    entries, copies = slice(tables[0], tables[-1]), slice(0 if start else None)
    return Batch(
        tokens=batch.tokens[start:stop],
        positions=batch.positions[start:stop],
        starts=batch.starts[first : last + 1].clip(start, stop) - start,
        pages=batch.pages[entries],
        page_starts=tables - tables[0],
        outputs=batch.outputs[(start <= batch.outputs) & (batch.outputs < stop)] - start,
        copies=batch.copies[copies],
        window_pages=batch.pages_in(Cache.WINDOW)[entries],
        window_copies=batch.copies_in(Cache.WINDOW)[copies],
    )
