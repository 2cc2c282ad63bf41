"""Which tools a reply may call, and whether it must."""

import os
from collections.abc import Sequence
from typing import Literal

from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.text.tools import Tools, tool_names


class NamedTool(Frozen):
    """The choice that the reply must call the tool `name`."""

    name: str


class AllowedTools(Frozen):
    """The choice that the reply may call only the tools `names`, and must if `required`."""

    names: Sequence[str]
    required: bool = False


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


class ToolError(RequestError):
    """A mistake in a request's tools. `field` says whether in `tools` or in `tool_choice`."""

    def __init__(self, message: str, field: Literal["tools", "tool_choice"] = "tools") -> None:
        super().__init__(message)
        self.field = field


def callable_names(tools: Tools, choice: ToolChoice) -> frozenset[str]:
    """The names of the tools that the reply may call."""
    try:
        names = tool_names(tools)
    except RequestError as error:
        raise ToolError(str(error)) from None
    match choice:
        case "none":
            return frozenset()
        case "auto":
            return names
        case "required" if names:
            return names
        case NamedTool(str(name)) if name in names:
            return frozenset([name])
        case AllowedTools(allowed) if names >= set(allowed) and (allowed or not choice.required):
            return frozenset(allowed)
    raise ToolError('tool_choice must be "auto" or "none", or pick from tools', "tool_choice")


def must_call(choice: ToolChoice) -> bool:
    return choice.required if isinstance(choice, AllowedTools) else choice not in ("auto", "none")


def read_tool_choice(given: object) -> ToolChoice:
    """Python's `tool_choice`: a mode, a tool's name, or a choice in OpenAI's shape."""
    match given:
        case "auto" | "none" | "required" | NamedTool() | AllowedTools():
            return given
        case str(name) | {"function": {"name": str(name)}}:
            return NamedTool(name)
    raise ToolError(f"tool_choice must be a mode or a name, not {given!r:.60}", "tool_choice")


def new_call_id() -> str:
    """An id for a tool call. Mistral's templates accept only nine letters and digits."""
    return os.urandom(5).hex()[:9]
