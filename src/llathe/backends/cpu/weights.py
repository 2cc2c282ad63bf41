"""Weight packing: repacks tensors into the matmul's panel layout, a megabyte at a time."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from llathe.backends.cpu.kernels.layouts import GROUPS, Layout
from llathe.backends.cpu.kernels.packing import pack
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.backends.cpu.memory import round_up
from llathe.formats.tensor import Bytes, Tensor
from llathe.jit import Tier

CHUNK_BYTES = 2**20
"""What is read at once. It is still in the cache when it is packed, and then it is freed."""


@dataclass(frozen=True)
class Packing:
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
        packer.run(len(rows), rows=rows, panels=panels, blocks=self.blocks)


def pack_tensors(tier: Tier, threads: int, targets: Iterable[tuple[Tensor, Bytes]]) -> None:
    """Pack each tensor into its memory, which starts as zeros."""

    def pack_chunk(tensor: Tensor, packing: Packing, target: Bytes, rows: range) -> None:
        packing.fill(tier, target, rows.start, tensor.read(rows.start, rows.stop))

    executor = ThreadPoolExecutor(threads, "llathe loader")
    try:
        jobs = []
        for tensor, target in targets:
            packing = Packing.of_tensor(tier, tensor)
            step = round_up(CHUNK_BYTES // packing.row_bytes or 1, packing.panel_rows)
            for start in range(0, tensor.rows, step):
                rows = range(start, min(start + step, tensor.rows))
                jobs.append(executor.submit(pack_chunk, tensor, packing, target, rows))
        for job in jobs:
            job.result()
    finally:
        executor.shutdown(cancel_futures=True)
