"""A batch as the shaders read it: one array of sections, with attention's tiles as tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, NamedTuple, Self

import numpy as np

from llathe.backends.gpu.shader import PAGE_SIZE, SHORTLIST_ENTRIES, Section, ceil_div
from llathe.graph import (
    Attention,
    Batch,
    BidirectionalAttention,
    Cache,
    Graph,
    Rotary,
    Rows,
    SharedAttention,
    Slots,
    SpanRows,
)
from llathe.plan import AttentionShape, Stage, query_tiles
from llathe.plan.attention import NO_WINDOW

SPLIT_TOKENS = 32
"""With more, a sequence's rows alone are enough workgroups."""
MOST_TASKS = 2**13


class ChunkedShape(AttentionShape):
    """Attention's shape, and the sizes that follow from heads in chunks of eight columns.

    Its queries are the batch's `rows`, and see so many positions `ahead`.
    """

    rows: Rows = "tokens"
    ahead: int = 0

    @classmethod
    def of_rows(cls, node: Attention | BidirectionalAttention, rows: Rows) -> Self:
        if isinstance(node, Attention):
            return replace(cls.of(node), rows=rows)
        reach = NO_WINDOW // 2 if node.reach is None else min(node.reach, NO_WINDOW // 2)
        sizes = node.kv_heads, node.width // node.keys.width, node.head_size
        return cls(*sizes, reach + 1, Cache.FULL, rows, reach)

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


class Sections(NamedTuple):
    """What a model's steps upload besides the sections that all have."""

    rotaries: list[Rotary]
    shapes: list[ChunkedShape]
    adapters: int
    recurrent: bool
    whole_texts: bool

    @classmethod
    def of(cls, graph: Graph, stages: Sequence[Stage]) -> "Sections":
        nodes = [x.node.owner if isinstance(x.node, SharedAttention) else x.node for x in stages]
        attentions = [
            (node, stage.out.rows)
            for node, stage in zip(nodes, stages, strict=True)
            if isinstance(node, Attention | BidirectionalAttention)
        ]
        rotaries = dict.fromkeys(node.rotary for node, _ in attentions if node.rotary)
        shapes = dict.fromkeys(ChunkedShape.of_rows(*each) for each in attentions)
        kinds = graph.adapters, graph.slot_bytes > 0, graph.needs_whole_texts
        return cls(list(rotaries), list(shapes), *kinds)

    def tasks_of(self, shape: ChunkedShape) -> int:
        """The section of a shape's flash tasks."""
        return len(Section) + len(self.rotaries) + 2 * self.shapes.index(shape)

    def optional(self, batch: Batch) -> list[Any]:
        """Those from TOKEN_TYPES to FIRST_SEGMENTS."""
        sections: list[Any] = [[]] * 5
        if self.whole_texts:
            sections[:2] = batch.token_types, batch.pooled.ravel()
        if self.adapters:
            sections[2] = batch.adapter_scales(self.adapters).ravel().view(np.uint32)
        if self.recurrent:
            sections[3] = [*chain(*chain(*batch.segments))]
            sections[4] = [*accumulate(map(len, batch.segments), initial=0)]
        return sections


