"""A/B comparison of speeds: the candidate's over the baseline's for each test, with its range."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

from llathe.frozen import Frozen
from llathe.measure.bench import label
from llathe.measure.tables import Column, Record

SHAPE = ("n_prompt", "n_gen", "n_depth")

Test = Mapping[str, int | str]
"""A shape and any settings, under llama-bench's field names."""


class Comparison(Frozen):
    """One test's speeds in tokens a second. If `paired`, those at one index ran back to back."""

    test: Test
    baseline: list[float]
    candidate: list[float]
    paired: bool

    @property
    def record(self) -> Record:
        a, b = self.baseline, self.candidate
        if self.paired:
            ratios = [second / first for first, second in zip(a, b, strict=True)]
            speedup, low, high = median(ratios), min(ratios), max(ratios)
        else:
            speedup, low, high = median(b) / median(a), min(b) / max(a), max(b) / min(a)
        return {
            **self.test,
            "ts_a": median(a),
            "ts_b": median(b),
            "speedup": speedup,
            "speedup_low": low,
            "speedup_high": high,
            "samples_a": a,
            "samples_b": b,
        }


def interleave_runs(
    baseline: Callable[[Test], float], candidate: Callable[[Test], float], test: Test, rounds: int
) -> Comparison:
    """Measure both sides in the order A B B A A B..., so that a machine's drift favours neither."""
    comparison = Comparison(test, [], [], paired=True)
    turns = [(baseline, comparison.baseline), (candidate, comparison.candidate)]
    for _ in range(rounds):
        for measure, speeds in turns:
            speeds.append(measure(test))
        turns.reverse()
    return comparison


def values_by_field(tests: Iterable[Test]) -> dict[str, set[int | str]]:
    values: dict[str, set[int | str]] = {}
    for test in tests:
        for field, value in test.items():
            values.setdefault(field, set()).add(value)
    return values


def varied_settings(tests: Iterable[Test]) -> dict[str, set[int | str]]:
    fields = values_by_field(tests).items()
    return {field: values for field, values in fields if len(values) > 1 and field not in SHAPE}


def columns(tests: Sequence[Test], names: Sequence[str]) -> list[Column]:
    """The table's columns. A setting has one if it differs among the tests."""
    speeds = {"ts_a": f"t/s {names[0]}", "ts_b": f"t/s {names[1]}"}
    return [
        *(
            Column.of(field, -max(len(str(text)) for text in (field, *values)), field)
            for field, values in varied_settings(tests).items()
        ),
        Column("test", 16, label),
        *(Column.of(title, max(9, len(title)), field, ".2f") for field, title in speeds.items()),
        Column.of("speed-up", 8, "speedup", ".2f"),
        Column("range", 11, _range),
    ]


def _range(record: Record) -> str:
    single = len(record["samples_a"]) == len(record["samples_b"]) == 1
    return "unknown" if single else "{speedup_low:.2f}-{speedup_high:.2f}".format_map(record)
