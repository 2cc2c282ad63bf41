"""The kernel language's types: `f32` is a scalar and `f32[8]` a vector of eight."""

import struct
from functools import cache, cached_property
from typing import Literal

from llathe.frozen import Frozen


class Type(Frozen):
    kind: Literal["f", "i", "u"]
    """Float, signed or unsigned. LLVM's integers have no sign, so it picks the instruction."""
    bits: int
    lanes: int = 1

    def __getitem__(self, lanes: int) -> "Type":
        return _type(self.kind, self.bits, lanes)

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + (f"[{self.lanes}]" if self.lanes > 1 else "")

    @cached_property
    def element(self) -> "Type":
        return self[1]

    @property
    def bytes(self) -> int:
        return self.bits * self.lanes // 8

    @cached_property
    def ir(self) -> str:
        floats = {16: "half", 32: "float", 64: "double"}
        element = floats[self.bits] if self.kind == "f" else f"i{self.bits}"
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        element = f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def literal(self, number: float) -> str:
        """One element in LLVM's syntax, which spells any float as the bits of a double."""
        if self.kind == "f":
            code = {16: "e", 32: "f", 64: "d"}[self.bits]
            (rounded,) = struct.unpack(code, struct.pack(code, number))
            return "0x" + struct.pack(">d", rounded).hex().upper()
        if not isinstance(number, int) or not -(2 ** (self.bits - 1)) <= number < 2**self.bits:
            raise TypeError(f"{number!r} is not a value of {self.element}")
        return str(int(number))


_type = cache(Type)
"""Tracing asks for the same few types at every instruction, so each is made and spelled once."""

boolean = _type("u", 1, 1)
i8, i16, i32, i64 = (_type("i", bits, 1) for bits in (8, 16, 32, 64))
u8, u16, u32 = (_type("u", bits, 1) for bits in (8, 16, 32))
f16, f32, f64 = (_type("f", bits, 1) for bits in (16, 32, 64))
