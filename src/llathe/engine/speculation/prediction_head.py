"""The proposer that runs a model's own multi-token prediction head."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from llathe.backends import Program
from llathe.engine.jobs import Generation, Job
from llathe.engine.scheduling.scheduler import MAX_SPECULATIVE_STEP
from llathe.engine.speculation.draft_model import DraftModelProposer, Shadow
from llathe.engine.state.pools import Budget
from llathe.formats.tensor import Floats
from llathe.graph import Span

KEPT_ROWS = 4096
"""Of a job's hidden rows that the head has yet to read. It sees no more of a prompt than this."""
MAX_GAP = 16
"""The trunk gives no hidden rows for a cached prefix, and the head's own cache mostly ends a little
earlier. Zeros stand in for this many. After a wider gap, the head starts afresh."""


@dataclass
class _Unread:
    """The trunk's hidden rows for the positions just before `stop`."""

    stop: int
    rows: deque[Floats] = field(default_factory=lambda: deque(maxlen=KEPT_ROWS))

    @property
    def start(self) -> int:
        return self.stop - len(self.rows)


class PredictionHeadProposer(DraftModelProposer):
    """A draft model that reads each token together with the `trunk`'s hidden row before it.

    Within a draft its own hidden rows stand in for the trunk's, so even the guesses that prove
    right are read again.
    """

    def __init__(
        self,
        trunk: Program,
        program: Program,
        vocabulary: int,
        cost: float,
        budget: Budget,
        turn_ends: Collection[int],
    ) -> None:
        super().__init__(program, vocabulary, cost, budget, turn_ends)
        self._trunk = trunk

    def reset(self) -> None:
        super().reset()
        self._unread: dict[Job, _Unread] = {}
        self._own_rows: dict[Job, Floats] = {}

    def observe(self, schedule: Mapping[Job, Span]) -> None:
        if len(schedule) >= MAX_SPECULATIVE_STEP:
            return
        hidden, row = self._trunk.hidden(), 0
        for job, span in schedule.items():
            has_seat = job in self._unread or len(self._unread) < MAX_SPECULATIVE_STEP
            if has_seat and job.speculates and not job.ended:
                if job not in self._unread or self._unread[job].stop != span.position:
                    self._unread[job] = _Unread(span.position)
                unread = self._unread[job]
                unread.rows.extend(hidden[row : row + job.computed - span.position].copy())
                unread.stop = job.computed
            row += len(span.tokens)

    def chance(self, job: Generation) -> float:
        unread = self._unread.get(job)
        return super().chance(job) if unread and unread.stop == job.computed else 0

    def release(self, job: Generation) -> None:
        super().release(job)
        self._unread.pop(job, None)

    def _follow(self, job: Generation) -> None:
        if job not in self._shadows:
            self._start(job, 1)
        self._settle(job)
        shadow, unread = self._shadows[job], self._unread[job]
        if unread.start + 1 - (shadow.start + shadow.computed) > MAX_GAP:
            self._start(job, unread.start + 1)

    def _reusable(self, shadow: Shadow) -> list[int]:
        return []

    def _run(self, spans: dict[Generation, Span]) -> Floats:
        inputs = np.array([row for job, span in spans.items() for row in self._inputs(job, span)])
        batch = replace(self._batch(spans), inputs=inputs)
        logits = self._program.run(batch)
        self._own_rows = dict(zip(spans, self._program.hidden().copy(), strict=False))
        return logits

    def _inputs(self, job: Generation, span: Span) -> list[Floats]:
        """The hidden row before each of a span's tokens. Those before them are dropped."""
        shadow, unread = self._shadows[job], self._unread[job]
        if shadow.guesses:
            return [self._own_rows[job]]
        first, count = shadow.start + span.position - 1, len(span.tokens)
        for _ in range(first - unread.start):
            unread.rows.popleft()
        gap = [np.zeros_like(unread.rows[0])] * min(count, unread.start - first)
        return [*gap, *islice(unread.rows, count - len(gap))]
