"""The register tile: one block of some rows of weights, times the same block of some tokens.

A matrix gets its arithmetic at load and keeps it for every batch size. Within a block, integer
sums are exact and float sums run in column order; blocks are added in column order. So the shape
of a tile cannot change a result.
"""

from collections.abc import Callable, Mapping
from typing import Any

from llathe import jit
from llathe.backends.cpu.kernels.arithmetic.base import Arithmetic
from llathe.backends.cpu.kernels.arithmetic.floats import BfloatPairs, Floats
from llathe.backends.cpu.kernels.arithmetic.signed import ByteProducts, Octets, SignedQuads
from llathe.backends.cpu.kernels.arithmetic.tiled import BfloatTiles, ByteTiles
from llathe.backends.cpu.kernels.arithmetic.unsigned import (
    BytePairs,
    Quads,
    ScaledPairs,
    ShortPairs,
)
from llathe.backends.cpu.kernels.layouts import Layout, QuantizedLayout
from llathe.backends.cpu.kernels.weight_types import BF16
from llathe.jit.target import Primitive

_Choices = Mapping[Primitive, Callable[[Any], Arithmetic]]
"""Each arithmetic under the primitive that it is built on, the fastest first."""

_FOR_BF16: _Choices = {jit.add_bfloat_tiles: BfloatTiles, jit.add_bfloat_pairs: BfloatPairs}
_FOR_CODES: _Choices = {
    jit.add_byte_tiles: ByteTiles,
    jit.add_quads: Quads,
    jit.add_octets: Octets,
    jit.add_signed_quads: SignedQuads,
    jit.widening_product: ByteProducts,
}


def choose_arithmetic(tier: jit.Tier, layout: type[Layout], compute: str) -> Arithmetic:
    def best(choices: _Choices) -> Arithmetic | None:
        return next((kind(layout) for key, kind in choices.items() if tier.has(key)), None)

    if compute != "f32" and layout is BF16:
        return best(_FOR_BF16) or Floats(layout)
    if compute == "f32" or not issubclass(layout, QuantizedLayout):
        return Floats(layout)
    if arithmetic := best(_FOR_CODES):
        return arithmetic
    if tier.has(jit.dot_byte_pairs):
        if BytePairs(layout).longest_run > 1:
            return BytePairs(layout)
        if compute == "int8" and layout.zero == 0 and layout.parts == 1:
            return ScaledPairs(layout)
    return ShortPairs(layout)
