"""Primitives: operations that map to one instruction on some tiers, with portable definitions.

The definition is the fall-back for tiers that lack the instruction, and the oracle for those that
have it. A tier replaces one by listing a function of the same name in `Tier.primitives`.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

from llathe.jit.memory import Pointer, constant_array
from llathe.jit.trace import tier
from llathe.jit.types import f32, f64, i8, i16, i32, i64, u8, u16, u32
from llathe.jit.values import (
    Operand,
    Value,
    clamp,
    constant,
    matched,
    select,
    subroutine,
    vector_of,
)

P = ParamSpec("P")
R = TypeVar("R")


def primitive(portable: Callable[P, R]) -> Callable[P, R]:
    """Decorates a portable definition so that it dispatches to the tier's own, if there is one."""

    @wraps(portable)
    def dispatch(*arguments: P.args, **keywords: P.kwargs) -> R:
        chosen: Callable[P, R] = tier().implementation(portable)
        return chosen(*arguments, **keywords)

    return dispatch


def outlined(portable: Callable[..., Value]) -> Callable[..., Value]:
    """Under emulation, emit a call instead of inlining: thousands of copies take LLVM minutes."""

    @wraps(portable)
    def dispatch(*arguments: Value) -> Value:
        return subroutine(portable, *arguments) if tier().is_emulated else portable(*arguments)

    return dispatch


@primitive
def multiply_add(first: Operand, second: Operand, addend: Operand) -> Value:
    """first * second + addend in f32, rounded once on a tier that has the instruction."""
    a, b, c = matched(first, second, addend)
    return _fused(a, b, c) if tier().has(multiply_add) else a * b + c


@outlined
def _fused(a: Value, b: Value, c: Value) -> Value:
    # A double holds the product exactly. Rounding twice differs once in about 2**29 sums.
    return (a.to(f64) * b.to(f64) + c.to(f64)).to(f32)


@primitive
@outlined
def times_power_of_two(x: Value, exponent: Value) -> Value:
    """`vscalefps`: x * 2 ** exponent in f32, for whole exponents of up to 512 in size."""
    # Floats from 2**23 on are 1 apart, so the sum's low bits are a double's biased exponent.
    power = ((exponent + (2**23 + 1023)).view(i32).to(i64) << 52).view(f64)
    return (x.to(f64) * power).to(f32)


@primitive
def widening_product(a: Value, b: Value) -> Value:
    """Arm's `smull`: i8 by i8 as i16, or i16 by i16 as i32."""
    wide = {8: i16, 16: i32}[a.type.bits]
    return a.to(wide) * b.to(wide)


@primitive
@outlined
def dot_pairs(a: Value, b: Value) -> Value:
    """`vpmaddwd`: i16 by i16, with adjacent products added, as i32 in half as many lanes."""
    return _dot_pairs(a, b)


def _dot_pairs(a: Value, b: Value) -> Value:
    products = widening_product(a, b)
    return products[0::2] + products[1::2]


@primitive
@outlined
def dot_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """`vpmaddubsw`: u8 by i8, with adjacent products added and saturated to i16."""
    products = unsigned.to(i32) * signed.to(i32)
    return clamp(products[0::2] + products[1::2], -(2**15), 2**15 - 1).to(i16)


@primitive
@outlined
def add_quads(total: Value, unsigned: Value, signed: Value) -> Value:
    """VNNI's `vpdpbusd`: each i32 plus the four products of its lane's u8 and i8, wrapping."""
    return _add_quads(total, unsigned, signed)


@primitive
@outlined
def add_signed_quads(total: Value, a: Value, b: Value) -> Value:
    """Arm's `sdot`: each i32 plus the four products of its lane's i8, wrapping."""
    return _add_quads(total, a, b)


def _add_quads(total: Value, a: Value, b: Value) -> Value:
    (a_even, a_odd), (b_even, b_odd) = even_and_odd(a), even_and_odd(b)
    return total + _dot_pairs(a_even, b_even) + _dot_pairs(a_odd, b_odd)


def even_and_odd(x: Value) -> tuple[Value, Value]:
    """The even and the odd lanes of a vector of bytes, as i16."""
    shorts = x.view(i16 if x.type.kind == "i" else u16)
    return (shorts << 8 >> 8).view(i16), (shorts >> 8).view(i16)


