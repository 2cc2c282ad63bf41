"""One step's input: prefill chunks and decode tokens of many sequences, flat and unpadded."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llathe.errors import RequestError
from llathe.formats.tensor import Floats
from llathe.frozen import Frozen
from llathe.graph.state import Cache

Integers = NDArray[np.int64]
Rows = Literal["tokens", "outputs"]
"""Whether something has a row for each of the batch's tokens, or only for its outputs."""
Copies = Sequence[tuple[int, int]]
_NO_PAIRS: Integers = np.empty((0, 2), np.int64)


class Slots(NamedTuple):
    """Where a span's recurrent state is. A slot holds one sequence's, of all layers.

    It starts from `source`, or from zeros at position 0. For each (position, slot) of `saves`, the
    state of the tokens before that position goes to that slot. The last is at the span's end, and
    only the first may overwrite the source. With no `saves`, the source is updated in place.
    """

    source: int = 0
    saves: Sequence[tuple[int, int]] = ()


FIRST_SLOT = Slots()


class Shortlist(NamedTuple):
    """Says that only the `k` highest of each row's first `tokens` logits will be used. A back end
    may then give the lowest finite float for the others, unless they are not finite.
    """

    k: int
    tokens: int


class Lookahead(NamedTuple):
    """How the tokens after a batch of one will be drawn, so that a back end may guess them and go
    on. With a second key, it may write the next position in the sequence's last page.

    Logits are cut to the `k` best that are not `forbidden`, then to `top_p`, and to those within
    `gap` of the best. They are multiplied by `scale`, and get the noise of their key.
    """

    k: int
    top_p: float
    gap: float
    scale: float
    forbidden: Integers
    keys: Sequence[int]


class Epilogue(NamedTuple):
    """A kernel's `address`, to be run over so many `items` once the logits are there. Before its
    other `arguments` it gets theirs, and the floats from one row to the next.
    """

    address: int
    items: int
    arguments: tuple[int, ...]


class Segment(NamedTuple):
    """Rows that take a recurrent state from one slot, or from zeros if that is -1, to another."""

    first_row: int
    length: int
    source: int
    target: int


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence, the first of them at `position`.

    `pages` is the sequence's page table: position p is cached in pages[p // page_size]. Logits
    are wanted for the last `outputs` tokens. Sliding-window layers use `window_pages`, if it is
    given: a table as long, whose entries before the window may be any page. `adapters` has the
    scale of each LoRA adapter, or nothing for none. A pair of texts has a `second_segment`, which
    starts at that position.
    """

    tokens: Sequence[int]
    position: int
    pages: Sequence[int]
    outputs: int = 1
    window_pages: Sequence[int] | None = None
    slots: Slots = FIRST_SLOT
    adapters: Sequence[float] = ()
    second_segment: int | None = None


class SpanRows(NamedTuple):
    """A span in its batch: `length` rows from `first_row` on, and its page table's start."""

    first_row: int
    length: int
    position: int
    table_offset: int


