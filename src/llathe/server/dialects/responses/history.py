"""The Responses API's input items as messages."""

from typing import Any

from llathe.server.bodies import Json
from llathe.server.dialects.responses.tools import custom_arguments, function_name
from llathe.server.dialects.translation import attachment, parts_of, text_part, tool_call
from llathe.server.errors import invalid

CARRIED_REASONING = "llathe-1:"
"""Begins an `encrypted_content` that is the reasoning itself. Some clients send back only that."""

_RESULTS = ("function_call_output", "custom_tool_call_output")
_KNOWN = ("message", "function_call", "custom_tool_call", *_RESULTS)


def read_items(items: list[Any]) -> list[Json]:
    """Neighbouring reasoning, text and calls of the assistant are one message.

    Items of other kinds, such as a built-in tool's, come from another server and are left out.
    """
    messages: list[Json] = []
    users = (i for i, x in enumerate(items) if isinstance(x, dict) and x.get("role") == "user")
    latest = max(users, default=None)

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    def call(item: Json, arguments: str) -> None:
        name = function_name(item["name"], item.get("namespace"))
        assistant().setdefault("tool_calls", []).append(tool_call(item["call_id"], name, arguments))

    for index, item in enumerate(items):
        field = f"input[{index}]"
        if not isinstance(item, dict):
            raise invalid(field, f"{field} must be an object")
        match item.get("type") or ("message" if "role" in item else "item_reference"), item:
            case "message", {"role": "assistant"}:
                assistant()["content"] += _texts(item.get("content"), f"{field}.content")
            case "message", {"role": "user" | "system" | "developer" as role}:
                content = _texts(item.get("content"), f"{field}.content", index == latest)
                messages.append({"role": role, "content": content})
            case "reasoning", _:
                if text := _reasoning(item, field):
                    earlier = assistant().get("reasoning_content")
                    assistant()["reasoning_content"] = f"{earlier}\n{text}" if earlier else text
            case "function_call", {"call_id": str(), "name": str(), "arguments": str(arguments)}:
                call(item, arguments)
            case "custom_tool_call", {"call_id": str(), "name": str(), "input": str(text)}:
                call(item, custom_arguments(text))
            case kind, {"call_id": str(id)} if kind in _RESULTS:
                content = _texts(item.get("output"), f"{field}.output")
                messages.append({"role": "tool", "tool_call_id": id, "content": content})
            case "item_reference" | "compaction" as kind, _:
                raise invalid(field, f"this server stores nothing, so it cannot look up the {kind}")
            case kind, _ if kind in _KNOWN:
                raise invalid(field, f"this {kind} lacks a field, or has one of the wrong type")
    return messages


def added_tools(items: list[Any]) -> list[object]:
    """The tools that items bring in the middle of a conversation."""
    tools = []
    for item in items:
        match item:
            case {"type": "additional_tools" | "tool_search_output", "tools": list(more)}:
                tools += more
    return tools


def _reasoning(item: Json, field: str) -> str:
    carried = item.get("encrypted_content")
    if isinstance(carried, str) and carried.startswith(CARRIED_REASONING):
        return carried.removeprefix(CARRIED_REASONING)
    key = "content" if item.get("content") else "summary"
    return "\n".join(part["text"] for part in _texts(item.get(key), f"{field}.{key}"))


def _texts(content: object, field: str, latest: bool = False) -> list[Json]:
    """`latest` is whether this is the user's last message."""
    texts = []
    for part, place in parts_of(content, field):
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text_part(text))
            case {"type": str(kind)} if not kind.endswith("text"):
                texts.append(attachment(kind, place, latest))
            case _:
                raise invalid(place, f"{place} must be an object with a type and a text")
    return texts
