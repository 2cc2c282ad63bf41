"""Launchers choose a stage's shaders, tiles and grids for each step."""

from collections.abc import Iterator
from dataclasses import field
from typing import Any, Literal, NamedTuple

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
from llathe.formats.tensor import F16, TensorType
from llathe.frozen import Frozen
from llathe.graph import Cost, Rows


class Launcher(Frozen):
    """`arguments` has all the activations that the stage may touch. Its rows are `rows`."""

    name: str
    rows: Rows
    arguments: dict[str, Any]

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        raise NotImplementedError


class ByRow(Launcher):
    """`workgroups` for each of a row's `heads`."""

    shader: Shader
    workgroups: int
    heads: int = 1

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        grid = (self.workgroups, step.rows[self.rows], self.heads)
        yield Launch(self.name, self.shader, self.arguments, grid)


class BySequence(ByRow):
    """`workgroups` for each of a sequence's `heads`."""

    cost: Cost = field(default_factory=Cost)

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        grid, cost = (self.workgroups, step.sequences, self.heads), self.cost
        work = step.sequences * cost.state_bytes, step.rows["tokens"] * cost.multiply_adds_per_row
        yield Launch(self.name, self.shader, self.arguments, grid, *work)


class Once(Launcher):
    """One workgroup for all rows."""

    shader: Shader

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        yield Launch(self.name, self.shader, self.arguments, (min(1, step.rows[self.rows]), 1, 1))


class Shortlist(Launcher):
    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        grid = (int(step.shortlisted), step.rows[self.rows], 1)
        yield Launch(self.name, Shader.of("shortlist"), self.arguments, grid)


class Stack(NamedTuple):
    """Of its `matrices`, a token meets `slots`. `sharing` of those multiply the same input."""

    kind: Literal["experts", "heads"]
    matrices: int
    slots: int
    sharing: int


class Matmul(Launcher):
    """Applies an RMS norm first if it has a `norm_weight`, and rounds its input if `int8`.

    Tokens vary fastest in the grid, so workgroups that read the same weights run together. For
    experts the grid is as large as any routing could need, and idle workgroups leave at once.
    """

    type: TensorType
    part: MatrixPart
    int8: bool
    stack: Stack | None = None

    @property
    def inputs_per_token(self) -> int:
        return self.stack.slots // self.stack.sharing if self.stack else 1

    @property
    def multiply_adds_per_token(self) -> int:
        stack = self.stack
        return self.part.size * stack.slots // stack.matrices if stack else self.part.size

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        tokens, int8, stack = step.rows[self.rows], self.int8, self.stack
        arguments, normalized = (
            self.arguments | self.part._asdict(),
            "norm_weight" in self.arguments,
        )
        rows, groups, each, share = 4 * self.part.quads, 1, tokens, 1.0
        if stack:
            arguments |= stack._asdict()
            rows, groups = 4 * arguments["matrix_quads"], min(stack.matrices, tokens * stack.slots)
            each, share = ceil_div(tokens * stack.slots, stack.matrices), groups / stack.matrices
        trial, operands = trial_tokens(each), "int8" if int8 else "f32"
        problem = f"{self.type.name} {rows}x{32 * self.part.runs} {operands}, {trial} tokens"
        problem += f", {stack.slots} of {stack.matrices}" if stack else ""
        halves = self.type == F16 and "f16" in tuning.device.adapter.features
        candidates = [
            tile
            for tile in multiply_tiles(trial, int8, halves)
            if tuning.device.fits(tile.threads, tile.memory(self.type, int8))
        ]
        tile, adapted = tuning.choose(problem, candidates), arguments["update"].stride > 0
        form = {"type": self.type, "int8": int8, "stack": stack and stack.kind, "adapted": adapted}
        if isinstance(tile, MatvecTile):
            shader = Shader.of("matvec", **form, normalized=normalized, tile=tile)
            grid = (ceil_div(tokens, tile.height), rows // PANEL, groups)
        else:
            shader = Shader.of("prepare", int8=int8, normalized=normalized)
            grid = (tokens * self.inputs_per_token, 1, 1)
            yield Launch("prepare", shader, arguments, grid, problem=problem)
            shader = Shader.of("matmul", **form, tile=tile)
            grid = (ceil_div(tokens, tile.height), ceil_div(rows, tile.rows), groups)
        cost = (round(share * self.part.weights.size), tokens * self.multiply_adds_per_token)
        yield Launch(self.name, shader, arguments, grid, *cost, operands, problem)


class CopyPages(Launcher):
    layer: LayerCache

    def launches(self, step: Step, tuning: Tuning) -> Iterator[Launch]:
        vectors = self.layer.page_bytes // 16
        for part in self.layer.parts if step.copies else ():
            grid = (ceil_div(vectors, ROW_THREADS), part.heads, 1)
            arguments = part._asdict() | {"page_vectors": vectors, "which_cache": self.layer.cache}
            yield Launch(self.name, Shader.of("copy_pages"), arguments, grid)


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
        caches = self.arguments["caches"]
        writes_kv = caches and step.sequences == 1 and not flash.records
        for part in self.layer.parts:
            arguments = (
                self.arguments | part._asdict() | {"writes_kv": writes_kv, "tasks": self.section}
            )
            if flash.records or (caches and not writes_kv):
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
            shader = Shader.of("attention_merge", sinks="sinks" in self.arguments)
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
        constants["sinks"] = "sinks" in self.arguments
        shader = Shader.of(
            template, kv=self.kv, tile=tuning.choose(problem, candidates), **constants
        )
        cost = (
            self.cost.bytes(tasks.spans, KV_BYTES_PER_VALUE[self.kv]),
            self.cost.multiply_adds(0, tasks.spans),
        )
        size, products = (each * grid[2] // self.shape.kv_heads for each in cost)
        return Launch(self.name, shader, arguments, grid, size, products, problem=problem)
