import json

import pytest
from support.library import ANSWER, CALLS, PATCH, THOUGHT, Chat, Responses, ask, text, user

from llathe.server.dialects.responses.request import Conversation

PATH = Responses.path
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
CUSTOM = {
    "type": "custom",
    "name": "patch",
    "format": {"syntax": "lark", "definition": "start: X"},
}
DESK = {"type": "namespace", "name": "desk", "description": "", "tools": [CUSTOM]}


def body(content, **fields):
    return {"input": content, "tools": [*Responses.tools, DESK]} | fields


def assemble(events):
    """A stream's last response, which its other events must add up to."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, running, *middle, last = events
    assert (created["type"], running["type"]) == ("response.created", "response.in_progress")
    assert created["response"]["output"] == []
    items = []
    for event in middle:
        assert event["output_index"] == len(items)
        match event["type"].split(".")[1:]:
            case "output_item", "added":
                id, written = event["item"]["id"], ""
            case "output_item", "done":
                item = event["item"]
                (part,) = item.get("content", [item])
                assert written in (part.get(key) for key in ("text", "arguments", "input"))
                items.append(item)
            case "content_part", _:
                assert event["part"]["text"] == written
            case _, "delta":
                written += event["delta"]
            case _, "done":
                assert written in event.values()
        assert id == (event.get("item_id") or event["item"]["id"])
    assert last["type"] == f"response.{last['response']['status']}"
    assert last["response"]["output"] == items
    return last["response"]


def message(content, status="completed"):
    part = text(content, "output_text") | {"annotations": [], "logprobs": []}
    return {"type": "message", "role": "assistant", "content": [part], "status": status}


def call(number):
    name, arguments = CALLS[number][0], json.dumps(CALLS[number][1], ensure_ascii=False)
    return {"type": "function_call", "name": name, "arguments": arguments, "status": "completed"}


REASONING = {"type": "reasoning", "summary": [], "content": [text(THOUGHT, "reasoning_text")]}
PATCHING = {"type": "custom_tool_call", "namespace": "desk", "name": "patch", "input": PATCH}
DONE = {"status": "completed"}


@pytest.mark.parametrize(
    ("cue", "limit", "output", "reasoning_tokens"),
    [
        ("§1", None, [REASONING | DONE, call(0)], 2),
        ("§2", None, [message("One moment."), call(1)], 0),
        ("§4", None, [message(ANSWER)], 0),
        ("§4", 1, [message("Emma is", "incomplete")], 0),
        ("§6", None, [PATCHING | DONE], 0),
    ],
)
def test_a_response_whole_and_streamed(librarian, cue, limit, output, reasoning_tokens):
    request = body(cue, max_output_tokens=limit)
    whole = ask(librarian, PATH, request).json
    streamed = assemble(ask(librarian, PATH, request | {"stream": True}).events)
    for response in (whole, streamed):
        assert all(item.pop("id") and item.pop("call_id", True) for item in response["output"])
        assert response["output"] == output
        assert response["status"] == ("incomplete" if limit else "completed")
        assert response["incomplete_details"] == (limit and {"reason": "max_output_tokens"})
        assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == reasoning_tokens
    counted = ask(librarian, f"{PATH}/input_tokens", request).json["input_tokens"]
    assert Responses().prompt_and_cached(streamed) == (counted, counted - 1)


@pytest.mark.parametrize("cue", ["§3", "§6"])
def test_a_call_that_is_cut_off_is_incomplete(librarian, cue):
    request = body(cue, max_output_tokens=1, stream=True)
    (item,) = assemble(ask(librarian, PATH, request).events)["output"]
    assert item["status"] == "incomplete" and item["type"].endswith("_call")


def test_what_a_coding_agent_adds_changes_nothing(librarian):
    ask(librarian, PATH, body("Plain §4", instructions="Be kind."))
    items = [
        {"type": "message", "id": "m", "role": "developer", "content": [text("Be kind.")]},
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "additional_tools", "role": "developer", "tools": [DESK]},
        {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
        {"type": "message", "role": "user", "content": [text("Plain §4", "input_text")]},
    ]
    extras = {
        "tools": [{"type": "web_search"}, *(x | {"strict": False} for x in Responses.tools)],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "store": True,
        "prompt_cache_key": "k",
        "client_metadata": {"turn_id": "t"},
    }
    prompt, cached = Responses().prompt_and_cached(ask(librarian, PATH, body(items, **extras)).json)
    assert cached == prompt - 1


def test_items_become_messages():
    items = [
        user([IMAGE]),
        {"type": "reasoning", "summary": [text("Hm.", "summary_text")]},
        message("Wait."),
        PATCHING | {"call_id": "a"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": [IMAGE]},
        user("Go on."),
    ]
    chat = Conversation.parse({"input": items, "tools": [DESK]}).chat_request()
    note = text("[input_image left out: only text can be read]")
    function = {"name": "desk__patch", "arguments": json.dumps({"input": PATCH})}
    answer = {"role": "assistant", "content": [text("Wait.")], "reasoning_content": "Hm."}
    assert chat.messages == [
        user([note]),
        answer | {"tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": [note]},
        user([text("Go on.")]),
    ]
    assert "start: X" in chat.tools[0]["function"]["description"]


def test_reasoning_returns_through_its_encrypted_content_alone(librarian):
    reply = ask(librarian, PATH, body("§1", include=["reasoning.encrypted_content"])).json
    item = reply["output"][0] | {"content": None}
    (turn,) = Conversation.parse({"input": [item]}).chat_request().messages
    assert turn["reasoning_content"] == THOUGHT


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_format_refuses_what_cannot_be_enforced(librarian, strict):
    named = {"schema": {"type": "array", "uniqueItems": True}, "strict": strict}
    kind = {"type": "json_schema"}
    for path, request in (
        (PATH, {"input": "Hi", "text": {"format": kind | named}}),
        (Chat.path, {"messages": [user("Hi")], "response_format": kind | {"json_schema": named}}),
    ):
        answer = librarian.post(path, request | {"max_tokens": 1})
        assert (answer.status, b"uniqueItems" in answer.data) == (400 if strict else 200, strict)


def test_a_text_format_binds_the_answer(librarian):
    format = {"type": "json_schema", "name": "n", "strict": True, "schema": {"const": 7}}
    reply = ask(librarian, PATH, {"input": "§4", "text": {"format": format}, "seed": 0}).json
    assert json.loads(reply["output"][0]["content"][0]["text"]) == 7


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"background": True}, "background"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [user("Hi"), {"type": "item_reference", "id": "a"}]}, "input[1]"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0]"),
        ({"input": [user([IMAGE])]}, "input[0].content[0]"),
        ({"tools": [{"type": "file_search"}]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
    ],
)
def test_a_refusal_names_the_field(librarian, fields, field):
    answer = librarian.post(PATH, body("Hi", stream=True) | fields)
    assert (answer.status, answer.json["error"]["param"]) == (400, field)


def test_a_stream_that_fails_says_so(librarian):
    stuck = {"grammar": 'root ::= "ab"', "logit_bias": [[98, False]], "stream": True}
    *_, failed, error = ask(librarian, PATH, {"input": "Hi"} | stuck).events
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert "no token" in failed["response"]["error"]["message"] == error["error"]["message"]
