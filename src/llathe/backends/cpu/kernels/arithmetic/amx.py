"""The operand formats of the Intel AMX microkernels. `amx_gemm` has their loops."""

from dataclasses import replace

from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.arithmetic.arm import SignedBytes
from llathe.backends.cpu.kernels.arithmetic.base import Unpacked, Vectors, bytes_of
from llathe.backends.cpu.kernels.arithmetic.floats import Vdpbf16ps
from llathe.backends.cpu.kernels.arithmetic.x86 import Vnni
from llathe.backends.cpu.kernels.layouts import QuantizedLayout
from llathe.jit import CACHE_LINE, TILE_HEIGHT, Tier, Value, even_and_odd, i8

DIGIT_BITS = 7


class AmxBf16(Vdpbf16ps):
    """AMX-BF16 (`tdpbf16ps`), for any number of tokens."""

    token_unit = TILE_HEIGHT

    def single_tile(self, tier: Tier) -> int:
        """AMX sums floats in an order of its own, so even one token must go through it."""
        return 0


class AmxInt8(Vnni):
    """AMX-INT8 for prompts, and VNNI for a few tokens. Both give the same integers."""

    @property
    def activations(self) -> Activations:
        # A tile's row that straddles two cache lines takes twice as long to load.
        return replace(super().activations, alignment=CACHE_LINE)

    @property
    def digits(self) -> "AmxDigits":
        return AmxDigits(self.layout, self.activations)


class AmxDigits(SignedBytes):
    """AMX-INT8's weight operand: integers that share one scale, as one or two i8 digits.

    A tile cannot scale a part of its sum. So in a block with parts, each code is multiplied by its
    part's scale, and the product, of up to 14 bits, is cut in two. Both digits then run at the
    unit's full depth, and floats are touched once in 256 columns and not once a part.
    """

    shared: Activations

    @property
    def activations(self) -> Activations:
        return self.shared

    @property
    def offset(self) -> int:
        return -(self.layout.zero or 0)

    @property
    def count(self) -> int:
        return 1 if self.layout.parts == 1 else 2

    def unpack(self, block: QuantizedLayout) -> Unpacked:
        """Each step has its low digit and then its high one. Types with minima are unsigned."""
        plain = super().unpack(block)
        if block.parts == 1:
            return plain
        steps, scales = plain.weights.length, bytes_of(block.part_scales)

        def digit(index: int) -> Value:
            step, place = divmod(index, 2)
            factor = scales(*[step * block.parts // steps] * 2)
            even, odd = (codes * factor for codes in even_and_odd(plain.weights.at(step)))
            if place:
                return (even >> DIGIT_BITS & 0xFF | odd >> DIGIT_BITS << 8).view(i8)
            return (even & 0xFF | odd << 8).view(i8) & (1 << DIGIT_BITS) - 1

        return plain._replace(weights=Vectors(2 * steps, digit), part_scales=None)
