"""The interface between the matmul and its microkernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, NamedTuple

from llathe.backends.cpu.kernels.activations import Activations
from llathe.backends.cpu.kernels.layouts import GROUPS
from llathe.frozen import Frozen
from llathe.jit import Index, Pointer, Registers, Tier, Value, i16, i32, loop, tier, u8

WIDEST_TILE = 8
"""Sixteen sums hide any multiplier's latency. More would only add kernels to compile."""
UNPACKING_TILE = 4
"""The most tokens that leave registers for unpacking long blocks."""


class TileShape(NamedTuple):
    """A register tile: this many panels' rows, times at most this many tokens."""

    panels: int
    tokens: int


class Stretched(Frozen, eq=False):
    """Step `place` of a block's `stretch`th stretch, where each has `length` steps.

    Unpacking differs from place to place, so only the stretch can be left to run time.
    """

    stretch: Value
    length: int
    place: int

    @property
    def index(self) -> Value:
        return self.stretch * self.length + self.place


class Vectors(NamedTuple):
    """A sequence of vectors that are loaded or computed only where they are used."""

    length: int
    at: Callable[[Any], Value]


class Unpacked(NamedTuple):
    """One block of a group of weight rows, as lazy vectors that are ready to multiply."""

    weights: Vectors
    """What is multiplied with each four bytes of activations."""
    scales: Vectors | None = None
    part_scales: Vectors | None = None
    part_minima: Vectors | None = None


class Block(NamedTuple):
    """The same columns of some groups of rows, and of some tokens' activations."""

    groups: Sequence[Unpacked]
    tokens: Sequence[Pointer]
    token_bytes: int
    """From one token to the next."""


Totals = Mapping[tuple[int, int], Pointer]
"""Where the f32 vector of each (group, token) is kept."""


@contextmanager
def in_registers(totals: Totals) -> Iterator[Registers]:
    """Load accumulators into registers, and store them back at the end of the `with` block."""
    total = Registers()
    for cell, place in totals.items():
        total[cell] = place.load(tier().lanes)
    yield total
    for cell, place in totals.items():
        place.store(total[cell])


class Arithmetic(Frozen, ABC):
    """A matmul microkernel for one weight `layout`: how to unpack blocks and accumulate them."""

    layout: type[Any]
    token_unit: ClassVar[int] = 1
    """Totals are written for a multiple of this many tokens."""
    pairs_loads: ClassVar[bool] = False
    """Whether two neighbouring vectors load as one, given a base register and a short offset."""
    spare_registers: ClassVar[int] = 2
    """For an activation, and for what is made of it on its way to a sum."""

    @property
    @abstractmethod
    def activations(self) -> Activations: ...

    @abstractmethod
    def unpack(self, block: Any) -> Unpacked: ...

    @abstractmethod
    def accumulate(self, totals: Totals, blocks: Iterable[Block], rolled: bool) -> None:
        """totals[group, token] += the dot products of each of `blocks`, a run-time loop.

        `rolled` says that the weights take run-time indices, which allows loops and so less code.
        """

    def for_single_tile(self, tokens: int) -> "Arithmetic":
        """The microkernel for a batch of one tile: this, or a faster one with the same results."""
        return self

    def takes_two_pairs(self, tier: Tier) -> bool:
        """Whether one token meets two pairs of panels at once, and so four streams of weights.

        That pays on AVX2, unless the codes' look-ups need the registers. It is not measured with
        VNNI or on vectors of other widths, which keep to one pair.
        """
        return False

    def multiplies_from_memory(self, tier: Tier) -> bool:
        """Whether a long tile's second panel is read by the multiplies, as memory operands."""
        return False

    def pins_weights(self, tier: Tier) -> bool:
        """Whether unpacked weights are addressed by one base register and constant offsets.

        Arm's `ldp` has no index register, and with one, Intel's cores split a multiply from memory.
        """
        return self.pairs_loads or self.multiplies_from_memory(tier)

    def order_totals(self, totals: Pointer, tokens: Index) -> None:
        """Make finished `totals` [tokens, panel rows], if `accumulate` keeps another order."""

    def cell_registers(self, tier: Tier) -> int:
        """The accumulator registers for one group of rows and one token."""
        return 1

    def widest_tile(self, tier: Tier) -> int:
        """The most tokens in a register tile that does not spill."""
        return self._tokens_that_fit(tier, self.spare_registers)

    def long_tile(self, tier: Tier) -> TileShape | None:
        """The tile for a long prompt, if it differs: the one with the fewest loads a multiply.

        A core that shares its decoders with another thread runs out of those before it runs out
        of multipliers, so every instruction costs the same.
        """
        return None

    def single_tile(self, tier: Tier) -> int:
        """The most tokens that go as one tile, which unpacks weights as they stream by.

        A few spills cost less than a second tile.
        """
        fitting = self._tokens_that_fit(tier, Arithmetic.spare_registers)
        return fitting if self.layout.size <= 32 else UNPACKING_TILE

    def _tokens_that_fit(self, tier: Tier, spare: int) -> int:
        """In the registers that the weights and the `spare` ones leave."""
        for_each_token = GROUPS * self.cell_registers(tier) + tier.by_lane
        return min(WIDEST_TILE, (tier.registers - GROUPS - spare) // for_each_token)


def broadcasts(words: Pointer, count: int) -> Callable[[int], Value]:
    """words[i] in every lane, for i < count. If multiplies go by lane, neighbours share a load."""
    lanes = tier().lanes
    if not tier().by_lane or count % lanes:
        return lambda index: words[index].load().broadcast(lanes)
    load = cache(lambda first: words[first].load(lanes))
    return lambda index: load(index - index % lanes).shuffle([index % lanes] * lanes)


def bytes_of(read: Callable[[int], Value]) -> Callable[..., Value]:
    """Given words of four bytes, pick one byte as each lane's i32, or two as its two i16."""
    words = cache(read)

    def pick(*indices: int) -> Value:
        word, type = words(indices[0] // 4 * 4), (i32, i16)[len(indices) - 1]
        signed, gap = word.type.kind == "i", [None] * (type.bytes - 1)
        places = (4 * lane + index % 4 for lane in range(word.type.lanes) for index in indices)
        # A signed byte goes to the top, and an arithmetic shift brings it down with its sign.
        picks = (pick for place in places for pick in ([*gap, place] if signed else [place, *gap]))
        return word.view(u8).shuffle(picks).view(type) >> (type.bits - 8 if signed else 0)

    return pick


def steps_of(stop: int, step: int, rolled: bool) -> Iterable[Index]:
    """A run-time loop if `rolled`, and otherwise a range that is unrolled while tracing."""
    return loop(0, stop, step) if rolled and stop > step else range(0, stop, step)
