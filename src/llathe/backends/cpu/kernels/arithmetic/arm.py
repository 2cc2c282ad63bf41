"""Integer microkernels for Arm NEON, whose byte multiplies take both operands as signed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.arithmetic.base import (
    UNPACKING_TILE,
    WIDEST_TILE,
    Arithmetic,
    Block,
    Totals,
    Unpacked,
    Vectors,
    in_registers,
    steps_of,
)
from llathe.backends.cpu.kernels.arithmetic.integers import Integers, Trailer
from llathe.backends.cpu.kernels.layouts import GROUPS, QuantizedLayout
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
    loop,
    multiply_add,
    pin,
    pin_address,
    tier,
    u8,
    vector_of,
    widening_product,
)

TURN_COLUMNS = 32
"""In each turn of the loop over a long block."""
BIAS = 1.5 * 2**23
"""Floats near this are 1 apart: adding an i32 of under 2**22 to its bits adds it to its value."""


class SignedBytes(Integers):
    """Signed 8-bit codes times 8-bit activations, four products a lane, summed in 32 bits."""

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


class Smlal(SignedBytes):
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


class Sdot(SignedBytes):
    """Arm's dotprod (`sdot`), with as little else as can be in the vector pipelines.

    Clearing, converting and storing a vector each take the pipelines that multiply, and loading
    one does not. So sums are neither cleared nor converted where that can be helped:

    - A sum runs on through a block's parts. After each, it is multiplied by that part's scale less
      the next one's, which adds up to the same integer.
    - A short block's sum starts from the bits of BIAS, and so is a float already. The multiply-add
      that scales it also takes the bias off.
    """

    pairs_loads = True

    @property
    def biased(self) -> bool:
        """It needs a half float for a scale, so that BIAS * scale is exact."""
        return self.layout.size <= 32 and self.layout.scale is QuantizedLayout.scale

    @property
    def activations(self) -> Activations:
        """Their scale is applied last. A vector's load takes only multiples of 16 for offsets."""
        return replace(super().activations, scaled_sum=False, alignment=16)

    def cell_registers(self, tier: Tier) -> int:
        return 2

    def single_tile(self, tier: Tier) -> int:
        """It leaves its totals in memory, so a short block has one register a cell."""
        return WIDEST_TILE if self.layout.size <= 32 else UNPACKING_TILE

    def unpack(self, block: QuantizedLayout) -> Unpacked:
        """If `biased`, the last two scales are -BIAS * scale and BIAS."""
        plain = super().unpack(block)
        if plain.part_scales:
            factor, last = cache(plain.part_scales.at), block.parts - 1
            falls = Vectors(block.parts, lambda i: factor(i) - (factor(i + 1) if i < last else 0))
            return plain._replace(part_scales=falls)
        if not self.biased:
            return plain
        assert plain.scales
        count, given = plain.scales.length, cache(plain.scales.at)

        def scale(index: int) -> Value:
            if index < count:
                return given(index)
            return given(0) * -BIAS if index == count else constant(f32[4], BIAS)

        return plain._replace(scales=Vectors(count + 2, cache(scale)))

    def accumulate(self, totals: Totals, blocks: Iterable[Block], rolled: bool) -> None:
        # A tile that unpacks needs the registers for that, and one with parts for its second sums.
        holding = rolled and self.layout.parts == 1
        with in_registers(totals if holding else {}) as held:
            for groups, tokens, token_bytes in blocks:
                # One base and constant offsets, where LLVM would keep an address for each token.
                inputs = pin_address(tokens[0]).view(u8, token_bytes)
                rows, count = self._rows(groups), len(tokens) // self.token_unit
                dots = self._dots(rows, inputs, count, rolled)
                for t, values, scale in self._values(rows, inputs, count, dots):
                    for r, value in enumerate(values):
                        if holding:
                            held[r, t] = pin(multiply_add(value, scale, held[r, t]))
                        else:
                            totals[r, t].store(multiply_add(value, scale, totals[r, t].load(4)))

    def _rows(self, groups: Sequence[Unpacked]) -> Sequence[Unpacked]:
        """The weights of each vector of sums."""
        return groups

    def _codes(self, inputs: Pointer, t: int) -> Callable[[int], Value]:
        """What each step takes of `inputs` [tokens, bytes] for the `t`th token's sums."""
        return self.inputs(inputs[t], 0, TURN_COLUMNS // 4)

    def _trailer(self, inputs: Pointer, t: int) -> Trailer:
        return Trailer.of(self.activations, inputs[t])

    def _dots(
        self, rows: Sequence[Unpacked], inputs: Pointer, count: int, rolled: bool
    ) -> Registers:
        """The sum of part_scale * operand * activation over the block, on BIAS if `biased`."""
        dots, sums, zeros = Registers(), Registers(), constant(i32[4], 0)
        size, parts, length = self.layout.size, self.layout.parts, rows[0].weights.length
        turns = max(size // TURN_COLUMNS, 1)
        steps, part_steps = length // turns, length // parts
        for t in range(count):
            starts = [_scale(row, -1).view(i32) if self.biased else zeros for row in rows]
            for r, start in enumerate(starts):
                dots[r, t], sums[r, t] = zeros, pin(start)
        for turn in steps_of(turns, 1, rolled):
            columns = inputs[0, turn * TURN_COLUMNS].view(u8, *inputs.shape)
            codes = [self._codes(columns, t) for t in range(count)]
            for step in range(steps):
                weights = [row.weights.at(turn * steps + step) for row in rows]
                for t, read in enumerate(codes):
                    activations = read(step).view(i8)
                    for r, weight in enumerate(weights):
                        sums[r, t] = pin(self.add(sums[r, t], weight, activations))
                if parts > 1 and (step + 1) % part_steps == 0:
                    part = turn * (parts // turns) + step // part_steps
                    factors = [row.part_scales.at(part) for row in rows if row.part_scales]
                    for (r, factor), t in product(enumerate(factors), range(count)):
                        dots[r, t] = pin(dots[r, t] + sums[r, t] * factor)
        return dots if parts > 1 else sums

    def _values(
        self, rows: Sequence[Unpacked], inputs: Pointer, count: int, dots: Registers
    ) -> Iterator[tuple[int, list[Value], Value]]:
        """Each t, its rows' values but for the activations' scale, and that scale."""
        trailer = cache(partial(self._trailer, inputs))
        minima = _minima(rows, [trailer(t) for t in range(count)]) if rows[0].part_minima else {}
        scales = [_scale(row, 0) for row in rows]
        for t in range(count):
            if self.biased:
                # `fmla` overwrites its addend, which is cheaper to load again than to copy.
                addends = [_scale(row, -2) for row in rows]
                values = [
                    multiply_add(dots[r, t].view(f32), scales[r], addend)
                    for r, addend in enumerate(addends)
                ]
            else:
                values = [dots[r, t].to(f32) * scale for r, scale in enumerate(scales)]
            if self.zero is None:
                for r, row in enumerate(rows):
                    sums = minima[r, t] if minima else trailer(t).sums(0)
                    values[r] = multiply_add(sums, _scale(row, 1), values[r])
            yield t, values, self._trailer(inputs, t).scale


def _minima(rows: Sequence[Unpacked], trailers: Sequence[Trailer]) -> dict[tuple[int, int], Value]:
    """For each (row, token), the sum over the parts of the minimum times the activations' sum."""
    parts = [row.part_minima for row in rows if row.part_minima]
    found: dict[tuple[int, int], Value] = {}
    for part in range(parts[0].length):
        minima = [each.at(part) for each in parts]
        for (t, trailer), (r, minimum) in product(enumerate(trailers), enumerate(minima)):
            sums = trailer.sums(part)
            found[r, t] = pin(multiply_add(minimum, sums, found[r, t]) if part else minimum * sums)
    return found


def _scale(row: Unpacked, index: int) -> Value:
    assert row.scales
    return row.scales.at(index % row.scales.length)


class Smmla(Sdot):
    """Arm's i8mm (`smmla`): 2 rows by 2 tokens over 8 columns, twice `sdot`'s products.

    Every vector is such a 2 by 2, from the operands to the totals. A group's four rows are two
    halves, so its unpacked vectors come in twos. A pair of tokens keeps the totals of the first
    half in its first token's place, and those of the second half in the other's.
    """

    interleaves: bool = False
    """Whether a tile interleaves pairs of tokens itself. If not, `interleave` has done so."""
    token_unit = 2

    def for_single_tile(self, tokens: int) -> Arithmetic:
        # Below four tokens, rearranging the weights takes more instructions than it saves.
        return replace(self, interleaves=True) if tokens >= 4 else Sdot(self.layout)

    def widest_tile(self, tier: Tier) -> int:
        """Three pairs take 24 registers, and leave four for weights and four for the rest."""
        return 6

    def operand(self, codes: Callable[[int], Value], step: int) -> Value:
        read, half = partial(super().operand, codes), step % 2
        first, second = read(step - half).view(i32), read(step - half + 1).view(i32)
        return first.shuffle([2 * half + lane for lane in (0, 4, 1, 5)], second).view(i8)

    def add(self, run: Value, weights: Value, activations: Value) -> Value:
        return add_octets(run, weights, activations)

    def unpack(self, block: QuantizedLayout) -> Unpacked:
        def in_halves(vectors: Vectors) -> Vectors:
            whole = cache(vectors.at)

            def half(index: int) -> Value:
                return whole(index // 2).shuffle(index % 2 * 2 + row for row in (0, 0, 1, 1))

            return Vectors(2 * vectors.length, cache(half))

        weights, *scales = super().unpack(block)
        assert weights
        return Unpacked(weights, *(vectors and in_halves(vectors) for vectors in scales))

    def accumulate(self, totals: Totals, blocks: Iterable[Block], rolled: bool) -> None:
        by_pair = {(t % 2 * GROUPS + g, t // 2): place for (g, t), place in totals.items()}
        super().accumulate(by_pair, blocks, rolled)

    def order_totals(self, totals: Pointer, tokens: Index) -> None:
        for token in loop(0, tokens, 2):
            for group in range(GROUPS):
                places = [totals.view(f32, GROUPS, 4)[token + t, group] for t in range(2)]
                low, high = (place.load(4) for place in places)
                for t, place in enumerate(places):
                    place.store(low.shuffle(range(t, 8, 2), high))

    @property
    def interleaved_bytes(self) -> int:
        """Each token's share of a pair's block."""
        return self.layout.size + 16 * ((self._trailer_vectors + 1) // 2)

    def interleave(self, pair: Pointer, target: Pointer) -> None:
        """Write a `pair`'s block [2, bytes] as the vectors that a tile reads, to each in turn."""
        reader = replace(self, interleaves=True)
        for column in loop(0, self.layout.size, 16):
            read = reader._codes(pair[0, column].view(u8, *pair.shape), 0)
            for step in range(2):
                target[step, column].view(i8).store(read(step))
        scale, sums = reader._trailer(pair, 0)
        for index in range(self._trailer_vectors):
            self._in_trailer(target, 0, index).store(sums(index - 1) if index else scale)

    @property
    def _trailer_vectors(self) -> int:
        """The scale and, for a type with minima, the sums."""
        return 1 + self.layout.parts * (self.zero is None)

    def _in_trailer(self, inputs: Pointer, t: int, index: int) -> Pointer:
        return inputs[2 * t + index % 2, self.layout.size + index // 2 * 16].view(f32)

    def _rows(self, groups: Sequence[Unpacked]) -> Sequence[Unpacked]:
        def half_of(vectors: Vectors, half: int) -> Vectors:
            return Vectors(vectors.length // 2, lambda index: vectors.at(2 * index + half))

        return [
            Unpacked(half_of(group.weights, half), *(x and half_of(x, half) for x in group[1:]))
            for half in range(2)
            for group in groups
        ]

    def _codes(self, inputs: Pointer, t: int) -> Callable[[int], Value]:
        """A step has eight codes of each of the `t`th pair's tokens."""

        def load(step: int) -> Value:
            return inputs[2 * t + step % 2, step // 2 * 16].view(i8).load(16)

        @cache
        def two(step: int) -> tuple[Value, Value]:
            # Pinned, or LLVM loads each half straight into its lane, at twice the micro-operations.
            a, b = (pin(load(step + token).view(i64)) for token in range(2))
            later, earlier = (pin(a.shuffle([i, 2 + i], b)).view(i8) for i in (1, 0))
            return earlier, later

        return (lambda step: two(step - step % 2)[step % 2]) if self.interleaves else load

    def _trailer(self, inputs: Pointer, t: int) -> Trailer:
        form, pair = self.activations, [inputs[2 * t], inputs[2 * t + 1]]

        @cache
        def vector(index: int) -> Value:
            if not self.interleaves:
                return self._in_trailer(inputs, t, index).load(4)
            words = [form.sums(x)[index - 1].load() if index else form.scale(x) for x in pair]
            return vector_of(words * 2)

        return Trailer(vector(0), lambda part: vector(1 + part))
