"""Integer arithmetics for x86, whose byte multiplies take one operand as unsigned."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.arithmetic.integers import Integers
from llathe.jit import (
    Pointer,
    Value,
    add_quads,
    constant,
    dot_byte_pairs,
    dot_pairs,
    even_and_odd,
    i8,
    i16,
    i32,
    tier,
    u8,
    u16,
)


@dataclass(frozen=True)
class BytePairs(Integers):
    """Small codes times 8-bit activations, summed in 16 bits for as long as that is safe."""

    factor_copies = 2

    @property
    def longest_run(self) -> int:
        # A lane gains two products a step, and activations are within 127: 8 steps for 4-bit codes.
        return (2**15 - 1) // (2 * ((1 << self.layout.width) - 1) * 127)

    def operand(self, codes: Callable[[int], Value], step: int) -> Value:
        return codes(4 * step).view(u8)

    def begin(self, token: Pointer) -> Value:
        return constant(i16[2 * tier().lanes], 0)

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        return run + dot_byte_pairs(weights, activations)

    def widen(self, run: Value, factor: Value | None) -> Value:
        return dot_pairs(run, constant(run.type, 1) if factor is None else factor)


@dataclass(frozen=True)
class ShortPairs(Integers):
    """Any codes times 16-bit activations, on any processor.

    Byte products of full-range codes saturate. The usual way round moves signs between the
    operands, which takes as many instructions as this does and keeps activations at 8 bits.
    """

    activation_type = i16

    def operand(self, codes: Callable[[int], Value], step: int) -> Value:
        word = codes(step // 2 * 4)
        if word.type.kind == "i" and step % 2 == 0 and tier().has(dot_byte_pairs):
            # One instruction in place of two shifts.
            return dot_byte_pairs(constant(u16[2 * tier().lanes], 1).view(u8), word.view(i8))
        return even_and_odd(word)[step % 2]

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        return run + dot_pairs(weights, activations)


@dataclass(frozen=True)
class Quads(Integers):
    """Any codes times 8-bit activations, summed in 32 bits by the multiply itself."""

    @property
    def offset(self) -> int:
        return 128 if self.layout.zero == 0 else 0

    @property
    def activations(self) -> Activations:
        plain = super().activations
        return replace(plain, sum_type=i32) if self.zero and self.layout.parts == 1 else plain

    def operand(self, codes: Callable[[int], Value], step: int) -> Value:
        return codes(4 * step).view(u8) + self.offset

    def begin(self, token: Pointer) -> Value:
        """Starting from -zero * the activations' sum is exact, and costs only a load."""
        if self.activations.sum_type == i32:
            return self.activations.sums(token).load().broadcast(tier().lanes)
        return super().begin(token)

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        return add_quads(run, weights, activations)
