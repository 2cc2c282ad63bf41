"""Opens the checkpoint that a source names, quantized if asked, and shows its load's progress."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llathe.formats.checkpoint import Checkpoint
from llathe.models import open_checkpoint

QUIET_SECONDS = 1.0
"""A load that is shorter shows no progress."""
REDRAW_SECONDS = 0.1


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
    """Counts loaded bytes up to `total` on a status line."""
    label, done = f"loading {total / 2**20:,.0f} MiB", 0
    with status_line(label, wanted=wanted) as update:

        def advance(size: int) -> None:
            nonlocal done
            done = min(done + size, total)
            update(f"{label}: {100 * done // total}%")

        yield advance


@contextmanager
def status_line(text: str, *, wanted: bool) -> Iterator[Callable[[str], None]]:
    """Shows `text`, or its latest update, on a terminal after `QUIET_SECONDS`. It is then erased.

    It is drawn without rich, whose import would keep the GIL from the threads that load.
    """
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda text: None
        return
    texts, finished = deque([text], maxlen=1), threading.Event()

    def draw() -> None:
        shown = ""
        while not finished.wait(REDRAW_SECONDS if shown else QUIET_SECONDS):
            if (line := f"llathe: {texts[0]}".ljust(len(shown))) != shown:
                print(f"\r{(shown := line)}", end="", file=sys.stderr, flush=True)
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)

    drawer = threading.Thread(target=draw, name="llathe progress", daemon=True)
    drawer.start()
    try:
        yield texts.append
    finally:
        finished.set()
        drawer.join()
