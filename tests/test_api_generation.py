"""The prefix cache, speculation, scores, constraints, tools and infill, as a caller sees them."""

import json

import numpy as np
import pytest
from support.tiny import CHAT_TEMPLATE, EOS, TOKENS, tiny_weights, write_tiny_gguf

import llathe
from llathe import Content, ModelError, Reasoning, RequestError, ToolCall

CONTEXT = 400
HELLO = [{"role": "user", "content": "hello"}]
SEEDED = {"max_tokens": 20, "seed": 3, "ignore_eos": True, "logprobs": True}
PLAIN = {"speculate": False, "cache_prompt": False}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("generation") / "tiny.gguf")


@pytest.fixture
def model(path):
    with llathe.load(path, context=CONTEXT, threads=1, batch_size=64) as model:
        yield model


def answer(completion):
    return completion.text, completion.tokens, completion.logprobs, completion.finish_reason


def drain(generator):
    items = []
    try:
        while True:
            items.append(next(generator))
    except StopIteration as end:
        return items, end.value


@pytest.mark.parametrize("shared", [0, 1, 127, 128, 129, 256, 299])
def test_the_cache_is_exact_to_the_token_and_changes_nothing(model, shared):
    first = [n % 200 for n in range(300)]
    second = [*first[:shared], 250, 251]
    expected = [model.generate(prompt, **SEEDED) for prompt in (first, second)]
    assert [done.cached_tokens for done in expected] == [0, shared]
    for prompt, done in zip((first, second), expected, strict=True):
        again, plain = (model.generate(prompt, **SEEDED, **extra) for extra in ({}, PLAIN))
        assert (again.cached_tokens, plain.cached_tokens) == (len(prompt) - 1, 0)
        assert answer(again) == answer(plain) == answer(done)


def test_the_cache_rewinds_to_a_point_that_the_sliding_window_has_passed(tmp_path):
    path = write_tiny_gguf(tmp_path / "near.gguf", metadata={"llama.attention.sliding_window": 16})
    first = [n % 200 for n in range(300)]
    with llathe.load(path, threads=1) as model:
        model.generate(first, **SEEDED)
        again, plain = (model.generate([*first[:50], 250], **SEEDED, **x) for x in ({}, PLAIN))
    assert (again.cached_tokens, answer(again)) == (50, answer(plain))


def test_residuals_beyond_half_floats_keep_their_values(tmp_path):
    large = {name: 1e6 * x for name, x in tiny_weights().items() if "_down" in name}
    path = write_tiny_gguf(tmp_path / "large.gguf", tensors=large)
    with llathe.load(path) as model, llathe.load(path, device="reference") as reference:
        np.testing.assert_allclose(model.logits(range(9)), reference.logits(range(9)), atol=1e-2)


def test_an_answer_is_cached_for_the_next_turn_unless_there_is_no_budget(path):
    for mib, cached in ((None, 3 + 19), (0, 0)):
        with llathe.load(path, cache_mib=mib) as model:
            tokens = [1, 2, 3, *model.generate([1, 2, 3], **SEEDED).tokens, 4]
            assert model.generate(tokens, max_tokens=0).cached_tokens == cached


@pytest.mark.parametrize(
    "settings", [{}, {"kv": "f32"}, {"kv": "bf16"}, {"device": "reference"}], ids=str
)
def test_a_request_that_failed_leaves_the_cache_and_its_own_prefix_sound(tmp_path, settings):
    table = tiny_weights()["token_embd.weight"]
    table[EOS] = np.nan
    path = write_tiny_gguf(tmp_path / "nan.gguf", tensors={"token_embd.weight": table})
    with llathe.load(path, batch_size=16, **settings) as model:
        with pytest.raises(ModelError, match="not finite"):
            model.generate([1] * 10 + [EOS] * 40)
        done = model.generate([1] * 11, **SEEDED)
        assert done.cached_tokens == 10
        assert answer(done) == answer(model.generate([1] * 11, **SEEDED, **PLAIN))


def test_samples_have_consecutive_seeds_and_compute_their_prompt_once(model):
    prompts, options = [[5] * 200, [6] * 30], SEEDED | {"seed": 2**64 - 2}
    samples = model.generate_many(prompts, n=3, **options)
    assert [done.cached_tokens for done in samples] == [0, 199, 199, 0, 29, 29]
    seeded = [options | PLAIN | {"seed": seed} for seed in (2**64 - 2, 2**64 - 1, 0)]
    alone = [model.generate(prompt, **given) for prompt in prompts for given in seeded]
    assert list(map(answer, samples)) == list(map(answer, alone))
    with pytest.raises(RequestError, match="n must be"):
        model.generate_many(prompts, n=0)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {},
        {"mirostat": 1, "mirostat_tau": 1},
        {"mirostat": 2, "mirostat_tau": 1},
        {"repeat_penalty": 1.05, "frequency_penalty": 0.01, "typical_p": 0.9},
        {"stop": "a" * 30},
        {"max_tokens": -1},
        {"grammar": 'root ::= ("aaab" [ac]){30}'},
    ],
)
def test_speculation_changes_nothing(model, options):
    options = {"max_tokens": 200, "seed": 1, "logit_bias": {97: 7}, "logprobs": True} | options
    on, off = (model.generate("aaab", speculate=x, **options) for x in (True, False))
    assert answer(on) == answer(off)
    assert on.guessed_tokens >= on.accepted_tokens > off.guessed_tokens == 0
    assert "".join(model.stream("aaab", **options)) == off.text


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_prompt_and_top_logprobs_follow_from_the_logits(model, max_tokens):
    prompt = [n * 7 % 256 for n in range(150)]
    model.generate(prompt, max_tokens=0)
    options = {"prompt_logprobs": True, "top_logprobs": 4, "temperature": 0}
    done = model.generate(prompt, max_tokens=max_tokens, **options)
    tokens = prompt + done.tokens
    logits = model.logits(tokens)[:-1].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    assert (len(done.prompt_logprobs), len(done.logprobs)) == (149, max_tokens)
    scores, tops = (
        done.prompt_logprobs + done.logprobs,
        done.prompt_top_logprobs + done.top_logprobs,
    )
    for token, row, score, top in zip(tokens[1:], expected, scores, tops, strict=True):
        assert list(top) == np.argsort(-row)[:4].tolist()
        np.testing.assert_allclose([score, *top.values()], row[[token, *top]], atol=1e-5)
        assert top.get(token, score) == score
    plain = model.generate(prompt, max_tokens=1)
    assert plain.top_logprobs is plain.prompt_logprobs is plain.prompt_top_logprobs is None


