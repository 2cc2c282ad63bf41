"""Tool definitions and tool calls: their validation, and the shape that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llathe.errors import RequestError

Tools = Sequence[Mapping[str, Any]] | None
"""Each is {"type": "function", "function": {"name": ..., "parameters": ...}}."""

SHORT_ID = re.compile("[A-Za-z0-9]{9}")
"""The ids of calls that every template takes. Mistral's take no others."""


@dataclass(frozen=True)
class ToolCall:
    """A model's call of the tool `name`. `arguments` is the text of a JSON object.

    `id` pairs the call with its result. It is random, so comparisons leave it out.
    """

    name: str
    arguments: str
    id: str = field(default="", compare=False, repr=False)


def tool_names(tools: object) -> frozenset[str]:
    """Check that `tools` has the shape of Tools, and return their names."""
    tools = _list([] if tools is None else tools, "tools")
    return frozenset(_function(tool, f"tools[{i}]")["name"] for i, tool in enumerate(tools))


def template_calls(calls: object, name: str) -> list[dict[str, Any]]:
    """An assistant's calls in OpenAI's shape, but with arguments as objects: templates write them
    as JSON, and would quote a string a second time.
    """
    return [_template_call(call, f"{name}[{i}]") for i, call in enumerate(_list(calls, name))]


def _template_call(call: Any, name: str) -> dict[str, Any]:
    if isinstance(call, ToolCall):
        call = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    function = _function(call, name)
    arguments = _arguments(function.get("arguments"))
    return {**call, "type": "function", "function": {**function, "arguments": arguments}}


def _arguments(given: object) -> Mapping[str, Any]:
    """A model may once have written something other than an object. It is shown what it wrote."""
    value = given
    for _ in range(2):  # Some clients encode the JSON twice.
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value.strip() or "{}", strict=False)
    if value is None or value == []:
        return {}
    return value if isinstance(value, Mapping) else {"invalid_arguments": given}


def _function(entry: object, name: str) -> Mapping[str, Any]:
    function = entry.get("function") if isinstance(entry, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("name"), str):
        return function
    raise RequestError(f'{name} must be {{"function": {{"name": ...}}}}, not {entry!r:.60}')


def _list(value: object, name: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise RequestError(f"{name} must be a list, not {type(value).__name__}")
    return list(value)
