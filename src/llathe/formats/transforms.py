"""Lazy transforms from transformers' tensor layouts to GGUF's. Nothing is read until it is used."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from llathe.errors import ModelError
from llathe.formats.stacks import stack
from llathe.formats.tensor import F16, F32, Bytes, Tensor


def as_float32(tensor: Tensor, *, plus: int = 0) -> Tensor:
    """The tensor in F32, with `plus` added to every weight."""

    def source(start: int, stop: int) -> Bytes:
        values = tensor.floats(start, stop)
        return (values + np.float32(plus) if plus else values).view(np.uint8)

    return replace(tensor, type=F32, source=source)


def as_float16(tensor: Tensor) -> Tensor:
    def source(start: int, stop: int) -> Bytes:
        return tensor.floats(start, stop).astype(np.float16).view(np.uint8)

    return replace(tensor, type=F16, source=source)


def alternate_columns(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The even and the odd columns, in F32."""
    if tensor.columns % 2:
        raise ModelError(f"tensor {tensor.name} has an odd number of columns, {tensor.columns}")

    def every_other(first: int) -> Tensor:
        def source(start: int, stop: int) -> Bytes:
            return tensor.floats(start, stop)[:, first::2].copy().view(np.uint8)

        return Tensor(tensor.name, F32, (*tensor.shape[:-1], tensor.columns // 2), source)

    return every_other(0), every_other(1)


def interleave_halves(tensor: Tensor, head_size: int) -> Tensor:
    """Permute a query or key projection from RoPE on rows (i, half + i) to RoPE on (2i, 2i + 1).

    `tensor` is a matrix [heads * head_size, columns], or its F32 bias.
    """
    if head_size % 2 or tensor.shape[0] % head_size or len(tensor.shape) > 2:
        raise ModelError(
            f"tensor {tensor.name} of shape {list(tensor.shape)} "
            f"does not divide into rotary heads of size {head_size}"
        )

    def interleaved(data: Bytes, item_bytes: int) -> Bytes:
        halves = data.reshape(-1, 2, head_size // 2, item_bytes)
        return halves.swapaxes(1, 2).reshape(data.shape)

    def source(start: int, stop: int) -> Bytes:
        if len(tensor.shape) == 1:
            return interleaved(tensor.read(start, stop), F32.block_bytes)
        first, last = start - start % head_size, stop + -stop % head_size
        return interleaved(tensor.read(first, last), tensor.row_bytes)[start - first : stop - first]

    return replace(tensor, source=source)


class Transposer:
    """Transposes matrices that are stored as [columns, rows], where any row needs the whole matrix.

    Back ends read one matrix after another, a few rows at a time, so the latest two are cached.
    """

    def __init__(self) -> None:
        self._whole: Callable[[Tensor], Bytes] = lru_cache(2)(Tensor.read)
        self._reading = threading.Lock()

    def transposed(self, tensor: Tensor) -> Tensor:
        """A float matrix transposed, or each matrix of a stack."""
        if len(tensor.shape) == 3:
            rows = tensor.shape[1]
            matrices = (tensor.slice_rows(n, n + rows) for n in range(0, tensor.rows, rows))
            return stack(tensor.name, [self.transposed(matrix) for matrix in matrices])

        def source(start: int, stop: int) -> Bytes:
            with self._reading:
                elements = self._whole(tensor).view(f"u{tensor.type.block_bytes}")
            strip = elements[:, start:stop].copy()  # Compact, it transposes within the cache.
            return strip.T.copy().view(np.uint8)

        return replace(tensor, shape=tensor.shape[::-1], source=source)
