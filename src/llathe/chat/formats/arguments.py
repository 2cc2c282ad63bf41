"""The notations of a call's arguments. Each can read them, write them, and give their grammar."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import starmap
from typing import Any, Protocol

from llathe.chat.formats import literals
from llathe.chat.formats.call import Call
from llathe.chat.formats.literals import as_json, inside_string, literal_json
from llathe.chat.formats.parameters import Parameter, Tool, json_type
from llathe.chat.formats.reader import MismatchError, Reader, Reading
from llathe.frozen import Frozen
from llathe.text import Tokenizer
from llathe.text.grammars import lark
from llathe.text.grammars.lark import Piece

Values = Mapping[str, Any]

# Spelled in Lark, since `lark.regex` would make every start import llguidance.
SPACE = lark.optional(Piece(r"/[ \n]{1,2}/"))
"""Where a format has white space, a model may write a little or none."""

CALL_OPENINGS = ('{"name":', '{"type": "function", "name":')
"""How a JsonCall starts under a grammar. Llama 3 often copies the type from the tools' list."""


def spelled(tokenizer: Tokenizer, pattern: str) -> Piece:
    """The grammar of a format's `pattern`."""
    runs = filter(None, re.split(r"(\s+)", pattern))
    return lark.sequence(*(SPACE if x.isspace() else lark.marker(tokenizer, x) for x in runs))


class Notation(Protocol):
    def read(self, reader: Reader, call: Call) -> Reading[None]: ...

    def write(self, name: str, values: Values) -> str: ...

    def grammar(self, tokenizer: Tokenizer, tool: Tool) -> Piece: ...


class JsonArguments(Frozen):
    """`{"city": "Oslo"}`"""

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        if not (yield from reader.foresees("{")):
            raise MismatchError
        yield from literals.read_value(reader, call.emit)

    def write(self, name: str, values: Values) -> str:
        return as_json(values)

    def grammar(self, tokenizer: Tokenizer, tool: Tool) -> Piece:
        return lark.json_value(tool.schema)


class JsonCall(Frozen):
    """`{"name": "weather", "arguments": {"city": "Oslo"}}`, with the arguments under `key`.

    It is read with its keys in any order, and with arguments that are absent or are JSON text.
    """

    key: str = "arguments"

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        if call.constrained and not (yield from self._opens_as_held(reader)):
            raise MismatchError
        yield from reader.expect("{")
        held: str | None = "{}"
        while True:
            key = yield from self._read_key(reader)
            holds_arguments = key in ("arguments", "parameters")
            if holds_arguments and call.name and (yield from reader.foresees("{")):
                yield from literals.read_value(reader, call.emit)
                yield from self._read_rest(reader)
                return
            text = yield from self._read_whole(reader)
            if holds_arguments:
                held = literal_json(json.loads(text) or "{}") if text[0] == '"' else text
            elif key == "name":
                call.choose(json.loads(text) if text[0] == '"' else None)
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("}")
        if not call.name or not held or held[0] != "{":
            raise MismatchError
        call.emit(held)

    def write(self, name: str, values: Values) -> str:
        return as_json({"name": name, self.key: values})

    def grammar(self, tokenizer: Tokenizer, tool: Tool) -> Piece:
        words: list[Piece | str] = [
            lark.choice(*CALL_OPENINGS),
            f"{as_json(tool.name)},",
            f'"{self.key}":',
        ]
        head = (piece for word in words for piece in (word, SPACE))
        return lark.sequence(*head, lark.json_value(tool.schema), "}")

    def _opens_as_held(self, reader: Reader) -> Reading[bool]:
        """Any other object is an answer to the grammar, which has then checked nothing in it."""
        yield from reader.spaces()
        for opening in CALL_OPENINGS:
            if (yield from reader.sees(opening)):
                return True
        return False

    def _read_key(self, reader: Reader) -> Reading[str]:
        key = yield from literals.read_key(reader)
        if key not in ("name", "arguments", "parameters", "type", "id"):
            raise MismatchError
        yield from reader.expect(":")
        return key

    def _read_whole(self, reader: Reader) -> Reading[str]:
        pieces: list[str] = []
        yield from literals.read_value(reader, pieces.append)
        return "".join(pieces)

    def _read_rest(self, reader: Reader) -> Reading[None]:
        """What follows the arguments, such as an id. The call stands even if this is flawed."""
        end = reader.position
        with suppress(MismatchError):
            while (yield from reader.accept(",")):
                yield from self._read_key(reader)
                yield from self._read_whole(reader)
                end = reader.position
        reader.position = end
        yield from reader.skip("}")


