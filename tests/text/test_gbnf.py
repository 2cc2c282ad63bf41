"""GBNF's languages and endings, against the recursive patterns of the `regex` package."""

import os
import random
from pathlib import Path

import pytest
import regex
from support.masks import BYTES, CONSTRAINTS, allowed

from llathe.errors import RequestError
from llathe.text.grammars.lexemes import to_lark
from llathe.text.grammars.limits import Budget, Limits

SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", "nowhere"))
LEXEME = regex.compile(r'"((?:\\.|[^"\\])*)"|(\[(?:\\.|[^\]\\])*\]|\{[\d,]+\})|#.*|([\w-]+)|\s+|\(')
SUMS = """
root ::= (sum "=" space term "\\n")+
sum ::= term ("+" term)*
term ::= [a-c]+ space | "(" space sum ")" space
space ::= [ \\n]*
"""
LISTS = r"""
root ::= "[" (value ("," " "? value)*)? "]"
value ::= root | "\"" ([^"\\] | "\\" ["n])* "\"" | [0-9]+ ("." [0-9]+)?
"""


def as_pattern(grammar):
    def translate(match):
        if match[1] is not None:
            return "(?:" + regex.sub(r"\\.(*SKIP)(*FAIL)|[^\w\s]| ", r"\\\g<0>", match[1]) + ")"
        if match[3]:
            return f"(?&{match[3].replace('-', '_')})"
        return match[2] or "(?:" * (match[0] == "(")

    _, *parts = regex.split(r"(?m)^([\w-]+) *::=", grammar)
    rules = [
        f"(?P<{name.replace('-', '_')}>{LEXEME.sub(translate, body)})"
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    ]
    return regex.compile(f"(?(DEFINE){''.join(rules)})(?&root)")


def compare(grammar, alphabet, walks, longest, seed=0):
    """At each step of random walks, both allow the same characters and the same end."""
    start, pattern = CONSTRAINTS.compile(grammar=grammar), as_pattern(grammar)
    choose, endings = random.Random(seed).choice, 0

    def after(constraint, character):
        constraint = constraint.copy()
        for byte in character.encode():
            if byte not in allowed(constraint):
                return None
            constraint.accept(byte)
        return constraint

    for _ in range(walks):
        constraint, text = start, ""
        while len(text) < longest:
            tokens = set(allowed(constraint))
            ends = BYTES.end_tokens <= tokens
            assert ends == bool(pattern.fullmatch(text)), (grammar, text)
            endings += ends
            ours = [
                x for x in alphabet if x.encode()[0] in tokens and (x < "~" or after(constraint, x))
            ]
            theirs = [x for x in alphabet if pattern.fullmatch(text + x, partial=True)]
            assert ours == theirs, (grammar, text)
            if not ours:
                break
            text += choose(ours)
            constraint = after(constraint, text[-1])
    return endings


@pytest.mark.parametrize(("grammar", "alphabet"), [(SUMS, "a+=() \n"), (LISTS, '[],"\\n1. é')])
def test_a_recursive_grammar_has_its_exact_language_and_can_end(grammar, alphabet):
    assert compare(grammar, alphabet, walks=8, longest=16)


def test_whole_parts_are_lexemes_where_that_is_safe():
    assert "RULE" in to_lark(LISTS, Budget(Limits()))
    assert "RULE" not in to_lark(SUMS, Budget(Limits()))


def random_grammar(seed):
    """Its rules recur only after a character, as llama.cpp requires, and each can end."""
    choose = random.Random(seed).choice

    def text():
        atoms = [
            '"a"',
            '"b"',
            '"c"',
            '"ab"',
            '"ac"',
            '"é"',
            '"è"',
            "[ab]",
            "[^a-d]",
            '("a" | "bc")',
        ]
        counts = ["", "", "", "*", "+", "?", "{2}", "{0,2}"]
        return " ".join(choose(atoms) + choose(counts) for _ in range(choose([1, 1, 2])))

    def recursion():
        opener, closer = choose(['"d"', '"d"', '"ad"']), choose(['"d"', text(), ""])
        inner = choose(["root", "other", "other?", f'("c" other {text()})*'])
        return f"{choose(['', '', text()])} {opener} {inner} {closer}"

    return "\n".join(f"{name} ::= {text()} | {recursion()}" for name in ("root", "other"))


@pytest.mark.parametrize("count", [12, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_random_grammars_have_their_exact_languages(count):
    grammars = [random_grammar(seed) for seed in range(count)]
    assert len({"RULE" in to_lark(grammar, Budget(Limits())) for grammar in grammars}) == 2
    assert sum(compare(grammar, "abcdéè", walks=3, longest=7) for grammar in grammars)


@pytest.mark.oracle
def test_every_grammar_that_llama_cpp_ships():
    if not (paths := sorted(SOURCE.glob("grammars/*.gbnf"))):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source")
    for path in paths:
        grammar = path.read_text("utf-8")
        literals = "".join(match[1] or "" for match in LEXEME.finditer(grammar))
        alphabet = sorted({*literals, *"a1 \n+あ"})
        assert compare(grammar, alphabet, walks=20, longest=40), path.name


@pytest.mark.parametrize("count", [40, pytest.param(3000, marks=pytest.mark.exhaustive)])
def test_a_damaged_grammar_is_taken_or_refused_by_a_request_error(count):
    generator, refused = random.Random(0), 0
    for _ in range(count):
        text = list(generator.choice([SUMS, LISTS]))
        for _ in range(generator.randint(1, 3)):
            damage = generator.choice(
                [*'"\\[]()|*{}^-.#<\n\0é', "", "::=", "{0}", r"\ud800", "root"]
            )
            text[generator.randrange(len(text))] = damage
        try:
            assert allowed(CONSTRAINTS.compile(grammar="".join(text)))
        except RequestError:
            refused += 1
    assert 0 < refused < count
