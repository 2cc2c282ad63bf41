"""Addressing of a matmul's weights and activations, which are cut into slices of columns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from llathe.backends.cpu.kernels.arithmetic.base import Arithmetic, Block, Unpacked
from llathe.backends.cpu.kernels.layouts import GROUPS, panel_rows
from llathe.frozen import Frozen
from llathe.jit import Index, Pointer, Value, constant, f32, loop, tier, u8

Finish = Callable[[Value, Value, Pointer], None]
"""A matmul's epilogue, of a token, a pair of panels, and their totals [side]."""


class GemmSlice(NamedTuple):
    """One cache block of a GEMM: a slice of one weight panel, times a chunk of tokens."""

    weights: Pointer
    """[blocks, bytes], packed."""
    upcoming: Pointer
    """The next slice's weights, to prefetch."""
    piece: Value
    """The slice's index along the columns."""
    start: Value
    tokens: Value
    """The chunk's first token, and how many it has."""
    totals: Pointer
    """The f32 accumulators: [tokens, panel rows]."""
    ending: Pointer
    ending_stride: Value
    """Unless that is zero, the panel's part of an array [tokens, stride] that the epilogue will
    need, to prefetch."""


class Operands(Frozen):
    """A matmul's inputs: two streams of `pairs` weight panels each, and prepared activations."""

    arithmetic: Arithmetic
    blocks: int
    """In a slice."""
    slices: Value
    pairs: Value
    streams: tuple[Pointer, Pointer]
    activations: Pointer
    """[parts * slices, tokens, blocks, bytes]."""
    parts: int = 1

    @property
    def block_bytes(self) -> int:
        return int(self.arithmetic.layout.bytes * panel_rows())

    def weights(self, side: Index, pair: Index, piece: Index) -> Pointer:
        """One slice of a panel: [blocks, bytes]."""
        stream = Pointer.either(side == 0, *self.streams)
        return stream.view(u8, self.slices, self.blocks, self.block_bytes)[pair, piece]

    def input_slice(self, pair: Value, piece: Value) -> Value:
        """The slice of the activations that meets a slice of a pair."""
        return pair % self.parts * self.slices + piece if self.parts > 1 else piece

    def inputs(self, piece: Index, first: Index) -> Pointer:
        """One slice of the tokens from `first` on: [?, blocks, bytes]."""
        return self.activations[piece, first].view(u8, *self.activations.shape[1:])

    def unpack(self, panel_block: Pointer) -> list[Unpacked]:
        """One block of a panel, as lazy vectors for each of its groups of rows."""
        layout = self.arithmetic.layout
        return [self.arithmetic.unpack(layout(panel_block, group)) for group in range(GROUPS)]

    def tile(
        self,
        totals: Sequence[Pointer],
        piece: Value,
        first: Index,
        tokens: int,
        groups: Callable[[Value], list[Unpacked]],
        *,
        rolled: bool,
    ) -> None:
        """Add one slice to each panel's `totals` [tokens, panel rows]. `groups` reads a block."""
        places = {
            (panel * GROUPS + group, token): total.view(f32, GROUPS, tier().lanes)[token, group]
            for panel, total in enumerate(totals)
            for group in range(GROUPS)
            for token in range(tokens)
        }
        inputs = self.inputs(piece, first)
        token_bytes = self.blocks * cast(int, inputs.shape[-1])
        blocks = (
            Block(groups(block), [inputs[token, block] for token in range(tokens)], token_bytes)
            for block in loop(self.blocks)
        )
        self.arithmetic.accumulate(places, blocks, rolled)


def clear_totals(totals: Pointer, count: Index) -> None:
    """`totals` is [count, panel rows]."""
    for index in loop(count):
        totals.view(f32, panel_rows())[index].store(constant(f32[panel_rows()], 0))
