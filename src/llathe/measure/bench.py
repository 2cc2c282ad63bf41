"""Prompt and decoding speed of one sequence, by llama-bench's method and under its field names."""

import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from statistics import fmean, stdev

from llathe.backends.program import Limits
from llathe.engine.state.pages import pages_for
from llathe.frozen import Frozen
from llathe.measure.demand import Demand
from llathe.measure.describe import format_bytes, format_count
from llathe.measure.rig import Rig, Setup
from llathe.measure.tables import Column, Record


class Workload(Frozen):
    """Time a prompt and then decoding, after `depth` positions that are already cached."""

    prompt: int
    generated: int
    depth: int = 0


SUITE = [
    *(Workload(512, 0), Workload(4096, 0), Workload(0, 128)),
    *(Workload(0, 32, depth) for depth in (4096, 8192, 16384, 32768)),
]


def bench(
    setup: Setup,
    workloads: Sequence[Workload],
    *,
    repetitions: int = 5,
    warm_up: bool = True,
    delay: float = 0,
    limits: Limits | None = None,
) -> Iterator[Record]:
    """One record for each workload, as soon as it is measured, with its shares of any `limits`."""
    backend = setup.open_backend()
    context = max(work.depth + work.prompt + work.generated for work in workloads)
    pages = pages_for(context, backend.page_size)
    with Rig(setup, backend, context, pages) as rig:
        filled = 0
        for work in workloads:
            # Timed runs write only past the depth, so what lies before it is filled once.
            tables = [range(pages)]
            rig.time(rig.prompts(tables, filled, work.depth - filled))
            filled = work.depth
            time.sleep(delay)
            if warm_up:
                _time(rig, tables, Workload(work.prompt, min(work.generated, 1), work.depth))
            samples = [_time(rig, tables, work) for _ in range(repetitions)]
            shares = _shares(rig.demand, work, fmean(samples) / 1e9, limits) if limits else {}
            yield rig.fields | _summarize(work, samples) | shares


def _time(rig: Rig, tables: list[range], work: Workload) -> int:
    prompt = rig.prompts(tables, work.depth, work.prompt)
    return rig.time(chain(prompt, rig.decodes(tables, work.depth + work.prompt, work.generated)))


def _summarize(work: Workload, samples: list[int]) -> Record:
    speeds = [1e9 * (work.prompt + work.generated) / sample for sample in samples]
    return {
        "n_prompt": work.prompt,
        "n_gen": work.generated,
        "n_depth": work.depth,
        "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "avg_ns": round(fmean(samples)),
        "stddev_ns": round(stdev(samples)) if len(samples) > 1 else 0,
        "avg_ts": fmean(speeds),
        "stddev_ts": stdev(speeds) if len(samples) > 1 else 0.0,
        "samples_ns": samples,
        "samples_ts": speeds,
    }


def _shares(demand: Demand, work: Workload, seconds: float, limits: Limits) -> Record:
    """Decoding against bandwidth, and prompts against the fastest arithmetic."""
    size = demand.decoding_bytes(work.depth + work.prompt, work.generated)
    products = demand.prompt_products(work.depth, work.prompt) if work.prompt else 0
    # A limit is never below what was achieved, whatever disturbed its measurement.
    bandwidth = max(limits.bytes, size / seconds)
    peak = max(*limits.multiply_adds.values(), products / seconds)
    return {
        "limit_gb_per_second": bandwidth / 1e9,
        "limit_gmac_per_second": peak / 1e9,
        "bandwidth_share": size / seconds / bandwidth,
        "arithmetic_share": products / seconds / peak,
    }


def label(record: Record) -> str:
    """Such as pp512, tg128 or pp16+tg4 @ d1024."""
    parts = {"pp": record["n_prompt"], "tg": record["n_gen"]}
    name = "+".join(f"{part}{count}" for part, count in parts.items() if count)
    return f"{name} @ d{record['n_depth']}" if record["n_depth"] else name


def _share_column(title: str, share: str, limit: str) -> Column:
    text = f"{{{share}:.0%}} of {{{limit}:.1f}}".format_map
    return Column(title, 16, lambda record: text(record) if record[share] else "")


SHARE_COLUMNS = [
    _share_column("GB/s", "bandwidth_share", "limit_gb_per_second"),
    _share_column("GMAC/s", "arithmetic_share", "limit_gmac_per_second"),
]


def columns(setups: Sequence[Setup]) -> list[Column]:
    """The table's columns. A setting has one if any setup departs from its default."""
    settings = {"batch": "n_batch", "ubatch": "n_ubatch", "kv": "type_k", "compute": "compute"}
    return [
        Column("model", -20, lambda record: record["model_type"]),
        Column("size", 11, lambda record: format_bytes(record["model_size"])),
        Column("params", 9, lambda record: format_count(record["model_n_params"])),
        Column("backend", -12, lambda record: record["backends"]),
        Column.of("threads", 7, "n_threads"),
        *(
            Column.of(field, 8, field)
            for name, field in settings.items()
            if any(getattr(setup, name) != getattr(Setup, name) for setup in setups)
        ),
        Column("test", 16, label),
        Column("t/s", 18, "{0[avg_ts]:.2f} ± {0[stddev_ts]:.2f}".format),
    ]
