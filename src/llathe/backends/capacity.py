"""How much more memory this process can take before the system kills it."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

from llathe.backends.cgroups import spare_memory
from llathe.errors import ModelError

WORKING_BYTES = 200 * 10**6
"""For compiling kernels and running a large model's first steps. A small one needs less."""
ZFS_STATISTICS = Path("/proc/spl/kstat/zfs/arcstats")


def require_memory(weights: int) -> None:
    """Refuse `weights` bytes that do not fit: a mapping succeeds, and filling it is fatal."""
    working = min(weights // 2, WORKING_BYTES)
    room, holder = obtainable_memory()
    if weights + working > room:
        raise ModelError(
            f"the model needs {weights / 2**20:,.0f} MiB of memory for its weights and "
            f"{working / 2**20:,.0f} MiB to run, but {holder} {room / 2**20:,.0f} MiB: "
            "use a smaller model or quantization, or make more memory available"
        )


def uncacheable_bytes(weights: int) -> int:
    """How much of a file of `weights` bytes cannot stay in the system's cache beside its copy."""
    # A group's limit is left out: the cached file may well be charged to another group.
    return max(0, 2 * weights + WORKING_BYTES - psutil.virtual_memory().available)


def obtainable_memory() -> tuple[int, str]:
    """The bytes, with swap and the caches that would be dropped, and words for what limits them."""
    memory = psutil.virtual_memory()
    if sys.platform != "linux":
        # macOS and Windows grow their swap, and make room by moving other programs into it.
        return memory.total, "this machine has"
    swap = psutil.swap_memory().free
    machine = memory.available + _zfs_cache() + swap
    if (group := spare_memory(swap)) is not None and group < machine:
        return group, "the limit of this container or control group leaves"
    return machine, "the system can spare"


def _zfs_cache() -> int:
    """ZFS caches files outside the page cache, in memory that Linux does not count as available."""
    with suppress(OSError, KeyError, ValueError):
        _, _, *rows = map(str.split, ZFS_STATISTICS.read_text().splitlines())
        numbers = {name: int(number) for name, _, number in rows}
        return max(0, numbers["size"] - numbers["c_min"])
    return 0
