"""A scratch copy of activations with tokens in pairs, so that `smmla`'s tiles only load them."""

from dataclasses import replace

from llathe.backends.cpu.kernels.arithmetic.arm import Smmla
from llathe.backends.cpu.kernels.operands import GemmSlice, Operands
from llathe.jit import Variable, Work, constant, i64, loop, u8, when


class InterleavedSlice:
    """One slice of a chunk of up to `most_tokens`, which serves all the panels of a run.

    Prepared activations cannot come in pairs: a chunk, or an expert's rows, may start at any token.
    """

    def __init__(self, work: Work, source: Operands, arithmetic: Smmla, most_tokens: int) -> None:
        memory = work.scratch(u8, 1, most_tokens, source.blocks, arithmetic.interleaved_bytes)
        self.operands = replace(source, activations=memory)
        self._source, self._arithmetic, self._copied_from = source, arithmetic, Variable(0)

    def of(self, panel: GemmSlice) -> GemmSlice:
        """The same product in `operands`. Its activations are copied unless they are there."""
        source, copy = self._source.inputs(panel.piece, panel.start), self.operands.inputs(0, 0)
        blocks = self.operands.blocks
        with when(source.address != self._copied_from.value):
            self._copied_from.value = source.address
            for token in loop(0, panel.tokens, 2):
                for block in loop(blocks):
                    pair, target = (
                        x[token, block].view(u8, blocks * x.shape[-1]) for x in (source, copy)
                    )
                    self._arithmetic.interleave(pair, target)
        return panel._replace(piece=constant(i64, 0), start=constant(i64, 0))