class LiteralArguments(Frozen):
    """`(city="Oslo", days=2)`, as in Python, or the like with other punctuation.

    `quote` is a tag that encloses strings. With `sorts`, the family writes its keys in order.
    """

    open: str
    assign: str
    separator: str
    close: str
    quote: str = ""
    sorts: bool = False

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        yield from reader.expect(self.open)
        yield from literals.read_members(
            reader,
            call.emit,
            self.assign,
            self.close,
            lambda _: self._read_value(reader, call),
            self.quote,
        )

    def write(self, name: str, values: Values) -> str:
        def written(value: object) -> str:
            if isinstance(value, str):
                return self.quote + value + self.quote if self.quote else as_json(value)
            return as_json(value) if self.quote or isinstance(value, dict | list) else repr(value)

        pairs = (key + self.assign + written(value) for key, value in values.items())
        return self.open + self.separator.join(pairs) + self.close

    def grammar(self, tokenizer: Tokenizer, tool: Tool) -> Piece:
        def pair(key: Piece | str, parameter: Parameter) -> Piece:
            values = [lark.json_value(parameter.schema)]
            if self.quote and (parameter.free or parameter.choices):
                opening = lark.marker(tokenizer, self.quote)
                values.append(lark.sequence(opening, _text(tokenizer, parameter, self.quote)))
            return lark.sequence(key, self.assign, lark.choice(*values))

        def named(key: str) -> str:
            return key if key and literals.KEY.fullmatch(key) else as_json(key)

        keys = sorted(tool.keys(), key=str.lower) if self.sorts else tool.keys()
        pairs = _pairs(tool, keys, named, pair, spelled(tokenizer, self.separator))
        return lark.sequence(self.open, pairs, self.close)

    def _read_value(self, reader: Reader, call: Call) -> Reading[None]:
        yield from reader.spaces()
        if self.quote or not (mark := (yield from literals.opening_quote(reader))):
            yield from literals.read_value(reader, call.emit, self.quote)
            return
        call.emit('"')
        text = inside_string(call.emit)
        yield from literals.read_string(reader, text, mark)
        # LFM2's templates escape nothing, and so teach the model not to.
        while not call.constrained and not (yield from self._ends_argument(reader)):
            text(mark)
            yield from literals.read_string(reader, text, mark)
        call.emit('"')

    def _ends_argument(self, reader: Reader) -> Reading[bool]:
        """Whether the next argument, the next call or the end of the calls comes next."""
        start = reader.position
        comma = yield from reader.accept(",")
        closed = yield from reader.accept(self.close)
        if closed and ((yield from reader.at_end()) or (yield from reader.sees("]"))):
            ends = True
        elif (yield from reader.accept(",")) if closed else comma:
            yield from reader.spaces()
            yield from reader.run(literals.KEY)
            ends = yield from reader.foresees(self.open if closed else self.assign)
        else:
            ends = False
        reader.position = start
        return ends


