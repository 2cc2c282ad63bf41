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


Part = Content | Reasoning | ToolCall


def with_parts(completion: Completion, parts: Sequence[Part]) -> Completion:
    """`completion` with its raw text replaced by the content, reasoning and calls of `parts`."""
    return replace(
        completion,
        text="".join(part.text for part in parts if isinstance(part, Content)),
        reasoning="".join(part.text for part in parts if isinstance(part, Reasoning)),
        tool_calls=[part for part in parts if isinstance(part, ToolCall)],
    )
