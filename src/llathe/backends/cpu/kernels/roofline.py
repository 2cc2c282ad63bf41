"""Roofline microbenchmarks: kernels that only read memory, or only multiply.

Each stores a result that depends on all of its work, so LLVM can leave none of it out.
"""

from collections.abc import Callable
from typing import NamedTuple

from llathe import jit
from llathe.jit import (
    CACHE_LINE,
    TILE_HEIGHT,
    TILE_ROW_BYTES,
    Pointer,
    Registers,
    Tier,
    Value,
    Work,
    constant,
    f32,
    i8,
    i16,
    i32,
    kernel,
    loop,
    tier,
    u8,
)

STREAMS = 4
"""One stream leaves a core's prefetchers short of requests in flight."""
RUN_BYTES = 2**18
ROUNDS = 4096
TILE_ROUNDS, TILE_SUMS = 256, 4


class Multiplier(NamedTuple):
    """One multiply-accumulate instruction, as a step in a dependency chain."""

    products: int
    """For each lane."""
    advance: Callable[[Value, Value, Value], Value]
    """The next x, from x and two constants, all as i32."""


def _byte_products(x: Value, a: Value, _: Value) -> Value:
    low = x.view(i8)[: 2 * x.type.lanes]
    return x.view(i16) + low.to(i16) * a.view(i8)[: low.type.lanes].to(i16)


def multipliers(tier: Tier) -> dict[str, Multiplier]:
    """The tier's fastest vector instruction for each kind of operand, with its addition."""
    found = {
        "f32": Multiplier(
            1, lambda x, a, b: jit.multiply_add(a.view(f32), b.view(f32), x.view(f32))
        ),
        "int16": Multiplier(2, lambda x, a, _: x + jit.dot_pairs(x.view(i16), a.view(i16))),
    }
    if tier.has(jit.add_octets):
        found["int8"] = Multiplier(8, lambda x, a, b: jit.add_octets(x, a.view(i8), b.view(i8)))
    elif tier.has(jit.add_signed_quads):
        add = jit.add_signed_quads
        found["int8"] = Multiplier(4, lambda x, a, b: add(x, a.view(i8), b.view(i8)))
    elif tier.has(jit.add_quads):
        found["int8"] = Multiplier(4, lambda x, a, b: jit.add_quads(x, a.view(u8), b.view(i8)))
    elif tier.has(jit.widening_product):
        found["int8"] = Multiplier(2, _byte_products)
    else:
        dot = jit.dot_byte_pairs
        found["int8"] = Multiplier(4, lambda x, a, b: dot(x.view(u8), a.view(i8)) + b.view(i16))
    if tier.has(jit.add_bfloat_pairs):
        found["bf16"] = Multiplier(2, lambda x, a, b: jit.add_bfloat_pairs(x.view(f32), a, b))
    return found


def chains(tier: Tier) -> int:
    """The number of independent accumulators: enough to hide latency, and too few to spill."""
    return tier.registers - 4


@kernel
def read(work: Work, memory: Pointer, items: Value, out: Pointer) -> None:
    """out[item, stream] = the sum of memory[stream, item], a run of RUN_BYTES, as i32."""
    lanes, totals = tier().lanes, Registers()
    runs = memory.view(u8, items, RUN_BYTES)
    for item in work.items():
        for stream in range(STREAMS):
            totals[stream] = constant(i32[lanes], 0)
        for line in loop(0, RUN_BYTES, CACHE_LINE):
            for stream in range(STREAMS):
                for offset in range(0, CACHE_LINE, 4 * lanes):
                    totals[stream] += runs[stream, item, line + offset].view(i32).load(lanes)
        for stream in range(STREAMS):
            out.view(i32, STREAMS)[item, stream].store(totals[stream].sum())


@kernel
def multiply(work: Work, seeds: Pointer, out: Pointer, *, operands: str) -> None:
    """An item is ROUNDS of a multiplier's step, in registers, on each chain.

    `seeds` [chains + 2, lanes] has each chain's start and the two constants. `out` is
    [items, chains, lanes]. A step depends on the one before, so none can leave the loop.
    """
    lanes, count, totals = tier().lanes, chains(tier()), Registers()
    *starts, first, second = (seeds.view(i32, lanes)[row].load(lanes) for row in range(count + 2))
    advance = multipliers(tier())[operands].advance
    for item in work.items():
        for chain, start in enumerate(starts):
            totals[chain] = start
        for _ in loop(ROUNDS):
            for chain in range(count):
                totals[chain] = advance(totals[chain], first, second).view(i32)
        for chain in range(count):
            out.view(i32, count, lanes)[item, chain].store(totals[chain])


@kernel
def multiply_tiles(work: Work, seeds: Pointer, out: Pointer, *, operands: str) -> None:
    """An item adds the tile at `seeds`, times itself, TILE_ROUNDS times to each of its sums.

    `out` is [items, TILE_SUMS] tiles.
    """
    with jit.tile_registers(work, [(TILE_HEIGHT, TILE_ROW_BYTES)] * (TILE_SUMS + 2)) as tiles:
        a, b, *sums = tiles
        for tile in (a, b):
            jit.load_tile(tile, seeds, TILE_ROW_BYTES)
        for item in work.items():
            for total in sums:
                jit.zero_tile(total)
            for _ in loop(TILE_ROUNDS):
                for total in sums:
                    if operands == "int8":
                        jit.add_byte_tiles(total, a, b, unsigned=False)
                    else:
                        jit.add_bfloat_tiles(total, a, b)
            for index, total in enumerate(sums):
                place = out.view(u8, TILE_SUMS, TILE_HEIGHT * TILE_ROW_BYTES)[item, index]
                jit.store_tile(total, place, TILE_ROW_BYTES)
