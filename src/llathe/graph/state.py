"""What an operator keeps for a sequence from one step to the next."""

import math
from enum import IntEnum

from llathe.frozen import Frozen


class Cache(IntEnum):
    """The KV cache's two groups of layers. Each has its own pages, and its own page tables."""

    FULL = 0
    WINDOW = 1


class Paged(Frozen):
    """A layer's keys and values for every position, in the paged KV cache."""

    elements_per_token: int

    cache = Cache.FULL


class Window(Paged):
    """The same for only the last `size` positions. Earlier pages may be given back."""

    size: int

    cache = Cache.WINDOW


class Recurrent(Frozen):
    """float32 of a fixed shape, which every token updates."""

    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.shape)


State = Paged | Recurrent
