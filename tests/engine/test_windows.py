"""A model with sliding windows, through the engine and on every back end."""

import numpy as np
import pytest
from support.gpu import require_gpu
from support.tiny import write_tiny_gemma3

import llathe
from llathe.engine.state import windows

GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("windows") / "tiny.gguf"
    return write_tiny_gemma3(path, layers=6, heads=2, head_size=16, window=100, context=8192)


@pytest.mark.parametrize(("device", "length"), [("cpu", 1500), ("reference", 400), ("gpu", 780)])
def test_pages_that_are_given_back_change_no_answer(path, monkeypatch, device, length):
    monkeypatch.setattr(windows, "OUT_OF_WINDOW_FRACTION", 0)  # So that short prompts reuse pages.
    if device == "gpu":
        require_gpu()
    first = np.random.default_rng(0).integers(0, 256, length).tolist()
    prompts = [first, [*first, 1, 2, 3], [*first[:-20], 256, 5], [*first[:200], 257]]
    answers, batches = [], []
    for windowed in (False, True):
        with llathe.load(path, device=device, batch_size=64, cache_mib=1) as model:
            engine, program = model.engine, model.engine._program
            if not windowed:  # Then every layer keeps every position.
                program.states = []
                engine._reset()
            batches.clear()
            program.run = lambda batch, run=program.run: (batches.append(batch), run(batch))[1]
            answers.append([model.generate(prompt, **GREEDY) for prompt in prompts])
    want, got = ([done.logprobs for done in each] for each in answers)
    np.testing.assert_allclose(got, want, rtol=1e-5 if device == "reference" else 0)
    assert [done.cached_tokens for done in answers[1][:3]] == [0, length, length - 20]
    prompt = next(batch for batch in batches if batch.positions[-1] == length - 1)
    assert prompt.window_pages.max() < prompt.pages.max()
