"""Chooses each kernel's tile by timing the candidates on this adapter, and remembers the choice."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeVar

from llathe.backends.gpu.device import Device, Dispatch
from llathe.backends.gpu.launch import Launch
from llathe.backends.gpu.shader import sources_digest
from llathe.backends.gpu.tiles import Tile
from llathe.jit import cache

SomeTile = TypeVar("SomeTile", bound=Tile)

TRIAL_WORK = 2**34
"""In multiply-adds: enough of a model's layers that their weights are not in the last cache."""
TRIAL_RUNS = 3


class Tuning:
    """A problem's name says all that its best tile depends on. `chosen` has the index of each tuned
    problem's tile, and `seconds` the times of the candidates that this process has tried.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.candidates: dict[str, Sequence[Tile]] = {}
        self.chosen: dict[str, int] = {}
        self.seconds: dict[str, list[float]] = {}
        self.trying = 0
        """The candidate that untuned problems take, or their last if they have fewer."""

    def choose(self, problem: str, candidates: Sequence[SomeTile]) -> SomeTile:
        self.candidates[problem] = candidates
        return candidates[self.chosen.get(problem, min(self.trying, len(candidates) - 1))]

    def tune(
        self, launches: Callable[[], list[Launch]], bind: Callable[[Launch], Dispatch]
    ) -> None:
        """Settle the problems of one step, whose `launches` are made with `choose`."""
        problems = {launch.problem for launch in launches()} - {"", *self.chosen}
        for problem in problems:
            if kept := cache.read(self._entry(problem)):
                self.chosen[problem] = int(kept)
        trials = {
            problem: [self._trial(problem, index, launches) for index in range(len(tiles))]
            for problem, tiles in list(self.candidates.items())
            if problem in problems and problem not in self.chosen
        }
        self.device.compile(x.shader for each in trials.values() for trial in each for x in trial)
        for problem, rivals in trials.items():
            bound = [list(map(bind, trial)) for trial in rivals]
            # In turns, so that a clock that is still rising favours none of them.
            runs = [list(map(self.device.seconds, bound)) for _ in range(TRIAL_RUNS)]
            seconds = self.seconds[problem] = [min(times) for times in zip(*runs, strict=True)]
            self.chosen[problem] = seconds.index(min(seconds))
            cache.write(self._entry(problem), b"%d" % self.chosen[problem])

    def _trial(
        self, problem: str, index: int, launches: Callable[[], list[Launch]]
    ) -> list[Launch]:
        """A problem's launches with one candidate, up to the one that fills a trial."""
        self.trying = index
        own = [launch for launch in launches() if launch.problem == problem]
        self.trying = 0
        totals = accumulate(launch.work for launch in own)
        return own[: 1 + sum(total < TRIAL_WORK for total in totals)]

    def _entry(self, problem: str) -> str:
        adapter = self.device.adapter
        key = (str(adapter), adapter.driver, sources_digest(), problem, self.candidates[problem])
        return f"tile-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
