"""The CPU's roofline: its peak memory bandwidth and multiply-add rates.

They are measured with the same compiler and thread pool that run models.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llathe.backends.cgroups import memory_limit
from llathe.backends.cpu.calls import Launch
from llathe.backends.cpu.kernels import roofline as kernels
from llathe.backends.cpu.kernels.worker import Column
from llathe.backends.cpu.memory import reserve
from llathe.backends.cpu.pool import ThreadPool
from llathe.backends.cpu.table import row_of, table_width
from llathe.backends.program import Limits
from llathe.jit import TILE_HEIGHT, Tier, Variant, add_byte_tiles, address_of

SECONDS = 0.2
"""For each limit. Its best run counts, since whatever disturbs a run only slows it."""
LEAST_READ_BYTES = 2**29
READ_BYTES_PER_THREAD = 2**26
"""Several times any processor's last cache, which grows with its cores."""
MULTIPLY_ITEMS_PER_THREAD = 512
"""About 5 ms, which fits between two of a busy system's interruptions."""


def measure_limits(tier: Tier, threads: int) -> Limits:
    """Measure bytes and multiply-adds a second on `threads` threads. It takes about two seconds.

    New threads may share a core for a while, which halves a rate. So arithmetic is measured both
    before the bandwidth and after it.
    """
    tiled = ("int8", "bf16") if tier.has(add_byte_tiles) else ()
    with closing(ThreadPool(tier, threads)) as pool:

        def rate(kind: str) -> float:
            return (_tile_rate if kind in tiled else _multiply_rate)(pool, tier, threads, kind)

        before = {kind: rate(kind) for kind in kernels.multipliers(tier)}
        bandwidth = _read_rate(pool, tier, threads)
        return Limits(bandwidth, {kind: max(first, rate(kind)) for kind, first in before.items()})


def _read_rate(pool: ThreadPool, tier: Tier, threads: int) -> float:
    import psutil

    free = psutil.virtual_memory().available
    wanted = max(LEAST_READ_BYTES, threads * READ_BYTES_PER_THREAD)
    item_bytes = kernels.STREAMS * kernels.RUN_BYTES
    items = max(1, min(wanted, free // 2, (memory_limit() or free) // 2) // item_bytes)
    memory = reserve(items * item_bytes, "measuring bandwidth")
    # Pages that were never written are all one page of zeros, which stays in the cache.
    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(lambda part: part.fill(1), np.array_split(memory, threads)))
    out = np.empty((items, kernels.STREAMS), np.int32)
    read = kernels.read.specialize(tier)
    return memory.size / min(_best_time(pool, read, items, memory, items, out) for _ in range(3))


def _multiply_rate(pool: ThreadPool, tier: Tier, threads: int, operands: str) -> float:
    # Floats that settle near 1, far from the subnormals that some processors are slow on.
    seeds = np.random.default_rng(0).uniform(0.4, 0.6, (kernels.chains(tier) + 2, tier.lanes))
    items = threads * MULTIPLY_ITEMS_PER_THREAD
    out = np.empty((items, kernels.chains(tier), tier.lanes), np.float32)
    variant = kernels.multiply.specialize(tier, operands=operands)
    products = out.size * kernels.ROUNDS * kernels.multipliers(tier)[operands].products
    return products / _best_time(pool, variant, items, seeds.astype(np.float32), out)


def _tile_rate(pool: ThreadPool, tier: Tier, threads: int, operands: str) -> float:
    seeds = np.random.default_rng(0).uniform(0.4, 0.6, (TILE_HEIGHT, tier.lanes))
    items = threads * MULTIPLY_ITEMS_PER_THREAD
    out = np.empty((items, kernels.TILE_SUMS, *seeds.shape), np.float32)
    variant = kernels.multiply_tiles.specialize(tier, operands=operands)
    depth = tier.lanes * kernels.multipliers(tier)[operands].products
    seconds = _best_time(pool, variant, items, seeds.astype(np.float32), out)
    return out.size * kernels.TILE_ROUNDS * depth / seconds


def _best_time(
    pool: ThreadPool, variant: Variant, items: int, *arguments: int | NDArray[Any]
) -> float:
    values = (value if isinstance(value, int) else address_of(value) for value in arguments)
    launch = Launch(variant, items, dict(zip(variant.kernel.parameters, values, strict=True)))
    table = np.array([row_of(launch, table_width([variant.kernel]))], np.int64)
    table[:, Column.ENDS_PHASE] = 1
    runs: list[float] = []
    while sum(runs) < SECONDS:
        start = time.perf_counter()
        pool.run(table)
        runs.append(time.perf_counter() - start)
    return min(runs)
