"""The base of the integer microkernels: exact integer dot products, scaled once a block."""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Any, ClassVar, NamedTuple

from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.arithmetic.base import (
    Arithmetic,
    Block,
    Stretched,
    Totals,
    Unpacked,
    Vectors,
    broadcasts,
    bytes_of,
    in_registers,
    steps_of,
)
from llathe.backends.cpu.kernels.layouts import GROUPS, STRETCH, QuantizedLayout
from llathe.backends.cpu.kernels.weight_types import MXFP4
from llathe.jit import (
    Index,
    Pointer,
    Registers,
    Tier,
    Type,
    Value,
    constant,
    dot_pairs,
    f32,
    i8,
    i16,
    i32,
    loop,
    multiply_add,
    pin,
    stack_array,
    tier,
    times_power_of_two,
    u32,
)

MOST_UNROLLED, ROLLED_STEPS = 192, 4
"""A run of more multiplies becomes a loop, to stay in the cache of decoded instructions."""
BAND = 2 * GROUPS
"""Groups that go through a run together. More would not fit the registers with their weights."""


class Trailer(NamedTuple):
    """What follows a block of one token's codes, in every lane. Each word is loaded once."""

    scale: Value
    sums: Callable[[int], Value]
    """By words of four bytes."""

    @classmethod
    def of(cls, activations: Activations, block: Pointer) -> "Trailer":
        sums = activations.sums(block)
        words = broadcasts(sums.view(u32), activations.parts * sums.type.bytes // 4 or 1)
        return cls(activations.scale(block), cache(lambda index: words(index).view(sums.type)))


class _Part(NamedTuple):
    """A sub-block as a tile reads it."""

    number: Index
    step: Callable[[Any], Index | Stretched]
    """The index among the block's weights of each of its steps."""
    scales: Sequence[Vectors | None]
    """For each group, those of all parts."""


def _on_stack(vectors: Vectors | None) -> Vectors | None:
    """A copy that takes run-time indices."""
    assert vectors
    first = vectors.at(0)
    memory = stack_array(first.type, vectors.length)
    for index in range(vectors.length):
        memory[index].store(vectors.at(index) if index else first)
    return Vectors(vectors.length, lambda index: memory[index].load())


class Integers(Arithmetic):
    """Quantized weights times quantized activations. A subclass supplies the instruction.

    A step is one multiply instruction, and a run is a series of steps into one accumulator.
    """

    layout: type[QuantizedLayout]
    activation_type: ClassVar[Type] = i8
    factor_copies: ClassVar[int] = 1
    """`widen` takes a part's scale as one i32 a lane, or as two i16."""
    part_sum_type: ClassVar[Type] = i16
    """Minima meet the activations' sums as pairs of i16, or as f32. Either way is exact."""
    loops_over_stretches: ClassVar[bool] = False
    """Whether a tile unpacks a long block in a loop. Unrolled, an unfused multiply's 2,000
    instructions overflow the cache of decoded ones."""
    widens_first: ClassVar[bool] = False
    """Whether a prompt's tile widens all of a block's sums before it scales any, which gives each
    widening multiply time to finish."""

    @property
    def offset(self) -> int:
        """What is added to each code, to bring it into the instruction's range."""
        return 0

    @property
    def zero(self) -> int | None:
        """The operand that stands for a weight of zero; None for a type with minima."""
        return None if self.layout.zero is None else self.layout.zero + self.offset

    @property
    def activations(self) -> Activations:
        size, parts = self.layout.size, self.layout.parts
        # A block's sum must fit an i32: 255 * 32767 * 256 does, but not times the scales of parts.
        if parts > 1:
            return Activations(size, self.activation_type, 127, parts, self.part_sum_type)
        largest = 2 ** (self.activation_type.bits - 1) - 1
        return Activations(size, self.activation_type, largest, sum_factor=-(self.zero or -1))

    @property
    def longest_run(self) -> int:
        return self.layout.size

    @abstractmethod
    def operand(self, codes: Callable[[int], Value], step: int) -> Value: ...

    def inputs(self, token: Pointer, first: Index, steps: int) -> Callable[[int], Value]:
        """What each of `steps` steps, from the `first` on, takes of a token's activations."""
        return broadcasts(token.view(u32)[first], steps)

    def begin(self, token: Pointer, run: Index) -> Value:
        """The sum of a block's `run`th run, before its first step."""
        return constant(i32[tier().lanes], 0)

    @abstractmethod
    def add(self, run: Value, weights: Value, activations: Value) -> Value: ...

    def add_panel(
        self, runs: Sequence[Value], weights: Sequence[Value], activations: Value
    ) -> Iterable[Value]:
        """`add` for each group of a panel."""
        return (self.add(run, own, activations) for run, own in zip(runs, weights, strict=True))

    def widen(self, run: Value, factor: Value | None) -> Value:
        """A run's sum times its part's scale, as one i32 a row."""
        return run if factor is None else run * factor

    def holds_totals(self, tier: Tier) -> bool:
        """Whether the f32 totals stay in registers. Mostly not, as they change once a block."""
        return False

    def keeps_exponents(self, tier: Tier) -> bool:
        """Whether scales are kept as exponents, which Zen applies without using a multiplier."""
        return issubclass(self.layout, MXFP4) and tier.has(times_power_of_two)

    def cell_registers(self, tier: Tier) -> int:
        # A block with parts has its own sum beside the part's. Sixteen registers are too few for
        # both, and there the block's, which is touched less, is left to the stack.
        two_sums = self.layout.parts > 1 and tier.registers > 16
        return 1 + two_sums + self.holds_totals(tier)

    def unpack(self, block: QuantizedLayout) -> Unpacked:
        steps = block.size * self.activation_type.bytes // 4
        codes = cache(partial(block.codes_plus, self.offset))

        def operand(step: int | Stretched) -> Value:
            if isinstance(step, Stretched):
                own = block.stretch(step.stretch)
                return self.operand(partial(own.codes_plus, self.offset), step.place)
            return self.operand(codes, step)

        def scale(index: int) -> Value:
            if isinstance(block, MXFP4) and self.keeps_exponents(tier()):
                return block.exponent()
            if index and self.offset:
                return multiply_add(block.scale(), -self.offset, -block.minimum())
            return -block.minimum() if index else block.scale()

        weights = Vectors(steps, operand)
        scales = Vectors(2 if self.zero is None else 1, scale)
        if block.parts == 1:
            return Unpacked(weights, scales)
        part_scales = bytes_of(block.part_scales)
        factors = Vectors(block.parts, lambda part: part_scales(*[part] * self.factor_copies))
        if self.zero == 0:
            return Unpacked(weights, scales, factors)
        # In a block with parts, a zero is a minimum like any other.
        minima = part_scales if self.zero else bytes_of(block.part_minima)
        if self.activations.sum_type == f32:
            words = Vectors(block.parts, lambda part: minima(part).to(f32))
        else:
            words = Vectors(block.parts // 2, lambda pair: minima(2 * pair, 2 * pair + 1))
        return Unpacked(weights, scales, factors, words)

    def accumulate(self, totals: Totals, blocks: Iterable[Block], rolled: bool) -> None:
        with in_registers(totals if self.holds_totals(tier()) else {}) as held:
            for groups, tokens, _ in blocks:
                dots = self.dots(groups, tokens, rolled)
                adders = [self.block_adder(group) for group in groups]
                for t, token in enumerate(tokens):
                    trailer = Trailer.of(self.activations, token)
                    for g, plus_block in enumerate(adders):
                        if self.holds_totals(tier()):
                            held[g, t] = plus_block(held[g, t], dots[g, t], trailer)
                        else:
                            total = totals[g, t].load(tier().lanes)
                            totals[g, t].store(plus_block(total, dots[g, t], trailer))

    def dots(
        self, groups: Sequence[Unpacked], tokens: Sequence[Pointer], rolled: bool
    ) -> Registers:
        """The sum of part_scale * operand * activation over the block, exactly, in i32."""
        steps = groups[0].weights.length // self.layout.parts
        run = min(steps, self.longest_run)
        dots, sums = Registers(), Registers()
        most_held = GROUPS if rolled and self.multiplies_from_memory(tier()) else len(groups)

        def weights_at(group: int, place: Index | Stretched) -> Value:
            return groups[group].weights.at(place)

        def multiply(band: range, part: _Part, first: Index, count: int) -> None:
            inputs = [self.inputs(token, part.number * steps + first, count) for token in tokens]
            for step in range(count):
                place = part.step(first + step)
                held = {g: weights_at(g, place) for g in band[:most_held]}
                for t, words in enumerate(inputs):
                    activations = words(step).view(self.activation_type)
                    for panel in (range(g, g + GROUPS) for g in band[::GROUPS]):
                        weights = [held[g] if g in held else weights_at(g, place) for g in panel]
                        totals = self.add_panel([sums[g, t] for g in panel], weights, activations)
                        for g, total in zip(panel, totals, strict=True):
                            sums[g, t] = pin(total)

        def add_run(band: range, part: _Part, first: int) -> None:
            index = part.number * math.ceil(steps / run) + first // run
            for g, t in product(band, range(len(tokens))):
                sums[g, t] = self.begin(tokens[t], index)
            count = min(run, steps - first)
            multiplies = count * len(band) * len(tokens)
            if rolled and multiplies > MOST_UNROLLED and count % ROLLED_STEPS == 0:
                # The first steps stay outside the loop, as a sum of zero needs no addition.
                multiply(band, part, first, ROLLED_STEPS)
                for step in loop(ROLLED_STEPS, count, ROLLED_STEPS):
                    multiply(band, part, first + step, ROLLED_STEPS)
            else:
                multiply(band, part, first, count)
            for g in band:
                factor = scales.at(part.number) if (scales := part.scales[g]) else None
                for t in range(len(tokens)):
                    dots[g, t] += self.widen(sums[g, t], factor)
                    if factor is not None or (rolled and self.widens_first):
                        dots[g, t] = pin(dots[g, t])

        for cell in product(range(len(groups)), range(len(tokens))):
            dots[cell] = constant(i32[tier().lanes], 0)
        bands = [range(len(groups))[first : first + BAND] for first in range(0, len(groups), BAND)]
        for part in self._parts(groups, len(tokens), rolled):
            for first, band in product(range(0, steps, run), bands):
                add_run(band, part, first)
        return dots

    def _parts(self, groups: Sequence[Unpacked], tokens: int, rolled: bool) -> Iterator[_Part]:
        """Unrolled, or in a run-time loop over the parts or over their stretches."""
        layout, scales = self.layout, [group.part_scales for group in groups]
        steps = groups[0].weights.length // layout.parts
        can_loop = self.loops_over_stretches and layout.parts > 1 and layout.stretch_bytes
        # One token waits for memory, and a loop's preparations would interrupt the prefetches of
        # a single pair. Two pairs lose nothing, and unrolled they would take seconds to compile.
        if rolled or not can_loop or (tokens == 1 and len(groups) <= 2 * GROUPS):
            for part in steps_of(layout.parts, 1, rolled):
                yield _Part(part, partial(operator.add, part * steps), scales)
            return
        scales, count = list(map(_on_stack, scales)), layout.parts * STRETCH // layout.size
        for stretch in loop(layout.size // STRETCH):
            places = [Stretched(stretch, count * steps, place) for place in range(count * steps)]
            for part in range(count):
                yield _Part(stretch * count + part, places[part * steps :].__getitem__, scales)

    def block_adder(self, group: Unpacked) -> Callable[[Value, Value, Trailer], Value]:
        """A function of (total, dot, trailer) that gives a token's total plus the block's value."""
        assert group.scales
        scales = [group.scales.at(i) for i in range(group.scales.length)]
        return partial(self._plus_block, group, scales)

    def _plus_block(
        self, group: Unpacked, scales: list[Value], total: Value, dot: Value, token: Trailer
    ) -> Value:
        """`scales` is the scale and, if there is one, -minimum."""
        if self.keeps_exponents(tier()):
            return multiply_add(times_power_of_two(dot.to(f32), scales[0]), token.scale, total)
        if group.part_minima:
            minima = self._minima(group.part_minima, token)
            if self.zero is None:
                value = multiply_add(minima.to(f32), scales[1], dot.to(f32) * scales[0])
                return multiply_add(value, token.scale, total)
            dot -= minima * self.zero
        elif self.zero is None:
            total = multiply_add(scales[1], token.sums(0), total)
        elif self.zero and self.activations.sum_type == f32:
            # The activations bring -zero * their sum ready-made.
            value = multiply_add(dot.to(f32), token.scale, token.sums(0))
            return multiply_add(value, scales[0], total)
        return multiply_add(dot.to(f32) * token.scale, scales[0], total)

    def _minima(self, minima: Vectors, token: Trailer) -> Value:
        """The sum over the parts of the minimum times the activations' sum."""
        floats = self.activations.sum_type == f32
        total = constant((f32 if floats else i32)[tier().lanes], 0)
        for index in range(minima.length):
            a, b = minima.at(index), token.sums(index)
            total = multiply_add(a, b, total) if floats else total + dot_pairs(a, b)
        return total
