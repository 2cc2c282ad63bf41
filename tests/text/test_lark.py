import pickle

import pytest
from support.masks import BYTES, CONSTRAINTS, matches

from llathe.text.grammars import lark

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def compiled(piece):
    return CONSTRAINTS.compile(grammar=pickle.loads(pickle.dumps(lark.grammar(piece))))


@pytest.mark.parametrize("trigger", ["<f>", "<call>", "<think>", "<think>to="])
def test_text_is_free_until_a_trigger_and_bound_after_it(trigger):
    call = lark.sequence(lark.until(trigger, BYTES), "\n", lark.json_value(COUNT), "\n</f>")
    constraint = compiled(lark.sequence(lark.repeat(call, 0, 2), lark.TEXT))
    good, bad = (f'{trigger}\n{{"n": {value}}}\n</f>' for value in ("1", "true"))
    for text in ("", "a < b\n", good, f"é {good}\n{good} done"):
        assert matches(constraint, text, special=True)
    for text in (bad, f"so {trigger}", f"{good} {bad}"):
        assert not matches(constraint, text, special=True)


def test_a_control_token_cannot_be_spelled_and_a_user_defined_one_can():
    control, defined = (compiled(lark.marker(BYTES, name)) for name in ("<think>", "<call>"))
    assert matches(control, "<think>", special=True) and not matches(control, "<think>")
    assert matches(defined, "<call>", special=True) and matches(defined, "<call>")
    assert matches(compiled(lark.token(BYTES.marker("<think>"))), "<think>", special=True)


def test_literals_and_patterns_are_never_read_as_lark():
    awkward = '"\\ /\n\x00\x7f😀 %json'
    either = lark.choice(awkward, lark.regex("a/[0-9]+\n"), "")
    constraint = compiled(lark.sequence(either, lark.optional("!")))
    assert all(matches(constraint, text) for text in (awkward, "a/12\n!", "", "!"))
    assert not any(matches(constraint, text) for text in ("a/\n", "!!"))


def test_a_part_of_a_schema_refers_to_the_whole():
    root = {"$defs": {"count": COUNT}}
    constraint = compiled(lark.json_value({"$ref": "#/$defs/count"}, root=root))
    assert matches(constraint, '{"n":1}') and not matches(constraint, "{}")
