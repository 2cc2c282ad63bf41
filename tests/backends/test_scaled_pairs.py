"""`compute="int8"` for full-range codes, on tiers whose byte multiplies could saturate."""

import numpy as np
import pytest
from support.graphs import EVERY_TIER, evaluate, random_tensor, table

from llathe.backends.cpu.kernels.arithmetic import ScaledVpmaddubsw, Vpmaddwd, choose_arithmetic
from llathe.backends.cpu.kernels.blockwise import blockwise
from llathe.backends.cpu.kernels.rows import prepare
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.formats.tensor import IQ4_NL, Q8_0
from llathe.graph import Linear
from llathe.jit import find_tier

AVX2, AVX512 = (tier for name in ("avx2", "avx512-bw") for tier in EVERY_TIER if name in tier)


def inputs(rows):
    """Heavy tails, and then the pairs that come nearest to each limit."""
    x = np.random.default_rng(0).standard_t(2, (rows, 512)).astype(np.float32)
    x[:5] = np.tile([[1, 1], [-1, -1], [1, -1], [63.5, 63.5], [0, 0]], 256)
    x[5], x[6], x[7] = abs(x[5]), x[6] * 1e20, x[7] * 1e-20
    return x


def test_only_those_who_ask_get_it():
    kinds = [
        type(choose_arithmetic(find_tier("avx2"), LAYOUTS["Q8_0"], x)) for x in ("auto", "int8")
    ]
    assert kinds == [Vpmaddwd, ScaledVpmaddubsw]


@pytest.mark.parametrize("size", [16, 32, 256])
def test_no_sum_can_overflow_and_values_are_nearer_than_in_plain_bytes(size):
    x, form = inputs(200), ScaledVpmaddubsw(blockwise(8, size, 0)).activations
    blocks, x = np.empty((200 * 512 // size, form.bytes), np.uint8), x.reshape(-1, size)
    variant = prepare.specialize(
        find_tier(AVX2), width=512, norm=None, activations=form, slice_blocks=512 // size, heads=1
    )
    variant.run(200, rows=200, parts=1, x=x, parameters=0, out=blocks)
    codes, factors, scales, sums = np.split(blocks, [size, 2 * size, 2 * size + 4], axis=1)
    codes = codes.view(np.int8).astype(int)
    whole = codes * factors.copy().view(np.int16).repeat(2, 1)

    assert abs(codes).max() == 127 and abs(codes[:, ::2] + codes[:, 1::2]).max() <= 128
    assert 128 * abs(whole).sum(1).max() < 2**31
    np.testing.assert_array_equal(sums.copy().view(np.int32)[:, 0], -128 * whole.sum(1))
    steps = abs(x).max(1, keepdims=True).clip(1e-30).astype(float) / 127
    errors = (whole * scales.copy().view(np.float32) - x) / steps
    assert errors.std() < (np.round(x / steps) - x / steps).std()


@pytest.mark.parametrize(("tier", "type"), [(AVX2, Q8_0), (AVX2, IQ4_NL), (AVX512, Q8_0)])
@pytest.mark.parametrize("fill", [None, 0x7F, 0x80, 0xFF])
def test_products_of_random_and_extreme_codes(tier, type, fill):
    x, weight = inputs(20), random_tensor(np.random.default_rng(1), type, 70, 512, fill=fill)
    x[8, 7], x[9, 300], x[10, :2] = np.nan, np.inf, (np.inf, -np.inf)
    node, settings = Linear(table(x), weight), {"tier": tier, "compute": "int8"}
    got = evaluate(node, range(20), **settings)
    np.testing.assert_array_equal(evaluate(node, range(20), sizes=[1, 4, 15], **settings), got)
    assert not np.isfinite(got[8:11]).any()

    # Half a step of each pair, whose factor is rounded up, in units of 1/4,095 of the largest.
    x, got, w = np.delete(x, [8, 9, 10], 0), np.delete(got, [8, 9, 10], 0), weight.floats()
    pairs = x.reshape(-1, 16, 16, 2).astype(float)
    spans = np.maximum(abs(pairs).max(-1), abs(pairs.sum(-1)))
    steps = (spans + spans.max(-1, keepdims=True) / 2000) / 127
    assert (abs(got - x @ w.T) <= steps.reshape(-1, 256).repeat(2, 1) / 2 @ abs(w).T).all()
