"""A scratch copy of unpacked weights, so that all the tiles of a GEMM unpack them only once."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llathe.backends.cpu.kernels.arithmetic.base import Stretched, Unpacked, Vectors
from llathe.backends.cpu.kernels.layouts import GROUPS
from llathe.backends.cpu.kernels.operands import Operands
from llathe.jit import Index, Pointer, Type, Value, Work, pin_address, tier, u8


class UnpackedSlice:
    """One slice of `panels` panels, unpacked in scratch memory: [block, vector, group, bytes].

    A panel's blocks follow those of the one before.
    """

    def __init__(self, work: Work, operands: Operands, panels: int = 1) -> None:
        blocks, sample = panels * operands.blocks, operands.unpack(operands.streams[0])[0]
        self._lengths = [vectors.length if vectors else 0 for vectors in sample]
        self._pinned = operands.arithmetic.pins_weights(tier())
        self._types: dict[int, Type] = {}
        self._memory = work.scratch(u8, blocks, sum(self._lengths), GROUPS, 4 * tier().lanes)

    def record(self, block: Value, groups: list[Unpacked]) -> list[Unpacked]:
        """Wrap `groups` so that each vector is also stored here when a tile reads it."""

        def read(group: int, field: int, index: int | Stretched) -> Value:
            vectors = groups[group][field]
            assert vectors
            vector = vectors.at(index)
            self._types[field] = vector.type
            place = index.index if isinstance(index, Stretched) else index
            self._place(self._memory[block], group, field, place).store(vector)
            return vector

        return self._groups(cache(read))

    def fill(self, block: Value, groups: list[Unpacked]) -> None:
        """Unpack and store a whole block."""
        for group in self.record(block, groups):
            for vectors in filter(None, group):
                for index in range(vectors.length):
                    vectors.at(index)

    def replay(self, block: Value) -> list[Unpacked]:
        """A block's groups, read from the stored copy."""
        memory, weights = self._memory[block], self._lengths[0]
        if self._pinned:
            # From between the weights and the scales, both are within the reach of Arm's `ldp`.
            memory = (
                pin_address(memory[weights])
                .view(u8, *memory.shape)[-weights]
                .view(u8, *memory.shape)
            )
        return self._groups(lambda *where: self._place(memory, *where).load())

    def weights(self, block: Value, index: Index) -> Pointer:
        """[?, group, bytes], from the `index`th vector on."""
        return self._memory[block, index]

    def _groups(self, read: Callable[..., Value]) -> list[Unpacked]:
        def vectors(group: int, field: int) -> Any:
            length = self._lengths[field]
            return Vectors(length, partial(read, group, field)) if length else None

        fields = range(len(self._lengths))
        return [Unpacked(*(vectors(group, field) for field in fields)) for group in range(GROUPS)]

    def _place(self, block: Pointer, group: int, field: int, index: Index) -> Pointer:
        place = block[sum(self._lengths[:field]) + index, group]
        return place.view(self._types[field])