class TaggedArguments(Frozen):
    """`<parameter=city>Oslo</parameter>` for each argument, and then `close`.

    Strings are bare, so types come from the schema. `padding` goes around each value. A grammar
    can hold a string to a pattern, a format or a length only as JSON, so it asks for quotes there.
    """

    before_key: str
    after_key: str
    after_value: str
    close: str
    padding: str = ""
    cdata: bool = False
    """Whether text that has markup or lines may be wrapped as XML's CDATA."""

    def read(self, reader: Reader, call: Call) -> Reading[None]:
        opening = "{"
        while (yield from reader.accept(self.before_key)):
            pieces: list[str] = []
            yield from reader.until(self.after_key.split()[:1], pieces.append)
            yield from reader.expect(self.after_key)
            yield from reader.take(self.padding)
            key = "".join(pieces).strip()
            call.emit(f"{opening}{as_json(key)}: ")
            yield from self._read_value(reader, call, call.tool.parameter(key))
            opening = ", "
        yield from reader.expect(self.close)
        call.emit("}" if call.pieces else "{}")

    def write(self, name: str, values: Values) -> str:
        def pair(key: str, value: object) -> str:
            lines = [self.before_key + key + self.after_key]
            lines += [value if isinstance(value, str) else as_json(value), self.after_value, ""]
            return self.padding.join(lines)

        return "".join(starmap(pair, values.items())) + self.close

    def grammar(self, tokenizer: Tokenizer, tool: Tool) -> Piece:
        def pair(key: Piece | str, parameter: Parameter) -> Piece:
            if parameter.free or parameter.choices:
                value = _text(tokenizer, parameter, self.after_value, self.padding)
            else:
                end = lark.marker(tokenizer, self.after_value)
                value = lark.sequence(lark.json_value(parameter.schema), self.padding, end)
            before, after = (spelled(tokenizer, x) for x in (self.before_key, self.after_key))
            return lark.sequence(before, key, after, self.padding, value, SPACE)

        pairs = _pairs(tool, tool.keys(), str, pair, "")
        return lark.sequence(pairs, spelled(tokenizer, self.close))

    def _read_value(self, reader: Reader, call: Call, parameter: Parameter) -> Reading[None]:
        types = parameter.types
        if call.constrained and not (parameter.free or parameter.choices):
            yield from literals.read_value(reader, call.emit)
            yield from reader.expect(self.after_value)
        elif "null" in types and not parameter.choices and (yield from self._read_null(reader)):
            call.emit("null")
        elif types - {"null"} == {"string"}:
            call.emit('"')
            yield from self._read_text(reader, call, inside_string(call.emit))
            call.emit('"')
        else:
            pieces: list[str] = []
            yield from self._read_text(reader, call, pieces.append)
            text = "".join(pieces)
            value = literal_json(text)
            fits = value and json_type(value) != "string"
            fits = fits and ("string" not in types or json_type(value or "") in types)
            call.emit(value if value and fits else as_json(text))

    def _read_null(self, reader: Reader) -> Reading[bool]:
        if (yield from reader.accept(f"null {self.after_value}")):
            return True
        return (yield from reader.accept(f"None {self.after_value}"))

    def _read_text(
        self, reader: Reader, call: Call, emit: Callable[[str], object]
    ) -> Reading[None]:
        """The closing tag counts only before the next argument or the end of the call."""
        ends = [self.padding + self.after_value, self.after_value]
        if self.cdata and (yield from reader.take("<![CDATA[")):
            ends = [f"]]>{self.after_value}"]
        while (yield from reader.until(ends, emit)):
            end = next(end for end in ends if reader.text.startswith(end, reader.position))
            reader.position += len(end)
            for following in (self.before_key, self.close):
                if (yield from reader.foresees(following)):
                    return
            emit(end)
        raise MismatchError


def _text(tokenizer: Tokenizer, parameter: Parameter, end: str, padding: str = "") -> Piece:
    """The grammar of a string with no escapes, through the tag that ends it."""
    if parameter.free:
        return lark.until(end, tokenizer)
    return lark.sequence(lark.choice(*parameter.choices), padding, lark.marker(tokenizer, end))


def _pairs(
    tool: Tool,
    keys: Iterable[str],
    named: Callable[[str], str],
    pair: Callable[[Piece | str, Parameter], Piece],
    separator: Piece | str,
) -> Piece:
    """The grammar of the arguments `keys` in that order, of which some may be left out."""
    tool.check_independent()
    required = tool.keys()
    if not required and tool.takes_any_key():
        one = pair(lark.regex(r"[A-Za-z_][A-Za-z0-9_]{0,63}"), tool.parameter(""))
        return lark.optional(lark.sequence(one, lark.repeat(lark.sequence(separator, one))))
    # The arguments from some key on: when none came before them, and when one did.
    first = later = lark.literal("")
    for key in reversed(list(keys)):
        one = pair(named(key), tool.parameter(key))
        leading, following = lark.sequence(one, later), lark.sequence(separator, one)
        first = leading if required[key] else lark.choice(leading, first)
        later = lark.sequence(following if required[key] else lark.optional(following), later)
    return first
