"""Reads text that is still arriving.

A reading is a generator that yields whenever it needs more text, so a parser is written as plain
recursive descent, and decides the same however the text is divided.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Emit = Callable[[str], object]

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_SPACES = re.compile(r"\s*")


class MismatchError(Exception):
    """The text is not what a reading expects."""


@cache
def words(pattern: str) -> tuple[str, ...]:
    """The tags of a format's `pattern`, and the other runs of text. White space may part them."""
    return tuple(TAG.sub(r" \g<0> ", pattern).split())


class Reader:
    """The `text` so far, a `position` in it, and whether it has `ended`."""

    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text, self.position, self.ended = text, 0, ended

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while not self.ended and self._stops_inside(literal, self.position):
            yield
        return self.text.startswith(literal, self.position)

    def take(self, literal: str) -> Reading[bool]:
        """Pass `literal` if it comes next."""
        if found := (yield from self.sees(literal)):
            self.position += len(literal)
        return found

    def characters(self, count: int) -> Reading[str]:
        while len(self.text) < self.position + count:
            if self.ended:
                raise MismatchError
            yield
        self.position += count
        return self.text[self.position - count : self.position]

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Pass the longest run of `characters`, which is a class with a star."""
        start = self.position
        while match := characters.match(self.text, self.position):
            self.position = match.end()
            if self.ended or self.position < len(self.text):
                break
            yield
        return self.text[start : self.position]

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def at_end(self) -> Reading[bool]:
        """Pass white space, and say whether that was all."""
        yield from self.spaces()
        return self.position == len(self.text)

    def accept(self, pattern: str) -> Reading[bool]:
        """Pass the words of `pattern`, with any white space before each, or else stay."""
        start = self.position
        for word in words(pattern):
            yield from self.spaces()
            if not (yield from self.take(word)):
                self.position = start
                return False
        return True

    def expect(self, pattern: str) -> Reading[None]:
        if not (yield from self.accept(pattern)):
            raise MismatchError

    def foresees(self, pattern: str) -> Reading[bool]:
        """Whether `accept` would."""
        start = self.position
        found = yield from self.accept(pattern)
        self.position = start
        return found

    def skip(self, pattern: str) -> Reading[None]:
        """Pass as much of `pattern` as is there, for models often leave closing tags out."""
        for word in words(pattern):
            found = yield from self.accept(word)
            if not found and self.ended and word.startswith(self.text[self.position :].lstrip()):
                self.position = len(self.text)

    def until(self, ends: Sequence[str], emit: Emit) -> Reading[bool]:
        """Emit the text before the first of `ends` as it arrives. False if none ever comes."""
        starts = re.compile("|".join(re.escape(end[0]) for end in ends) or "(?!)")
        while True:
            stop, found = len(self.text), False
            for match in starts.finditer(self.text, self.position):
                at = match.start()
                found = any(self.text.startswith(end, at) for end in ends)
                if found or (not self.ended and any(self._stops_inside(end, at) for end in ends)):
                    stop = at
                    break
            if stop > self.position:
                emit(self.text[self.position : stop])
                self.position = stop
            if found or self.ended:
                return found
            yield

    def _stops_inside(self, literal: str, start: int) -> bool:
        return len(self.text) - start < len(literal) and literal.startswith(self.text[start:])
