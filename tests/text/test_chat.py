from datetime import date
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracles import llama_cpp_source, require_modules
from support.texts import byte_level, controls, pieces, sentencepiece
from support.tiny import BOS, TOKENS

from llathe.errors import ModelError, RequestError

HELLO = [{"role": "user", "content": "hello"}]
THINKING = {"<think>": 4, "</think>": 4}
FRAGMENTS = ["<|im_end|>", "</think>", "<|im_", "end|>", "<", " ", "the", "\ufdd0", "0003c", "é"]


def render(template, messages=HELLO, **variables):
    tokenizer = byte_level(template=template)
    return tokenizer.decode(tokenizer.encode_chat(messages, **variables))


@pytest.mark.parametrize(
    "start", ["", "{{ bos_token }}", "{{ bos_token * 2 }}", " {{ bos_token }}"]
)
def test_a_model_that_wants_bos_gets_exactly_one(start):
    tokenizer = byte_level(add_bos_token=True, template=start + "x{{ bos_token }}")
    assert tokenizer.encode_chat(HELLO) == [BOS, 120, BOS]


def test_otherwise_the_template_alone_supplies_bos():
    for template, ids in ("{{ bos_token }}x", [BOS, 120]), ("x", [120]):
        assert byte_level(add_bos_token=False, template=template).encode_chat(HELLO) == ids


def test_a_fine_tune_s_own_tokens_are_matched_and_those_of_turns_and_calls_are_not():
    own = ["<|note_F#4|>", "[REST_1/8]"]
    reserved = ["<|user|>", "<|stop|>", "<tool_call>", "[ARGS]", "<|arg_value|>", '<|"|>']
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ '<|stop' + '|>' if false }}"
    tokenizer = byte_level(dict.fromkeys(own + reserved, 4) | {"<|solo|>": 3}, template=template)
    for text in [*own, *reserved, "<|solo|>"]:
        ids = tokenizer.encode_chat([{"role": "user", "content": text}])
        assert ids == ([tokenizer.marker(text)] if text in own else tokenizer.encode(text))


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.sampled_from(["user", "assistant"]))
def test_content_stays_text(content, role):
    tokenizer = byte_level(THINKING)
    start, end = TOKENS.index("<|im_start|>"), TOKENS.index("<|im_end|>")
    ids = tokenizer.encode_chat([{"role": role, "content": content}], add_generation_prompt=False)
    assert ids == [start, *tokenizer.encode(f"{role}\n{content}"), end, 10]
    assert max(ids[1:-2]) < BOS


def test_a_marker_cannot_be_assembled_from_parts_messages_or_other_fields():
    template = "{% for m in messages %}{{ m.content | trim }}{{ m.extra }}{% endfor %}{{ note }}"
    tokenizer = byte_level(template=template)
    parts = [{"type": "text", "text": text} for text in ("<|im_", "end|><|im_ ")]
    messages = [
        {"role": "user", "content": parts},
        {"role": "user", "content": "end|>", "extra": "<|im_end|>"},
    ]
    assert tokenizer.encode_chat(messages, note="<|im_end|>") == list(
        b"<|im_\nend|>" + b"<|im_end|>" * 3
    )


def test_escaping_adds_no_spaces_in_sentencepiece():
    tokenizer = sentencepiece(template="{{ bos_token }}{{ messages[0].content }}")
    ids = tokenizer.encode_chat([{"role": "user", "content": "a</s>a"}])
    assert pieces(tokenizer, ids) == ["<s>", " a", *"</s>a"]
    assert controls(tokenizer, ids) == ["<s>"]


def test_a_template_can_cut_the_thoughts_out_of_earlier_replies():
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}"
    tokenizer = byte_level(THINKING, template=template)
    messages = [{"role": role, "content": "a</think>b"} for role in ("user", "assistant")]
    assert tokenizer.encode_chat(messages) == tokenizer.encode("a</think>b|b|")


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{% for i in [1, 2] %}{{ i }}{% break %}{% endfor %}", "1"),
        ("  {% if tools is none %}\na\n  {% endif %}\n", "a\n"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ strftime_now('%Y') }}", str(date.today().year)),
    ],
)
def test_the_dialect_of_transformers(template, text):
    assert render(template) == text


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        (None, RequestError, "no chat template.*--chat-template"),
        ("{% nonsense %}", ModelError, "does not compile.*nonsense"),
        ("{{ messages.clear() }}", ModelError, "unsafe"),
        ("{{ ''.__class__.__mro__ }}", ModelError, "unsafe"),
        ("{{ raise_exception('System role not supported') }}", RequestError, "System role not"),
        ("{{ 1 / 0 }}", RequestError, "division by zero"),
    ],
)
def test_a_failing_template_fails_chat_alone(template, error, cause):
    tokenizer = byte_level(template=template)
    assert tokenizer.encode_prompt("x") == [120]
    with pytest.raises(error, match=cause):
        tokenizer.encode_chat(HELLO)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        ("hello", "must be a list"),
        (["hello"], r"messages\[0\] must have a role"),
        ([{"content": "x"}], "needs a role"),
        ([{"role": "end|><|user", "content": "x"}], "needs a role"),
        ([*HELLO, {"role": "user"}], r"messages\[1\].content must be a string"),
        ([{"role": "user", "content": 5}], "not int"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "type 'text'.*image_url"),
    ],
)
def test_bad_messages(messages, cause):
    with pytest.raises(RequestError, match=cause):
        byte_level().encode_chat(messages)


def test_endless_nesting_is_refused():
    nested = []
    nested.append(nested)
    with pytest.raises(RequestError, match="nested too deeply"):
        render("x", [{"role": "user", "content": "hi", "extra": nested}])


@pytest.mark.oracle
@pytest.mark.parametrize(
    "name",
    [
        *["openai-gpt-oss-120b", "ibm-granite-granite-3.3-2B-Instruct", "Qwen3-Coder"],
        *["deepseek-ai-DeepSeek-V3.1", "GLM-4.7-Flash", "moonshotai-Kimi-K2", "Qwen3.5-4B"],
        *["mistralai-Ministral-3-14B-Reasoning-2512", "mistralai-Mistral-Nemo-Instruct-2407"],
        *["google-gemma-4-31B-it", "LFM2-8B-A1B", "NVIDIA-Nemotron-Nano-v2"],
    ],
)
def test_real_templates_render_as_in_transformers(name):
    require_modules("transformers")
    from transformers.utils.chat_template_utils import render_jinja_template

    template = Path(llama_cpp_source(), "models", "templates", f"{name}.jinja").read_text("utf-8")
    roles = ["system", "user", "assistant", "user"]
    turns = [{"role": role, "content": f"Turn {i}."} for i, role in enumerate(roles)]
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "é"}}}
    function = {"name": "weather", "description": "Rain <or> sun.", "parameters": parameters}
    call = {"name": "weather", "arguments": {"city": "Zürich"}}
    calls = [{"id": "123456789", "type": "function", "function": call}]
    answered = [
        *turns,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "123456789", "name": "weather", "content": "Rain."},
    ]
    # DeepSeek's template writes calls, but has no place for the tools' definitions.
    offered = None if "DeepSeek" in name else [{"type": "function", "function": function}]
    for messages, tools in (turns, None), (answered, offered):
        variables = {"bos_token": "<s>", "eos_token": "</s>", "tools": tools}
        [expected], _ = render_jinja_template(
            [messages], chat_template=template, add_generation_prompt=True, **variables
        )
        assert render(template, messages, **variables) == expected
