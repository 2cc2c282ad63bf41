"""A program's memory on the device, and the dispatches that are bound to it."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import wgpu

from llathe.backends.gpu.device import READ_BACK, Device, Dispatch
from llathe.backends.gpu.launch import Launch
from llathe.backends.gpu.launchers import Matmul
from llathe.backends.gpu.lowering import Lowering
from llathe.backends.gpu.memory import Columns, GrowingBuffer, LayerCache, stride_of
from llathe.backends.gpu.shader import PAGE_SIZE, ceil_div
from llathe.backends.gpu.step import Step, cut
from llathe.backends.gpu.tiles import TRIAL_TOKENS
from llathe.backends.gpu.tuning import Tuning
from llathe.errors import LlatheError
from llathe.graph import Batch, Rows, Span

DISPATCH_WORK = 2**36
"""Multiply-adds that a slow laptop's GPU should do in under a second."""
PARTIAL_BYTES = 2**27
"""For the results of attention's pages. Sequences that find no room there are not split."""
FIRST_PAGES = 8
MOST_ROWS = 2048
TILE_TOKENS = 64
"""Steps are cut at multiples of this, so that few of matmul's tiles are ragged."""
MOST_KEPT_SHAPES = 256
TRIAL_OUTPUTS = 16
RECEIPT_BYTES = 16
"""In `read_back`, before the logits."""