def test_the_stop_string_is_named(model):
    grammar = 'root ::= "one two three"'
    assert model.generate("a", grammar=grammar, stop=["three", "tw"]).stop_string == "tw"
    assert model.generate("a", grammar=grammar).stop_string is None


def test_each_sample_follows_a_schema_on_its_own(model):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}, "ok": {"type": "boolean"}},
        "required": ["colour", "ok"],
        "additionalProperties": False,
    }
    samples = model.generate_many(["a"], n=16, json_schema=schema, seed=0, temperature=9)
    values = [json.loads(done.text) for done in samples]
    assert {value["colour"] for value in values} == {"red", "green"}
    assert all(type(value["ok"]) is bool and len(value) == 2 for value in values)
    assert {done.finish_reason for done in samples} == {"stop"}


def test_a_tokenizer_may_have_more_tokens_than_the_model(tmp_path):
    spare = len(TOKENS) - 1
    with llathe.load(write_tiny_gguf(tmp_path / "narrow.gguf", padding=-1)) as model:
        assert model.generate("a", grammar='root ::= "xy"').text == "xy"
        with pytest.raises(RequestError, match=f"logit_bias .* not {spare}"):
            model.generate("a", logit_bias={spare: 1})
        with pytest.raises(RequestError, match=f"a token id must .* not {spare}"):
            model.generate([1, spare], prompt_logprobs=True)


def test_a_request_with_nothing_left_to_draw_fails_alone(model):
    expected = model.generate("a", **SEEDED).text
    pieces = model.stream("a", **SEEDED)
    first = next(pieces)
    with pytest.raises(RequestError, match="no token"):
        model.generate("a", grammar='root ::= "x"', logit_bias={ord("x"): -np.inf})
    assert first + "".join(pieces) == expected


def test_chat_splits_reasoning_and_tool_calls_from_the_text(tmp_path):
    template = "{{ tools | tojson }}{{ mood }}" + CHAT_TEMPLATE
    path = write_tiny_gguf(tmp_path / "tools.gguf", metadata={"tokenizer.chat_template": template})
    reply = '<think>Hm.</think>Yes.<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    options = {"tools": TOOLS, "grammar": f"root ::= {json.dumps(reply)}", "seed": 0}
    call = ToolCall("add", '{"a": 1}')
    with llathe.load(path) as model:
        done = model.chat(HELLO, **options)
        parts, streamed = drain(model.stream_parts(HELLO, **options))
        assert "".join(model.stream(HELLO, **options)) == "Yes."
        moody = model.chat(HELLO, template_variables={"mood": "xyz"}, **options)
        assert moody.prompt_tokens - 3 == done.prompt_tokens > len(json.dumps(TOOLS))
        with pytest.raises(RequestError, match="template_variables"):
            model.chat(HELLO, template_variables=["mood"])
    for completion in (done, streamed):
        assert (completion.reasoning, completion.text) == ("Hm.", "Yes.")
        assert completion.tool_calls == [call]
    assert list(dict.fromkeys(map(type, parts))) == [Reasoning, Content, ToolCall]


def test_closing_a_stream_of_parts_cancels_it(path):
    with llathe.load(path, context=100_000) as model:
        pieces = model.stream(HELLO, ignore_eos=True)
        next(pieces)
        pieces.close()
        model.generate("b", max_tokens=1)
        assert model.engine.status().running == 0


def test_infill_continues_its_prompt_and_ends_at_any_marker(model):
    done = model.infill("a = ", "\nb", token_healing=False, **SEEDED)
    prompt = "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"
    expected = model.generate(prompt, end_tokens=range(EOS, len(TOKENS)), **SEEDED)
    assert (answer(done), done.trimmed) == (answer(expected), False)
    marker = TOKENS.index("<|fim_suffix|>")
    assert model.infill("a", "b", logit_bias={marker: 99}).tokens == [marker]


def test_infill_trims_a_long_file_and_keeps_hitting_the_cache(model):
    code = "".join(f"x{n} = {n * n}\n" for n in range(500))
    typed = [model.infill(code + "y" * n, "\n", max_tokens=8, seed=0) for n in range(1, 12)]
    assert all(done.trimmed and done.prompt_tokens <= CONTEXT - 8 for done in typed)
    assert sum(done.prompt_tokens - done.cached_tokens > 6 for done in typed) <= 2


def test_infill_needs_a_model_with_its_tokens(tmp_path):
    tokens = [token.replace("fim_", "other_") for token in TOKENS]
    path = write_tiny_gguf(tmp_path / "prose.gguf", metadata={"tokenizer.ggml.tokens": tokens})
    with llathe.load(path) as model, pytest.raises(RequestError, match="no infill tokens"):
        model.infill("a", "b")
