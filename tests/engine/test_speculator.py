"""The speculator's choices on a simulated clock, against what the true costs would allow."""

from random import Random

import pytest
from support.tiny import write_tiny_gguf

from llathe.engine.jobs import Generation
from llathe.engine.options import Options
from llathe.engine.requests import Generate
from llathe.engine.speculation.estimates import StepCosts
from llathe.engine.speculation.proposer import Proposer
from llathe.engine.speculation.speculator import Speculator
from llathe.graph import Span
from llathe.models import open_checkpoint
from llathe.text import load_tokenizer

STEP, PROMPT_TOKEN = 0.02, 0.002
"""Seconds, for the model itself."""
ROOM = 15


@pytest.fixture
def untimed_drafts():
    """Costs are measured here, on a clock of the test's own."""


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(open_checkpoint(write_tiny_gguf(tmp_path_factory.mktemp("x") / "x.gguf")))


class Machine(Proposer):
    """A draft model of a given `share` of the model's time, on a machine where a draft token adds
    `slope` to a step. Times are noisy, and now and then a step stalls.
    """

    cost = 0.1

    def __init__(self, tokenizer, accuracy, share, slope):
        super().__init__()
        self.tokenizer, self.accuracy, self.share, self.slope = tokenizer, accuracy, share, slope
        self.random, self.now, self.work, self.known = Random(0), 0, 0, {}
        self.speculator = Speculator([self], clock=lambda: self.now)

    def spend(self, seconds):
        self.work += seconds
        seconds *= self.random.uniform(0.95, 1.05) * (9 if self.random.random() < 0.02 else 1)
        self.now += seconds
        return seconds

    def backlog(self, job):
        return len(job.tokens) - self.known.get(job, 0)

    def skip(self, job, kept):
        self.known[job] = len(job.tokens) - kept

    def read(self, job, count):
        count = min(count, self.backlog(job) - 1)
        self.known[job] = self.known.get(job, 0) + count
        self.spend(self.share * PROMPT_TOKEN * count)
        return count

    def propose(self, lengths):
        self.spend(self.share * STEP * max(lengths.values()))
        self.known |= {job: len(job.tokens) for job in lengths}
        return {job: [0] * length for job, length in lengths.items()}

    def speedup(self, prompt, answer, sequences=1):
        """Of a whole request, prompt included."""
        request = Generate([0] * prompt, Options())
        jobs = [Generation(request, self.tokenizer, 10**6, None) for _ in range(sequences)]
        for job in jobs:
            job.sampled = [0]
        before = self.work
        self.speculator.observe({}, self.spend(PROMPT_TOKEN * prompt), decoding=False)
        while (length := sum(len(job.sampled) for job in jobs) / sequences) < answer:
            self.speculator.draft(jobs, ROOM + 1 - sequences)
            schedule = {job: Span([0, *job.draft], len(job.tokens) - 1, []) for job in jobs}
            for job in jobs:
                right = [self.random.random() < self.accuracy for _ in job.draft]
                new = [0] * (1 + [*right, False].index(False))
                job.tokens, job.sampled = job.tokens + new, job.sampled + new
                job.computed = len(job.tokens) - 1
            seconds = STEP * (1 + self.slope * sum(len(job.draft) for job in jobs))
            self.speculator.observe(schedule, self.spend(seconds), decoding=True)
        for job in jobs:
            self.speculator.release(job)
        return (PROMPT_TOKEN * prompt + STEP * length) / (self.work - before)

    def best(self, sequences=1):
        """The speedup in decoding of the best fixed length."""
        return max(
            sum(self.accuracy**n for n in range(k + 1))
            / (1 + k * (self.share + sequences * self.slope))
            for k in range(ROOM // sequences)
        )


@pytest.mark.parametrize(
    ("accuracy", "share", "slope", "sequences"),
    [(0.7, 0, 0.05, 1), (0.9, 0.1, 0.02, 1), (0.7, 0.1, 0.25, 1), (0.8, 0.1, 0.04, 3)],
)
def test_it_comes_near_the_best_fixed_length(tokenizer, accuracy, share, slope, sequences):
    machine = Machine(tokenizer, accuracy, share, slope)
    assert machine.speedup(30, 1500, sequences) > 0.9 * machine.best(sequences) > 1.1


@pytest.mark.parametrize(("prompt", "answer"), [(30, 400), (4000, 400), (4000, 5)])
@pytest.mark.parametrize(
    ("accuracy", "share", "slope"), [(0, 0.3, 0.1), (0.4, 0.4, 0.1), (0.7, 0.1, 0.9), (0.9, 1, 0.1)]
)
def test_drafts_that_cannot_pay_cost_under_five_percent(
    tokenizer, accuracy, share, slope, prompt, answer
):
    machine = Machine(tokenizer, accuracy, share, slope)
    speedups = [machine.speedup(prompt, answer) for _ in range(4)]
    assert 4 / sum(1 / speedup for speedup in speedups) > 0.95


def test_probes_find_that_drafts_have_begun_to_pay(tokenizer):
    machine = Machine(tokenizer, 0, 0.1, 0.05)
    machine.speedup(30, 600)
    machine.accuracy = 0.9
    assert machine.speedup(30, 2000) > 1.5


def test_a_prompt_is_read_whole_if_that_is_cheaper_than_was_guessed(tokenizer):
    machine = Machine(tokenizer, 0.8, 0.02, 0.05)
    machine.skip = lambda job, kept: pytest.fail(f"only {kept} tokens were read")
    assert machine.speedup(1500, 300) > 1.3


def test_a_long_prompt_is_read_as_far_as_the_credit_goes(tokenizer):
    assert Machine(tokenizer, 0.8, 0.15, 0.05).speedup(3000, 600) > 1.25


def observe_steps(costs, seconds_by_length, steps):
    for drafted, seconds in Random(0).choices(list(seconds_by_length.items()), k=steps):
        costs.observe(*((0, 1) if costs.wants_plain_step else (drafted, seconds)))


def test_a_length_that_is_no_longer_drafted_does_not_come_to_seem_free():
    observe_steps(costs := StepCosts(), {8: 3}, 500)
    observe_steps(costs, {1: 1.25}, 3000)
    assert costs.curve(8)[8] == pytest.approx(3)


def test_a_longer_draft_never_seems_cheaper_than_a_shorter_one():
    observe_steps(costs := StepCosts(), {1: 1.1, 2: 1.4, 3: 1.2}, 1000)
    assert costs.curve(3)[:4] == pytest.approx([1, 1.1, 1.3, 1.3])


def test_one_plain_step_that_stalls_does_not_make_drafts_seem_free():
    observe_steps(costs := StepCosts(), {8: 3}, 500)
    costs.observe(0, 9)
    observe_steps(costs, {8: 3}, 10)
    assert costs.curve(8)[8] == pytest.approx(3)
