"""Chooses the pool that keeps a model's kinds of state."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from llathe.backends import Settings
from llathe.engine.state.pages import PagePool
from llathe.engine.state.snapshots import SnapshotPool
from llathe.engine.state.windows import WindowedPagePool
from llathe.graph import Cache, Paged, Recurrent, State, Window


class Budget(NamedTuple):
    """What the prefix cache may keep."""

    pages: int
    snapshots: int = 0


class WindowedSnapshotPool(SnapshotPool, WindowedPagePool):
    """A prefix is resumed where it has both a snapshot and its window."""


def make_pool(
    states: Sequence[State],
    settings: Settings,
    page_size: int,
    budget: Budget,
    turn_ends: Collection[int],
) -> PagePool:
    """The pool for a model whose layers keep `states`, and whose turns end with those tokens."""
    sizes = (settings.pages, page_size, budget.pages)
    window = _window(states)
    if not any(isinstance(state, Recurrent) for state in states):
        return WindowedPagePool(*sizes, *window) if window else PagePool(*sizes)
    return (WindowedSnapshotPool if window else SnapshotPool)(
        *sizes, *window or (), slots=settings.slots, snapshots=budget.snapshots, turn_ends=turn_ends
    )


def _window(states: Sequence[State]) -> tuple[int, float] | None:
    """The widest window, and the memory of a window page over that of a page."""
    if not (windows := [state.size for state in states if isinstance(state, Window)]):
        return None
    sizes: Counter[Cache] = Counter()
    for state in states:
        if isinstance(state, Paged):
            sizes[state.cache] += state.elements_per_token
    return max(windows), sizes[Cache.WINDOW] / max(1, sizes[Cache.FULL])
