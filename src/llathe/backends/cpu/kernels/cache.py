"""The paged KV cache's memory layout, for one head in one page, in each cache type.

Both are stored in strips that are 32 wide. A strip of keys is [head_size, 32 positions] and a
strip of values [PAGE_SIZE, 32 columns]. So scores and outputs are both sums of scalar times
vector, with nothing to add across lanes, and a head's page is read from its start to its end.
"""

import math

from llathe.formats.tensor import LARGEST_BFLOAT, LARGEST_HALF
from llathe.frozen import Frozen
from llathe.graph import Attention
from llathe.jit import (
    CACHE_LINE,
    Index,
    Pointer,
    Type,
    Value,
    clamp,
    f32,
    from_bfloat,
    from_half,
    i8,
    i32,
    loop,
    minimum,
    nearest,
    select,
    spans,
    tier,
    to_bfloat,
    to_half,
    u8,
    u16,
)

PAGE_SIZE = 128
"""Positions in a page, which is also the segment of the softmax: long enough to amortize merging
segments, and short enough that one head at 8,192 positions is work for 64 threads."""
STRIP = 32


class HeadPage(Frozen):
    """One KV head's part of a page.

    Keys, then values; for q8_0, then a half-float scale for each 32 columns of each. With a
    `latent_size` there are no values, since they are the keys' last columns.
    """

    kv: str
    head_size: int
    latent_size: int = 0

    @classmethod
    def of(cls, node: Attention, kv: str) -> "HeadPage":
        return cls(kv, node.head_size, node.latent_size)

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def type(self) -> Type:
        return {"f16": u16, "bf16": u16, "f32": f32, "q8_0": i8}[self.kv]

    @property
    def padded_size(self) -> int:
        """Values are padded to whole vectors of the widest tier."""
        return math.ceil(self.value_size / 16) * 16

    @property
    def bytes(self) -> int:
        scales = 2 * PAGE_SIZE * math.ceil(self.head_size / STRIP) * u16.bytes
        total = self._scales_start + (scales if self.kv == "q8_0" else 0)
        return math.ceil(total / CACHE_LINE) * CACHE_LINE

    def store(self, page: Pointer, slot: Value, key: Pointer, value: Pointer) -> None:
        """Write one position's key and value, each f32 [head_size]."""
        for first in range(0, self.head_size, STRIP):
            count = min(STRIP, self.head_size - first)
            codes = self._encode(key[first].load(count), self._scale(page, 0, slot, first))
            for offset in range(count):
                self._key(page, slot, first + offset).store(codes[offset])
            if not self.latent_size:
                codes = self._encode(value[first].load(count), self._scale(page, 1, slot, first))
                self._value(page, slot, first).store(codes)

    def keys(self, page: Pointer, slot: Value, offset: int, column: Index) -> Value:
        """A column of the keys from `slot + offset` on. Those must be in `slot`'s strip."""
        lanes = tier().lanes
        codes = self._key(page, slot, column)[offset].load(lanes)
        return self._decode(codes, self._scale(page, 0, slot, column)[offset], lanes)

    def values(self, page: Pointer, slot: Index, column: Index, offset: int) -> Value:
        """A position's value from `column + offset` on. That must be in `column`'s strip."""
        codes = self._value(page, slot, column)[offset].load(tier().lanes)
        return self._decode(codes, self._scale(page, 1, slot, column), 1)

    def unfold(self, page: Pointer, slots: Value, values: "HeadPage", target: Pointer) -> None:
        """Copy the latent columns of the first `slots` keys, as the values of a float32 page.

        What is not finite becomes zero, since 0 * NaN would reach the queries that it is hidden
        from. The others get it through the key.
        """
        lanes, start = tier().lanes, self.head_size - self.latent_size
        for slot in loop(0, slots, lanes):
            for first, count in spans(self.latent_size, lanes):
                columns = [self.keys(page, slot, 0, start + first + i) for i in range(count)]
                finite = [select(abs(x) < float("inf"), x, 0) for x in columns]
                for offset, row in enumerate(transposed(finite + finite[:1] * (lanes - count))):
                    values._value(target, slot + offset, first).store(row)

    @property
    def _scales_start(self) -> int:
        return (
            PAGE_SIZE
            * (self.head_size + self.padded_size * (not self.latent_size))
            * self.type.bytes
        )

    def _key(self, page: Pointer, slot: Value, column: Index) -> Pointer:
        return page.view(self.type, self.head_size, STRIP)[slot // STRIP, column, slot % STRIP]

    def _value(self, page: Pointer, slot: Index, column: Index) -> Pointer:
        first = column // STRIP * STRIP
        width = minimum(STRIP, self.padded_size - first) if self.padded_size % STRIP else STRIP
        strip = page.view(self.type, PAGE_SIZE)[self.head_size + first]
        return strip.view(self.type, width)[slot, column - first]

    def _scale(self, page: Pointer, side: int, slot: Index, column: Index) -> Pointer:
        scales = page.view(u8)[self._scales_start].view(u16, 2, PAGE_SIZE)
        return scales[column // STRIP, side, slot]

    def _encode(self, x: Value, scale_place: Pointer) -> Value:
        """Values saturate, since a cached infinity would give NaN even at a weight of zero."""
        if self.kv == "f16":
            return _saturated_half(x)
        if self.kv == "bf16":
            return to_bfloat(clamp(x, -LARGEST_BFLOAT, LARGEST_BFLOAT))
        if self.kv == "q8_0":
            half = _saturated_half(abs(x).view(i32).padded(STRIP).max().view(f32) / 127)
            scale_place.store(half)
            scale = from_half(half)
            return nearest(clamp(x / select(scale > 0, scale, 1), -127, 127)).to(i8)
        return x

    def _decode(self, codes: Value, scale_place: Pointer, scales: int) -> Value:
        if self.kv == "f16":
            return from_half(codes)
        if self.kv == "bf16":
            return from_bfloat(codes)
        if self.kv == "q8_0":
            return codes.to(f32) * from_half(scale_place.load(scales))
        return codes


def transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, by swapping the corners of ever smaller squares."""
    size = len(rows)
    for step in (size >> n for n in range(1, size.bit_length())):
        low = [size + lane - step if lane & step else lane for lane in range(size)]
        high = [lane + step for lane in low]
        rows = [
            rows[row & ~step].shuffle(high if row & step else low, rows[row | step])
            for row in range(size)
        ]
    return rows


def _saturated_half(x: Value) -> Value:
    return to_half(clamp(x, -LARGEST_HALF, LARGEST_HALF))
