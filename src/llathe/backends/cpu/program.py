"""A compiled model on the CPU: its packed weights, KV cache, launch table and thread pool."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from llathe.backends.capacity import economize_threads, require_memory
from llathe.backends.cpu.calls import Argument, CacheLayer, StateLayer, Weights, row_bytes
from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.backends.cpu.kernels.worker import Column
from llathe.backends.cpu.launchers import Attend
from llathe.backends.cpu.lowering import Lowering
from llathe.backends.cpu.memory import HUGE_PAGE, Recycler, reserve, round_up
from llathe.backends.cpu.numa import place_weights
from llathe.backends.cpu.pool import ThreadPool
from llathe.backends.cpu.replay import Replay, outline_of
from llathe.backends.cpu.shares import first_reads, reads
from llathe.backends.cpu.state import StateMemory
from llathe.backends.cpu.step import PARTIAL_BYTES, Step
from llathe.backends.cpu.table import LaunchTable, with_epilogue
from llathe.backends.cpu.weights import Packing, pack_tensors
from llathe.backends.program import KV_BYTES_PER_VALUE, Program, Settings, Timing
from llathe.errors import RequestError
from llathe.formats.tensor import Bytes, Floats, Tensor
from llathe.graph import Batch, Graph, Rotary
from llathe.graph.batch import Integers
from llathe.jit import CACHE_LINE, Tier, address_of


class CpuProgram(Program):
    """With a `host`, it runs on that program's threads, and uses the weights that both have."""

    page_size = PAGE_SIZE

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        tier: Tier,
        threads: int,
        host: "CpuProgram | None" = None,
    ) -> None:
        super().__init__(graph, settings)
        economize_threads()
        self._threads: int = host._threads if host else threads
        threads = self._threads
        self.tier, self.epilogue_threads = tier, threads
        self._width, self._is_guest = graph.logits.width, bool(host)
        packed = host._memory.matrices if host and host._memory else {}
        # A second result must outlast its step. Otherwise the two can take turns in one memory.
        spare = (
            host._memory.table.memory
            if host and host._memory and not host._memory.hidden and not graph.hidden
            else None
        )
        self._memory: _Memory | None = _Memory(
            Lowering(graph, settings, tier), settings, tier, threads, packed, spare
        )
        self._workers: _Workers = host._workers if host else _Workers(tier, threads)
        self._workers.first_reads += self._memory.first_reads
        self._hidden: Floats = np.empty((0, 0), np.float32)

    def _run(self, batch: Batch) -> Floats:
        with self._workers.for_step():
            memory, logits, table = self._prepare(batch)
            if batch.epilogue:
                address, stride = memory.results.address, memory.logits_stride
                table = with_epilogue(table, batch.epilogue, address, stride)
            self._workers.pool.run(table)
            if memory.hidden:
                self._hidden = memory.table.view(memory.hidden, batch.rows[memory.hidden.rows])
            return logits[:, : self._width]

    def hidden(self) -> Floats:
        return self._hidden

    def compile_kernels(self) -> None:
        if memory := self._memory:
            memory.table.compile_kernels(self.settings.max_tokens, self._threads)

    def profile(self, batch: Batch) -> list[Timing]:
        self._check(batch)
        with self._workers.for_step():
            memory, _, table = self._prepare(batch)
            starts, ends = self._workers.pool.time(table := table.copy())
            timings, value_bytes = [], KV_BYTES_PER_VALUE[self.settings.kv]
            for (name, rows, cost, operands), row, start, end in zip(
                memory.calls, table, starts, ends, strict=True
            ):
                if row[Column.ITEMS]:
                    size = cost.bytes(batch.spans_of(rows), value_bytes)
                    if row[Column.COUNT_ADDRESS]:
                        size *= int(row[Column.ITEMS] // row[Column.ITEMS_PER_COUNT])
                    products = cost.multiply_adds(batch.rows[rows], batch.spans_of(rows))
                    timings.append(Timing(name, start, end - start, size, products, operands))
            return timings

    def _prepare(self, batch: Batch) -> tuple["_Memory", Floats, Integers]:
        """The memory, the array for a checked batch's logits, and the table that computes them."""
        self._workers.pool.clear_abort()
        if (memory := self._memory) is None:
            raise RequestError("the model is closed")
        if memory.input:
            memory.table.view(memory.input, len(batch.tokens))[:] = batch.inputs
        logits = memory.results.take(len(batch.outputs), memory.logits_stride)
        outline = outline_of(batch, memory.windows, recurrent=self._recurrent)
        if (replay := memory.replay) and outline and outline == replay.outline:
            replay.step.refresh(batch)
            memory.table.place_result(replay.table, memory.results.address)
            return memory, logits, replay.table
        memory.replay = None  # It may point to angles that are about to move.
        step = Step(memory.state.prepare(batch), self._threads, memory.partials_address)
        positions = max(span.position + span.length for span in batch.spans)
        for angles in memory.angles.values():
            angles.extend(positions, memory.table)
        memory.replay = Replay(outline, step, memory.table.for_step(step, memory.results.address))
        return memory, logits, memory.replay.table

    def interrupt(self) -> None:
        self._workers.pool.abort()

    def close(self) -> None:
        with nullcontext() if self._workers.pool.inherited else self._workers.running:
            if not self._is_guest:
                self._workers.pool.close()
            self._memory, self._hidden = None, np.empty((0, 0), np.float32)


class _Workers:
    """A thread pool, and the lock that a step holds. Two pools would spin against each other."""

    def __init__(self, tier: Tier, threads: int) -> None:
        self._tier, self._threads = tier, threads
        self.first_reads: list[Integers] = []
        self.start()

    def start(self) -> None:
        """Also after a fork, which leaves the threads behind, perhaps with the lock held."""
        self.pool = ThreadPool(self._tier, self._threads, self.first_reads)
        self.running = threading.Lock()

    def for_step(self) -> AbstractContextManager[object]:
        if self.pool.inherited:
            self.start()
        return self.running


class _Angles:
    """A RoPE table of cosines and sines [positions, 2, pairs], which grows as they are reached."""

    def __init__(self, rotary: Rotary) -> None:
        self._rotary, self._filled = rotary, 0
        self.values = self._allocate(PAGE_SIZE)

    def _allocate(self, positions: int) -> Floats:
        pairs = len(self._rotary.frequencies)
        memory = reserve(4 * positions * 2 * pairs, "rotary positions", huge=False)
        return memory.view(np.float32).reshape(positions, 2, pairs)

    def extend(self, positions: int, table: LaunchTable) -> None:
        if positions > len(self.values):
            larger = self._allocate(round_up(2 * positions, PAGE_SIZE))
            larger[: self._filled] = self.values[: self._filled]
            table.relocate(address_of(self.values), address_of(larger))
            self.values = larger
        # Always in the same pieces, in case NumPy's cosine depends on a number's place in an array.
        for start in range(self._filled, positions, PAGE_SIZE):
            stop = start + PAGE_SIZE
            self.values[start:stop] = self._rotary.table(np.arange(start, stop))
            self._filled = stop


class _Memory:
    """All the memory that the launch table points into. It holds no tensor, and so no open file."""

    def __init__(
        self,
        lowering: Lowering,
        settings: Settings,
        tier: Tier,
        threads: int,
        packed: Mapping[Tensor, Bytes],
        spare: Bytes | None,
    ) -> None:
        arguments = [value for call in lowering.calls for value in call.arguments.values()]
        tensors = [value.tensor for value in arguments if isinstance(value, Weights)]
        own = _allocate(tier, [x for x in tensors if x not in packed], lowering, threads)
        self.matrices = matrices = WeakKeyDictionary({**packed, **own})
        self.input, self.hidden = lowering.input, lowering.hidden
        self.state = StateMemory(settings, lowering.page_bytes, lowering.slot_bytes)
        partials = reserve(PARTIAL_BYTES if lowering.page_bytes else 0, "attention", huge=False)
        rotaries = {value for value in arguments if isinstance(value, Rotary)}
        self.angles = {rotary: _Angles(rotary) for rotary in rotaries}
        self.partials_address = address_of(partials)
        self.calls = [
            (call.name, call.buffers[-1].rows, call.cost, call.launcher.operands)
            for call in lowering.calls
        ]
        self.logits_stride, self.results = row_bytes(lowering.logits) // 4, Recycler()
        launchers = (call.launcher for call in lowering.calls)
        self.windows = {each.shape.window for each in launchers if isinstance(each, Attend)}
        self.replay: Replay | None = None
        self._arrays: list[Any] = [partials]
        copies = _side_by_side([value for value in arguments if isinstance(value, np.ndarray)])

        def locate(value: Argument) -> int:
            array: Any = copies.get(id(value))
            match value:
                case int():
                    return value
                case Weights():
                    array = matrices[value.tensor][value.offset :]
                case CacheLayer() | StateLayer():
                    return self.state.locate(value)
                case Rotary():
                    array = self.angles[value].values
            self._arrays.append(array)
            return address_of(array)

        exposed = [buffer for buffer in (self.input, self.hidden) if buffer]
        self.table = LaunchTable(
            lowering.phases, lowering.logits, settings.max_tokens, locate, exposed, spare
        )
        self.first_reads: list[Integers] = []
        if threads > 1:
            self._announce_reads(lowering, threads)
        pack_tensors(tier, threads, own, settings.advance)

    def _announce_reads(self, lowering: Lowering, threads: int) -> None:
        """Point each phase at the first reads of the next one that has a dense matmul."""
        addresses = {tensor: address_of(array) for tensor, array in self.matrices.items()}
        upcoming = [0]
        for ranges in list(reads(addresses, lowering.phases, threads))[:0:-1]:
            if ranges:
                self.first_reads.append(first_reads(ranges, threads))
            upcoming.append(address_of(self.first_reads[-1]) if ranges else upcoming[-1])
        self.table.announce(upcoming[::-1])


def _side_by_side(arrays: list[Any]) -> dict[int, Bytes]:
    """Copies in huge pages, by each array's id. Biases and adapters stream as weights do."""
    data = {id(array): np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays}
    *starts, total = 0, *accumulate(round_up(len(x), CACHE_LINE) for x in data.values())
    memory = reserve(total, "biases and adapters", huge=total >= HUGE_PAGE)
    copies = {key: memory[at:][: len(data[key])] for key, at in zip(data, starts, strict=True)}
    for key, copy in copies.items():
        copy[:] = data[key]
    return copies


def _allocate(
    tier: Tier, tensors: list[Tensor], lowering: Lowering, threads: int
) -> dict[Tensor, Bytes]:
    """One contiguous allocation with each matrix once, in the order that a step reads them."""
    sizes = {
        t: round_up(Packing.of_tensor(tier, t).bytes, CACHE_LINE) for t in dict.fromkeys(tensors)
    }
    *starts, total = 0, *accumulate(sizes.values())
    require_memory(total)
    memory, offsets = reserve(total, "the weights"), dict(zip(sizes, starts, strict=True))
    place_weights(memory, offsets, lowering.phases, threads)
    return {tensor: memory[start : start + sizes[tensor]] for tensor, start in offsets.items()}
