"""Floating-point microkernels, with f32 accumulators that stay in registers across blocks."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import product

from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.arithmetic.base import (
    Arithmetic,
    Block,
    TileShape,
    Totals,
    Unpacked,
    Vectors,
    broadcasts,
    bytes_of,
    in_registers,
    steps_of,
)
from llathe.backends.cpu.kernels.layouts import FloatLayout, Layout, QuantizedLayout
from llathe.jit import (
    Registers,
    Tier,
    Value,
    add_bfloat_pairs,
    f32,
    multiply_add,
    pin,
    pin_address,
    tier,
    u16,
)

UNROLL = 8


def _add_product(total: Value, a: Value, b: Value) -> Value:
    return multiply_add(a, b, total)


def outer_product(
    total: Registers,
    vectors: Sequence[Callable[[], Value]],
    scalars: Sequence[Callable[[], Value]],
    add: Callable[[Value, Value, Value], Value] = _add_product,
) -> None:
    """total[v, s] += vectors[v] * scalars[s], holding the shorter side in registers."""
    left = [cache(vector) for vector in vectors]
    # A scalar that is loaded again for each use becomes a part of that instruction. That trades
    # instructions for loads, so half of them do it with two vectors, and a sixth with four.
    shared = len(scalars) * (len(left) + 1) // 6 if tier().embedded_broadcast else len(scalars)
    right = [cache(scalar) if s < shared else scalar for s, scalar in enumerate(scalars)]
    cells = list(product(range(len(left)), range(len(right))))
    # Scalars that are lanes of a register stay there for several calls in any case.
    by_vector = len(left) > len(right) or tier().by_lane
    for v, s in cells if by_vector else sorted(cells, key=lambda cell: cell[1]):
        total[v, s] = pin(add(total[v, s], left[v](), right[s]()))


class Fma(Arithmetic):
    """f32 multiply-adds: weights are dequantized in registers, and activations stay f32."""

    add = staticmethod(_add_product)

    @property
    def activations(self) -> Activations:
        return Activations(self.layout.size)

    def long_tile(self, tier: Tier) -> TileShape | None:
        return TileShape(2, 6) if tier.embedded_broadcast else None

    def takes_two_pairs(self, tier: Tier) -> bool:
        return tier.lanes == 8 and issubclass(self.layout, FloatLayout)

    def unpack(self, block: Layout) -> Unpacked:
        if isinstance(block, FloatLayout):
            return Unpacked(Vectors(block.size, block.weight))
        assert isinstance(block, QuantizedLayout)
        codes = bytes_of(block.codes)

        @cache
        def line(part: int) -> tuple[Value, Value]:
            """weight = code * slope + offset."""

            def factor(read: Callable[[int], Value]) -> Value | int:
                return bytes_of(read)(part).to(f32) if block.parts > 1 else 1

            slope = block.scale() * factor(block.part_scales)
            if block.zero is not None:
                return slope, slope * -block.zero
            return slope, -block.minimum() * factor(block.part_minima)

        def weight(index: int) -> Value:
            return multiply_add(codes(index).to(f32), *line(index * block.parts // block.size))

        return Unpacked(Vectors(block.size, weight))

    def accumulate(self, totals: Totals, blocks: Iterable[Block], rolled: bool) -> None:
        with in_registers(totals) as total:
            for groups, tokens, token_bytes in blocks:
                for first in steps_of(groups[0].weights.length, UNROLL, rolled):
                    start = pin_address(tokens[0].view(f32)[first]).view(f32, token_bytes // 4)
                    inputs = [broadcasts(start[t], UNROLL) for t in range(len(tokens))]
                    for step in range(UNROLL):
                        weights = [partial(group.weights.at, first + step) for group in groups]
                        outer_product(total, weights, [partial(x, step) for x in inputs], self.add)


class Vdpbf16ps(Fma):
    """AVX-512 BF16: BF16 weights times activations that are rounded to BF16."""

    add = staticmethod(add_bfloat_pairs)

    @property
    def activations(self) -> Activations:
        return Activations(self.layout.size, u16)

    def unpack(self, block: Layout) -> Unpacked:
        return Unpacked(Vectors(block.size // 2, lambda step: block.word(4 * step)))
