"""The layouts of GGUF's weight types."""

from llathe.backends.cpu.kernels.codebook_types import IQ1M, IQ1S, IQ2S, IQ2XS, IQ2XXS, IQ3S, IQ3XXS
from llathe.backends.cpu.kernels.layouts import (
    FloatLayout,
    Layout,
    NonLinearLayout,
    QuantizedLayout,
    RegroupedLayout,
    Words,
    bits,
    field,
)
from llathe.formats.tensor import MXFP4_LEVELS
from llathe.jit import Value, bfloat_pair, f32, i32, maximum, u8, u32


class F32(FloatLayout):
    bytes = 128

    def weight(self, index: int) -> Value:
        return self.word(4 * index).view(f32)


class F16(FloatLayout):
    bytes, halves = 64, tuple(range(0, 64, 2))

    def weight(self, index: int) -> Value:
        return self.half(2 * index)


class BF16(FloatLayout):
    bytes = 64

    def weight(self, index: int) -> Value:
        return bfloat_pair(self.word(index // 2 * 4))[index % 2]


class Q40(QuantizedLayout):
    bytes, halves, width, zero = 18, (0,), 4, 8

    def codes(self, first: int) -> Value:
        return field(self.word, 2, first, width=4, run=16)


class Q41(QuantizedLayout):
    bytes, halves, width = 20, (0, 2), 4

    def codes(self, first: int) -> Value:
        return field(self.word, 4, first, width=4, run=16)

    def minimum(self) -> Value:
        return -self.half(2)


def _five_bits(stored: Words, offset: int, first: int) -> Value:
    """A word of fifth bits, then the nibbles. The product puts each of four bits in its byte."""
    fifth = bits((stored(offset) >> first & 15) * 0x00204081, 0, 1, to=4)
    return field(stored, offset + 4, first, width=4, run=16) | fifth


class Q50(RegroupedLayout):
    bytes, halves, width, zero, start = 22, (0,), 5, 16, 2

    @staticmethod
    def stored_codes(stored: Words, first: int) -> Value:
        return _five_bits(stored, 2, first)


class Q51(RegroupedLayout):
    bytes, halves, width, start = 24, (0, 2), 5, 4

    @staticmethod
    def stored_codes(stored: Words, first: int) -> Value:
        return _five_bits(stored, 4, first)

    def minimum(self) -> Value:
        return -self.half(2)


class Q80(QuantizedLayout):
    bytes, halves, width, zero = 34, (0,), 8, 0

    def codes(self, first: int) -> Value:
        return self.word(2 + first).view(i32)


class Q2K(RegroupedLayout):
    size, parts, bytes, halves, width, start = 256, 16, 84, (80, 82), 2, 16

    @staticmethod
    def stored_codes(stored: Words, first: int) -> Value:
        return field(stored, 16, first, width=2, run=32)

    def scale(self) -> Value:
        return self.half(80)

    def minimum(self) -> Value:
        return self.half(82)

    def part_scales(self, first: int) -> Value:
        return bits(self.word(first), 0, 4)

    def part_minima(self, first: int) -> Value:
        return bits(self.word(first), 4, 4)


def _less_32(word: Value) -> Value:
    return (word.view(u8) - 32).view(i32)


class Q3K(RegroupedLayout):
    size, parts, bytes, halves, width, zero = 256, 16, 110, (108,), 3, 4
    start, scales = 12, 96

    @staticmethod
    def stored_codes(stored: Words, first: int) -> Value:
        return field(stored, 32, first, width=2, run=32) | field(stored, 0, first, 1, 32, to=2)

    def scale(self) -> Value:
        return self.half(108)

    def part_scales(self, first: int) -> Value:
        low = field(self.word, 0, first, width=4, run=8)
        return _less_32(low | field(self.word, 8, first, width=2, run=4, to=4))


class Q4K(RegroupedLayout):
    size, parts, bytes, halves, width, start = 256, 8, 144, (0, 2), 4, 16

    @staticmethod
    def stored_codes(stored: Words, first: int) -> Value:
        return field(stored, 16, first, width=4, run=32)

    def minimum(self) -> Value:
        return self.half(2)

    def part_scales(self, first: int) -> Value:
        return self._six_bits(4, first)

    def part_minima(self, first: int) -> Value:
        return self._six_bits(8, first)

    def _six_bits(self, offset: int, first: int) -> Value:
        """The later four numbers keep their top bits above the earlier four."""
        if first:
            return bits(self.word(12), offset - 4, 4) | bits(self.word(offset), 6, 2, to=4)
        return bits(self.word(offset), 0, 6)


class Q5K(Q4K):
    bytes, width = 176, 5

    @staticmethod
    def stored_codes(stored: Words, first: int) -> Value:
        return field(stored, 48, first, width=4, run=32) | field(stored, 16, first, 1, 32, to=4)


class Q6K(RegroupedLayout):
    size, parts, bytes, halves, width, zero = 256, 16, 210, (208,), 6, 32
    start, scales = 16, 192

    @staticmethod
    def stored_codes(stored: Words, first: int) -> Value:
        return field(stored, 0, first, width=4, run=64) | field(stored, 128, first, 2, 32, to=4)

    def scale(self) -> Value:
        return self.half(208)

    def part_scales(self, first: int) -> Value:
        return self.word(first).view(i32)


class IQ4NL(NonLinearLayout):
    bytes, halves = 18, (0,)
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

    def nibbles(self, first: int) -> Value:
        return field(self.word, 2, first, width=4, run=16)


class IQ4XS(NonLinearLayout):
    size, parts, bytes, halves, levels = 256, 8, 136, (0, 2), IQ4NL.levels
    stretch_bytes = 16

    def nibbles(self, first: int) -> Value:
        return field(self.word, 8, first, width=4, run=16)

    def part_scales(self, first: int) -> Value:
        low, high = self.word(4) >> 4 * first, self.short(2).to(u32) >> 2 * first
        a, b, c, d = (low >> 4 * i & 15 | (high >> 2 * i & 3) << 4 for i in range(4))
        return _less_32(a | b << 8 | c << 16 | d << 24)


class MXFP4(NonLinearLayout):
    bytes, singles, largest = 17, (0,), 12
    levels = tuple(sign * size for sign in (1, -1) for size in MXFP4_LEVELS)

    def nibbles(self, first: int) -> Value:
        return field(self.word, 1, first, width=4, run=16)

    def scale(self) -> Value:
        """2 ** (exponent - 128), or zero where that is subnormal.

        A block of zeros has such an exponent, and Intel's cores multiply subnormals in microcode.
        """
        return (maximum(self.single(0).to(u32), 1) - 1 << 23).view(f32)

    def exponent(self) -> Value:
        """The scale's base-2 logarithm, as an f32."""
        return (self.single(0).to(i32) - 128).to(f32)


LAYOUTS: dict[str, type[Layout]] = {
    "F32": F32,
    "F16": F16,
    "BF16": BF16,
    "Q4_0": Q40,
    "Q4_1": Q41,
    "Q5_0": Q50,
    "Q5_1": Q51,
    "Q8_0": Q80,
    "Q2_K": Q2K,
    "Q3_K": Q3K,
    "Q4_K": Q4K,
    "Q5_K": Q5K,
    "Q6_K": Q6K,
    "IQ4_NL": IQ4NL,
    "IQ4_XS": IQ4XS,
    "IQ3_S": IQ3S,
    "IQ3_XXS": IQ3XXS,
    "IQ2_S": IQ2S,
    "IQ2_XS": IQ2XS,
    "IQ2_XXS": IQ2XXS,
    "IQ1_M": IQ1M,
    "IQ1_S": IQ1S,
    "MXFP4": MXFP4,
}
