"""Kernels that pack a file's weight rows into panels, and that read embedding rows back out."""

from functools import cache

from llathe.backends.cpu.kernels.arithmetic.floats import Fma
from llathe.backends.cpu.kernels.layouts import Layout, panel_rows
from llathe.backends.cpu.kernels.rows import stride_of
from llathe.jit import Pointer, Value, Work, f32, i64, kernel, loop, tier, u8, u16, u32


@kernel
def pack(
    work: Work, rows: Pointer, panels: Pointer, blocks: Value, *, layout: type[Layout]
) -> None:
    """Interleave rows into panels.

    An item is a row of `rows` [?, blocks, bytes]; `panels` is [?, blocks, bytes, panel rows].
    """
    height = panel_rows()
    for row in work.items():
        for block in loop(blocks):
            source = rows.view(u8, blocks, layout.bytes)[row, block]
            target = panels.view(u8, blocks, layout.bytes, height)[row // height, block]
            word = cache(lambda offset, source=source: source[offset].view(u32).load())
            offset = 0
            while offset < layout.bytes:
                unit = u16 if offset in layout.halves else u8 if offset in layout.singles else u32
                value = (
                    layout.repack(offset, word) if unit == u32 else source[offset].view(unit).load()
                )
                target[offset].view(unit)[row % height].store(value)
                offset += unit.bytes


@kernel
def embed(
    work: Work,
    indices: Pointer,
    panels: Pointer,
    out: Pointer,
    *,
    layout: type[Layout],
    blocks: int,
    scale: float,
) -> None:
    """out[item] = scale * matrix[indices[item]], so a tied output matrix is stored once."""
    lanes, height = tier().lanes, panel_rows()
    columns = work.scratch(f32, layout.size, lanes)
    for token in work.items():
        row = indices.view(i64)[token].load()
        for block in loop(blocks):
            source = panels.view(u8, blocks, layout.bytes * height)[row // height, block]
            weights = Fma(layout).unpack(layout(source, row % height // lanes)).weights
            for column in range(layout.size):
                columns[column].store(weights.at(column))
            target = out.view(f32, stride_of(blocks * layout.size))[token, block * layout.size]
            for index in loop(layout.size):
                target[index].store(columns[index, row % lanes].load() * scale)
