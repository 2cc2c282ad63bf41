"""The attention operator, and its rotary position embedding."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from llathe.formats.tensor import Floats
from llathe.graph.cost import Cost
from llathe.graph.ops import Node, require
from llathe.graph.state import Paged, Window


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
        queries, keys = self.queries.width, self.keys.width
        values = self.values.width if self.values else keys
        require(
            self.head_size > 0
            and keys % self.head_size == 0
            and queries % keys == 0
            and values == keys,
            f"queries, keys and values of widths {queries}, {keys} and {values} "
            f"do not divide into heads of size {self.head_size}",
        )
        require(
            self.latent_size == 0 if self.values else 0 < self.latent_size <= self.head_size,
            f"attention needs either values or a latent size of 1 to {self.head_size}",
        )
        require(
            self.rotary is None
            or 0 < 2 * len(self.rotary.frequencies) <= self.head_size - self.latent_size,
            f"the rotary dimensions do not fit a head of size {self.head_size}",
        )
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
