"""Which tools a reply may call, and the JSON schema that forces it to call one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llathe.errors import RequestError
from llathe.text.tools import Tools, tool_names


@dataclass(frozen=True)
class NamedTool:
    """The choice that the reply must call the tool `name`."""

    name: str


@dataclass(frozen=True)
class AllowedTools:
    """The choice that the reply may call only the tools `names`, and must if `required`."""

    names: Sequence[str]
    required: bool = False


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


class ToolError(RequestError):
    """A mistake in a request's tools. `field` says whether in `tools` or in `tool_choice`."""

    def __init__(self, message: str, field: Literal["tools", "tool_choice"] = "tools") -> None:
        super().__init__(message)
        self.field = field


def offered_tools(tools: Tools, choice: ToolChoice) -> Tools:
    """The tools that the model is shown and may call."""
    try:
        names = tool_names(tools)
    except RequestError as error:
        raise ToolError(str(error)) from None
    match choice:
        case "none":
            return []
        case "auto":
            return tools
        case "required" if names:
            return tools
        case NamedTool(name) if name in names:
            return [tool for tool in tools or () if tool["function"]["name"] == name]
        case AllowedTools(allowed) if allowed and names.issuperset(allowed):
            return [tool for tool in tools or () if tool["function"]["name"] in allowed]
    raise ToolError('tool_choice must be "auto" or "none", or pick from tools', "tool_choice")


def forced_call_schema(offered: Tools, choice: ToolChoice) -> dict[str, Any] | None:
    """The schema of one call to any offered tool, or None if `choice` does not force a call."""
    if choice in ("auto", "none") or (isinstance(choice, AllowedTools) and not choice.required):
        return None
    return {"anyOf": [_call_schema(i, tool["function"]) for i, tool in enumerate(offered or ())]}


def new_call_id() -> str:
    """An id for a tool call. Mistral's templates accept only nine letters and digits."""
    return os.urandom(5).hex()[:9]


def _call_schema(index: int, function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, Mapping):
        raise ToolError("a function's parameters must be a JSON schema")
    # With an $id of their own, the parameters' references still start from the parameters.
    arguments = {"$id": f"tool:///{index}", **parameters, "type": "object"}
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
