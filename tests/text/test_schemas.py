"""Schemas as clients write them: what each keyword allows, and what is said when it cannot hold."""

import json
import re
from decimal import Decimal
from itertools import product

import numpy as np
import pytest
from support.masks import CONSTRAINTS, matches, walk

from llathe.errors import RequestError
from llathe.text.grammars import lark
from llathe.text.grammars.schema import Schema

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
UUID = "123e4567-e89b-{}2d3-a456-426614174000"


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def string(**keywords):
    return STRING | keywords


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER}


def tagged(tag, other):
    """A union as pydantic writes it, whose tags have defaults and whose first branch recurs."""
    union = {
        "discriminator": {"propertyName": "kind"},
        "oneOf": [{"$ref": "#/$defs/Box"}, {"$ref": "#/$defs/Toy"}],
    }
    box = record(kind={"const": tag, "default": tag}, holds={"$ref": "#"})
    return union | {
        "$defs": {"Box": box, "Toy": record(["age"], kind={"const": other}, age=INTEGER)}
    }


ENFORCED = {
    "zod record": (keyed(STRING), [{"a": 1}, {}], [{"a": "1"}]),
    "keys by pattern": (keyed(string(pattern="^x-")), [{"x-a": 1}], [{"a": 1}, {"x-a": None}]),
    "keys by length": (keyed({"maxLength": 2}), [{"ab": 1}], [{"abc": 1}]),
    "keys by format": (keyed({"format": "date"}), [{"2024-02-29": 1}], [{"today": 1}]),
    "keys of an Enum": (
        keyed({"$ref": "#/$defs/Side"}) | {"$defs": {"Side": string(enum=["port", "aft"])}},
        [{"port": 1, "aft": 2}, {"aft": 2}],
        [{"bow": 1}, {"aft": "x"}],
    ),
    "tags with defaults": (
        tagged("box", "toy"),
        [{"kind": "box", "holds": {"kind": "toy", "age": 3}}],
        [{"age": 3}, {"kind": "box", "holds": {}}],
    ),
    "integer tags": (tagged(1, 2), [{"kind": 2, "age": 3}], [{"age": 3}, {"kind": 2}]),
    "oneOf by type": ({"oneOf": [STRING, {"$ref": "#/definitions/n"}], "definitions": {"n": NULL}},
                      ["a", None], [1]),
    "oneOf titled values": ({"oneOf": [{"const": 1, "title": "a"}, {"const": 2}]}, [1, 2], [3]),
    "oneOf required": (
        record(id=INTEGER, name=STRING) | {"oneOf": [{"required": ["id"]}, {"required": ["name"]}]},
        [{"id": 1}, {"name": "a"}],
        [{}, {"id": 1, "name": "a"}],
    ),
    "zod optional": ({"anyOf": [{"anyOf": [{"not": {}}, STRING]}, NULL]}, ["a", None], [1]),
    "zod never": (record(a={"not": {}}), [{}], [{"a": 1}]),
    "not a type": ({"not": {"type": ["null", "number"]}}, ["a", []], [None, 1]),
    "not a member": ({"enum": ["a", "b"], "not": {"const": "a"}}, ["b"], ["a"]),
    "not both": (record(a=NULL, b=NULL) | {"not": {"required": ["a", "b"]}},
                 [{"a": None}, {"b": None}], [{"a": None, "b": None}]),
    **{name: (string(format=name), ["a/b c"], [1]) for name in ("password", "binary", "path")},
    "uuid4": (string(format="uuid4"), [UUID.format(4)], [UUID.format(1)]),
    "uuid7": (string(format="uuid7"), [UUID.format(7)], [UUID.format(4)]),
    "date": (string(format="date"), ["2000-02-29", "0001-12-31"], ["1900-02-29", "0000-01-01"]),
    "date-time": (string(format="date-time"), ["2024-01-01T23:59:59Z"], ["2024-01-01T23:59:60Z"]),
    "byte": (string(format="byte"), ["YQ=="], ["YQ"]),
    "int32": (INTEGER | {"format": "int32"}, [-(2**31), 2**31 - 1], [2**31]),
    "int64 bounds": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
                     [0, -(9 * 10**18), 9 * 10**18 + 1], [2**63, -(2**63) - 1]),
    "uint64 bounds": (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [0, 2**62 + 1], [-1, 2**64]),
    "a minimum past 2**53": (INTEGER | {"minimum": 2**53 + 1}, [2**53 + 2], [2**53]),
    "a maximum past 2**53": (INTEGER | {"maximum": 2**53 + 3}, [2**53 + 2], [2**53 + 4]),
    "a minimum past 10**18": (INTEGER | {"exclusiveMinimum": 10**18}, [2**62], [10**18]),
    "float32 bounds": ({"type": "number", "minimum": -3.4028235e38, "maximum": 3.4028235e38},
                       [-1.5, 10**17], [10**39]),
    "float64 bounds": ({"type": "number", "minimum": 5e-324, "maximum": 1.7976931348623157e308},
                       [0.001, 7], [0]),
    "an open unit interval": ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.9, 0.01], [0, 1]),
    "an open half": ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.1], [0, 0.6]),
    "a bound's first digits": ({"type": "number", "minimum": 0.25, "maximum": 0.755},
                               [0.7, 0.75, 0.71, 0.755, 0.3], [0.2, 0.76, 0.8]),
    "first digits of open bounds": ({"exclusiveMinimum": -1.25, "exclusiveMaximum": 99.99},
                                    [-1.2, 99.9, 99, "a"], [-1.25, 99.99]),
    "first digits in steps": (
        record(a={"maximum": 9.99, "multipleOf": 0.01}, b={"maximum": 0.75, "multipleOf": 0.25},
               c={"allOf": [{"maximum": 2.75}, INTEGER]}, d={"enum": [0.5], "maximum": 0.75}),
        [{"a": 9.9, "b": 0.75, "c": 2, "d": 0.5}], [{"b": 0.7}, {"c": 2.7}, {"d": 0.7}],
    ),
    "OpenAPI's flags": (INTEGER | {"minimum": 1, "exclusiveMinimum": True, "nullable": True},
                        [2, None], [1]),
    "steps": (record(cents={"multipleOf": 0.01}, size={"multipleOf": 1024}),
              [{"cents": 1.25, "size": 2048}], [{"cents": 1.255}, {"size": 1000}]),
    "exact constants": ({"enum": [2**60, 0.30000000000000004]}, [2**60, 0.30000000000000004],
                        [2**60 + 1, 0.3]),
    "Java's maximum sizes": (
        {"type": "array", "maxItems": 2**31 - 1, "items": string(maxLength=2**53)}, [["a"]], [[1]],
    ),
    "an old tuple": ({"items": [STRING, NULL], "additionalItems": False}, [["a", None]],
                     [[None], ["a", None, 1]]),
    "a pointer to a sibling": (record(**{"a/b": INTEGER, "c": {"$ref": "#/properties/a~1b"}}),
                               [{"c": 1}], [{"c": "x"}]),
    "an anchor": ({"items": {"$ref": "#n"}, "$defs": {"x": NULL | {"$anchor": "n"}}},
                  [[None]], [[1]]),
    "a schema within a schema": (
        record(a={"$id": "urn:a", "items": {"$ref": "#/$defs/x"}, "$defs": {"x": NULL}})
        | {"$defs": {"x": INTEGER}},
        [{"a": [None]}],
        [{"a": [1]}],
    ),
    "inheritance in a cycle": (
        {"$ref": "#/$defs/a", "$defs": {
            "a": record(next={"$ref": "#/$defs/b"}),
            "b": {"allOf": [{"$ref": "#/$defs/a"}, record(["n"], n=NULL)]},
        }},
        [{"next": {"next": {"n": None}, "n": None}}],
        [{"next": {}}],
    ),
    "nulls and capitals": ({"type": "OBJECT", "properties": {"a": {"type": "STRING", "enum": None}},
                            "required": None}, [{"a": "x"}], [{"a": 1}]),
    "properties named as keywords": (record(**{"not": NULL, "$ref": NULL}), [{"not": None}],
                                     [{"$ref": 1}]),
    "at least one": (record(a=NULL, b=NULL) | {"minProperties": 1}, [{"b": None}], [{}]),
    "unevaluated": (record(a=NULL) | {"unevaluatedProperties": False}, [{"a": None}], [{"b": 1}]),
    "control characters": ({"const": "\x01\n"}, ["\x01\n"], ["\n"]),
    "499 optional properties": (record(**{f"p{n}": INTEGER for n in range(499)}),
                                [{"p7": 1, "p498": 2}], [{"p498": "x"}]),
}  # fmt: skip


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED.values(), ids=ENFORCED)
def test_these_are_enforced_even_when_strict(schema, good, bad):
    constraint = CONSTRAINTS.compile(Schema(schema, strict=True))
    texts = [json.dumps(value) for value in (*good, *bad)]
    assert [text for text in texts if matches(constraint, text)] == texts[: len(good)]


