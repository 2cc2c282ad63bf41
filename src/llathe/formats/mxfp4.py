"""Reads a folder's MXFP4 matrices as GGUF's MXFP4. The bits are moved, and never expanded."""

import numpy as np

from llathe.errors import ModelError
from llathe.formats.tensor import MXFP4, Bytes, Tensor
from llathe.jit import Pointer, Work, kernel, loop, plain_tier, u8, u16

CODE_BYTES = MXFP4.block_size // 2


def join_mxfp4(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """One tensor [..., blocks * 32], of codes [..., blocks, 16] and exponents [..., blocks]."""
    if codes.shape != (*scales.shape, CODE_BYTES) or scales.type != codes.type:
        raise ModelError(
            f"tensors {codes.name} and {scales.name} are not the two parts of an MXFP4 matrix: "
            f"they are {codes.type.name} {list(codes.shape)} "
            f"and {scales.type.name} {list(scales.shape)}"
        )
    blocks = scales.columns
    join = join_blocks.specialize(plain_tier(), blocks=blocks)

    def source(start: int, stop: int) -> Bytes:
        out = np.empty((stop - start, blocks * MXFP4.block_bytes), np.uint8)
        given = codes.read(start * blocks, stop * blocks)
        join.run(stop - start, codes=given, scales=scales.read(start, stop), out=out)
        return out

    return Tensor(name, MXFP4, (*scales.shape[:-1], blocks * MXFP4.block_size), source)


@kernel
def join_blocks(work: Work, codes: Pointer, scales: Pointer, out: Pointer, *, blocks: int) -> None:
    """A folder's byte i holds weights 2i and 2i + 1, and GGUF's holds weights i and 16 + i."""
    for row in work.items():
        for block in loop(blocks):
            index = row * blocks + block
            given = codes.view(u8)[index * CODE_BYTES].load(CODE_BYTES)
            first, second = given[:8].to(u16), given[8:].to(u16)
            pairs = first & 15 | (second & 15) << 4 | first >> 4 << 8 | second >> 4 << 12
            place = out.view(u8)[index * MXFP4.block_bytes]
            place.store(scales.view(u8)[index].load())
            place[1].store(pairs.view(u8))
