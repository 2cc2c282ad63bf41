"""Typed access to the untrusted values in a GGUF header or a JSON file."""

import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from llathe.errors import ModelError
from llathe.formats.file import ModelFile
from llathe.frozen import Frozen

MOST_JSON_BYTES = 100_000_000


class Fields(Frozen):
    """Validating getters for the entries of `values` under `prefix`. `where` names them in errors.

    A null counts as absent, and an absent key without a default is an error.
    """

    values: Mapping[str, Any]
    where: str
    prefix: str = ""

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Fields":
        try:
            values = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{where} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ModelError(f"{where} does not hold a JSON object")
        return cls(values, where)

    @classmethod
    def read(cls, path: Path) -> "Fields":
        file = ModelFile(path)
        file.refuse_wrong_format()
        if file.size > MOST_JSON_BYTES:
            raise ModelError(f"{path} is too large to be JSON: it has {file.size:,} bytes")
        return cls.parse(file.read(0, file.size).tobytes(), str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(self.prefix + key) is not None

    def get(self, key: str, default: object = None) -> Any:
        value = self.values[self.prefix + key] if key in self else default
        if value is None:
            raise ModelError(f"{self.where} lacks {self.prefix}{key}")
        return value.item() if isinstance(value, np.generic) else value

    def refuse(self, key: str, expected: str) -> NoReturn:
        """Raise a ModelError that gives the key, what was `expected`, and what was found."""
        found = reprlib.repr(self.values.get(self.prefix + key))
        raise ModelError(f"{self.where}: {self.prefix}{key} must be {expected}, not {found}")

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            self.refuse(key, f"a whole number from {least} to {most}")
        return int(value)

    def number(
        self, key: str, default: float | None = None, *, least: float = 1e-30, most: float = 1e30
    ) -> float:
        """The default range is the positive numbers that float32 holds with room to spare."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most:
            self.refuse(key, f"a number from {least:g} to {most:g}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            self.refuse(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            self.refuse(key, "a string")
        return value

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        if (value := self.text(key, default)) not in choices:
            self.refuse(key, " or ".join(choices))
        return value

    def section(self, key: str) -> "Fields":
        """A nested object; an empty one if it is absent."""
        if not isinstance(value := self.get(key, {}), dict):
            self.refuse(key, "an object")
        return Fields(value, f"{self.where}: {key}")

    def array(self, key: str, kinds: tuple[type, ...], length: int | None = None) -> list[Any]:
        """A list of values of the given types."""
        value = self.get(key)
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if not (
            isinstance(value, list)
            and length in (None, len(value))
            and all(type(item) in kinds for item in value)
        ):
            count = "" if length is None else f"{length} "
            self.refuse(key, f"a list of {count}{kinds[0].__name__} values")
        return value
