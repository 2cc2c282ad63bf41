"""One step's input: prefill chunks and decode tokens of many sequences, flat and unpadded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llathe.errors import RequestError
from llathe.graph.state import Cache

Integers = NDArray[np.int64]
Rows = Literal["tokens", "outputs"]
"""Whether something has a row for each of the batch's tokens, or only for its outputs."""
Copies = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence, the first of them at `position`.

    `pages` is the sequence's page table: position p is cached in pages[p // page_size]. Logits
    are wanted for the last `outputs` tokens. Sliding-window layers use `window_pages`, if it is
    given: a table as long, whose entries before the window may be any page.
    """

    tokens: Sequence[int]
    position: int
    pages: Sequence[int]
    outputs: int = 1
    window_pages: Sequence[int] | None = None


class SpanRows(NamedTuple):
    """A span in its batch: `length` rows from `first_row` on, and its page table's start."""

    first_row: int
    length: int
    position: int
    table_offset: int


@dataclass(frozen=True)
class Batch:
    """The tokens and positions [rows] of all sequences, with their page (block) tables.

    Sequence s owns rows starts[s]:starts[s + 1] (vLLM's `query_start_loc`), and its page table is
    pages[page_starts[s]:page_starts[s + 1]].

    `outputs` lists the rows whose logits are wanted. `copies` [n, 2] holds (from, to) pairs of
    pages, which are copied whole and in order before anything else happens. `window_pages` and
    `window_copies` are the same for sliding-window layers, or None if they do not differ.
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

    @classmethod
    def of(cls, spans: Sequence[Span], copies: Copies = (), window_copies: Copies = ()) -> "Batch":
        starts = [0, *accumulate(len(span.tokens) for span in spans)]
        positions = (range(span.position, span.position + len(span.tokens)) for span in spans)
        outputs = (range(end - s.outputs, end) for s, end in zip(spans, starts[1:], strict=True))
        windowed = any(span.window_pages for span in spans)
        windows = chain.from_iterable(span.window_pages or span.pages for span in spans)
        return cls(
            tokens=np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int64),
            positions=np.fromiter(chain.from_iterable(positions), np.int64),
            starts=np.array(starts, np.int64),
            pages=np.fromiter(chain.from_iterable(span.pages for span in spans), np.int64),
            page_starts=np.array([0, *accumulate(len(span.pages) for span in spans)], np.int64),
            outputs=np.fromiter(chain.from_iterable(outputs), np.int64),
            copies=np.array(copies, np.int64).reshape(-1, 2),
            window_pages=np.fromiter(windows, np.int64) if windowed else None,
            window_copies=np.array(window_copies, np.int64).reshape(-1, 2) if windowed else None,
        )

    @cached_property
    def rows(self) -> dict[Rows, int]:
        return {"tokens": len(self.tokens), "outputs": len(self.outputs)}

    @cached_property
    def spans(self) -> list[SpanRows]:
        positions = self.positions.tolist()
        bounds = zip(pairwise(self.starts.tolist()), self.page_starts.tolist(), strict=False)
        return [SpanRows(row, stop - row, positions[row], table) for (row, stop), table in bounds]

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
        self, *, max_tokens: int, vocabulary: int, context: int, pages: int, page_size: int
    ) -> None:
        """Refuse any index that would take native code out of bounds.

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
            and _partitions(page_starts, len(self.pages))
            and len(self.pages_in(Cache.WINDOW)) == len(self.pages)
        ):
            raise RequestError("the batch's sequences do not add up to its tokens and pages")
        _check_range("token id", tokens, vocabulary)
        _check_range("position", positions, context)
        for numbers in (self.pages, self.copies, self.window_pages, self.window_copies):
            _check_range("page", [] if numbers is None else numbers.ravel().tolist(), pages)
        _check_range("output row", self.outputs.tolist(), len(tokens))
        for (start, stop), (first, last) in zip(
            pairwise(starts), pairwise(page_starts), strict=True
        ):
            end = positions[start] + stop - start
            if positions[start:stop] != list(range(positions[start], end)):
                raise RequestError("a sequence's positions in a batch must be consecutive")
            if end > (last - first) * page_size:
                raise RequestError(f"{last - first} pages cannot hold {end} positions")


def _partitions(starts: list[int], total: int) -> bool:
    return starts[:1] == [0] and starts[-1] == total and all(a < b for a, b in pairwise(starts))


def _check_range(what: str, values: list[int], limit: int) -> None:
    for value in (min(values), max(values)) if values else ():
        if not 0 <= value < limit:
            raise RequestError(f"{what} {value} is outside the range 0 to {limit - 1}")
