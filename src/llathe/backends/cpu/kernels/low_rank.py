"""LoRA: y = x @ weight.T + (x @ down.T) @ up.T, for each adapter that a row uses.

Neither half adds a barrier. `shrink` runs beside the kernel that prepares the matmul's input, and
the matmul expands in its epilogue, before any activation. All adapters' ranks lie end to end in
groups, and a row skips the groups of those that it does not use.
"""

from llathe.backends.cpu.kernels.layouts import panel_rows
from llathe.backends.cpu.kernels.rows import WIDE, Normalization, stride_of
from llathe.frozen import Frozen
from llathe.jit import (
    CACHE_LINE,
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    Work,
    constant,
    f32,
    from_bfloat,
    from_half,
    i64,
    kernel,
    loop,
    multiply_add,
    spans,
    u8,
    u16,
    vector_of,
    when,
)

GROUP_RANKS = 4
CELL = 2 * GROUP_RANKS
"""Floats that `shrink` leaves for a group: its ranks' values, and then the row's scale for it."""


class LowRank(Frozen):
    """The updates of a matmul: `groups` of ranks for each of its `matrices`, stored as `stored`."""

    matrices: int
    groups: int
    stored: str

    @property
    def width(self) -> int:
        """Of a row of `shrink`'s results."""
        return self.matrices * self.groups * CELL

    @property
    def type(self) -> Type:
        return f32 if self.stored == "F32" else u16

    def load(self, place: Pointer, lanes: int) -> Value:
        numbers = place.load(lanes)
        if self.stored == "F32":
            return numbers
        return from_half(numbers) if self.stored == "F16" else from_bfloat(numbers)

    def prefetch(self, shrunk: Pointer, ups: Pointer, matrix: Index, panel: Value) -> None:
        """What `expand` will read for the first row."""
        cells = shrunk.view(f32, self.groups, CELL)[matrix]
        size = GROUP_RANKS * panel_rows() * self.type.bytes
        for group in loop(self.groups):
            with when(cells[group, GROUP_RANKS].load() != 0):
                for line in range(0, size, CACHE_LINE):
                    ups.view(u8, self.groups, size)[panel, group, line].prefetch()

    def expand(
        self, y: Variable, shrunk: Pointer, ups: Pointer, row: Value, matrix: Index, panel: Value
    ) -> None:
        """Add a row's updates to its results `y` for a panel. `ups` is [panels, ranks, rows]."""
        cells = shrunk.view(f32, stride_of(self.width))[row].view(f32, self.groups, CELL)[matrix]
        ups = ups.view(self.type, self.groups, GROUP_RANKS, panel_rows())[panel]
        for group in loop(self.groups):
            with when(cells[group, GROUP_RANKS].load() != 0):
                for rank in range(GROUP_RANKS):
                    weights = self.load(ups[group, rank], panel_rows())
                    y.value = multiply_add(weights, cells[group, rank].load(), y.value)


@kernel
def shrink(
    work: Work,
    scales: Pointer,
    adapters: Value,
    x: Pointer,
    parameters: Pointer,
    owners: Pointer,
    factors: Pointer,
    downs: Pointer,
    out: Pointer,
    *,
    width: int,
    norm: Normalization | None,
    shape: LowRank,
) -> None:
    """scales[row, owners[group]] * factors[group] * (norm(x[row]) @ downs[group].T).

    An item is a row and a group, where the groups of all the matrices are counted through.
    """
    groups = shape.matrices * shape.groups
    copy, copied = work.scratch(f32, width if norm else 0), Variable(-1)
    for item in work.items():
        row, group = item // groups, item % groups
        cell = out.view(f32, stride_of(shape.width))[row, group * CELL]
        chosen = scales.view(f32, adapters)[row, owners.view(i64)[group].load()].load()
        cell[GROUP_RANKS].store(scale := chosen * factors.view(f32)[group].load())
        with when(scale != 0):
            source = x.view(f32, stride_of(width))[row]
            if norm:
                with when(copied.value != row):
                    norm.apply(source, parameters, copy)
                    copied.value = row
                source = copy
            own = downs.view(shape.type, GROUP_RANKS, width)[group]
            totals = [Variable(constant(f32[WIDE], 0)) for _ in range(GROUP_RANKS)]
            for column, lanes in spans(width, WIDE):
                inputs = source[column].load(lanes).padded(WIDE)
                for rank, total in enumerate(totals):
                    for line in range(0, lanes, CACHE_LINE // shape.type.bytes):
                        own[GROUP_RANKS + rank, column + line].prefetch()  # The next item's.
                    weights = shape.load(own[rank, column], lanes).padded(WIDE)
                    total.value = multiply_add(weights, inputs, total.value)
            cell.store(vector_of(total.value.sum() for total in totals) * scale)
