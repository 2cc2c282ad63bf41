"""A model's hyperparameters and tensors, under GGUF's names whatever the source."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llathe.formats.tensor import Tensor

PREDICTION_HEAD_NOTE = "the multi-token prediction head is skipped"


@dataclass(frozen=True)
class Checkpoint:
    """An open model. `path` is the GGUF file (its first shard) or the Hugging Face folder.

    A value's Python type in `metadata` gives its type in a GGUF file: `int` is UINT32, `float` is
    FLOAT32, and `bool`, `str` and `list[str]` are themselves. Numbers of any other width are NumPy
    scalars, and arrays of numbers are NumPy arrays. Keys that describe a file's layout (`split.*`,
    `general.alignment`) are left out, and a folder has no `tokenizer.*` keys.

    `tensors` follow GGUF's conventions too. A folder's vectors, biases and routers are F32, and
    its other matrices keep their stored type, except that FP8 becomes BF16. `notes` tell the user
    what was left out.
    """

    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    notes: tuple[str, ...] = ()
