"""A model ready to run on a GPU."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from llathe.backends.gpu.device import Device, inherited
from llathe.backends.gpu.lowering import Lowering
from llathe.backends.gpu.memory import head_page_bytes
from llathe.backends.gpu.runner import Runner
from llathe.backends.gpu.shader import PAGE_SIZE, ceil_div
from llathe.backends.gpu.workspace import Workspace
from llathe.backends.program import Program, Settings, Timing
from llathe.errors import RequestError
from llathe.formats.tensor import Floats
from llathe.graph import Batch, Graph

Result = TypeVar("Result")

MOST_PAGES = 2**15
"""A dispatch's grid has 16 bits to count a sequence's pages."""


class GpuProgram(Program):
    """It may have fewer pages than were asked for, as one head's must fit in a binding."""

    page_size = PAGE_SIZE

    def __init__(self, graph: Graph, settings: Settings, device: Device) -> None:
        sizes = (head_page_bytes(settings.kv, node.head_size) for node in graph.attentions)
        pages = min(settings.pages, MOST_PAGES, device.binding_bytes // max(sizes, default=1))
        if pages < min(settings.pages, ceil_div(settings.context, PAGE_SIZE)):
            raise RequestError(
                f"{device.adapter.name} can address a context of {pages * PAGE_SIZE} tokens "
                f"of this model, not {settings.context}: ask for a smaller one"
            )
        super().__init__(graph, replace(settings, pages=pages))
        self._device, self._running = device, threading.Lock()
        self._interrupted = threading.Event()
        with device.in_use():
            lowering = Lowering(graph, settings, device)
            workspace = Workspace(lowering, device, pages)
            if device.adapter.kind != "software":  # It compiles too slowly to gain by it.
                workspace.tune(settings.max_tokens)
            self._runner: Runner | None = Runner(workspace, device, self._interrupted)

    def _run(self, batch: Batch) -> Floats:
        outputs = batch.outputs.tolist()
        if (ordered := sorted(set(outputs))) != outputs:
            rows = self._run(replace(batch, outputs=np.array(ordered)))
            return rows[np.searchsorted(ordered, batch.outputs)]
        first, *rest = self._in_micro_batches(Runner.run, batch)
        return np.concatenate([first, *rest]) if rest else first

    def profile(self, batch: Batch) -> list[Timing]:
        self._check(batch)
        timings, start = [], 0.0
        for piece in self._in_micro_batches(
            Runner.time, replace(batch, outputs=np.unique(batch.outputs))
        ):
            for launch, seconds in piece:
                cost = (launch.bytes, launch.multiply_adds, launch.operands)
                timings.append(Timing(launch.name, start, seconds, *cost))
                start += seconds
        return timings

    def _in_micro_batches(
        self, action: Callable[[Runner, Batch], Result], batch: Batch
    ) -> list[Result]:
        with self._device.in_use(), self._running:
            self._interrupted.clear()
            if (runner := self._runner) is None:
                raise RequestError("the model is closed")
            return [action(runner, piece) for piece in runner.workspace.micro_batches(batch)]

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        if not inherited():
            with self._running:
                self._runner = None
