"""Phases, the pool's claims, and item counts that a step computes for itself."""

from contextlib import closing

import numpy as np
import pytest

from llathe.backends.cpu import pool as pools
from llathe.backends.cpu.calls import Call, Launch
from llathe.backends.cpu.kernels.worker import Column
from llathe.backends.cpu.launchers import ByRow
from llathe.backends.cpu.phases import in_phases
from llathe.backends.cpu.pool import ThreadPool
from llathe.backends.cpu.step import Step
from llathe.backends.cpu.table import LaunchTable, row_of, table_width
from llathe.graph import Batch, Span
from llathe.jit import Atomic, Pointer, Value, Work, address_of, i64, kernel, select_tier
from llathe.plan import Buffer

TIER, ROWS = select_tier()[0], 50


@kernel
def write_count(work: Work, count: Value, out: Pointer) -> None:
    for item in work.items():
        out.view(i64)[item].store(count)


@kernel
def add_up(
    work: Work, a: Value, b: Value, c: Value, d: Value, e: Value, f: Value, g: Value, h: Value,
    i: Value, j: Value, k: Value, m: Value, n: Value, out: Pointer,
) -> None:  # fmt: skip
    for item in work.items():
        place = out.view(i64)[item]
        place.store(place.load() + a + b + c + d + e + f + g + h + i + j + k + m + n)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("count", "done"), [(17, 17), (0, 0), (ROWS + 9, ROWS), (-4, 0)])
def test_a_call_runs_as_many_items_as_an_earlier_one_says_within_its_bound(threads, count, done):
    counts, result = Buffer("tokens", 2), Buffer("tokens", 2)
    terms = {name: 2**bit for bit, name in enumerate("abcdefghijkmn")}
    counting, adding = (ByRow(each.specialize(TIER), "tokens") for each in (write_count, add_up))
    calls = [
        Call("count", counting, {"count": count, "out": counts}),
        Call("counted", adding, terms | {"out": result}, item_count=counts),
        Call("all", adding, {"a": 10**6, "out": result}),
    ]
    with pytest.raises(ValueError, match="no earlier call writes the item count of counted"):
        LaunchTable(in_phases(calls[1:]), result, ROWS, int)
    table, out = LaunchTable(in_phases(calls), result, ROWS, int), np.zeros(ROWS, np.int64)
    step = Step(Batch.of([Span([0] * ROWS, 0, [0])]), threads, partials=0)
    with closing(ThreadPool(TIER, threads)) as pool:
        pool.run(table.for_step(step, address_of(out)))
    assert out.tolist() == [10**6 + 2**13 - 1] * done + [10**6] * (ROWS - done)


def test_a_call_moves_up_to_the_first_phase_that_its_buffers_allow():
    x, first, second, q, v, total = (Buffer("tokens", 2) for _ in range(6))
    launcher = ByRow(add_up.specialize(TIER), "tokens")
    uses = {
        "prepare": {"a": x, "out": first},
        "q": {"a": first, "out": q},
        "prepare again": {"a": x, "out": second},
        "v": {"a": second, "out": v},
        "overwrite": {"out": first},
        "add": {"a": q, "b": v, "out": total},
    }
    phases = in_phases([Call(name, launcher, arguments) for name, arguments in uses.items()])
    names = [[call.name for call in phase] for phase in phases]
    assert names == [["prepare", "prepare again"], ["q", "v"], ["overwrite", "add"]]


@kernel
def take_number(work: Work, counter: Pointer, out: Pointer) -> None:
    for item in work.items():
        out.view(i64)[item].store(Atomic(counter).add(1))


@pytest.mark.parametrize(("threads", "spins"), [(2, 0), (3, 100), (9, 0), (20, 100)])
def test_every_item_runs_once_and_within_its_phase(monkeypatch, threads, spins):
    """Threads that never spin sleep at every phase, and over eight are in several teams."""
    monkeypatch.setattr(pools, "SPINS", spins)
    monkeypatch.setattr(pools, "CROWDED_SPINS", spins)
    rng, variant = np.random.default_rng(threads), take_number.specialize(TIER)
    with closing(ThreadPool(TIER, threads)) as pool:
        for _ in range(40):
            sizes, ends = rng.choice([0, 1, 1, 2, 7, 21, 500], 30), rng.integers(2, size=30)
            counter, numbers = np.zeros(1, np.int64), np.zeros((30, 500), np.int64)
            arguments = ({"counter": address_of(counter), "out": address_of(x)} for x in numbers)
            launches = map(Launch, [variant] * 30, sizes, arguments, rng.choice([1, 3, 999], 30))
            table = np.array([row_of(each, table_width([take_number])) for each in launches])
            table[:, Column.ENDS_PHASE] = ends
            pool.run(table)
            taken = 0
            for phase in np.split(np.arange(30), np.flatnonzero(ends) + 1):
                own = sorted(n for row in phase for n in numbers[row, : sizes[row]])
                assert own == list(range(taken + 1, taken + sizes[phase].sum() + 1))
                taken += len(own)
            assert counter[0] == taken
