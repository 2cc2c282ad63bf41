"""Launchers choose a kernel's variant, number of work items and arguments for each batch."""

import math
from dataclasses import dataclass
from typing import Literal

from llathe.backends.cpu.calls import UNLIMITED, Launch, Launcher
from llathe.backends.cpu.kernels import attention, matmul
from llathe.backends.cpu.kernels.arithmetic import choose_arithmetic
from llathe.backends.cpu.kernels.arithmetic.base import Arithmetic
from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.backends.cpu.kernels.rows import Normalization, prepare
from llathe.backends.cpu.step import Step
from llathe.backends.cpu.weights import Packing
from llathe.graph import Activation, Cache, Rows
from llathe.jit import Kernel, Tier, Variant
from llathe.plan import AttentionShape


@dataclass(frozen=True)
class ByRow(Launcher):
    """A kernel whose items are rows. `indices` names an array of the batch for it to look up."""

    variant: Variant
    rows: Rows
    indices: Literal["tokens", "positions", "outputs"] | None = None

    @property
    def kernel(self) -> Kernel:
        return self.variant.kernel

    @property
    def reads_batch(self) -> bool:
        return self.indices is not None

    def launch(self, step: Step) -> Launch:
        rows = step.batch.rows[self.rows]
        indices = step.address(getattr(step.batch, self.indices)) if self.indices else 0
        return Launch(self.variant, rows, {"rows": rows, "indices": indices})


@dataclass(frozen=True)
class MatmulBlocking:
    """A matrix's arithmetic and its cache blocking: a row is `slices` slices of `blocks` blocks."""

    tier: Tier
    arithmetic: Arithmetic
    blocks: int
    slices: int

    @classmethod
    def of(cls, tier: Tier, shape: Packing, compute: str) -> "MatmulBlocking":
        arithmetic = choose_arithmetic(tier, shape.layout, compute)
        blocks = matmul.slice_blocks(tier, arithmetic, shape.blocks)
        return cls(tier, arithmetic, blocks, shape.blocks // blocks)

    @property
    def token_bytes(self) -> int:
        """Of a token's prepared activations."""
        return self.slices * self.blocks * self.arithmetic.activations.bytes

    def preparer(self, width: int, norm: Normalization | None = None) -> Variant:
        activations = self.arithmetic.activations
        return prepare.specialize(
            self.tier, width=width, norm=norm, activations=activations, slice_blocks=self.blocks
        )


@dataclass(frozen=True)
class Matmul(Launcher):
    """Launches `matmul` over `pairs` pairs of panels, with a fused activation or gate."""

    blocking: MatmulBlocking
    rows: Rows
    pairs: int
    activation: Activation | None = None
    gated: bool = False

    kernel = matmul.matmul
    reads_batch = False

    def launch(self, step: Step) -> Launch:
        return self.for_rows(step.batch.rows[self.rows])

    @property
    def operands(self) -> str:
        return self.blocking.arithmetic.activations.name

    def for_rows(self, rows: int) -> Launch:
        tier, arithmetic = self.blocking.tier, self.blocking.arithmetic
        single = 0 < rows <= arithmetic.single_tile(tier)
        variant = self.kernel.specialize(
            tier,
            arithmetic=arithmetic.for_single_tile(rows) if single else arithmetic,
            blocks=self.blocking.blocks,
            tokens=rows if single else None,
            activation=self.activation,
            gated=self.gated,
        )
        chunks = math.ceil(rows / matmul.CHUNK_TOKENS)
        return Launch(variant, chunks * self.pairs, {"rows": rows, "chunks": chunks})


@dataclass(frozen=True)
class RotateAndCache(Launcher):
    """Launches `rotate_and_cache`, with one item for each token and KV head."""

    variant: Variant
    kv_heads: int
    cache: Cache

    kernel = attention.rotate_and_cache

    def launch(self, step: Step) -> Launch:
        rows, positions = step.batch.rows["tokens"], step.address(step.batch.positions)
        pages = step.address(step.batch.written_pages(self.cache, PAGE_SIZE))
        arguments = {"rows": rows, "positions": positions, "page_numbers": pages}
        return Launch(self.variant, rows * self.kv_heads, arguments)


@dataclass(frozen=True)
class Attend(Launcher):
    """`attend`, or the `merge_pages` that follows it."""

    variant: Variant
    heads: attention.Heads
    shape: AttentionShape

    @property
    def kernel(self) -> Kernel:
        return self.variant.kernel

    def launch(self, step: Step) -> Launch:
        tasks = step.tasks(self.heads, self.shape)
        items = tasks.number * self.heads.kv_heads
        arguments = {
            "rows": step.batch.rows["tokens"],
            "tasks": tasks.address,
            "page_tables": step.address(step.batch.pages_in(self.shape.cache)),
            "split_pages": tasks.split_pages,
            "split_rows": tasks.split_rows,
            "partials": step.partials,
        }
        if self.kernel is attention.merge_pages:
            return Launch(self.variant, items if tasks.split_pages else 0, arguments)
        if tasks.split_pages:
            return Launch(self.variant, items * tasks.split_pages, arguments, UNLIMITED)
        # Whole tasks differ in length, so a run of the first would be far more than its share.
        return Launch(self.variant, items, arguments, largest_claim=1)
