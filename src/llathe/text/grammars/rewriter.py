"""Rewrites a JSON schema to the keywords that llguidance enforces exactly.

A rewritten keyword may allow less than it did, but never more: what cannot be kept is recorded.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.text.grammars.documents import TYPES, Document, read_keywords
from llathe.text.grammars.limits import Budget
from llathe.text.grammars.numbers import (
    can_divide_by,
    check_exact,
    number_keywords,
    with_shortened_bounds,
)
from llathe.text.grammars.probe import forced_text
from llathe.text.grammars.strings import single_pattern, string_keywords

Json = dict[str, Any]
Rewritten = Json | bool

# Room for indentation, but not for a model that would write white space for ever.
_WHITE_SPACE = r" |\n[ \t]{0,20}"
# llguidance writes a rule for each item that it counts.
_MOST_ITEMS = 10_000
# Its JSON parser nests 128 deep, and a subschema takes up to four levels.
_LEVELS_IN_A_DEFINITION = 16
# For "at least one property" it writes the object once for each.
_MOST_COUNTED_PROPERTIES = 64

_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
_UNENFORCED = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_KEYWORDS = frozenset(
    """type const enum not if $dynamicRef $recursiveRef minimum maximum exclusiveMinimum
    exclusiveMaximum multipleOf minLength maxLength pattern format items prefixItems minItems
    maxItems properties patternProperties additionalProperties propertyNames required
    minProperties maxProperties""".split()  # noqa: SIM905
).union(_APPLICATORS, *_UNENFORCED.values())
"""Those that constrain a value. All others are annotations."""


class _Place(Frozen):
    pointer: str = "#"
    depth: int = 0
    merged: bool = False
    """Whether the subschema here is combined with others. Then llguidance must see through its
    `$ref`, which it cannot do in a recursive schema, so the target is written out in place."""
    base: Any = None

    def inner(self, *steps: object, merged: bool = False) -> "_Place":
        pointer = "/".join([self.pointer, *map(str, steps)])[-200:]
        return _Place(pointer, self.depth + 1, merged, self.base)


class Rewriter:
    """Rewrites one schema, whose `$ref`s point into `document`."""

    def __init__(self, document: Document, name: str, budget: Budget) -> None:
        self._document, self._name, self._budget = document, name, budget
        self._definitions: dict[str, Rewritten] = {}
        self._names: dict[int, str] = {}
        self._visits = 0
        self._merges = False
        self._steps: list[tuple[Json, _Place]] = []
        self.unenforced: dict[str, None] = {}
        """Each keyword that was left out, wholly or in part, with its place."""

    def rewrite(self, schema: Mapping[str, Any], strict: bool) -> str:
        """The JSON text for a `%json` rule."""
        whole = {"allOf": [self._visit(schema, _Place())], "$defs": self._definitions}
        # Merging may bring any steps together, and llguidance then counts to their common multiple.
        if self._merges and not can_divide_by({each["multipleOf"] for each, _ in self._steps}):
            for each, place in self._steps:
                del each["multipleOf"]
                self._leave_out(place, "multipleOf")
        text = json.dumps(whole, ensure_ascii=False, default=dict)
        # With \u, a further key could spell the name of a property and escape its schema.
        escapes = 'nrbtf\\"' + "u" * bool(re.search(r"(?<!\\)\\u00|\x7f", text))
        options = {"whitespace_pattern": _WHITE_SPACE, "json_allowed_escapes": escapes}
        return f'{text[:-1]}, "x-guidance": {json.dumps(options | {"lenient": not strict})}}}'

    def _visit(self, schema: object, place: _Place, define: bool = False) -> Rewritten:
        if isinstance(schema, bool):
            return schema
        self._visits += 1
        self._budget.check_time()
        self._budget.limits.check("parts", self._visits)
        self._budget.limits.check("schema_depth", place.depth)
        if id(schema) in self._names and not place.merged:
            return self._reference(schema)
        try:
            keywords = read_keywords(schema)
            if not str(keywords.get("$id", "#")).startswith("#"):
                place = replace(place, base=schema)
            combines = "oneOf" in keywords or len(keywords.get("allOf", ())) > 1
            given = keywords.keys() & _KEYWORDS
            combines |= len(given) > 1 and not given.isdisjoint(_APPLICATORS)
            deep = place.depth % _LEVELS_IN_A_DEFINITION == _LEVELS_IN_A_DEFINITION - 1
            deep &= not given <= {"type", "const", "enum"}
            if place.merged or not (define or combines or deep):
                return self._apply(keywords, replace(place, merged=place.merged or combines))
            return self._define(schema, keywords, replace(place, merged=combines))
        except ValueError as error:
            raise RequestError(f"{self._name} is wrong at {place.pointer!r}: {error}") from None

    def _define(self, schema: object, keywords: Json, place: _Place) -> Rewritten:
        """Rewrite `schema` as a definition, to which it can itself refer."""
        name = self._names[id(schema)] = str(len(self._names))
        self._definitions[name] = self._apply(keywords, place)
        return self._reference(schema)

    def _reference(self, schema: object) -> Rewritten:
        name = self._names[id(schema)]
        return self._definitions.get(name) is not False and {"$ref": f"#/$defs/{name}"}

    def _apply(self, keywords: Json, place: _Place) -> Rewritten:
        """All of a subschema's keywords, in an order that keeps the order of its properties."""
        own = self._own(keywords, place)
        parts: list[Rewritten] = [] if "properties" in keywords else [own]
        for key, value in keywords.items():
            if key == "properties":
                parts.append(own)
            elif key == "$ref":
                parts.append(self._follow(value, place))
            elif key == "not":
                parts.append(self._negate(value, keywords, place))
            elif key in _APPLICATORS:
                branches = []
                for index, branch in enumerate(value):
                    branches.append(
                        self._visit(branch, place.inner(key, index, merged=place.merged))
                    )
                parts += branches if key == "allOf" else [_union(key, branches, keywords)]
        parts = [part for part in parts if part not in (True, {})]
        self._merges |= len(parts) > 1 or "patternProperties" in own
        result: Rewritten = False not in parts
        if result and parts:
            result = {"allOf": parts} if len(parts) > 1 else parts[0]
        self._budget.limits.check("properties", _width(result))
        return {"anyOf": [result, {"type": "null"}]} if keywords.get("nullable") is True else result

    def _follow(self, reference: str, place: _Place) -> Rewritten:
        target, base = self._document.resolve(reference, place.base)
        if target is None:
            self._leave_out(place, "$ref")
            return True
        inner = _Place(reference[-200:], place.depth + 1, place.merged, base)
        return self._visit(target, inner, define=True)

    def _own(self, keywords: Json, place: _Place) -> Json:
        """The keywords that describe a value directly."""
        leave_out = partial(self._leave_out, place)
        types = keywords.get("type", TYPES)
        result: Json = {key: keywords[key] for key in ("type", "const", "enum") if key in keywords}
        self._check_constants(result)
        if "string" in types:
            numeric = keywords.get("format") in ("float", "double")
            result |= string_keywords(keywords | {"format": ""} if numeric else keywords, leave_out)
        if "number" in types or "integer" in types:
            numbers = number_keywords(keywords, "number" not in types, leave_out)
            result |= with_shortened_bounds(numbers)
            if "multipleOf" in result:
                self._steps.append((result, place))
        if "array" in types:
            result |= self._array(keywords, place)
        if "object" in types:
            result |= self._object(keywords, place)
        for key in ("$dynamicRef", "$recursiveRef"):
            if key in keywords:
                leave_out(key)
        if "if" in keywords and keywords.keys() & {"then", "else"}:
            leave_out("if")
        return result

    def _array(self, keywords: Json, place: _Place) -> Json:
        keywords = _evaluated(keywords, "unevaluatedItems", "items")
        result: Json = {}
        if "prefixItems" in keywords:
            result["prefixItems"] = [
                self._visit(item, place.inner("prefixItems", index))
                for index, item in enumerate(keywords["prefixItems"])
            ]
        if "items" in keywords:
            result["items"] = self._visit(keywords["items"], place.inner("items"))
        for key in keywords.keys() & {"minItems", "maxItems"}:
            result[key] = min(keywords[key], _MOST_ITEMS)
        if keywords.get("minItems", 0) > _MOST_ITEMS:
            self._leave_out(place, "minItems")
        if keywords.get("uniqueItems") and keywords.get("maxItems", 2) > 1:
            self._leave_out(place, "uniqueItems")
        for key in ("contains", "unevaluatedItems"):
            if key in keywords:
                self._leave_out(place, key)
        return result

    def _object(self, keywords: Json, place: _Place) -> Json:
        keywords = _evaluated(keywords, "unevaluatedProperties", "additionalProperties")
        self._budget.limits.check("properties", len(keywords.get("properties", ())))
        properties = {}
        for name, schema in keywords.get("properties", {}).items():
            properties[str(name)] = self._visit(schema, place.inner("properties", name))
        others = keywords.get("additionalProperties", True)
        result: Json = {
            "properties": properties,
            "patternProperties": self._pattern_properties(keywords, place),
            "additionalProperties": self._visit(others, place.inner("additionalProperties")),
            "required": list(dict.fromkeys(keywords.get("required", ()))),
        }
        if not self._name_properties(result, keywords.get("propertyNames", True), place):
            self._leave_out(place, "propertyNames")
        self._check_constants([*result["properties"], *result["required"]])
        _count_properties(result, keywords, partial(self._leave_out, place))
        for key in _UNENFORCED["object"]:
            if keywords.get(key, {}) != {}:
                self._leave_out(place, key)
        return {
            key: value
            for key, value in result.items()
            if value is not True and value not in ([], {})
        }

    def _pattern_properties(self, keywords: Json, place: _Place) -> Json:
        """llguidance takes only patterns that no name matches two of."""
        result: Json = {}
        for pattern, schema in keywords.get("patternProperties", {}).items():
            translated = single_pattern({"pattern": pattern})
            together = {"patternProperties": dict.fromkeys([*result, translated], True)}
            if translated is None or forced_text(together) is None:
                self._leave_out(place, "patternProperties")
            else:
                result[translated] = self._visit(schema, place.inner("patternProperties", pattern))
        return result

    def _name_properties(self, result: Json, names: Any, place: _Place) -> bool:
        """Say `propertyNames` with other keywords in `result`. Return whether that is exact."""
        if isinstance(names, Mapping) and names.keys() & _KEYWORDS == {"$ref"}:
            names, _ = self._document.resolve(str(names["$ref"]), place.base)
        if names is None or names is True:
            return bool(names)
        names = read_keywords(names or ({"enum": []} if names is False else {}))
        given = names.keys() & _KEYWORDS - {"type"}
        exact = "string" in names.get("type", TYPES)
        if not given:
            return exact
        if result["patternProperties"]:
            return False
        others = result["additionalProperties"]
        if given in ({"enum"}, {"const"}):
            # A key is text, even where pydantic lists the members of an IntEnum.
            members = names.get("enum", [names.get("const")])
            keys = [key if isinstance(key, str) else json.dumps(key) for key in members]
            exact &= keys == list(members)
            result["properties"] = {key: result["properties"].get(key, others) for key in keys}
        elif given <= {"pattern", "format", "minLength", "maxLength"} and not result["properties"]:
            if (pattern := single_pattern(names)) is None:
                return False
            result["patternProperties"] = {pattern: others}
        else:
            return False
        result["additionalProperties"] = False
        return exact

    def _negate(self, schema: Any, outer: Json, place: _Place) -> Rewritten:
        if isinstance(schema, bool):
            return not schema
        keywords = read_keywords(schema)
        given = keywords.keys() & _KEYWORDS
        if not given:
            return False
        if given == {"type"} and {"integer", "number"} & set(keywords["type"]) != {"integer"}:
            banned = {*keywords["type"], *["integer"] * ("number" in keywords["type"])}
            return {"type": [name for name in TYPES if name not in banned]}
        if given == {"required"}:
            absent = [{"properties": {name: False}} for name in keywords["required"]]
            return {"type": "object", "anyOf": absent}
        if given in ({"enum"}, {"const"}) and "enum" in outer:
            members = keywords.get("enum", [keywords.get("const")])
            return {"enum": [member for member in outer["enum"] if member not in members]}
        self._leave_out(place, "not")
        return True

    def _check_constants(self, value: object) -> None:
        if isinstance(value, Mapping | list | tuple):
            for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
                self._check_constants(item)
        elif isinstance(value, str):
            self._budget.limits.check("constant", len(value))
        elif isinstance(value, int | float):
            check_exact(value)

    def _leave_out(self, place: _Place, keyword: str) -> None:
        self.unenforced[f"{keyword} at {place.pointer!r}"] = None


