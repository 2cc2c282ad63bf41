"""The launch table: a step's calls, phase by phase, with their buffers allocated."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from llathe.backends.cpu.calls import Argument, Call, Launch, row_bytes
from llathe.backends.cpu.kernels.activations import SLACK_BYTES
from llathe.backends.cpu.kernels.arithmetic.base import WIDEST_TILE
from llathe.backends.cpu.kernels.gemm import LONG_TOKENS
from llathe.backends.cpu.kernels.worker import Column
from llathe.backends.cpu.memory import reserve, round_up
from llathe.backends.cpu.step import Step
from llathe.formats.tensor import Bytes, Floats
from llathe.graph.batch import Epilogue, Integers
from llathe.jit import CACHE_LINE, Kernel, address_of, compile_all
from llathe.plan import Buffer, share_buffers

EPILOGUE_ARGUMENTS = 8
KEPT_SIZES = 256
"""Batch sizes whose launches are remembered: Python between steps leaves every core idle."""


class LaunchTable:
    """Builds each step's launch table, with a row of int64 for each call.

    `locate` gives the address of any argument but a buffer. `result` is placed at each step.
    `exposed` buffers share their memory with none, so Python may use them between steps.
    The buffers are in `memory`, which is the `spare` memory if that is large enough.
    """

    def __init__(
        self,
        phases: Sequence[Sequence[Call]],
        result: Buffer,
        max_rows: int,
        locate: Callable[[Argument], int],
        exposed: Sequence[Buffer] = (),
        spare: Bytes | None = None,
    ) -> None:
        calls = [call for phase in phases for call in phase]
        offsets, size = _place_buffers(phases, result, exposed, max_rows)
        size += SLACK_BYTES
        self.memory = reserve(size, "activations") if spare is None or len(spare) < size else spare
        self._offsets, base = offsets, address_of(self.memory)
        numbers = {
            launcher: n for n, launcher in enumerate(dict.fromkeys(s.launcher for s in calls))
        }
        self._launchers = list(numbers)
        self._reading_batch = [
            (n, launcher) for launcher, n in numbers.items() if launcher.reads_batch
        ]
        self._launches: dict[tuple[int, ...], Integers] = {}
        self._launcher_of_call = np.array([numbers[call.launcher] for call in calls])

        self._width = table_width(launcher.kernel for launcher in self._launchers)
        self._fixed = np.zeros((len(calls), self._width), np.int64)
        self._phase_sizes = [len(phase) for phase in phases]
        self._fixed[np.cumsum(self._phase_sizes) - 1, Column.ENDS_PHASE] = 1
        self._result_cells = []
        for row, call in enumerate(calls):
            if count := call.item_count:
                if not any(count in earlier.written for earlier in calls[:row]):
                    raise ValueError(f"no earlier call writes the item count of {call.name}")
                self._fixed[row, Column.COUNT_ADDRESS] = base + offsets[count]
                self._fixed[row, Column.ITEMS_PER_COUNT] = call.items_per_count
            columns = columns_of(call.launcher.kernel)
            for name, value in call.arguments.items():
                if value is result:
                    self._result_cells.append((row, columns[name]))
                elif isinstance(value, Buffer):
                    self._fixed[row, columns[name]] = base + offsets[value]
                else:
                    self._fixed[row, columns[name]] = locate(value)

    def view(self, buffer: Buffer, rows: int) -> Floats:
        """An exposed buffer's first `rows`: [rows, width]."""
        stride = row_bytes(buffer)
        memory = self.memory[self._offsets[buffer] :][: rows * stride]
        return memory.view(np.float32).reshape(rows, stride // 4)[:, : buffer.width]

    def announce(self, addresses: Sequence[int]) -> None:
        """Say for each phase what idle threads should prefetch, as in Column.UPCOMING."""
        self._fixed[:, Column.UPCOMING] = np.repeat(addresses, self._phase_sizes)

    def compile_kernels(self, max_rows: int, threads: int) -> None:
        """Compile every variant that a step of up to `max_rows` can launch."""
        sizes = (rows for rows in (*range(1, WIDEST_TILE + 2), LONG_TOKENS) if rows <= max_rows)
        steps = [Step.sample(rows, threads) for rows in sizes]
        compile_all((x.launch(step).variant for step in steps for x in self._launchers), threads)

    def relocate(self, old: int, new: int) -> None:
        """Follow an argument that has moved from one address to another."""
        self._fixed[self._fixed == old] = new

    def for_step(self, step: Step, result: int) -> Integers:
        """The table [calls, columns]. Kernels that no earlier step needed are compiled here."""
        size = tuple(step.batch.rows.values())
        if size in self._launches:
            for number, launcher in self._reading_batch:
                self._launches[size][number] = row_of(launcher.launch(step), self._width)
        else:
            if len(self._launches) >= KEPT_SIZES:
                self._launches.clear()
            launches = [launcher.launch(step) for launcher in self._launchers]
            compile_all((each.variant for each in launches if each.items), step.threads)
            self._launches[size] = np.array([row_of(each, self._width) for each in launches])
        table: Integers = self._launches[size][self._launcher_of_call] + self._fixed
        self.place_result(table, result)
        return table

    def place_result(self, table: Integers, address: int) -> None:
        for cell in self._result_cells:
            table.data[cell] = address


def with_epilogue(table: Integers, epilogue: Epilogue, logits: int, stride: int) -> Integers:
    """The table with one more phase."""
    row, arguments = np.zeros_like(table[:1]), (logits, stride, *epilogue.arguments)
    row[0, : Column.ENDS_PHASE] = epilogue.address, epilogue.items, 1
    row[0, Column.ENDS_PHASE] = True
    row[0, Column.ARGUMENTS :][: len(arguments)] = arguments
    return np.concatenate([table, row])


@cache
def columns_of(kernel: Kernel) -> dict[str, int]:
    """Where each of a kernel's arguments goes."""
    return {name: column for column, name in enumerate(kernel.parameters, Column.ARGUMENTS)}


def table_width(kernels: Iterable[Kernel]) -> int:
    """Enough columns for any of the kernels or an epilogue, in whole cache lines."""
    arguments = max(EPILOGUE_ARGUMENTS, *(len(kernel.parameters) for kernel in kernels))
    return round_up(Column.ARGUMENTS + arguments, CACHE_LINE // 8)


def row_of(launch: Launch, width: int) -> list[int]:
    """A launch as a row of the table, without the arguments that its kernel does not take."""
    row = [0] * width
    if launch.items:
        row[: Column.ENDS_PHASE] = launch.variant.address, launch.items, launch.largest_claim
        row[Column.MOST_ITEMS] = launch.items
        columns = columns_of(launch.variant.kernel)
        for name in launch.arguments.keys() & columns.keys():
            row[columns[name]] = launch.arguments[name]
    return row


def _place_buffers(
    phases: Sequence[Sequence[Call]], result: Buffer, exposed: Sequence[Buffer], max_rows: int
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the total size."""
    uses = [[x for call in phase for x in call.buffers if x is not result] for phase in phases]
    offsets: dict[Buffer, int] = {}
    size = 0
    for buffer, owner in share_buffers([exposed, *uses, exposed], row_bytes).items():
        offsets[buffer] = offsets.get(owner, size)
        if owner is buffer:
            size += round_up(row_bytes(buffer) * max_rows, CACHE_LINE)
    return offsets, size
