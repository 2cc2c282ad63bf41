"""A call is one kernel's part in a stage. Its arguments are symbolic until a table is made."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from typing import NamedTuple

from llathe.backends.cpu.kernels.rows import stride_of
from llathe.backends.cpu.step import Step
from llathe.formats.tensor import Floats, Tensor
from llathe.frozen import Frozen
from llathe.graph import Cache, Cost, Rotary
from llathe.graph.batch import Integers
from llathe.jit import Kernel, Variant
from llathe.plan import Buffer

UNLIMITED = 2**40


class ByteBuffer(Buffer):
    """Anything but rows of floats, such as a matmul's prepared input. Its `width` is in bytes."""


def row_bytes(buffer: Buffer) -> int:
    return buffer.width if isinstance(buffer, ByteBuffer) else 4 * stride_of(buffer.width)


class Weights(Frozen):
    """A packed matrix, from byte `offset` on."""

    tensor: Tensor
    offset: int = 0


class CacheLayer(Frozen):
    """A layer's part of the first page of a cache."""

    cache: Cache
    offset: int


class StateLayer(Frozen):
    """A layer's part of the first slot of recurrent state."""

    offset: int
    slot_bytes: int


Argument = int | Buffer | Weights | CacheLayer | StateLayer | Rotary | Floats | Integers


class Launch(NamedTuple):
    """One kernel launch: the compiled variant, its number of work items, and its arguments."""

    variant: Variant
    items: int
    arguments: Mapping[str, int] = {}
    largest_claim: int = UNLIMITED


class Launcher(Frozen, ABC):
    """The part of a call that depends on the batch.

    Equal launchers are evaluated once a step, and shared across layers. A launch serves later
    batches too, so all that it reads of one must be in `replay.outline_of` or go by `Step.follow`.
    """

    @property
    def reads_batch(self) -> bool:
        """Whether a launch depends on more than the numbers of rows, and so cannot be kept."""
        return True

    @property
    @abstractmethod
    def kernel(self) -> Kernel: ...

    @abstractmethod
    def launch(self, step: Step) -> Launch: ...

    @property
    def operands(self) -> str:
        """What its kernel multiplies, as in `Timing`."""
        return "f32"


class Call(Frozen):
    """A row of the launch table. It writes the arguments named in `outputs`, and reads the rest.

    With `item_count`, its launcher gives only the most items that it can have. Their number is
    `items_per_count` times the int64 that an earlier call leaves at the start of that buffer, and
    `cost` has the weights that each of that count reads.
    """

    name: str
    launcher: Launcher
    arguments: Mapping[str, Argument] = field(repr=False)
    cost: Cost = field(default_factory=Cost)
    outputs: tuple[str, ...] = ("out",)
    item_count: Buffer | None = None
    items_per_count: int = 1

    @cached_property
    def buffers(self) -> list[Buffer]:
        values = (self.item_count, *self.arguments.values())
        return [value for value in values if isinstance(value, Buffer)]

    @property
    def written(self) -> list[Argument]:
        return [self.arguments[name] for name in self.outputs]
