"""Matrices on the device, as quantized as in their file, with the words of 32 rows interleaved."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray

from llathe.backends.gpu.device import Device
from llathe.backends.gpu.shader import CODEBOOK_BYTES, PANEL, ceil_div
from llathe.formats.codebooks import codebook
from llathe.formats.tensor import CODEBOOK_TYPES, Q3_K, Q6_K, Bytes, Tensor, TensorType
from llathe.frozen import Frozen

CHUNK_BYTES = 2**22
"""What is read and packed at once."""
STAGED_BYTES = 2**26
"""What may wait in the driver's memory on its way to the device."""
MOST_PANELS = 2**15
"""In one dispatch, whose grid has 16 bits to count them."""


class MatrixPart(NamedTuple):
    """As many rows as fit in a binding: [panels, row_words, PANEL]."""

    weights: wgpu.GPUBuffer
    first_quad: int
    quads: int
    row_words: int
    runs: int

    @property
    def size(self) -> int:
        """In weights, with the padding."""
        return 4 * self.quads * 32 * self.runs


class StackedMatrix(Frozen):
    """Tensors of one type and width, one under the other. If `gated`, two rows of each in turn.

    Stacks have `panels_each` for each of their matrices, which no two parts share.
    """

    tensors: tuple[Tensor, ...]
    gated: bool = False
    panels_each: int = 1

    @property
    def type(self) -> TensorType:
        return self.tensors[0].type

    @property
    def rows(self) -> int:
        return sum(tensor.rows for tensor in self.tensors)

    def upload(self, device: Device) -> list[MatrixPart]:
        panels, panel_bytes = ceil_div(self.rows, PANEL), self._pack(0, 1).nbytes
        runs = ceil_div(self.tensors[0].columns, 32)
        table, unit = _codebook_bytes(self.type), self.panels_each
        fitting = (device.binding_bytes - len(table)) // panel_bytes
        together = max(1, min(fitting, MOST_PANELS) // unit) * unit
        chunk, parts = ceil_div(CHUNK_BYTES, panel_bytes), []
        for first in range(0, panels, together):
            count = min(together, panels - first)
            buffer = device.allocate(
                count * panel_bytes + len(table), f"tensor {self.tensors[0].name}"
            )
            if table:
                device.write(buffer, count * panel_bytes, table)
            for index, start in enumerate(range(0, count, chunk), 1):
                words = self._pack(first + start, min(chunk, count - start))
                device.write(buffer, start * panel_bytes, words)
                if index % (STAGED_BYTES // CHUNK_BYTES) == 0:
                    device.wait()
            device.wait()
            quads = PANEL // 4
            parts.append(
                MatrixPart(buffer, first * quads, count * quads, panel_bytes // 4 // PANEL, runs)
            )
        return parts

    def _pack(self, first: int, panels: int) -> NDArray[np.uint32]:
        """Rows past the last are zeros."""
        start, count, row_bytes = first * PANEL, panels * PANEL, self.tensors[0].row_bytes
        rows = np.zeros((count, row_bytes), np.uint8)
        if self.gated:
            for index, tensor in enumerate(self.tensors):
                half = np.zeros((count // 2, row_bytes), np.uint8)
                _read_into(half, tensor, start // 2)
                rows.reshape(-1, 2, 2, row_bytes)[:, index] = half.reshape(-1, 2, row_bytes)
        else:
            tops = accumulate((tensor.rows for tensor in self.tensors), initial=0)
            for tensor, top in zip(self.tensors, tops, strict=False):
                _read_into(rows, tensor, start - top)
        words = _whole_words(rows, self.type).view(np.uint32)
        return np.ascontiguousarray(words.reshape(panels, PANEL, -1).swapaxes(1, 2))


def _read_into(rows: Bytes, tensor: Tensor, first: int) -> None:
    """rows[i] = tensor[first + i], wherever the tensor has such a row."""
    start, stop = max(first, 0), min(first + len(rows), tensor.rows)
    if start < stop:
        rows[start - first : stop - first] = tensor.read(start, stop)


def _codebook_bytes(type: TensorType) -> bytes:
    """Any codebook, as codebooks.wgsl reads it."""
    if type not in CODEBOOK_TYPES:
        return b""
    entries = codebook(type.name)
    entries = 8 * (entries + 1) if entries.min() < 0 else entries
    return entries.astype(np.uint8).tobytes().ljust(CODEBOOK_BYTES, b"\0")


def _whole_words(rows: Bytes, type: TensorType) -> Bytes:
    """Pad rows of floats to whole runs. Of blocks that end within a word, move out the scale."""
    if not type.quantized:
        return np.pad(rows, ((0, 0), (0, -rows.shape[1] % type.row_bytes(32))))
    if not (size := type.block_bytes % 4):
        return rows
    blocks = rows.view(f"u{size}").reshape(len(rows), -1, type.block_bytes // size)
    scale, rest = (-1, slice(-1)) if type in (Q3_K, Q6_K) else (0, slice(1, None))
    padding = np.zeros((len(rows), -blocks.shape[1] % (4 // size)), blocks.dtype)
    pieces = [blocks[..., rest].reshape(len(rows), -1), blocks[..., scale], padding]
    return np.concatenate(pieces, 1).view(np.uint8)
