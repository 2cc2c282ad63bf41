"""The operators that models are made of. Each node stands for float32 [rows, width].

A node checks its shapes when it is made, so a back end can trust any graph that it is given.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from llathe.errors import ModelError
from llathe.formats.tensor import Floats, Tensor
from llathe.graph.cost import Cost
from llathe.graph.state import Paged, State, Window

Activation = Literal["silu", "gelu"]
"""`gelu` is the tanh form, which is the one that the supported families were trained with."""


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ModelError(message)


def _check_activation(activation: str) -> None:
    known = get_args(Activation)
    _require(activation in known, f"activation must be {' or '.join(known)}, not {activation!r}")


def _check_matrix(weight: Tensor, x: "Node") -> None:
    _require(
        len(weight.shape) == 2 and weight.columns == x.width,
        f"tensor {weight.name} has shape {list(weight.shape)}, but its input is {x.width} wide",
    )


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operator applied to the nodes among its fields."""

    mixes_rows: ClassVar[bool] = False
    """Whether a token's result depends on the rows of other tokens."""

    @property
    def state(self) -> State | None:
        """What it keeps for each sequence between steps."""
        return None

    @property
    def cost(self) -> Cost:
        return Cost()

    @cached_property
    def inputs(self) -> dict[str, "Node"]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Node)}

    @cached_property
    def width(self) -> int:
        """As wide as the first input, unless the operator says otherwise."""
        return next(iter(self.inputs.values())).width

    def __add__(self, other: "Node") -> "Node":
        return Add(self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Node):
    """scale * table[token], or table[position] for learned positions."""

    table: Tensor
    scale: float = 1.0
    index: Literal["token", "position"] = "token"

    def __post_init__(self) -> None:
        _require(len(self.table.shape) == 2, f"tensor {self.table.name} is not a matrix")
        _require(self.index in ("token", "position"), f"cannot embed by {self.index!r}")

    @cached_property
    def width(self) -> int:
        return self.table.columns


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Node):
    """RMS norm, or layer norm if `centered`, of each run of len(weight) columns.

    A weight as wide as the input normalizes whole rows; one of a head's size, each head.
    """

    x: Node
    weight: Floats
    epsilon: float
    bias: Floats | None = None
    centered: bool = False

    def __post_init__(self) -> None:
        shape = self.weight.shape
        _require(
            len(shape) == 1 and shape[0] > 0 and self.x.width % shape[0] == 0,
            f"a norm of shape {list(shape)} does not fit an input that is {self.x.width} wide",
        )
        _require(self.bias is None or self.bias.shape == shape, "a norm's bias has the wrong shape")


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Node):
    """activation(x @ weight.T + bias)."""

    x: Node
    weight: Tensor
    bias: Floats | None = None
    activation: Activation | None = None

    def __post_init__(self) -> None:
        _check_matrix(self.weight, self.x)
        if self.activation is not None:
            _check_activation(self.activation)
        _require(
            self.bias is None or self.bias.shape == (self.width,),
            f"the bias of {self.weight.name} does not have {self.width} values",
        )

    @cached_property
    def width(self) -> int:
        return self.weight.rows

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.weight,)

    @property
    def cost(self) -> Cost:
        return Cost(self.weight.nbytes, self.width * self.x.width)


@dataclass(frozen=True, eq=False, repr=False)
class GatedLinear(Node):
    """activation(x @ gate.T) * (x @ up.T): the first half of a gated MLP."""

    x: Node
    gate: Tensor
    up: Tensor
    activation: Activation

    def __post_init__(self) -> None:
        _check_matrix(self.gate, self.x)
        _check_activation(self.activation)
        _require(
            self.gate.shape == self.up.shape,
            f"tensors {self.gate.name} and {self.up.name} differ in shape",
        )

    @cached_property
    def width(self) -> int:
        return self.gate.rows

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return self.gate, self.up

    @property
    def cost(self) -> Cost:
        return Cost(self.gate.nbytes + self.up.nbytes, 2 * self.width * self.x.width)


@dataclass(frozen=True)
class Rotary:
    """RoPE: pair i of a head is rotated by position * frequencies[i], and multiplied by `scale`.

    With n frequencies, pair i is columns (2i, 2i + 1) if `interleaved` and (i, n + i) otherwise.
    Columns from 2n on are left as they are.
    """

    frequencies: tuple[float, ...]
    interleaved: bool
    scale: float = 1.0

    def table(self, positions: NDArray[np.integer]) -> Floats:
        """Scaled cosines and sines: float32 [len(positions), 2, n]."""
        angles = np.outer(positions, self.frequencies)
        return np.array(self.scale * np.stack([np.cos(angles), np.sin(angles)], 1), np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """Causal softmax(scale * q @ k.T) @ v for each head, over the sequence's cached keys.

    Queries and keys are first rotated by `rotary`, and keys and values join the cache. Query head h
    reads key head h // (heads // kv_heads). A query sees the last `window` positions, its own
    included. With `soft_cap`, scaled scores become soft_cap * tanh(score / soft_cap).
    """

    queries: Node
    keys: Node
    values: Node
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    soft_cap: float | None = None

    mixes_rows = True

    def __post_init__(self) -> None:
        queries, keys, values = self.queries.width, self.keys.width, self.values.width
        _require(
            self.head_size > 0
            and keys % self.head_size == 0
            and queries % keys == 0
            and values == keys,
            f"queries, keys and values of widths {queries}, {keys} and {values} "
            f"do not divide into heads of size {self.head_size}",
        )
        _require(
            self.rotary is None or 0 < 2 * len(self.rotary.frequencies) <= self.head_size,
            f"the rotary dimensions do not fit a head of size {self.head_size}",
        )
        _require(self.window is None or self.window > 0, "the sliding window is not positive")
        _require(self.soft_cap is None or self.soft_cap > 0, "the soft cap is not positive")

    @property
    def heads(self) -> int:
        return self.queries.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_size

    @property
    def state(self) -> Paged:
        elements = self.keys.width + self.values.width
        return Window(elements, self.window) if self.window else Paged(elements)

    @property
    def cost(self) -> Cost:
        return Cost(0, 0, self.state.elements_per_token, 2 * self.width, self.window)


@dataclass(frozen=True, eq=False, repr=False)
class _Elementwise(Node):
    left: Node
    right: Node

    def __post_init__(self) -> None:
        _require(
            self.left.width == self.right.width,
            f"cannot combine rows of widths {self.left.width} and {self.right.width}",
        )


class Add(_Elementwise):
    """left + right."""


class Multiply(_Elementwise):
    """left * right, column by column."""


@dataclass(frozen=True, eq=False, repr=False)
class SoftCap(Node):
    """cap * tanh(x / cap)."""

    x: Node
    cap: float

    def __post_init__(self) -> None:
        _require(self.cap > 0, "the soft cap is not positive")


@dataclass(frozen=True, eq=False, repr=False)
class SelectRows(Node):
    """Gathers the rows whose logits are wanted. `Graph.of` inserts these; models do not."""

    x: Node
