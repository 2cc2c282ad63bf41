"""AArch64 tiers: NEON, and its dotprod and i8mm extensions."""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache

from llathe.jit.isa import common
from llathe.jit.target import Tier
from llathe.jit.types import i16, i32, u8
from llathe.jit.values import Value, constant, effect, intrinsic


def widening_product(a: Value, b: Value) -> Value:
    # LLVM joins this and the addition after it into smlal.
    wide, half = {8: i16, 16: i32}[a.type.bits], a.type.lanes // 2
    low, high = (
        intrinsic(f"llvm.aarch64.neon.smull.{wide[half].suffix}", wide[half], a[part], b[part])
        for part in (slice(half), slice(half, None))
    )
    return low.shuffle(range(2 * half), high)


def add_signed_quads(total: Value, a: Value, b: Value) -> Value:
    return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)


def add_octets(total: Value, a: Value, b: Value) -> Value:
    return intrinsic("llvm.aarch64.neon.smmla.v4i32.v16i8", total.type, total, a, b)


def look_up(table: Sequence[int], indices: Value) -> Value:
    return intrinsic("llvm.aarch64.neon.tbl1.v16i8", indices.type, constant(u8, table), indices)


def pause() -> None:
    # On most cores `yield` takes no time at all. This barrier takes about as long as x86's pause.
    effect("llvm.aarch64.isb", "i32 15")


@cache
def host_features() -> frozenset[str]:
    """The processor's features, from the operating system: LLVM omits or guesses these."""
    if sys.platform == "linux":
        read = ctypes.CDLL(None).getauxval
        read.restype, read.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
        first, second = read(16), read(26)  # AT_HWCAP and AT_HWCAP2
        found = {"lse": first >> 8 & 1, "dotprod": first >> 20 & 1, "i8mm": second >> 13 & 1}
    elif sys.platform == "darwin":
        names = {"lse": "LSE", "dotprod": "DotProd", "i8mm": "I8MM"}
        found = {key: _sysctl(f"hw.optional.arm.FEAT_{name}") for key, name in names.items()}
    else:
        found = {}
    return frozenset({"neon", *(name for name, present in found.items() if present)})


def _sysctl(name: str) -> int:
    """Zero if the system does not know the name."""
    value, size = ctypes.c_int32(0), ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


NEON = Tier(
    "neon",
    lanes=4,
    registers=32,
    by_lane=True,
    architecture="aarch64",
    features=("neon",),
    primitives=(*common.PRIMITIVES, widening_product, look_up, pause),
)
# Every processor with sdot also has the atomics of Armv8.1, which scale to many cores.
NEON_DOTPROD = NEON.extended("neon-dotprod", "dotprod lse", add_signed_quads)
NEON_I8MM = NEON_DOTPROD.extended("neon-i8mm", "i8mm", add_octets)

TIERS = (NEON_I8MM, NEON_DOTPROD, NEON)
