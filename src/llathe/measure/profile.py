"""Where a step's time goes, and how near each operator comes to the machine's limits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from llathe.backends.program import Limits, Timing
from llathe.engine.state.pages import pages_for
from llathe.frozen import Frozen
from llathe.graph import Batch
from llathe.measure import bench
from llathe.measure.rig import Rig, Setup
from llathe.measure.tables import Column, Record


class Workload(bench.Workload):
    """The same work for each of `sequences`, together."""

    sequences: int = 1


class Profile(Frozen):
    """`fields` describes the run, and `steps` has the operators of each step, in order."""

    fields: Record
    steps: list[list[Timing]]

    @property
    def name(self) -> str:
        sequences = self.fields["n_sequences"]
        return bench.label(self.fields) + (f", {sequences} sequences" if sequences > 1 else "")


def profile(setup: Setup, workloads: Sequence[Workload], repetitions: int = 3) -> Iterator[Profile]:
    """The fastest run of each workload, which is the one that was least disturbed."""
    backend = setup.open_backend()
    context = max(work.depth + work.prompt + work.generated for work in workloads)
    pages, sequences = pages_for(context, backend.page_size), max(w.sequences for w in workloads)
    tables = [range(index * pages, (index + 1) * pages) for index in range(sequences)]

    def batches(work: Workload) -> Iterator[Batch]:
        yield from rig.prompts(tables[: work.sequences], work.depth, work.prompt)
        yield from rig.decodes(tables[: work.sequences], work.depth + work.prompt, work.generated)

    with Rig(setup, backend, context, pages * sequences, sequences) as rig:
        filled = 0
        for work in workloads:
            rig.time(rig.prompts(tables, filled, work.depth - filled))
            filled = work.depth
            rig.time(batches(work))
            runs = [
                (rig.profile(batches(work)), rig.time(batches(work))) for _ in range(repetitions)
            ]
            steps = min((steps for steps, _ in runs), key=lambda run: _seconds(chain(*run)))
            tokens = work.sequences * (work.prompt + work.generated)
            fields = {
                "n_prompt": work.prompt,
                "n_gen": work.generated,
                "n_depth": work.depth,
                "n_sequences": work.sequences,
                "n_steps": len(steps),
                "unprofiled_ts": 1e9 * tokens / min(nanoseconds for _, nanoseconds in runs),
                "profiled_ts": tokens / _seconds(chain(*steps)),
            }
            yield Profile(rig.fields | fields, steps)


def at_least_achieved(limits: Limits, profiles: Sequence[Profile]) -> Limits:
    """`limits`, raised to the speed of any operator that passed them.

    Either their measurement was disturbed, or the model is small enough to be read from a cache.
    """
    bandwidth, rates = limits.bytes, dict(limits.multiply_adds)
    for record in chain(*(operators(each.steps, limits) for each in profiles)):
        bandwidth = max(bandwidth, limits.bytes * record["bandwidth_share"])
        for kind in record["operands"]:
            rates[kind] = max(rates[kind], limits.multiply_adds[kind] * record["arithmetic_share"])
    return Limits(bandwidth, rates)


def operators(steps: list[list[Timing]], limits: Limits) -> list[Record]:
    """A record for each operator's name, the slowest first, and then one for the total."""
    groups: dict[str, list[Timing]] = defaultdict(list)
    everything = list(chain(*steps))
    for timing in everything:
        groups[timing.name].append(timing)
    records, total, so_far = [], _seconds(everything), 0.0
    for name in sorted(groups, key=lambda name: -_seconds(groups[name])):
        so_far += _seconds(groups[name])
        records.append(_summarize(name, groups[name], total, so_far, limits))
    return [*records, _summarize("total", everything, total, total, limits)]


def _summarize(
    name: str, timings: list[Timing], total: float, so_far: float, limits: Limits
) -> Record:
    seconds = _seconds(timings)
    size, products = sum(t.bytes for t in timings), sum(t.multiply_adds for t in timings)
    # One name may cover matrices of several types, each of which has its own limit.
    seconds_at_peak = sum(t.multiply_adds / limits.multiply_adds[t.operands] for t in timings)
    per_second = 1 / seconds if seconds else 0.0
    return {
        "operator": name,
        "seconds": seconds,
        "share": seconds / total,
        "cumulative_share": so_far / total,
        "count": len(timings),
        "bytes": size,
        "gb_per_second": size * per_second / 1e9,
        "bandwidth_share": size * per_second / limits.bytes,
        "multiply_adds": products,
        "gmac_per_second": products * per_second / 1e9,
        "arithmetic_share": seconds_at_peak * per_second,
        "operands": sorted({t.operands for t in timings if t.multiply_adds}),
    }


def _seconds(timings: Iterable[Timing]) -> float:
    return sum(timing.seconds for timing in timings)


def _rate(title: str, width: int, field: str, spec: str) -> Column:
    """Blank for an operator whose work is not counted."""
    return Column(title, width, lambda record: format(record[field], spec) if record[field] else "")


COLUMNS = [
    Column.of("operator", -18, "operator"),
    Column("ms", 9, lambda record: f"{1e3 * record['seconds']:.2f}"),
    Column.of("share", 6, "share", ".1%"),
    Column.of("cumul.", 6, "cumulative_share", ".1%"),
    Column.of("count", 6, "count"),
    _rate("GB/s", 6, "gb_per_second", ".1f"),
    _rate("limit", 5, "bandwidth_share", ".0%"),
    _rate("GMAC/s", 6, "gmac_per_second", ".1f"),
    _rate("limit", 5, "arithmetic_share", ".0%"),
    Column("operands", -14, lambda record: " ".join(record["operands"])),
]


def chrome_trace(profiles: Sequence[Profile]) -> dict[str, Any]:
    """The Trace Event Format, with a track for each profile and its steps laid end to end."""
    events: list[Record] = []
    for track, result in enumerate(profiles, 1):
        place = {"pid": 1, "tid": track}
        events.append(place | {"ph": "M", "name": "thread_name", "args": {"name": result.name}})
        # Whole nanoseconds, since a viewer drops an event that overlaps the one before it.
        origin = 0
        for index, step in enumerate(result.steps):
            spans = [(round(1e9 * t.start), round(1e9 * (t.start + t.seconds))) for t in step]
            length = spans[-1][1]
            events.append(place | _event(f"step {index}", origin, length))
            for timing, (start, end) in zip(step, spans, strict=True):
                work = {"bytes": timing.bytes, "multiply_adds": timing.multiply_adds}
                events.append(place | _event(timing.name, origin + start, end - start, **work))
            origin += length
    return {"traceEvents": events}


def _event(name: str, start: int, nanoseconds: int, **details: int) -> Record:
    return {"ph": "X", "name": name, "ts": start / 1e3, "dur": nanoseconds / 1e3, "args": details}
