"""Chooses each step's proposer and the lengths of its drafts, by measured acceptance and cost.

Costs are counted in plain decoding steps. Reading a prompt and probing are bets that may not pay,
so they are paid from a credit: a small share of all the time that the model runs, and whatever
the bets have won.
"""

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from llathe.backends import InterruptedStepError
from llathe.engine.jobs import Generation, Job
from llathe.engine.scheduling.chunking import STEP_SECONDS
from llathe.engine.speculation.estimates import Median, StepCosts
from llathe.engine.speculation.proposer import Proposer
from llathe.graph import Span

MIN_SPEEDUP = 1.05
"""What a step with drafts must promise: the estimates are not exact."""
ALLOWANCE, FIRST_CREDIT, MOST_CREDIT = 0.02, 6.0, 128.0
SHORT_BACKLOG = 16
"""So many unread tokens are read in a draft's first pass."""
MIN_CONTEXT = 32
"""A proposer that cannot afford a whole backlog reads its end, if it can afford this much."""
TOKENS_PER_PASS = 6
"""A guess at how many tokens are read in the time that one is drafted."""
FIRST_ANSWER_LENGTH = 128
PROBE_STEPS = 8
PROBE_INTERVALS = 64, 1024
"""Steps before an idle proposer is probed. They double each time that it stays idle."""


class Plan(NamedTuple):
    """One proposer's best drafts for a step, and its expected speed over a plain step's."""

    speedup: float
    lengths: dict[Generation, int]


class _Account:
    """A proposer's measured costs for a token, and its probes."""

    def __init__(self, proposer: Proposer) -> None:
        self.proposer = proposer
        # Its first few passes compile kernels.
        self.drafting = Median(proposer.cost, weight=3)
        self.reading = Median(proposer.cost / TOKENS_PER_PASS)
        self.has_read = False
        self.idle_steps, self.probe_interval = 0, PROBE_INTERVALS[0]


