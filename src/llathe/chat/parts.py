"""The parts of an assistant's reply: reasoning, content and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llathe.engine.requests import Completion
from llathe.frozen import Frozen
from llathe.text.tools import ToolCall


@dataclass(frozen=True)
class Content:
    """A piece of the answer that is meant for the user."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """A piece of the model's thinking, which comes before its answer."""

    text: str


class CallStart(Frozen):
    """The reply has begun its call number `index`, counted from 0, to the tool `name`."""

    index: int
    id: str
    name: str


class CallArguments(Frozen):
    """A piece of the arguments of call number `index`. The pieces join to a JSON object."""

    index: int
    text: str


class BrokenCall(Frozen):
    """The call that had begun was cut off, or cannot be read. `text` is what the model wrote."""

    text: str


Part = Content | Reasoning | CallStart | CallArguments | ToolCall | BrokenCall
"""A call comes as a CallStart, its CallArguments, and then the whole ToolCall with the same id, or
else a BrokenCall. No other part comes between them.
"""


def whole_calls(parts: Sequence[Part]) -> list[Part]:
    """`parts` for a reader that takes calls only whole. A broken one becomes content."""
    return [
        Content(part.text) if isinstance(part, BrokenCall) else part
        for part in parts
        if not isinstance(part, CallStart | CallArguments)
    ]


def with_parts(completion: Completion, parts: Sequence[Part]) -> Completion:
    """`completion` with its raw text replaced by the content, reasoning and calls of `parts`."""
    return replace(
        completion,
        text="".join(part.text for part in parts if isinstance(part, Content)),
        reasoning="".join(part.text for part in parts if isinstance(part, Reasoning)),
        tool_calls=[part for part in parts if isinstance(part, ToolCall)],
    )
