"""From a model's name to its checkpoint, and from its graph to the size of its cache."""

import os

from llathe.backends import Settings
from llathe.backends.cgroups import memory_limit
from llathe.engine.pages import pages_for
from llathe.formats.checkpoint import Checkpoint
from llathe.graph import Graph
from llathe.models import open_checkpoint

# The prefix cache by default: several long prompts' worth, unless that is a lot of memory.
CACHED_TOKENS = 16384
CACHED_MIB = 1024


def read_checkpoint(
    source: str | os.PathLike[str], quant: str | None, *, progress: bool
) -> Checkpoint:
    if quant is None:
        return open_checkpoint(source, progress=progress)
    from llathe.formats.quantize import find_mix, quantize_checkpoint

    find_mix(quant)  # A mistyped name should not wait for a download.
    return quantize_checkpoint(open_checkpoint(source, progress=progress), quant)


def weight_bytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors.values())


def usable_memory() -> int:
    """The machine's bytes, or the container's if it has fewer."""
    import psutil

    memory = psutil.virtual_memory().total
    return min(memory, memory_limit() or memory)


def pool_size(graph: Graph, settings: Settings, page_size: int, weights: int) -> int:
    """Pages for half of the memory that `weights` bytes leave, and at least one whole context."""
    budget = (usable_memory() - weights) // 2
    affordable = budget // (page_size * settings.bytes_per_position(graph))
    return max(affordable, pages_for(settings.context, page_size))


def cache_budget(graph: Graph, settings: Settings, page_size: int, mib: int | None) -> int:
    """Pages that may be kept for their own sake: `mib` MiB of them, or else the default."""
    position_bytes = settings.bytes_per_position(graph)
    if mib is None:
        return min(CACHED_TOKENS, (CACHED_MIB << 20) // position_bytes) // page_size
    return (mib << 20) // position_bytes // page_size
