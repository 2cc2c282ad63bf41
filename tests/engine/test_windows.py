"""A model with sliding windows, through the engine and on every back end."""

import numpy as np
import pytest
from support.gpu import require_gpu
from support.tiny import write_tiny_gguf

import llathe
from llathe.engine.state import windows

GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Gemma 3's layout: five windowed layers, and then one that sees everything."""
    settings = {"block_count": 6, "context_length": 8192, "embedding_length": 64}
    settings |= {"feed_forward_length": 96, "attention.head_count": 2}
    settings |= {"attention.head_count_kv": 1, "attention.sliding_window": 100}
    settings |= {"attention.key_length": 16, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"gemma3.{key}": value for key, value in settings.items()}
    norms = {"attn_q_norm": 16, "attn_k_norm": 16, "post_attention_norm": 64, "post_ffw_norm": 64}
    tensors = {
        f"blk.{layer}.{name}.weight": np.ones(size, np.float32)
        for layer in range(6)
        for name, size in norms.items()
    }
    return write_tiny_gguf(
        tmp_path_factory.mktemp("windows") / "tiny.gguf",
        layers=6,
        heads=2,
        kv_heads=1,
        metadata=metadata | {"general.architecture": "gemma3"},
        tensors=tensors,
    )


@pytest.mark.parametrize(("device", "length"), [("cpu", 1500), ("reference", 400), ("gpu", 780)])
def test_pages_that_are_given_back_change_no_answer(path, monkeypatch, device, length):
    monkeypatch.setattr(windows, "PASSED_SHARE", 1000)  # So that short prompts reuse pages.
    if device == "gpu":
        require_gpu()
    first = np.random.default_rng(0).integers(0, 256, length).tolist()
    prompts = [first, [*first, 1, 2, 3], [*first[:-20], 256, 5], [*first[:200], 257]]
    answers, batches = [], []
    for windowed in (False, True):
        with llathe.load(path, device=device, batch_size=64, cache_mib=1) as model:
            engine, program = model.engine, model.engine._program
            if not windowed:  # Then every layer keeps every position.
                program.window = None
                engine._reset()
            batches.clear()
            program.run = lambda batch, run=program.run: (batches.append(batch), run(batch))[1]
            answers.append([model.generate(prompt, **GREEDY) for prompt in prompts])
    want, got = ([done.logprobs for done in each] for each in answers)
    np.testing.assert_allclose(got, want, rtol=1e-5 if device == "reference" else 0)
    assert [done.cached_tokens for done in answers[1][:3]] == [0, length, length - 20]
    prompt = next(batch for batch in batches if batch.positions[-1] == length - 1)
    assert prompt.window_pages.max() < prompt.pages.max()
