"""Weight packing: repacks tensors into the matmul's panel layout, a megabyte at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llathe.backends.capacity import uncacheable_bytes
from llathe.backends.cpu.kernels.layouts import GROUPS, Layout
from llathe.backends.cpu.kernels.packing import pack
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.backends.cpu.memory import round_up
from llathe.formats.tensor import Bytes, Tensor
from llathe.frozen import Frozen
from llathe.jit import Tier, Variant, compile_all

CHUNK_BYTES = 2**20
"""What is read at once. It is still in the cache when it is packed."""
RUN_BYTES = 2**25
"""What a thread takes at once. Threads that enter a huge page together would each clear one."""
FEWEST_RUNS = 16
"""For each thread, so that all finish together, even where rows are quantized as they are read."""


class Packing(Frozen):
    """The shape of a packed matrix: [panels, blocks, bytes, panel rows], padded with zeros."""

    layout: type[Layout]
    blocks: int
    panel_rows: int
    panels: int
    """Always even, since kernels take panels in pairs."""

    @classmethod
    def of(cls, tier: Tier, layout: type[Layout], rows: int, columns: int) -> "Packing":
        height = GROUPS * tier.lanes
        blocks = round_up(columns, layout.size) // layout.size
        return cls(layout, blocks, height, round_up(rows, 2 * height) // height)

    @classmethod
    def of_tensor(cls, tier: Tier, tensor: Tensor) -> "Packing":
        return cls.of(tier, LAYOUTS[tensor.type.name], tensor.rows, tensor.columns)

    @property
    def row_bytes(self) -> int:
        return self.blocks * self.layout.bytes

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_rows * self.row_bytes

    def second_stream(self, rows: int) -> int:
        """Where the second panels of the pairs start, in a matrix of so many `rows`.

        The other panel of a narrow one, such as a router, is padding and need not be read.
        """
        return self.bytes // 2 if rows > self.panel_rows else 0

    def fill(self, tier: Tier, target: Bytes, first_row: int, rows: Bytes) -> None:
        """Pack `rows` [?, at most row_bytes] into the matrix `target`, from a panel's start on."""
        if rows.shape[1] < self.row_bytes:
            rows = np.pad(rows, ((0, 0), (0, self.row_bytes - rows.shape[1])))
        panels = target[first_row * self.row_bytes :]
        if first_row % self.panel_rows or rows.shape[1] != self.row_bytes:
            raise ValueError("the rows do not match the packed matrix")
        if round_up(len(rows), self.panel_rows) * self.row_bytes > len(panels):
            raise ValueError("the rows do not fit the packed matrix")
        packer = pack.specialize(tier, layout=self.layout)
        whole, left = divmod(len(rows), self.panel_rows)
        packer.run(whole, rows=rows, panels=panels, blocks=self.blocks)
        if left:
            last = np.pad(rows[-left:], ((0, self.panel_rows - left), (0, 0)))
            packer.run(1, rows=last, panels=panels[whole * last.size :], blocks=self.blocks)


def packers(tier: Tier, tensors: Iterable[Tensor]) -> list[Variant]:
    """The kernels that pack these tensors."""
    names = dict.fromkeys(tensor.type.name for tensor in tensors)
    return [pack.specialize(tier, layout=LAYOUTS[name]) for name in names]


def pack_tensors(
    tier: Tier, threads: int, targets: Mapping[Tensor, Bytes], advance: Callable[[int], None]
) -> None:
    """Pack each tensor into its memory, which starts as zeros.

    `advance` is told, on the caller's thread, of each run of the tensors' bytes that is done.

    Where the file does not fit in memory beside its packed copy, the first runs are evicted from
    the system's cache once they are packed. Left to itself, the system would evict the oldest
    pages, which are those about to be read, and so every start would read the whole file from disk.
    """
    total, abandoned = sum(tensor.nbytes for tensor in targets), threading.Event()
    run_bytes, excess = min(RUN_BYTES, total // (FEWEST_RUNS * threads)), uncacheable_bytes(total)

    def pack_run(tensor: Tensor, packing: Packing, starts: range, *, evict: bool) -> None:
        buffer = np.empty(min(starts.step, tensor.rows) * tensor.row_bytes, np.uint8)
        for start in starts:
            if abandoned.is_set():
                return
            stop = min(start + starts.step, starts.stop)
            packing.fill(tier, targets[tensor], start, tensor.read(start, stop, buffer))
        if evict:
            tensor.evict(starts.start, starts.stop)

    compile_all(packers(tier, targets), threads)
    executor = ThreadPoolExecutor(threads, "llathe loader")
    try:
        jobs = {}
        for tensor in targets:
            packing = Packing.of_tensor(tier, tensor)
            for starts in _runs(tensor.rows, packing, run_bytes):
                size = (starts.stop - starts.start) * tensor.row_bytes
                jobs[executor.submit(pack_run, tensor, packing, starts, evict=excess > 0)] = size
                excess -= size
        for job, size in jobs.items():
            job.result()
            advance(size)
    finally:
        abandoned.set()
        executor.shutdown(cancel_futures=True)


def _runs(rows: int, packing: Packing, run_bytes: int) -> Iterator[range]:
    """Each run's rows, in steps of a chunk."""
    chunk = round_up(CHUNK_BYTES // packing.row_bytes or 1, packing.panel_rows)
    run = round_up(run_bytes // packing.row_bytes or 1, chunk)
    for start in range(0, rows, run):
        yield range(start, min(start + run, rows), chunk)
