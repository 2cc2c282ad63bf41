"""The operators that models are made of. Each node stands for float32 [rows, width].

A node checks its shapes when it is made, so a back end can trust any graph that it is given.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import ClassVar, Literal, get_args

from llathe.errors import ModelError
from llathe.formats.tensor import Floats, Tensor
from llathe.frozen import Frozen
from llathe.graph.cost import Cost
from llathe.graph.state import State

EmbeddingIndex = Literal["token", "position", "segment"]
Activation = Literal["silu", "gelu", "exact_gelu", "sigmoid", "tanh", "relu_squared"]
"""`gelu` is the tanh form, which decoders were trained with. BERT's has the error function."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ModelError(message)


def check_activation(activation: str) -> None:
    known = get_args(Activation)
    require(activation in known, f"activation must be {' or '.join(known)}, not {activation!r}")


def _check_matrix(weight: Tensor, x: "Node") -> None:
    require(
        len(weight.shape) == 2 and weight.columns == x.width,
        f"tensor {weight.name} has shape {list(weight.shape)}, but its input is {x.width} wide",
    )


class Node(Frozen, eq=False):
    """An operator applied to the nodes among its fields."""

    mixes_rows: ClassVar[bool] = False
    """Whether a token's result depends on the rows of other tokens."""
    reads_positions: ClassVar[bool] = False
    """Whether it looks up each row's position, and so cannot run on a selection of rows."""

    __repr__ = object.__repr__  # Its fields would spell out every path through the graph.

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


class Embed(Node):
    """scale * table[token], or table[position] for learned positions, or table[segment] for
    BERT's token types: 0 before a span's second segment, and 1 from there on.
    """

    table: Tensor
    scale: float = 1.0
    index: EmbeddingIndex = "token"

    def __post_init__(self) -> None:
        require(len(self.table.shape) == 2, f"tensor {self.table.name} is not a matrix")
        require(self.index in get_args(EmbeddingIndex), f"cannot embed by {self.index!r}")

    @cached_property
    def width(self) -> int:
        return self.table.columns


class Input(Node):
    """The batch's `inputs`: a row of `columns` for each token."""

    columns: int

    @cached_property
    def width(self) -> int:
        return self.columns


class Norm(Node):
    """RMS norm, or layer norm if `centered`, of each run of len(weight) columns.

    A weight as wide as the input normalizes whole rows; one of a head's size, each head.
    With `groups`, a run is that many equal parts, each normalized by itself.
    """

    x: Node
    weight: Floats
    epsilon: float
    bias: Floats | None = None
    centered: bool = False
    groups: int = 1

    def __post_init__(self) -> None:
        shape = self.weight.shape
        require(
            len(shape) == 1 and shape[0] > 0 and self.x.width % shape[0] == 0,
            f"a norm of shape {list(shape)} does not fit an input that is {self.x.width} wide",
        )
        require(self.bias is None or self.bias.shape == shape, "a norm's bias has the wrong shape")
        require(
            self.groups > 0 and shape[0] % self.groups == 0,
            f"a norm of size {shape[0]} does not divide into {self.groups} groups",
        )

    @property
    def size(self) -> int:
        """The columns that share a mean and a variance."""
        return len(self.weight) // self.groups


class Linear(Node):
    """scale * activation(x @ weight.T + bias)."""

    x: Node
    weight: Tensor
    bias: Floats | None = None
    activation: Activation | None = None
    scale: float = 1.0

    def __post_init__(self) -> None:
        _check_matrix(self.weight, self.x)
        if self.activation is not None:
            check_activation(self.activation)
        require(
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


class GatedLinear(Node):
    """activation(x @ gate.T) * (x @ up.T): the first half of a gated MLP."""

    x: Node
    gate: Tensor
    up: Tensor
    activation: Activation

    def __post_init__(self) -> None:
        _check_matrix(self.gate, self.x)
        check_activation(self.activation)
        require(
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


class HeadLinear(Node):
    """Each head of x times a matrix of its own. `weight` is [heads, outputs, inputs]."""

    x: Node
    weight: Tensor

    def __post_init__(self) -> None:
        shape = self.weight.shape
        require(
            len(shape) == 3 and shape[0] * shape[2] == self.x.width,
            f"tensor {self.weight.name} has shape {list(shape)}, "
            f"but its input is {self.x.width} wide",
        )

    @cached_property
    def width(self) -> int:
        return self.weight.rows

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.weight,)

    @property
    def cost(self) -> Cost:
        return Cost(self.weight.nbytes, self.weight.rows * self.weight.columns)


class Concatenate(Node):
    """For each of `heads`, its columns of `left` and then its columns of `right`."""

    left: Node
    right: Node
    heads: int = 1

    def __post_init__(self) -> None:
        require(
            self.heads > 0 and self.left.width % self.heads == self.right.width % self.heads == 0,
            f"widths {self.left.width} and {self.right.width} are not of {self.heads} heads",
        )

    @cached_property
    def width(self) -> int:
        return self.left.width + self.right.width


class Slice(Node):
    """scale * x[:, start:stop]."""

    x: Node
    start: int
    stop: int
    scale: float = 1.0

    def __post_init__(self) -> None:
        require(
            0 <= self.start < self.stop <= self.x.width,
            f"columns {self.start} to {self.stop} are not in a row of width {self.x.width}",
        )

    @cached_property
    def width(self) -> int:
        return self.stop - self.start


class _Elementwise(Node):
    left: Node
    right: Node

    def __post_init__(self) -> None:
        require(
            self.left.width == self.right.width,
            f"cannot combine rows of widths {self.left.width} and {self.right.width}",
        )


class Add(_Elementwise):
    """left + right."""


class Multiply(_Elementwise):
    """left * right, column by column."""


class SoftCap(Node):
    """cap * tanh(x / cap)."""

    x: Node
    cap: float

    def __post_init__(self) -> None:
        require(self.cap > 0, "the soft cap is not positive")


class ScaleByPosition(Node):
    """x * factors[position // period]. The last factor also serves all later positions."""

    x: Node
    factors: Floats
    period: int

    reads_positions = True

    def __post_init__(self) -> None:
        require(
            self.period > 0 and self.factors.ndim == 1 and len(self.factors) > 0,
            "scaling by position needs a positive period and a list of factors",
        )


class Callback(Node):
    """The host's `function` of x, which gives [rows, columns]: another device's part of a layer."""

    x: Node
    columns: int
    function: Callable[[Floats], Floats]

    @cached_property
    def width(self) -> int:
        return self.columns


class SelectRows(Node):
    """Gathers the rows whose logits are wanted. `Graph.of` inserts these; models do not."""

    x: Node


class Pool(Node):
    """A row for each of the batch's outputs: the mean of its span's rows, or the first of them."""

    x: Node
    kind: Literal["mean", "first"]

    def __post_init__(self) -> None:
        require(self.kind in ("mean", "first"), f"cannot pool by {self.kind!r}")
