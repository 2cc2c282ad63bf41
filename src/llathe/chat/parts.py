"""The parts of an assistant's reply: reasoning, content and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llathe.engine.requests import Completion
from llathe.text.tools import ToolCall


@dataclass(frozen=True)
class Content:
    """A piece of the answer that is meant for the user."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """A piece of the model's thinking, which comes before its answer."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """The reply has begun its call number `index`, counted from 0, to the tool `name`."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the arguments of call number `index`. The pieces join to a JSON object."""

    index: int
    text: str


Part = Content | Reasoning | CallStart | CallArguments | ToolCall
"""A call comes as a CallStart, its CallArguments, and then the whole ToolCall with the same id.

No other part comes between them. If the reply is cut off inside a call, the ToolCall never comes.
"""


def with_parts(completion: Completion, parts: Sequence[Part]) -> Completion:
    """`completion` with its raw text replaced by the content, reasoning and calls of `parts`."""
    return replace(
        completion,
        text="".join(part.text for part in parts if isinstance(part, Content)),
        reasoning="".join(part.text for part in parts if isinstance(part, Reasoning)),
        tool_calls=[part for part in parts if isinstance(part, ToolCall)],
    )
