"""The scale search for a super-block of 256 weights. A grid is a sub-block's scale and zero.

Each sub-block tries the grids around the one that just spans its weights, and keeps the one that
loses least. Only grids that the type can store are tried. In the K types, scales are small integers
in a shared unit, so a fit in real numbers would lose much of its gain to rounding.

A lane is a sub-block: all of them search at once, and nothing is summed across lanes.
"""

from functools import reduce

from llathe.formats.tensor import LARGEST_HALF
from llathe.frozen import Frozen
from llathe.jit import (
    Pointer,
    Value,
    Variable,
    Work,
    clamp,
    constant,
    f32,
    from_half,
    loop,
    maximum,
    minimum,
    nearest,
    select,
    to_half,
    u8,
    u16,
)

SUPER_BLOCK = 256


class Scales(Frozen):
    """A scale for each sub-block, each a whole multiple of the super-block's F16 `unit`."""

    unit: Value
    values: Value

    @property
    def codes(self) -> Value:
        return nearest(self.values / self.unit)


def fit_offset_k(work: Work, floats: Pointer, codes: Pointer, top: int) -> tuple[Scales, Scales]:
    """Scales and minimums of 6 bits: a weight is `scale * code - minimum`, in sub-blocks of 32."""
    search = _Search(work, floats, 32, top)
    depth, high = maximum(-search.low, 0), search.high
    step = (high + depth) / top
    # The units leave even the widest sub-block some room to try wider grids.
    scale_unit, minimum_unit = _unit(step.max() / 61), _unit(depth.max() / 61)
    # Trials move the grid's ends in fractions of a step, but never by less than a unit.
    low_stride = maximum(step * 0.15 / minimum_unit, 1)
    high_stride = maximum(step * (0.27 / top) / scale_unit, 1)
    for lower in loop(-3, 3):
        minimums = _whole(depth / minimum_unit + lower.to(f32) * low_stride, 0, 63)
        spanning = (high + minimums * minimum_unit) / (top * scale_unit)
        for higher in loop(-2, 4):
            scales = _whole(spanning + higher.to(f32) * high_stride, 1, 63)
            step = scales * scale_unit
            search.attempt(step, minimums * minimum_unit / step)
    step, zero = search.finish(codes)
    return Scales(scale_unit, step), Scales(minimum_unit, zero * step)


def fit_symmetric_k(work: Work, floats: Pointer, codes: Pointer) -> Scales:
    """Signed scales of 8 bits: a weight is `scale * (code - 32)`, in sub-blocks of 16."""
    search = _Search(work, floats, 16, 63)
    sign, step = search.symmetric_step()
    unit = _unit(step.max() / 118)
    stride = maximum(step * (0.3 / 32) / unit, 1)
    # Among 64 codes a wider grid costs little, and one of them will happen to suit 16 weights.
    for wider in loop(-2, 14):
        scales = sign * _whole(step / unit + wider.to(f32) * stride, 1, 127)
        search.attempt(scales * unit, constant(scales.type, 32))
    step, _ = search.finish(codes)
    return Scales(unit, step)


def fit_offset(work: Work, floats: Pointer, codes: Pointer) -> tuple[Value, Value]:
    """Scales and minimums that F16 holds, for blocks of 32: `scale * code + minimum`."""
    search = _Search(work, floats, 32, 31)
    stride = (search.high - search.low) / 31
    for lower in loop(-2, 3):
        low = clamp(search.low + lower.to(f32) * 0.2 * stride, -LARGEST_HALF, LARGEST_HALF)
        low = from_half(to_half(low))
        for higher in loop(-2, 4):
            step = _unit((search.high + higher.to(f32) * 0.3 * stride - low) / 31)
            search.attempt(step, -low / step)
    step, zero = search.finish(codes)
    return step, -zero * step


def fit_symmetric(work: Work, floats: Pointer, codes: Pointer) -> Value:
    """Signed scales that F16 holds, for blocks of 32: `scale * (code - 16)`."""
    search = _Search(work, floats, 32, 31)
    sign, spanning = search.symmetric_step()
    for wider in loop(-3, 13):
        step = sign * _unit(spanning * (1 + wider.to(f32) * (0.15 / 16)))
        search.attempt(step, constant(step.type, 16))
    return search.finish(codes)[0]


class _Search:
    """The best grid so far for each sub-block of `size` weights, whose codes are 0 to `top`."""

    def __init__(self, work: Work, floats: Pointer, size: int, top: int) -> None:
        self._rows, self._size, self._top = floats.view(f32, size), size, top
        self._lanes = lanes = SUPER_BLOCK // size
        self._columns, self._importance = (work.scratch(f32, size, lanes) for _ in range(2))
        for column in loop(size):
            for lane in range(lanes):
                self._columns[column, lane].store(self._rows[lane, column].load())
        columns = [self._columns[index].load(lanes) for index in range(size)]
        self.low, self.high = reduce(minimum, columns), reduce(maximum, columns)
        # With equal importance the best grids would clip large weights, and shrink the matrix.
        # Outliers count for far more again: a few of them carry a model's largest activations.
        typical = reduce(Value.__add__, map(abs, columns)) / size
        for index, x in enumerate(columns):
            excess = x * x / (16 * typical * typical + 1e-30)
            self._importance[index].store((typical + abs(x)) * (1 + excess * excess))
        self._least_error = Variable(constant(f32[lanes], float("inf")))
        self._step, self._zero = (Variable(constant(f32[lanes], 0)) for _ in range(2))

    def symmetric_step(self) -> tuple[Value, Value]:
        """The sign and size of the step that spans the weights with zero at the middle code.

        Codes reach further below the middle than above, so the sign puts the largest weight there.
        """
        sign = select(self.high > -self.low, constant(f32, -1), 1)
        return sign, maximum(self.high, -self.low) / ((self._top + 1) // 2)

    def attempt(self, step: Value, zero: Value) -> None:
        """Try the grid `step * (code - zero)`."""
        inverse = 1 / step
        terms = []
        for index in range(self._size):
            y = self._columns[index].load(self._lanes) * inverse + zero
            miss = y - _whole(y, 0, self._top)
            terms.append(miss * miss * self._importance[index].load(self._lanes))
        error = reduce(Value.__add__, terms) * step * step
        better = error < self._least_error.value
        self._least_error.value = minimum(error, self._least_error.value)
        self._step.value = select(better, step, self._step.value)
        self._zero.value = select(better, zero, self._zero.value)

    def finish(self, codes: Pointer) -> tuple[Value, Value]:
        """Write the best grids' codes, and return their steps and zeros."""
        step, zero = self._step.value, self._zero.value
        inverse = 1 / step
        for lane in loop(self._lanes):
            y = self._rows[lane].load(self._size) * inverse[lane] + zero[lane]
            codes.view(u8, self._size)[lane].store(nearest(clamp(y, 0, self._top)).to(u8))
        return step, zero


def _whole(x: Value, low: int, high: int) -> Value:
    return nearest(clamp(x, low, high)).to(f32)


def _unit(x: Value) -> Value:
    """`x` rounded up to an F16, and never zero. Small weights' units are coarse subnormals."""
    x = maximum(x, 2.0**-24)
    half = to_half(x)
    return from_half(half + (from_half(half) < x).to(u16))
