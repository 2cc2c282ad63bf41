"""The kernel language against NumPy, and each native primitive against its portable definition."""

import numpy as np
import pytest
from support.graphs import EVERY_TIER

from llathe import jit
from llathe.jit import Pointer, Value, Work, f32, i8, i16, i32, i64, kernel, u8, u16

TIERS = list(dict.fromkeys([*EVERY_TIER, "portable"]))
TYPES = {"float32": f32, "int8": i8, "uint8": u8, "int16": i16, "uint16": u16, "int32": i32}
TABLE = (200, 3, 255, 0, 17, 128, 127, 9, 1, 2, 4, 8, 16, 32, 64, 99)
SHORTS = [index * 40503 % 2**16 for index in range(256)]
FORMULAS = {
    "look_up_shorts": lambda x: jit.look_up_shorts(SHORTS, x),
    "look_up": lambda x: jit.look_up(TABLE, x),
    "mixed": lambda a, b: jit.select(a < b, (a - 3) * b >> 2, -a ^ ~b),
    "clamp": lambda x: jit.clamp(x, -1, 2),
}


@kernel
def elementwise(work: Work, a: Pointer, b: Pointer, c: Pointer, out: Pointer, *, name, types):
    for item in work.items():
        inputs = [x.view(t)[item].load() for x, t in zip((a, b, c), types, strict=False)]
        result = (FORMULAS.get(name) or getattr(jit, name))(*inputs)
        out.view(result.type)[item].store(result)


def find(name):
    """Emulation borrows the host's float instructions, unless the host has none."""
    if name == "portable":
        return jit.find_tier("avx2").emulated(jit.find_tier("generic"))
    return jit.find_tier(name)


