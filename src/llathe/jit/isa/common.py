"""Native primitives whose LLVM IR is the same on x86 and on Arm."""

from llathe.jit.memory import Pointer
from llathe.jit.trace import define, tier
from llathe.jit.types import f16, f32, u16
from llathe.jit.values import Operand, Value, intrinsic, matched


def multiply_add(first: Operand, second: Operand, addend: Operand) -> Value:
    a, b, c = matched(first, second, addend)
    return intrinsic(f"llvm.fma.{a.type.suffix}", a.type, a, b, c)


def from_half(halves: Value) -> Value:
    return halves.view(f16).to(f32)


def to_half(x: Value) -> Value:
    return x.to(f16).view(u16)


def pin(x: Value) -> Value:
    if x.type.bytes > 4 * tier().lanes:
        half = x.type.lanes // 2
        return pin(x[:half]).shuffle(range(2 * half), pin(x[half:]))
    register = {"x86_64": "v", "aarch64": "w"}[str(tier().architecture)]
    return Value(x.type, define(f'call {x.type.ir} asm sideeffect "", "={register},0"({x.typed})'))


def pin_address(pointer: Pointer) -> Pointer:
    name = define(f'call ptr asm sideeffect "", "=r,0"(ptr {pointer.name})')
    return Pointer(name, pointer.type, pointer.shape)


PRIMITIVES = (multiply_add, from_half, to_half, pin, pin_address)
