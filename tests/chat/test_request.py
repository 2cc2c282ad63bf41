"""The conversation core on its own, with no model and no dialect."""

import pickle

import pytest
from support.texts import byte_level

from llathe.chat import ChatRequest, NamedTool, ToolCall, ToolError
from llathe.engine.options import Options

HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "negate")]
TOKENIZER = byte_level(
    template="{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
)


def prepare(tools, choice):
    return ChatRequest(HELLO, tools, choice).prepare(TOKENIZER, Options(), streamed=False)


@pytest.mark.parametrize(
    ("choice", "offered", "forced"),
    [
        ("auto", ["add", "negate"], False),
        ("none", [], False),
        ("required", ["add", "negate"], True),
        (NamedTool("negate"), ["negate"], True),
    ],
)
def test_the_prompt_the_constraint_and_the_parser_agree_on_the_tools(choice, offered, forced):
    prepared = prepare(TOOLS, choice)
    assert TOKENIZER.decode(prepared.request.tokens).split(";")[:-1] == offered

    calls = (prepared.request.options.json_schema or {"anyOf": []})["anyOf"]
    assert [call["properties"]["name"]["const"] for call in calls] == (offered if forced else [])

    reply = '<tool_call>{"name": "add"}</tool_call><tool_call>{"name": "negate"}</tool_call>'
    parts = prepared.parser().push(reply)
    assert [part.name for part in parts if isinstance(part, ToolCall)] == offered


@pytest.mark.parametrize(
    ("tools", "choice", "field"),
    [
        ([{}], "none", "tools"),
        ([{"function": {"name": "add", "parameters": 1}}], "required", "tools"),
        (None, "required", "tool_choice"),
        (TOOLS, NamedTool("subtract"), "tool_choice"),
        (TOOLS, "add", "tool_choice"),
    ],
)
def test_a_mistake_says_which_field_has_it(tools, choice, field):
    with pytest.raises(ToolError) as caught:
        prepare(tools, choice)
    assert pickle.loads(pickle.dumps(caught.value)).field == field  # As from a worker process.


def test_the_lower_bound_on_the_prompt_leaves_out_only_the_assistant_s_reasoning():
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a</think>b"}]},
        {"role": "assistant", "content": "<think>c</think>d"},
        {"role": "assistant", "content": None},
    ]
    assert ChatRequest(messages).message_text() == "a</think>bd"
