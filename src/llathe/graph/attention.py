"""The attention operators, and their rotary position embedding."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from llathe.formats.tensor import Floats
from llathe.frozen import Frozen
from llathe.graph.cost import Cost
from llathe.graph.ops import Node, require
from llathe.graph.state import Paged, Window


class Rotary(Frozen):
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


class Attention(Node):
    """Causal softmax(scale * q @ k.T) @ v for each head, over the sequence's cached keys.

    Queries and keys are first rotated by `rotary`, and keys and values join the cache. Query head h
    reads key head h // (heads // kv_heads). A query sees the last `window` positions, its own
    included. With `soft_cap`, scaled scores become soft_cap * tanh(score / soft_cap).
    `sinks` [heads] are scores that join the softmax's denominator, and have no value.

    Latent attention has no `values`. A key's last `latent_size` columns, which are not rotated, are
    also its value, and are cached once.
    """

    queries: Node
    keys: Node
    values: Node | None
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    soft_cap: float | None = None
    sinks: Floats | None = None
    latent_size: int = 0

    mixes_rows = True

    def __post_init__(self) -> None:
        _check_heads(self.queries, self.keys, self.values or self.keys, self.head_size)
        require(
            self.latent_size == 0 if self.values else 0 < self.latent_size <= self.head_size,
            f"attention needs either values or a latent size of 1 to {self.head_size}",
        )
        _check_rotary(self.rotary, self.head_size - self.latent_size)
        require(
            self.sinks is None or self.sinks.shape == (self.heads,),
            f"attention with {self.heads} heads needs as many sinks",
        )
        require(self.window is None or self.window > 0, "the sliding window is not positive")
        require(self.soft_cap is None or self.soft_cap > 0, "the soft cap is not positive")

    @cached_property
    def width(self) -> int:
        return self.heads * (self.latent_size or self.head_size)

    @property
    def heads(self) -> int:
        return self.queries.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_size

    @property
    def state(self) -> Paged:
        elements = self.keys.width + (self.values.width if self.values else 0)
        return Window(elements, self.window) if self.window else Paged(elements)

    @property
    def cost(self) -> Cost:
        multiply_adds = self.queries.width + self.width
        return Cost(0, 0, self.state.elements_per_token, multiply_adds, self.window)


class SharedAttention(Node):
    """`owner`, an earlier layer's attention, with other `queries`. It caches nothing itself.

    It reads no row but its own, so it runs only for the tokens whose results are needed.
    """

    queries: Node
    owner: Attention

    def __post_init__(self) -> None:
        require(
            self.queries.width == self.owner.queries.width,
            f"queries of width {self.queries.width} cannot share the cache of a layer "
            f"whose own are {self.owner.queries.width} wide",
        )

    @cached_property
    def inputs(self) -> dict[str, Node]:
        return {"queries": self.queries}

    @cached_property
    def width(self) -> int:
        return self.owner.width

    @property
    def cost(self) -> Cost:
        return self.owner.cost


class BidirectionalAttention(Node):
    """An encoder's attention: each span is a whole text, and nothing is cached.

    A query sees every key of its text, or those at most `reach` positions away. The rest is as in
    `Attention`.
    """

    queries: Node
    keys: Node
    values: Node
    head_size: int
    scale: float
    rotary: Rotary | None = None
    reach: int | None = None

    mixes_rows = True

    def __post_init__(self) -> None:
        _check_heads(self.queries, self.keys, self.values, self.head_size)
        _check_rotary(self.rotary, self.head_size)
        require(self.reach is None or 0 <= self.reach < 2**31, "attention's reach is out of range")

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_size

    @property
    def cost(self) -> Cost:
        """Counted as causal attention of twice the width, which is as much work."""
        return Cost(0, 0, 0, 4 * self.width, self.reach and self.reach + 1)


def _check_heads(queries: Node, keys: Node, values: Node, size: int) -> None:
    require(
        size > 0
        and keys.width % size == 0
        and queries.width % keys.width == 0
        and values.width == keys.width,
        f"queries, keys and values of widths {queries.width}, {keys.width} and {values.width} "
        f"do not divide into heads of size {size}",
    )


def _check_rotary(rotary: Rotary | None, columns: int) -> None:
    require(
        rotary is None or 0 < 2 * len(rotary.frequencies) <= columns,
        f"the rotary dimensions do not fit a head of size {columns}",
    )
