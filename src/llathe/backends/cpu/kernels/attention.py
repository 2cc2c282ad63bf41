"""Flash attention over the paged cache, with scores, softmax and sums in f32.

Each page yields a partial result for each query: its largest score, its sum of weights and its
weighted values. Partials are merged in page order. One thread may do that as it goes, or many may
each take a page and leave the merging to a later stage; the arithmetic is the same. Hidden keys
weigh exactly zero, so it does not matter which queries shared a tile.

Queries are kept as [kv head, token, head of the group], so the rows of a tile are neighbours that
share their keys. Scores are in units of log2, which spares the exponential a multiplication.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from llathe.backends.cpu.kernels.arithmetic.base import broadcasts
from llathe.backends.cpu.kernels.arithmetic.floats import outer_product
from llathe.backends.cpu.kernels.cache import PAGE_SIZE, STRIP, HeadPage
from llathe.backends.cpu.kernels.rows import stride_of
from llathe.jit import (
    CACHE_LINE,
    LOG2_E,
    Index,
    Pointer,
    Registers,
    Value,
    Variable,
    Work,
    clamp,
    constant,
    exp2,
    f32,
    i32,
    i64,
    kernel,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
    spans,
    tanh,
    tier,
    tiles,
    u8,
    when,
)

UNROLL = 4
STREAMS = 4
"""A page is fetched in quarters, side by side: several streams draw more than one."""
TILE_ROWS = 6
TASK_ROWS = 48
"""Queries that use a page while it is in the cache."""
LOWEST = -3e38
"""The largest score of no keys. It is finite, so that differences of it are not NaN."""


@dataclass(frozen=True)
class Heads:
    """An attention layer's shape: `group` query heads share each of `kv_heads` (GQA)."""

    kv_heads: int
    group: int
    page: HeadPage
    soft_cap: float | None
    sinks: bool

    @property
    def size(self) -> int:
        return self.page.head_size

    @property
    def task_tokens(self) -> int:
        return max(1, TASK_ROWS // self.group)

    @property
    def partial_size(self) -> int:
        """Floats in a partial result: the weighted values, the largest score, the weights' sum."""
        return self.page.padded_size + 16


@dataclass(frozen=True)
class Rotation:
    """RoPE on the first `pairs` pairs of a head's columns."""

    pairs: int
    interleaved: bool

    def apply(self, x: Pointer, table: Pointer, out: Pointer, size: int, scale: float) -> None:
        """Rotate one head. Pairs come out as (i, pairs + i), which changes no dot product."""
        n = self.pairs
        for i, lanes in spans(n, tier().lanes):
            if self.interleaved:
                both = x[2 * i].load(2 * lanes)
                first, second = both[0::2], both[1::2]
            else:
                first, second = x[i].load(lanes), x[n + i].load(lanes)
            cosine, sine = table[i].load(lanes), table[n + i].load(lanes)
            out[i].store((first * cosine - second * sine) * scale)
            out[n + i].store((first * sine + second * cosine) * scale)
        for i, lanes in spans(size - 2 * n, tier().lanes):
            out[2 * n + i].store(x[2 * n + i].load(lanes) * scale)


@kernel
def rotate_and_cache(
    work: Work,
    rows: Value,
    positions: Pointer,
    page_numbers: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    table: Pointer,
    cache: Pointer,
    page_bytes: Value,
    out: Pointer,
    *,
    heads: Heads,
    rotation: Rotation,
    scale: float,
) -> None:
    """Apply RoPE, and append keys and values to the KV cache.

    An item is a token's KV head: cache its key and value, and write its queries to `out`.
    """
    size, kv_width = heads.size, heads.kv_heads * heads.size
    scale *= 1 / heads.soft_cap if heads.soft_cap else LOG2_E
    key, value = work.scratch(f32, size), work.scratch(f32, size)
    for item in work.items():
        head, token = item // rows, item % rows
        position = positions.view(i64)[token].load()
        angles = table.view(f32, 2 * rotation.pairs)[position]
        for member in loop(heads.group):
            query = queries.view(f32, stride_of(kv_width * heads.group))[token]
            target = out.view(f32, heads.group, size)[item, member]
            rotation.apply(query[(head * heads.group + member) * size], angles, target, size, scale)
        source, source_value = (
            x.view(f32, stride_of(kv_width))[token, head * size]
            for x in (keys, keys if heads.page.latent_size else values)
        )
        rotation.apply(source, angles, key, size, 1)
        page = cache.view(u8, page_bytes)[
            page_numbers.view(i64)[token].load(), head * heads.page.bytes
        ]
        _keep_finite(key, source_value, value, size)
        heads.page.store(page, position % PAGE_SIZE, key, value)


def _keep_finite(key: Pointer, source: Pointer, value: Pointer, size: int) -> None:
    """Copy a value, moving any NaN or infinity from it to its key, where the mask can hide it.

    In the value it would reach the earlier queries of a tile, since 0 * NaN is NaN.
    """
    for column, lanes in spans(size, STRIP):
        x = source[column].load(lanes)
        finite = abs(x) < float("inf")
        value[column].store(select(finite, x, 0))
        key[column].store(select(finite, key[column].load(lanes), float("nan")))


class Task(NamedTuple):
    """A query tile: consecutive tokens of one sequence, stored as a row of i64."""

    first_token: Value
    tokens: Value
    position: Value
    page_table: Value
    """Where the sequence's pages start in the batch's list."""

    @classmethod
    def load(cls, tasks: Pointer, index: Value) -> "Task":
        count = len(cls._fields)
        return cls(*(tasks.view(i64, count)[index, field].load() for field in range(count)))

    def pages(self, window: Value) -> tuple[Value, Value]:
        """The range of pages that any of the tokens can see."""
        oldest = maximum(0, self.position + 1 - window)
        return oldest // PAGE_SIZE, (self.position + self.tokens - 1) // PAGE_SIZE + 1


@kernel
def attend(
    work: Work,
    rows: Value,
    tasks: Pointer,
    page_tables: Pointer,
    split_pages: Value,
    split_rows: Value,
    partials: Pointer,
    queries: Pointer,
    cache: Pointer,
    page_bytes: Value,
    window: Value,
    sinks: Pointer,
    out: Pointer,
    *,
    heads: Heads,
) -> None:
    """Flash attention. An item is (task, KV head), and its results go to `out`.

    If `split_pages` is not zero, an item is (task, KV head, one of that many pages), and its
    results go to `partials` [item, split_rows] for `merge_pages`.
    """
    merged = work.scratch(f32, heads.task_tokens * heads.group, heads.partial_size)
    fresh = work.scratch(f32, TILE_ROWS, heads.partial_size)
    scores = work.scratch(f32, TILE_ROWS, PAGE_SIZE)
    unfolded = HeadPage("f32", heads.page.latent_size)
    latents = work.scratch(u8, unfolded.bytes)
    split, pieces = split_pages != 0, maximum(split_pages, 1)
    for item in work.items():
        task = Task.load(tasks, item // pieces // heads.kv_heads)
        head, count = item // pieces % heads.kv_heads, task.tokens * heads.group
        first, last = task.pages(window)
        start = first + item % pieces
        stop = select(split, minimum(start + 1, last), last)
        kept = partials.view(f32, split_rows, heads.partial_size)[item]
        results = Pointer.either(split, kept, merged).view(f32, heads.partial_size)
        own = queries.view(f32, rows, heads.group, heads.size)[head, task.first_token]
        table = page_tables.view(i64)[task.page_table]

        with when((split_pages == 0) | (start >= stop)):
            for row in loop(count):
                _reset(heads, results[row])
        for index in loop(start, stop):
            page, upcoming = (
                cache.view(u8, page_bytes)[table[i].load(), head * heads.page.bytes]
                for i in (index, minimum(index + 1, last - 1))
            )
            segment = _Segment(
                heads, page, upcoming, count, task.position - index * PAGE_SIZE, window
            )
            values = heads.page, page
            if heads.page.latent_size:
                values = unfolded, latents
                heads.page.unfold(page, segment.visible(count - 1, 1)[1], *values)
            for row, size in tiles(count, range(1, TILE_ROWS + 1)):
                # A page by itself has nothing to be merged with yet.
                target = Pointer.either(split, results[row].view(f32, heads.partial_size), fresh)
                segment.multiply_keys(row, size, own, scores)
                segment.weigh(row, size, scores, target)
                segment.multiply_values(row, size, scores, *values, target)
                for member in loop(select(split, 0, size)):
                    _merge(heads, results[row + member], fresh[member])
        with when(split_pages == 0):
            for row in loop(count):
                _finish(heads, results[row], sinks, out, task, head, row)


@kernel
def merge_pages(
    work: Work,
    tasks: Pointer,
    split_pages: Value,
    split_rows: Value,
    partials: Pointer,
    sinks: Pointer,
    out: Pointer,
    *,
    heads: Heads,
) -> None:
    """Reduce `attend`'s per-page partials, as in flash-decoding. An item is (task, KV head)."""
    merged = work.scratch(f32, heads.partial_size)
    partials = partials.view(f32, split_pages, split_rows, heads.partial_size)
    for item in work.items():
        task = Task.load(tasks, item // heads.kv_heads)
        for row in loop(task.tokens * heads.group):
            _reset(heads, merged)
            for page in loop(split_pages):
                _merge(heads, merged, partials[item, page, row])
            _finish(heads, merged, sinks, out, task, item % heads.kv_heads, row)


class _Segment:
    """One page of one head, for a task whose first token is at `origin`, from the page's start."""

    def __init__(
        self,
        heads: Heads,
        page: Pointer,
        upcoming: Pointer,
        rows: Value,
        origin: Value,
        window: Value,
    ) -> None:
        self.heads, self.page, self.origin, self.window = heads, page, origin, window
        self._upcoming = Variable(upcoming.address)
        self._tiles = (rows + TILE_ROWS - 1) // TILE_ROWS

    def visible(self, row: Value, rows: int) -> tuple[Value, Value]:
        """The slots that any of the rows can see."""
        first, last = (self.origin + r // self.heads.group for r in (row, row + rows - 1))
        return clamp(first + 1 - self.window, 0, PAGE_SIZE), clamp(last + 1, 0, PAGE_SIZE)

    def multiply_keys(self, row: Value, rows: int, queries: Pointer, scores: Pointer) -> None:
        """scores[r] = queries[row + r] @ keys.T, in whole strips."""
        lanes, page = tier().lanes, self.heads.page
        offsets = range(0, _tile_width(rows), lanes)
        start, stop = self._strips(row, rows)
        own = queries[row].view(f32, self.heads.size)
        for slot in loop(start, stop, _tile_width(rows)):
            total = _zeros(len(offsets), rows)
            for first, count in spans(self.heads.size, UNROLL):
                self._prefetch(count * _tile_width(rows))
                inputs = [broadcasts(own[r, first], count) for r in range(rows)]
                for step in range(count):
                    keys = [partial(page.keys, self.page, slot, i, first + step) for i in offsets]
                    outer_product(total, keys, [partial(x, step) for x in inputs])
            for v, offset in enumerate(offsets):
                for r in range(rows):
                    scores[r, slot + offset].store(total[v, r])

    def weigh(self, row: Value, rows: int, scores: Pointer, fresh: Pointer) -> None:
        """Softmax's numerators, exp2(score - largest). The largest and the sum go to `fresh`."""
        start, stop = self._strips(row, rows)
        for r in loop(rows):
            own, (first, last) = scores[r], self.visible(row + r, 1)
            if cap := self.heads.soft_cap:
                for slot in loop(start, stop, STRIP):
                    own[slot].store(tanh(own[slot].load(STRIP)) * (cap * LOG2_E))
            with when((first > start) | (last < stop)):
                for slot in loop(start, stop, STRIP):
                    slots = constant(i32, range(STRIP)) + slot.to(i32)
                    seen = (slots >= first.to(i32)) & (slots < last.to(i32))
                    own[slot].store(select(seen, own[slot].load(STRIP), float("-inf")))
            peaks, sums = Variable(constant(f32[STRIP], LOWEST)), Variable(constant(f32[STRIP], 0))
            for slot in loop(start, stop, STRIP):
                peaks.value = maximum(own[slot].load(STRIP), peaks.value)
            peak = peaks.value.max()
            for slot in loop(start, stop, STRIP):
                weights = exp2(own[slot].load(STRIP) - peak)
                own[slot].store(weights)
                sums.value += weights
            fresh[r, self.heads.page.padded_size].store(peak.shuffle([0, 1], sums.value.sum()))

    def multiply_values(
        self,
        row: Value,
        rows: int,
        weights: Pointer,
        page: HeadPage,
        memory: Pointer,
        fresh: Pointer,
    ) -> None:
        """fresh[r] = weights[r] @ values. Slots past the last row's are stale, and are not read."""
        lanes, (start, stop) = tier().lanes, self.visible(row, rows)
        for first, width in spans(page.padded_size, _tile_width(rows)):
            offsets = range(0, width, lanes)
            total = _zeros(len(offsets), rows)
            for begin, count in _runs(start, stop):
                if memory is self.page:
                    self._prefetch(count * width)
                inputs = [broadcasts(weights[r, begin], count) for r in range(rows)]
                for step in range(count):
                    slot = begin + step
                    values = [partial(page.values, memory, slot, first, i) for i in offsets]
                    outer_product(total, values, [partial(x, step) for x in inputs])
            for v, offset in enumerate(offsets):
                for r in range(rows):
                    fresh[r, first + offset].store(total[v, r])

    def _strips(self, row: Value, rows: int) -> tuple[Value, Value]:
        start, stop = self.visible(row, rows)
        return start & -STRIP, (stop + STRIP - 1) & -STRIP

    def _prefetch(self, elements: int) -> None:
        """Fetch the next page at the pace at which the task's tiles, together, read this one."""
        size = math.ceil(elements * self.heads.page.type.bytes / STREAMS)
        for stream in range(STREAMS):
            start = Pointer.at(self._upcoming.value)[stream * self.heads.page.bytes // STREAMS]
            for line in range(0, size, CACHE_LINE):
                start[line].prefetch()
        self._upcoming.value += (size + self._tiles - 1) // self._tiles


def _runs(start: Value, stop: Value) -> Iterator[tuple[Value, int]]:
    """(first, count) over a range, UNROLL at a time while that many are left."""
    rest = stop - (stop - start) % UNROLL
    for first in loop(start, rest, UNROLL):
        yield first, UNROLL
    for first in loop(rest, stop):
        yield first, 1


def _tile_width(rows: int) -> int:
    """Four vectors, to hide a multiply-add's latency, if their sums fit the registers; else two."""
    roomy = rows * (4 + tier().by_lane) <= tier().registers - 4
    return min(STRIP, tier().lanes * (4 if roomy else 2))


def _zeros(vectors: int, rows: int) -> Registers:
    total = Registers()
    for v in range(vectors):
        for r in range(rows):
            total[v, r] = constant(f32[tier().lanes], 0)
    return total


def _reset(heads: Heads, result: Pointer) -> None:
    for column, lanes in spans(heads.page.padded_size, STRIP):
        result[column].store(constant(f32[lanes], 0))
    result[heads.page.padded_size].store(constant(f32, [LOWEST, 0]))


def _merge(heads: Heads, result: Pointer, other: Pointer) -> None:
    """Online softmax: merge the partial `other` into `result`. An empty side changes no bits."""
    size = heads.page.padded_size
    peaks = result[size].load().shuffle([0, 1], other[size].load())
    factors = exp2(peaks - peaks.max())

    def blend(column: Index, lanes: int) -> None:
        kept = result[column].load(lanes) * factors[0]
        result[column].store(multiply_add(other[column].load(lanes), factors[1], kept))

    for column, lanes in spans(size, STRIP):
        blend(column, lanes)
    blend(size + 1, 1)
    result[size].store(peaks.max())


def _finish(
    heads: Heads, result: Pointer, sinks: Pointer, out: Pointer, task: Task, head: Value, row: Value
) -> None:
    """Divide a merged result by its sum of weights, and write it to the query's place in `out`."""
    size, query_head = heads.page.value_size, head * heads.group + row % heads.group
    tokens = out.view(f32, stride_of(heads.kv_heads * heads.group * size))
    target = tokens[task.first_token + row // heads.group, query_head * size]
    peak, total = (result[heads.page.padded_size + index].load() for index in range(2))
    if heads.sinks:
        total += exp2(minimum(96, sinks.view(f32)[query_head].load() * LOG2_E - peak))
    scale = 1 / total
    for column, lanes in spans(size, STRIP):
        target[column].store(result[column].load(lanes) * scale)
