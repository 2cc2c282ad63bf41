"""Long conversations with a hybrid, through Qwen3.5's own chat template, with the default cache."""

from pathlib import Path
from random import Random

import pytest
from support.oracles import llama_cpp_source
from support.tiny_hybrid import write_tiny_qwen35

import llathe

pytestmark = pytest.mark.oracle
OPTIONS = {"max_tokens": 40, "seed": 1, "logprobs": True, "ignore_eos": True}


@pytest.fixture
def model(tmp_path):
    template = Path(llama_cpp_source(), "models/templates/Qwen3.5-4B.jinja").read_text()
    metadata = {"tokenizer.chat_template": template}
    path = write_tiny_qwen35(tmp_path / "tiny.gguf", layers=2, context=16384, metadata=metadata)
    with llathe.load(path) as model:
        yield model


def message(role, random, length):
    """A digit is one token."""
    return {"role": role, "content": "".join(random.choices("0123456789", k=length))}


def ask(model, messages, asked):
    """The prompt's length, and how much of it was computed."""
    done = model.chat(messages, **OPTIONS)
    asked.append((list(messages), done.logprobs))
    return done.prompt_tokens, done.prompt_tokens - done.cached_tokens


def assert_as_uncached(model, asked):
    for messages, logprobs in asked:
        assert model.chat(messages, **OPTIONS, cache_prompt=False).logprobs == logprobs


def test_twenty_turns_and_then_edits(model):
    random, messages, asked, lengths, computed = Random(0), [], [], [0], []
    for _ in range(20):
        messages.append(message("user", random, 300))
        length, count = ask(model, messages, asked)
        computed.append(count - (length - lengths[-1]))
        lengths.append(length)
        messages.append(message("assistant", random, 90) | {"reasoning_content": "Hmm."})
    assert lengths[-1] > 8000 and max(computed) <= 64
    messages.pop()
    assert ask(model, messages, asked)[1] <= 64
    messages[-1] = message("user", random, 300)
    assert ask(model, messages, asked)[1] <= 300 + 64
    for turn in (15, 10, 4):
        messages[2 * turn] = message("user", random, 300)
        length, count = ask(model, messages, asked)
        assert length - count >= lengths[turn + 1] - 300 - 1024
    assert_as_uncached(model, asked)


def test_conversations_with_one_system_prompt(model):
    random, asked = Random(0), []
    system = message("system", random, 4000)
    counts = [ask(model, [system, message("user", random, 50)], asked)[1] for _ in range(4)]
    assert counts[0] > 4000 and max(counts[1:]) <= 50 + 64
    assert_as_uncached(model, asked)
