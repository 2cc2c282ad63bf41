"""Opens the checkpoint that a source names, quantized if asked, and shows its load's progress."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llathe.formats.checkpoint import Checkpoint
from llathe.models import open_checkpoint

QUIET_SECONDS = 1.0
"""A load that is shorter shows no progress."""


def read_checkpoint(
    source: str | os.PathLike[str], quant: str | None, *, progress: bool
) -> Checkpoint:
    """The checkpoint of a file, a folder or a repository. `quant` names a mix such as Q4_K_M."""
    if quant is None:
        return open_checkpoint(source, progress=progress)
    from llathe.formats.quantize import find_mix, quantize_checkpoint

    find_mix(quant)  # A mistyped name should not wait for a download.
    return quantize_checkpoint(open_checkpoint(source, progress=progress), quant)


def weight_bytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors.values())


@contextmanager
def loading_progress(total: int, *, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Counts loaded bytes up to `total`, on a line of the terminal that is erased at the end.

    It is drawn without rich, whose import would keep the GIL from the threads that load.
    """
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda size: None
        return
    start, done, shown = time.monotonic(), 0, ""

    def advance(size: int) -> None:
        nonlocal done, shown
        done = min(done + size, total)
        line = f"llathe: loading {total / 2**20:,.0f} MiB: {100 * done // total}%"
        if line != shown and time.monotonic() - start >= QUIET_SECONDS:
            shown = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
