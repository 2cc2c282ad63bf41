"""A model of a many-core machine, on which a step's launch table is replayed. See scaling.py.

It follows the pool's own rules: a share of each phase for each thread, claims of half of what is
left, stealing, counters by team, phases of one item without a barrier, and sleep after long waits.
An item takes its measured time, or longer where the threads want more than the memory can give.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from llathe.backends.cpu.kernels.worker import TEAM, WAKES, share_start


@dataclass(frozen=True)
class Machine:
    """The assumptions, in seconds and bytes a second."""

    threads: int = 64
    nodes: int = 2
    node_bandwidth: float = 85e9
    link_bandwidth: float = 60e9
    """What a node can read from the others."""
    line_transfer: float = 0.15e-6
    """To get a cache line from another core: a claim, a look at a share, a turn at a counter."""
    publishing: float = 0.6e-6
    """From opening a phase until the spinning threads have seen it."""
    core_to_core: float = 8e9
    """The rate at which a thread reads the activations that others have written."""
    spinning: float = 1e-3
    """Before a waiting thread sleeps, if it is pinned. Otherwise it is a tenth of this."""
    wake_up: float = 60e-6

    def node_of(self, thread):
        return thread * self.nodes // self.threads


@dataclass
class Item:
    """`seconds` on a core by itself, in which it reads `memory` [nodes] bytes.

    A thread that has not done an item of the same `call` first fetches `inputs` bytes.
    """

    seconds: float
    memory: np.ndarray
    call: int
    inputs: float


@dataclass
class Phase:
    name: str
    items: list[Item] = field(default_factory=list)
    largest_claim: int = 1


def replay(phases, machine):
    """The seconds of each phase."""
    seconds, asleep = [], np.zeros(machine.threads, bool)
    for phase in phases:
        if len(phase.items) == 1:
            (item,) = phase.items
            fetching = item.inputs / machine.core_to_core if machine.threads > 1 else 0
            seconds.append(item.seconds + fetching)
            continue
        # Each woken thread wakes several more.
        rounds = np.ceil(np.log(1 + np.cumsum(asleep)) / math.log(1 + WAKES))
        ends = _run(phase, machine, machine.publishing + asleep * rounds * machine.wake_up)
        seconds.append(_counted(ends, machine))
        asleep = seconds[-1] - ends > machine.spinning
    return seconds


def _run(phase, machine, starts):
    """When each thread finishes its last item, if it first looks for one at `starts`."""
    threads, items = machine.threads, phase.items
    bounds = [share_start(thread, len(items), threads) for thread in range(threads + 1)]
    unclaimed = [list(range(start, stop)) for start, stop in pairwise(bounds)]
    claimed, fetched = [[] for _ in range(threads)], [set() for _ in range(threads)]
    visited, working = [0] * threads, np.zeros(threads, bool)
    # What is left of each thread's present activity at full speed, and its bytes a second.
    left, demand = starts.astype(float), np.zeros((threads, machine.nodes))
    now, ends = 0.0, np.zeros(threads)

    def next_activity(thread):
        demand[thread], working[thread] = 0, False
        if claimed[thread]:
            item = items[claimed[thread].pop(0)]
            shared = threads > 1 and item.call not in fetched[thread]
            fetched[thread].add(item.call)
            left[thread] = item.seconds + shared * item.inputs / machine.core_to_core
            demand[thread], working[thread] = item.memory / left[thread], True
        elif any(unclaimed):
            share = unclaimed[(thread + visited[thread]) % threads]
            count = min((len(share) + 1) // 2, phase.largest_claim)
            claimed[thread], share[:] = share[:count], share[count:]
            visited[thread] += not count
            left[thread] = machine.line_transfer
        else:
            left[thread] = math.inf

    while np.isfinite(left).any():
        speeds = _speeds(demand, machine)
        thread = np.argmin(left / speeds)
        elapsed = left[thread] / speeds[thread]
        now, left[:] = now + elapsed, np.maximum(0, left - elapsed * speeds)
        if working[thread]:
            ends[thread] = now
        next_activity(thread)
    return ends


def _speeds(demand, machine):
    """Each thread's share of its full speed. An overloaded node or link slows its users alike."""
    homes = np.eye(machine.nodes, dtype=bool)[machine.node_of(np.arange(machine.threads))]
    remote = (demand * ~homes).sum(1)
    links = np.maximum(1, remote @ homes / machine.link_bandwidth)
    nodes = np.maximum(1, demand.sum(0) / machine.node_bandwidth)
    slowdown = np.maximum(np.where(demand > 0, nodes, 1).max(1), (remote > 0) * (homes @ links))
    return 1 / slowdown


def _counted(ends, machine):
    """When the phase is known to be done. Threads that reach a counter together take turns."""

    def last_turn(arrivals):
        time = 0.0
        for arrival in sorted(arrivals[arrivals > 0]):
            time = max(time, arrival) + machine.line_transfer
        return time

    teams = [last_turn(ends[first : first + TEAM]) for first in range(0, len(ends), TEAM)]
    return last_turn(np.array(teams))
