"""Lets a command take a group of flags as one dataclass, which typer cannot do by itself."""

from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Signature, signature
from typing import Any


def flatten(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with each parameter whose type is a dataclass replaced by that class's fields."""
    own = signature(command).parameters
    groups: dict[str, Any] = {n: x.annotation for n, x in own.items() if is_dataclass(x.annotation)}
    fields = {name: signature(group).parameters for name, group in groups.items()}

    def flat(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields[name]})
        command(**given)

    parameters = [x for name in own for x in fields.get(name, {name: own[name]}).values()]
    flat.__doc__, flat.__annotations__ = command.__doc__, {x.name: x.annotation for x in parameters}
    flat.__dict__["__signature__"] = Signature([x.replace(kind=x.KEYWORD_ONLY) for x in parameters])
    return flat
