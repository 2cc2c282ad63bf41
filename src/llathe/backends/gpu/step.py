"""A batch as the shaders read it: one array of sections, with attention cut into tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from llathe.backends.gpu.shader import PAGE_SIZE, Section, ceil_div
from llathe.graph import Batch, Rotary

SPLIT_TOKENS = 32
"""With more, a sequence's rows alone are enough workgroups."""
MOST_TASKS = 2**15


class Run(NamedTuple):
    """A sequence's `length` tokens from row `token` on, and where its page table starts."""

    token: int
    length: int
    position: int
    table: int


@dataclass(frozen=True)
class Heads:
    """The shape of attention, which most of a model's layers share."""

    kv_heads: int
    group: int
    size: int
    window: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.size, 8)

    @property
    def tallest(self) -> int:
        """The most rows in a task, such that no thread sums values for more than four."""
        return min(32, 4 * (PAGE_SIZE // self.chunks))

    @property
    def query_bytes(self) -> int:
        """Of one token, once they are turned."""
        return self.kv_heads * self.group * 32 * self.chunks

    @property
    def partial_bytes(self) -> int:
        """Of one row and one page."""
        return self.kv_heads * 4 * (2 + self.size)


@dataclass
class Tasks:
    """Each is `height` rows of a sequence, and none spans more than `pages`."""

    height: int
    runs: list[Run] = field(default_factory=list)
    records: list[tuple[int, ...]] = field(default_factory=list)
    pages: int = 0


class Step:
    """`words` goes to the device. Steps of the same `shape` take the same dispatches.

    The first word is left for a serial number. After the fixed sections come the angles of each
    rotation, and then the whole and the split tasks of each kind of attention.
    """

    def __init__(
        self, batch: Batch, rotaries: Sequence[Rotary], kinds: Sequence[Heads], partial_room: int
    ) -> None:
        positions, tables = batch.positions.tolist(), batch.page_starts.tolist()
        runs = [
            Run(start, stop - start, positions[start], table)
            for (start, stop), table in zip(pairwise(batch.starts.tolist()), tables, strict=False)
        ]
        pages, copies = batch.pages.tolist(), batch.copies.ravel().tolist()
        read = (pages[r.table : r.table + ceil_div(r.position + r.length, PAGE_SIZE)] for r in runs)
        written = [
            pages[run.table + (run.position + index) // PAGE_SIZE]
            for run in runs
            for index in range(run.length)
        ]
        self.rows = {Section.TOKENS: len(positions), Section.OUTPUTS: len(batch.outputs)}
        self.pages, self.copies = 1 + max(chain(copies, *read)), bool(copies)
        self.sequences, self.partial_bytes = len(runs), 0
        self.tasks = {heads: self._divide(heads, runs, partial_room) for heads in kinds}
        tasks = list(chain(*self.tasks.values()))
        # Whole tasks' pages change no grid, but they do the work that submissions are cut by.
        self.shape = (
            *self.rows.values(),
            self.copies,
            self.sequences == 1,
            *((each.height, len(each.records), each.pages) for each in tasks),
        )
        sections: list[Any] = [
            *(batch.tokens, batch.positions, written, batch.outputs, batch.pages, copies),
            *(rotary.table(batch.positions).view(np.uint32).ravel() for rotary in rotaries),
            *(list(chain(*each.records)) for each in tasks),
        ]
        starts = list(accumulate(map(len, sections), initial=len(sections) + 2))
        self.words = np.concatenate([[0], starts, *sections], dtype=np.uint32, casting="unsafe")

    def _divide(self, heads: Heads, runs: list[Run], room: int) -> tuple[Tasks, Tasks]:
        """Either way gives the same bits, so the choice may depend on the batch."""
        decoding = all(run.length == 1 or run.length > SPLIT_TOKENS for run in runs)
        whole = Tasks(heads.tallest)
        split = Tasks(min(heads.group if decoding else 8, 8, heads.tallest))
        partials = 0
        for run in runs:
            rows = run.length * heads.group
            first = max(0, run.position + 1 - heads.window) // PAGE_SIZE
            pages = ceil_div(run.position + run.length, PAGE_SIZE) - first
            fits = (partials + rows * pages) * heads.partial_bytes <= room
            few = run.length <= SPLIT_TOKENS and len(split.records) + rows <= MOST_TASKS
            tasks = split if few and fits else whole
            tasks.runs.append(run)
            tasks.pages = max(tasks.pages, _coarse(pages))
            tasks.records += [  # In the order of TASK_FIELDS.
                (run.token, run.position, run.table, rows, row, first, pages, partials)
                for row in range(0, rows, tasks.height)
            ]
            partials += rows * pages if tasks is split else 0
        self.partial_bytes = max(self.partial_bytes, partials * heads.partial_bytes)
        return whole, split


def _coarse(pages: int) -> int:
    """Rounded up by a quarter at most, so that a growing sequence seldom needs a new plan."""
    unit = 1 << max(0, pages.bit_length() - 3)
    return ceil_div(pages, unit) * unit


def cut(batch: Batch, start: int, stop: int) -> Batch:
    """Rows `start` to `stop`, with the pages' copies if they are the first."""
    first = int(np.searchsorted(batch.starts, start, "right")) - 1
    last = int(np.searchsorted(batch.starts, stop))
    tables = batch.page_starts[first : last + 1]
    return Batch(
        tokens=batch.tokens[start:stop],
        positions=batch.positions[start:stop],
        starts=batch.starts[first : last + 1].clip(start, stop) - start,
        pages=batch.pages[tables[0] : tables[-1]],
        page_starts=tables - tables[0],
        outputs=batch.outputs[(start <= batch.outputs) & (batch.outputs < stop)] - start,
        copies=batch.copies[: 0 if start else None],
    )
