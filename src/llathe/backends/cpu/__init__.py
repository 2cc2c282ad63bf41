"""The CPU back end: compiles a graph to a table of JIT kernels, which a thread pool runs."""

from functools import cached_property, partial

from llathe.backends.cpu.kernels.cache import PAGE_SIZE
from llathe.backends.cpu.kernels.worker import serve, shut_down
from llathe.backends.cpu.launchers import GroupedMatmul, Matmul
from llathe.backends.cpu.lowering import Lowering
from llathe.backends.cpu.program import CpuProgram
from llathe.backends.cpu.step import Step
from llathe.backends.cpu.threads import default_threads
from llathe.backends.cpu.tiers import Sample, trusted_tier
from llathe.backends.program import Program, Settings
from llathe.errors import RequestError
from llathe.formats.tensor import Tensor
from llathe.graph import Embed, Graph
from llathe.jit import Tier, Variant, compile_all, select_tier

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
        select_tier(tier)  # A mistyped name should not wait for a download.
        self._asked = tier

    @cached_property
    def tier(self) -> Tier:
        """That of the latest program. Before the first, one that is fit for any weight type."""
        return trusted_tier(self._asked)[0]

    @property
    def name(self) -> str:
        return f"cpu {self.tier.name}"

    def compile(
        self, graph: Graph, settings: Settings, beside: Program | None = None
    ) -> CpuProgram:
        nodes = (node for node in graph.nodes if not isinstance(node, Embed))
        matrices = (x for node in nodes for x in vars(node).values() if isinstance(x, Tensor))
        samples = [Sample(x.type.name, x.columns, settings.compute) for x in matrices]
        meanwhile = partial(self._compile_ahead, graph, settings)
        self.tier, _ = trusted_tier(self._asked, samples, meanwhile)
        host = beside if isinstance(beside, CpuProgram) and beside.tier == self.tier else None
        return CpuProgram(graph, settings, self.tier, self.threads, host)

    def _compile_ahead(self, graph: Graph, settings: Settings, tier: Tier) -> None:
        """Compile what any step needs, but for the matmuls: they are what is being tested, and
        LLVM may abort on them.
        """
        step = Step.sample(1, self.threads)
        launchers = dict.fromkeys(call.launcher for call in Lowering(graph, settings, tier).calls)
        launches = [x.launch(step) for x in launchers if not isinstance(x, Matmul | GroupedMatmul)]
        needed = [launch.variant for launch in launches if launch.items]
        workers = serve.specialize(tier), shut_down.specialize(tier)
        compile_all([*needed, *workers], max(1, self.threads - 1))


def variants(graph: Graph, settings: Settings, tier: Tier) -> dict[str, Variant]:
    """The kernels of a decoding step and of a long prompt, named after the first call of each."""
    calls = Lowering(graph, settings, tier).calls
    names = {serve.specialize(tier): "worker"}
    for purpose, rows in (("decode", 1), ("prompt", PAGE_SIZE)):
        step = Step.sample(rows, threads=1)
        for call in calls:
            names.setdefault(call.launcher.launch(step).variant, f"{purpose}-{call.name}")
    return {f"{index:02}-{name}": variant for index, (variant, name) in enumerate(names.items())}


def assembly(graph: Graph, settings: Settings, tier: Tier) -> dict[str, str]:
    """The assembly text of each kernel that `variants` names."""
    return {name: variant.assembly() for name, variant in variants(graph, settings, tier).items()}
