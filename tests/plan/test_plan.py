"""Fusion, the reuse of buffers, attention's tiles and costs, apart from any back end."""

from random import Random

import numpy as np
import pytest
from support.graphs import random_tensor, table, transformer

from llathe.formats.tensor import F16, F32, Q8_0
from llathe.graph import (
    Cache,
    Cost,
    GatedLinear,
    Graph,
    Linear,
    Node,
    Norm,
    Recurrent,
    SoftCap,
    SpanRows,
)
from llathe.plan import AttentionShape, Buffer, plan, query_tiles, share_buffers

X = table(np.ones((3, 32)))


def weights(type=F32):
    return random_tensor(np.random.default_rng(0), type, 32, 32)


def outline(node):
    """Each stage's operator, with `n` for a fused norm and `+` for a fused residual."""
    return " ".join(
        "n" * bool(stage.norm) + type(stage.node).__name__ + "+" * ("residual" in stage.inputs)
        for stage in plan(node if isinstance(node, Graph) else Graph.of(node))
    )


def test_a_llama_layer_is_seven_stages_and_its_last_rows_are_selected_early():
    assert outline(transformer(F16)) == (
        "Embed nLinear nLinear nLinear Attention Linear+ nGatedLinear Linear+"
        " SelectRows nLinear nLinear nLinear Attention SelectRows Linear+ nGatedLinear Linear+"
        " nLinear"
    )


def test_nothing_is_fused_that_has_another_user():
    norm = Norm(X, np.ones(32, np.float32), 1e-5)
    y = Linear(norm, weights())
    assert outline(y + y + norm) == "Embed SelectRows Norm Linear Add Add"


def test_matmuls_of_one_input_are_neighbours():
    first, second = (SoftCap(Linear(X, weights()), 1.0) for _ in range(2))
    assert outline(first + second) == "Embed SelectRows Linear Linear SoftCap SoftCap Add"


def test_a_gate_of_another_type_is_a_matmul_of_its_own():
    node = GatedLinear(X, weights(F16), weights(Q8_0), "silu")
    assert outline(node) == "Embed SelectRows Linear Linear Multiply"


class RunningSum(Node):
    x: Node

    mixes_rows = True
    state = Recurrent((32,))


def test_a_new_operator_is_planned_from_what_it_declares():
    graph = Graph.of(Linear(RunningSum(Linear(X, weights())), weights()))
    assert outline(graph) == "Embed Linear RunningSum SelectRows Linear"
    assert [stage.out.rows for stage in plan(graph)] == ["tokens"] * 3 + ["outputs"] * 2
    assert graph.slot_bytes == 4 * 32


@pytest.mark.parametrize("seed", range(20))
def test_buffers_share_memory_as_much_as_their_lifetimes_allow(seed):
    random = Random(seed)
    buffers = [Buffer("tokens", random.choice([1, 2])) for _ in range(30)]
    uses = [random.sample(buffers[n : n + 6], 2) for n in range(25)]
    owners = share_buffers(uses, lambda buffer: buffer.width)
    alive = [
        [x for x in owners if any(x in u for u in uses[: n + 1]) and any(x in u for u in uses[n:])]
        for n in range(len(uses))
    ]
    assert all(len({owners[x] for x in living}) == len(living) for living in alive)
    assert all(x.width == owner.width for x, owner in owners.items())
    most = (max(sum(x.width == width for x in living) for living in alive) for width in (1, 2))
    assert len(set(owners.values())) == sum(most)


@pytest.mark.parametrize("seed", range(50))
def test_tiles_and_costs_agree_with_the_mask(seed):
    random = Random(seed)
    group, window, height = (random.randint(1, most) for most in (3, 20, 7))
    span = SpanRows(0, random.randint(1, 12), random.randint(0, 30), 0)
    seen = [
        range(max(0, position + 1 - window), position + 1)
        for position in range(span.position, span.position + span.length)
    ]
    tiles = query_tiles([span], AttentionShape(1, group, 8, window, Cache.WINDOW), height, 4)
    queries = [range(tile.first_query, tile.first_query + tile.queries) for tile in tiles]
    assert [query for each in queries for query in each] == list(range(span.length * group))
    for tile, own in zip(tiles, queries, strict=True):
        pages = {key // 4 for query in own for key in seen[query // group]}
        assert pages == set(range(tile.first_page, tile.first_page + tile.page_count))
    cost = Cost(1000, 100, elements_per_key=3, multiply_adds_per_key=5, window=window)
    assert cost.bytes([span], 2) == 1000 + 6 * len(set().union(*seen))
    assert cost.multiply_adds(2, [span]) == 200 + 5 * sum(map(len, seen))
