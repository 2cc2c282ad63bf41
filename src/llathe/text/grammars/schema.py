"""A JSON schema with the terms on which it is enforced."""

from typing import Any

from llathe.frozen import Frozen


class Schema(Frozen):
    """A value for the option `json_schema` that says more than a bare schema can."""

    value: Any
    """A mapping, or its JSON text."""
    strict: bool = False
    """Whether a keyword that cannot be enforced is refused. Otherwise it is logged and left out."""
    name: str = "the JSON schema"
    """What errors and the log call it, such as "the schema of the tool weather"."""
    root: Any = None
    """If `value` is a part of a larger schema, that schema: its `$ref`s point into it."""
