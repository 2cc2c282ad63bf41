import json

import pytest
from support.library import ANSWER, CALLS, SCRIPT, THOUGHT, Messages, ask, text, user
from support.server import wait_for

from llathe.server.dialects.anthropic.request import MessageRequest

PATH = Messages.path
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
HINT = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def body(content, **fields):
    return Messages().body("Be kind.", [user(content)]) | fields


def translate(**fields):
    return MessageRequest.parse({"messages": [user("Hi")]} | fields).chat_request()


def assemble(events):
    """The message that a stream builds. Its events must come in the API's order."""
    start, *middle, delta, stop = events
    assert [x["type"] for x in (start, delta, stop)] == [
        f"message_{name}" for name in ("start", "delta", "stop")
    ]
    message, block = start["message"], None
    assert message["usage"] == delta["usage"] | {"output_tokens": 0}
    for event in middle:
        assert event["index"] == len(message["content"])
        match event:
            case {"type": "content_block_start"} if block is None:
                block = event["content_block"]
            case {"type": "content_block_delta", "delta": {"type": _, **piece}}:
                block |= {key: block.get(key, "") + value for key, value in piece.items()}
            case _:
                assert event["type"] == "content_block_stop"
                message["content"], block = [*message["content"], block], None
    return message | delta["delta"] | {"usage": delta["usage"]}


def call(number):
    return {"type": "tool_use", "name": CALLS[number][0], "input": CALLS[number][1]}


THINKING = {"type": "thinking", "thinking": THOUGHT, "signature": "unsigned"}


@pytest.mark.parametrize(
    ("cue", "fields", "content", "stop"),
    [
        ("§1", {}, [THINKING, call(0)], ("tool_use", None)),
        ("§2", {}, [text("One moment."), call(1)], ("tool_use", None)),
        ("§4", {}, [text(ANSWER)], ("end_turn", None)),
        ("§4", {"max_tokens": 1}, [text("Emma is")], ("max_tokens", None)),
        ("§4", {"max_tokens": 0}, [], ("max_tokens", None)),
        (
            "§4",
            {"stop_sequences": [" until"]},
            [text("Emma is yours")],
            ("stop_sequence", " until"),
        ),
        ("§0", {}, [], ("end_turn", None)),
    ],
)
def test_a_message_whole_and_streamed(librarian, cue, fields, content, stop):
    whole = ask(librarian, PATH, body(cue, **fields)).json
    streamed = assemble(ask(librarian, PATH, body(cue, stream=True, **fields)).events)
    for block in streamed["content"]:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    for message in (whole, streamed):
        assert all(x.pop("id") for x in message["content"] if x["type"] == "tool_use")
        assert message["content"] == content
        assert (message["stop_reason"], message["stop_sequence"]) == stop
    counted = ask(librarian, f"{PATH}/count_tokens", body(cue)).json["input_tokens"]
    assert Messages().prompt_and_cached(streamed) == (counted, counted - 1)


def test_a_call_that_is_cut_off_is_not_one_to_run(librarian):
    whole = ask(librarian, PATH, body("§2", max_tokens=2)).json
    assert (whole["content"], whole["stop_reason"]) == ([text("One moment.")], "max_tokens")
    streamed = assemble(ask(librarian, PATH, body("§2", max_tokens=2, stream=True)).events)
    assert streamed["stop_reason"] == "max_tokens"


def test_a_call_that_cannot_be_read_comes_as_text(librarian):
    whole = ask(librarian, PATH, body("§9")).json
    assert whole["stop_reason"] == "end_turn"
    assert whole["content"] == [text("".join(SCRIPT["9"]))]


def test_what_a_coding_agent_adds_changes_nothing(librarian):
    plain = ask(librarian, PATH, body("Plain §4")).json
    extras = {
        "model": "claude-any",
        "system": [text("Be kind.") | HINT],
        "tools": [SEARCH, *(x | HINT | {"defer_loading": True} for x in Messages.tools)],
        "metadata": {"user_id": "{}"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "max_tokens": 1 << 20,
    }
    headers = {"anthropic-beta": "unheard-of-2030-01-01", "anthropic-version": "2023-06-01"}
    reply = librarian.post(f"{PATH}?beta=true", body([text("Plain §4") | HINT], **extras), headers)
    assert reply.json["content"] == plain["content"]
    assert reply.json["usage"]["input_tokens"] == 1
    wait_for(lambda: any("'web_search_20250305' is left out" in x for x in librarian.log))


def test_blocks_become_messages():
    document = {"type": "document", "title": "Rules", "source": {"type": "text", "data": "Hush."}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE], "is_error": True}
    others = [{"type": "redacted_thinking", "data": "?"}, {"type": "server_tool_use"}]
    turns = [
        user([IMAGE, document]),
        {"role": "assistant", "content": [THINKING, *others, call(1) | {"id": "a"}]},
        user([result, text("Go on.")]),
        {"role": "system", "content": "Late."},
    ]
    note = text("[image left out: only text can be read]")
    function = {"name": "find_loan", "arguments": '{"shelf": 12}'}
    calls = [{"id": "a", "type": "function", "function": function}]
    assert translate(messages=turns).messages == [
        user([note, text("Rules"), text("Hush.")]),
        {"role": "assistant", "content": [], "reasoning_content": THOUGHT, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": [text("Error:"), note]},
        user([text("Go on.")]),
        {"role": "system", "content": [text("Late.")]},
    ]


@pytest.mark.parametrize("content", ["", [], None])
def test_an_empty_turn_of_the_user_s_still_ends_the_assistant_s(content):
    turns = [user("Hi"), {"role": "assistant", "content": "Hello"}, user(content)]
    assert translate(messages=turns).messages[-1]["role"] == "user"


def test_a_system_message_can_change_the_tools():
    changes = [
        {"type": "tool_addition", "tool": {"definition": Messages.tools[2]}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "find_book"}},
    ]
    turns = [user("Hi"), {"role": "system", "content": changes}]
    chat = translate(messages=turns, tools=list(Messages.tools[:2]))
    assert [tool["function"]["name"] for tool in chat.tools] == ["find_loan", "renew_loan"]
    assert len(chat.messages) == 1


@pytest.mark.parametrize(
    ("fields", "effort", "enabled"),
    [
        ({}, None, None),
        ({"output_config": {"effort": "low"}}, "low", None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "none", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, None, True),
    ],
)
def test_thinking_and_effort(fields, effort, enabled):
    chat = translate(**fields)
    assert chat.reasoning_effort == effort
    assert chat.template_variables.get("enable_thinking") == enabled


def test_an_output_format_binds_the_answer(librarian):
    format = {"type": "json_schema", "schema": {"const": 7}}
    for fields in ({"output_config": {"format": format}}, {"output_format": format}):
        reply = ask(librarian, PATH, {"messages": [user("§4")], "seed": 0} | fields).json
        assert json.loads(reply["content"][0]["text"]) == 7


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"messages": [user([text("See"), IMAGE])]},
            "messages[0].content[1]: the model reads",
        ),
        ({"messages": [user([{"type": "tool_result"}])]}, "messages[0].content[0]: this tool_res"),
        ({"messages": [user(5)]}, "messages[0].content must be"),
        ({"messages": [{"role": "tool"}]}, "messages[0].role"),
        ({"tools": [SEARCH]}, "tools: 'web_search_20250305' is a built-in tool"),
        ({"tools": [{}]}, "tools: each tool needs a name"),
        ({"tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
    ],
)
def test_a_refusal_has_the_api_s_shape(librarian, fields, words):
    answer = librarian.post(PATH, body("Hi", stream=True, **fields))
    assert (answer.status, answer.json["type"]) == (400, "error")
    assert answer.json["error"]["type"] == "invalid_request_error"
    assert answer.json["error"]["message"].startswith(words)


def test_other_errors_have_it_too(librarian, scripted):
    missing = librarian.get(f"{PATH}/batches").json
    assert (missing["type"], missing["error"]["type"]) == ("error", "not_found_error")
    long = {"messages": [user("." * 3000)]}
    tokens = ask(scripted, f"{PATH}/count_tokens", long).json["input_tokens"]
    message = scripted.post(PATH, long).json["error"]["message"]
    assert message == f"prompt is too long: {tokens} tokens > 2047 maximum"
    stuck = {"grammar": 'root ::= "ab"', "logit_bias": [[98, False]], "stream": True}
    *_, last = ask(librarian, PATH, {"messages": [user("Hi")]} | stuck).events
    assert last["type"] == "error" and "no token" in last["error"]["message"]
