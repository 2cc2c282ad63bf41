"""The CPU back end: compiles a graph to a table of JIT kernels, which a thread pool runs."""

from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.backends.cpu.kernels.worker import serve
from llathe.backends.cpu.lowering import Lowering
from llathe.backends.cpu.program import CpuProgram
from llathe.backends.cpu.step import Step
from llathe.backends.cpu.threads import default_threads
from llathe.backends.cpu.tiers import trusted_tier
from llathe.backends.program import Program, Settings
from llathe.errors import RequestError
from llathe.graph import Batch, Graph, Span
from llathe.jit import Tier, Variant

MOST_THREADS = 4096


class CpuBackend:
    """Runs graphs on `threads` threads, with the best tier that passes its self-test, or `tier`."""

    page_size = PAGE_SIZE

    def __init__(self, threads: int | None = None, tier: str | None = None) -> None:
        self.threads = default_threads()[0] if threads is None else threads
        if not isinstance(self.threads, int) or not 0 < self.threads <= MOST_THREADS:
            raise RequestError(
                f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}"
            )
        self.tier, _ = trusted_tier(tier)
        self.name = f"cpu {self.tier.name}"

    def compile(
        self, graph: Graph, settings: Settings, beside: Program | None = None
    ) -> CpuProgram:
        host = beside if isinstance(beside, CpuProgram) else None
        return CpuProgram(graph, settings, self.tier, self.threads, host)


def variants(graph: Graph, settings: Settings, tier: Tier) -> dict[str, Variant]:
    """The kernels of a decoding step and of a long prompt, named after the first call of each."""
    calls = Lowering(graph, settings, tier).calls
    names = {serve.specialize(tier): "worker"}
    for purpose, rows in (("decode", 1), ("prompt", PAGE_SIZE)):
        step = Step(Batch.of([Span([0] * rows, 0, [0], outputs=rows)]), threads=1, partials=0)
        for call in calls:
            names.setdefault(call.launcher.launch(step).variant, f"{purpose}-{call.name}")
    return {f"{index:02}-{name}": variant for index, (variant, name) in enumerate(names.items())}


def assembly(graph: Graph, settings: Settings, tier: Tier) -> dict[str, str]:
    """The assembly text of each kernel that `variants` names."""
    return {name: variant.assembly() for name, variant in variants(graph, settings, tier).items()}
