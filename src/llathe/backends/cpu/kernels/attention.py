"""Flash attention over the paged cache, with scores, softmax and sums in f32.

Each page yields a partial result for each query: its weighted values, its sums of weights, and
its peak: the largest score, rounded up so that merging scales by powers of two. Partials are merged
in page order. One thread may do that as it goes, or many may
each take a page and leave the merging to a later stage; the arithmetic is the same. Hidden keys
weigh exactly zero, so it does not matter which queries shared a tile.

Queries are kept as [kv head, token, head of the group], so the rows of a tile are neighbours that
share their keys. Scores are in units of log2, which spares the exponential a multiplication.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from llathe.backends.cpu.kernels.arithmetic.base import broadcasts
from llathe.backends.cpu.kernels.arithmetic.floats import outer_product
from llathe.backends.cpu.kernels.cache import PAGE_SIZE, STRIP, HeadPage
from llathe.backends.cpu.kernels.rows import Normalization, stride_of
from llathe.frozen import Frozen
from llathe.jit import (
    CACHE_LINE,
    LOG2_E,
    Index,
    Number,
    Pointer,
    Registers,
    Value,
    Variable,
    Work,
    clamp,
    constant,
    exp2,
    exp2_of_whole,
    f32,
    i32,
    i64,
    kernel,
    loop,
    maximum,
    minimum,
    multiply_add,
    pin,
    pin_address,
    repeat,
    select,
    spans,
    tanh,
    tier,
    u8,
    when,
    whole,
)

UNROLL = 4
STREAMS = 4
"""A page is fetched in quarters, side by side: several streams draw more than one."""
TILE_ROWS, WIDE_TILE_ROWS = 6, 12
"""The wide tile is for embedded broadcasts, with which it takes a quarter fewer instructions."""
SUMS = 16
"""Room for a vector of sums of weights. Its lanes are added only at the end."""
TASK_ROWS = 48
"""Queries that use a page while it is in the cache."""
AHEAD = 4
"""Tokens. A head's rows are too far apart for the processor's own prefetcher."""
LOWEST = -3e38
"""The largest score of no keys. It is finite, so that differences of it are not NaN."""


class Heads(Frozen):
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
        """Floats in a partial result: weighted values, sums and the peak, in whole lines."""
        return self.page.padded_size + 2 * SUMS

    def sums(self, result: Pointer) -> Pointer:
        return result[self.page.padded_size]

    def peak(self, result: Pointer) -> Pointer:
        return result[self.page.padded_size + SUMS]


class Rotation(Frozen):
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
    queries_norm: Pointer,
    keys_norm: Pointer,
    table: Pointer,
    cache: Pointer,
    page_bytes: Value,
    out: Pointer,
    *,
    heads: Heads,
    rotation: Rotation,
    scale: float,
    caches: bool,
    norms: tuple[Normalization | None, Normalization | None],
) -> None:
    """Apply any `norms` of queries' and keys' heads and then RoPE, and append to the KV cache.

    An item is a token's KV head: write its queries to `out` and, if `caches`, its key and value.
    """
    size, kv_width = heads.size, heads.kv_heads * heads.size
    scale *= 1 / heads.soft_cap if heads.soft_cap else LOG2_E
    key, value, normed = (work.scratch(f32, size) for _ in range(3))

    def rotate(x: Pointer, side: int, angles: Pointer, target: Pointer, scale: float) -> None:
        if norm := norms[side]:
            norm.apply(x, (queries_norm, keys_norm)[side], normed)
        rotation.apply(normed if norm else x, angles, target, size, scale)

    for item in work.items():
        head, token = item // rows, item % rows
        position = positions.view(i64)[token].load()
        angles = table.view(f32, 2 * rotation.pairs)[position]
        for member in loop(heads.group):
            query = queries.view(f32)[(head * heads.group + member) * size]
            query = query.view(f32, stride_of(kv_width * heads.group))
            query[token + AHEAD].prefetch(4 * size)
            targets = out.view(f32, heads.group, size)
            targets[item + AHEAD, member].prefetch(4 * size, write=True)
            rotate(query[token], 0, angles, targets[item, member], scale)
        if not caches:
            continue
        source, source_value = (
            x.view(f32, stride_of(kv_width))[token, head * size]
            for x in (keys, keys if heads.page.latent_size else values)
        )
        for x in (source, source_value):
            x[AHEAD * stride_of(kv_width)].prefetch(4 * size)
        rotate(source, 1, angles, key, 1)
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
        zero_if_finite = x - x  # A select on the key would become a masked store.
        value[column].store(select(zero_if_finite == 0, x, 0))
        key[column].store(key[column].load(lanes) - zero_if_finite)


class Task(NamedTuple):
    """A query tile: consecutive tokens of one sequence, stored as a row of i64."""

    first_token: Value
    tokens: Value
    page_table: Value
    """Where the sequence's pages start in the batch's list."""

    @classmethod
    def load(cls, tasks: Pointer, index: Value) -> "Task":
        count = len(cls._fields)
        return cls(*(tasks.view(i64, count)[index, field].load() for field in range(count)))

    def pages(self, position: Value, window: Value) -> tuple[Value, Value]:
        """The range of pages that any of the tokens can see, if the first is at `position`."""
        oldest = maximum(0, position + 1 - window)
        return oldest // PAGE_SIZE, (position + self.tokens - 1) // PAGE_SIZE + 1


@kernel
def attend(
    work: Work,
    rows: Value,
    tasks: Pointer,
    task_count: Value,
    positions: Pointer,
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
    """Flash attention. An item is (KV head, task), and its results go to `out`.

    If `split_pages` is not zero, an item is (KV head, task, one of that many pages), and its
    results go to `partials` [item, split_rows] for `merge_pages`.
    """
    merged = work.scratch(f32, heads.task_tokens * heads.group, heads.partial_size)
    scores, factors = (work.scratch(f32, WIDE_TILE_ROWS, size) for size in (PAGE_SIZE, 2))
    unfolded = HeadPage("f32", heads.page.latent_size)
    latents = work.scratch(u8, unfolded.bytes)
    split, pieces = split_pages != 0, maximum(split_pages, 1)
    for item in work.items():
        task = Task.load(tasks, item // pieces % task_count)
        head, count = item // pieces // task_count, task.tokens * heads.group
        position = positions.view(i64)[task.first_token].load()
        first, last = task.pages(position, window)
        start = first + item % pieces
        stop = select(split, minimum(start + 1, last), last)
        kept = partials.view(f32, split_rows, heads.partial_size)[item]
        results = Pointer.either(split, kept, merged).view(f32, heads.partial_size)
        own = queries.view(f32, rows, heads.group, heads.size)[head, task.first_token]
        table = page_tables.view(i64)[task.page_table]

        for row in loop(count):
            _reset(heads, results[row])
            own.view(f32, heads.size)[row].prefetch(4 * heads.size)
            with when(split_pages == 0):
                _place(heads, out, task, head, row).prefetch(4 * heads.page.value_size, write=True)
        for index in loop(start, stop):
            page, upcoming = (
                cache.view(u8, page_bytes)[table[i].load(), head * heads.page.bytes]
                for i in (index, minimum(index + 1, last - 1))
            )
            # The next page of a split may be another thread's, and nobody has fetched the first.
            upcoming = Pointer.either(split & (item + 1 == work.stop), page, upcoming)
            with when(split & (item == work.start) & (index + 1 < last)):
                for line in loop(0, heads.page.bytes // STREAMS, CACHE_LINE):
                    for stream in range(STREAMS):
                        page[stream * heads.page.bytes // STREAMS + line].prefetch()
            segment = _Segment(heads, page, upcoming, count, position - index * PAGE_SIZE, window)
            values = heads.page, page
            if heads.page.latent_size:
                values = unfolded, latents
                heads.page.unfold(page, segment.visible(count - 1, 1)[1], *values)
            for row, height in _tiles(count):
                for size in _each_height(heads, height):
                    segment.multiply_keys(row, size, own, scores)
                segment.weigh(row, height, scores, results, factors)
                for size in _each_height(heads, height):
                    segment.multiply_values(row, size, scores, *values, results, factors)
        with when(split_pages == 0):
            for row in loop(count):
                _finish(heads, results[row], sinks, out, task, head, row)


@kernel
def merge_pages(
    work: Work,
    tasks: Pointer,
    task_count: Value,
    split_pages: Value,
    split_rows: Value,
    partials: Pointer,
    sinks: Pointer,
    out: Pointer,
    *,
    heads: Heads,
) -> None:
    """Reduce `attend`'s per-page partials, as in flash-decoding. An item is (KV head, task)."""
    merged = work.scratch(f32, heads.partial_size)
    partials = partials.view(f32, split_pages, split_rows, heads.partial_size)
    for item in work.items():
        task = Task.load(tasks, item % task_count)
        for row in loop(task.tokens * heads.group):
            _reset(heads, merged)
            for page in loop(split_pages):
                _merge(heads, merged, partials[item, page, row])
            _finish(heads, merged, sinks, out, task, item // task_count, row)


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

    def visible(self, row: Value, rows: Index) -> tuple[Value, Value]:
        """The slots that any of the rows can see."""
        first, last = (self.origin + r // self.heads.group for r in (row, row + rows - 1))
        return clamp(first + 1 - self.window, 0, PAGE_SIZE), clamp(last + 1, 0, PAGE_SIZE)

    def multiply_keys(self, row: Value, rows: int, queries: Pointer, scores: Pointer) -> None:
        """scores[r] = queries[row + r] @ keys.T, in whole strips."""
        lanes, page = tier().lanes, self.heads.page
        offsets = range(0, _tile_width(rows), lanes)
        start, stop = self._strips(row, rows)
        for slot in loop(start, stop, _tile_width(rows)):
            total = zeros(len(offsets), rows)
            for first, count in spans(self.heads.size, _unrolled(rows)):
                self._prefetch(rows, count * _tile_width(rows))
                own = pin_address(queries[row, first]).view(f32, self.heads.size)
                inputs = [broadcasts(own[r], count) for r in range(rows)]
                for step in range(count):
                    keys = [partial(page.keys, self.page, slot, i, first + step) for i in offsets]
                    outer_product(total, keys, [partial(x, step) for x in inputs])
            for v, offset in enumerate(offsets):
                for r in range(rows):
                    scores[r, slot + offset].store(total[v, r])

    def weigh(
        self, row: Value, rows: Value, scores: Pointer, results: Pointer, factors: Pointer
    ) -> None:
        """Turn scores into softmax's numerators, exp2(score - peak), and merge their sums.

        `factors` [rows, 2] gets what the values are to be merged with. Strips that no row can see
        would only add zeros, and are left out.
        """
        lanes, strips = tier().lanes, self._strips(row, rows)
        self._mask(row, rows, scores)
        # Each row's peak is a long chain of latencies. In a loop of their own, the chains overlap.
        for r in loop(rows):
            peaks = Variable(constant(f32[STRIP], LOWEST))
            for slot in loop(*strips, STRIP):
                peaks.value = maximum(scores[r, slot].load(STRIP), peaks.value)
            factors[r].store(whole(peaks.value.max() + 0.5))
        for r in loop(rows):
            peak, sums = factors[r].load(), Variable(constant(f32[lanes], 0))
            for slot in loop(*strips, STRIP):
                for place in (scores[r, slot + offset] for offset in range(0, STRIP, lanes)):
                    place.store(weights := exp2(place.load(lanes) - peak))
                    sums.value += weights
            factors[r].store(_merge_sums(self.heads, results[row + r], peak, sums.value))

    def _mask(self, row: Value, rows: Value, scores: Pointer) -> None:
        """Apply any soft cap, and give hidden keys a score of minus infinity."""
        if cap := self.heads.soft_cap:
            for r in loop(rows):
                for slot in loop(*self._strips(row + r, 1), STRIP):
                    scores[r, slot].store(tanh(scores[r, slot].load(STRIP)) * (cap * LOG2_E))
        with when((self.visible(row + rows - 1, 1)[0] > 0) | (self.visible(row, 1)[1] < PAGE_SIZE)):
            for r in loop(rows):
                first, last = (bound.to(i32) for bound in self.visible(row + r, 1))
                for slot in loop(*self._strips(row, rows), STRIP):
                    slots, own = constant(i32, range(STRIP)) + slot.to(i32), scores[r, slot]
                    masked = select((slots >= first) & (slots < last), own.load(STRIP), -math.inf)
                    own.store(pin(masked))  # Or it is a masked store, which is microcode on Zen.

    def multiply_values(
        self,
        row: Value,
        rows: int,
        weights: Pointer,
        page: HeadPage,
        memory: Pointer,
        results: Pointer,
        factors: Pointer,
    ) -> None:
        """Merge weights[r] @ values into results[row + r].

        Slots past the last row's are stale, and are not read.
        """
        lanes, (start, stop) = tier().lanes, self.visible(row, rows)
        for first, width in spans(page.padded_size, _tile_width(rows)):
            offsets = range(0, width, lanes)
            total = zeros(len(offsets), rows)
            for begin, count in _runs(start, stop, _unrolled(rows)):
                if memory is self.page:
                    self._prefetch(rows, count * width)
                own = pin_address(weights[0, begin]).view(f32, PAGE_SIZE)
                inputs = [broadcasts(own[r], count) for r in range(rows)]
                for step in range(count):
                    slot = begin + step
                    values = [partial(page.values, memory, slot, first, i) for i in offsets]
                    outer_product(total, values, [partial(x, step) for x in inputs])
            kept = pin_address(results[row, first]).view(f32, self.heads.partial_size)
            for r in range(rows):
                pair = factors[r, 0].load(), factors[r, 1].load()
                for v, offset in enumerate(offsets):
                    _blend(kept[r, offset], total[v, r], *pair)

    def _strips(self, row: Value, rows: Index) -> tuple[Value, Value]:
        start, stop = self.visible(row, rows)
        return start & -STRIP, (stop + STRIP - 1) & -STRIP

    def _prefetch(self, rows: int, elements: int) -> None:
        """Fetch the next page at the pace at which the task's tiles, together, read this one."""
        if rows > TILE_ROWS:  # Arithmetic is the limit, and one slow stream is enough.
            Pointer.at(self._upcoming.value).prefetch()
            self._upcoming.value += CACHE_LINE
            return
        size = math.ceil(elements * self.heads.page.type.bytes / STREAMS)
        for stream in range(STREAMS):
            start = Pointer.at(self._upcoming.value)[stream * self.heads.page.bytes // STREAMS]
            for line in range(0, size, CACHE_LINE):
                start[line].prefetch()
        self._upcoming.value += (size + self._tiles - 1) // self._tiles


def _tiles(rows: Value) -> Iterator[tuple[Value, Value]]:
    """(first, count) over `rows`: any wide tiles, and then narrow ones, as even as can be."""
    row = Variable(0)
    with repeat() as go_on_while:
        left = rows - row.value
        go_on_while(left > 0)
        count = _even_height(left)
        if tier().embedded_broadcast:
            count = select(left >= WIDE_TILE_ROWS, WIDE_TILE_ROWS, count)
        yield row.value, count
        row.value += count


def _even_height(left: Number) -> Number:
    return (left - 1) // ((left + TILE_ROWS - 1) // TILE_ROWS) + 1


def _each_height(heads: Heads, height: Value) -> Iterator[int]:
    """Trace the body for each height that `_tiles` can give a task, and run it for this one."""
    sizes = set()
    for left in (tokens * heads.group for tokens in range(1, heads.task_tokens + 1)):
        while left:
            wide = tier().embedded_broadcast and left >= WIDE_TILE_ROWS
            sizes.add(size := WIDE_TILE_ROWS if wide else _even_height(left))
            left -= size
    for size in sorted(sizes):
        with when(height == size):
            yield size


def _unrolled(rows: int) -> int:
    """Steps in a tile's loop. With eight, AVX2's for prompts reads a line for each prefetch."""
    return 2 * UNROLL if rows == TILE_ROWS and tier().lanes == 8 else UNROLL


def _runs(start: Value, stop: Value, length: int) -> Iterator[tuple[Value, int]]:
    """(first, count) over a range, `length` at a time while that many are left."""
    rest = stop - (stop - start) % length
    for first in loop(start, rest, length):
        yield first, length
    for first in loop(rest, stop):
        yield first, 1


def _tile_width(rows: int) -> int:
    """Four vectors, to hide a multiply-add's latency, if their sums fit the registers; else two."""
    roomy = rows * (4 + tier().by_lane) <= tier().registers - 4
    return min(STRIP, tier().lanes * (4 if roomy else 2))


def zeros(vectors: int, rows: int) -> Registers:
    """A register tile's sums, by (vector, row)."""
    total = Registers()
    for v in range(vectors):
        for r in range(rows):
            total[v, r] = constant(f32[tier().lanes], 0)
    return total


def _reset(heads: Heads, result: Pointer) -> None:
    for column, lanes in spans(heads.page.padded_size + SUMS, STRIP):
        result[column].store(constant(f32[lanes], 0))
    heads.peak(result).store(LOWEST)


def _merge(heads: Heads, result: Pointer, other: Pointer) -> None:
    """Online softmax: merge the partial `other` into `result`. An empty side changes no bits."""
    sums = heads.sums(other).load(tier().lanes)
    factors = _merge_sums(heads, result, heads.peak(other).load(), sums)
    for column, lanes in spans(heads.page.padded_size, STRIP):
        _blend(result[column], other[column].load(lanes), factors[0], factors[1])


def _merge_sums(heads: Heads, result: Pointer, peak: Value, sums: Value) -> Value:
    """Merge a peak and its sums into `result`, and return the factors for the old and the new."""
    old = heads.peak(result).load()
    heads.peak(result).store(higher := maximum(old, peak))
    factors = exp2_of_whole(old.shuffle([0, 1], peak) - higher)
    _blend(heads.sums(result), sums, factors[0], factors[1])
    return factors


def _blend(place: Pointer, new: Value, old_factor: Value, new_factor: Value) -> None:
    place.store(multiply_add(new, new_factor, place.load(new.type.lanes) * old_factor))


def _place(heads: Heads, out: Pointer, task: Task, head: Value, row: Value) -> Pointer:
    """Where a query's result goes."""
    size, query_head = heads.page.value_size, head * heads.group + row % heads.group
    tokens = out.view(f32, stride_of(heads.kv_heads * heads.group * size))
    return tokens[task.first_token + row // heads.group, query_head * size]


def _finish(
    heads: Heads, result: Pointer, sinks: Pointer, out: Pointer, task: Task, head: Value, row: Value
) -> None:
    """Divide a merged result by its sum of weights, and write it to the query's place in `out`."""
    size, query_head = heads.page.value_size, head * heads.group + row % heads.group
    target = _place(heads, out, task, head, row)
    peak, total = heads.peak(result).load(), heads.sums(result).load(tier().lanes).sum()
    if heads.sinks:
        total += exp2(minimum(96, sinks.view(f32)[query_head].load() * LOG2_E - peak))
    for column, lanes in spans(size, STRIP):
        target[column].store(result[column].load(lanes) / total)
