"""The kernels that measure the machine do all the work that they are credited with."""

import itertools

import numpy as np
import pytest
from support.assembly import loops
from support.graphs import EVERY_TIER

from llathe.backends.cpu import roofline
from llathe.backends.cpu.kernels import roofline as kernels
from llathe.jit import find_tier

tiers = pytest.mark.parametrize(
    "tier", [find_tier(name) for name in EVERY_TIER], ids=lambda t: t.name
)


@tiers
def test_every_byte_is_read(tier):
    shape = (kernels.STREAMS, 3, kernels.RUN_BYTES // 4)
    memory = np.random.default_rng(0).integers(-1000, 1000, shape, np.int32)
    out = np.zeros((3, kernels.STREAMS), np.int32)
    kernels.read.specialize(tier).bind(memory=memory, items=3, out=out)(3)
    np.testing.assert_array_equal(out, memory.sum(-1).T)


def pair_sums(a, b):
    return (a.astype(np.int64) * b).reshape(len(a), -1, 2).sum(-1)


ROUND = {
    "f32": lambda x, factor, addend: x + factor * addend,
    "int16": lambda x, factor, _: (
        pair_sums(x.view(np.int16), factor.view(np.int16)) + x.view(np.int32)
    ).astype(np.int32),
    "int8": lambda x, factor, addend: (
        pair_sums(x.view(np.uint8), factor.view(np.int8)).clip(-(2**15), 2**15 - 1)
        + addend.view(np.int16)
    ).astype(np.int16),
}


@pytest.mark.parametrize("tier", ["generic", "avx2:emulated"])
@pytest.mark.parametrize("operands", ROUND)
def test_every_round_is_computed(tier, operands):
    tier = find_tier(tier)
    shape = (kernels.chains(tier), tier.lanes)
    seeds = np.random.default_rng(0).integers(0, 2**32, (shape[0] + 2, shape[1]), np.uint32)
    if operands == "f32":
        seeds = np.float32(seeds % 100)
        seeds[-2] = 1  # Whole numbers stay exact, fused or not.
    out = np.zeros((2, *shape), np.uint32)
    kernels.multiply.specialize(tier, operands=operands).run(2, seeds=seeds, out=out)
    expected = seeds[:-2]
    for _ in range(kernels.ROUNDS):
        expected = ROUND[operands](expected, *seeds[-2:])
    np.testing.assert_array_equal(out, 2 * [expected.view(np.uint32)])


@pytest.mark.parametrize(
    ("tier", "operands", "instruction"),
    [
        ("avx2", "f32", "vfmadd"),
        ("avx2", "int16", "vpmaddwd"),
        ("avx2", "int8", "vpmaddubsw"),
        ("avx-vnni", "int8", "vpdpbusd"),
        ("avx512", "bf16", "vdpbf16ps"),
        ("neon", "int8", "smlal"),
        ("neon-dotprod", "int8", "sdot"),
        ("neon-i8mm", "int8", "smmla"),
    ],
)
def test_a_round_is_one_multiplication_for_each_chain(tier, operands, instruction):
    tier = find_tier(tier)
    assembly = kernels.multiply.specialize(tier, operands=operands).assembly()
    assert assembly.count(instruction) == kernels.chains(tier)


@pytest.mark.parametrize("tier", [name for name in EVERY_TIER if "avx" in name])
def test_no_chain_is_spilled(tier):
    tier = find_tier(tier.removesuffix(":emulated"))
    for operands in kernels.multipliers(tier):
        innermost, *_ = loops(kernels.multiply.specialize(tier, operands=operands).assembly())
        assert not [line for line in innermost.lines if "mov" in line], operands


def test_every_round_of_tiles_is_computed():
    seeds, out = np.full((16, 64), 3, np.int8), np.zeros((2, kernels.TILE_SUMS, 256), np.int32)
    variant = kernels.multiply_tiles.specialize(find_tier("amx:emulated"), operands="int8")
    variant.run(2, seeds=seeds, out=out)
    np.testing.assert_array_equal(out, 9 * 64 * kernels.TILE_ROUNDS)


def test_a_limit_is_the_work_of_all_threads_over_the_best_time(monkeypatch):
    clock = itertools.cycle([0, 0.15, 0, 0.1])
    monkeypatch.setattr(roofline, "time", type("time", (), {"perf_counter": clock.__next__}))
    monkeypatch.setattr(roofline, "LEAST_READ_BYTES", 2**20)
    monkeypatch.setattr(roofline, "READ_BYTES_PER_THREAD", 2**21)
    monkeypatch.setattr(roofline, "MULTIPLY_ITEMS_PER_THREAD", 3)
    tier = find_tier("generic")
    measured = roofline.measure_limits(tier, 2)
    floats = 2 * 3 * kernels.ROUNDS * kernels.chains(tier) * tier.lanes / 0.1
    assert measured.bytes == pytest.approx(2**22 / 0.1)
    assert measured.multiply_adds == pytest.approx(
        {"f32": floats, "int16": 2 * floats, "int8": 4 * floats}
    )
