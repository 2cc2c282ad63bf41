"""For each operator: which shaders a step runs, on what grid, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llathe.backends.gpu.device import Grid
from llathe.backends.gpu.launch import Launch
from llathe.backends.gpu.memory import CacheLayer
from llathe.backends.gpu.shader import PAGE_SIZE, PANEL, ROW_THREADS, Section, Shader, ceil_div
from llathe.backends.gpu.step import Heads, Step, Tasks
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
from llathe.backends.program import keys_seen
from llathe.formats.tensor import TensorType


@dataclass(frozen=True)
class Stage:
    """`arguments` has all the activations that the stage may touch. Its rows are `rows`."""

    name: str
    rows: Section
    arguments: dict[str, Any]

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        raise NotImplementedError


@dataclass(frozen=True)
class ByRow(Stage):
    """`workgroups` for each row."""

    shader: Shader
    workgroups: int

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        grid = (self.workgroups, step.rows[self.rows], 1)
        yield Launch(self.name, self.shader, self.arguments, grid)


@dataclass(frozen=True)
class Multiply(Stage):
    """With the argument `gain`, it applies an RMS norm first. With `int8`, it rounds its input.

    Tokens vary fastest in the grid, so workgroups that read the same weights run together.
    """

    type: TensorType
    part: MatrixPart
    int8: bool

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        tokens, rows, int8 = step.rows[self.rows], 4 * self.part.quads, self.int8
        trial, normalized = trial_tokens(tokens), "gain" in self.arguments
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
class CopyPages(Stage):
    layer: CacheLayer

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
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

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        heads, (whole, split) = self.heads, step.tasks[self.heads]
        # Only a lone sequence can be sure that no other reads what it writes in this step.
        caches = step.sequences == 1 and not whole.records
        for part in self.layer.parts:
            arguments = self.arguments | part._asdict() | {"caches": caches, "tasks": self.section}
            if not caches:
                shader = Shader.of("rope_cache", kv=self.kv, chunks=heads.chunks)
                threads = part.heads * (heads.group + 1) * heads.chunks
                grid = (ceil_div(threads, ROW_THREADS), step.rows[self.rows], 1)
                yield Launch("rope_cache", shader, arguments, grid)
            grid = (len(whole.records), 1, part.heads)
            yield self._attend("attention", PROMPT_ATTENTION, whole, arguments, grid, tuning)
            arguments = arguments | {"tasks": self.section + 1}
            shares = ceil_div(4 * heads.chunks, PAGE_SIZE)
            grid = (shares * len(split.records), split.pages, part.heads)
            yield self._attend("attention_split", SPLIT_ATTENTION, split, arguments, grid, tuning)
        if split.pages > 1:  # The merge reads no cache, and so takes all heads at once.
            shader = Shader.of("attention_merge", height=split.height)
            workgroups = ceil_div(split.height * heads.size, ROW_THREADS)
            grid = (workgroups, len(split.records), heads.kv_heads)
            yield Launch("attention_merge", shader, arguments, grid)

    def _attend(
        self,
        template: str,
        candidates: list[AttentionTile],
        tasks: Tasks,
        arguments: dict[str, Any],
        grid: Grid,
        tuning: Tuning,
    ) -> Launch:
        problem = f"{template} {self.kv} {tasks.height}x{self.heads.size}"
        constants = {"chunks": self.heads.chunks, "height": tasks.height}
        shader = Shader.of(
            template, kv=self.kv, tile=tuning.choose(problem, candidates), **constants
        )
        size, products = (grid[2] * each for each in self._cost_of_a_head(tasks))
        return Launch(self.name, shader, arguments, grid, size, products, problem=problem)

    def _cost_of_a_head(self, tasks: Tasks) -> tuple[int, int]:
        window, cached, pairs = self.heads.window, 0, 0
        for _, count, position, _ in tasks.runs:
            cached += min(position + count, window + count - 1)
            pairs += keys_seen(position, count, window)
        width = self.heads.group * self.heads.size
        return cached * self.layer.page_bytes // PAGE_SIZE, 2 * pairs * width
