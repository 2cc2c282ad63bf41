"""Each dialect's way to limit, force and constrain calls, and to limit reasoning."""

import json

import pytest
from support.library import CALLS, CHAT, MESSAGES, RESPONSES, THOUGHT, ask, each_dialect, user


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (CHAT, {"parallel_tool_calls": False}),
        (RESPONSES, {"parallel_tool_calls": False}),
        (MESSAGES, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
    ],
)
def test_calls_can_be_limited_to_one(librarian, dialect, fields):
    body = dialect.body("Be kind.", [user("§5")])
    both = dialect.calls(ask(librarian, dialect.path, body).json)
    assert both == [("find_book", {"title": "Persuasion, or Anne"}), ("find_loan", {"shelf": 7000})]
    assert dialect.calls(ask(librarian, dialect.path, body | fields).json) == both[:1]
    for stream in (False, True):
        data = ask(librarian, dialect.path, body | fields | {"stream": stream}).data
        assert b"or Anne" in data and b"7000}" not in data and b"/tool_call>" not in data


def tool(dialect, properties, **function):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    if dialect is MESSAGES:
        return function | {"input_schema": schema}
    function["parameters"] = schema
    return {"type": "function"} | ({"function": function} if dialect is CHAT else function)


def with_stamp(dialect, name="stamp", **function):
    """The dialect's tools, but the first takes only the arguments {"day": "mon"}."""
    return [tool(dialect, {"day": {"const": "mon"}}, name=name, **function), *dialect.tools[1:]]


STAMP = {"type": "function", "name": "stamp"}
CHAT_STAMP = {"type": "function", "function": {"name": "stamp"}}
ALLOWED = {"type": "allowed_tools"}


@pytest.mark.parametrize(
    ("dialect", "choice"),
    [
        (CHAT, CHAT_STAMP),
        (CHAT, ALLOWED | {"allowed_tools": {"mode": "required", "tools": [CHAT_STAMP]}}),
        (MESSAGES, {"type": "tool", "name": "stamp"}),
        (RESPONSES, STAMP),
        (RESPONSES, ALLOWED | {"mode": "required", "tools": [STAMP]}),
    ],
)
def test_a_choice_overrules_the_model(librarian, dialect, choice):
    body = dialect.body("Be kind.", [user("§3")]) | {"tools": with_stamp(dialect), "seed": 1}
    calls = dialect.calls(ask(librarian, dialect.path, body | {"tool_choice": choice}).json)
    assert calls[0] == ("stamp", {"day": "mon"})


@each_dialect
def test_a_strict_tool_s_arguments_follow_its_schema(librarian, dialect):
    calls = {}
    for strict in (False, True):
        tools = with_stamp(dialect, name="find_book", strict=strict)
        body = dialect.body("Be kind.", [user("§7")]) | {"tools": tools, "temperature": 0}
        calls[strict] = dialect.calls(ask(librarian, dialect.path, body).json)
    assert calls[False] == [("find_book", {"day": "sun"})]
    assert calls[True][0] == ("find_book", {"day": "mon"})


@pytest.mark.parametrize(
    ("dialect", "choice", "address"),
    [
        (CHAT, "required", {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+$"}),
        (RESPONSES, "required", {"type": "string", "pattern": r"^(\w)\1(?<=a)$"}),
        (MESSAGES, {"type": "any"}, {"type": "array", "uniqueItems": True, "contains": {}}),
    ],
)
def test_one_tool_s_hard_schema_does_not_keep_another_from_a_required_call(
    librarian, dialect, choice, address
):
    tools = [*dialect.tools, tool(dialect, {"to": address}, name="mail")]
    body = dialect.body("Be kind.", [user("§3")]) | {"tools": tools, "tool_choice": choice}
    assert dialect.calls(ask(librarian, dialect.path, body | {"temperature": 0}).json) == CALLS[2:]


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (CHAT, {"reasoning_effort": "none"}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
    ],
)
def test_reasoning_can_be_turned_off(librarian, dialect, fields):
    body = dialect.body("Be kind.", [user("§1")])
    assert THOUGHT.encode() in ask(librarian, dialect.path, body).data
    assert THOUGHT.encode() not in ask(librarian, dialect.path, body | fields).data


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (CHAT, {"reasoning_budget": 2}),
        (RESPONSES, {"thinking_budget_tokens": 2}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 2}}),
    ],
)
def test_a_budget_cuts_the_reasoning_short(librarian, dialect, fields):
    data = ask(librarian, dialect.path, dialect.body("Be kind.", [user("§8")]) | fields).data
    assert b'"Long and"' in data and b"winding" not in data


def test_a_chat_s_arguments_arrive_in_pieces(librarian):
    body = CHAT.body("Be kind.", [user("§5")]) | {"stream": True}
    choices = [event["choices"][0] for event in ask(librarian, CHAT.path, body).events]
    deltas = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert choices[-1]["finish_reason"] == "tool_calls"
    for index, (name, key) in enumerate([("find_book", "title"), ("find_loan", "shelf")]):
        first, *rest = (delta for delta in deltas if delta["index"] == index)
        assert (first["type"], first["function"]["name"]) == ("function", name) and first["id"]
        assert rest and all(x.keys() == {"index", "function"} for x in rest)
        assert key in json.loads("".join(x["function"]["arguments"] for x in [first, *rest]))
