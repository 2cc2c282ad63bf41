"""Reads FP8 matrices as BF16, since neither GGUF nor a back end has such a type."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from llathe.errors import ModelError
from llathe.formats.tensor import BF16, F16, F32, Bytes, Floats, Tensor, TensorType

E4M3 = TensorType("F8_E4M3", -1, 1, 1)


def expand_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int] | None) -> Tensor:
    """codes * scales, with a scale for each `block` [rows, columns], or else for each matrix."""
    rows = codes.shape[-2] if len(codes.shape) > 1 else 1
    height, width = block or (rows, codes.columns)
    down, across = -(-rows // height), -(-codes.columns // width)
    count = codes.rows // rows * down * across
    fits = scales.rows * scales.columns == count and (not block or scales.columns == across)
    if not fits or scales.type not in (F32, F16, BF16):
        raise ModelError(
            f"tensor {scales.name} of shape {list(scales.shape)} does not hold a float for each "
            f"{height} by {width} block of {codes.name}, whose shape is {list(codes.shape)}"
        )

    def source(start: int, stop: int) -> Bytes:
        data, factors = codes.read(start, stop), scales.floats().reshape(-1, across)
        if count == 1:  # Scaling the 256 values is far less work than scaling every weight.
            return _to_bfloat(_values() * factors[0]).take(data).view(np.uint8)
        matrix, row = np.divmod(np.arange(start, stop), rows)
        factors = factors[matrix * down + row // height].repeat(min(width, codes.columns), 1)
        return _to_bfloat(_values().take(data) * factors[:, : codes.columns]).view(np.uint8)

    return Tensor(codes.name, BF16, codes.shape, source)


@cache
def _values() -> Floats:
    """The value of each code: a sign, four bits of exponent with a bias of 7, and three more."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = (fraction / 8 + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 7)
    sizes[127] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def _to_bfloat(values: Floats) -> NDArray[np.uint16]:
    """The bits of the nearest BF16. A tie goes to the even one."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