@primitive
@outlined
def add_octets(total: Value, a: Value, b: Value) -> Value:
    """Arm's `smmla`: total + a @ b.T, for an i32 [2, 2] and two i8 [2, 8], wrapping."""
    left, right = a.view(i32), b.view(i32)
    for half in range(2):
        rows = left.shuffle([half, half, 2 + half, 2 + half])
        columns = right.shuffle([half, 2 + half, half, 2 + half])
        total = _add_quads(total, rows.view(i8), columns.view(i8))
    return total


@primitive
@outlined
def add_bfloat_pairs(total: Value, a: Value, b: Value) -> Value:
    """`vdpbf16ps`: each f32 plus the two products of its lane's BF16, the odd one first."""
    (a_even, a_odd), (b_even, b_odd) = bfloat_pair(a), bfloat_pair(b)
    return add_flushed(add_flushed(total, a_odd, b_odd), a_even, b_even)


def bfloat_pair(words: Value) -> tuple[Value, Value]:
    """The low and the high BF16 of each 32 bits, as f32."""
    bits = words.view(u32)
    return (bits << 16).view(f32), (bits & 0xFFFF0000).view(f32)


def add_flushed(total: Value, a: Value, b: Value | None = None) -> Value:
    """total + a * b with subnormal inputs and results flushed to zero, as BF16 instructions do."""

    def flushed(x: Value) -> Value:
        return select(abs(x) < 2.0**-126, (x.view(u32) & 0x80000000).view(f32), x)

    return flushed(multiply_add(flushed(a), 1 if b is None else flushed(b), flushed(total)))


@primitive
def look_up(table: Sequence[int], indices: Value) -> Value:
    """`vpshufb` or `tbl`: table[index] for each u8 index, from a table of sixteen u8."""
    choices = [constant(u8[indices.type.lanes], entry) for entry in table]
    for bit in range(4):
        odd = (indices << (7 - bit)).view(i8) < 0
        choices = [select(odd, b, a) for a, b in zip(choices[0::2], choices[1::2], strict=True)]
    return choices[0]


@primitive
def look_up_shorts(table: Sequence[int], indices: Value) -> Value:
    """`vpermi2w`, once for each 64 entries: table[index] for u16 indices and 64 * 2**n u16."""
    entries = constant_array(u16, table)
    return vector_of(entries[indices[lane].to(i64)].load() for lane in range(indices.type.lanes))


@primitive
@outlined
def from_half(halves: Value) -> Value:
    """IEEE half floats, given as u16, to f32."""
    bits = halves.to(i32)
    magnitude = bits & 0x7FFF
    rebias = select(magnitude >= 0x7C00, constant(i32, 224 << 23), 112 << 23)
    subnormal = (magnitude.to(f32) * 2.0**-24).view(i32)
    unsigned = select(magnitude < 0x400, subnormal, (magnitude << 13) + rebias)
    return (unsigned | (bits ^ magnitude) << 16).view(f32)


@primitive
def to_half(x: Value) -> Value:
    """f32 to the nearest IEEE half float, ties to even, as u16."""
    bits = x.view(u32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    # Floats near 0.5 are 2**-24 apart, as subnormal halves are, so the adder does the rounding.
    subnormal = (magnitude.view(f32) + 0.5).view(u32) - (126 << 23)
    not_finite = select(magnitude > 0x7F800000, constant(u32, 0x7E00), 0x7C00)
    finite = select(magnitude < 113 << 23, subnormal, normal)
    return (select(magnitude < 143 << 23, finite, not_finite) | (bits ^ magnitude) >> 16).to(u16)


@primitive
def pin(x: Value) -> Value:
    """An optimization barrier: forces `x`, one or more whole registers, to be computed here.

    LLVM likes to regroup a chain of integer sums and to hoist loads. In a tile that fills every
    register, either makes it spill.
    """
    return x


@primitive
def pin_address(pointer: Pointer) -> Pointer:
    """The same address in a register of its own, so that all near it are a constant away.

    LLVM would give each a base and an index, which costs Intel's cores a second micro-operation.
    """
    return pointer


@primitive
def pause() -> None:
    """Tell the processor that this is a spin loop."""
