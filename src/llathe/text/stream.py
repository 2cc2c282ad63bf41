"""Incremental detokenization, with stop strings."""

import codecs
from collections.abc import Collection, Sequence

from llathe.errors import RequestError
from llathe.text.checks import check_text
from llathe.text.tags import TAGS
from llathe.text.tokenizer import Tokenizer


class ChatStops(tuple[str, ...]):
    """A value for the option `stop` in a chat, whose reply has tags and may have reasoning."""

    tags: Collection[str] = TAGS
    """The control tokens that are spelled out for the reply's parser."""
    opening: str | None = None
    closing: str = ""
    """Stop strings do not count in a reply that starts with `opening`, until `closing`."""


class TextStream:
    """Detokenizes one reply. `push` and `flush` return its text up to the first stop string.

    The result depends on the text alone, not on how tokens divide it: the stop string that is
    complete first wins, and of those that end together, the longest. The first `skip` bytes
    repeat the end of a healed prompt, and are left out.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), skip: int = 0) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        self._stops = [check_text(text, "a stop string") for text in stops]
        if "" in self._stops:
            raise RequestError("a stop string cannot be empty")
        self._tokenizer = tokenizer
        chat = stop if isinstance(stop, ChatStops) else ChatStops()
        self._tags, self._closing = chat.tags, chat.closing
        self._opening = chat.opening if self._stops else None
        self._stop_starts = frozenset(stop[0] for stop in self._stops)
        self._skip, self._undecoded = skip, b""
        self._held = ""
        self.stopped: str | None = None

    def push(self, token: int) -> str:
        """Add a token, and return the whole characters that can no longer become a stop string."""
        piece = self._tokenizer.piece(token)
        if self._tokenizer.is_control(token) and piece.decode(errors="replace") not in self._tags:
            return ""
        data = self._undecoded + piece[self._skip :]
        self._skip = max(0, self._skip - len(piece))
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        return self._release(text)

    def flush(self) -> str:
        """Whatever is still held back when the reply ends."""
        self._opening = None if self._opening else self._opening  # It never came.
        text = self._release(self._undecoded.decode(errors="replace")) + self._held
        self._undecoded, self._held = b"", ""
        return text

    def _release(self, new: str) -> str:
        if self.stopped is not None:
            return ""
        text = self._held + new
        if self._opening is not None:
            return self._release_reasoning(text, self._opening)
        if self._stop_starts.isdisjoint(text):
            return text
        found = [(text.index(stop) + len(stop), -len(stop)) for stop in self._stops if stop in text]
        if found:
            end, back = min(found)
            self.stopped, self._held = text[end + back : end], ""
            return text[: end + back]
        safe = 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _release_reasoning(self, text: str, opening: str) -> str:
        self._held = ""
        if text.lstrip().startswith(opening):
            thought, closing, answer = text.partition(self._closing)
            if closing:
                self._opening = None
                return thought + closing + self._release(answer)
            safe = max(0, len(text) - len(self._closing) + 1)
            while not self._closing.startswith(text[safe:]):
                safe += 1
            self._opening, self._held = "", text[safe:]
            return text[:safe]
        if opening.startswith(text.lstrip()):
            self._held = text
            return ""
        self._opening = None
        return self._release(text)
