"""Turns values into JSON as they are written, whether in JSON, in Python or in Gemma's notation."""

import json
import re
from collections.abc import Callable

from llathe.chat.formats.reader import Emit, MismatchError, Reader, Reading
from llathe.errors import RequestError
from llathe.text.messages import mend

KEY = re.compile(r"""[^\s=:,(){}\[\]<>"']*""")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_DEEPEST = 64


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RequestError(f"tools and calls must be JSON: {error}") from None


def inside_string(emit: Emit) -> Emit:
    """Emits text as a piece of a JSON string."""
    return lambda text: emit(as_json(text)[1:-1])


def literal_json(text: str) -> str | None:
    """The JSON for `text`, if the whole of it is one value."""
    reader = Reader(text.strip(), ended=True)
    pieces: list[str] = []
    try:
        next(read_value(reader, pieces.append), None)
    except MismatchError:
        return None
    return "".join(pieces) if reader.position == len(reader.text) else None


def read_value(reader: Reader, emit: Emit, quote: str = "", depth: int = 0) -> Reading[None]:
    """Read one value and emit its JSON. `quote` is a tag that encloses strings with no escapes."""

    def inner(_key: str = "") -> Reading[None]:
        return read_value(reader, emit, quote, depth + 1)

    if depth > _DEEPEST:
        raise MismatchError
    yield from reader.spaces()
    if (yield from reader.take("{")):
        yield from read_members(reader, emit, ":", "}", inner, quote)
    elif (yield from reader.take("[")):
        emit("[")
        yield from _read_items(reader, emit, "]", inner)
        emit("]")
    elif mark := (yield from opening_quote(reader, quote)):
        emit('"')
        yield from read_string(reader, inside_string(emit), mark)
        emit('"')
    else:
        word = yield from reader.run(_WORD)
        word = _CONSTANTS.get(word, word)
        if word not in _CONSTANTS.values() and not _NUMBER.fullmatch(word):
            raise MismatchError
        emit(word)


def read_members(
    reader: Reader,
    emit: Emit,
    assign: str,
    close: str,
    value: Callable[[str], Reading[None]],
    quote: str = "",
) -> Reading[None]:
    """Read keys and their values through `close`, and emit them as an object."""

    def member() -> Reading[None]:
        key = yield from read_key(reader, quote)
        yield from reader.expect(assign)
        emit(f"{as_json(key)}: ")
        yield from value(key)

    emit("{")
    yield from _read_items(reader, emit, close, member)
    emit("}")


def read_key(reader: Reader, quote: str = "") -> Reading[str]:
    """A key, with or without quotes."""
    yield from reader.spaces()
    if mark := (yield from opening_quote(reader, quote)):
        pieces: list[str] = []
        yield from read_string(reader, pieces.append, mark)
        return "".join(pieces)
    if key := (yield from reader.run(KEY)):
        return key
    raise MismatchError


def opening_quote(reader: Reader, quote: str = "") -> Reading[str]:
    """Pass and return the quote that comes next, if one does."""
    for mark in ('"', "'", quote):
        if (yield from reader.take(mark)):
            return mark
    return ""


def read_string(reader: Reader, emit: Emit, mark: str) -> Reading[None]:
    """Emit a string's characters, through its closing `mark`. Raw line breaks are taken."""
    while (yield from reader.until([mark, "\\"] if len(mark) == 1 else [mark], emit)):
        if (yield from reader.take(mark)):
            return
        emit((yield from _read_escape(reader)))
    raise MismatchError


def _read_items(
    reader: Reader, emit: Emit, close: str, item: Callable[[], Reading[None]]
) -> Reading[None]:
    comma = ""
    while not (yield from reader.accept(close)):
        emit(comma)
        yield from item()
        if not (yield from reader.accept(",")):
            yield from reader.expect(close)
            return
        comma = ", "


def _read_escape(reader: Reader) -> Reading[str]:
    """An unknown escape keeps its backslash, as a regular expression or a path would want."""
    escape = yield from reader.characters(2)
    if escape != "\\u":
        return _ESCAPES.get(escape[1], escape)
    units = yield from _read_code_unit(reader)
    if "\ud800" <= units <= "\udbff" and (yield from reader.take("\\u")):
        units += yield from _read_code_unit(reader)
    return mend(units)


def _read_code_unit(reader: Reader) -> Reading[str]:
    start = reader.position
    for _ in range(4):
        if (yield from reader.characters(1)) not in "0123456789abcdefABCDEF":
            reader.position = start
            return "\\u"
    return chr(int(reader.text[start : reader.position], 16))
