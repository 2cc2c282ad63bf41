"""A matrix with LoRA updates. They follow its rows wherever a family slices or gathers those."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from llathe.errors import ModelError
from llathe.formats.tensor import Floats, Tensor
from llathe.frozen import Frozen


class Update(Frozen, eq=False):
    """What an `adapter` adds to a matrix: scale * up [rows, rank] @ down [rank, columns].

    `name` is that of the whole matrix, of which `up` may have only some rows.
    """

    adapter: int
    name: str
    down: Floats
    up: Floats
    scale: float

    @property
    def rank(self) -> int:
        return len(self.down)


class AdaptedTensor(Tensor):
    """Reading gives the base's weights. A matmul adds the `updates` that each of its rows uses."""

    updates: tuple[Update, ...] = ()

    def slice_rows(self, start: int, stop: int) -> Tensor:
        return with_updates_of(self, super().slice_rows(start, stop), slice(start, stop))


def updates_of(tensor: Tensor) -> tuple[Update, ...]:
    return tensor.updates if isinstance(tensor, AdaptedTensor) else ()


def adapted(tensor: Tensor, *updates: Update) -> Tensor:
    """`tensor` with just these updates, which must fit it."""
    for update in updates:
        shapes = (*update.up.shape, *update.down.shape)
        if shapes != (tensor.shape[0], update.rank, update.rank, *tensor.shape[1:]):
            raise ModelError(
                f"its matrices for {tensor.name} are {list(update.up.shape)} and "
                f"{list(update.down.shape)}, and the model's is {list(tensor.shape)}"
            )
    return AdaptedTensor(tensor.name, tensor.type, tensor.shape, tensor.source, updates)


def with_updates_of(whole: Tensor, part: Tensor, rows: slice | NDArray[np.integer]) -> Tensor:
    """`part`, which is those `rows` of `whole`, with its share of any updates."""
    updates = [replace(update, up=update.up[rows]) for update in updates_of(whole)]
    return adapted(part, *updates) if updates else part
