"""The kernel that writes GGUF's blocks, with one encoder for each type.

Q8_0, Q4_0 and MXFP4 are rounded as llama.cpp rounds them, which is quick and gives the same bytes.
The K types and their fall-backs take their scales from `search`. Vector lengths are fixed and
nothing is fused, so every tier writes the same bytes.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from operator import add, or_

from llathe.formats.quantize.search import (
    SUPER_BLOCK,
    fit_offset,
    fit_offset_k,
    fit_symmetric,
    fit_symmetric_k,
)
from llathe.formats.tensor import MXFP4_LEVELS, TensorType
from llathe.jit import (
    Pointer,
    Value,
    Work,
    constant,
    f32,
    from_bfloat,
    from_half,
    i32,
    i64,
    kernel,
    loop,
    maximum,
    minimum,
    nearest,
    select,
    to_bfloat,
    to_half,
    u8,
    u16,
    u32,
)

RUN = 32
"""Weights in a vector."""


def item_size(type: TensorType) -> int:
    """The weights that `type`'s encoder takes at once."""
    return RUN if type.name in ROUNDED else SUPER_BLOCK


@kernel
def encode(
    work: Work, source: Pointer, out: Pointer, *, given: TensorType, wanted: TensorType
) -> None:
    """An item is `item_size` weights, which must be finite and in `wanted`'s range."""
    size = item_size(wanted)
    source, out = source.view(u8, given.row_bytes(size)), out.view(u8, wanted.row_bytes(size))
    widen = {"F16": from_half, "BF16": from_bfloat}.get(given.name)
    for item in work.items():
        stored = source[item].view(u16 if widen else f32)
        floats = work.scratch(f32, size) if widen else stored
        if widen:
            for start in range(0, size, RUN):
                floats[start].store(widen(stored[start].load(RUN)))
        (ROUNDED | SEARCHED)[wanted.name](work, floats, out[item])


def _float(narrow: Callable[[Value], Value], work: Work, floats: Pointer, block: Pointer) -> None:
    block.view(u16).store(narrow(floats.load(RUN)))


def _q8_0(work: Work, floats: Pointer, block: Pointer) -> None:
    x = floats.load(RUN)
    scale = abs(x).max() / 127
    y = x * _inverse(scale)
    # Ties go away from zero, as with C's roundf.
    codes = nearest(select(abs(y - nearest(y).to(f32)) == 0.5, y * 1.001, y))
    _store(block, to_half(scale), codes.to(u8))


def _q4_0(work: Work, floats: Pointer, block: Pointer) -> None:
    """The first weight of the largest size takes the lowest code."""
    x = floats.load(RUN)
    first = select(abs(x) == abs(x).max(), constant(i32, range(RUN)), RUN - 1).min()
    scale = floats[first.to(i64)].load() / -8
    y = x * _inverse(scale) + 8.5
    floor = nearest(y) - (nearest(y).to(f32) > y).to(i32)
    _store(block, to_half(scale), _nibbles(minimum(floor, 15).to(u8)))


def _mxfp4(work: Work, floats: Pointer, block: Pointer) -> None:
    """The largest weight gets a level from 8 to 16, cut at 12. Ties go towards zero."""
    x = floats.load(RUN)
    exponent = maximum(abs(x).max().view(i32) >> 23, 2) - 2
    # The scale's inverse, 2 ** (128 - exponent), may be too large for one float.
    y = abs(x) * (254 - exponent << 23).view(f32) * 2
    sizes = reduce(add, ((y > (a + b) / 2).to(u8) for a, b in pairwise(MXFP4_LEVELS)))
    _store(block, exponent.to(u8), _nibbles(select((x < 0) & (sizes > 0), sizes | 8, sizes)))


def _five_bits(offset: bool, work: Work, floats: Pointer, blocks: Pointer) -> None:
    """Eight blocks of Q5_0, or with an `offset` of Q5_1."""
    codes = work.scratch(u8, SUPER_BLOCK)
    grids = fit_offset(work, floats, codes) if offset else [fit_symmetric(work, floats, codes)]
    halves = [to_half(values) for values in grids]
    for index in loop(SUPER_BLOCK // RUN):
        block, run = blocks.view(u8, 20 + 2 * len(halves))[index], codes[index * RUN].load(RUN)
        _store(block, *(half[index] for half in halves), (run > 15).view(u32), _nibbles(run))


def _offset_k(bits: int, work: Work, floats: Pointer, block: Pointer) -> None:
    """Q4_K and Q5_K."""
    codes = work.scratch(u8, SUPER_BLOCK)
    scales, minimums = fit_offset_k(work, floats, codes, 2**bits - 1)
    s, m = scales.codes.to(u8), minimums.codes.to(u8)
    # The last four of each have their low bits together, and their high bits atop the first four.
    packed = (s[:4] | s[4:] >> 4 << 6, m[:4] | m[4:] >> 4 << 6, s[4:] & 15 | m[4:] << 4)
    high = _fields(codes, shift=4, bits=1, run=32) if bits == 5 else []
    low = _fields(codes, shift=0, bits=4, run=32)
    _store(block, to_half(scales.unit), to_half(minimums.unit), *packed, *high, *low)


def _q6_k(work: Work, floats: Pointer, block: Pointer) -> None:
    codes = work.scratch(u8, SUPER_BLOCK)
    scales = fit_symmetric_k(work, floats, codes)
    low, high = _fields(codes, shift=0, bits=4, run=64), _fields(codes, shift=4, bits=2, run=32)
    _store(block, *low, *high, scales.codes.to(u8), to_half(scales.unit))


Encoder = Callable[[Work, Pointer, Pointer], None]
ROUNDED: dict[str, Encoder] = {
    "F16": partial(_float, to_half),
    "BF16": partial(_float, to_bfloat),
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "MXFP4": _mxfp4,
}
SEARCHED: dict[str, Encoder] = {
    "Q5_0": partial(_five_bits, False),
    "Q5_1": partial(_five_bits, True),
    "Q4_K": partial(_offset_k, 4),
    "Q5_K": partial(_offset_k, 5),
    "Q6_K": _q6_k,
}


def _inverse(scale: Value) -> Value:
    """Zero where it could overflow. Such a scale is zero in F16 anyway."""
    return select(abs(scale) > 1e-30, 1 / scale, 0)


def _nibbles(codes: Value) -> Value:
    """The low bits of a run's two halves, in shared bytes."""
    return codes[:16] & 15 | codes[16:] << 4


def _fields(codes: Pointer, *, shift: int, bits: int, run: int) -> list[Value]:
    """`bits` of each code, from bit `shift` up. Neighbouring runs share bytes, the first lowest."""
    count = 8 // bits
    runs = [codes[i].load(run) >> shift & 2**bits - 1 for i in range(0, SUPER_BLOCK, run)]
    return [
        reduce(or_, (runs[first + i] << bits * i for i in range(count)))
        for first in range(0, len(runs), count)
    ]


def _store(block: Pointer, *fields: Value) -> None:
    for field in fields:
        block.view(field.type.element).store(field)
        block = block[field.type.bytes]
