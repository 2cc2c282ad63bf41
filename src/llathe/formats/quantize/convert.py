"""Checkpoints and tensors whose rows are quantized when they are read."""

from dataclasses import replace

import numpy as np

from llathe.errors import ModelError, RequestError
from llathe.formats.checkpoint import Checkpoint
from llathe.formats.quantize.encoders import encode, item_size
from llathe.formats.quantize.mixes import find_mix
from llathe.formats.tensor import (
    BF16,
    F32,
    LARGEST_BFLOAT,
    LARGEST_HALF,
    MXFP4,
    Bytes,
    Tensor,
    TensorType,
)
from llathe.jit import plain_tier


def quantize_checkpoint(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """The same model in the mix of types called `name`. Nothing is read yet.

    MXFP4 tensors stay as they are: gpt-oss's experts were published in no other form.
    """
    mix = find_mix(name)
    for tensor in checkpoint.tensors.values():
        if tensor.type.quantized and tensor.type != MXFP4:
            raise RequestError(
                f"{checkpoint.path} is already quantized (tensor {tensor.name} is "
                f"{tensor.type.name}): quantize the model's F32, F16 or BF16 weights instead"
            )
    tensors = {
        key: tensor
        if tensor.type == MXFP4
        else quantize_tensor(tensor, mix.type_of(tensor, checkpoint))
        for key, tensor in checkpoint.tensors.items()
    }
    keys = {"general.file_type": mix.file_type, "general.quantization_version": 2}
    return replace(checkpoint, metadata={**checkpoint.metadata, **keys}, tensors=tensors)


def quantize_tensor(tensor: Tensor, type: TensorType) -> Tensor:
    """A float `tensor` in `type`. Reading a weight that `type` cannot hold is a ModelError."""
    encoder = encode.specialize(plain_tier(), given=tensor.type, wanted=type)
    size = item_size(type)

    def source(start: int, stop: int) -> Bytes:
        rows = tensor.read(start, stop)
        _check_range(tensor, rows, type)
        if type == tensor.type:
            return rows
        weights = len(rows) * tensor.columns
        # An item may span rows, since no block's bytes depend on its neighbours.
        if padding := -weights % size:
            rows = np.pad(rows.ravel(), (0, tensor.type.row_bytes(padding)))
        out = np.empty(type.row_bytes(weights + padding), np.uint8)
        encoder.run((weights + padding) // size, source=rows, out=out)
        return out[: type.row_bytes(weights)].reshape(stop - start, type.row_bytes(tensor.columns))

    return replace(tensor, type=type, source=source)


def _check_range(tensor: Tensor, rows: Bytes, type: TensorType) -> None:
    """Every quantized type keeps its scales in F16, so that is its limit too."""
    # Floats order as their bits do, with NaN last, and NumPy is far quicker with integers.
    size = tensor.type.block_bytes
    magnitudes = rows.view(f"u{size}") & (2 ** (8 * size - 1) - 1)
    bits = magnitudes.max(initial=0).reshape(1).view(np.uint8)
    peak = Tensor.from_bytes(tensor.name, tensor.type, (1,), bits).floats().item()
    if not np.isfinite(peak):
        raise ModelError(f"tensor {tensor.name} is damaged: it holds a weight that is {peak}")
    if type != F32 and peak > (LARGEST_BFLOAT if type == BF16 else LARGEST_HALF):
        raise ModelError(
            f"tensor {tensor.name} holds a weight of size {peak:g}, too large for {type.name}"
        )
