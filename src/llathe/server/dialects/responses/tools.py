"""The Responses API's tools as plain functions, which is all that chat templates know.

A namespace becomes a prefix of its tools' names. A custom tool, whose input is free text, becomes a
function of one string.
"""

import json
from collections.abc import Iterable
from typing import Any, cast

from llathe.chat import AllowedTools, NamedTool, ToolChoice
from llathe.frozen import Frozen
from llathe.server.bodies import Json
from llathe.server.dialects.translation import function_tool, leave_out_built_in
from llathe.server.errors import invalid

_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Tool(Frozen):
    """A tool as the client names it, and the `function` that the model is shown."""

    name: str
    namespace: str | None
    custom: bool
    function: Json


def read_tools(given: Iterable[object]) -> dict[str, Tool]:
    """The tools that the client runs, by their functions' names."""
    tools: dict[str, Tool] = {}
    built_in: list[str] = []

    def add(tool: Any, namespace: str | None = None) -> None:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                for member in members:
                    add(member, name)
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                flat = function_name(name, namespace)
                tools[flat] = Tool(name, namespace, kind == "custom", _function(flat, tool))
            case {"type": str(kind)} if kind not in ("namespace", "function", "custom"):
                built_in.append(kind)
            case _:
                raise invalid("tools", f"a tool needs a type and a name: {tool!r:.60}")

    for tool in given:
        add(tool)
    leave_out_built_in(built_in, bool(tools))
    return tools


def function_name(name: str, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """A custom tool's input as its function's arguments."""
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The reverse. Arguments of another shape go as they are, for the tool to find fault with."""
    match json.loads(arguments):
        case {"input": str(text)}:
            return text
    return arguments


def read_choice(given: Any) -> ToolChoice:
    match given:
        case "auto" | "none" | "required":
            return cast("ToolChoice", given)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return AllowedTools(list(read_tools(tools)), mode == "required")
        case {"type": "function" | "custom", "name": str(name)}:
            return NamedTool(function_name(name, given.get("namespace")))
    raise invalid("tool_choice", f'{given!r:.60} is not "auto", "none", "required" or a function')


def _function(name: str, tool: Json) -> Json:
    description, parameters = tool.get("description") or "", tool.get("parameters") or {}
    if not isinstance(description, str) or not isinstance(parameters, dict):
        raise invalid("tools", f"{name!r:.60} needs a text as description and a JSON schema")
    match tool:
        case {"type": "custom", "format": {"definition": str(grammar)}}:
            description += f"\nThe input follows this grammar:\n{grammar}"
    if tool["type"] == "custom":
        return function_tool(name, description, _ONE_STRING)
    return function_tool(name, description, parameters, tool.get("strict") is True)
