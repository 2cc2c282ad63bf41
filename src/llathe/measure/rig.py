"""A compiled model that is fed random tokens: no tokenizer, scheduler, sampler or prefix cache."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, Self

from llathe import models
from llathe.backends import Backend, InterruptedStepError, Settings, open_backend
from llathe.backends.program import Timing
from llathe.engine.loading import loading_progress, read_checkpoint
from llathe.frozen import Frozen
from llathe.graph import Batch, Slots, Span
from llathe.measure.demand import Demand
from llathe.measure.describe import Weights, build, processor_name
from llathe.plan.partition import layer_count


class Setup(Frozen):
    """What is fixed when a model is compiled. A step takes min(batch, ubatch) tokens."""

    source: str
    threads: int | None = None
    batch: int = 2048
    ubatch: int = 512
    kv: str = "f16"
    device: str = "cpu"
    compute: str = "auto"
    quant: str | None = None
    gpu_layers: int | None = None
    cpu_moe: bool | int = False

    def open_backend(self) -> Backend:
        return open_backend(self.device, self.threads, self.gpu_layers, self.cpu_moe)


class Rig:
    """`fields` describes the machine, the model and the settings under llama-bench's names."""

    def __init__(
        self, setup: Setup, backend: Backend, context: int, pages: int, sequences: int = 1
    ) -> None:
        step = min(setup.batch, setup.ubatch)
        settings = Settings(context, pages, step, setup.compute, setup.kv, sequences)
        checkpoint = read_checkpoint(setup.source, setup.quant, progress=True)
        architecture, weights = models.build(checkpoint, context), Weights.of(checkpoint)
        commit, number = build()
        gpu = backend.name.removeprefix("gpu ") if setup.device == "gpu" else ""
        layers = layer_count(architecture.graph)
        on_gpu = layers if setup.gpu_layers is None else min(layers, setup.gpu_layers)
        self.demand = Demand(architecture.graph, setup.kv)
        self.fields: dict[str, Any] = {
            "build_commit": commit,
            "build_number": number,
            "cpu_info": processor_name(),
            "gpu_info": gpu,
            "backends": backend.name,
            "model_filename": setup.source,
            "model_type": f"{architecture.family} {weights.main_type}",
            "model_size": weights.size,
            "model_n_params": weights.count,
            "n_batch": setup.batch,
            "n_ubatch": setup.ubatch,
            "n_threads": backend.threads,
            "type_k": setup.kv,
            "type_v": setup.kv,
            "compute": setup.compute,
            "n_gpu_layers": on_gpu if gpu else 0,
            "flash_attn": 1,
        }
        self._vocabulary = range(architecture.graph.table_rows("token") or 0)
        self._random = random.Random(0)
        with loading_progress(weights.size, wanted=True) as advance:
            self._program = backend.compile(architecture.graph, replace(settings, advance=advance))
        self.fields["backends"] = backend.name  # Only now is it known whether the model is split.
        self._worker = ThreadPoolExecutor(1)

    def prompts(self, tables: Sequence[Sequence[int]], start: int, count: int) -> Iterator[Batch]:
        """Full steps that add `count` tokens to each page table, with logits for its last one."""
        spans: list[Span] = []
        room = step = self._program.settings.max_tokens
        for slot, table in enumerate(tables):
            position, end = start, start + count
            while position < end:
                tokens = self._random.choices(self._vocabulary, k=min(room, end - position))
                outputs = int(position + len(tokens) == end)
                spans.append(Span(tokens, position, table, outputs, slots=Slots(slot)))
                position += len(tokens)
                room -= len(tokens)
                if not room:
                    yield Batch.of(spans)
                    spans, room = [], step
        if spans:
            yield Batch.of(spans)

    def decodes(self, tables: Sequence[Sequence[int]], start: int, count: int) -> Iterator[Batch]:
        """`count` rounds that add one token to each page table, all with logits."""
        for position in range(start, start + count):
            yield from self.prompts(tables, position, 1)

    def time(self, batches: Iterable[Batch]) -> int:
        """Nanoseconds to make and run the batches."""
        return self._each(self._program.run, batches)

    def profile(self, batches: Iterable[Batch]) -> list[list[Timing]]:
        """Run the batches, and give the operators of each."""
        steps: list[list[Timing]] = []
        self._each(lambda batch: steps.append(self._program.profile(batch)), batches)
        return steps

    def _each(self, action: Callable[[Batch], object], batches: Iterable[Batch]) -> int:
        """On another thread, because Python sees Ctrl-C only between native calls."""
        abandoned = False

        def work() -> int:
            start = time.perf_counter_ns()
            for batch in batches:
                if abandoned:
                    raise InterruptedStepError
                action(batch)
            return time.perf_counter_ns() - start

        future = self._worker.submit(work)
        try:
            return future.result()
        finally:
            abandoned = True
            while not future.done():
                self._program.interrupt()
                wait([future], timeout=0.05)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown()
        self._program.close()
