"""What many cores need: enough items, bounded scratch, and weights on every NUMA node."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.graphs import compile_graph, transformer

from llathe.backends import Settings
from llathe.backends.cpu import numa
from llathe.backends.cpu.lowering import Lowering
from llathe.backends.cpu.memory import reserve
from llathe.backends.cpu.step import PARTIAL_BYTES, Step
from llathe.formats.tensor import F32, Q4_K, Tensor
from llathe.graph import Attention, Batch, Embed, GatedLinear, Graph, Linear, Span
from llathe.jit import TIERS, address_of, find_tier


def launches(span, threads, tier="avx2"):
    """For a layer of a 7B model's width with a single KV head. No weight is read."""

    def weight(name, rows, columns):
        return Tensor(name, Q4_K, (rows, columns), None)

    x = Embed(weight("embeddings", 10, 4096))
    q, k, v = (
        Linear(x, weight(n, rows, 4096)) for n, rows in zip("qkv", (4096, 128, 128), strict=True)
    )
    x = Linear(Attention(q, k, v, 128, 1.0), weight("o", 4096, 4096))
    x = GatedLinear(x, weight("gate", 11008, 4096), weight("up", 11008, 4096), "silu")
    graph = Graph.of(Linear(x, weight("down", 4096, 11008)))
    step = Step(Batch.of([span]), threads, partials=0)
    calls = Lowering(graph, Settings(2**20, 1), find_tier(tier)).calls
    return {call.name: call.launcher.launch(step) for call in calls}


@pytest.mark.parametrize("tier", [tier.name for tier in TIERS])
def test_decoding_has_work_for_64_threads(tier):
    found = launches(Span([0], 8192, range(65)), 64, tier)
    assert min(found[name].items for name in ("q", "attention", "o", "gate_up", "down")) >= 64


@pytest.mark.parametrize("tokens", [1, 7, 512])
@pytest.mark.parametrize("depth", [2**10, 2**14, 2**19])
def test_attention_scratch_is_bounded_at_any_depth(tokens, depth):
    attend = launches(Span([0] * tokens, depth, range(depth // 128 + 5)), threads=64)["attention"]
    if attend.arguments["split_pages"]:
        assert attend.items * attend.arguments["split_rows"] * (128 + 16) * 4 <= PARTIAL_BYTES
    else:
        assert attend.items == tokens


def test_nodes_are_those_of_the_allowed_processors(tmp_path):
    for processor, node in enumerate([0, 0, 1, 12]):
        (tmp_path / "cpu" / f"cpu{processor}" / f"node{node}").mkdir(parents=True)
    assert numa.nodes_of({0, 1}, tmp_path) == {0}
    assert numa.nodes_of({1, 3, 99}, tmp_path) == {0, 12}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the call")
@pytest.mark.parametrize(
    ("nodes", "default_policy", "calls"), [({0, 1}, True, 2), ({1}, True, 0), ({0, 1}, False, 0)]
)
def test_weights_and_cache_are_interleaved_before_they_are_touched(
    monkeypatch, nodes, default_policy, calls
):
    seen = []
    monkeypatch.setattr(numa, "nodes_of", lambda _: nodes)
    monkeypatch.setattr(numa, "_has_default_policy", lambda: default_policy)
    monkeypatch.setattr(numa, "interleave", lambda memory, on: seen.append((memory.any(), on)))
    compile_graph(transformer(F32), pages=2).close()
    assert seen == [(False, nodes)] * calls


def test_the_system_takes_the_interleaving_policy():
    memory, maps = reserve(2**22, "a test"), Path("/proc/self/numa_maps")
    if not maps.exists() or not numa.interleave(memory, {0}):
        pytest.skip("this system does not allow NUMA policies")
    assert re.search(f"^{address_of(memory):x} interleave:0", maps.read_text(), re.MULTILINE)
    assert not np.any(memory)
