"""Names a request by how its prompt starts, so that it goes to the replica that has that cached."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2s

from pydantic_core import to_json

from llathe.server.bodies import Json, parse_json
from llathe.server.errors import HttpError

PREFIX_BYTES = (256, 1024, 4096, 16384)
CROWD = 4
"""Requests that may run at once under one key. Decoding so few costs little more than one."""


class Affinity:
    """A prefix that everyone shares, such as a system prompt, would leave all replicas idle but
    one. So a request whose shortest prefix is crowded goes by a longer one, and at last by none.
    """

    def __init__(self) -> None:
        self._running: Counter[str | None] = Counter()

    @contextmanager
    def key(self, body: bytes) -> Iterator[str | None]:
        key = next((key for key in _keys(body) if self._running[key] < CROWD), None)
        self._running[key] += 1
        try:
            yield key
        finally:
            self._running -= Counter([key])


def _keys(body: bytes) -> list[str]:
    try:
        opening = _opening(parse_json(body))
    except HttpError:  # The replica will say what is wrong.
        return []
    text = to_json(opening)
    return [blake2s(text[:size]).hexdigest() for size in PREFIX_BYTES] if opening else []


def _opening(body: Json) -> object:
    """What comes first in the prompt, and stays while a conversation or a file grows."""
    match body:
        case {"messages": list(messages)}:
            roles = [isinstance(message, dict) and message.get("role") for message in messages]
            return messages[: roles.index("user") + 1] if "user" in roles else messages
        case {"debug_options": {"raw_prompt": str(text)}} | {"segments": {"prefix": text}}:
            return text
    return body.get("input_extra") or body.get("input_prefix") or body.get("prompt")
