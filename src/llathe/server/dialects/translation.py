"""Builds messages and tools in the conversation core's shape, which is that of OpenAI's chat."""

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from llathe.server.bodies import Json
from llathe.server.errors import invalid

log = logging.getLogger("llathe.server")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str, parameters: Json, strict: bool = False) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    function: Json = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": True} if strict else function}


def parts_of(content: object, field: str) -> Iterator[tuple[Any, str]]:
    """Each part of a text or a list of parts, with its own field's name."""
    if isinstance(content, str):
        yield text_part(content), field
    elif isinstance(content, list):
        yield from ((part, f"{field}[{index}]") for index, part in enumerate(content))
    elif content is not None:
        raise invalid(field, f"{field} must be a text or a list")


def attachment(kind: str, field: str, asked_about: bool) -> Json:
    """The note that stands for an image, a sound or a file, or a 400 if it is `asked_about`.

    The user who has just attached one should know that it cannot be read. Refusing one in a tool's
    result or an earlier turn would end the conversation, since the client sends it every time.
    """
    if asked_about:
        raise invalid(field, f"the model reads only text, and this is of type {kind!r:.40}")
    return text_part(f"[{kind:.40} left out: only text can be read]")


def leave_out_built_in(kinds: Sequence[str], others: bool) -> None:
    """Log the `kinds` of a request's built-in tools, or refuse them if it has no `others`.

    Agents list web search among many tools, and do without. A request with nothing else is about
    that tool, and would get an invented result.
    """
    if kinds and not others:
        raise invalid("tools", f"{kinds[0]!r:.40} is a built-in tool, and only functions work here")
    for kind in kinds[:_LOGGED_KINDS]:
        _log_once(kind[:40])


_LOGGED_KINDS = 32


@lru_cache(_LOGGED_KINDS)
def _log_once(kind: str) -> None:
    log.info("the built-in tool %r is left out: only functions work here", kind)