def apply(tier, name, result, *arrays, size=None):
    tier = find(tier)
    types = tuple(TYPES[array.dtype.name][4 * tier.lanes // array.itemsize] for array in arrays)
    out = np.zeros(size or len(arrays[0]), result)
    variant = elementwise.specialize(tier, name=name, types=types)
    a, b, c = (*arrays, 0, 0)[:3]
    variant.run(len(arrays[0]) // types[0].lanes, a=a, b=b, c=c, out=out)
    return out


def integers(dtype, seed):
    """Half of them at the type's extremes."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, 4096, dtype, endpoint=True)
    values[::2][:1024] = values[1::2][:1024] = rng.choice([limits.min, limits.max], 1024)
    return values


@pytest.mark.parametrize("tier", TIERS)
class TestPrimitives:
    def test_every_half_float_converts(self, tier):
        halves = np.arange(2**16).astype(np.uint16)
        got = apply(tier, "from_half", np.float32, halves)
        np.testing.assert_array_equal(got, halves.view(np.float16).astype(np.float32))

    def test_floats_round_to_the_nearest_half(self, tier):
        exact = np.arange(2**16).astype(np.uint16).view(np.float16).astype(np.float32)
        with np.errstate(all="ignore"):
            ties = (exact + np.roll(exact, 1)) / 2
            x = np.concatenate([exact, ties, np.nextafter(ties, 0), exact * 1.0004, exact * 3])
            want = x.astype(np.float16)
        np.testing.assert_array_equal(apply(tier, "to_half", np.float16, x), want)

    def test_byte_pairs_saturate(self, tier):
        a, b = integers(np.uint8, 0), integers(np.int8, 1)
        sums = (a.astype(int) * b).reshape(-1, 2).sum(1)
        assert sums.max() > 2**15
        got = apply(tier, "dot_byte_pairs", np.int16, a, b, size=2048)
        np.testing.assert_array_equal(got, sums.clip(-(2**15), 2**15 - 1))

    def test_short_pairs_wrap(self, tier):
        a, b = integers(np.int16, 0), integers(np.int16, 1)
        want = (a.astype(int) * b).reshape(-1, 2).sum(1).astype(np.int32)
        np.testing.assert_array_equal(apply(tier, "dot_pairs", np.int32, a, b, size=2048), want)

    @pytest.mark.parametrize(
        ("name", "first"), [("add_quads", np.uint8), ("add_signed_quads", np.int8)]
    )
    def test_quads_wrap_and_never_saturate(self, tier, name, first):
        total, a, b = integers(np.int32, 2)[:1024], integers(first, 0), integers(np.int8, 1)
        want = total + (a.astype(int) * b).reshape(-1, 4).sum(1)
        assert abs(want).max() > 2**31
        got = apply(tier, name, np.int32, total, a, b)
        np.testing.assert_array_equal(got, want.astype(np.int32))

    def test_widening_products(self, tier):
        a, b = integers(np.int8, 0), integers(np.int8, 1)
        got = apply(tier, "widening_product", np.int16, a, b)
        np.testing.assert_array_equal(got, a.astype(int) * b)

    def test_bfloat_pairs_round_after_each_product_and_flush_subnormals(self, tier):
        total, *floats = np.random.default_rng(0).standard_normal((5, 1024), np.float32)
        a, b = (np.concatenate(floats[i : i + 2]).view(np.uint32) & 0xFFFF0000 for i in (0, 2))
        a, b = a.view(np.float32), b.view(np.float32)
        want = total + a[1::2] * b[1::2] + a[0::2] * b[0::2]
        assert (want != total + a[0::2] * b[0::2] + a[1::2] * b[1::2]).any()
        total[:2], want[:2] = [0, 2.0**-130], 0
        a[:4], b[:4] = [2.0**-130, 0, 2.0**-70, 0], [2.0**100, 0, 2.0**-70, 0]
        halves = (x.view(np.uint16)[1::2].copy() for x in (a, b))
        np.testing.assert_array_equal(
            apply(tier, "add_bfloat_pairs", np.float32, total, *halves), want
        )

    def test_look_up(self, tier):
        indices = integers(np.uint8, 0) % 16
        got = apply(tier, "look_up", np.uint8, indices)
        np.testing.assert_array_equal(got, np.array(TABLE)[indices])

    def test_look_up_shorts(self, tier):
        indices = integers(np.uint16, 0) % len(SHORTS)
        got = apply(tier, "look_up_shorts", np.uint16, indices)
        np.testing.assert_array_equal(got, np.array(SHORTS)[indices])

    def test_times_power_of_two_overflows_and_rounds_subnormals(self, tier):
        x, exponents = np.random.default_rng(0).standard_normal(1024, np.float32), np.r_[-512:512]
        got = apply(tier, "times_power_of_two", np.float32, x, exponents.astype(np.float32))
        with np.errstate(over="ignore", under="ignore"):
            np.testing.assert_array_equal(got, np.ldexp(x, exponents))

    def test_multiply_add_rounds_as_the_tier_says(self, tier):
        a, b, c = np.random.default_rng(0).standard_normal((3, 4096), np.float32)
        fused = (a.astype(float) * b + c).astype(np.float32)
        assert (fused != a * b + c).any()
        want = fused if find(tier).has(jit.multiply_add) else a * b + c
        np.testing.assert_array_equal(apply(tier, "multiply_add", np.float32, a, b, c), want)

    @pytest.mark.parametrize(
        ("name", "definition", "limit"),
        [
            ("exp2", np.exp2, 96),
            ("tanh", np.tanh, 3),
            ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 9),
        ],
    )
    def test_functions(self, tier, name, definition, limit):
        x = np.linspace(-limit, limit, 2**16, dtype=np.float32)
        got = apply(tier, name, np.float32, x)
        np.testing.assert_allclose(got, definition(x.astype(float)), rtol=1.5e-6)

    def test_functions_at_their_edges(self, tier):
        x = np.resize(np.float32([0, -97, -3e38, -np.inf, np.nan, 3e38, np.inf, 0]), 32)
        np.testing.assert_array_equal(apply(tier, "exp2", np.float32, x)[:5], [1, 0, 0, 0, np.nan])
        np.testing.assert_array_equal(apply(tier, "tanh", np.float32, x), np.tanh(x))
        np.testing.assert_array_equal(apply(tier, "clamp", np.float32, x), x.clip(-1, 2))

    def test_integer_operators(self, tier):
        a, b = integers(np.int32, 0), integers(np.int32, 1)
        want = np.where(a < b, (a - 3) * b >> 2, -a ^ ~b)
        np.testing.assert_array_equal(apply(tier, "mixed", np.int32, a, b), want)


@pytest.mark.parametrize("tier", [tier for tier in TIERS if tier.startswith("neon")])
def test_octets_are_a_small_matrix_product(tier):
    total, a, b = integers(np.int32, 2)[:1024], integers(np.int8, 0), integers(np.int8, 1)
    products = np.einsum("nik,njk->nij", a.reshape(-1, 2, 8).astype(int), b.reshape(-1, 2, 8))
    got = apply(tier, "add_octets", np.int32, total, a, b)
    np.testing.assert_array_equal(got, (total + products.ravel()).astype(np.int32))


@kernel
def tile_sizes(work: Work, total: Value, out: Pointer):
    for offset, size in jit.tiles(total, range(1, 7)):
        out.view(i64)[offset].store(size)


def test_tiles_are_few_and_even():
    for total in range(60):
        out = np.zeros(64, np.int64)
        tile_sizes.specialize(jit.find_tier("generic")).run(1, total=total, out=out)
        want = [len(tile) for tile in np.array_split(range(total), -(-total // 6))] if total else []
        assert out[out > 0].tolist() == want
        assert np.flatnonzero(out).tolist() == np.cumsum([0, *want])[:-1].tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + x.to(f32), "expected i64, not f32"),
        (lambda x: x + 0.5, "not a value of i64"),
        (lambda x: 1 if x > 0 else 2, "known only at run time"),
        (lambda x: x.to(f32).to(i32), "nearest"),
    ],
)
def test_mistakes_in_a_kernel_are_python_errors(mistake, message):
    @kernel
    def mistaken(work: Work):
        mistake(work.start)

    with pytest.raises(TypeError, match=message):
        mistaken.specialize(jit.find_tier("generic")).trace()
