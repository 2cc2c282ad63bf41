"""Tile primitives against NumPy: natively where there is a tile unit, and always emulated."""

import numpy as np
import pytest
from support.graphs import EVERY_TIER

from llathe import jit
from llathe.jit import Pointer, Work, kernel
from llathe.jit.tile_unit import configuration

tiers = pytest.mark.parametrize("tier", sorted({EVERY_TIER[0], "amx:emulated"}))


@kernel
def product(work: Work, a: Pointer, b: Pointer, out: Pointer, *, kind, shapes):
    with jit.tile_registers(work, shapes) as tiles:
        for tile, source in zip(tiles, (out, a, b), strict=True):
            jit.load_tile(tile, source, 64)
        if kind == "bfloat":
            jit.add_bfloat_tiles(*tiles)
        else:
            jit.add_byte_tiles(*tiles, unsigned=kind == "uint8")
        jit.store_tile(tiles[0], out, 64)


def multiply(tier, kind, rows, depth, **arrays):
    shapes = ((rows, 64), (rows, depth), (depth // 4, 64))
    product.specialize(jit.find_tier(tier), kind=kind, shapes=shapes).run(1, **arrays)


@tiers
@pytest.mark.parametrize("kind", ["int8", "uint8"])
@pytest.mark.parametrize(("rows", "depth"), [(16, 64), (3, 32)])
def test_bytes_within_the_configured_shape(tier, kind, rows, depth):
    rng = np.random.default_rng(0)
    a, b = rng.choice(np.int8([-128, 127, -1, 5]), (2, 16, 64))
    out = rng.integers(-(2**31), 2**31, (16, 16), np.int32)
    columns = b.view(kind).reshape(16, 16, 4).transpose(0, 2, 1).reshape(64, 16)
    want = out.copy()
    want[:rows] += a[:rows, :depth].astype(np.int32) @ columns[:depth]
    multiply(tier, kind, rows, depth, a=a, b=b, out=out)
    np.testing.assert_array_equal(out, want)


@tiers
def test_bfloats(tier):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((2, 16, 32), np.float32).view(np.uint32) >> 16).astype(np.uint16)
    out = rng.standard_normal((16, 16), np.float32)
    left, right = ((x.astype(np.uint32) << 16).view(np.float32).astype(float) for x in (a, b))
    want = out + left @ right.reshape(16, 16, 2).transpose(0, 2, 1).reshape(32, 16)
    multiply(tier, "bfloat", 16, 64, a=a, b=b, out=out)
    np.testing.assert_allclose(out, want, atol=1e-5)


def test_the_configuration_has_intels_layout():
    record = np.dtype(
        [("palette", "u1"), ("zeros", "u1", 15), ("bytes", "<u2", 16), ("rows", "u1", 16)]
    )
    (fields,) = np.frombuffer(bytes(configuration([(16, 64), (8, 32)])), record)
    assert fields["palette"] == 1 and not fields["zeros"].any()
    assert fields["bytes"].tolist() == [64, 32] + [0] * 14
    assert fields["rows"].tolist() == [16, 8] + [0] * 14


@pytest.mark.parametrize(
    "shapes",
    [[(17, 64)] * 3, [(16, 68)] * 3, [(16, 6)] * 3, [(16, 64)] * 9, [(16, 64), (16, 32), (16, 64)]],
)
def test_shapes_that_the_processor_would_refuse(shapes):
    with pytest.raises(TypeError, match="cannot"):
        product.specialize(jit.find_tier("amx:emulated"), kind="int8", shapes=tuple(shapes)).trace()
