"""The default number of threads. One too many is far worse than one too few."""

import ctypes
import os
import sys

from llathe.backends.cgroups import cpu_quota


def default_threads() -> tuple[int, str]:
    """The least of physical cores, affinity and cgroup quota, and which of them it was."""
    import psutil

    if cores := psutil.cpu_count(logical=False):
        limits = [(cores, "one for each physical core")]
    else:
        limits = [(os.cpu_count() or 1, "one for each logical processor")]
    if hasattr(os, "sched_getaffinity"):
        limits.append((len(os.sched_getaffinity(0)), "one for each processor in the affinity mask"))
    if (quota := cpu_quota()) is not None:
        limits.append((max(1, int(quota)), f"the cgroup's CPU quota is {quota:g}"))
    return min(limits, key=lambda limit: limit[0])


def refuse_throttling() -> None:
    """Opt out of Windows's power throttling, which keeps background processes on slow cores."""
    if sys.platform == "win32":
        # PROCESS_POWER_THROTTLING_STATE: version 1, decide on execution speed, and leave it alone.
        state, this_process, power_throttling = (ctypes.c_uint32 * 3)(1, 1, 0), -1, 4
        ctypes.windll.kernel32.SetProcessInformation(
            ctypes.c_void_p(this_process), power_throttling, state, ctypes.sizeof(state)
        )
