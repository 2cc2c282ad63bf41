"""Results as a Markdown table, CSV, JSON, JSON lines or SQL, written as they arrive."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum, auto
from typing import Any, TextIO

from llathe.frozen import Frozen

Record = dict[str, Any]


class Format(StrEnum):
    MD = auto()
    CSV = auto()
    JSON = auto()
    JSONL = auto()
    SQL = auto()


class Column(Frozen):
    """A column of the Markdown table. As in printf, a negative width aligns to the left."""

    title: str
    width: int
    cell: Callable[[Record], str]

    @classmethod
    def of(cls, title: str, width: int, field: str, spec: str = "") -> "Column":
        return cls(title, width, lambda record: format(record[field], spec))

    def pad(self, text: str) -> str:
        return text.ljust(-self.width) if self.width < 0 else text.rjust(self.width)

    @property
    def rule(self) -> str:
        return "-" * -self.width if self.width < 0 else "-" * (self.width - 1) + ":"


class Table:
    """Streams records to `file`. It writes nothing before the first, so an early error is alone.

    `columns` are for Markdown, and `name` is for SQL.
    """

    def __init__(
        self, file: TextIO, form: Format, columns: Sequence[Column], name: str = "llama_bench"
    ) -> None:
        self._file, self._form, self._columns, self._name = file, form, columns, name
        self._started = False

    def add(self, record: Record) -> None:
        match self._form:
            case Format.MD:
                if not self._started:
                    self._row(column.pad(column.title) for column in self._columns)
                    self._row(column.rule for column in self._columns)
                self._row(column.pad(column.cell(record)) for column in self._columns)
            case Format.CSV:
                fields = _scalars(record)
                writer = csv.writer(self._file, lineterminator="\n")
                if not self._started:
                    writer.writerow(fields)
                writer.writerow(fields.values())
            case Format.JSON:
                self._file.write((",\n" if self._started else "[\n") + json.dumps(record, indent=2))
            case Format.JSONL:
                print(json.dumps(record), file=self._file)
            case Format.SQL:
                self._insert(_scalars(record))
        self._started = True
        self._file.flush()

    def close(self) -> None:
        if self._form == Format.JSON and self._started:
            print("\n]", file=self._file)

    def _insert(self, record: Record) -> None:
        if not self._started:
            types = {str: "TEXT", int: "INTEGER", float: "REAL"}
            columns = ",\n".join(f"  {name} {types[type(value)]}" for name, value in record.items())
            print(f"CREATE TABLE IF NOT EXISTS {self._name} (\n{columns}\n);", file=self._file)
        values = ", ".join("'" + str(value).replace("'", "''") + "'" for value in record.values())
        names = ", ".join(record)
        print(f"INSERT INTO {self._name} ({names}) VALUES ({values});", file=self._file)

    def _row(self, cells: Iterable[str]) -> None:
        print(f"| {' | '.join(cells)} |", file=self._file)


def _scalars(record: Record) -> Record:
    return {name: value for name, value in record.items() if not isinstance(value, list)}