def _union(key: str, branches: list[Any], keywords: Json) -> Json:
    """llguidance takes a `oneOf` whose branches it can tell apart, so make them distinct."""
    discriminator = keywords.get("discriminator")
    if isinstance(discriminator, Mapping):
        discriminator = discriminator.get("propertyName")
    if isinstance(discriminator, str):
        # A tag that has a default is optional by the schema, yet its reader cannot do without it.
        tag = {"type": "object", "required": [discriminator]}
        distinct = _distinct([_tags(branch, discriminator) for branch in branches])
        return {"anyOf" if distinct else key: [{"allOf": [each, tag]} for each in branches]}
    if key == "oneOf":
        if _distinct([_constants(branch) for branch in branches]):
            return {"anyOf": branches}
        names = [each["required"] for each in branches if _keys(each) == {"required"}]
        if len(names) == len(branches) and _distinct(names):
            absent = {name: False for each in names for name in each}
            return {
                "type": "object",
                "anyOf": [
                    {"required": each, "properties": absent | dict.fromkeys(each, True)}
                    for each in names
                ],
            }
    return {key: branches}


def _keys(schema: Rewritten) -> set[str]:
    return set(schema) if isinstance(schema, dict) else set()


def _constants(schema: Any) -> list[Any] | None:
    """The only values that a rewritten schema allows, if it lists them."""
    return (
        [schema["const"]]
        if "const" in _keys(schema)
        else schema["enum"]
        if "enum" in _keys(schema)
        else None
    )


