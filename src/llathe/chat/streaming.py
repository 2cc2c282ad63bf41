"""Generators that turn a reply's text into parts. Each returns the Completion when it ends."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar, cast

from llathe.chat.parser import ReplyParser
from llathe.chat.parts import Content, Part, whole_calls, with_parts
from llathe.engine.requests import Completion

Item = TypeVar("Item")
Result = TypeVar("Result")


def parse_stream(
    pieces: Generator[str, None, Completion], parser: ReplyParser
) -> Generator[Part, None, Completion]:
    """The parts of the text in `pieces`, with calls only whole. Closing this closes `pieces`."""
    parts: list[Part] = []

    def parse(piece: str) -> list[Part]:
        parts.extend(new := whole_calls(parser.push(piece)))
        return new

    completion = yield from _flat_map(parse, pieces)
    yield from (last := whole_calls(parser.flush()))
    return with_parts(completion, parts + last)


def content_only(parts: Generator[Part, None, Completion]) -> Generator[str, None, Completion]:
    """The text of the answer, without reasoning and calls."""
    return _flat_map(lambda part: [part.text] if isinstance(part, Content) else [], parts)


def _flat_map(
    expand: Callable[[Item], list[Result]], items: Generator[Item, None, Completion]
) -> Generator[Result, None, Completion]:
    """A flat map that also returns the value of `items`, and closes it when it is closed itself."""
    with closing(items):
        while True:
            try:
                item = next(items)
            except StopIteration as end:
                return cast("Completion", end.value)
            yield from expand(item)
