"""Launchers choose a kernel's variant, number of work items and arguments for each batch."""

import math
from dataclasses import dataclass
from typing import Literal

from llathe.backends.cpu.kernels import attention, matmul
from llathe.backends.cpu.kernels.arithmetic import choose_arithmetic
from llathe.backends.cpu.kernels.arithmetic.base import Arithmetic
from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.backends.cpu.kernels.layouts import GROUPS
from llathe.backends.cpu.kernels.rows import Normalization, prepare
from llathe.backends.cpu.stages import UNLIMITED, Cost, Launch, Launcher, Rows
from llathe.backends.cpu.step import Step
from llathe.backends.cpu.weights import Packing
from llathe.graph import Activation
from llathe.jit import Kernel, Tier, Variant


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
        rows = step.rows[self.rows]
        indices = step.address(getattr(step.batch, self.indices)) if self.indices else 0
        return Launch(self.variant, rows, {"rows": rows, "indices": indices})


@dataclass(frozen=True)
class MatmulPlan:
    """A matrix's arithmetic and its cache blocking: a row is `slices` slices of `blocks` blocks."""

    tier: Tier
    arithmetic: Arithmetic
    blocks: int
    slices: int

    @classmethod
    def of(cls, tier: Tier, shape: Packing, compute: str) -> "MatmulPlan":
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
class Multiply(Launcher):
    """Launches `matmul` over `pairs` pairs of panels, with a fused activation or gate."""

    plan: MatmulPlan
    rows: Rows
    pairs: int
    activation: Activation | None = None
    gated: bool = False

    kernel = matmul.matmul
    reads_batch = False

    def launch(self, step: Step) -> Launch:
        return self.for_rows(step.rows[self.rows])

    def cost(self, step: Step) -> Cost:
        plan, layout = self.plan, self.plan.arithmetic.layout
        blocks = 2 * self.pairs * GROUPS * plan.tier.lanes * plan.slices * plan.blocks
        products = blocks * layout.size * step.rows[self.rows]
        return Cost(blocks * layout.bytes, products, plan.arithmetic.activations.name)

    def for_rows(self, rows: int) -> Launch:
        tier, arithmetic = self.plan.tier, self.plan.arithmetic
        single = 0 < rows <= arithmetic.single_tile(tier)
        variant = self.kernel.specialize(
            tier,
            arithmetic=arithmetic.for_single_tile(rows) if single else arithmetic,
            blocks=self.plan.blocks,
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

    kernel = attention.rotate_and_cache

    def launch(self, step: Step) -> Launch:
        rows, positions = step.rows["tokens"], step.address(step.batch.positions)
        arguments = {"rows": rows, "positions": positions, "page_numbers": step.page_numbers}
        return Launch(self.variant, rows * self.kv_heads, arguments)


@dataclass(frozen=True)
class Attend(Launcher):
    """`attend`, or the `merge_pages` that follows it."""

    variant: Variant
    heads: attention.Heads
    window: int

    @property
    def kernel(self) -> Kernel:
        return self.variant.kernel

    def launch(self, step: Step) -> Launch:
        tasks = step.tasks(self.heads, self.window)
        items = tasks.number * self.heads.kv_heads
        arguments = {
            "rows": step.rows["tokens"],
            "tasks": tasks.address,
            "page_tables": step.address(step.batch.pages),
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

    def cost(self, step: Step) -> Cost:
        if self.kernel is attention.merge_pages:
            return Cost()
        heads = self.heads
        cached = sum(min(at + count, self.window + count - 1) for _, count, at, _ in step.sequences)
        pairs = int((step.batch.positions + 1).clip(max=self.window).sum())
        return Cost(
            cached * heads.kv_heads * heads.page.bytes // PAGE_SIZE,
            pairs * heads.kv_heads * heads.group * 2 * heads.size,
        )
