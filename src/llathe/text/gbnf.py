"""Translates GBNF, llama.cpp's grammar notation, to the Lark notation that llguidance reads."""

import re

from llathe.errors import RequestError

_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#[^\r\n]*|[\w-]+|\.', re.DOTALL)
_CHARACTER = re.compile(r"\\x\w{2}|\\u\w{4}|\\U\w{8}|\\?.", re.DOTALL)
_ESCAPES = dict(zip('nrt"\\[]-', '\n\r\t"\\[]-', strict=True))


def to_lark(grammar: str) -> str:
    """Translate with llguidance's converter, after rewriting the syntax that it would misread."""
    from llguidance.gbnf_to_lark import GrammarParser, gbnf_to_lark

    try:
        # Mistakes are looked for in the original, so that the message quotes the user's own text.
        rules = GrammarParser().parse(grammar.replace("\\-", "\\n"))
        if "root" not in rules:
            raise ValueError("it has no rule named root")
        # Lark gives a meaning to the case of names, and keeps some for itself.
        names = {name: f"rule{number}" for number, name in enumerate(rules)}
        copy = _LEXEME.sub(lambda match: _lexeme(match[0], names), grammar)
        # Every rule without recursion becomes one regular expression, except for the root.
        return gbnf_to_lark(f"root ::= {names['root']}\n{copy}")
    except Exception as error:  # The translator raises no narrower type.
        raise RequestError(f"the grammar is not valid GBNF: {error}") from None


def _lexeme(text: str, names: dict[str, str]) -> str:
    if text == ".":
        return f"[\\x00-{chr(0x10FFFF)}]"  # Lark's dot leaves out line breaks.
    if text[0] == "#":
        return ""
    if text[0] == '"':
        return '"' + "".join(map(_character, _CHARACTER.findall(text[1:-1]))) + '"'
    if text[0] == "[":
        negated = "^" * text.startswith("[^")
        items = _CHARACTER.findall(text[1 + len(negated) : -1])
        ranges = []
        while items:
            size = 3 if len(items) > 2 and items[1] == "-" else 1
            ranges.append("-".join(map(_character, items[:size:2])))
            del items[:size]
        return f"[{negated}{''.join(ranges)}]"
    if text not in names and not text.isdigit():
        raise ValueError(f"there is no rule named {text}")
    return names.get(text, text)


def _character(text: str) -> str:
    """One GBNF character, escaped to be literal both in a string and in a regular expression."""
    if len(text) > 1:
        text = chr(int(text[2:], 16)) if len(text) > 2 else _ESCAPES[text[1]]
    return text if text.isalnum() or not text.isascii() else f"\\x{ord(text):02x}"
