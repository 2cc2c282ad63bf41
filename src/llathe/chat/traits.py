"""What a chat template can express, found by rendering small conversations with it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

from llathe.chat.formats.families import HERMES, format_suggested, format_writing
from llathe.chat.formats.literals import as_json
from llathe.chat.formats.records import Format, ReasoningTags
from llathe.errors import LlatheError
from llathe.frozen import Frozen
from llathe.text.chat_template import ChatTemplate
from llathe.text.messages import Turn
from llathe.text.tags import CALL, THINK

Placement = Literal["variable", "message", "functions", "described"]


class Traits(Frozen):
    """What a template takes. A conversation is adapted wherever it has something else."""

    format: Format
    variables: Mapping[str, Any]
    """Variables without which it fails."""
    tools: Placement
    """In the variable `tools`, as JSON in the system message's `tools` or in the variable
    `functions`, or nowhere, so that they have to be described."""
    calls: Literal["objects", "texts"] | None
    """How it takes the arguments of past calls, if it writes such calls."""
    results: bool
    parallel_calls: bool
    text_beside_calls: bool
    any_id: bool
    reasons: bool
    """Whether it mentions the format's reasoning."""
    reasoning: Literal["fields", "parts"] | None
    """Where it reads past reasoning."""
    system: bool
    system_to_the_end: bool
    """Whether the system message is still there when the last turn is not the user's."""
    later_system: bool

    @property
    def generic(self) -> bool:
        """Whether the model has, as far as its template shows, never learned to call tools."""
        return (
            self.tools == "described" and self.calls is None and self.format.calls == HERMES.calls
        )


_ID, _OTHER_ID, _NAME = "probe0001", "probe0002", "probe_tool"
_FIRST, _SECOND = 70707, 70708
"""The arguments of two calls, which show in a rendering only if the calls do."""
_PROPERTIES = {"probe_key": {"type": "integer", "description": "A number."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["probe_key"]}
_FUNCTION = {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_SYSTEM, _USER, _ANSWER = (
    {"role": role, "content": f"probe_{role}"} for role in ("system", "user", "assistant")
)
_THOUGHT, _RESULT = "probe_thought", "probe_result"
_NEEDS: tuple[dict[str, Any], ...] = ({}, {"tools": []}, {"functions": "", "datetime": ""})


def with_reasoning(turn: Turn, reasoning: str, place: str | None) -> Turn:
    """An assistant's turn, with `reasoning` where templates look for it."""
    if place == "parts":
        parts = [{"type": "thinking", "thinking": reasoning}]
        return turn | {"content": [*parts, {"type": "text", "text": turn["content"]}]}
    return turn | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)


@lru_cache(maxsize=16)
def traits_of(template: ChatTemplate) -> Traits:
    def attempt(turns: list[Turn], variables: Mapping[str, Any]) -> str:
        try:
            return template.render(turns, variables)
        except LlatheError:
            return ""

    needs = next((needs for needs in _NEEDS if attempt([_USER], needs)), {})

    def render(*turns: Turn, **variables: Any) -> str:
        return attempt(list(turns), {**needs, "tools": _TOOLS, **variables})

    placements: dict[Placement, str] = {
        "variable": render(_USER),
        "message": render(_SYSTEM | {"tools": as_json(_TOOLS)}, _USER),
        "functions": render(_USER, functions=as_json(_TOOLS)),
    }
    tools: Placement = next((x for x in placements if _NAME in placements[x]), "described")

    def exchange(*ids: str, text: bool = False, **fields: Any) -> list[Turn]:
        values = [{"probe_key": _FIRST + index} for index in range(len(ids))]
        functions = [{"name": _NAME, "arguments": as_json(x) if text else x} for x in values]
        pairs = zip(ids, functions, strict=True)
        calls = [{"id": id, "type": "function", "function": function} for id, function in pairs]
        result = {"role": "tool", "name": _NAME, "content": _RESULT}
        turn = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
        return [_USER, turn, *(result | {"tool_call_id": id} for id in ids)]

    text = str(_FIRST) not in render(*exchange(_ID))
    called = render(*exchange(_ID, text=text))
    writes_calls = str(_FIRST) in called
    shown = called or placements.get(tools, "")
    format = format_writing((_ID, _NAME, {"probe_key": _FIRST}), called)
    format = format or format_suggested(shown + template.source)
    if format is None and writes_calls and CALL not in shown:
        tools, writes_calls = "described", False  # Its own calls could not be read.
    format = format or HERMES
    if format.reasoning.open.strip() not in template.source and THINK in template.source:
        format = replace(format, reasoning=ReasoningTags())

    def thinks(place: str) -> bool:
        user, turn, result = exchange(_ID, text=text)
        calling, answering = (with_reasoning(x, _THOUGHT, place) for x in (turn, _ANSWER))
        last = render(user, answering, add_generation_prompt=False)
        # In quotes, it comes from a template that prints whatever it does not understand.
        return re.search(f"{_THOUGHT}(?![\"'])", last + render(user, calling, result)) is not None

    mixed = render(*exchange(_ID, text=text, **with_reasoning(_ANSWER, _THOUGHT, "fields")))
    answer = _ANSWER["content"]
    later = render(_USER, _ANSWER, _SYSTEM, _USER).partition(answer)[2]
    results = called if writes_calls else render(_USER, _ANSWER, exchange(_ID)[-1])
    tags = format.reasoning
    return Traits(
        format=format,
        variables=needs,
        tools=tools,
        calls=("texts" if text else "objects") if writes_calls else None,
        results=_RESULT in results,
        parallel_calls=str(_SECOND) in render(*exchange(_ID, _OTHER_ID, text=text)),
        text_beside_calls=str(_FIRST) in mixed and answer not in mixed.partition(_RESULT)[2],
        any_id=str(_FIRST) in render(*exchange("call_of_another_length", text=text)),
        reasons=tags.open.strip() in template.source or tags.close in template.source,
        reasoning="fields" if thinks("fields") else "parts" if thinks("parts") else None,
        system=_SYSTEM["content"] in render(_SYSTEM, _USER),
        system_to_the_end=_SYSTEM["content"] in render(_SYSTEM, _USER, _ANSWER),
        later_system=_SYSTEM["content"] in later,
    )
