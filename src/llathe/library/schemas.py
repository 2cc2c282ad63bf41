"""JSON schemas from Python's types and functions, through pydantic."""

import inspect
from functools import lru_cache, partial
from typing import Any

from pydantic import (
    ConfigDict,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from llathe.engine.requests import Completion
from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.library.docstrings import read_docstring
from llathe.library.errors import ParseError


class AnswerType(Frozen):
    """A type that an answer is to have, and its schema."""

    adapter: TypeAdapter[Any]
    schema: dict[str, Any]

    def parse(self, completion: Completion) -> Any:
        try:
            return self.adapter.validate_json(completion.text)
        except ValidationError as cause:
            if completion.finish_reason == "length":
                error = ParseError("the answer was cut short by max_tokens or by the context")
            else:
                error = ParseError(f"the answer does not fit its type: {cause}")
            error.completion = completion
            raise error from cause


def answer_type(kind: Any) -> AnswerType:
    """For a pydantic class, or any type that pydantic knows, such as a list of dataclasses."""
    # Only classes are remembered, as `Annotated` may hold what has no hash.
    return _remembered(kind) if isinstance(kind, type) else _answer_type(kind)


def _answer_type(kind: Any) -> AnswerType:
    try:
        adapter = TypeAdapter(kind)
        return AnswerType(adapter, adapter.json_schema(schema_generator=_ClosedSchema))
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise RequestError(f"json_schema cannot be {kind!r:.60}: {error.message}") from error


_remembered = lru_cache(maxsize=64)(_answer_type)


def describe_tool(tool: Any) -> dict[str, Any]:
    """A function or a class in OpenAI's shape of a tool, from its signature and its docstring."""
    function, bound = (tool.func, tool.keywords) if isinstance(tool, partial) else (tool, {})
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise RequestError(f"a tool must be a function with a name, not {tool!r:.60}")
    # A function may return anything, and may be given anything by `partial`.
    config = None if isinstance(tool, type) else ConfigDict(arbitrary_types_allowed=True)
    try:
        generator = type("Generator", (_ToolSchema,), {"hidden": frozenset(bound)})
        schema = TypeAdapter(tool, config=config).json_schema(schema_generator=generator)
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise RequestError(f"the tool {name} has no JSON schema: {error.message}") from error
    if schema.get("type") != "object":
        raise RequestError(f"the tool {name} must take all of its arguments by name")

    properties = schema.get("properties", {})
    description, notes = read_docstring(inspect.cleandoc(function.__doc__ or ""))
    for parameter in properties.keys() & notes.keys():
        properties[parameter].setdefault("description", notes[parameter])
    parameters = {key: x for key, x in schema.items() if key not in ("title", "description")}
    described = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": described}


class _ClosedSchema(GenerateJsonSchema):
    """Allows no property that pydantic would drop: a small model makes them up without end."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))


class _ToolSchema(_ClosedSchema):
    """A tool's schema goes into the prompt, so it has no titles, and no `hidden` arguments."""

    hidden: frozenset[str] = frozenset()

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def kw_arguments_schema(self, arguments: Any, var_kwargs_schema: Any) -> JsonSchemaValue:
        shown = [argument for argument in arguments if argument["name"] not in self.hidden]
        return super().kw_arguments_schema(shown, var_kwargs_schema)


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema
