"""Checks a tier's instructions on this machine.

    python -m llathe.backends.cpu.self_test TIER TYPE:COLUMNS:COMPUTE ...
    python -m llathe.backends.cpu.self_test TIER thorough

It runs in a process of its own, since a fault may be an illegal instruction. The quick form has the
matmuls that it is given, on a short prompt. The thorough one has every weight type and attention,
on a long prompt.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from llathe.backends.cpu.kernels.gemm import LONG_TOKENS
from llathe.backends.cpu.kernels.layouts import QuantizedLayout
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.backends.cpu.lowering import Lowering
from llathe.backends.cpu.program import CpuProgram
from llathe.backends.cpu.step import Step
from llathe.backends.cpu.tiers import PASSED, STARTED, VERDICT, Sample
from llathe.backends.program import Settings
from llathe.formats.tensor import (
    BF16,
    F16,
    IQ1_M,
    MXFP4,
    TYPES,
    Floats,
    Tensor,
    TensorType,
)
from llathe.graph import Attention, Batch, Embed, Graph, Linear, Node, Span
from llathe.jit import Tier, compile_all, find_tier, select_tier

SHORT_PROMPT, LONG_PROMPT = LONG_TOKENS - 1, 2 * LONG_TOKENS
WIDTH, HEAD_SIZE = 256, 64


def verdict(tier: Tier, graph: Callable[[], Graph], tokens: int, compute: str = "auto") -> str:
    """Each program builds its own `graph`, so that they share threads but no packed weights."""
    settings = Settings(tokens, pages=1, compute=compute)
    with CpuProgram(graph(), settings, portable_tier(tier), threads=2) as host:
        portable = _outputs(host, tokens, 1)
        print(STARTED, flush=True)
        _compile_side_by_side(graph(), settings, tier, tokens)
        with CpuProgram(graph(), settings, tier, threads=2, host=host) as program:
            together, apart = _outputs(program, tokens, tokens), _outputs(program, tokens, 1)
    if not np.allclose(apart, portable, rtol=0, atol=1e-4 * portable.std()):
        return "its results differ from the portable kernels'"
    if not np.array_equal(together, apart):
        return f"{tokens} tokens together give other bits than one at a time"
    return PASSED


def portable_tier(tier: Tier) -> Tier:
    """What `tier` is compared with. Its kernels run for far less time than they take to compile."""
    return replace(tier.emulated(find_tier("generic")), optimized=False)


def _compile_side_by_side(graph: Graph, settings: Settings, tier: Tier, tokens: int) -> None:
    """The prompt's kernels and one token's, which their steps would compile in turn."""
    calls, steps = Lowering(graph, settings, tier).calls, [Step.sample(n, 2) for n in (tokens, 1)]
    launches = (call.launcher.launch(step) for step in steps for call in calls)
    compile_all((launch.variant for launch in launches if launch.items), cores=2)


def _one_matmul(sample: Sample) -> Graph:
    rng, kind = np.random.default_rng(0), next(x for x in TYPES if x.name == sample.type)
    return Graph.of(Linear(_tokens(rng, sample.columns), _weights(rng, kind, sample.columns)))


def _everything() -> Graph:
    x = _tokens(rng := np.random.default_rng(0), WIDTH)
    total: Node = Attention(x, x, x, HEAD_SIZE, 1 / HEAD_SIZE)
    for kind in TYPES:
        total += Linear(x, _weights(rng, kind, WIDTH))
    return Graph.of(total)


def _tokens(rng: np.random.Generator, columns: int) -> Node:
    return Embed(Tensor.from_floats("x", rng.standard_normal((LONG_PROMPT, columns), np.float32)))


def _weights(rng: np.random.Generator, kind: TensorType, columns: int) -> Tensor:
    """Of such a size that the results are not far from 1, so that no matmul hides another."""
    layout, floats = LAYOUTS[kind.name], rng.standard_normal((WIDTH, columns), np.float32) / 16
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


def _outputs(program: CpuProgram, tokens: int, size: int) -> Floats:
    spans = (Span(range(at, at + size), at, [0], size) for at in range(0, tokens, size))
    return np.concatenate([program.run(Batch.of([span])) for span in spans])


def main(name: str, *arguments: str) -> str:
    tier, _ = select_tier(name)
    if arguments == ("thorough",):
        return verdict(tier, _everything, LONG_PROMPT)
    for type, columns, compute in (argument.split(":") for argument in arguments):
        graph = partial(_one_matmul, Sample(type, int(columns)))
        if (result := verdict(tier, graph, SHORT_PROMPT, compute)) != PASSED:
            return result
    return PASSED


if __name__ == "__main__":
    print(VERDICT + main(*sys.argv[1:]), flush=True)
