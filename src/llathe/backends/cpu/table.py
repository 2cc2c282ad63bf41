"""The launch table: stages grouped into phases between barriers, with their buffers allocated."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from llathe.backends.cpu.kernels.activations import SLACK_BYTES
from llathe.backends.cpu.kernels.worker import COLUMNS, Column
from llathe.backends.cpu.memory import reserve, round_up
from llathe.backends.cpu.stages import Argument, Buffer, Launch, Stage
from llathe.backends.cpu.step import Step
from llathe.graph.batch import Integers
from llathe.jit import CACHE_LINE, Kernel, address_of

KEPT_SIZES = 256
"""Batch sizes whose launches are remembered: Python between steps leaves every core idle."""


class Table:
    """Builds each step's launch table, with a row of int64 for each stage.

    `locate` gives the address of any argument but a buffer. `result` is placed at each step.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        result: Buffer,
        max_rows: int,
        locate: Callable[[Argument], int],
    ) -> None:
        phases = _phases(stages)
        offsets, size = _place_buffers(phases, result, max_rows)
        self._memory = reserve(size + SLACK_BYTES, "activations")
        base = address_of(self._memory)
        numbers = {
            launcher: n for n, launcher in enumerate(dict.fromkeys(s.launcher for s in stages))
        }
        self._launchers = list(numbers)
        self._reading_batch = [
            (n, launcher) for launcher, n in numbers.items() if launcher.reads_batch
        ]
        self._launches: dict[tuple[int, ...], Integers] = {}
        self._launcher_of_stage = np.array([numbers[stage.launcher] for stage in stages])

        self._fixed = np.zeros((len(stages), COLUMNS), np.int64)
        self._fixed[np.cumsum([len(phase) for phase in phases]) - 1, Column.ENDS_PHASE] = 1
        self._result_cells = []
        for row, stage in enumerate(stages):
            columns = columns_of(stage.launcher.kernel)
            for name, value in stage.arguments.items():
                if value is result:
                    self._result_cells.append((row, columns[name]))
                elif isinstance(value, Buffer):
                    self._fixed[row, columns[name]] = base + offsets[value]
                else:
                    self._fixed[row, columns[name]] = locate(value)

    def for_step(self, step: Step, result: int) -> Integers:
        """The table [stages, COLUMNS]. Kernels that no earlier step needed are compiled here."""
        size = tuple(step.rows.values())
        if size in self._launches:
            for number, launcher in self._reading_batch:
                self._launches[size][number] = row_of(launcher.launch(step))
        else:
            if len(self._launches) >= KEPT_SIZES:
                self._launches.clear()
            self._launches[size] = np.array([row_of(each.launch(step)) for each in self._launchers])
        table: Integers = self._launches[size][self._launcher_of_stage] + self._fixed
        for cell in self._result_cells:
            table[cell] = result
        return table


@cache
def columns_of(kernel: Kernel) -> dict[str, int]:
    return {name: column for column, name in enumerate(kernel.parameters, Column.ARGUMENTS)}


def row_of(launch: Launch) -> list[int]:
    """A launch as a row of the table, without the arguments that its kernel does not take."""
    row = [0] * COLUMNS
    if launch.items:
        row[: Column.ENDS_PHASE] = launch.variant.address, launch.items, launch.largest_claim
        columns = columns_of(launch.variant.kernel)
        for name in launch.arguments.keys() & columns.keys():
            row[columns[name]] = launch.arguments[name]
    return row


def _phases(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Runs of stages that use nothing that another of the run writes, such as Q, K and V."""
    phases: list[list[Stage]] = []
    for stage in stages:
        written = [earlier.arguments["out"] for earlier in phases[-1]] if phases else []
        if not phases or any(buffer in written for buffer in stage.buffers):
            phases.append([])
        phases[-1].append(stage)
    return phases


def _place_buffers(
    phases: list[list[Stage]], result: Buffer, max_rows: int
) -> tuple[dict[Buffer, int], int]:
    """Offsets, and the total size. A buffer takes over a dead one of its size, still in cache."""
    used = [
        dict.fromkeys(b for stage in phase for b in stage.buffers if b is not result)
        for phase in phases
    ]
    last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for index, buffers in enumerate(used):
        for buffer in (buffer for buffer in buffers if buffer not in offsets):
            if not free[buffer.row_bytes]:
                free[buffer.row_bytes].append(size)
                size += round_up(buffer.row_bytes * max_rows, CACHE_LINE)
            offsets[buffer] = free[buffer.row_bytes].pop()
        for buffer in buffers:
            if last_use[buffer] == index:
                free[buffer.row_bytes].append(offsets[buffer])
    return offsets, size