class Step:
    """`words` goes to the device. Steps of the same `shape` take the same dispatches.

    The first word is left for a serial number. After the fixed sections come the angles of each
    rotation, and then the flash and the split-KV tasks of each shape of attention. `pages` says how
    many each cache must have, and `slots` how many recurrent states there must be.
    """

    def __init__(self, batch: Batch, model: Sections, room: int) -> None:
        shapes = model.shapes
        if model.whole_texts and not len(batch.pages):
            batch = _with_own_pages(batch)
        segments = chain(*batch.segments) if model.recurrent else ()
        self.slots = 1 + max((max(x.source, x.target) for x in segments), default=-1)
        self.shortlisted = is_shortlisted(batch)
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
            written += batch.written_pages(cache, PAGE_SIZE) if shapes else ()
        self.copies = bool(copies)
        self.tasks = {shape: self._divide(batch, shape, room) for shape in shapes}
        tasks = list(chain(*self.tasks.values()))
        # Flash tasks' pages change no grid, but they do the work that submissions are cut by.
        self.shape = (
            *self.rows.values(),
            self.copies,
            self.sequences if model.recurrent else self.sequences == 1,
            self.shortlisted,
            *((each.height, len(each.records), each.pages) for each in tasks),
        )
        sections: list[Any] = [
            *(batch.tokens, batch.positions, written, batch.outputs, tables, copies),
            batch.shortlist if self.shortlisted else (),
            *model.optional(batch),
            *(rotary.table(batch.positions).view(np.uint32).ravel() for rotary in model.rotaries),
            *(list(chain(*each.records)) for each in tasks),
        ]
        starts = list(accumulate(map(len, sections), initial=len(sections) + 2))
        self.words = np.concatenate([[0], starts, *sections], dtype=np.uint32, casting="unsafe")

    def _divide(self, batch: Batch, shape: ChunkedShape, room: int) -> tuple[TaskList, TaskList]:
        """Into flash attention's tasks, which go through all their pages, and split-KV's, whose
        results for each page take `room` bytes at most. Either way gives the same bits.
        """
        spans = batch.spans_of(shape.rows)
        decoding = all(span.length == 1 or span.length > SPLIT_TOKENS for span in spans)
        flash = TaskList(shape.most_queries)
        split = TaskList(min(shape.group if decoding else 8, 8, shape.most_queries))
        partials = 0
        for span in spans:
            tasks = split if span.length <= SPLIT_TOKENS and not shape.ahead else flash
            tiles = query_tiles([span], shape, tasks.height, PAGE_SIZE)
            needed = (partials + sum(x.queries * x.page_count for x in tiles)) * shape.partial_bytes
            if tasks is split and (needed > room or len(split.records) + len(tiles) > MOST_TASKS):
                tasks, tiles = flash, query_tiles([span], shape, flash.height, PAGE_SIZE)
            tasks.spans.append(span)
            start = (
                span.first_row,
                span.position,
                span.position + span.length,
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


def is_shortlisted(batch: Batch) -> bool:
    return bool(batch.shortlist and 0 < batch.shortlist.k <= SHORTLIST_ENTRIES // 2)


def _with_own_pages(batch: Batch) -> Batch:
    """An encoder's texts have no pages, so each gets some for this step."""
    ends = (span.position + span.length for span in batch.spans)
    starts = np.cumsum([0, *(ceil_div(end, PAGE_SIZE) for end in ends)])
    return replace(batch, pages=np.arange(starts[-1]), page_starts=starts)


def _coarse(pages: int) -> int:
    """Rounded up by a quarter at most, so that a growing sequence seldom needs new dispatches."""
    unit = 1 << max(0, pages.bit_length() - 3)
    return ceil_div(pages, unit) * unit


def cut(batch: Batch, start: int, stop: int, recurrent: bool = False) -> Batch:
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
        slots=[_cut_slots(batch, n, start, stop) for n in range(first, last)] if recurrent else (),
        inputs=None if batch.inputs is None else batch.inputs[start:stop],
        adapters=None if batch.adapters is None else batch.adapters[start:stop],
        second_segments=batch.second_segments[first:last],
        shortlist=batch.shortlist,
    )


def _cut_slots(batch: Batch, sequence: int, start: int, stop: int) -> Slots:
    """A segment that is cut in two leaves its state in its own target, and goes on from there."""
    span, segments = batch.spans[sequence], batch.segments[sequence]
    own = [x for x in segments if x.first_row < stop and x.first_row + x.length > start]
    source = own[0].target if own[0].first_row < start else max(own[0].source, 0)
    ends = (min(x.first_row + x.length, stop) - span.first_row + span.position for x in own)
    return Slots(source, [(end, x.target) for end, x in zip(ends, own, strict=True)])
