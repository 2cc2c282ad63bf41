"""Attention and the row operators against the reference back end."""

import numpy as np
import pytest
from support.graphs import (
    BACKENDS,
    EVERY_TIER,
    TARGETS,
    compile_graph,
    evaluate,
    rotary,
    run_in_chunks,
    table,
)

from llathe.graph import Attention, Batch, Embed, Graph, Norm, Rotary, SoftCap, Span

LENGTH = 300
SIZES = [127, 1, 1, 2, 124, 3, 41, 1]


def attention(heads=6, kv_heads=2, head_size=64, size=1.0, **options):
    rng = np.random.default_rng(0)
    widths = (n * head_size for n in (heads, kv_heads, kv_heads))
    inputs = (table(size * rng.standard_normal((LENGTH, width))) for width in widths)
    return Attention(*inputs, head_size, head_size**-0.5, **options)


def check(node, tolerance, **settings):
    """Right, and the same bits whether pages are merged as they go or by many threads."""
    tokens = range(LENGTH)
    whole = evaluate(node, tokens, threads=1, **settings)
    want = evaluate(node, tokens, "reference", kv=settings.get("kv", "f16"))
    np.testing.assert_allclose(whole, want, atol=tolerance)
    np.testing.assert_array_equal(evaluate(node, tokens, sizes=SIZES, threads=3, **settings), whole)


def case(tier, value, *, slow, id):
    """A software adapter takes seconds to compile each shape of attention."""
    marks = pytest.mark.exhaustive if slow and "gpu" in tier else ()
    return pytest.param(tier, value, marks=marks, id=f"{tier}-{id}")


@pytest.mark.parametrize(
    ("tier", "kv"),
    [
        case(tier, kv, slow=(tier, kv) != ("gpu", "f16"), id=kv)
        for tier in TARGETS
        for kv in ("f16", "bf16", "q8_0", "f32")
    ],
)
def test_every_cache_type(tier, kv):
    # Without a rotation both back ends round the same numbers into the cache.
    check(attention(head_size=80), 5e-6, tier=tier, kv=kv)


SHAPES = [
    {"heads": 2, "head_size": 128, "rotary": rotary(64)},
    {"heads": 2, "head_size": 96, "rotary": rotary(24, interleaved=False)},
    {"heads": 2, "kv_heads": 1, "head_size": 256},
    {"heads": 4, "head_size": 64},
    {"heads": 7, "kv_heads": 1, "head_size": 20, "rotary": rotary(10, interleaved=False)},
    {"heads": 50, "kv_heads": 1, "head_size": 6, "rotary": Rotary((0.3,), True, 1.2)},
    {"head_size": 16, "soft_cap": 1.5},
    *({"head_size": 16, "window": window} for window in (1, 5, 127, 128, 129, 10**20)),
]


@pytest.mark.parametrize(
    ("tier", "shape"),
    [
        case(tier, shape, slow=shape["head_size"] in (6, 64, 96, 128, 256), id=name)
        for tier in BACKENDS
        for shape in SHAPES
        for name in [",".join(f"{k}={v}" for k, v in shape.items() if k != "rotary")]
    ],
)
def test_shapes_rotations_and_windows(tier, shape):
    check(attention(**shape), 1e-5, kv="f32", tier=tier)


@pytest.mark.parametrize("group", [2, 5, 7])
@pytest.mark.parametrize(
    "tier", [x for x in EVERY_TIER if x.partition(":")[0] in ("avx2", "avx512")]
)
def test_every_number_of_queries_in_a_task(tier, group):
    """Only the heights of tile that a group can give are compiled."""
    node, sizes = attention(group, 1, 16), range(1, 20)
    tokens = range(sum(sizes))
    got = evaluate(node, tokens, sizes=sizes, kv="f32", tier=tier)
    np.testing.assert_allclose(got, evaluate(node, tokens, "reference", kv="f32"), atol=1e-5)


@pytest.mark.parametrize("tier", BACKENDS)
def test_scores_and_values_beyond_half_floats_stay_finite(tier):
    node = attention(head_size=80, size=4e4)
    check(node, 1e-2, tier=tier)
    assert abs(evaluate(node, range(LENGTH), tier=tier)).max() == 65504


@pytest.mark.parametrize("tier", BACKENDS)
def test_what_a_page_held_before_cannot_leak(tier):
    values = np.random.default_rng(0).standard_normal((LENGTH, 16))
    values[-1] = np.nan
    x = table(values)
    with compile_graph(Graph.of(Attention(x, x, x, 16, 0.25)), tier=tier) as program:
        clean = run_in_chunks(program, range(140), [133, 7])
        assert np.isnan(run_in_chunks(program, [LENGTH - 1] * 256)).all()
        np.testing.assert_array_equal(run_in_chunks(program, range(140), [133, 7]), clean)


@pytest.mark.parametrize("kv", ["f16", "bf16", "q8_0", "f32"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("tier", BACKENDS)
def test_a_value_that_is_not_finite_reaches_later_tokens_only(tier, kv, poison):
    node = attention(head_size=80)
    clean = evaluate(node, range(9), kv=kv, tier=tier)
    node.values.table.floats()[5, 3] = poison
    spoiled = evaluate(node, range(9), kv=kv, tier=tier)
    np.testing.assert_array_equal(spoiled[:5], clean[:5])
    assert np.isnan(spoiled[5:, :240]).all()


@pytest.mark.parametrize(("device", "tier"), [("reference", None), *(("cpu", t) for t in BACKENDS)])
def test_pages_are_copied_before_the_step(device, tier):
    with compile_graph(Graph.of(attention(head_size=80)), device, tier=tier) as program:
        want = run_in_chunks(program, range(10))[-1:]
        got = program.run(Batch.of([Span([9], 9, [7])], copies=[(0, 3), (3, 7)]))
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("tier", TARGETS)
@pytest.mark.parametrize(("width", "size"), [(7, 7), (100, 100), (240, 80)])
@pytest.mark.parametrize("centered", [False, True])
def test_norms_sums_and_caps(tier, width, size, centered):
    rng = np.random.default_rng(0)
    x = table(3 + rng.standard_normal((5, width)) * [[1], [1e6], [0], [1], [9]])
    weight, bias = rng.standard_normal((2, size), np.float32)
    positions = Embed(table(rng.standard_normal((5, width))).table, index="position")
    node = SoftCap(Norm(x, weight, 1e-5, bias if centered else None, centered) + positions, 3.0)
    want = evaluate(node, [4, 3, 2, 1, 0], "reference")
    np.testing.assert_allclose(evaluate(node, [4, 3, 2, 1, 0], tier=tier), want, atol=3e-6)


@pytest.mark.parametrize("tier", BACKENDS)
@pytest.mark.parametrize("huge", [3.4e38, -3.4e38])
def test_a_value_that_would_round_to_infinity_cannot_leak_from_a_page(tier, huge):
    x, values = table(np.ones((2, 16))), table([[1] * 16, [huge] * 16])
    with compile_graph(
        Graph.of(Attention(x, x, values, 16, 0.25)), tier=tier, kv="bf16"
    ) as program:
        first, second = run_in_chunks(program, [0, 1])
        np.testing.assert_array_equal(first, 1)
        np.testing.assert_allclose(second, huge / 2, rtol=2**-7)
        np.testing.assert_array_equal(run_in_chunks(program, [0]), np.ones((1, 16)))
