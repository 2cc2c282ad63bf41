"""Tokens that a step draws are those that a Sampler draws by itself."""

import threading

import numpy as np
import pytest
from support.tiny import write_tiny_gguf

import llathe
from llathe.backends.capacity import OutOfMemoryError
from llathe.engine.options import Options
from llathe.engine.sampling import in_step
from llathe.engine.sampling.sampler import Sampler

PADDING = 5


def drawn_in_step(samplers, logits):
    """Rows have padding after them, which is not finite."""
    rows = np.pad(logits, ((0, 0), (0, PADDING)), constant_values=np.nan)
    step = in_step.StepSampler(logits.shape[1], threads=1)
    epilogue = step.epilogue({row: each.next_draw(row) for row, each in enumerate(samplers)})
    arguments = zip(
        in_step.draw_rows.parameters, (rows, rows.shape[1], *epilogue.arguments), strict=True
    )
    in_step.variant().run(epilogue.items, **dict(arguments))
    return step.take_tokens()


def start_together(monkeypatch, engine, count):
    """Hold the engine until it has `count` more jobs, or one might end before the next starts."""
    start, receive, jobs, ready = engine.start, engine._receive, [], threading.Event()

    def counted(job):
        jobs.append(stream := start(job))
        if len(jobs) == count:
            ready.set()
        return stream

    monkeypatch.setattr(engine, "start", counted)
    monkeypatch.setattr(engine, "_receive", lambda job: ready.wait(60) and receive(job))


@pytest.mark.parametrize("size", [45, 64, 3001])
def test_a_step_draws_what_each_sampler_would(size):
    rng = np.random.default_rng(size)
    logits = rng.standard_normal((300, size), np.float32) * rng.choice([0.1, 1, 6], (300, 1))
    logits = np.float32([np.round(row) if n % 3 == 0 else row for n, row in enumerate(logits)])
    samplers = []
    for seed, row in enumerate(logits):
        options = Options(
            seed=seed,
            temperature=float(rng.choice([0, 0.3, 1, 1e35])),
            top_k=int(rng.choice([0, 0, 1, 2, 40, 10**12])),
            top_p=float(rng.choice([0, 0.5, 0.9, 1])),
            min_p=float(rng.choice([0, 0.05, 1])),
        )
        samplers.append(Sampler(options, row.argsort()[size - seed % 4 :].tolist()))
    drawn = drawn_in_step(samplers, logits)
    assert drawn == {n: each.sample(logits[n]) for n, each in enumerate(samplers)}


def test_rows_with_errors_are_left_to_their_samplers():
    logits = np.zeros((5, 40), np.float32)
    logits[1, 3], logits[2, 7], logits[3, 9] = np.nan, np.inf, -np.inf
    banned = [[], [], [7], [], range(40)]
    assert list(drawn_in_step([Sampler(Options(), x) for x in banned], logits)) == [0]


def test_a_batch_samples_in_its_steps_and_answers_as_single_requests_do(tmp_path, monkeypatch):
    options = {"seed": 3, "top_k": 0, "top_p": 0.9, "max_tokens": 12, "ignore_eos": True}
    prompts = [[5 + n] for n in range(6)]
    with llathe.load(write_tiny_gguf(tmp_path / "tiny.gguf"), threads=2) as model:
        alone = [model.generate(prompt, **options).tokens for prompt in prompts]
        in_python, draw = [], Sampler._draw
        monkeypatch.setattr(Sampler, "_draw", lambda *x: in_python.append(1) or draw(*x))
        start_together(monkeypatch, model.engine, len(prompts))
        together = model.generate_many(prompts, speculate=False, **options)
    assert [x.tokens for x in together] == alone
    assert len(in_python) < 12 * len(prompts) / 2


def test_the_draws_of_a_step_that_failed_are_not_given_to_the_next(tmp_path, monkeypatch):
    options = {"seed": 3, "max_tokens": 200, "ignore_eos": True, "speculate": False}
    epilogue = in_step.StepSampler.epilogue

    def failing(self, draws):
        if made := epilogue(self, draws):
            self._tokens[:] = 9
            raise OutOfMemoryError("no room for logits")
        return made

    with llathe.load(write_tiny_gguf(tmp_path / "tiny.gguf"), threads=2) as model:
        alone = model.generate([5], **options).tokens
    with llathe.load(tmp_path / "tiny.gguf", threads=2) as model:
        monkeypatch.setattr(in_step.StepSampler, "epilogue", failing)
        start_together(monkeypatch, model.engine, 2)
        kept, lost = model.generate_many([[5], [6] * 9], errors="return", **options)
    assert isinstance(lost, MemoryError)
    assert kept.tokens == alone
