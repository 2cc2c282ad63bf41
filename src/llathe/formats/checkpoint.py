"""A model's hyperparameters and tensors, under GGUF's names whatever the source."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llathe.formats.tensor import Tensor
from llathe.frozen import Frozen

PREDICTION_HEAD_NOTE = "the multi-token prediction head is skipped"


@dataclass(frozen=True)
class FileSummary:
    """What a loaded model remembers of its checkpoint: the path, the metadata but for the
    tokenizer's lists, and the bytes of each weight type, the largest first.
    """

    path: Path = Path()
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    types: Mapping[str, int] = field(default_factory=dict)


class Checkpoint(Frozen):
    """An open model. `path` is the GGUF file (its first shard) or the Hugging Face folder.

    A value's Python type in `metadata` gives its type in a GGUF file: `int` is UINT32, `float` is
    FLOAT32, and `bool`, `str` and `list[str]` are themselves. Numbers of any other width are NumPy
    scalars, and arrays of numbers are NumPy arrays. Keys that describe a file's layout (`split.*`,
    `general.alignment`) are left out, and a folder has no keys for its vocabulary.

    `tensors` follow GGUF's conventions too. A folder's vectors, biases and routers are F32, and
    its other matrices keep their stored type, except that FP8 becomes BF16. `notes` tell the user
    what was left out.
    """

    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    notes: tuple[str, ...] = ()

    def summary(self) -> FileSummary:
        types: Counter[str] = Counter()
        for tensor in self.tensors.values():
            types[tensor.type.name] += tensor.nbytes
        metadata = {
            key: self.metadata[key]
            for key in self.metadata
            if not key.startswith("tokenizer.") or isinstance(self.metadata[key], str | int)
        }
        return FileSummary(self.path, metadata, dict(types.most_common()))
