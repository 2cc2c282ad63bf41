"""How many pages the KV cache has, and how many of them the prefix cache may keep."""

from llathe.backends import Settings
from llathe.backends.cgroups import memory_limit
from llathe.engine.state.pages import pages_for
from llathe.graph import Graph

# The prefix cache by default: several long prompts' worth, unless that is a lot of memory.
CACHED_TOKENS = 16384
CACHED_MIB = 1024


def usable_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    import psutil

    memory = psutil.virtual_memory().total
    return min(memory, memory_limit() or memory)


def pool_size(graph: Graph, settings: Settings, page_size: int, weights: int) -> int:
    """The KV cache's size in pages: half of the memory that is left beside `weights` bytes, and at
    least one whole context.
    """
    budget = (usable_memory() - weights) // 2
    affordable = budget // (page_size * settings.bytes_per_position(graph))
    return max(affordable, pages_for(settings.context, page_size))


def cache_budget(graph: Graph, settings: Settings, page_size: int, mib: int | None) -> int:
    """The prefix cache's budget in pages: `mib` MiB of them, or the default if that is None."""
    position_bytes = settings.bytes_per_position(graph)
    if mib is None:
        return min(CACHED_TOKENS, (CACHED_MIB << 20) // position_bytes) // page_size
    return (mib << 20) // position_bytes // page_size