class Batch(Frozen):
    """The tokens and positions [rows] of all sequences, with their page (block) tables.

    Sequence s owns rows starts[s]:starts[s + 1] (vLLM's `query_start_loc`), and its page table is
    pages[page_starts[s]:page_starts[s + 1]].

    `outputs` lists the rows whose logits are wanted. `copies` [n, 2] holds (from, to) pairs of
    pages, which are copied whole and in order before anything else happens. `window_pages` and
    `window_copies` are the same for sliding-window layers, or None if they do not differ.
    `slots` are each sequence's, for recurrent layers. `inputs` [rows, width] are for a graph that
    has an `Input`. `adapters` [rows, adapters] has each row's scales, unless all are zero, and
    `second_segments` the position at which each sequence's starts, if it has one.
    """

    tokens: Integers
    positions: Integers
    starts: Integers
    pages: Integers
    page_starts: Integers
    outputs: Integers
    copies: Integers
    window_pages: Integers | None = None
    window_copies: Integers | None = None
    slots: Sequence[Slots] = ()
    inputs: Floats | None = None
    adapters: Floats | None = None
    second_segments: Sequence[int | None] = ()
    shortlist: Shortlist | None = None
    epilogue: Epilogue | None = None
    lookahead: Lookahead | None = None

    @classmethod
    def of(cls, spans: Sequence[Span], copies: Copies = (), window_copies: Copies = ()) -> "Batch":
        tokens: list[int] = []
        positions: list[int] = []
        pages: list[int] = []
        outputs: list[int] = []
        starts, page_starts, windowed, adapted = [0], [0], False, False
        for span in spans:
            tokens.extend(span.tokens)
            end = len(tokens)
            positions += range(span.position, span.position + end - starts[-1])
            outputs += range(end - span.outputs, end)
            pages.extend(span.pages)
            starts.append(end)
            page_starts.append(len(pages))
            windowed = windowed or bool(span.window_pages)
            adapted = adapted or bool(span.adapters)
        window_pages = window_pairs = None
        if windowed:
            tables = (span.window_pages or span.pages for span in spans)
            window_pages = np.fromiter(chain.from_iterable(tables), np.int64)
            window_pairs = _pairs(window_copies)
        return cls(
            tokens=np.array(tokens, np.int64),
            positions=np.array(positions, np.int64),
            starts=np.array(starts, np.int64),
            pages=np.array(pages, np.int64),
            page_starts=np.array(page_starts, np.int64),
            outputs=np.array(outputs, np.int64),
            copies=_pairs(copies),
            window_pages=window_pages,
            window_copies=window_pairs,
            slots=[span.slots for span in spans],
            adapters=_scales_by_row(spans) if adapted else None,
            second_segments=[span.second_segment for span in spans],
        )

    @cached_property
    def rows(self) -> dict[Rows, int]:
        return {"tokens": len(self.tokens), "outputs": len(self.outputs)}

    @cached_property
    def spans(self) -> list[SpanRows]:
        positions = self.positions.tolist()
        bounds = zip(pairwise(self.starts.tolist()), self.page_starts.tolist(), strict=False)
        return [SpanRows(row, stop - row, positions[row], table) for (row, stop), table in bounds]

    @cached_property
    def token_types(self) -> Integers:
        """1 for each row of a second segment, and 0 for the others."""
        types = np.zeros(len(self.tokens), np.int64)
        for span, start in zip(self.spans, self.second_segments, strict=False):
            if start is not None:
                types[span.first_row :][max(0, start - span.position) : span.length] = 1
        return types

    @cached_property
    def pooled(self) -> Integers:
        """For each output, the first row of its span and the row after the last: [outputs, 2]."""
        after = self.starts.searchsorted(self.outputs, "right")
        return np.stack([self.starts[after - 1], self.starts[after]], 1)

    @property
    def output_positions(self) -> Integers:
        return self.positions.take(self.outputs)

    @property
    def first_rows(self) -> Integers:
        return self.pooled[:, 0]

    def spans_of(self, rows: Rows) -> list[SpanRows]:
        return self.spans if rows == "tokens" else self._output_spans

    @cached_property
    def _output_spans(self) -> list[SpanRows]:
        """The runs of neighbouring outputs within a span, with rows counted among the outputs."""
        runs: list[SpanRows] = []
        starts = self.starts.tolist()
        for index, row in enumerate(outputs := self.outputs.tolist()):
            span = self.spans[bisect_right(starts, row) - 1]
            if runs and row > span.first_row and row == outputs[index - 1] + 1:
                runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
            else:
                position = span.position + row - span.first_row
                runs.append(SpanRows(index, 1, position, span.table_offset))
        return runs

    @cached_property
    def segments(self) -> list[list[Segment]]:
        """Each span's rows, cut where its recurrent state is saved."""
        cut: list[list[Segment]] = []
        for (row, length, position, _), (source, saves) in zip(self.spans, self.slots, strict=True):
            cut.append([])
            start, slot = position, source if position else -1
            for stop, target in saves or [(position + length, source)]:
                cut[-1].append(Segment(row + start - position, stop - start, slot, target))
                start, slot = stop, target
        return cut

    def adapter_scales(self, adapters: int) -> Floats:
        """Each row's scales [rows, adapters] for the first so many adapters."""
        if self.adapters is None:
            return np.zeros((len(self.tokens), adapters), np.float32)
        return self.adapters[:, :adapters]

    def pages_in(self, cache: Cache) -> Integers:
        return self.pages if cache == Cache.FULL or self.window_pages is None else self.window_pages

    def copies_in(self, cache: Cache) -> Integers:
        if cache == Cache.FULL or self.window_copies is None:
            return self.copies
        return self.window_copies

    def written_pages(self, cache: Cache, page_size: int) -> list[int]:
        """The page that each token's key and value go to: vLLM's slot mapping, by page."""
        pages = self.pages_in(cache).tolist()
        return [
            pages[span.table_offset + position // page_size]
            for span in self.spans
            for position in range(span.position, span.position + span.length)
        ]

    def check(
        self,
        *,
        max_tokens: int,
        vocabulary: int | None,
        context: int,
        pages: int,
        page_size: int | None,
    ) -> None:
        """Refuse any index that would take native code out of bounds. A model with no KV cache has
        no `page_size`, and needs no pages.

        This runs on every step, mostly on a handful of numbers, where lists are quicker than NumPy.
        """
        tokens, positions = self.tokens.tolist(), self.positions.tolist()
        starts, page_starts = self.starts.tolist(), self.page_starts.tolist()
        if not 0 < len(tokens) <= max_tokens:
            raise RequestError(f"a batch takes 1 to {max_tokens} tokens, not {len(tokens)}")
        if len(self.outputs) > len(tokens):
            raise RequestError("the batch asks for more rows of logits than it has tokens")
        if not (
            len(positions) == len(tokens)
            and len(starts) == len(page_starts)
            and _partitions(starts, len(tokens))
            and (page_size is None or _partitions(page_starts, len(self.pages)))
            and len(self.pages_in(Cache.WINDOW)) == len(self.pages)
        ):
            raise RequestError("the batch's sequences do not add up to its tokens and pages")
        _check_range("token id", tokens, vocabulary or 2**31)
        _check_range("position", positions, context)
        for numbers in (self.pages, self.copies, self.window_pages, self.window_copies):
            if numbers is not None and numbers.size:
                _check_range("page", numbers.ravel().tolist(), pages)
        _check_range("output row", self.outputs.tolist(), len(tokens))
        for (start, stop), (first, last) in zip(
            pairwise(starts), pairwise(page_starts), strict=True
        ):
            end = positions[start] + stop - start
            if stop - start > 1 and positions[start:stop] != list(range(positions[start], end)):
                raise RequestError("a sequence's positions in a batch must be consecutive")
            if page_size and end > (last - first) * page_size:
                raise RequestError(f"{last - first} pages cannot hold {end} positions")

    def check_slots(self, slots: int) -> None:
        """After `check`, the same for recurrent state. No span may write what another uses."""
        if len(self.slots) != len(self.spans):
            raise RequestError("each sequence of the batch needs slots for its recurrent state")
        for span, segments in zip(self.spans, self.segments, strict=True):
            lengths = [segment.length for segment in segments]
            if min(lengths) <= 0 or sum(lengths) != span.length:
                raise RequestError("a span's state must be saved in order, and last at its end")
        targets = [segment.target for segments in self.segments for segment in segments]
        _check_range("slot", targets + [own.source for own in self.slots], slots)
        read = {first.source for first, *_ in self.segments if first.source != first.target}
        if len(set(targets)) < len(targets) or read.intersection(targets):
            raise RequestError("a slot that is written must not be used again in the same batch")


def _scales_by_row(spans: Sequence[Span]) -> Floats:
    count = max(len(span.adapters) for span in spans)
    scales = np.array([span.adapters or [0] * count for span in spans], np.float32)
    return scales.repeat([len(span.tokens) for span in spans], 0)


def _pairs(copies: Copies) -> Integers:
    return np.array(copies, np.int64).reshape(-1, 2) if copies else _NO_PAIRS


def _partitions(starts: list[int], total: int) -> bool:
    return starts[:1] == [0] and starts[-1] == total and starts == sorted(set(starts))


def _check_range(what: str, values: list[int], limit: int) -> None:
    for value in (min(values), max(values)) if values else ():
        if not 0 <= value < limit:
            raise RequestError(f"{what} {value} is outside the range 0 to {limit - 1}")
