"""A hybrid model through the engine: every way of using its state gives the plain run's bits."""

from contextlib import closing
from random import Random

import pytest
from support.tiny import TOKENS
from support.tiny_hybrid import write_tiny_qwen35

import llathe
from llathe import models
from llathe.backends import InterruptedStepError, Settings, open_backend
from llathe.engine.engine import Engine
from llathe.engine.options import Options
from llathe.engine.requests import Generate
from llathe.engine.state import sizing
from llathe.engine.state.pools import Budget
from llathe.engine.state.snapshots import slots_needed
from llathe.text import load_tokenizer

SAMPLED = {"max_tokens": 12, "seed": 1, "logprobs": True, "ignore_eos": True}
PLAIN = {"cache_prompt": False, "speculate": False}
PROMPT = Random(0).choices(range(256), k=200)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_qwen35(tmp_path_factory.mktemp("hybrid") / "tiny.gguf", layers=2)


@pytest.fixture
def model(path):
    with llathe.load(path) as model:
        yield model


def bits(completion):
    return completion.tokens, completion.logprobs


def test_samples_and_edits_resume_from_snapshots(model):
    samples = model.generate_many([PROMPT], n=3, **SAMPLED)
    assert [sample.cached_tokens for sample in samples] == [0, 184, 184]
    for seed, sample in enumerate(samples, 1):
        assert bits(sample) == bits(model.generate(PROMPT, **SAMPLED | PLAIN | {"seed": seed}))
    edits = {211: [*PROMPT, *samples[0].tokens, 1], 184: [*PROMPT[:190], 256, 2], 0: PROMPT[:150]}
    for cached, prompt in edits.items():
        done = model.generate(prompt, **SAMPLED)
        assert done.cached_tokens == cached
        assert bits(done) == bits(model.generate(prompt, **SAMPLED | PLAIN))


def test_a_rejected_draft_rolls_the_state_back(model):
    # Three tokens to choose from make matches that are often right, and often not.
    bias = {token: 30 - token for token in range(3)}
    options = SAMPLED | {"max_tokens": 300, "logit_bias": bias, "temperature": 2}
    done = model.generate(PROMPT, **options)
    assert 0 < done.accepted_tokens < done.guessed_tokens
    assert bits(done) == bits(model.generate(PROMPT, **options | PLAIN))


@pytest.mark.parametrize("budget", [Budget(0), Budget(3, 2)], ids=str)
def test_preemption_and_interrupted_steps_change_no_answer(path, model, budget):
    checkpoint, random = models.open_checkpoint(path), Random(0)
    settings = Settings(384, 3, max_tokens=48, slots=slots_needed(3, budget.snapshots))
    program = open_backend("cpu").compile(models.build(checkpoint).graph, settings)

    def run(batch, run=program.run):
        logits = run(batch)
        if random.random() < 0.05:
            raise InterruptedStepError
        return logits

    program.run = run
    prompts = [random.choices(range(256), k=128 - n) for n in range(1, 6)]
    with closing(Engine(program, load_tokenizer(checkpoint), len(TOKENS), 8, budget)) as engine:
        streams = [engine.submit(Generate(prompt, Options(**SAMPLED))) for prompt in prompts]
        answers = [bits(done) for stream in streams for done in stream]
        assert engine.status().counters.preemptions
    assert answers == [bits(model.generate(prompt, **SAMPLED | PLAIN)) for prompt in prompts]


@pytest.mark.parametrize("mib", [None, 0, 1, 20, 100, 5000])
def test_pages_and_snapshots_share_the_budget(tmp_path, monkeypatch, mib):
    path = write_tiny_qwen35(tmp_path / "large.gguf", value_heads=32, state_size=128, layers=8)
    graph, settings = models.build(models.open_checkpoint(path)).graph, Settings(1, 1)
    monkeypatch.setattr(sizing, "usable_memory", lambda: 2**33)
    pages, snapshots = sizing.cache_budget(graph, settings, 128, mib, 0)
    size = pages * 128 * settings.bytes_per_position(graph) + snapshots * graph.slot_bytes
    if mib is None:
        assert (pages, snapshots) == (128, 24)
    else:
        assert mib * 2**20 - graph.slot_bytes < size <= mib * 2**20
