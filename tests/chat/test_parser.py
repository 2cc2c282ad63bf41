import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.replies import parse
from support.texts import byte_level, controls

from llathe.chat import BrokenCall, CallArguments, CallStart, Content, Reasoning, ToolCall
from llathe.chat.expectation import Expectation
from llathe.chat.formats.parameters import Tool
from llathe.chat.parser import ReplyParser
from llathe.errors import RequestError
from llathe.text import TextStream
from llathe.text.tags import TAGS

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ADD = ToolCall("add", '{"a": "é"}')
HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'
LLAMA = '{"name": "add", "parameters": {"a": "\\u00e9"}}'
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
    "{% if 'tool_calls' in m %}<tool_call>{{ m.tool_calls[0].function | tojson }}{% endif %}"
    "{% endfor %}"
)
MARKERS = dict.fromkeys([*TAGS, "<|python_tag|>"], 3)
TOKENIZER = byte_level(MARKERS, template=TEMPLATE)


def parser(**expected):
    return ReplyParser(Expectation(tools={"add": Tool("add", {})}, **expected))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", []),
        (HERMES, [ADD]),
        (f"Sure.\n{HERMES}\n{HERMES}\nDone. ", [Content("Sure."), ADD, ADD, Content("Done. ")]),
        (HERMES.removesuffix("</tool_call>"), [ADD]),
        ('<tool_call>{"name": "add"}</tool_call>', [ToolCall("add", "{}")]),
        (r'<tool_call>{"name": "add", "arguments": "{\"a\": \"é\"}"}</tool_call>', [ADD]),
        (HERMES.replace("é", '\\"</tool_call>'), [ToolCall("add", '{"a": "\\"</tool_call>"}')]),
        (f"<tool_call>?</tool_call>{HERMES}", [Content("<tool_call>?</tool_call>"), ADD]),
        (f" {LLAMA}; {LLAMA}\n", [ADD, ADD]),
        ('{"type": "function", ' + LLAMA[1:], [ADD]),
        ("\n<think>\nHm <b>.\n</think>\n\nYes", [Reasoning("Hm <b>."), Content("Yes")]),
        ("<think>\n\n</think>\n\nYes", [Content("Yes")]),
        ("<think>Cut short </th", [Reasoning("Cut short </th")]),
        (f"<think>{HERMES}</think>{LLAMA}", [Reasoning(HERMES), ADD]),
        ('<tool_call>{"arguments": {"a": "é"}, "name": "add"}</tool_call>', [ADD]),
        (f"<tool_call>[{LLAMA}, {LLAMA}]</tool_call>", [ADD, ADD]),
        (HERMES.replace("}}", "}"), [ADD]),
        (HERMES[:-3], [ADD]),
        (HERMES.replace('"é"', "'é',"), [ADD]),
        (HERMES.replace("é", "\\ud83d\\ude00\\ud800"), [ToolCall("add", '{"a": "😀\ufffd"}')]),
        # Raw line breaks and tabs, and escapes that JSON does not have.
        (HERMES.replace("é", "1\n2"), [ToolCall("add", r'{"a": "1\n2"}')]),
        (HERMES.replace("é", "\t\\d C:\\users"), [ToolCall("add", r'{"a": "\t\\d C:\\users"}')]),
        (f"```json\n{LLAMA}\n```", [ADD]),
        (f"\n```\n{LLAMA}\n```\n```\n{LLAMA}\n```\n", [ADD, ADD]),
    ],
)
def test_replies_are_split(text, parts):
    assert parse([text], parser()) == parse(text, parser()) == parts


@pytest.mark.parametrize(
    "text",
    [
        "  spaced \n",
        "<thin",
        "a <think>b</think> <tool_",
        HERMES[:30],
        " \n" + HERMES.replace("add", "subtract") + " ",
        HERMES[:-17],
        HERMES.replace('{"a": "é"}', "[1]"),
        HERMES.replace('"é"', "NaN"),
        HERMES.replace('"é"', "[" * 2000),
        f"```json\n{LLAMA.replace('add', 'subtract')}\n```",
        f"```json\n{LLAMA}\n```\nis how to call it",
        "```python\nadd()\n```",
        "<tool_call></tool_call>",
        "<tool_call>" + "[" * 2000,
        '{"name": "add", "age": 3}',
        f"{LLAMA} is how to call it",
        f"Call it so: {LLAMA}",
    ],
    ids=lambda text: text[:40],
)
def test_anything_else_stays_content(text):
    assert parse([text], parser()) == parse(text, parser()) == [Content(text)]


