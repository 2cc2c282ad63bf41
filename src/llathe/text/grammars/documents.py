"""Reads a JSON schema: its size, the form of each keyword, and what its `$ref`s point to."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag

from llathe.errors import RequestError
from llathe.text.checks import check_text
from llathe.text.grammars.limits import Budget

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

_SCHEMA = (Mapping, bool)
_LIST = (list, tuple)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_FORMS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["$ref", "pattern", "format"], (str,)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "prefixItems", "required"], _LIST),
    **dict.fromkeys(["properties", "patternProperties"], (Mapping,)),
    **dict.fromkeys(["additionalProperties", "propertyNames", "not"], _SCHEMA),
    **dict.fromkeys(["minimum", "maximum", "multipleOf", *_COUNTS], (int, float)),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (int, float, bool)),
    "type": (str, *_LIST),
}
# No context holds a text this long, so such a maximum is no limit at all.
_ENDLESS = 2**31 - 1


def load(schema: object, budget: Budget) -> Mapping[str, Any]:
    """A schema that was given as a mapping or as JSON text, checked to be JSON within limits."""
    try:
        if isinstance(schema, str):
            budget.limits.check("characters", len(schema))
            schema = json.loads(schema)
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is {schema!r:.40}")
        for value in _values(schema, budget):
            if isinstance(value, str):
                budget.spend(characters=len(check_text(value, "json_schema")))
            elif isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{value} is not a JSON number")
            elif not isinstance(value, Mapping | list | tuple | int | float | None):
                raise TypeError(f"a {type(value).__name__} is not JSON serializable")
    except RecursionError:
        raise budget.limits.error("schema_depth") from None
    except (ValueError, TypeError) as error:
        raise RequestError(f"json_schema must be a JSON object: {error}") from None
    return schema


def _values(root: object, budget: Budget | None = None) -> Iterator[object]:
    """Every value and key in a JSON document. One that contains itself runs out of `budget`."""
    waiting = [root]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, Mapping | list | tuple):
            if budget:
                budget.spend(parts=len(value))
            waiting += value
            waiting += value.values() if isinstance(value, Mapping) else ()


def read_keywords(schema: object) -> dict[str, Any]:
    """A subschema's keywords, as draft 2020-12 has them. ValueError names one that is malformed."""
    if not isinstance(schema, Mapping):
        raise ValueError(f"a schema is an object or a boolean, not {schema!r:.40}")
    # Serializers write null for what is not set, and PHP's writes [] for an empty object.
    found = {key: x for key, x in schema.items() if x is not None or key == "const"}
    if found.get("properties") == []:
        del found["properties"]
    if isinstance(found.get("required"), bool):
        del found["required"]
    if isinstance(found.get("items"), _LIST):
        found["prefixItems"], found["items"] = found["items"], found.get("additionalItems", True)
    for key in found.keys() & _FORMS.keys():
        value, form = found[key], _FORMS[key]
        if (
            not issubclass(type(value), form)
            or (isinstance(value, bool) and bool not in form)
            or (key in _COUNTS and (value < 0 or value % 1))
            or (key == "required" and not all(isinstance(name, str) for name in value))
        ):
            raise ValueError(f"{key} cannot be {value!r:.40}")
        if key in _COUNTS:
            found[key] = int(value)
            if key.startswith("max") and value >= _ENDLESS:
                del found[key]
    if "type" in found:
        names = [found["type"]] if isinstance(found["type"], str) else found["type"]
        found["type"] = [str(name).lower() for name in names]
        if not set(found["type"]) <= set(TYPES):
            raise ValueError(f"there is no type {schema['type']!r:.40}")
    return found


class Document:
    """A whole schema, into which `$ref`s point."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root

    def resolve(self, reference: str, base: Any) -> tuple[Any, Any]:
        """The subschema and its base, or None if it is in another document. Nothing is fetched.

        A base is the nearest schema with an `$id`, from which a pointer starts. None is the root.
        """
        address, fragment = urldefrag(reference)
        base = self._named.get(address) if address else base or self._root
        target: Any = base
        # A schema that was cut from an OpenAPI description may still point into it.
        if target is None or (fragment.startswith("/components/") and "components" not in target):
            return None, None
        try:
            if fragment[:1] not in ("", "/"):
                return self._named[f"#{fragment}"], base
            for step in unquote(fragment).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, _LIST) else step]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"there is nothing at {reference!r:.80}") from None
        return target, base

    @cached_property
    def _named(self) -> dict[str, Any]:
        return {
            prefix + value[key]: value
            for value in _values(self._root)
            if isinstance(value, Mapping)
            for key, prefix in (("$id", ""), ("id", ""), ("$anchor", "#"))
            if isinstance(value.get(key), str)
        }
