"""Runs the last step's launch table again, as a CUDA graph is replayed, while decoding allows it.

A step's weights flush the caches, so each line of Python between two steps costs microseconds while
all other cores wait. Within a page of the KV cache, only the tokens and their positions change.
"""

from collections.abc import Iterable
from typing import NamedTuple

from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.backends.cpu.step import Step
from llathe.graph import Batch
from llathe.graph.batch import Integers

Outline = tuple[object, ...]


class Replay(NamedTuple):
    """A `table`, which points into its `step` and serves any batch with the same `outline`."""

    outline: Outline | None
    step: Step
    table: Integers


def outline_of(batch: Batch, windows: Iterable[int], *, recurrent: bool) -> Outline | None:
    """All that launchers take from a checked batch, other than by `Step.follow`.

    It is None for a batch that copies pages. `windows` are those of the model's attention.
    """
    if batch.copies.size or (batch.window_copies is not None and batch.window_copies.size):
        return None
    positions = batch.positions.tolist()
    arrays = batch.starts, batch.outputs, batch.pages, batch.page_starts, batch.window_pages
    return (
        [None if array is None else array.tolist() for array in (*arrays, batch.adapters)],
        # The pages of the newest and of the oldest key that each token sees.
        [max(0, at + 1 - window) // PAGE_SIZE for window in (1, *windows) for at in positions],
        recurrent and batch.segments,
    )
