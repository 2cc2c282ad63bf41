"""What the benchmarks run and how they count it. Nothing here depends on a speed."""

import statistics

import pytest
from support.tiny import tiny_weights, write_tiny_gguf

from llathe.backends.reference.program import PAGE_SIZE, ReferenceProgram
from llathe.measure import batched_bench, bench
from llathe.measure.rig import Setup


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    path = write_tiny_gguf(tmp_path_factory.mktemp("bench") / "tiny.gguf", type="Q8_0")
    return Setup(str(path), ubatch=8, device="reference")


@pytest.fixture
def batches(monkeypatch):
    seen, run = [], ReferenceProgram.run
    monkeypatch.setattr(ReferenceProgram, "run", lambda self, b: seen.append(b) or run(self, b))
    return seen


def shapes(batches):
    """(first position, tokens, rows of logits) of each step."""
    return [(batch.positions[0], len(batch.tokens), len(batch.outputs)) for batch in batches]


def test_the_depth_is_filled_once_and_a_prompt_asks_for_its_last_row(setup, batches):
    workloads = [bench.Workload(10, 0, depth=9), bench.Workload(0, 2, depth=9)]
    list(bench.bench(setup, workloads, repetitions=2))
    depth, prompt = [(0, 8, 0), (8, 1, 1)], [(9, 8, 0), (17, 2, 1)]
    decoding = [(9, 1, 1), (10, 1, 1)]
    assert shapes(batches) == depth + 3 * prompt + decoding[:1] + 2 * decoding


def test_a_depth_that_was_written_over_is_filled_again(setup, batches):
    workloads = [bench.Workload(0, 1, depth) for depth in (6, 2, 6)]
    list(bench.bench(setup, workloads, repetitions=1, warm_up=False))
    assert shapes(batches) == [(0, 6, 1), (6, 1, 1), (2, 1, 1), (2, 4, 1), (6, 1, 1)]


def test_a_record_adds_up(setup):
    (record,) = bench.bench(setup, [bench.Workload(5, 2, 3)], repetitions=3)
    speeds = [7e9 / sample for sample in record["samples_ns"]]
    assert len(speeds) == 3
    assert record["avg_ts"] == pytest.approx(statistics.mean(speeds))
    assert record["stddev_ts"] == pytest.approx(statistics.stdev(speeds))
    assert record["model_n_params"] == sum(x.size for x in tiny_weights().values())
    assert (record["model_type"], bench.label(record)) == ("llama Q8_0", "pp5+tg2 @ d3")


def test_sequences_share_steps_but_not_pages(setup, batches):
    (record,) = batched_bench.batched_bench(setup, [batched_bench.Workload(5, 2, 3)])
    prompts, decoding = [(0, 8, 1), (3, 7, 2)], [(5, 3, 3), (6, 3, 3)]
    assert shapes(batches) == prompts + decoding[:1] + prompts + decoding
    assert batches[-1].pages.tolist() == [0, 1, 2]
    assert record["n_kv"] == 21
    assert record["speed_pp"] == pytest.approx(15 / record["t_pp"])
    assert record["speed_tg"] == pytest.approx(6 / record["t_tg"])


def test_a_shared_prompt_runs_once_and_its_last_page_is_copied(setup, batches):
    work = batched_bench.Workload(PAGE_SIZE + 3, 1, 3, shared=True)
    (record,) = batched_bench.batched_bench(setup, [work])
    assert batches[-2].copies.tolist() == [[1, 2], [1, 3]]
    assert batches[-1].pages.tolist() == [0, 1, 0, 2, 0, 3]
    assert record["n_kv"] == PAGE_SIZE + 6
    assert record["speed_pp"] == pytest.approx((PAGE_SIZE + 3) / record["t_pp"])
