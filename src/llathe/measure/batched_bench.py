"""Speed with many sequences at once, by llama-batched-bench's method and under its field names."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from llathe.engine.state.pages import pages_for
from llathe.frozen import Frozen
from llathe.measure.rig import Rig, Setup
from llathe.measure.tables import Column, Record

COLUMNS = [
    Column.of("PP", 6, "pp"),
    Column.of("TG", 6, "tg"),
    Column.of("B", 4, "pl"),
    Column.of("N_KV", 6, "n_kv"),
    Column.of("T_PP s", 8, "t_pp", ".3f"),
    Column.of("S_PP t/s", 8, "speed_pp", ".2f"),
    Column.of("T_TG s", 8, "t_tg", ".3f"),
    Column.of("S_TG t/s", 8, "speed_tg", ".2f"),
    Column.of("T s", 8, "t", ".3f"),
    Column.of("S t/s", 8, "speed", ".2f"),
]


class Workload(Frozen):
    """`sequences` each prefill their own prompt, or one `shared` prompt, and then all decode."""

    prompt: int
    generated: int
    sequences: int
    shared: bool = False

    @property
    def prompt_tokens(self) -> int:
        return self.prompt * (1 if self.shared else self.sequences)

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.sequences * self.generated

    def page_tables(self, page_size: int) -> list[list[int]]:
        """A shared prompt's full pages are in every table, and each other page is in one."""
        common = self.prompt // page_size if self.shared else 0
        own = pages_for(self.prompt + self.generated, page_size) - common
        starts = (common + sequence * own for sequence in range(self.sequences))
        return [[*range(common), *range(start, start + own)] for start in starts]


def batched_bench(setup: Setup, workloads: Sequence[Workload]) -> Iterator[Record]:
    """One record for each workload, as soon as it is measured."""
    backend = setup.open_backend()
    size = backend.page_size
    context = max(work.prompt + work.generated for work in workloads)
    pages = max(
        work.sequences * pages_for(work.prompt + work.generated, size) for work in workloads
    )
    with Rig(setup, backend, context, pages, max(work.sequences for work in workloads)) as rig:
        for work in workloads:
            # Kernels are compiled when a shape is first seen, so every shape runs once untimed.
            _time(rig, replace(work, generated=1), work.page_tables(size), size)
            prompt, decoding = _time(rig, work, work.page_tables(size), size)
            yield rig.fields | {
                "is_pp_shared": int(work.shared),
                "pp": work.prompt,
                "tg": work.generated,
                "pl": work.sequences,
                "n_kv": work.tokens,
                "t_pp": prompt,
                "speed_pp": work.prompt_tokens / prompt,
                "t_tg": decoding,
                "speed_tg": work.sequences * work.generated / decoding,
                "t": prompt + decoding,
                "speed": work.tokens / (prompt + decoding),
            }


def _time(rig: Rig, work: Workload, tables: list[list[int]], page_size: int) -> tuple[float, float]:
    """Seconds for the prompts, and seconds for decoding."""
    prompt = rig.time(rig.prompts(tables[:1] if work.shared else tables, 0, work.prompt))
    if work.shared and work.prompt % page_size and work.sequences > 1:
        # Each sequence goes on in its own copy of the prompt's last page. A copy needs a step.
        first, *others = (table[work.prompt // page_size] for table in tables)
        copies = np.array([(first, other) for other in others], np.int64)
        step = rig.decodes(tables[:1], work.prompt, 1)
        rig.time(replace(batch, copies=copies) for batch in step)
    return prompt / 1e9, rig.time(rig.decodes(tables, work.prompt, work.generated)) / 1e9
