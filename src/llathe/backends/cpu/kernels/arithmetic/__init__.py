"""Matmul microkernels, one class (an `Arithmetic`) for each multiply instruction.

A microkernel computes a register tile: one block of a few weight rows, times the same block of a
few tokens.

A matrix gets its arithmetic at load and keeps it for every batch size. Within a block, integer
sums are exact and float sums run in column order; blocks are added in column order. So the shape
of a tile cannot change a result.
"""

from collections.abc import Callable, Mapping
from typing import Any

from llathe import jit
from llathe.backends.cpu.kernels.arithmetic.amx import AmxBf16, AmxInt8
from llathe.backends.cpu.kernels.arithmetic.arm import Sdot, Smlal, Smmla
from llathe.backends.cpu.kernels.arithmetic.base import Arithmetic
from llathe.backends.cpu.kernels.arithmetic.floats import Fma, Vdpbf16ps
from llathe.backends.cpu.kernels.arithmetic.x86 import (
    ScaledVpmaddubsw,
    Vnni,
    Vpmaddubsw,
    Vpmaddwd,
    WrappingVpmaddubsw,
)
from llathe.backends.cpu.kernels.layouts import Layout, QuantizedLayout
from llathe.backends.cpu.kernels.weight_types import BF16
from llathe.jit.target import Primitive

_Choices = Mapping[Primitive, Callable[[Any], Arithmetic]]
"""Each arithmetic under the primitive that it is built on, the fastest first."""

_FOR_BF16: _Choices = {jit.add_bfloat_tiles: AmxBf16, jit.add_bfloat_pairs: Vdpbf16ps}
_FOR_CODES: _Choices = {
    jit.add_byte_tiles: AmxInt8,
    jit.add_quads: Vnni,
    jit.add_octets: Smmla,
    jit.add_signed_quads: Sdot,
    jit.widening_product: Smlal,
}


def choose_arithmetic(tier: jit.Tier, layout: type[Layout], compute: str) -> Arithmetic:
    """The fastest microkernel that `tier` has for a weight type, under the `compute` setting."""

    def best(choices: _Choices) -> Arithmetic | None:
        return next((kind(layout) for key, kind in choices.items() if tier.has(key)), None)

    if compute != "f32" and layout is BF16:
        return best(_FOR_BF16) or Fma(layout)
    if compute == "f32" or not issubclass(layout, QuantizedLayout):
        return Fma(layout)
    if arithmetic := best(_FOR_CODES):
        return arithmetic
    if tier.has(jit.dot_byte_pairs):
        plain, wrapping = Vpmaddubsw(layout), WrappingVpmaddubsw(layout)
        # Wrapping pays where it saves cutting a part in two. Its runs have at most 32 codes.
        cut = 4 * plain.longest_run < layout.size // layout.parts <= 32
        if layout.zero is not None and cut and wrapping.longest_run > 1:
            return wrapping
        if plain.longest_run > 1:
            return plain
        if compute == "int8" and layout.zero == 0 and layout.parts == 1:
            return ScaledVpmaddubsw(layout)
    return Vpmaddwd(layout)
