"""A stage is one kernel launch. Its buffers are symbolic until the table allocates them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llathe.backends.cpu.step import Step
from llathe.formats.tensor import Floats, Tensor
from llathe.graph import Rotary
from llathe.jit import Kernel, Variant

Rows = Literal["tokens", "outputs"]
"""Whether something has a row for each of the batch's tokens, or only for its outputs."""

UNLIMITED = 2**40


@dataclass(frozen=True, eq=False)
class Buffer:
    """An intermediate activation of one step, with `row_bytes` for each row."""

    row_bytes: int
    rows: Rows


@dataclass(frozen=True)
class Weights:
    """A packed matrix, from byte `offset` on."""

    tensor: Tensor
    offset: int = 0


@dataclass(frozen=True)
class CacheLayer:
    """A layer's part of the first page of the KV cache."""

    offset: int


Argument = int | Buffer | Weights | CacheLayer | Rotary | Floats


class Launch(NamedTuple):
    """One kernel launch: the compiled variant, its number of work items, and its arguments."""

    variant: Variant
    items: int
    arguments: Mapping[str, int] = {}
    largest_claim: int = UNLIMITED


class Cost(NamedTuple):
    """The bytes that a stage reads and the multiply-adds that it does, for profiles."""

    bytes: int = 0
    multiply_adds: int = 0
    operands: str = "f32"


class Launcher(ABC):
    """The part of a stage that depends on the batch.

    Launchers compare by value, so a step consults one for all the layers that have its like.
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

    def cost(self, step: Step) -> Cost:
        """For profiles. Only matmuls and attention have any to speak of."""
        return Cost()


@dataclass(frozen=True)
class Stage:
    """One kernel launch in the plan. It writes its argument `out`, and reads its other buffers."""

    name: str
    launcher: Launcher
    arguments: Mapping[str, Argument] = field(repr=False)

    @property
    def buffers(self) -> list[Buffer]:
        return [value for value in self.arguments.values() if isinstance(value, Buffer)]
