"""Running estimates of how often drafts are right, and of what it costs to verify them."""

from collections import deque
from statistics import fmean

import numpy as np

from llathe.engine.jobs import Generation

FIRST_RATE, FIRST_RATE_WEIGHT = 0.7, 8
"""What is believed of a proposer at first, and how many draft tokens that belief is worth."""
POOLED_WEIGHT = 12
"""The same for a new request, which starts from the rate of all requests."""
POOLED_DECAY, OWN_DECAY = 0.99, 0.97
"""What is kept of the evidence: at each draft, and at each token of the request's answer."""

FIRST_SLOPE, LEAST_SLOPE = 0.08, 0.02
"""What a draft token adds to a step: before any is measured, and at the least."""
NEIGHBOURS = 2
"""The steps after a plain one that are compared with it: too few to move a Median by themselves."""
LONGEST_RUN = 32
"""Of steps with drafts, before there must be a plain one to compare with."""
REMEMBERED_STEPS = 512
"""A cost that is older is forgotten, so that a length that once seemed dear is tried again."""
SURPRISE = 1.5
"""After two steps in a row that take this many times what was expected, a plain one is run."""


class Median:
    """The median of the latest measurements, which start as `weight` copies of a guess.

    A step that compiled a kernel or lost its core does not move it.
    """

    def __init__(self, guess: float, weight: int = 1) -> None:
        self.value, self._samples = guess, deque([guess] * weight, maxlen=4 + weight)

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self.value = sorted(self._samples)[(len(self._samples) - 1) // 2]


class Acceptance:
    """One proposer's acceptance rate for each request.

    A request's evidence fades as its answer grows, so a run of bad luck stops drafts only a while.
    """

    def __init__(self) -> None:
        self._hits, self._trials = FIRST_RATE * FIRST_RATE_WEIGHT, float(FIRST_RATE_WEIGHT)
        self._own: dict[Generation, tuple[float, float, int]] = {}

    def rate(self, job: Generation) -> float:
        hits, trials = self._evidence(job)
        return (hits + POOLED_WEIGHT * self._hits / self._trials) / (trials + POOLED_WEIGHT)

    def add(self, job: Generation, drafted: int, accepted: int) -> None:
        tried = min(drafted, accepted + 1)  # Those after the first wrong one say nothing.
        hits, trials = self._evidence(job)
        self._own[job] = hits + accepted, trials + tried, len(job.tokens)
        self._hits = POOLED_DECAY * self._hits + accepted
        self._trials = POOLED_DECAY * self._trials + tried

    def forget(self, job: Generation) -> None:
        self._own.pop(job, None)

    def _evidence(self, job: Generation) -> tuple[float, float]:
        hits, trials, length = self._own.get(job, (0, 0, 0))
        kept = OWN_DECAY ** (len(job.tokens) - length)
        return hits * kept, trials * kept


def _rising(costs: list[float]) -> list[float]:
    """Isotonic regression: wherever the costs fall, neighbours are replaced by their mean.

    More tokens never take less time, and a plan would go for the one length that was timed luckily.
    """
    pools: list[list[float]] = []
    for cost in costs:
        pools.append([cost])
        while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [fmean(pool) for pool in pools for _ in pool]


class StepCosts:
    """What a decoding step of one number of sequences takes with draft tokens, in plain steps.

    Times drift with the context and the machine's load, so only neighbouring steps are compared.
    `seconds` is what a plain step would take now.
    """

    def __init__(self) -> None:
        self.seconds = self._plain_seconds = 0.0
        self._ratios: dict[int, Median] = {}
        self._measured_at: dict[int, int] = {}
        self._curve: list[float] = []
        self._steps = self._run = self._longest_run = 0

    @property
    def wants_plain_step(self) -> bool:
        return self._run >= self._longest_run

    def curve(self, most: int) -> list[float]:
        """The cost with 0 to at least `most` draft tokens, on a line where it is not measured."""
        if len(self._curve) <= most:
            counts, measured = np.arange(most + 1), sorted(self._ratios)
            costs = _rising([self._ratios[count].value for count in measured])
            last, slope = 0, FIRST_SLOPE
            if measured:
                last, slope = measured[-1], (costs[-1] - 1) / measured[-1]
            curve = np.interp(counts, [0, *measured], [1, *costs]) + slope * (counts - last).clip(0)
            self._curve = np.maximum(curve, 1 + LEAST_SLOPE * counts).tolist()
        return self._curve

    def observe(self, drafted: int, seconds: float) -> None:
        """Record a step that had `drafted` draft tokens."""
        self._steps += 1
        if not drafted:
            if self.wants_plain_step:
                self._longest_run = min(max(NEIGHBOURS, 2 * self._longest_run), LONGEST_RUN)
            self.seconds = self._plain_seconds = seconds
            self._run = 0
        else:
            self._run += 1
            expected = self.curve(drafted)[drafted]
            if min(self.seconds, seconds / expected) > SURPRISE * self._plain_seconds:
                self._longest_run = NEIGHBOURS
            self.seconds = seconds / expected
            if self._run <= NEIGHBOURS:
                ratio = self._ratios.setdefault(drafted, Median(expected))
                # No step is truly slower than one for each of its tokens.
                ratio.add(min(max(1, seconds / self._plain_seconds), 1 + drafted))
                self._measured_at[drafted], self._curve = self._steps, []
        if not self._steps % LONGEST_RUN:
            for count, step in list(self._measured_at.items()):
                if step < self._steps - REMEMBERED_STEPS:
                    del self._ratios[count], self._measured_at[count]
                    self._curve = []
