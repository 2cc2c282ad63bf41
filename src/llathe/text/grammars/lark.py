"""Builds a grammar from pieces, for constraints that mix free text, special tokens and JSON.

    call = sequence(until("<call>"), json_value(parameters), marker(tokenizer, "</call>"))
    options = Options(grammar=grammar(sequence(repeat(call, 1), TEXT)))

A `str` among pieces is literal text. Each literal, `regex` and `TEXT` is one lexeme, which takes
the longest text that it can and never gives any back. So `TEXT` can be followed only by a special
token or by the end: before text, use `until`.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from itertools import count
from typing import Any

from llathe.frozen import Frozen
from llathe.text.checks import check_text
from llathe.text.grammars.schema import Schema
from llathe.text.tokenizer import Tokenizer

NO_FORCING = '%llguidance {"no_forcing": true}'
"""Without this line, where only one text can come next, only its usual tokens can."""

_numbers = count()


class Piece(Frozen):
    """A Lark expression, with the rules that it names: each a line of Lark, or a schema."""

    expression: str
    rules: Mapping[str, str | Schema] = field(default_factory=dict)


class Lark(str):
    """A value for the option `grammar` that is Lark and not GBNF.

    The rules in `schemas` are added when it is compiled, under the limits that hold there.
    """

    schemas: Mapping[str, Schema] = {}


TEXT = Piece("/(?s:.*)/")
"""Any text, or none. Control tokens are not text."""


def grammar(start: Piece | str) -> Lark:
    """The grammar of a whole reply. An end token follows it."""
    start = _piece(start)
    lines = [rule for rule in start.rules.values() if isinstance(rule, str)]
    # Forced text would be tokenized as plain text, and rule out a marker's own token.
    lark = Lark("\n".join([NO_FORCING, f"start: {start.expression}", *lines]))
    lark.schemas = {name: rule for name, rule in start.rules.items() if isinstance(rule, Schema)}
    return lark


def literal(text: str) -> Piece:
    quoted = json.dumps(check_text(text, "text in a grammar"), ensure_ascii=False)
    return Piece(quoted.replace("\x7f", "\\u007f"))


def regex(pattern: str) -> Piece:
    """Text that matches the whole of `pattern`, in the syntax of Rust's regex crate."""
    from llguidance import regex_to_lark

    return Piece(f"/{regex_to_lark(pattern, '')}/")


def text_without(starts: Iterable[str]) -> Piece:
    """Any text, or none, that does not begin with one of `starts`, even after white space."""
    name, refused = f"WITHOUT{next(_numbers)}", " | ".join(literal(x).expression for x in starts)
    rule = rf"{name}: /(?s:.+)/ & ~(/[\s\x1c-\x1f]*/ ({refused}) {TEXT.expression})"
    return optional(Piece(name, {name: rule}))


def token(index: int) -> Piece:
    """The token with this id."""
    return Piece(f"<[{index:d}]>")


def marker(tokenizer: Tokenizer, spelling: str) -> Piece:
    """`spelling` as a chat template would mean it: control tokens, with literal text between.

    A user-defined token such as `<think>` is text, which the model may write in one token or many.
    """
    pieces: list[Piece | str] = []
    rest = spelling
    for index in filter(tokenizer.is_control, tokenizer.encode(spelling, special=True)):
        before, _, rest = rest.partition(tokenizer.piece(index).decode())
        pieces += [before, token(index)]
    return sequence(*pieces, rest)


def until(trigger: str, tokenizer: Tokenizer | None = None) -> Piece:
    """Free text up to and including the first `trigger`, which is a `marker` given `tokenizer`."""
    whole = literal(trigger) if tokenizer is None else marker(tokenizer, trigger)
    if whole != literal(trigger):
        return sequence(TEXT, whole)
    name = f"until{next(_numbers)}"
    return Piece(name, {name: f"{name}[lazy]: {TEXT.expression} {whole.expression}"})


def json_value(schema: Any, *, strict: bool = False, name: str = "", root: Any = None) -> Piece:
    """A JSON value with no white space around it. The arguments are those of `Schema`, or one."""
    if not isinstance(schema, Schema):
        schema = Schema(schema, root=root)
    schema = replace(schema, strict=strict or schema.strict, name=name or schema.name)
    rule = f"json{next(_numbers)}"
    return Piece(rule, {rule: schema})


def sequence(*pieces: Piece | str) -> Piece:
    return _join(" ", [piece for piece in pieces if piece != ""] or [""])


def choice(first: Piece | str, *others: Piece | str) -> Piece:
    pieces = [first, *others]
    if others and all(isinstance(piece, str) for piece in pieces):
        # One lexeme, however many texts there are.
        name = f"CHOICE{next(_numbers)}"
        body = " | ".join(_piece(piece).expression for piece in pieces)
        return Piece(name, {name: f"{name}: {body}"})
    return _join(" | ", pieces)


def optional(piece: Piece | str) -> Piece:
    return repeat(piece, 0, 1)


def repeat(piece: Piece | str, least: int = 0, most: int | None = None) -> Piece:
    piece = _piece(piece)
    return Piece(f"({piece.expression}){{{least},{'' if most is None else most}}}", piece.rules)


def _piece(piece: Piece | str) -> Piece:
    return literal(piece) if isinstance(piece, str) else piece


def _join(separator: str, given: list[Piece | str]) -> Piece:
    pieces = [_piece(piece) for piece in given]
    if len(pieces) == 1:
        return pieces[0]
    # A rule of its own keeps the text flat and short, however deep and often it is used.
    name = f"rule{next(_numbers)}"
    rules = {key: rule for piece in pieces for key, rule in piece.rules.items()}
    body = separator.join(piece.expression for piece in pieces)
    return Piece(name, rules | {name: f"{name}: {body}"})
