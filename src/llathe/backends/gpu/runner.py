"""From a batch to submissions: room for it, its dispatches, and the logits' way back."""

import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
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
from llathe.backends.program import InterruptedStepError
from llathe.errors import LlatheError
from llathe.formats.tensor import Floats
from llathe.graph import Batch, Rows, Span

SUBMISSION_SECONDS = 0.1
"""Far from the two seconds after which a system resets its GPU, and soon enough for Ctrl-C."""
FIRST_SUBMISSION_WORK = 2**33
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
MOST_DISPATCHES = 2048
"""In a submission, which is as many as one set of timestamps can time."""
SERIAL_BYTES = 4


class Runner:
    """All that a program has on the device. What refers to buffers lasts until one grows."""

    def __init__(
        self, lowering: Lowering, device: Device, pages: int, interrupted: threading.Event
    ) -> None:
        self._lowering, self._device, self._most_pages = lowering, device, pages
        self._interrupted, self.tuning = interrupted, Tuning(device)
        self._logits_stride = stride_of(lowering.logits.width)
        self._batch = GrowingBuffer(device, "the batch")
        self._read_back = GrowingBuffer(device, "logits", READ_BACK)
        self._serial = 0
        self._groups: dict[Hashable, wgpu.GPUBindGroup] = {}
        self._kept: dict[Hashable, list[Dispatch]] = {}
        self._encoded: dict[Hashable, wgpu.GPUCommandBuffer] = {}
        self._submission_work: float = FIRST_SUBMISSION_WORK
        self._query_bytes = max((shape.query_bytes for shape in lowering.shapes), default=1)
        runs = (
            launcher.part.runs for launcher in lowering.launchers if isinstance(launcher, Matmul)
        )
        self._prepared_bytes = 128 * max(runs, default=0) + 16
        self._most_tokens = self._most_rows("tokens")
        self._most_outputs = self._most_rows("outputs")

    def pieces(self, batch: Batch) -> Iterator[Batch]:
        """So few rows each that activations fit their bindings, and no dispatch takes long."""
        size, depth = len(batch.tokens), max(batch.positions.tolist()) + 1
        # A query's float, which is four bytes, takes two multiply-adds for each key.
        tokens = min(self._most_tokens, 2 * DISPATCH_WORK // (depth * self._query_bytes) or 1)
        if size <= tokens and len(batch.outputs) <= self._most_outputs:
            yield batch
            return
        start = 0
        while start < size:
            too_many = batch.outputs[batch.outputs >= start][self._most_outputs :]
            stop = min([start + even_piece(size - start, tokens), *too_many.tolist()])
            yield cut(batch, start, stop)
            start = stop

    def run(self, batch: Batch) -> Floats:
        step, device, logits = self._upload(batch), self._device, self._lowering.logits
        dispatches, size = self._dispatches(step), 4 * self._logits_stride * len(batch.outputs)
        commands, last = self._encoded.pop(step.shape, None), dispatches
        if not commands:
            last = self._run_all_but_last(dispatches)
            commands = self._encode(last, size)
        device.submit(commands)
        # A decoding step is most likely followed by its like. Encode that while the GPU is busy.
        repeats = len(last) == len(dispatches) and len(batch.outputs) == len(batch.tokens)
        self._encoded = {step.shape: self._encode(dispatches, size)} if repeats else {}
        rows = np.frombuffer(self._read(size), np.float32)
        self._check_interrupt()
        return rows.reshape(-1, self._logits_stride)[:, : logits.width]

    def time(self, batch: Batch) -> list[tuple[Launch, float]]:
        launches = self._launches(self._upload(batch))
        dispatches, seconds = [self._bind(launch) for launch in launches], list[float]()
        while len(seconds) < len(dispatches):
            seconds += self._device.time(self._submission(dispatches[len(seconds) :]))
            self._check_interrupt()
        return list(zip(launches, seconds, strict=True))

    def tune(self, most_tokens: int) -> None:
        """Tune every problem that a few sizes of step meet. This overwrites the first pages."""
        pages = range(min(FIRST_PAGES, self._most_pages))
        end = len(pages) * PAGE_SIZE
        for size in TRIAL_TOKENS:
            tokens = min(size, most_tokens, self._most_tokens, end)
            outputs = min(tokens, TRIAL_OUTPUTS, self._most_outputs)
            step = self._upload(Batch.of([Span([0] * tokens, end - tokens, pages, outputs)]))
            self.tuning.tune(partial(self._launches, step), self._bind)
        self._forget()

    def _most_rows(self, rows: Rows) -> int:
        sizes = [4 * stride_of(x.width) for x in self._lowering.activations if x.rows == rows]
        most = (self._device.binding_bytes - SERIAL_BYTES) // max(
            self._query_bytes, self._prepared_bytes, *sizes
        )
        for launcher in self._lowering.launchers:
            if isinstance(launcher, Matmul) and launcher.rows == rows:
                most = min(most, DISPATCH_WORK // launcher.part.size)
        return max(1, min(most, MOST_ROWS))

    def _upload(self, batch: Batch) -> Step:
        """Make room for a batch, and send it."""
        lowering, room = self._lowering, min(PARTIAL_BYTES, self._device.binding_bytes)
        step = Step(batch, lowering.rotaries, lowering.shapes, room)
        for buffer, size in (
            (self._batch, step.words.nbytes),
            (self._read_back, 4 * self._logits_stride * len(batch.outputs) + SERIAL_BYTES),
            (lowering.turned, self._query_bytes * len(batch.tokens)),
            (lowering.prepared, self._prepared_bytes * len(batch.tokens)),
            (lowering.partials, step.partial_bytes),
            *(
                (own, 4 * stride_of(x.width) * step.rows[x.rows])
                for x, own in lowering.activations.items()
            ),
        ):
            if buffer.handle.size < size:
                self._forget()
                buffer.grow(size)
        for layer in lowering.layers:
            if layer.pages < step.pages[layer.cache]:
                self._grow(layer, step.pages[layer.cache])
        step.words[0] = self._next_serial()
        self._device.write(self._batch.handle, 0, step.words)
        return step

    def _grow(self, layer: LayerCache, pages: int) -> None:
        """With room to spare, if there is memory for that."""
        self._forget()
        with suppress(LlatheError):
            layer.grow(min(self._most_pages, max(FIRST_PAGES, pages * 3 // 2)))
        if layer.pages < pages:
            layer.grow(pages)

    def _next_serial(self) -> int:
        """Never zero, which is what a new buffer holds."""
        self._serial = self._serial % (2**32 - 1) + 1
        return self._serial

    def _forget(self) -> None:
        self._groups, self._kept, self._encoded = {}, {}, {}

    def _dispatches(self, step: Step) -> list[Dispatch]:
        if step.shape not in self._kept:
            if len(self._kept) == MOST_KEPT_SHAPES:
                self._kept.clear()
            self._kept[step.shape] = [self._bind(launch) for launch in self._launches(step)]
        return self._kept[step.shape]

    def _launches(self, step: Step) -> list[Launch]:
        launches = (
            each
            for launcher in self._lowering.launchers
            for each in launcher.launches(step, self.tuning)
        )
        return [launch for launch in launches if all(launch.grid)]

    def _bind(self, launch: Launch) -> Dispatch:
        pipeline = self._device.pipeline(launch.shader)
        arguments = launch.arguments | {"batch": self._batch}
        given = pipeline.source.pack_given(arguments)
        buffers = [self._handle(arguments[name]) for name in pipeline.source.buffers]
        if (key := (pipeline, given, *buffers)) not in self._groups:
            self._groups[key] = self._device.bind(pipeline, given, buffers)
        return Dispatch(pipeline.handle, self._groups[key], launch.grid, launch.work)

    def _handle(self, argument: Any) -> wgpu.GPUBuffer:
        buffer = self._lowering.memory[argument.of] if isinstance(argument, Columns) else argument
        return buffer.handle if isinstance(buffer, GrowingBuffer) else buffer

    def _run_all_but_last(self, dispatches: list[Dispatch]) -> list[Dispatch]:
        """A long step goes in several submissions, each sized by the pace of the one before."""
        while len(first := self._submission(dispatches)) < len(dispatches):
            commands, start = self._encode(first, 0), time.perf_counter()
            self._device.submit(commands)
            self._read(0)
            pace = sum(dispatch.work for dispatch in first) / (time.perf_counter() - start)
            self._submission_work = max(pace * SUBMISSION_SECONDS, self._submission_work / 2)
            self._check_interrupt()
            self._device.write(self._batch.handle, 0, np.array([self._next_serial()], np.uint32))
            dispatches = dispatches[len(first) :]
        return dispatches

    def _submission(self, dispatches: list[Dispatch]) -> list[Dispatch]:
        """Up to the dispatch that fills it. Copies of pages are no work, so they all go first."""
        work = 0
        for count, dispatch in enumerate(dispatches, 1):
            work += dispatch.work
            if work > self._submission_work or (work and count >= MOST_DISPATCHES):
                return dispatches[:count]
        return dispatches

    def _encode(self, dispatches: list[Dispatch], size: int) -> wgpu.GPUCommandBuffer:
        """It ends by copying `size` bytes of logits for the host, and then the serial number."""
        encoder, logits = (
            self._device.encode(dispatches),
            self._handle(Columns(self._lowering.logits)),
        )
        read_back = self._read_back.handle
        if size:
            encoder.copy_buffer_to_buffer(logits, 0, read_back, 0, size)
        encoder.copy_buffer_to_buffer(self._batch.handle, 0, read_back, size, SERIAL_BYTES)
        return encoder.finish()

    def _read(self, size: int) -> memoryview:
        """On Metal a submission that failed may look finished, and leave the last one's logits."""
        data = self._device.read(self._read_back.handle, size + SERIAL_BYTES)
        if int.from_bytes(data[size:], "little") != self._serial:
            raise wgpu.GPUError("the device is lost: it dropped a submission")
        return data[:size]

    def _check_interrupt(self) -> None:
        if self._interrupted.is_set():
            raise InterruptedStepError


def even_piece(rows: int, most: int) -> int:
    """The first of a few like pieces of up to `most` rows, in whole tiles if one fits."""
    if rows <= most:
        return rows
    unit = TILE_TOKENS if most >= TILE_TOKENS else 1
    pieces = ceil_div(rows, most // unit * unit)
    return unit * ceil_div(rows, pieces * unit)
