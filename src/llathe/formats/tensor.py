"""Tensors as a file stores them: a type, a shape, and rows of bytes that are read on demand."""

import math
from collections.abc import Callable
from dataclasses import field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from llathe.errors import ModelError
from llathe.frozen import Frozen

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

LARGEST_HALF, LARGEST_BFLOAT = 65504.0, (2 - 2**-7) * 2.0**127
"""The largest finite F16 and BF16."""
MXFP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12)
"""The magnitudes of the four-bit float E2M1, doubled to make them whole. A sign is the top bit."""


class TensorType(Frozen):
    """One of GGUF's element types: `block_size` weights take `block_bytes` bytes."""

    name: str
    id: int
    block_size: int
    block_bytes: int

    @property
    def quantized(self) -> bool:
        return self.block_size > 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


# The gguf package has these numbers too, but importing it would add 75 ms to every start. So this
# table, GGUF's value types, its token types and its file types are copies that a test checks.
F32 = TensorType("F32", 0, 1, 4)
F16 = TensorType("F16", 1, 1, 2)
BF16 = TensorType("BF16", 30, 1, 2)
Q4_0 = TensorType("Q4_0", 2, 32, 18)
Q4_1 = TensorType("Q4_1", 3, 32, 20)
Q5_0 = TensorType("Q5_0", 6, 32, 22)
Q5_1 = TensorType("Q5_1", 7, 32, 24)
Q8_0 = TensorType("Q8_0", 8, 32, 34)
Q2_K = TensorType("Q2_K", 10, 256, 84)
Q3_K = TensorType("Q3_K", 11, 256, 110)
Q4_K = TensorType("Q4_K", 12, 256, 144)
Q5_K = TensorType("Q5_K", 13, 256, 176)
Q6_K = TensorType("Q6_K", 14, 256, 210)
IQ4_NL = TensorType("IQ4_NL", 20, 32, 18)
IQ4_XS = TensorType("IQ4_XS", 23, 256, 136)
IQ3_S = TensorType("IQ3_S", 21, 256, 110)
IQ3_XXS = TensorType("IQ3_XXS", 18, 256, 98)
IQ2_S = TensorType("IQ2_S", 22, 256, 82)
IQ2_XS = TensorType("IQ2_XS", 17, 256, 74)
IQ2_XXS = TensorType("IQ2_XXS", 16, 256, 66)
IQ1_M = TensorType("IQ1_M", 29, 256, 56)
IQ1_S = TensorType("IQ1_S", 19, 256, 50)
MXFP4 = TensorType("MXFP4", 39, 32, 17)

CODEBOOK_TYPES = (IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S)
TYPES = (
    *(F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS),
    *CODEBOOK_TYPES,
    MXFP4,
)


class Storage(Protocol):
    """What a tensor needs of a `ModelFile`."""

    def read_into(self, buffer: Bytes, offset: int) -> None: ...

    def evict(self, offset: int, count: int) -> None: ...


class StoredRows:
    """A tensor's source whose rows lie in a file as they are, from `offset` on."""

    def __init__(self, file: Storage, offset: int, row_bytes: int) -> None:
        self.file, self.offset, self.row_bytes = file, offset, row_bytes

    def __call__(self, start: int, stop: int, buffer: Bytes | None = None) -> Bytes:
        size = (stop - start) * self.row_bytes
        data = np.empty(size, np.uint8) if buffer is None else buffer[:size]
        self.file.read_into(data, self.offset + start * self.row_bytes)
        return data.reshape(stop - start, self.row_bytes)


class Tensor(Frozen, eq=False):
    """A matrix [rows, columns] or a vector [columns], which counts as one row.

    Nothing is read until `read` asks, and nothing stays mapped afterwards: a back end that packs
    a few rows at a time never holds the model twice. `source(start, stop)` returns those rows as
    uint8 [stop - start, row_bytes], and may be called from several threads at once.
    """

    name: str
    type: TensorType
    shape: tuple[int, ...]
    source: Callable[[int, int], Bytes] = field(repr=False)

    def __post_init__(self) -> None:
        if not self.shape or min(self.shape) < 1:
            raise ModelError(f"tensor {self.name} is empty: its shape is {list(self.shape)}")
        if self.columns % self.type.block_size:
            raise ModelError(
                f"tensor {self.name} has rows of {self.columns} weights, "
                f"but {self.type.name} needs a multiple of {self.type.block_size}"
            )

    @classmethod
    def from_bytes(
        cls, name: str, type: TensorType, shape: tuple[int, ...], data: Bytes
    ) -> "Tensor":
        rows = data.reshape(math.prod(shape[:-1]), type.row_bytes(shape[-1]))
        return cls(name, type, shape, lambda start, stop: rows[start:stop])

    @classmethod
    def from_floats(cls, name: str, values: Floats) -> "Tensor":
        data = np.ascontiguousarray(values, np.float32).view(np.uint8)
        return cls.from_bytes(name, F32, values.shape, data)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def read(self, start: int = 0, stop: int | None = None, buffer: Bytes | None = None) -> Bytes:
        """Rows `start` to `stop` as stored: contiguous uint8 [stop - start, row_bytes].

        Rows that come straight from a file are put at the start of `buffer`, if there is one.
        """
        stop = self.rows if stop is None else stop
        if not 0 <= start <= stop <= self.rows:
            raise IndexError(f"tensor {self.name} has no rows {start} to {stop}")
        if isinstance(self.source, StoredRows):
            data = self.source(start, stop, buffer)
        else:
            data = np.ascontiguousarray(self.source(start, stop))
        if data.dtype != np.uint8 or data.shape != (stop - start, self.row_bytes):
            raise ModelError(f"tensor {self.name} could not be read whole")
        return data

    def evict(self, start: int, stop: int) -> None:
        """Drop those rows from the system's file cache, if they come straight from a file."""
        if isinstance(source := self.source, StoredRows):
            size = self.row_bytes
            source.file.evict(source.offset + start * size, (stop - start) * size)

    def mismatch(self, shape: tuple[int | None, ...], who_calls: str) -> str:
        """An error's text if it does not have `shape`, in which None is any size; else nothing."""
        sizes = zip(shape, self.shape, strict=False)
        if len(shape) == len(self.shape) and all(size in (None, own) for size, own in sizes):
            return ""
        expected = ", ".join(str(size or "any") for size in shape)
        return f"tensor {self.name} has shape {list(self.shape)}, but {who_calls} for [{expected}]"

    def floats(self, start: int = 0, stop: int | None = None) -> Floats:
        """Rows `start` to `stop` as float32 [stop - start, columns]."""
        data = self.read(start, stop)
        if self.type == F32:
            return data.view(np.float32)
        if self.type == F16:
            return data.view(np.float16).astype(np.float32)
        if self.type == BF16:
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        import gguf

        values = gguf.dequantize(data, gguf.GGMLQuantizationType(self.type.id))
        return np.asarray(values, np.float32)

    def slice_rows(self, start: int, stop: int) -> "Tensor":
        """The matrix of rows `start` to `stop`, such as the keys' part of a fused projection."""
        return replace(
            self,
            name=f"{self.name}[{start}:{stop}]",
            shape=(stop - start, self.columns),
            source=lambda first, last: self.read(start + first, start + last),
        )
