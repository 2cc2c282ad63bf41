"""Matmuls and embeddings of every weight type, against gguf's dequantizers and NumPy."""

import os

import numpy as np
import pytest
from support.graphs import (
    BACKENDS,
    DEFAULT_TIER,
    EVERY_TIER,
    TARGETS,
    compile_graph,
    evaluate,
    random_tensor,
    run_in_chunks,
    table,
)

from llathe.formats.tensor import (
    BF16,
    CODEBOOK_TYPES,
    F16,
    F32,
    IQ1_M,
    IQ3_S,
    IQ4_XS,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_0,
    Q6_K,
    Q8_0,
    TYPES,
    Tensor,
)
from llathe.graph import Embed, GatedLinear, Graph, Linear


def name(value):
    return getattr(value, "name", None)


def exact_inputs(rng, rows, columns):
    """Inputs that 8 bits and BF16 both hold exactly, so that rounding cannot hide a mistake."""
    codes = rng.integers(-127, 128, (rows, columns))
    codes[:, ::32] = 127
    codes[0], codes[1] = 127, -127
    return codes * 2.0 ** rng.integers(-12, 12, (rows, columns // 256)).repeat(256, 1)


def assert_close(got, x, weight, bound):
    """Within `bound` of the sum of the products' sizes, which is what rounding scales with."""
    w = weight.floats().astype(float)
    assert (abs(got - x @ w.T) <= bound * (abs(x) @ abs(w).T)).all()


LOOKED_UP = (*CODEBOOK_TYPES, MXFP4)
# No matmul of the GPU's uses its optional features, but each has two kinds of arithmetic.
ROUNDING = [*BACKENDS, *["gpu-int8"] * ("gpu" in BACKENDS)]
CASES = [(type, tier) for type in TYPES for tier in TARGETS if tier != "gpu-plain"]
CASES += [(type, "gpu-int8") for type in TYPES if type.quantized and "gpu" in BACKENDS]
# Other targets compile slowly. These have short blocks, and parts with and without minima.
USUAL = (F16, Q4_0, Q8_0, Q4_K, Q6_K)
CASES = [
    pytest.param(type, tier, marks=pytest.mark.exhaustive if slow else ())
    for type, tier in CASES
    if type not in LOOKED_UP
    for slow in [tier != DEFAULT_TIER and type not in USUAL]
]
# Codebook types take seconds to compile. These have entries of four and eight weights, which are
# permuted or loaded, with and without signs. Embeddings check each type's bits.
CASES += [
    pytest.param(type, tier, marks=() if quick else pytest.mark.exhaustive)
    for type in LOOKED_UP
    for tier in dict.fromkeys([*ROUNDING, *TARGETS])
    if tier != "gpu-plain"
    for quick in [type in (MXFP4, IQ3_S, IQ1_M) and tier == DEFAULT_TIER]
]
# One type for each arithmetic of every other tier. `make test-tiers` has the rest.
SAMPLES = {
    "amx": (BF16, Q8_0, Q4_K),
    "avx512": (BF16, IQ4_XS),
    "avx512-bw": (Q4_0, F16),
    "neon-i8mm": (Q6_K,),
    "neon-dotprod": (Q4_0, F16),
    "neon": (Q8_0,),
}
if "LLATHE_ISA" not in os.environ:
    others = [tier for tier in EVERY_TIER if tier not in TARGETS]
    CASES += [(type, tier) for tier in others for type in SAMPLES.get(tier.split(":")[0], (Q4_0,))]


@pytest.mark.parametrize(("type", "tier"), CASES, ids=name)
@pytest.mark.parametrize("fill", [None, 0xFF, 0x7F, 0x80, 0x00], ids=str)
def test_every_type_with_random_and_extreme_codes(type, tier, fill):
    rng = np.random.default_rng(1)
    count = 40  # Long tiles start at 32 tokens, and the GPU's at 33.
    x, weight = exact_inputs(rng, count, 512), random_tensor(rng, type, 70, 512, fill=fill)
    node = Linear(table(x), weight)
    together = evaluate(node, range(count), tier=tier)
    # Rounding to 16-bit activations moves a value by at most 2**-16 of its block's largest.
    assert_close(together, x, weight, 1e-5)
    # A lone thread claims several pairs of panels at once, which one token may take together.
    apart = evaluate(node, range(20), sizes=[1, 18, 1], threads=1, tier=tier)
    np.testing.assert_array_equal(apart, together[:20])


def test_every_exponent_of_mxfp4():
    """The two subnormal scales count as zero. Levels of 1 and -1 keep the largest finite."""
    blocks = np.full((256, MXFP4.block_bytes), 0x91, np.uint8)
    blocks[:, 0] = range(256)
    weight = Tensor.from_bytes("t", MXFP4, (256, 32), blocks)
    got = evaluate(Embed(weight), range(256))
    np.testing.assert_array_equal(got[2:], weight.floats()[2:])
    assert not got[:2].any()


@pytest.mark.parametrize("tier", BACKENDS)
@pytest.mark.parametrize("type", LOOKED_UP, ids=name)
def test_a_looked_up_type_is_read_as_gguf_reads_it(type, tier):
    """There are enough blocks to meet every entry of the largest codebook."""
    weight = random_tensor(np.random.default_rng(6), type, 500, 512)
    np.testing.assert_array_equal(evaluate(Embed(weight), range(500), tier=tier), weight.floats())


@pytest.mark.parametrize(
    "type",
    [
        pytest.param(type, marks=[pytest.mark.exhaustive] * (type in LOOKED_UP or slow))
        for type in TYPES
        if type.quantized
        for slow in [type.block_size > 32 and type not in (Q4_K, Q6_K)]
    ],
    ids=name,
)
def test_f32_compute_never_rounds_activations(type):
    rng = np.random.default_rng(2)
    x = rng.standard_normal((9, 256), np.float32)
    weight = random_tensor(rng, type, 33, 256)
    got = evaluate(Linear(table(x), weight), [*range(9), 0], sizes=[9, 1], compute="f32")
    assert_close(got[:9], x, weight, 1e-6)
    np.testing.assert_array_equal(got[9], got[0])


@pytest.mark.parametrize(
    ("tier", "type"),
    [
        pytest.param(tier, type, marks=[pytest.mark.exhaustive] * (tier == "gpu" and type != Q4_0))
        for tier in BACKENDS
        for type in (Q4_0, Q4_K, Q8_0, BF16)
    ],
    ids=name,
)
def test_every_token_count_gives_the_same_bits(tier, type):
    rng = np.random.default_rng(3)
    x, weight = rng.standard_normal((400, 512), np.float32), random_tensor(rng, type, 300, 512)
    with compile_graph(Graph.of(Linear(table(x), weight)), threads=3, tier=tier) as program:
        whole = run_in_chunks(program, range(400))
        assert_close(whole, x, weight, 3e-3)
        for count in [*range(1, 20), 31, 32, 33, 48, 49, 191, 192, 193, 383, 385]:
            np.testing.assert_array_equal(run_in_chunks(program, range(count)), whole[:count])


@pytest.mark.parametrize("type", [Q4_0, F32], ids=name)
@pytest.mark.parametrize("tier", ROUNDING)
def test_long_rows_that_do_not_divide_evenly(tier, type):
    """A GPU takes these 65 runs in rounds of 16 or 32, or two at a time: one is always left."""
    rng = np.random.default_rng(9)
    x, weight = exact_inputs(rng, 40, 2304)[:, :2080], random_tensor(rng, type, 33, 2080)
    node = Linear(table(x), weight)
    together = evaluate(node, range(40), tier=tier)
    assert_close(together, x, weight, 1e-5)
    np.testing.assert_array_equal(evaluate(node, range(5), sizes=[1, 4], tier=tier), together[:5])


@pytest.mark.parametrize("tier", TARGETS)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (31, 33), (33, 31), (65, 352)])
def test_awkward_shapes_with_bias_activation_and_residual(tier, rows, columns):
    rng = np.random.default_rng(4)
    x, residual = (table(rng.standard_normal((49, width))) for width in (columns, rows))
    bias = rng.standard_normal(rows, np.float32)
    node = residual + Linear(x, random_tensor(rng, F32, rows, columns), bias, "gelu")
    got = evaluate(node, range(49), sizes=[1, 8, 40], tier=tier)
    np.testing.assert_allclose(got, evaluate(node, range(49), "reference"), atol=1e-5)