def _tags(schema: Any, name: str) -> list[Any] | None:
    return _constants(schema["properties"].get(name)) if "properties" in _keys(schema) else None


def _distinct(lists: list[Any]) -> bool:
    """Whether all are lists of scalars, and no value is in two."""
    if None in lists:
        return False
    values = [value for each in lists for value in each]
    scalars = all(isinstance(value, str | int | float | None) for value in values)
    return scalars and len(set(values)) == len(values)


def _evaluated(keywords: Json, unevaluated: str, plain: str) -> Json:
    """Where no other subschema evaluates anything, the keyword `unevaluated` is `plain`."""
    if unevaluated not in keywords:
        return keywords
    rest = {key: value for key, value in keywords.items() if key != unevaluated}
    if plain in keywords or keywords[unevaluated] is True:
        return rest
    alone = keywords.keys().isdisjoint([*_APPLICATORS, "if", "contains", "dependentSchemas"])
    return rest | {plain: keywords[unevaluated]} if alone else keywords


def _count_properties(result: Json, keywords: Json, leave_out: Callable[[str], None]) -> None:
    """Add `minProperties` and `maxProperties` to `result`, where llguidance can count."""
    required = len(result["required"])
    optional = len(result["properties"].keys() - set(result["required"]))
    closed = result["additionalProperties"] is False and not result["patternProperties"]
    least, most = keywords.get("minProperties", 0), keywords.get("maxProperties")
    counts = {"minProperties": least} if least > required else {}
    if most is not None and not (closed and most >= required + optional):
        counts["maxProperties"] = most
    if not counts:
        return
    if not optional:
        if least > required + 1 and not closed:  # Further keys are counted, but one may come twice.
            leave_out("minProperties")
    elif least >= required + optional and closed:
        result["required"] = list(dict.fromkeys([*result["required"], *result["properties"]]))
    elif (
        least <= required + 1
        and counts.get("maxProperties", required + 1) == required + 1
        and optional <= _MOST_COUNTED_PROPERTIES
        and not result["patternProperties"]
    ):
        result["additionalProperties"] = False
    else:
        for keyword in counts:
            leave_out(keyword)
        return
    result |= counts


def _width(schema: Any) -> int:
    """The most properties that an object of a rewritten schema can have by name."""
    if not isinstance(schema, dict):
        return 0
    own = len({*schema.get("properties", ()), *schema.get("required", ())})
    branches = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return own + sum(map(_width, schema.get("allOf", ()))) + max(map(_width, branches), default=0)
