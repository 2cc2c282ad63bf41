"""Checks a tier's instructions on this machine: `python -m llathe.backends.cpu.self_test TIER`.

It runs in a process of its own, since a fault may be an illegal instruction. The quick form has a
matmul for each way in which the tier multiplies. With `thorough` after the tier, it has every
weight type, and attention.
"""

import sys
from typing import Any

import numpy as np

from llathe.backends.cpu.kernels.arithmetic import choose_arithmetic
from llathe.backends.cpu.kernels.layouts import QuantizedLayout
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.backends.cpu.program import CpuProgram
from llathe.backends.cpu.tiers import PASSED, STARTED, VERDICT
from llathe.backends.program import Settings
from llathe.formats.tensor import (
    BF16,
    F16,
    IQ1_M,
    IQ4_NL,
    MXFP4,
    Q4_0,
    Q4_K,
    TYPES,
    Floats,
    Tensor,
    TensorType,
)
from llathe.graph import Attention, Batch, Embed, Graph, Linear, Node, Span
from llathe.jit import Tier, add_byte_tiles, find_tier, select_tier

TOKENS, WIDTH, HEAD_SIZE = 64, 256, 64


def verdict(tier: Tier, thorough: bool) -> str:
    graph = _graph(tier, thorough)
    portable = _outputs(graph, tier.emulated(find_tier("generic")), 1)
    print(STARTED, flush=True)
    together, apart = _outputs(graph, tier, TOKENS), _outputs(graph, tier, 1)
    if not np.allclose(apart, portable, rtol=0, atol=1e-4 * portable.std()):
        return "its results differ from the portable kernels'"
    if not np.array_equal(together, apart):
        return f"{TOKENS} tokens together give other bits than one at a time"
    return PASSED


def _graph(tier: Tier, thorough: bool) -> Graph:
    rng = np.random.default_rng(0)
    x = Embed(Tensor.from_floats("x", rng.standard_normal((TOKENS, WIDTH), np.float32)))
    total: Node = Attention(x, x, x, HEAD_SIZE, 1 / HEAD_SIZE) if thorough else x
    distinct = {
        type(choose_arithmetic(tier, LAYOUTS[kind.name], "auto")): kind
        for kind in (BF16, F16, MXFP4, IQ4_NL, Q4_0)
    }
    # A tile unit takes blocks with parts in another way, unsigned and at full depth.
    quick = [*distinct.values(), *[Q4_K] * tier.has(add_byte_tiles)]
    for kind in TYPES if thorough else quick:
        total += Linear(x, _weights(rng, kind))
    return Graph.of(total)


def _weights(rng: np.random.Generator, kind: TensorType) -> Tensor:
    """Of such a size that the results are not far from 1, so that no matmul hides another."""
    layout, floats = LAYOUTS[kind.name], rng.standard_normal((WIDTH, WIDTH), np.float32) / 16
    data: Any = {F16: floats.astype(np.float16), BF16: floats.view(np.uint16)[:, 1::2]}.get(
        kind, floats
    )
    if issubclass(layout, QuantizedLayout):
        data = rng.integers(0, 256, (floats.size // layout.size, layout.bytes), np.uint8)
        width = layout.largest.bit_length() if layout.zero == 0 else layout.width
        exponent = -width - (2 if layout.parts == 1 else 8)
        scale = np.array([2.0**exponent], np.float16)
        for offset in layout.halves:
            data[:, offset : offset + 2] = scale.view(np.uint8)
        if kind == IQ1_M:  # Its scale is the top nibbles of its last four shorts.
            nibbles = scale.view(np.uint16) >> [0, 4, 8, 12] & 15
            data[:, 49::2] = data[:, 49::2] & 15 | nibbles << 4
        if kind == MXFP4:
            data[:, 0] = 128 + exponent
    return Tensor.from_bytes(
        kind.name, kind, floats.shape, np.ascontiguousarray(data).view(np.uint8)
    )


def _outputs(graph: Graph, tier: Tier, size: int) -> Floats:
    with CpuProgram(graph, Settings(TOKENS, pages=1), tier, threads=2) as program:
        spans = (Span(range(at, at + size), at, [0], size) for at in range(0, TOKENS, size))
        return np.concatenate([program.run(Batch.of([span])) for span in spans])


if __name__ == "__main__":
    chosen, _ = select_tier(sys.argv[1])
    print(VERDICT + verdict(chosen, "thorough" in sys.argv), flush=True)
