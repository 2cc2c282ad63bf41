"""Integer microkernels for Arm NEON, whose byte multiplies take both operands as signed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from llathe.backends.cpu.kernels.arithmetic.base import Arithmetic, Unpacked, steps_of
from llathe.backends.cpu.kernels.arithmetic.integers import Integers
from llathe.jit import (
    Index,
    Pointer,
    Registers,
    Tier,
    Value,
    add_octets,
    add_signed_quads,
    constant,
    f32,
    i8,
    i16,
    i32,
    i64,
    pin,
    tier,
    widening_product,
)


@dataclass(frozen=True)
class Sdot(Integers):
    """Arm's dotprod (`sdot`): signed 8-bit codes times 8-bit activations, summed in 32 bits."""

    part_sum_type = f32

    @property
    def offset(self) -> int:
        if self.layout.zero is None:
            return -128 if self.layout.width == 8 else 0
        return -self.layout.zero

    def operand(self, codes: Callable[[int], Value], step: int) -> Value:
        return codes(4 * step).view(i8)

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        return add_signed_quads(run, weights, activations)


@dataclass(frozen=True)
class Smlal(Sdot):
    """Plain NEON (`smlal`): each byte lane accumulates its own products in 16 bits."""

    @property
    def longest_run(self) -> int:
        # Activations are within 127: 32 steps for Q4_0's codes, and 2 for whole bytes.
        layout = self.layout
        largest = -self.offset or (layout.largest if layout.zero == 0 else (1 << layout.width) - 1)
        return (2**15 - 1) // (largest * 127)

    def cell_registers(self, tier: Tier) -> int:
        return 3

    def begin(self, token: Pointer, run: Index) -> Value:
        return constant(i16[4 * tier().lanes], 0)

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        return run + widening_product(weights, activations)

    def widen(self, run: Value, factor: Value | None) -> Value:
        pairs = run[0::2].to(i32) + run[1::2].to(i32)
        return super().widen(pairs[0::2] + pairs[1::2], factor)


@dataclass(frozen=True)
class Smmla(Sdot):
    """Arm's i8mm (`smmla`): 2 tokens by 2 rows over 8 columns, twice `sdot`'s products.

    A group's four rows are two halves. Its operands come in twos, one for each half.
    """

    def for_single_tile(self, tokens: int) -> Arithmetic:
        # Below four tokens, rearranging the weights takes more instructions than it saves.
        return self if tokens >= 4 else Sdot(self.layout)

    def widest_tile(self, tier: Tier) -> int:
        return super().widest_tile(tier) // 2 * 2

    def operand(self, codes: Callable[[int], Value], step: int) -> Value:
        read, half = partial(super().operand, codes), step % 2
        first, second = read(step - half).view(i32), read(step - half + 1).view(i32)
        return first.shuffle([2 * half + lane for lane in (0, 4, 1, 5)], second).view(i8)

    def dots(
        self, groups: Sequence[Unpacked], tokens: Sequence[Pointer], rolled: bool
    ) -> Registers:
        pairs = range(0, len(tokens), 2)
        halves = list(product(range(len(groups)), range(2)))
        steps, zeros = groups[0].weights.length // self.layout.parts, constant(i32[4], 0)
        sums_2x2 = Registers()
        for cell in product(halves, range(len(pairs))):
            sums_2x2[cell] = zeros
        for part in steps_of(self.layout.parts, 1, rolled):
            sums = dict.fromkeys(product(halves, range(len(pairs))), zeros)
            for octet in range(steps // 2):
                step = part * steps + 2 * octet
                if octet % 2 == 0:
                    inputs = [_interleaved(tokens[t : t + 2], step) for t in pairs]
                weights = {(g, half): groups[g].weights.at(step + half) for g, half in halves}
                for p, octets in enumerate(inputs):
                    activations = octets[octet % 2]
                    for key, weight in weights.items():
                        sums[key, p] = pin(add_octets(sums[key, p], weight, activations))
            for g, half in halves:
                scales = groups[g].part_scales
                factor = (
                    scales.at(part).shuffle(2 * half + i // 2 for i in range(4)) if scales else None
                )
                for p in range(len(pairs)):
                    cell = (g, half), p
                    sums_2x2[cell] = pin(sums_2x2[cell] + self.widen(sums[cell], factor))
        dots = Registers()
        for g, t in product(range(len(groups)), range(len(tokens))):
            low, high = (sums_2x2[(g, half), t // 2] for half in range(2))
            dots[g, t] = low.shuffle(range(t % 2, 8, 2), high)
        return dots


def _interleaved(pair: Sequence[Pointer], step: Index) -> tuple[Value, Value]:
    """Two tokens' next eight bytes side by side, and the eight after. A lone token is doubled."""
    # Pinned, or LLVM loads each half straight into its lane, at twice the micro-operations.
    words = [pin(token.view(i32)[step].view(i64).load(2)) for token in pair]
    later, earlier = (pin(words[0].shuffle([i, 2 + i], words[-1])).view(i8) for i in (1, 0))
    return earlier, later