class Speculator:
    """Gives jobs drafts of up to `max_tokens` from `proposers`, which it owns."""

    def __init__(
        self,
        proposers: Sequence[Proposer],
        max_tokens: int | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.proposers, self._clock = list(proposers), clock
        self._max_tokens = math.inf if max_tokens is None else max_tokens
        self._accounts = [_Account(proposer) for proposer in proposers if self._max_tokens]
        self._costs: dict[int, StepCosts] = defaultdict(StepCosts)
        self._credit, self._prompt_seconds = FIRST_CREDIT, 0.0
        self._answer_length = Median(FIRST_ANSWER_LENGTH)
        self._drafter: _Account | None = None

    def draft(self, jobs: Sequence[Job], room: int) -> None:
        """Set the drafts of a decoding step's `jobs`, to at most `room` tokens in all."""
        costs, self._drafter = self._costs[len(jobs)], None
        for job in jobs:
            job.draft = []
        wanting = [job for job in jobs if isinstance(job, Generation) and job.draft_room > 0]
        if not wanting or costs.wants_plain_step:
            return
        try:
            self._choose(wanting, len(jobs), room)
        except InterruptedStepError:
            self.reset()
        except Exception as error:  # Such as a lack of memory. Answers do not need drafts.
            self._accounts = [account for account in self._accounts if not account.proposer.cost]
            warnings.warn(f"drafting has failed, and is off from now on: {error!r}", stacklevel=1)

    def observe(self, schedule: Mapping[Job, Span], seconds: float, decoding: bool) -> None:
        """Learn from a step that ran for `seconds`, once its tokens are committed."""
        for account in self._accounts:
            account.proposer.observe(schedule)
        drafter, self._drafter = self._drafter, None
        if not decoding:
            self._prompt_seconds += seconds
            return
        costs = self._costs[len(schedule)]
        if drafter:
            self._settle(drafter, schedule, seconds)
        else:
            costs.observe(0, seconds)
        self._credit += ALLOWANCE * (1 + self._prompt_seconds / costs.seconds)
        self._credit, self._prompt_seconds = min(self._credit, MOST_CREDIT), 0

    def release(self, job: Job) -> None:
        """Forget a job that has ended."""
        if isinstance(job, Generation) and job.speculates:
            self._answer_length.add(len(job.sampled))
            for account in self._accounts:
                account.proposer.release(job)

    def reset(self) -> None:
        self._drafter = None
        for proposer in self.proposers:
            proposer.reset()

    def close(self) -> None:
        for proposer in self.proposers:
            proposer.close()

    def _settle(self, account: _Account, schedule: Mapping[Job, Span], seconds: float) -> None:
        """Learn from a step with drafts, and credit what they saved or lost."""
        drafted = accepted = passes = 0
        for job, span in schedule.items():
            if count := len(span.tokens) - 1:
                right = max(0, job.computed - span.position - 1)
                drafted, accepted, passes = drafted + count, accepted + right, max(passes, count)
                if isinstance(job, Generation) and not job.ended:
                    account.proposer.learn(job, count, right)
        costs = self._costs[len(schedule)]
        costs.observe(drafted, seconds)
        if account.proposer.cost:
            spent = costs.curve(drafted)[drafted] - 1 + passes * account.drafting.value
            self._credit += accepted / len(schedule) - spent

    def _choose(self, jobs: list[Generation], sequences: int, room: int) -> None:
        """Run the best plan whose proposer is ready, or else any probe that is due."""
        costs = self._costs[sequences]
        plans = {account: self._plan(account, jobs, sequences, room) for account in self._accounts}
        for account in plans:
            account.idle_steps += 1
        for account, plan in sorted(plans.items(), key=lambda item: -item[1].speedup):
            if plan.speedup < MIN_SPEEDUP:
                break
            saving = (1 - 1 / plan.speedup) / len(plan.lengths)
            ready = [
                job
                for job in plan.lengths
                if self._catch_up(account, job, saving * self._tokens_to_come(job), costs.seconds)
            ]
            if len(ready) < len(plan.lengths):
                plan = self._plan(account, ready, sequences, room)
            if plan.speedup >= MIN_SPEEDUP:
                account.idle_steps, account.probe_interval = 0, PROBE_INTERVALS[0]
                self._propose(account, plan.lengths, costs.seconds)
                return
        for account in plans:
            if account.proposer.cost and account.idle_steps > account.probe_interval:
                self._probe(account, jobs[0], costs.seconds)
                return

    def _plan(self, account: _Account, jobs: list[Generation], sequences: int, room: int) -> Plan:
        """Add draft tokens, the likeliest to be accepted first, and stop at the highest speed."""
        tokens = [
            (chance**depth, depth, job)
            for job in jobs
            if (chance := account.proposer.chance(job))
            for depth in range(1, int(min(room, job.draft_room, self._max_tokens)) + 1)
        ]
        if not tokens:
            return Plan(1, {})
        tokens.sort(key=lambda token: (-token[0], token[1]))
        curve = self._costs[sequences].curve(room)
        best, length, expected, passes = 1.0, 0, 1.0, 0
        for count, (likelihood, depth, _) in enumerate(tokens[:room], 1):
            expected, passes = expected + likelihood / sequences, max(passes, depth)
            speedup = expected / (curve[count] + passes * account.drafting.value)
            if speedup > best:
                best, length = speedup, count
        return Plan(best, {job: depth for _, depth, job in tokens[:length]})

    def _tokens_to_come(self, job: Generation) -> float:
        """An answer is taken to go on for as long as recent ones, or as it has so far."""
        return min(job.draft_room, max(self._answer_length.value, len(job.sampled)))

    def _catch_up(self, account: _Account, job: Generation, worth: float, unit: float) -> bool:
        """Read a chunk of the job's backlog, if it costs less than both the credit and its `worth`.
        Return whether the proposer can then draft. A plain step takes `unit` seconds.
        """
        proposer, price = account.proposer, account.reading.value
        if (backlog := proposer.backlog(job)) <= SHORT_BACKLOG:
            return True
        chunk = max(MIN_CONTEXT, int(STEP_SECONDS / (price * unit)))
        if not account.has_read:  # A guessed price should not decide how much it gets to see.
            chunk, account.has_read = MIN_CONTEXT, True
        elif backlog > (affordable := min(self._credit, worth) / price):
            # Something is left for errors in the price, or it would soon have to start again.
            if (kept := int(0.75 * affordable)) < MIN_CONTEXT:
                return False
            proposer.skip(job, kept)
        start = self._clock()
        if count := proposer.read(job, chunk):
            self._credit -= count * price
            if count >= SHORT_BACKLOG:
                account.reading.add((self._clock() - start) / (count * unit))
        return proposer.backlog(job) <= SHORT_BACKLOG

    def _probe(self, account: _Account, job: Generation, unit: float) -> None:
        """Draft one token in each of a few steps, to see whether things have changed."""
        ready = self._credit > 0 and account.proposer.chance(job)
        if not (ready and self._catch_up(account, job, math.inf, unit)):
            account.idle_steps = account.probe_interval
            return
        self._propose(account, {job: 1}, unit)
        if account.idle_steps >= account.probe_interval + PROBE_STEPS:
            account.idle_steps = 0
            account.probe_interval = min(2 * account.probe_interval, PROBE_INTERVALS[1])

    def _propose(self, account: _Account, lengths: dict[Generation, int], unit: float) -> None:
        start = self._clock()
        drafts = account.proposer.propose(lengths)
        if passes := max(map(len, drafts.values()), default=0):
            account.drafting.add((self._clock() - start) / (passes * unit))
        for job, draft in drafts.items():
            job.draft = draft
        self._drafter = account
