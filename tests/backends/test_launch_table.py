"""Item counts that a step computes for itself, and kernels with many arguments."""

from contextlib import closing

import numpy as np
import pytest

from llathe.backends.cpu.calls import Call
from llathe.backends.cpu.launchers import ByRow
from llathe.backends.cpu.pool import ThreadPool
from llathe.backends.cpu.step import Step
from llathe.backends.cpu.table import LaunchTable
from llathe.graph import Batch, Span
from llathe.jit import Pointer, Value, Work, address_of, i64, kernel, select_tier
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
        LaunchTable(calls[1:], result, ROWS, int)
    table, out = LaunchTable(calls, result, ROWS, int), np.zeros(ROWS, np.int64)
    step = Step(Batch.of([Span([0] * ROWS, 0, [0])]), threads, partials=0)
    with closing(ThreadPool(TIER, threads)) as pool:
        pool.run(table.for_step(step, address_of(out)))
    assert out.tolist() == [10**6 + 2**13 - 1] * done + [10**6] * (ROWS - done)