class Workspace:
    """Owns a program's buffers. Bound dispatches are dropped when one is reallocated."""

    def __init__(self, lowering: Lowering, device: Device, pages: int) -> None:
        self._lowering, self._device, self._most_pages = lowering, device, pages
        self.tuning = Tuning(device)
        self.batch = GrowingBuffer(device, "the batch")
        self.read_back = GrowingBuffer(device, "logits", READ_BACK)
        self.logits, self.vocabulary = lowering.memory[lowering.logits], lowering.logits.width
        self._groups: dict[Hashable, wgpu.GPUBindGroup] = {}
        self._dispatches: dict[Hashable, list[Dispatch]] = {}
        self._matmuls = [each for each in lowering.launchers if isinstance(each, Matmul)]
        self._query_bytes = max((shape.query_bytes for shape in lowering.shapes), default=1)
        self._prepared_bytes = 128 * max((each.part.runs for each in self._matmuls), default=0) + 16
        self._most_tokens = self._most_rows("tokens")
        self._most_outputs = self._most_rows("outputs")

    def micro_batches(self, batch: Batch) -> Iterator[Batch]:
        """Split a batch so that activations fit their bindings, and no dispatch takes long."""
        size, depth = len(batch.tokens), max(batch.positions.tolist()) + 1
        # A query's float, which is four bytes, takes two multiply-adds for each key.
        tokens = min(self._most_tokens, 2 * DISPATCH_WORK // (depth * self._query_bytes) or 1)
        if size <= tokens and len(batch.outputs) <= self._most_outputs:
            yield batch
            return
        start = 0
        while start < size:
            too_many = batch.outputs[batch.outputs >= start][self._most_outputs :]
            stop = min([start + even_size(size - start, tokens), *too_many.tolist()])
            yield cut(batch, start, stop)
            start = stop

    def step(self, batch: Batch) -> Step:
        room = min(PARTIAL_BYTES, self._device.binding_bytes)
        return Step(batch, self._lowering.rotaries, self._lowering.shapes, room)

    def logit_bytes(self, step: Step) -> int:
        return 4 * stride_of(self.vocabulary) * step.rows["outputs"]

    def holds(self, step: Step) -> bool:
        return not (self._small_buffers(step) or self._small_layers(step))

    def make_room(self, step: Step) -> None:
        for buffer, size in self._small_buffers(step):
            self.unbind()
            buffer.grow(size)
        for layer in self._small_layers(step):
            self.unbind()
            pages = step.pages[layer.cache]
            with suppress(LlatheError):  # With room to spare, if there is memory for that.
                layer.grow(min(self._most_pages, max(FIRST_PAGES, pages * 3 // 2)))
            if layer.pages < pages:
                layer.grow(pages)

    def unbind(self) -> None:
        """Drop all that refers to a buffer or a tile, which lets old buffers go."""
        self._groups, self._dispatches = {}, {}

    def dispatches(self, step: Step) -> list[Dispatch]:
        """The same list for steps of one shape."""
        if step.shape not in self._dispatches:
            if len(self._dispatches) == MOST_KEPT_SHAPES:
                self._dispatches.clear()
            launches = self.launches(step)
            self._device.compile(launch.shader for launch in launches)
            self._dispatches[step.shape] = [self._bind(launch) for launch in launches]
        return self._dispatches[step.shape]

    def launches(self, step: Step) -> list[Launch]:
        launchers = self._lowering.launchers
        launches = (each for launcher in launchers for each in launcher.launches(step, self.tuning))
        return [launch for launch in launches if all(launch.grid)]

    def tune(self, most_tokens: int) -> None:
        """Tune every problem that a few sizes of step meet. This overwrites the first pages."""
        pages = range(min(FIRST_PAGES, self._most_pages))
        end = len(pages) * PAGE_SIZE
        for size in TRIAL_TOKENS:
            tokens = min(size, most_tokens, self._most_tokens, end)
            outputs = min(tokens, TRIAL_OUTPUTS, self._most_outputs)
            step = self.step(Batch.of([Span([0] * tokens, end - tokens, pages, outputs)]))
            self.make_room(step)
            self._device.write(self.batch.handle, 0, step.words)
            self.tuning.tune(partial(self.launches, step), self._bind)
        self.unbind()

    def _most_rows(self, rows: Rows) -> int:
        sizes = [4 * stride_of(x.width) for x in self._lowering.activations if x.rows == rows]
        widest = max(self._query_bytes, self._prepared_bytes, *sizes)
        quick = (DISPATCH_WORK // each.part.size for each in self._matmuls if each.rows == rows)
        return max(
            1, min(MOST_ROWS, (self._device.binding_bytes - RECEIPT_BYTES) // widest, *quick)
        )

    def _small_buffers(self, step: Step) -> list[tuple[GrowingBuffer, int]]:
        """With the bytes that each needs."""
        lowering, tokens = self._lowering, step.rows["tokens"]
        needs = [
            (self.batch, step.words.nbytes),
            (self.read_back, RECEIPT_BYTES + self.logit_bytes(step)),
            (lowering.rotated_queries, self._query_bytes * tokens),
            (lowering.prepared, self._prepared_bytes * tokens),
            (lowering.partials, step.partial_bytes),
        ]
        for buffer, memory in lowering.activations.items():
            needs.append((memory, 4 * stride_of(buffer.width) * step.rows[buffer.rows]))
        return [(memory, size) for memory, size in needs if memory.handle.size < size]

    def _small_layers(self, step: Step) -> list[LayerCache]:
        return [layer for layer in self._lowering.layers if layer.pages < step.pages[layer.cache]]

    def _bind(self, launch: Launch) -> Dispatch:
        pipeline = self._device.pipeline(launch.shader)
        arguments = launch.arguments | {"batch": self.batch}
        given = pipeline.source.pack_given(arguments)
        buffers = [self._handle(arguments[name]) for name in pipeline.source.buffers]
        if (key := (pipeline, given, *buffers)) not in self._groups:
            self._groups[key] = self._device.bind(pipeline, given, buffers)
        return Dispatch(pipeline.handle, self._groups[key], launch.grid, launch.work)

    def _handle(self, argument: Any) -> wgpu.GPUBuffer:
        buffer = (
            self._lowering.memory[argument.buffer] if isinstance(argument, Columns) else argument
        )
        return buffer.handle if isinstance(buffer, GrowingBuffer) else buffer


def even_size(rows: int, most: int) -> int:
    """The first of a few even micro-batches of up to `most` rows, in whole tiles if one fits."""
    if rows <= most:
        return rows
    unit = TILE_TOKENS if most >= TILE_TOKENS else 1
    count = ceil_div(rows, most // unit * unit)
    return unit * ceil_div(rows, count * unit)
