"""Launchers choose a kernel's variant, number of work items and arguments for each batch."""

import math
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from llathe.backends.cpu.calls import UNLIMITED, Launch, Launcher
from llathe.backends.cpu.kernels import attention, bidirectional, low_rank, matmul
from llathe.backends.cpu.kernels.arithmetic import choose_arithmetic
from llathe.backends.cpu.kernels.arithmetic.base import Arithmetic
from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.backends.cpu.kernels.gemm import LONG_TOKENS
from llathe.backends.cpu.kernels.grouped_matmul import grouped_matmul
from llathe.backends.cpu.kernels.layouts import GROUPS
from llathe.backends.cpu.kernels.rows import Normalization, prepare
from llathe.backends.cpu.step import BatchArray, Step
from llathe.backends.cpu.weights import Packing
from llathe.frozen import Frozen
from llathe.graph import Cache, Gate, Rows
from llathe.graph.batch import Integers
from llathe.jit import Kernel, Tier, Variant, address_of, compile_all
from llathe.plan import AttentionShape

PART_FLOATS = 2048
"""The least of a row that is worth a thread: about a microsecond, as much as a barrier."""
ITEMS_PER_THREAD = 8
"""A prompt's matmul has at least this many where it can, so that threads finish together."""
CLAIMS_PER_THREAD, GROUPED_CLAIMS_PER_THREAD = 4, 16
"""Items differ in cost, by their matrix's type or their expert's tokens, and what a thread has
claimed cannot be stolen. So it takes its share in at least so many runs."""


