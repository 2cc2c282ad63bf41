import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.texts import byte_level, controls

from llathe.chat import CallArguments, CallStart, Content, Reasoning, ToolCall
from llathe.chat.parser import ReplyParser, parser_for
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


def parse(chunks, parser):
    """The parts, with neighbouring texts of one kind joined."""
    joined = []
    for part in [part for chunk in chunks for part in parser.push(chunk)] + parser.flush():
        if isinstance(part, CallStart | CallArguments):
            continue
        if joined and type(joined[-1]) is type(part) is not ToolCall:
            part = type(part)(joined.pop().text + part.text)
        joined.append(part)
    return joined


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
    ],
)
def test_replies_are_split(text, parts):
    assert parse([text], ReplyParser(TOOLS)) == parse(text, ReplyParser(TOOLS)) == parts


@pytest.mark.parametrize(
    "text",
    [
        "  spaced \n",
        "<thin",
        "a <think>b</think> <tool_",
        HERMES[:30],
        " \n" + HERMES.replace("add", "subtract") + " ",
        HERMES.replace("}}", "}"),
        HERMES.replace('{"a": "é"}', "[1]"),
        HERMES.replace('"é"', "NaN"),
        HERMES.replace("é", "\\ud800"),
        "<tool_call></tool_call>",
        "<tool_call>" + "[" * 2000,
        '{"name": "add", "age": 3}',
        f"{LLAMA} is how to call it",
        f"Call it so: {LLAMA}",
    ],
    ids=lambda text: text[:40],
)
def test_anything_else_stays_content(text):
    assert parse([text], ReplyParser(TOOLS)) == parse(text, ReplyParser(TOOLS)) == [Content(text)]


def test_without_tools_nothing_is_a_call_or_held_back():
    parser = ReplyParser()
    for text in (LLAMA, HERMES, " <tool_"):
        assert parser.push(text) == [Content(text)]


def test_parts_come_as_soon_as_they_are_certain():
    parser = ReplyParser(TOOLS)
    chunks = ["<think>a", "</think>b <", "i>", HERMES[:-1], ">"]
    expected = [[Reasoning("a")], [Content("b")], [Content(" <i>")], [], [ADD]]
    assert [parser.push(chunk)[-1:] for chunk in chunks] == expected


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.lists(st.sampled_from([*TAGS, HERMES, LLAMA, *' \n"<{a'])), st.booleans())
def test_the_division_of_the_text_does_not_matter(chunks, reasoning):
    text = "".join(chunks)
    first, *others = (
        parse(division, ReplyParser(TOOLS, reasoning=reasoning))
        for division in ([text], chunks, text)
    )
    assert others == [first, first]


@pytest.mark.parametrize("tokenizer", [TOKENIZER, byte_level()])
def test_the_prompt_may_open_the_reasoning(tokenizer):
    def reply(prompt, **options):
        parser = parser_for(tokenizer, tokenizer.encode_prompt(prompt), None, **options)
        return parse(["a</think>b"], parser)

    assert reply("Hi<think>\n") == [Reasoning("a"), Content("b")]
    assert reply("<think>\n\n</think>\n\n") == reply("") == [Content("a</think>b")]
    assert reply("Hi<think>\n", constrained=True) == [Content("a</think>b")]


@pytest.mark.parametrize("call", [HERMES, f"<|python_tag|>{LLAMA}"])
def test_tags_that_are_control_tokens_reach_the_parser(call):
    ids = TOKENIZER.encode(f"<think>a</think>{call}<|im_end|>", special=True)
    assert parse(map(TextStream(TOKENIZER).push, ids), ReplyParser(TOOLS)) == [Reasoning("a"), ADD]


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


def test_tools_need_a_template_that_shows_them():
    hello = [{"role": "user", "content": "Hi"}]
    with pytest.raises(RequestError, match="no place for tools"):
        byte_level().encode_chat(hello, tools=TOOLS)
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
        (None, [ToolCall("add", "{")], "not valid JSON"),
        (None, [ToolCall("add", "[1]")], "must be an object"),
    ],
)
def test_bad_tools_and_calls(tools, calls, message):
    with pytest.raises(RequestError, match=message):
        TOKENIZER.encode_chat([{"role": "assistant", "tool_calls": calls}], tools=tools)
