"""Pins each worker to a core while no other process uses the cores, and otherwise to a node.

A pinned thread keeps its caches and never shares a core with another worker. But it cannot move
away from another process, so the cores' other load is checked every second.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llathe.backends.cpu.topology import Core, usable_cores

STATISTICS = Path("/proc/stat")
REVIEW_SECONDS = 1.0
QUIET = 0.2
"""Others may use this much of one core. The system counts in hundredths of a second."""


class Pinning:
    """The affinities of `workers`, by their native ids. The caller's thread is left as it is, and
    the first of `cores` is left for it.
    """

    def __init__(self, workers: Sequence[int], cores: Sequence[Core]) -> None:
        self._homes, self._cores = dict(zip(workers, cores[1:], strict=True)), cores
        self._mask, self.pinned = os.sched_getaffinity(os.getpid()), False
        self._last = time.monotonic(), self._others_seconds()
        self._apply(pinned=False)

    @classmethod
    def of(cls, workers: Sequence[int]) -> "Pinning | None":
        """None unless there is a thread for each core: with fewer, the system chooses best."""
        cores = usable_cores()
        known = len(cores) == 1 + len(workers) > 1 and os.access(STATISTICS, os.R_OK)
        return cls(workers, cores) if known else None

    def review(self) -> bool:
        """Pin or release the workers if the load has changed, and return whether it has."""
        (then, before), now = self._last, time.monotonic()
        if now - then < REVIEW_SECONDS:
            return False
        try:
            self._last = now, (after := self._others_seconds())
        except OSError:  # Such as a lack of file descriptors, which must not fail a step.
            return False
        if os.sched_getaffinity(os.getpid()) != self._mask:  # The user has taken over.
            was_pinned, self.pinned = self.pinned, False
            return was_pinned
        # A sandbox may count nothing, and then not even this process's time is there.
        quiet = abs(after - before) < QUIET * (now - then)
        if changed := quiet != self.pinned:
            self._apply(pinned=quiet)
        return changed

    def _apply(self, *, pinned: bool) -> None:
        self.pinned = pinned
        for worker, home in self._homes.items():
            cores = [home] if pinned else [core for core in self._cores if core.node == home.node]
            # A container's processors can be taken away while it runs.
            with suppress(OSError):
                os.sched_setaffinity(worker, {n for core in cores for n in core.processors})

    def _others_seconds(self) -> float:
        """The time that these cores have spent on other processes, from an arbitrary start."""
        names = {f"cpu{number}" for core in self._cores for number in core.processors}
        lines = (line.split(maxsplit=4) for line in STATISTICS.read_text().splitlines())
        ticks = sum(int(busy) for name, *times in lines if name in names for busy in times[:3])
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
