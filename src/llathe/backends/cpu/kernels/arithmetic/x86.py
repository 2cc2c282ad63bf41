"""Integer microkernels for x86, whose byte multiplies take one operand as unsigned."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from llathe.backends.cpu.kernels.activations import Activations, PairedActivations, RunActivations
from llathe.backends.cpu.kernels.arithmetic.base import WIDEST_TILE, TileShape, broadcasts
from llathe.backends.cpu.kernels.arithmetic.integers import Integers
from llathe.backends.cpu.kernels.codebook_layout import CodebookLayout
from llathe.backends.cpu.kernels.layouts import GROUPS
from llathe.backends.cpu.kernels.weight_types import IQ4NL, IQ4XS
from llathe.jit import (
    Index,
    Pointer,
    Tier,
    Value,
    add_quads,
    constant,
    dot_byte_pairs,
    dot_pairs,
    even_and_odd,
    i8,
    i16,
    i32,
    pin,
    tier,
    u8,
    u16,
    u32,
)

_WITH_PRODUCTS = 1 + GROUPS
"""An activation, and its product with each group. With fewer, LLVM spills sums to make room."""


class _Unfused(Integers):
    """A multiply whose products need a register, and an addition of their own."""

    spare_registers, loops_over_stretches = _WITH_PRODUCTS, True

    @abstractmethod
    def multiply(self, weights: Value, activations: Value) -> Value: ...

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        return run + self.multiply(weights, activations)

    def add_panel(
        self, runs: Sequence[Value], weights: Sequence[Value], activations: Value
    ) -> Iterable[Value]:
        """Both multiplies come first. Zen 3 runs that order up to a tenth faster than in turns."""
        products = [pin(self.multiply(own, activations)) for own in weights]
        return map(Value.__add__, runs, products)

    def takes_two_pairs(self, tier: Tier) -> bool:
        looks_up = issubclass(self.layout, CodebookLayout | IQ4NL | IQ4XS)
        return tier.lanes == 8 and not looks_up

    def long_tile(self, tier: Tier) -> TileShape | None:
        if not tier.has(dot_byte_pairs):
            return None
        panels = tier.registers // 16
        if self.layout.parts == 1:
            return TileShape(panels, 5)
        # Three tokens leave room for a block's sums beside those of its parts.
        return TileShape(panels, 3) if self.activation_type == i8 else None


class Vpmaddubsw(_Unfused):
    """AVX2's `vpmaddubsw`: codes of up to 6 bits times 8-bit activations, summed in 16 bits."""

    factor_copies, widens_first = 2, True

    @property
    def longest_run(self) -> int:
        # A lane gains two products a step, and activations are within 127: 8 steps for 4-bit codes.
        return (2**15 - 1) // (2 * ((1 << self.layout.width) - 1) * 127)

    def operand(self, codes: Callable[[int], Value], step: int) -> Value:
        return codes(4 * step).view(u8)

    def begin(self, token: Pointer, run: Index) -> Value:
        return constant(i16[2 * tier().lanes], 0)

    def multiply(self, weights: Value, activations: Value) -> Value:
        return dot_byte_pairs(weights, activations)

    def widen(self, run: Value, factor: Value | None) -> Value:
        return dot_pairs(run, constant(run.type, 1) if factor is None else factor)


class WrappingVpmaddubsw(Vpmaddubsw):
    """`vpmaddubsw` for codes with a zero in their middle. An offset makes signed ones unsigned.

    A run starts from -zero * the sum of its activations. It may wrap on the way, but it ends as
    the sum of the signed products, so it can be twice as long as the unsigned codes would allow.
    """

    @property
    def largest(self) -> int:
        """The greatest magnitude of a code less its zero, and that zero once it is unsigned."""
        return self.layout.zero or self.layout.largest

    @property
    def offset(self) -> int:
        return 0 if self.layout.zero else self.largest

    @property
    def zero(self) -> int:
        return 0

    @property
    def longest_run(self) -> int:
        return (2**15 - 1) // (2 * self.largest * 127)

    @property
    def activations(self) -> Activations:
        size, parts = self.layout.size, self.layout.parts
        run = min(size // parts, 4 * self.longest_run)
        return RunActivations(size, i8, 127, parts, i16, -self.largest, run=run)

    def begin(self, token: Pointer, run: Index) -> Value:
        return self.activations.sums(token).view(u32)[run].load().broadcast(tier().lanes).view(i16)


class Vpmaddwd(_Unfused):
    """AVX2's `vpmaddwd`, or its portable form: any codes times 16-bit activations.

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

    def multiply(self, weights: Value, activations: Value) -> Value:
        return dot_pairs(weights, activations)

    def multiplies_from_memory(self, tier: Tier) -> bool:
        """A load that is part of a multiply takes neither an instruction nor a register, so even
        sixteen hold a tile of two panels. `vpmaddubsw` cannot load its unsigned side, the weights.
        """
        return tier.has(dot_byte_pairs) and tier.registers == 16 and self.layout.parts == 1

    def long_tile(self, tier: Tier) -> TileShape | None:
        return TileShape(2, 2) if self.multiplies_from_memory(tier) else super().long_tile(tier)


class Vnni(Integers):
    """VNNI (`vpdpbusd`): any codes times 8-bit activations, summed in 32 bits."""

    @property
    def offset(self) -> int:
        return 128 if self.layout.zero == 0 else 0

    @property
    def activations(self) -> Activations:
        plain = super().activations
        return replace(plain, sum_type=i32) if self.zero and self.layout.parts == 1 else plain

    def operand(self, codes: Callable[[int], Value], step: int) -> Value:
        return codes(4 * step).view(u8)

    def begin(self, token: Pointer, run: Index) -> Value:
        """Starting from -zero * the activations' sum is exact, and costs only a load."""
        if self.activations.sum_type == i32:
            return self.activations.sums(token).load().broadcast(tier().lanes)
        return super().begin(token, run)

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        return add_quads(run, weights, activations)

    def holds_totals(self, tier: Tier) -> bool:
        """A short block is only eight multiplies. Storing after each costs Ice Lake a sixth."""
        return self.layout.parts == 1 and tier.registers > 16 and tier.has(add_quads)

    def single_tile(self, tier: Tier) -> int:
        """The totals are what spills, which is no worse than not holding them."""
        return WIDEST_TILE if self.holds_totals(tier) else super().single_tile(tier)


class ScaledVpmaddubsw(Vnni):
    """`vpmaddubsw` for 8-bit codes and 8-bit activations, on processors without VNNI.

    It takes three instructions for Vpmaddwd' four. The activations are so rounded that a byte
    multiply cannot saturate, and the one that widens its sums applies their pairs' factors.
    """

    spare_registers = _WITH_PRODUCTS + 1

    @property
    def activations(self) -> Activations:
        return PairedActivations(self.layout.size, i8, 127, sum_type=i32, sum_factor=-self.offset)

    def inputs(self, token: Pointer, first: Index, steps: int) -> Callable[[int], Value]:
        """The codes, and then the factors, as the halves of one vector."""
        starts = token, token[self.layout.size]
        codes, factors = (broadcasts(start.view(u32)[first], steps) for start in starts)
        return lambda step: codes(step).shuffle(range(2 * tier().lanes), factors(step))

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        codes, factors = activations[: weights.type.lanes], activations[weights.type.lanes :]
        return run + dot_pairs(dot_byte_pairs(weights, codes), factors.view(i16))
