"""Reads result files of `llathe bench` or llama-bench, and pairs up the tests of two files."""

import csv
import json
import math
import re
from itertools import product

from llathe.errors import RequestError
from llathe.frozen import Frozen
from llathe.measure.compare import SHAPE, Comparison, Test, values_by_field
from llathe.measure.tables import Record

_NOT_SETTINGS = {
    *("avg_ns", "stddev_ns", "avg_ts", "stddev_ts", "samples_ns", "samples_ts", "test_time"),
    *("build_number", "model_filename", "model_type", "model_size", "model_n_params"),
    *("limit_gb_per_second", "limit_gmac_per_second", "bandwidth_share", "arithmetic_share"),
}


class Result(Frozen):
    test: Test
    speeds: list[float]


def parse_results(text: str, origin: str) -> list[Result]:
    """Parse JSON, JSON lines or CSV. The samples of a repeated test are pooled."""
    results: dict[frozenset[object], Result] = {}
    try:
        records = _records(text.removeprefix("\ufeff").strip())
        models = _short_names({record["model_filename"] for record in records})
        for record in records:
            test = {"model": models[record["model_filename"]]} | _settings(record)
            speeds = [float(speed) for speed in record.get("samples_ts") or [record["avg_ts"]]]
            if not all(0 < speed < math.inf for speed in speeds):
                raise ValueError("a speed is not a positive number")
            results.setdefault(frozenset(test.items()), Result(test, [])).speeds.extend(speeds)
    except (KeyError, ValueError, TypeError, AttributeError, csv.Error) as error:
        cause = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise RequestError(f"{origin} is not bench's json, jsonl or csv: {cause}") from None
    if not results:
        raise RequestError(f"{origin} holds no results")
    return list(results.values())


def _records(text: str) -> list[Record]:
    if text.startswith("["):
        return list(json.loads(text))
    if text.startswith("{"):
        return [json.loads(line) for line in text.splitlines() if line.strip()]
    return list(csv.DictReader(text.splitlines()))


def _short_names(paths: set[str]) -> dict[str, str]:
    """Model paths without their folders, unless those are needed to tell two models apart."""
    names = {path: re.split(r"[/\\]", path)[-1] for path in paths}
    return names if len(set(names.values())) == len(paths) else {path: path for path in paths}


def _settings(record: Record) -> dict[str, int | str]:
    """A record's settings, normalized so that CSV and JSON give equal values."""
    texts = {
        field: str(int(value) if isinstance(value, bool) else value)
        for field, value in record.items()
        if field not in _NOT_SETTINGS
    }
    settings = {field: int(text) if text.isdecimal() else text for field, text in texts.items()}
    # Older versions of llama-bench have no depth.
    return settings | {field: int(({"n_depth": 0} | record)[field]) for field in SHAPE}


def match_results(baseline: list[Result], candidate: list[Result]) -> tuple[list[Comparison], int]:
    """The tests that both have, and how many results were left without a partner.

    Partners agree on the shape, and on each setting that has a value in common between the files.
    One that has none is what is being compared, such as the commit or the model.
    """
    a, b = (values_by_field(result.test for result in side) for side in (baseline, candidate))
    keys = [*SHAPE, *(field for field in a.keys() & b.keys() if a[field] & b[field])]
    comparisons, matched = [], set()
    for first, second in product(baseline, candidate):
        if all(first.test.get(field) == second.test.get(field) for field in keys):
            test = {field: _both(first.test, second.test, field) for field in a | b}
            comparisons.append(Comparison(test, first.speeds, second.speeds, paired=False))
            matched |= {id(first), id(second)}
    return comparisons, sum(id(result) not in matched for result in baseline + candidate)


def _both(first: Test, second: Test, field: str) -> int | str:
    a, b = first.get(field, second.get(field, "")), second.get(field, first.get(field, ""))
    return a if a == b else f"{a} / {b}"