@pytest.mark.parametrize("gated", [False, True])
def test_one_token_meets_two_pairs_of_panels_with_the_same_bits(gated):
    """On AVX2. A thread claims 7, 3, 2 and 1 of these 13 pairs, so some are left over."""
    rng, rows = np.random.default_rng(10), 200 if gated else 400
    x, residual = (table(rng.standard_normal((9, width))) for width in (512, rows))
    first, second = (random_tensor(rng, Q8_0, rows, 512) for _ in range(2))
    if gated:
        node = GatedLinear(x, first, second, "silu")
    else:
        node = residual + Linear(x, first, rng.standard_normal(rows, np.float32))
    tier = next(tier for tier in EVERY_TIER if tier.startswith("avx2"))
    with compile_graph(Graph.of(node), threads=1, tier=tier) as program:
        together, apart = (run_in_chunks(program, range(9), sizes) for sizes in ([9], [1] * 9))
    np.testing.assert_allclose(together, evaluate(node, range(9), "reference"), atol=1e-3)
    np.testing.assert_array_equal(apart, together)


@pytest.mark.parametrize(("gate", "up"), [(F16, F16), (Q8_0, Q8_0), (F16, Q8_0)], ids=name)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize("tier", BACKENDS)
def test_gated(tier, gate, up, activation):
    rng = np.random.default_rng(5)
    x = rng.integers(-127, 128, (9, 512)) / 64
    x[:, ::32] = 127 / 64
    weights = (random_tensor(rng, type, 75, 512) for type in (gate, up))
    node = GatedLinear(table(x), *weights, activation)
    want = evaluate(node, range(9), "reference")
    np.testing.assert_allclose(evaluate(node, range(9), sizes=[1, 8], tier=tier), want, atol=5e-4)


