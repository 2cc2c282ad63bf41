"""Launchers choose a stage's shaders, tiles and grids for each step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llathe.backends.gpu.device import Grid
from llathe.backends.gpu.launch import Launch
from llathe.backends.gpu.memory import LayerCache
from llathe.backends.gpu.shader import PAGE_SIZE, PANEL, ROW_THREADS, Shader, ceil_div
from llathe.backends.gpu.step import ChunkedShape, Step, TaskList
from llathe.backends.gpu.tiles import (
    PROMPT_ATTENTION,
    SPLIT_ATTENTION,
    AttentionTile,
    MatvecTile,
    multiply_tiles,
    trial_tokens,
)
from llathe.backends.gpu.tuning import Tuning
from llathe.backends.gpu.weights import MatrixPart
from llathe.backends.program import KV_BYTES_PER_VALUE
from llathe.formats.tensor import TensorType
from llathe.graph import Cost, Rows


@dataclass(frozen=True)
class Launcher:
    """`arguments` has all the activations that the stage may touch. Its rows are `rows`."""

    name: str
    rows: Rows
    arguments: dict[str, Any]

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        raise NotImplementedError


@dataclass(frozen=True)
class ByRow(Launcher):
    """`workgroups` for each row."""

    shader: Shader
    workgroups: int

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        grid = (self.workgroups, step.rows[self.rows], 1)
        yield Launch(self.name, self.shader, self.arguments, grid)


@dataclass(frozen=True)
class Matmul(Launcher):
    """Applies an RMS norm first if it has a `norm_weight`, and rounds its input if `int8`.

    Tokens vary fastest in the grid, so workgroups that read the same weights run together.
    """

    type: TensorType
    part: MatrixPart
    int8: bool

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        tokens, rows, int8 = step.rows[self.rows], 4 * self.part.quads, self.int8
        trial, normalized = trial_tokens(tokens), "norm_weight" in self.arguments
        operands = "int8" if int8 else "f32"
        problem = f"{self.type.name} {rows}x{32 * self.part.runs} {operands}, {trial} tokens"
        candidates = [
            tile
            for tile in multiply_tiles(trial, int8)
            if tuning.device.fits(tile.threads, tile.memory(self.type, int8))
        ]
        tile, arguments = tuning.choose(problem, candidates), self.arguments | self.part._asdict()
        if isinstance(tile, MatvecTile):
            shader = Shader.of(
                "matvec", type=self.type, int8=int8, normalized=normalized, tile=tile
            )
            grid = (ceil_div(tokens, tile.height), rows // PANEL, 1)
        else:
            shader = Shader.of("prepare", int8=int8, normalized=normalized)
            yield Launch("prepare", shader, arguments, (tokens, 1, 1), problem=problem)
            shader = Shader.of("matmul", type=self.type, int8=int8, tile=tile)
            grid = (ceil_div(tokens, tile.height), ceil_div(rows, tile.rows), 1)
        cost = (self.part.weights.size, tokens * self.part.size, operands)
        yield Launch(self.name, shader, arguments, grid, *cost, problem)


@dataclass(frozen=True)
class CopyPages(Launcher):
    layer: LayerCache

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        vectors = self.layer.page_bytes // 16
        for part in self.layer.parts if step.copies else ():
            grid = (ceil_div(vectors, ROW_THREADS), part.heads, 1)
            arguments = part._asdict() | {"page_vectors": vectors, "which_cache": self.layer.cache}
            yield Launch(self.name, Shader.of("copy_pages"), arguments, grid)


@dataclass(frozen=True)
class Attend(Launcher):
    """Its flash tasks are in `section`, and its split-KV ones in the next."""

    shape: ChunkedShape
    kv: str
    layer: LayerCache
    section: int
    cost: Cost

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        shape, (flash, split) = self.shape, step.tasks[self.shape]
        # Only a lone sequence can be sure that no other reads what it writes in this step.
        writes_kv = step.sequences == 1 and not flash.records
        for part in self.layer.parts:
            arguments = (
                self.arguments | part._asdict() | {"writes_kv": writes_kv, "tasks": self.section}
            )
            if not writes_kv:
                shader = Shader.of("rope_cache", kv=self.kv, chunks=shape.chunks)
                threads = part.heads * (shape.group + 1) * shape.chunks
                grid = (ceil_div(threads, ROW_THREADS), step.rows[self.rows], 1)
                yield Launch("rope_cache", shader, arguments, grid)
            grid = (len(flash.records), 1, part.heads)
            yield self._attend("attention", PROMPT_ATTENTION, flash, arguments, grid, tuning)
            arguments = arguments | {"tasks": self.section + 1}
            shares = ceil_div(4 * shape.chunks, PAGE_SIZE)
            grid = (shares * len(split.records), split.pages, part.heads)
            yield self._attend("attention_split", SPLIT_ATTENTION, split, arguments, grid, tuning)
        if split.pages > 1:  # The merge reads no cache, and so takes all heads at once.
            shader = Shader.of("attention_merge")
            workgroups = ceil_div(split.height * shape.size, ROW_THREADS)
            grid = (workgroups, len(split.records), shape.kv_heads)
            yield Launch("attention_merge", shader, arguments, grid)

    def _attend(
        self,
        template: str,
        candidates: list[AttentionTile],
        tasks: TaskList,
        arguments: dict[str, Any],
        grid: Grid,
        tuning: Tuning,
    ) -> Launch:
        problem = f"{template} {self.kv} {tasks.height}x{self.shape.size}"
        constants = {"chunks": self.shape.chunks, "height": tasks.height}
        shader = Shader.of(
            template, kv=self.kv, tile=tuning.choose(problem, candidates), **constants
        )
        cost = (
            self.cost.bytes(tasks.spans, KV_BYTES_PER_VALUE[self.kv]),
            self.cost.multiply_adds(0, tasks.spans),
        )
        size, products = (each * grid[2] // self.shape.kv_heads for each in cost)
        return Launch(self.name, shader, arguments, grid, size, products, problem=problem)