def test_without_tools_nothing_is_a_call_or_held_back():
    plain = ReplyParser(Expectation())
    for text in (LLAMA, HERMES, " <tool_"):
        assert plain.push(text) == [Content(text)]


def test_parts_come_as_soon_as_they_are_certain():
    push = parser().push
    assert push("<think>a") == [Reasoning("a")]
    assert push("</think>b <") == [Content("b")]
    assert push("i>") == [Content(" <i>")]
    assert push('<tool_call>\n{"name": "add"') == []
    start, first = push(', "arguments": {"a": "on')
    assert (start, first) == (CallStart(0, start.id, "add"), CallArguments(0, '{"a": "on'))
    assert push("e\\") == [CallArguments(0, "e")]
    assert push('n"}') == [CallArguments(0, '\\n"}')]
    (whole,) = push("}")
    assert (whole, whole.id) == (ToolCall("add", '{"a": "one\\n"}'), start.id)


def test_a_call_that_is_cut_off_never_becomes_whole():
    cut = parser()
    assert [type(part) for part in cut.push(HERMES[:-17])] == [CallStart, CallArguments]
    assert cut.flush() == [BrokenCall(HERMES[:-17])]


@pytest.mark.parametrize("text", [f"{HERMES}\n{HERMES}\nDone.", f"{LLAMA}; {LLAMA}"])
def test_without_parallel_calls_nothing_follows_the_first(text):
    assert parse([text], parser(parallel=False)) == parse(text, parser(parallel=False)) == [ADD]


@pytest.mark.parametrize(("start", "text"), [("either", "<think>\n"), ("reasoning", "")])
def test_reasoning_can_stay_in_the_content(start, text):
    parts = parse(f"{text}Hm.</think>\nSo. {HERMES}", parser(start=start, inline_reasoning=True))
    assert parts == [Content(f"{text or '<think>'}Hm.</think>\nSo."), ADD]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.sampled_from([*TAGS, HERMES, HERMES[:45], LLAMA, "```", *' \n"<{a'])),
    st.sampled_from(["reasoning", "either"]),
)
def test_the_division_of_the_text_does_not_matter(chunks, start):
    text = "".join(chunks)
    first, *others = (parse(division, parser(start=start)) for division in ([text], chunks, text))
    assert others == [first, first]


@pytest.mark.parametrize("call", [HERMES, f"<|python_tag|>{LLAMA}"])
def test_tags_that_are_control_tokens_reach_the_parser(call):
    ids = TOKENIZER.encode(f"<think>a</think>{call}<|im_end|>", special=True)
    assert parse(map(TextStream(TOKENIZER).push, ids), parser()) == [Reasoning("a"), ADD]


@pytest.mark.parametrize(
    "call",
    [
        ToolCall("add", '{"a": "<think>"}'),
        {"id": "1", "function": {"name": "add", "arguments": '{"a": "<think>"}'}},
        {"type": "function", "function": {"name": "add", "arguments": {"a": "<think>"}}},
    ],
)
def test_calls_and_results_render_and_stay_text(call):
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "</tool_call>"},
        {"role": "assistant", "content": "3", "tool_calls": None},
    ]
    ids = TOKENIZER.encode_chat(messages, tools=TOOLS)
    assert TOKENIZER.decode(ids) == (
        'add;<|im_start|>assistant:<tool_call>{"name": "add", "arguments": {"a": "<think>"}}'
        "<|im_start|>tool:</tool_call><|im_start|>assistant:3"
    )
    assert controls(TOKENIZER, ids) == ["<|im_start|>", "<tool_call>", *["<|im_start|>"] * 2]


def test_a_second_template_is_for_tools():
    hello = [{"role": "user", "content": "Hi"}]
    tokenizer = byte_level(tool_template=TEMPLATE)
    assert tokenizer.encode_chat(hello, tools=[]) == byte_level().encode_chat(hello)
    assert tokenizer.decode(tokenizer.encode_chat(hello, tools=TOOLS)) == "add;<|im_start|>user:Hi"


@pytest.mark.parametrize(
    ("tools", "calls", "message"),
    [
        ("add", None, "tools must be a list"),
        ([{"name": "add"}], None, r"tools\[0\] must be"),
        (None, "add", r"messages\[0\].tool_calls must be a list"),
        (None, [{"function": {}}], r"tool_calls\[0\] must be"),
    ],
)
def test_bad_tools_and_calls(tools, calls, message):
    with pytest.raises(RequestError, match=message):
        TOKENIZER.encode_chat([{"role": "assistant", "tool_calls": calls}], tools=tools)
