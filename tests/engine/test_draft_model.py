"""A draft model changes no bit, and its own state survives every rejection."""

from functools import partial
from random import Random

import numpy as np
import pytest
from support.drafts import always_draft
from support.tiny import TOKENS, tiny_weights, write_tiny_gemma3, write_tiny_gguf
from support.tiny_hybrid import write_tiny_qwen35

import llathe
from llathe.backends import InterruptedStepError
from llathe.cli.main import main

WRITERS = {
    "paged": write_tiny_gguf,
    "windowed": partial(write_tiny_gemma3, layers=6, heads=4, head_size=16, window=8, context=2048),
    "hybrid": partial(write_tiny_qwen35, layers=2, seed=3),
}
# With a few likely tokens, two unrelated models often agree, and often do not.
OPTIONS = {"max_tokens": 30, "seed": 1, "logprobs": True, "logit_bias": {1: 9, 2: 8, 3: 7}}
PROMPT = Random(0).choices(range(256), k=500)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    return {kind: write(folder / f"{kind}.gguf") for kind, write in WRITERS.items()}


@pytest.fixture
def seen(monkeypatch):
    return always_draft(monkeypatch)


def bits(completions):
    return [(done.tokens, done.logprobs) for done in completions]


def drafted_and_plain(model, prompts, **options):
    drafted = model.generate_many(prompts, **OPTIONS | options)
    assert bits(drafted) == bits(model.generate_many(prompts, **OPTIONS | options, speculate=False))
    return sum(x.accepted_tokens for x in drafted), sum(x.guessed_tokens for x in drafted)


@pytest.mark.parametrize(
    ("target", "draft"), [("paged", "hybrid"), ("hybrid", "windowed"), ("windowed", "paged")]
)
def test_drafts_come_from_the_draft_models_own_logits_and_change_nothing(
    files, seen, target, draft
):
    with llathe.load(files[target], draft=files[draft]) as model:
        for prompts in ([PROMPT], [PROMPT[:-5], PROMPT[:120], [7]]):
            accepted, guessed = drafted_and_plain(model, prompts)
            assert 0 < accepted < guessed
        pool = model.engine.speculator.proposers[-1]._pool
        assert pool.available == pool.size
    with llathe.load(files[draft]) as alone:
        for known, guesses, logits in seen[::3]:
            tokens = known + guesses
            np.testing.assert_array_equal(logits, alone.logits(tokens, len(tokens) - 1)[0])


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 2, "repeat_penalty": 1.2}, {"grammar": "root ::= .{99}"}],
)
def test_a_model_that_drafts_for_itself_is_always_right(files, seen, options):
    with llathe.load(files["paged"], draft=files["paged"], draft_max=2) as model:
        options = {"logit_bias": dict.fromkeys(range(97, 103), 20), "max_tokens": 29} | options
        done = model.generate([5, 6], **OPTIONS | options | {"seed": -1})
    assert 14 <= done.accepted_tokens == done.guessed_tokens < 20


def test_a_draft_model_may_have_a_shorter_context_and_fewer_tokens(files, seen, tmp_path):
    tensors = {name: x[:256] for name, x in tiny_weights().items() if len(x) == len(TOKENS)}
    draft = write_tiny_gguf(tmp_path / "small.gguf", context=20, tensors=tensors)
    with llathe.load(files["paged"], draft=draft) as model:
        assert drafted_and_plain(model, [[*PROMPT[:40], 260]], logit_bias={1: 9, 261: 9})[0]


def test_a_draft_model_may_have_more_tokens(files, seen, tmp_path):
    target = write_tiny_gguf(tmp_path / "narrow.gguf", padding=-16)
    with llathe.load(target, draft=files["hybrid"]) as model:
        options = {"logit_bias": {}, "temperature": 9, "top_k": 0, "top_p": 1, "min_p": 0}
        assert drafted_and_plain(model, [[1]], **options, max_tokens=80)[0]


@pytest.mark.parametrize("error", [InterruptedStepError, MemoryError])
def test_a_failed_draft_costs_no_answer(files, seen, error, recwarn):
    with llathe.load(files["paged"], draft=files["hybrid"]) as model:
        program = model.engine.speculator.proposers[-1]._program

        def run(batch, run=program.run, passes=[]):  # noqa: B006
            passes.append(logits := run(batch))
            if len(passes) == 6:
                raise error
            return logits

        program.run = run
        drafted_and_plain(model, [PROMPT[:9]])
    is_off = error is MemoryError
    assert (len(seen) == 5) == any("drafting has failed" in str(x) for x in recwarn) == is_off


def test_another_vocabulary_is_refused(files, tmp_path):
    tokens = [TOKENS[1], TOKENS[0], *TOKENS[2:]]
    draft = write_tiny_gguf(tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": tokens})
    with pytest.raises(llathe.ModelError, match=r"other\.gguf cannot draft .* token 0 is b'\\x01'"):
        llathe.load(files["paged"], draft=draft)


@pytest.mark.parametrize("arguments", [{"draft": 3}, {"draft": ""}, {"draft_max": -1}])
def test_bad_arguments_are_named(files, arguments):
    with pytest.raises(llathe.RequestError, match=f"{next(iter(arguments))} must be"):
        llathe.load(files["paged"], **arguments)


@pytest.mark.parametrize(("most", "drafts"), [(3, True), (0, False)])
def test_the_flags_reach_the_engine(files, seen, most, drafts):
    flags = f"--raw -n 9 --ignore-eos --draft-min 1 --draft-max {most} -md".split()
    assert not main(["run", str(files["paged"]), "Hi", *flags, str(files["hybrid"])])
    assert bool(seen) == drafts