@pytest.mark.parametrize("type", [F16, BF16, Q4_0, Q5_0, Q6_K, IQ4_XS], ids=name)
@pytest.mark.parametrize("tier", BACKENDS)
def test_embeddings_come_back_out_of_the_packed_matrix(tier, type):
    weight = random_tensor(np.random.default_rng(6), type, 45, 512)
    got = evaluate(Embed(weight, scale=2.0), range(45), tier=tier)
    np.testing.assert_allclose(got, 2 * weight.floats(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("tier", BACKENDS)
def test_a_matrix_larger_than_a_chunk_is_packed_whole(tier):
    values = np.random.default_rng(7).standard_normal((1100, 520), np.float32)
    np.testing.assert_array_equal(
        evaluate(Embed(Tensor.from_floats("t", values)), range(1100), tier=tier), values
    )


@pytest.mark.parametrize("type", [Q4_0, Q8_0, Q4_K], ids=name)
@pytest.mark.parametrize("tier", ROUNDING)
def test_activations_far_outside_half_floats_and_not_finite(tier, type):
    rng = np.random.default_rng(8)
    x = rng.standard_normal((6, 512), np.float32) * np.float32(
        [[1e20], [1e-20], [0], [1], [1], [1]]
    )
    x[3, 7], x[4, 300] = np.nan, np.inf
    weight = random_tensor(rng, type, 40, 512)
    got = evaluate(Linear(table(x), weight), range(6), tier=tier)
    assert_close(got[[0, 1, 2, 5]], x[[0, 1, 2, 5]], weight, 3e-3)
    assert not np.isfinite(got[3:5]).any()
