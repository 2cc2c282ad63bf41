"""Reads messages as clients send them into one plain shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llathe.errors import RequestError
from llathe.text.tools import template_calls

Turn = dict[str, Any]
"""A message with a role and a string of content. It has reasoning and calls only if any."""

REASONING = "reasoning_content"

_ROLES = {"developer": "system", "function": "tool"}
_REASONING_KEYS = (
    *(REASONING, "reasoning", "thinking", "reasoning_text"),
    *("reasoning_details", "thinking_blocks"),
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_SURROGATE = re.compile("[\ud800-\udfff]")


def mend(text: str) -> str:
    """`text` with U+FFFD for each half of a character, which clients leave when they cut text."""
    if not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_messages(messages: object) -> list[Turn]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message")
    return [_read(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _read(message: object, name: str) -> Turn:
    if not isinstance(message, Mapping):
        raise RequestError(f"{name} must have a role and content, not be {message!r:.40}")
    turn = dict(message)
    role = turn.get("role")
    # Some templates build a marker around the role, so it cannot be free text.
    if not isinstance(role, str) or not re.fullmatch(r"[\w-]+", role):
        raise RequestError(f"{name} needs a role such as 'user', not {role!r:.40}")
    role = turn["role"] = _ROLES.get(role, role)
    turn["content"], thought = _content(turn.get("content"), role, f"{name}.content")

    # Templates ask whether these keys are there, and clients send them empty.
    thoughts = [_thought(turn.pop(key, None)) for key in _REASONING_KEYS]
    calls, only_call = turn.pop("tool_calls", None), turn.pop("function_call", None)
    if role == "assistant" and (reasoning := next(filter(None, [*thoughts, thought]), "")):
        turn[REASONING] = reasoning
    if role == "assistant" and (calls or only_call):
        calls = calls or [{"function": only_call}]
        turn["tool_calls"] = template_calls(calls, f"{name}.tool_calls")
    return turn


def _content(content: object, role: str, name: str) -> tuple[str, str]:
    """A message's text, and any reasoning among its parts."""
    if isinstance(content, str):
        return content, ""
    if content is None and role in ("assistant", "tool"):
        return "", ""
    parts = content if isinstance(content, list | tuple) else None
    if role == "tool" and (parts is None or not all(map(_kind, parts))):
        try:
            return json.dumps(content, ensure_ascii=False), ""
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{name} must be text or JSON: {error}") from None
    if parts is None:
        raise RequestError(f"{name} must be a string, not {type(content).__name__}")
    texts = [_text(part, role, name) for part in parts if _kind(part) not in _REASONING_PARTS]
    thoughts = [part for part in parts if _kind(part) in _REASONING_PARTS]
    return "\n".join(texts), _thought(thoughts)


def _kind(part: object) -> object:
    return part.get("type") if isinstance(part, Mapping) else None


def _text(part: Any, role: str, name: str) -> str:
    kind = _kind(part)
    if kind in _TEXT_PARTS:
        if isinstance(text := part.get("text", part.get("refusal")), str):
            return text
        raise RequestError(f"a part of {name} must be a string, not {type(text).__name__}")
    if role == "tool":  # Nobody can take this back, so the model is told what it is missing.
        return f"[A part of type {kind} is left out: only text can be read.]"
    raise RequestError(f"{name} may only have parts of type 'text', not {part!r:.40}")


def _thought(value: object, depth: int = 0) -> str:
    """Reasoning's text, which may be in a list of blocks. What is encrypted has none."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping) and depth < 4:
        keys = ("thinking", "text", "reasoning", "content", "summary")
        return next(filter(None, (_thought(value.get(key), depth + 1) for key in keys)), "")
    if isinstance(value, list | tuple) and depth < 4:
        return "\n".join(filter(None, (_thought(item, depth + 1) for item in value)))
    return ""
