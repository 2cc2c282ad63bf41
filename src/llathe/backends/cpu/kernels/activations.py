"""Activation quantization: a matmul's input as its tiles read it, [slice, token, block].

A slice is a few hundred columns. All tokens' parts of it lie together, so a tile walks memory in
order. Quantization never looks beyond one block of one token, so a token's numbers are the same
in any batch.
"""

import math
from collections.abc import Iterable
from functools import reduce

from llathe.frozen import Frozen
from llathe.jit import (
    Pointer,
    Type,
    Value,
    f32,
    i8,
    i16,
    i32,
    maximum,
    nearest,
    select,
    to_bfloat,
    u8,
    u16,
)

SLACK_BYTES = 2**14
"""Readable memory that must follow: `smmla` reads 2 tokens and AMX 16, however few are left."""


class Activations(Frozen):
    """The format of one block of one token's activations.

    A block is `size` f32, or BF16 as u16; or `size` codes, their f32 scale, and their sums.
    """

    size: int
    type: Type = f32
    largest_code: int = 0
    parts: int = 1
    sum_type: Type = f32
    """Each part has the sum of its codes."""
    sum_factor: int = 1
    """With one part, the sum comes multiplied by this and, if it is an f32, by the scale."""
    scaled_sum: bool = True
    """If not, even an f32 sum comes without the scale."""
    alignment: int = 1

    @property
    def quantized(self) -> bool:
        return self.type.kind == "i"

    @property
    def name(self) -> str:
        return f"int{self.type.bits}" if self.quantized else {f32: "f32", u16: "bf16"}[self.type]

    @property
    def bytes(self) -> int:
        trailer = 4 + self._sums_count * self.sum_type.bytes if self.quantized else 0
        return math.ceil((self._values_bytes + trailer) / self.alignment) * self.alignment

    def scale(self, block: Pointer) -> Value:
        return self._trailer(block).load()

    def sums(self, block: Pointer) -> Pointer:
        return self._trailer(block)[1].view(self.sum_type)

    def peak(self, source: Pointer) -> Value:
        """The magnitude that decides the scale of `size` floats."""
        run = min(32, self.size)
        return _largest(self._magnitudes(source[at].load(run)) for at in range(0, self.size, run))

    def _magnitudes(self, values: Value) -> Value:
        return abs(values)

    def encode(self, source: Pointer, peak: Value, block: Pointer) -> None:
        """Write `size` floats from `source` as a block. Only codes need their `peak`."""
        run = min(32, self.size // self.parts)
        values = [source[offset].load(run) for offset in range(0, self.size, run)]
        if not self.quantized:
            for index, value in enumerate(values):
                stored = value if self.type == f32 else to_bfloat(value)
                block.view(self.type, run)[index].store(stored)
            return
        scale = peak * (1 / self.largest_code)
        inverse = select(peak > 1e-30, self.largest_code / peak, 0)
        codes = [nearest(value * inverse) for value in values]
        for index, run_codes in enumerate(codes):
            block.view(self.type, run)[index].store(self._in_order(run_codes.to(self.type)))
        self._trailer(block).store(scale)
        self._store_sums(codes, scale, block)

    def _store_sums(self, codes: list[Value], scale: Value, block: Pointer) -> None:
        if self.parts == 1:
            total = reduce(Value.__add__, codes).sum()
            scaled = self.scaled_sum and self.sum_type == f32
            factor = scale * self.sum_factor if scaled else self.sum_factor
            self.sums(block).store(total.to(self.sum_type) * factor)
        else:
            for part, part_codes in enumerate(codes):
                self.sums(block)[part].store(part_codes.sum().to(self.sum_type))

    def _in_order(self, codes: Value) -> Value:
        """Weights widen to 16 bits as a word's even bytes and then its odd ones: match that."""
        if self.type != i16:
            return codes
        return codes.shuffle(i + j for i in range(0, codes.type.lanes, 4) for j in (0, 2, 1, 3))

    @property
    def _sums_count(self) -> int:
        return self.parts

    @property
    def _values_bytes(self) -> int:
        return self.size * self.type.bytes

    def _trailer(self, block: Pointer) -> Pointer:
        return block.view(u8)[self._values_bytes].view(f32)


class RunActivations(Activations):
    """8-bit activations with two i16 sums, times `sum_factor` and wrapped, for each run in a part.

    One is over the first two of every four codes, and one over the last two: the lanes that a
    multiply of byte pairs adds them into.
    """

    run: int = 32
    """Codes in a run. A part's last run may be shorter."""

    def _store_sums(self, codes: list[Value], scale: Value, block: Pointer) -> None:
        runs = (
            part[first : first + self.run]
            for part in codes
            for first in range(0, part.type.lanes, self.run)
        )
        for index, run in enumerate(runs):
            quad = reduce(Value.__add__, (run[at : at + 4] for at in range(0, run.type.lanes, 4)))
            self.sums(block)[2 * index].store(((quad[::2] + quad[1::2]) * self.sum_factor).to(i16))

    @property
    def _sums_count(self) -> int:
        return 2 * self.parts * math.ceil(self.size // self.parts / self.run)


class PairedActivations(Activations):
    """8-bit activations with an i16 factor for each pair of codes, stored after the codes.

    Two codes of one sign add up to 128 at most, so that their products with any unsigned bytes add
    up to an i16. Since each pair uses that whole range, this rounds less than plain 8 bits do.
    """

    def _magnitudes(self, values: Value) -> Value:
        other = values.shuffle(lane ^ 1 for lane in range(values.type.lanes))
        return maximum(maximum(abs(values), abs(other)), abs(values + other))

    def encode(self, source: Pointer, peak: Value, block: Pointer) -> None:
        run = min(32, self.size)
        values = [source[offset].load(run) for offset in range(0, self.size, run)]
        spans = list(map(self._magnitudes, values))
        # A block's sum of weight * code * factor must fit an i32.
        largest_factor = 2**31 // (2**7 * 2**7 * self.size) - 1
        inverse = select(peak > 1e-30, largest_factor / peak, 0)
        products = []
        for index, (value, span) in enumerate(zip(values, spans, strict=True)):
            factors = maximum(1, nearest(span * inverse + 0.5))
            codes = nearest(value * (inverse * self.largest_code) / factors.to(f32))
            block.view(i8, run)[index].store(codes.to(i8))
            block.view(u8)[self.size + index * run].view(i16).store(factors[::2].to(i16))
            products.append(codes * factors)
        self._trailer(block).store(peak * (1 / (largest_factor * self.largest_code)))
        self.sums(block).store(reduce(Value.__add__, products).sum() * self.sum_factor)

    @property
    def _values_bytes(self) -> int:
        return 2 * self.size


def _largest(sizes: Iterable[Value]) -> Value:
    """Compared as integers, NaN is the largest: it reaches the scale and then the logits."""
    return reduce(maximum, (size.view(i32) for size in sizes)).max().view(f32)
