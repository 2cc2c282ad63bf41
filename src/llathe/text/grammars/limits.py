"""How large a constraint may be, and how long it may take to compile."""

import time
from dataclasses import field, fields
from typing import Any

from llathe.errors import RequestError
from llathe.frozen import Frozen


def _limit(default: float, unit: str) -> Any:
    return field(default=default, metadata={"unit": unit})


class Limits(Frozen):
    """Each bounds one request's constraint, with all the schemas in it."""

    characters: int = _limit(2_000_000, "characters")
    parts: int = _limit(100_000, "parts")
    """Values in a schema's JSON; literals, classes, names and operators in a grammar."""
    schema_depth: int = _limit(128, "levels of recursion into subschemas and $refs")
    properties: int = _limit(2_000, "properties in one object")
    constant: int = _limit(100_000, "characters in one constant or property name")
    grammar_depth: int = _limit(1_000, "levels of recursion into rules and groups")
    seconds: float = _limit(10, "seconds to compile")

    def check(self, limit: str, amount: float) -> None:
        """Refuse an `amount` that is over the field named `limit`."""
        if amount > getattr(self, limit):
            raise self.error(limit)

    def error(self, limit: str) -> RequestError:
        (unit,) = (each.metadata["unit"] for each in fields(self) if each.name == limit)
        most = getattr(self, limit)
        return RequestError(f"the schema or grammar is over the limit of {most:,} {unit}")


class Budget:
    """What one compilation has used of its limits."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._characters = self._parts = 0
        self._deadline = time.monotonic() + limits.seconds

    def spend(self, *, characters: int = 0, parts: int = 0) -> None:
        """Count input, and stop the work if it has no more room or time."""
        self._characters += characters
        self._parts += parts
        self.limits.check("characters", self._characters)
        self.limits.check("parts", self._parts)
        self.check_time()

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise self.limits.error("seconds")

    def abandon(self) -> None:
        """Make the work stop at its next check, on whichever thread."""
        self._deadline = -1
