"""NUMA interleaving of weights and KV cache, since any thread may read any of them. Linux only."""

import ctypes
import os
import platform
import sys
from pathlib import Path

from llathe.formats.tensor import Bytes
from llathe.jit import address_of

_MBIND = {"x86_64": 237, "aarch64": 235}
_INTERLEAVE = 3


def spread(memory: Bytes) -> None:
    """Interleave untouched memory, if the process spans several nodes and has no policy."""
    if sys.platform == "linux" and len(memory):
        nodes = nodes_of(os.sched_getaffinity(0))
        if len(nodes) > 1 and _has_default_policy():
            interleave(memory, nodes)


def nodes_of(processors: set[int], system: Path = Path("/sys/devices/system")) -> set[int]:
    links = (link for number in processors for link in system.glob(f"cpu/cpu{number}/node[0-9]*"))
    return {int(link.name.removeprefix("node")) for link in links}


def interleave(memory: Bytes, nodes: set[int]) -> bool:
    """Returns whether the system agreed. Containers often forbid it, which only costs speed."""
    if (number := _MBIND.get(platform.machine())) is None:
        return False
    words = max(nodes) // 64 + 1
    mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
    start, size, bits = map(ctypes.c_ulong, (address_of(memory), len(memory), 64 * words + 1))
    return not ctypes.CDLL(None).syscall(number, start, size, _INTERLEAVE, mask, bits, 0)


def _has_default_policy() -> bool:
    """Whether no memory policy has been set, as `numactl` would."""
    try:
        with Path("/proc/self/numa_maps").open() as maps:
            return maps.readline().split()[1:2] == ["default"]
    except OSError:
        return False