class ByRow(Launcher):
    """A kernel with `per_row` items for each row. It may look up the batch's array `indices`.

    If it reads `divisible` floats for each, and threads are to spare, those are cut into `parts`.
    """

    variant: Variant
    rows: Rows
    indices: BatchArray | None = None
    per_row: int = 1
    divisible: int = 0

    @property
    def kernel(self) -> Kernel:
        return self.variant.kernel

    @property
    def reads_batch(self) -> bool:
        return self.indices is not None

    def launch(self, step: Step) -> Launch:
        rows = step.batch.rows[self.rows] * self.per_row
        indices = step.follow(self.indices) if self.indices else 0
        parts = max(1, min(self.divisible // PART_FLOATS, step.threads // max(rows, 1)))
        arguments = {"rows": rows, "parts": parts, "indices": indices}
        return Launch(self.variant, rows * parts, arguments)


class Once(ByRow):
    """A kernel that takes all rows as one item."""

    def launch(self, step: Step) -> Launch:
        launch = super().launch(step)
        return launch._replace(items=min(launch.items, 1))


class ByHead(Launcher):
    """A kernel with a recurrent state. An item is one of a sequence's `heads`."""

    variant: Variant
    heads: int

    @property
    def kernel(self) -> Kernel:
        return self.variant.kernel

    def launch(self, step: Step) -> Launch:
        # The longest go first, so that no thread starts one when the others are nearly done.
        sequences = sorted(step.batch.segments, key=lambda own: -sum(x.length for x in own))
        arguments = {
            "segments": step.address([segment for own in sequences for segment in own]),
            "segment_starts": step.address([0, *accumulate(map(len, sequences))]),
        }
        decoding = step.batch.rows["tokens"] == len(sequences)
        items = len(sequences) * self.heads
        return Launch(self.variant, items, arguments, UNLIMITED if decoding else 1)


class MatmulBlocking(Frozen):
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
    def slice_bytes(self) -> int:
        """Of one slice of a token's prepared activations."""
        return self.blocks * self.arithmetic.activations.bytes

    @property
    def token_bytes(self) -> int:
        return self.slices * self.slice_bytes

    @property
    def panel_bytes(self) -> int:
        row_bytes: int = self.slices * self.blocks * self.arithmetic.layout.bytes
        return GROUPS * self.tier.lanes * row_bytes

    def preparer(self, width: int, norm: Normalization | None = None, heads: int = 1) -> Variant:
        form = {"activations": self.arithmetic.activations, "slice_blocks": self.blocks}
        return prepare.specialize(self.tier, width=width, norm=norm, heads=heads, **form)


class Matmul(Launcher):
    """Launches `matmul` over `pairs` pairs of panels, with a fused activation or gate."""

    blocking: MatmulBlocking
    rows: Rows
    pairs: int
    activation: Gate | None = None
    gated: bool = False
    scale: float = 1.0
    updates: low_rank.LowRank | None = None
    parts: int = 1

    kernel = matmul.matmul
    reads_batch = False

    def launch(self, step: Step) -> Launch:
        return self.for_rows(step.batch.rows[self.rows], step.threads)

    @property
    def operands(self) -> str:
        return self.blocking.arithmetic.activations.name

    def for_rows(self, rows: int, threads: int = 1) -> Launch:
        tier, arithmetic = self.blocking.tier, self.blocking.arithmetic
        single = 0 < rows <= arithmetic.single_tile(tier)
        by_panel = single and not self.gated and self.pairs < 2 * (threads - 1)
        variant = self.kernel.specialize(
            tier,
            arithmetic=arithmetic.for_single_tile(rows) if single else arithmetic,
            blocks=self.blocking.blocks,
            tokens=rows if single else None,
            long_tile=arithmetic.long_tile(tier) if rows >= LONG_TOKENS else None,
            sides=1 if by_panel else 2,
            activation=self.activation,
            gated=self.gated,
            scale=self.scale,
            low_rank=self.updates,
            parts=self.parts,
        )
        wanted = min(math.ceil(ITEMS_PER_THREAD * threads / self.pairs), rows // LONG_TOKENS)
        chunks = max(math.ceil(rows / matmul.CHUNK_TOKENS), wanted)
        arguments = {"rows": rows, "input_rows": rows, "chunks": chunks}
        items = chunks * self.pairs * (2 if by_panel else 1)
        if single:
            return Launch(variant, items, arguments)
        return Launch(variant, items, arguments, math.ceil(items / (CLAIMS_PER_THREAD * threads)))


class Shrink(Launcher):
    """Launches `shrink`, with `groups` items for each row, in a model with so many `adapters`."""

    variant: Variant
    rows: Rows
    groups: int
    adapters: int

    kernel = low_rank.shrink

    def launch(self, step: Step) -> Launch:
        scales = step.adapter_scales(self.rows, self.adapters)
        items = step.batch.rows[self.rows] * self.groups
        return Launch(self.variant, items, {"scales": scales, "adapters": self.adapters})


class GroupedMatmul(Launcher):
    """Launches `each` on a stack of `matrices`, of which every row meets `per_row`.

    Those are its experts if `routed`, and otherwise one for each head.
    """

    each: Matmul
    matrices: int
    per_row: int
    routed: bool

    kernel = grouped_matmul
    reads_batch = False

    @property
    def operands(self) -> str:
        return self.each.operands

    def launch(self, step: Step) -> Launch:
        tokens, blocking = step.batch.rows[self.each.rows], self.each.blocking
        largest_tile, rows = blocking.arithmetic.single_tile(blocking.tier), tokens * self.per_row
        sizes = tuple(n for n in (*range(1, largest_tile + 2), LONG_TOKENS) if n <= tokens)
        addresses = _variant_addresses(
            self.each, sizes if self.routed else sizes[-1:], step.threads
        )
        variants = address_of(addresses)
        arguments = {"rows": rows, "variants": variants, "largest_tile": largest_tile}
        variant = self.kernel.specialize(blocking.tier, heads=None if self.routed else self.per_row)
        items = min(rows, self.matrices) * self.each.pairs
        run = max(items // (GROUPED_CLAIMS_PER_THREAD * step.threads), matmul.SHORTEST_RUN)
        return Launch(variant, items, arguments, largest_claim=min(run, self.each.pairs))


@cache
def _variant_addresses(each: Matmul, sizes: tuple[int, ...], threads: int) -> Integers:
    """`grouped_matmul`'s `variants` for groups of these sizes. Launch tables point into it."""
    addresses = np.zeros(LONG_TOKENS, np.int64)
    variants = [each.for_rows(size).variant for size in sizes]
    compile_all(variants, threads)
    for size, variant in zip(sizes, variants, strict=True):
        addresses[size % LONG_TOKENS] = variant.address
    return addresses


class RotateAndCache(Launcher):
    """Launches `rotate_and_cache`, with one item for each token and KV head."""

    variant: Variant
    kv_heads: int
    cache: Cache
    rows: Rows

    kernel = attention.rotate_and_cache

    def launch(self, step: Step) -> Launch:
        batch, rows = step.batch, step.batch.rows[self.rows]
        pages = step.address(batch.written_pages(self.cache, PAGE_SIZE))
        arguments = {"rows": rows, "positions": step.positions(self.rows), "page_numbers": pages}
        return Launch(self.variant, rows * self.kv_heads, arguments)


class Attend(Launcher):
    """`attend`, or the `merge_pages` that follows it."""

    variant: Variant
    heads: attention.Heads
    shape: AttentionShape
    rows: Rows

    @property
    def kernel(self) -> Kernel:
        return self.variant.kernel

    def launch(self, step: Step) -> Launch:
        tasks = step.tasks(self.heads, self.shape, self.rows)
        items = tasks.number * self.heads.kv_heads
        arguments = {
            "rows": step.batch.rows[self.rows],
            "tasks": tasks.address,
            "task_count": tasks.number,
            "positions": step.positions(self.rows),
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


class AttendBothWays(Launcher):
    """Launches `attend_both_ways`, on tiles that are as even as whole vectors of queries allow."""

    variant: Variant
    heads: int

    kernel = bidirectional.attend_both_ways

    def launch(self, step: Step) -> Launch:
        lanes, tiles = self.variant.tier.lanes, []
        for row, length, *_ in step.batch.spans:
            vectors = math.ceil(length / lanes)
            count = math.ceil(vectors / bidirectional.MOST_VECTORS)
            cuts = [min(length, n * vectors // count * lanes) for n in range(count + 1)]
            tiles += [(row, length, first, stop - first) for first, stop in pairwise(cuts)]
        # Texts differ in length, so a run of several tiles could be far more than a share.
        arguments = {"tiles": step.address(tiles)}
        return Launch(self.variant, len(tiles) * self.heads, arguments, largest_claim=self.heads)
