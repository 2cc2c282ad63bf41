"""The limits that Linux's control groups, version 1 or 2, put on this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def cpu_quota(process: Path = PROCESS) -> float | None:
    """How many processors' worth of time the process may use; None if there is no quota."""
    quotas = []
    for group in _groups("cpu", process):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                quotas.append(quota / period)
    return min(quotas, default=None)


def memory_limit(process: Path = PROCESS) -> int | None:
    """How many bytes the process may use; None if there is no limit."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (n for group in _groups("memory", process) for n in _numbers(group, *names))
    return min(limits, default=None)


def spare_memory(free_swap: int, process: Path = PROCESS) -> int | None:
    """How many more bytes the limits let the process take; None if there is no limit.

    That counts the caches that its groups would drop, and their share of the system's `free_swap`.
    """
    memory, swap, both = [], [free_swap], []
    for group in _groups("memory", process):
        cache = _reclaimable(group)
        memory += _left(group, "memory.max", "memory.current", cache)
        swap += _left(group, "memory.swap.max", "memory.swap.current")
        memory += _left(group, "memory.limit_in_bytes", "memory.usage_in_bytes", cache)
        both += _left(group, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes", cache)
    return min([min(memory) + min(swap), *both]) if memory else None


def _left(group: Path, limit: str, usage: str, reclaimable: int = 0) -> list[int]:
    """What is left under the limit in one file, given the usage in another. Empty without one."""
    used = max(0, sum(_numbers(group, usage)) - reclaimable)
    return [max(0, number - used) for number in _numbers(group, limit)]


def _reclaimable(group: Path) -> int:
    """The cached files of a group and its children. Those in tmpfs stay, and are on other lists."""
    words = _read(group / "memory.stat").split()
    sizes = dict(zip(words[::2], words[1::2], strict=False))
    names = ("active_file", "inactive_file", "slab_reclaimable")
    cache = sum(int(sizes.get(f"total_{name}", sizes.get(name, 0))) for name in names)
    # Version 1 does not say how much of the kernel's memory is a cache. Usually most of it is.
    return cache + sum(_numbers(group, "memory.kmem.usage_in_bytes"))


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's groups and of their parents, whose limits bind it too."""
    memberships = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(process / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind == "cgroup" and controller not in options.split(","):
            continue
        if group := memberships.get(kind):
            # A container mounts only its own part of the tree, from `root` down.
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, folder) for folder in (inside, *inside.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in those files. "No limit" is spelled `max` or -1, and is left out."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
