"""For each operator: which shaders a step runs, on what grid, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from llathe.backends.gpu.device import Grid
from llathe.backends.gpu.memory import CacheLayer
from llathe.backends.gpu.shader import (
    PAGE_SIZE,
    PANEL,
    ROW_THREADS,
    TILE_ROWS,
    TILE_TOKENS,
    Section,
    Shader,
    ceil_div,
)
from llathe.backends.gpu.step import Heads, Step, Tasks
from llathe.backends.gpu.weights import MatrixPart
from llathe.backends.program import keys_seen
from llathe.formats.tensor import TensorType

MATVEC_HEIGHT = 4
MATVEC_TOKENS = 32
"""Up to here, reading weights again from the last cache is likely to beat a half-empty tile."""


class Launch(NamedTuple):
    name: str
    shader: Shader
    arguments: dict[str, Any]
    grid: Grid
    bytes: int = 0
    multiply_adds: int = 0


class Normalization(NamedTuple):
    centered: bool
    biased: bool


@dataclass(frozen=True)
class Stage:
    """`arguments` has all the activations that the stage may touch. Its rows are `rows`."""

    name: str
    rows: Section
    arguments: dict[str, Any]

    def launches(self, step: Step) -> Iterator[Launch]:
        raise NotImplementedError


@dataclass(frozen=True)
class ByRow(Stage):
    """`workgroups` for each row, if there are at least `least_rows`."""

    shader: Shader
    workgroups: int
    least_rows: int = 1

    def launches(self, step: Step) -> Iterator[Launch]:
        if (rows := step.rows[self.rows]) >= self.least_rows:
            yield Launch(self.name, self.shader, self.arguments, (self.workgroups, rows, 1))


@dataclass(frozen=True)
class Multiply(Stage):
    """With `norm`, a single row is normalized here, from the argument `raw`.

    Tokens vary fastest in the grid, so workgroups that read the same weights run together.
    """

    type: TensorType
    part: MatrixPart
    norm: Normalization | None

    def launches(self, step: Step) -> Iterator[Launch]:
        tokens, rows = step.rows[self.rows], 4 * self.part.quads
        arguments = self.arguments | self.part._asdict()
        if tokens > MATVEC_TOKENS:
            shader = Shader.of("matmul", type=self.type, norm=None)
            grid = (ceil_div(tokens, TILE_TOKENS), ceil_div(rows, TILE_ROWS), 1)
        else:
            height, norm = (1, self.norm) if tokens == 1 else (MATVEC_HEIGHT, None)
            shader = Shader.of("matvec", type=self.type, norm=norm, tokens=height)
            grid = (ceil_div(tokens, height), rows // PANEL, 1)
            if norm:
                arguments["x"] = arguments["raw"]
        products = tokens * self.part.size
        yield Launch(self.name, shader, arguments, grid, self.part.weights.size, products)


@dataclass(frozen=True)
class CopyPages(Stage):
    layer: CacheLayer

    def launches(self, step: Step) -> Iterator[Launch]:
        vectors = self.layer.page_bytes // 16
        for part in self.layer.parts if step.copies else ():
            grid = (ceil_div(vectors, ROW_THREADS), part.heads, 1)
            arguments = part._asdict() | {"page_vectors": vectors}
            yield Launch(self.name, Shader.of("copy_pages"), arguments, grid)


@dataclass(frozen=True)
class Attend(Stage):
    """Its whole tasks are in `section`, and its split ones in the next."""

    heads: Heads
    kv: str
    layer: CacheLayer
    section: int

    def launches(self, step: Step) -> Iterator[Launch]:
        heads, (whole, split) = self.heads, step.tasks[self.heads]
        for part in self.layer.parts:
            arguments = self.arguments | part._asdict()
            shader = Shader.of("rope_cache", kv=self.kv, chunks=heads.chunks)
            threads = part.heads * (heads.group + 1) * heads.chunks
            grid = (ceil_div(threads, ROW_THREADS), step.rows[self.rows], 1)
            yield Launch("rope_cache", shader, arguments, grid)
            for index, tasks in enumerate((whole, split)):
                constants = {"chunks": heads.chunks, "height": tasks.height}
                shader = Shader.of("attention", kv=self.kv, split=tasks is split, **constants)
                grid = (len(tasks.records), tasks.segments if tasks is split else 1, part.heads)
                cost = (part.heads * each for each in self._cost_of_a_head(tasks))
                listed = arguments | {"tasks": self.section + index, "height": tasks.height}
                yield Launch(self.name, shader, listed, grid, *cost)
        workgroups = ceil_div(split.height * heads.chunks, ROW_THREADS)
        grid = (workgroups, len(split.records), heads.kv_heads)
        # The merge takes all heads at once, and reads no cache.
        arguments = self.arguments | {"first_head": 0, "pages": 0}
        arguments |= {"tasks": self.section + 1, "height": split.height}
        yield Launch("attention_merge", Shader.of("attention_merge"), arguments, grid)

    def _cost_of_a_head(self, tasks: Tasks) -> tuple[int, int]:
        window, cached, pairs = self.heads.window, 0, 0
        for _, count, position, _ in tasks.runs:
            cached += min(position + count, window + count - 1)
            pairs += keys_seen(position, count, window)
        width = self.heads.group * self.heads.size
        return cached * self.layer.page_bytes // PAGE_SIZE, 2 * pairs * width
