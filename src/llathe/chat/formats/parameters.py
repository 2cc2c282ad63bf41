"""What a tool's schema says about arguments that a format writes one by one, and not as JSON."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from llathe.chat.formats.literals import as_json
from llathe.chat.tool_choice import ToolError
from llathe.frozen import Frozen
from llathe.text.grammars.schema import Schema

Json = Mapping[str, Any]

_UNIONS = ("anyOf", "oneOf", "allOf")
_LIMITS = {"enum", "const", "pattern", "format", "minLength", "maxLength", "not", "if"}
# These relate one argument to another.
_RELATIONS = (
    *_UNIONS,
    *("not", "if", "enum", "const", "minProperties", "maxProperties", "patternProperties"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
)
_MOST_BRANCHES = 256


class Parameter(Frozen):
    """One argument's schema, with the JSON `types` that it names.

    It is `free` if any text is a valid value. If it takes only certain strings, they are `choices`.
    """

    schema: Schema
    types: frozenset[str]
    free: bool
    choices: tuple[str, ...]


class Tool(Frozen):
    """A tool that the reply may call."""

    name: str
    parameters: Json
    strict: bool = False

    @classmethod
    def of(cls, function: Json) -> "Tool":
        parameters = function.get("parameters") or {"additionalProperties": False}
        if not isinstance(parameters, Mapping):
            raise ToolError("a function's parameters must be a JSON schema")
        return cls(function["name"], parameters, function.get("strict") is True)

    @property
    def schema(self) -> Schema:
        """The schema of all the arguments. If it lists them, a model may not make up others."""
        whole = {**self.parameters, "type": "object"}
        listed = set(_mapping(whole.get("properties"))).issuperset(self.keys())
        if listed and not self.takes_any_key() and whole.keys().isdisjoint(("$ref", *_RELATIONS)):
            whole["additionalProperties"] = False
        return Schema(whole, self.strict, f"the schema of the tool {self.name}")

    def keys(self) -> dict[str, bool]:
        """The names of the arguments in the schema's order, and whether each is required."""
        top = self._resolve(self.parameters)
        required = top.get("required")
        required = [x for x in required if isinstance(x, str)] if isinstance(required, list) else []
        return {key: key in required for key in [*_mapping(top.get("properties")), *required]}

    def takes_any_key(self) -> bool:
        top = self._resolve(self.parameters)
        return top.get("additionalProperties", "properties" not in top) is not False

    def check_independent(self) -> None:
        """Refuse, or else log, the keywords that a grammar of separate arguments cannot enforce."""
        for keyword in _RELATIONS:
            if keyword in self._resolve(self.parameters):
                problem = f"{self.schema.name} has {keyword} at its top"
                problem += ", which this model's format of calls cannot enforce"
                if self.strict:
                    raise ToolError(problem)
                _warn_once(problem)

    def parameter(self, key: str) -> Parameter:
        top = self._resolve(self.parameters)
        named = _mapping(top.get("properties"))
        schema = _mapping(named.get(key, top.get("additionalProperties")))
        branches = list(self._branches(schema))
        types = frozenset(name for branch in branches for name in _types(branch))
        limited = any(not _LIMITS.isdisjoint(branch) for branch in branches)
        free = not limited and (not types or types - {"null"} == {"string"})
        first = branches[0]
        choices = first.get("enum", [first.get("const")]) if len(branches) == 1 else None
        spelled = isinstance(choices, list) and all(isinstance(x, str) for x in choices)
        part = replace(self.schema, value=schema, root=self.parameters)
        return Parameter(part, types, free, tuple(choices or ()) if spelled else ())

    def _branches(self, schema: Json) -> Iterator[Json]:
        """`schema` and the members of its unions. References may make a cycle."""
        waiting = [schema]
        for _ in range(_MOST_BRANCHES):
            if not waiting:
                return
            yield (branch := self._resolve(waiting.pop()))
            for union in _UNIONS:
                if isinstance(members := branch.get(union), list):
                    waiting += map(_mapping, members)

    def _resolve(self, schema: Json) -> Json:
        for _ in range(_MOST_BRANCHES):
            if not isinstance(reference := schema.get("$ref"), str):
                break
            target = self.parameters
            for step in reference.split("/")[1:]:
                target = _mapping(target.get(step.replace("~1", "/").replace("~0", "~")))
            schema = {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
        return schema


def json_type(text: str) -> str:
    """The type of the value that the JSON `text` holds. Integers count as numbers."""
    kinds = {"{": "object", "[": "array", '"': "string", "n": "null"}
    return "boolean" if text in ("true", "false") else kinds.get(text[0], "number")


def _types(schema: Json) -> Iterator[str]:
    named = schema.get("type")
    for name in named if isinstance(named, list) else [named]:
        if isinstance(name, str):
            yield "number" if name.lower() == "integer" else name.lower()  # Gemini has capitals.
    if schema.get("nullable") is True:
        yield "null"
    if "properties" in schema or "items" in schema:
        yield "array" if "items" in schema else "object"
    values = schema.get("enum", [schema["const"]] if "const" in schema else [])
    for value in values if isinstance(values, list) else []:
        yield json_type(as_json(value))


def _mapping(value: object) -> Json:
    return value if isinstance(value, Mapping) else {}


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    logging.getLogger("llathe").warning(message)
