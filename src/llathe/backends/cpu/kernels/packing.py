"""Kernels that pack a file's weight rows into panels, and that read embedding rows back out."""

from functools import cache

from llathe.backends.cpu.kernels.arithmetic.floats import Fma
from llathe.backends.cpu.kernels.layouts import Layout, Words, panel_rows
from llathe.backends.cpu.kernels.rows import stride_of
from llathe.jit import Pointer, Value, Work, f32, i64, kernel, loop, tier, u8, u16, u32


@kernel
def pack(
    work: Work, rows: Pointer, panels: Pointer, blocks: Value, *, layout: type[Layout]
) -> None:
    """Interleave rows into panels.

    An item is a panel of `rows` [?, panel rows, blocks, bytes]; `panels` is [?, blocks, bytes,
    panel rows].
    """
    lanes, height = tier().lanes, panel_rows()
    units = dict.fromkeys(layout.halves, u16) | dict.fromkeys(layout.singles, u8)
    for panel in work.items():
        for block in loop(blocks):
            for first_row in loop(0, height, lanes):
                source = rows.view(u8, blocks, layout.bytes)[panel * height + first_row, block]
                word = _transposed(source.view(u8, blocks * layout.bytes), layout.bytes)
                target = panels.view(u8, blocks, layout.bytes, height)[panel, block]
                offset = 0
                while offset < layout.bytes:
                    if (unit := units.get(offset, u32)) == u32:
                        value = layout.repack(offset, word)
                    else:
                        # Cut out of a word, which it shares with a neighbouring half if it can.
                        start = min(offset - (offset & 2), layout.bytes - 4)
                        value = (word(start) >> 8 * (offset - start)).to(unit)
                    target[offset].view(unit)[first_row].store(value)
                    offset += unit.bytes


def _transposed(rows: Pointer, size: int) -> Words:
    """Reads the words of `rows` [lanes, ?], one row a lane, and nothing past their `size` bytes.

    Four words of each row are transposed at once, in the 128-bit pieces of a vector, within which
    shuffles are cheap on every processor.
    """
    lanes = tier().lanes

    @cache
    def transpose(start: int, count: int) -> list[Value]:
        loads = [rows[row, start].view(u32).load(count) for row in range(lanes)]
        vectors = [_concatenated(loads[index::count]) for index in range(count)]
        half = count // 2
        low = [lane - lane % count + lane % count // 2 + lane % 2 * lanes for lane in range(lanes)]
        high = [lane + half for lane in low]
        for _ in range(count.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [a.shuffle(picks, b) for a, b in pairs for picks in (low, high)]
        return vectors

    def word(offset: int) -> Value:
        if not 0 <= offset <= size - 4:
            raise IndexError(f"a block of {size} bytes has no word at {offset}")
        index, misalignment = divmod(offset, 4)
        words = (size - misalignment) // 4
        count = 4 if words >= 4 else 1
        first = min(index - index % count, words - count)
        return transpose(misalignment + 4 * first, count)[index - first]

    return word


def _concatenated(vectors: list[Value]) -> Value:
    if not (half := len(vectors) // 2):
        return vectors[0]
    first, second = _concatenated(vectors[:half]), _concatenated(vectors[half:])
    return first.shuffle(range(2 * first.type.lanes), second)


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
