"""Truncates infill prompts at content-defined points, so that the prefix cache keeps hitting.

A cut a fixed distance from the cursor would move with every keystroke, and nothing after it could
come from the cache. So the content chooses: of the line starts in a window beside the limit, the
one with the least hash. It wins until the window has slid by about half its width.
"""

from collections.abc import Callable
from zlib import crc32

from llathe.text.tokenizer import Tokenizer

_WINDOW = 1 / 4
"""The share of the room that a cut may leave unused."""


def keep_end(tokenizer: Tokenizer, ids: list[int], room: int) -> list[int]:
    """At most `room` of the last ids."""
    if len(ids) <= room:
        return ids
    first = len(ids) - room
    return ids[_cut(tokenizer, ids, range(first, first + int(room * _WINDOW) + 1), len(ids)) :]


def keep_start(tokenizer: Tokenizer, ids: list[int], room: int) -> list[int]:
    """At most `room` of the first ids."""
    if len(ids) <= room:
        return ids
    return ids[: _cut(tokenizer, ids, range(room - int(room * _WINDOW), room + 1), 0)]


def encode_enough(encode: Callable[[str], list[int]], text: str, room: int, end: bool) -> list[int]:
    """Tokenize `text`, or only enough of its start or `end` to give well over `room` ids.

    A keystroke in a huge file should cost no more than in a small one.
    """
    size = 8 * room
    while size < len(text):
        ids = encode(text[-size:] if end else text[:size])
        if len(ids) > room + 32:
            return ids
        size *= 2
    return encode(text)


def _cut(tokenizer: Tokenizer, ids: list[int], window: range, otherwise: int) -> int:
    piece = tokenizer.piece
    places = [at for at in window if 0 < at < len(ids)]
    # Some vocabularies join a line break to the indentation after it.
    lines = [at for at in places if piece(ids[at - 1])[-1:] == b"\n" or piece(ids[at])[:1] == b"\n"]
    places = lines or [at for at in places if not b"\x80" <= piece(ids[at])[:1] < b"\xc0"]
    return min(places, key=lambda at: crc32(str(ids[at : at + 16]).encode()), default=otherwise)
