"""The layout of ONNX MatMulNBits weights: plain codes, with an f32 scale for each block."""

from functools import cache

from llathe.backends.cpu.kernels.layouts import QuantizedLayout, field
from llathe.jit import Value, f32, i32

RUN = 4
"""A word holds four 4-bit codes in its low nibbles, and the next four in its high ones."""


@cache
def blockwise(code_bits: int, block_size: int, zero_bytes: int) -> type[QuantizedLayout]:
    """A block is its scale, its zero point as a float of `zero_bytes` bytes, and its codes.

    With no zero point, 4-bit codes are stored plus 8, and 8-bit ones are signed.
    """
    start = 4 + zero_bytes

    class Blockwise(QuantizedLayout):
        size, width, bytes = block_size, code_bits, start + block_size * code_bits // 8
        halves = (4,) if zero_bytes == 2 else ()
        zero = None if zero_bytes else {4: 8, 8: 0}[code_bits]

        def codes(self, first: int) -> Value:
            word = field(self.word, start, first, code_bits, RUN)
            return word.view(i32) if self.zero == 0 else word

        def scale(self) -> Value:
            return self.word(0).view(f32)

        def minimum(self) -> Value:
            return self.scale() * (self.half(4) if self.halves else self.word(4).view(f32))

    # A kernel's constants are told apart by their reprs.
    Blockwise.__qualname__ = f"blockwise({code_bits}, {block_size}, {zero_bytes})"
    return Blockwise
