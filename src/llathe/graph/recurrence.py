"""The operators that keep a recurrent state: a short convolution, Gated DeltaNet and Mamba-2."""

from functools import cached_property
from typing import ClassVar, NamedTuple

from llathe.formats.tensor import Floats
from llathe.frozen import Frozen
from llathe.graph.cost import Cost
from llathe.graph.ops import Node, require
from llathe.graph.state import Recurrent

MOST_TAPS, LARGEST_HEAD = 16, 1024
UNIT_NORM_EPSILON = 1e-6


class Filter(Frozen, eq=False):
    """A causal convolution of each channel: y[t] = bias + sum of weight[j] * x[t - taps + 1 + j].

    `weight` is [channels, taps], and x is zero before the sequence starts.
    """

    weight: Floats
    bias: Floats | None = None

    def check(self, channels: int) -> None:
        shape = self.weight.shape
        require(
            len(shape) == 2 and shape[0] == channels and 1 < shape[1] <= MOST_TAPS,
            f"a convolution of shape {list(shape)} does not have {channels} channels "
            f"and 2 to {MOST_TAPS} taps",
        )
        require(
            self.bias is None or self.bias.shape == (channels,),
            f"a convolution's bias does not have {channels} values",
        )

    @property
    def taps(self) -> int:
        return int(self.weight.shape[1])


class Convolution(Node):
    """`filter` along the sequence. Its state is the last inputs."""

    x: Node
    filter: Filter

    mixes_rows = True

    def __post_init__(self) -> None:
        self.filter.check(self.width)

    @property
    def state(self) -> Recurrent:
        return Recurrent((self.filter.taps - 1, self.width))


class Channels(NamedTuple):
    """Where a head's query, key and value start among a scan's channels."""

    query: int
    key: int
    value: int


class Scan(Node):
    """Linear attention, token by token. Each head keeps a matrix S [key_size, value_size].

    SiLU(filter(x)) holds a value for each head, and a query and a key for each of `groups`. `steps`
    has a column for each head. With dt = softplus(steps + step_bias), a token does

        S = exp(decay_rate * dt) * S + outer(key, update)
        y = query @ S

    A subclass defines `update`, and what becomes of y before it is multiplied by SiLU(gate).
    """

    x: Node
    gate: Node
    steps: Node
    filter: Filter
    decay_rate: Floats
    step_bias: Floats
    groups: int

    mixes_rows = True
    multiplies_per_element: ClassVar[int]

    def __post_init__(self) -> None:
        heads, shared = self.heads, self.x.width - self.width
        require(
            self.groups > 0
            and heads % self.groups == self.width % heads == shared % (2 * self.groups) == 0
            and 0 < self.key_size <= LARGEST_HEAD
            and self.value_size <= LARGEST_HEAD,
            f"{self.x.width} channels are not the {self.width} values of {heads} heads "
            f"and the queries and keys of {self.groups} groups, each of up to {LARGEST_HEAD}",
        )
        require(
            self.decay_rate.shape == self.step_bias.shape == (heads,),
            f"a scan with {heads} heads needs as many decay rates and step biases",
        )
        require(bool((self.decay_rate <= 0).all()), "a scan's decay rates must not be positive")
        self.filter.check(self.x.width)

    @cached_property
    def width(self) -> int:
        return self.gate.width

    @property
    def heads(self) -> int:
        return self.steps.width

    @property
    def key_size(self) -> int:
        return (self.x.width - self.width) // (2 * self.groups)

    @property
    def value_size(self) -> int:
        return self.width // self.heads

    def channels(self, head: int) -> Channels:
        raise NotImplementedError

    @property
    def state(self) -> Recurrent:
        """For each head, S and the last inputs of its query, key and value."""
        history = (self.filter.taps - 1) * (2 * self.key_size + self.value_size)
        return Recurrent((self.heads, self.key_size * self.value_size + history))

    @property
    def cost(self) -> Cost:
        products = self.multiplies_per_element * self.key_size * self.width
        return Cost(multiply_adds_per_row=products, state_bytes=2 * self.state.bytes)


class GatedDeltaNet(Scan):
    """The gated delta rule. The channels are queries, keys and values, in that order.

    Queries and keys are scaled to length 1, and queries then by 1 / sqrt(key_size). With S already
    decayed, update = sigmoid(strengths) * (value - key @ S). Each head's y is RMS-normed.
    Head h is in group h % groups if `tiled`, and otherwise neighbours share a group.
    """

    strengths: Node
    norm_weight: Floats
    epsilon: float
    tiled: bool = False

    multiplies_per_element = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.strengths.width == self.heads and self.norm_weight.shape == (self.value_size,),
            f"a DeltaNet needs {self.heads} strengths and a norm of size {self.value_size}",
        )

    def channels(self, head: int) -> Channels:
        group = head % self.groups if self.tiled else head // (self.heads // self.groups)
        query, keys = group * self.key_size, self.groups * self.key_size
        return Channels(query, keys + query, 2 * keys + head * self.value_size)


class Mamba2(Scan):
    """Mamba-2's selective scan. The channels are values (x), keys (B) and queries (C).

    update = dt * value, and y gains skip * value. Neighbouring heads share a group.
    """

    skip: Floats

    multiplies_per_element = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.skip.shape == (self.heads,), f"Mamba-2 needs {self.heads} skip weights")

    def channels(self, head: int) -> Channels:
        key = self.width + head // (self.heads // self.groups) * self.key_size
        return Channels(key + self.groups * self.key_size, key, head * self.value_size)
