"""The cores that this process may use, with their NUMA nodes. Only Linux says."""

import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

SYSTEM = Path("/sys/devices/system/cpu")


class Core(NamedTuple):
    """A physical core, and those of its logical processors that are in the affinity mask."""

    node: int
    processors: frozenset[int]


def usable_cores() -> list[Core]:
    """In the order of their nodes, or none where the system does not tell."""
    if sys.platform != "linux":
        return []
    cores = defaultdict(set)
    for number in sorted(os.sched_getaffinity(0)):
        folder = SYSTEM / f"cpu{number}"
        try:
            siblings = (folder / "topology/thread_siblings_list").read_text()
        except OSError:
            return []
        nodes = (int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*"))
        cores[next(nodes, 0), siblings].add(number)
    found = (Core(node, frozenset(processors)) for (node, _), processors in cores.items())
    return sorted(found, key=lambda core: core.node)