@pytest.mark.parametrize(
    ("pattern", "alphabet"),
    [
        (r"^\b[a-z ]{1,3}\b$", "a ."),
        (r"^(?!\.)(?!.*\.\.)[\w.]+@a$", "a.@"),
        (r"^(?=.*\d)(?=.*[a-z]).{3,}$", "a1-"),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-.1"),
        (r"^(?!(ab|b)+$)(?!a{3})[abé]*$", "abé"),
        (r"^[\w-.][+--]\<{$", "-<{"),
        (r"^(?P<x>[[&~]|a+?)$|^b", "[ab"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pattern_allows_exactly_its_strings(pattern, alphabet):
    constraint = CONSTRAINTS.compile(Schema(string(pattern=pattern), strict=True))
    texts = ["".join(text) for n in range(5) for text in product(alphabet, repeat=n)]
    oracle = re.compile(pattern.replace(r"\w-", r"\w\-"), re.ASCII)
    expected = [text for text in texts if oracle.search(text)]
    assert expected and [text for text in texts if matches(constraint, f'"{text}"')] == expected


UNENFORCED = {
    "uniqueItems": ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["a"]),
    "contains": ({"type": "array", "maxItems": 1, "contains": NULL}, [None], [None, None]),
    "format 'colour'": (string(format="colour", maxLength=3), "red", "green"),
    "pattern at '#/properties/x'": (string(pattern=r"^a(?!b)[a-c]$"), "ac", "ad"),
    "pattern": (string(pattern=r"^(a)\1$", maxLength=2), "aa", "aaa"),
    "pattern at": (string(pattern="^a{1000000000}$"), "a", 1),
    "oneOf": ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "a"),
    "not": (string(**{"not": {"pattern": "a"}}), "b", 1),
    "if": (INTEGER | {"if": {"minimum": 1}, "then": {"maximum": 2}}, 2, "a"),
    "dependentRequired": (record(a=NULL) | {"dependentRequired": {"a": ["b"]}}, {}, {"a": 1}),
    "minProperties": (keyed(STRING) | {"minProperties": 2}, {"a": 1, "b": 2}, {"a": 1}),
    "propertyNames": (keyed(INTEGER | {"enum": [1, 2]}), {"2": 1}, {"3": 1}),
    "maxProperties": (record(a=NULL, b=NULL, c=NULL) | {"maxProperties": 2}, {}, {"a": 1}),
    "patternProperties": ({"patternProperties": {"a": NULL, "b": NULL}}, {"a": None}, {"a": 1}),
    "multipleOf": (INTEGER | {"multipleOf": 1_000_003}, 0, 0.5),
    "multipleOf at": (INTEGER | {"allOf": [{"multipleOf": 997}, {"multipleOf": 991}]}, 0, 0.5),
    "minimum": ({"type": "number", "minimum": 1e30}, 1e31, "a"),
    "$ref": ({"$ref": "other.json#/a", "type": "integer"}, 1, "a"),
    "$ref at": ({"$ref": "#/components/schemas/Pet", "type": "object"}, {}, 1),
}


@pytest.mark.parametrize("keyword", UNENFORCED)
def test_what_cannot_be_enforced_is_logged_once_or_refused_by_name(keyword, caplog):
    part, good, bad = UNENFORCED[keyword]
    schema, name = record(["x"], x=part), f"schema {list(UNENFORCED).index(keyword)}"
    for _ in range(2):
        constraint = CONSTRAINTS.compile(Schema(schema, name=name))
    assert [matches(constraint, json.dumps({"x": x})) for x in (good, bad)] == [True, False]
    (message,) = caplog.messages
    assert message.startswith(f"{name} is enforced except for {keyword}")
    with pytest.raises(RequestError, match=f"{name} is strict, .*: {re.escape(keyword)}"):
        CONSTRAINTS.compile(Schema(schema, strict=True, name=name))


@pytest.mark.parametrize("keyword", ["pattern", "oneOf"])
def test_each_schema_in_a_grammar_has_its_own_terms(keyword):
    def calls(strict):
        other = lark.json_value(UNENFORCED[keyword][0], strict=strict, name="other's schema")
        return lark.grammar(lark.choice(lark.json_value(NULL, strict=True), other))

    assert matches(CONSTRAINTS.compile(grammar=calls(strict=False)), "null")
    with pytest.raises(RequestError, match=f"other's schema is strict, .*: {keyword}"):
        CONSTRAINTS.compile(grammar=calls(strict=True))


@pytest.mark.parametrize("number", [2**53 + 1, -(2**53) - 1, 10**19, 10**400, 1e-30])
def test_a_number_is_never_rounded(number):
    for schema in (
        {"const": number},
        {"enum": [1, {"a": [number]}]},
        {"minimum": number, "maximum": number},
    ):
        with pytest.raises(RequestError, match=f"{number} cannot be enforced exactly"):
            CONSTRAINTS.compile(schema)


@pytest.mark.parametrize("count", [30, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_a_number_keeps_within_random_bounds(count):
    random = np.random.default_rng(0)
    ends = [0, 0.25, 0.5, 1, 1.05, 9.99, 10, 1e-7, 1e-40, np.pi, 2**53 + 1, 2**63 - 1, 3.4e38]
    ends = sorted({sign * end for end in ends for sign in (1, -1)})
    checks = {
        "minimum": Decimal.__ge__, "exclusiveMinimum": Decimal.__gt__,
        "maximum": Decimal.__le__, "exclusiveMaximum": Decimal.__lt__,
    }  # fmt: skip
    walked = 0
    for _ in range(count):
        low, high = sorted(random.choice(len(ends), 2, replace=False))
        keys = list(checks)[random.integers(2)], list(checks)[2 + random.integers(2)]
        bounds = {
            k: ends[i] for k, i in zip(keys, (low, high), strict=True) if random.random() < 0.8
        }
        schema = {"type": ["number", "integer"][random.integers(2)], **bounds}
        try:
            constraint = CONSTRAINTS.compile(Schema(schema, strict=True))
        except RequestError:
            assert ends[high] - ends[low] <= 1 or not ends[high] > -1e18 or not ends[low] < 1e18
            continue
        for _ in range(5):
            value = Decimal(json.loads(walk(constraint, random), parse_float=Decimal))
            assert all(checks[key](value, Decimal(repr(x))) for key, x in bounds.items()), schema
        walked += 1
    assert walked > count * 0.7


def test_a_further_key_cannot_spell_the_name_of_a_property():
    assert not matches(CONSTRAINTS.compile(record(["a"], a=NULL)), r'{"a":null,"\u0061":1}')


def test_no_schema_lets_an_answer_pad_itself():
    schema = {"type": "array", "x-guidance": {"whitespace_flexible": True}}
    for constraint in (
        CONSTRAINTS.compile(schema),
        CONSTRAINTS.compile(grammar=lark.grammar(lark.json_value(schema))),
    ):
        assert matches(constraint, "[ 1 ,\n  2 ]")
        for text, gap in product(
            ["_[]", "[_]", "[1_]", "[1,_2]", "[]_"], ["  ", "\n\n", "\r", "\t"]
        ):
            assert not matches(constraint, text.replace("_", gap))
