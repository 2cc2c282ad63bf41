"""Random mixtures of keywords: under a strict schema, `jsonschema` accepts every answer."""

import json
import random

import numpy as np
import pytest
from support.masks import CONSTRAINTS, walk

from llathe.errors import RequestError
from llathe.text.grammars.documents import TYPES
from llathe.text.grammars.schema import Schema

pytestmark = pytest.mark.oracle


def random_schema(seed):
    generator = random.Random(seed)
    choose = generator.choice

    def some(values):
        return generator.sample(values, generator.randint(1, 2))

    def schema(depth):
        if generator.random() < 0.08:
            return choose([True, True, False])
        small, names = choose([0, 1, 1, 2, 3]), ["a", "b", "ab"]
        keywords = {
            "type": lambda: some(TYPES),
            "enum": lambda: some(["a", "b", 1, 0, 2.5, None, True, [1], {"a": 1}]),
            "required": lambda: some(names),
            "pattern": lambda: choose(["^a", "b$", "^(?!a).?$"]),
            **dict.fromkeys(["minimum", "exclusiveMinimum", "exclusiveMaximum"], lambda: small / 2),
            **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], lambda: small),
            **dict.fromkeys(["minProperties", "maxProperties"], lambda: small),
        }
        if depth:

            def one():
                return schema(depth - 1)

            keywords |= {
                "properties": lambda: {name: one() for name in some(names)},
                "patternProperties": lambda: {choose(["^a", "^b$"]): one()},
                **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [one(), one()]),
                **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties"], one),
                **dict.fromkeys(["not", "propertyNames"], lambda: schema(0)),
            }
        if depth == 2:
            keywords["$ref"] = lambda: "#/$defs/shared"
        chosen = generator.sample(list(keywords), choose([1, 1, 2, 3, 4] if depth else [1, 1, 2]))
        return {key: keywords[key]() for key in chosen}

    kind = choose([{}, {"type": "object"}, {"type": "object"}])
    return kind | {"allOf": [schema(2)], "$defs": {"shared": schema(1)}}


@pytest.mark.parametrize("count", [100, pytest.param(1500, marks=pytest.mark.exhaustive)])
def test_a_strict_schema_is_refused_or_never_broken(count):
    validator, taken = pytest.importorskip("jsonschema").Draft202012Validator, 0
    broken = []
    for seed in range(count):
        schema, generator = random_schema(seed), np.random.default_rng(seed)
        try:
            constraint = CONSTRAINTS.compile(Schema(schema, strict=True))
        except RequestError:
            continue
        taken += 1
        answers = filter(None, (walk(constraint, generator, 60) for _ in range(4)))
        broken += [(schema, x) for x in answers if not validator(schema).is_valid(json.loads(x))][
            :1
        ]
    assert not broken
    assert taken > count / 2
