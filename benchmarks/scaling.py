"""Speed against the number of threads: predicted for any machine, and measured on this one.

    python benchmarks/scaling.py 7b                  predicts for 64 threads
    python benchmarks/scaling.py 7b --measure        runs on 1, 2, 4... threads, beside predictions

Two layers of the shape are compiled, with random weights and the vocabulary cut in proportion. The
launch table that so many threads would get is run here an item at a time, and those times are
replayed on the machine in replay.py, each of whose assumptions has a flag.
"""

import argparse
import ctypes
import math
import time
from collections import defaultdict
from dataclasses import fields, replace
from itertools import chain

import numpy as np
from random_model import SHAPES, random_checkpoint
from replay import Item, Machine, Phase, replay

from llathe import models
from llathe.backends import Settings
from llathe.backends.cpu import CpuBackend, numa, shares
from llathe.backends.cpu.calls import ByteBuffer, Weights, row_bytes
from llathe.backends.cpu.kernels.worker import Column
from llathe.backends.cpu.launchers import Attend, GroupedMatmul, Matmul
from llathe.backends.cpu.lowering import Lowering
from llathe.backends.cpu.memory import reserve
from llathe.backends.cpu.roofline import measure_limits
from llathe.backends.cpu.step import Step
from llathe.backends.cpu.topology import usable_cores
from llathe.graph import Batch, Span
from llathe.jit import SCRATCH_BYTES, address_of

LAYERS, PROMPT, ROUNDS = 2, 512, 5
KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
SETTINGS = Settings(2 * PROMPT, pages=8)
SCRATCH = reserve(SCRATCH_BYTES, "scratch memory")


class Subject:
    """A compiled model, and its two steps: a prompt, and one token after it."""

    def __init__(self, name, mix):
        shape = SHAPES[name]
        self.layers = shape.layers
        shape = replace(shape, layers=LAYERS, vocabulary=shape.vocabulary * LAYERS // shape.layers)
        self.graph = models.build(random_checkpoint(shape, mix), SETTINGS.context).graph
        tokens = np.random.default_rng(0).integers(shape.vocabulary, size=PROMPT).tolist()
        spans = Span(tokens, 0, range(8), 1), Span(tokens[:1], PROMPT, range(8), 1)
        self.batches = [Batch.of([span]) for span in spans]
        backend = CpuBackend(threads=1)
        self.tier, self.program = backend.tier, backend.compile(self.graph, SETTINGS)
        self.lowering = Lowering(self.graph, SETTINGS, self.tier)

    def measure(self, threads):
        """The best seconds of each step."""
        with CpuBackend(threads).compile(self.graph, SETTINGS) as program:
            return [min(seconds(program.run, b) for _ in range(ROUNDS)) for b in self.batches]

    def predict(self, batch, machine, layers=LAYERS):
        """By phase, in a model of so many layers: [seconds, seconds on one thread, bytes read]."""
        phases, host, alone = self.phases(batch, machine)
        # Finer items take longer in all, which must count against the many threads.
        finer = sum(item.seconds for phase in phases for item in phase.items) / alone
        # A prompt's last layer does less than the others, so it is the first that is repeated.
        first, second = (n for n, phase in enumerate(phases) if "attn_q" in phase.name)
        totals = defaultdict(lambda: np.zeros(3), host=np.array([host, 0, 0]))
        replayed = replay(phases, machine, prefetches=len(batch.tokens) == 1)
        for n, (phase, each) in enumerate(zip(phases, replayed, strict=True)):
            times = layers - 1 if first < n <= second else 1
            times *= layers / LAYERS if phase.name == "output" else 1
            work = sum(
                np.array([0, item.seconds / finer, item.memory.sum()]) for item in phase.items
            )
            totals[phase.name] += times * (work + np.array([each, 0, 0]))
        return totals

    def phases(self, batch, machine):
        """The phases with their items' measured costs, the seconds of Python in the step, and
        those of the whole step on one thread. Python is charged for a new table, which most
        decoding steps do without.
        """
        memory, runs, hosts = self.program._memory, [], []
        logits = memory.results.take(1, memory.logits_stride)
        memory.table._launches.clear()  # They are remembered whatever the number of threads.
        memory.replay = None
        self.program.run(self.batches[0])
        alone = min(seconds(self.program.run, batch) for _ in range(2))
        memory.table._launches.clear()
        for _ in range(2 if len(batch.tokens) > 1 else ROUNDS):
            start = time.perf_counter()
            step = Step(batch, machine.threads, memory.partials_address)
            table = memory.table.for_step(step, address_of(logits))
            hosts.append(time.perf_counter() - start)
            runs.append([time_items(row, len(batch.tokens) == 1) for row in table])
        costs = iter(enumerate(zip(table, zip(*runs, strict=True), strict=True)))
        placement, phases = Placement(self.lowering, memory.matrices, machine), []
        for calls in self.lowering.phases:
            phase = Phase("+".join(call.name for call in calls))
            for call, (number, (row, times)) in zip(calls, costs, strict=False):
                times, launch = np.min(times, 0), call.launcher.launch(step)
                reads = placement.reads(call, launch, batch, len(times))
                inputs = shared_bytes(call, batch, len(times), machine.threads)
                # Much of this output matrix would be fetched, but little of the real one.
                dense = isinstance(call.launcher, Matmul) and call.name != "output"
                for (cold, cached), read in zip(times, reads, strict=True):
                    phase.items.append(Item(cold, read, cached, dense, number, inputs))
                phase.largest_claim = max(phase.largest_claim, row[Column.LARGEST_CLAIM])
            phases += [phase] if phase.items else []
        return phases, min(hosts), alone


class Placement:
    """Which node has each part of the weights, as the back end would choose."""

    def __init__(self, lowering, matrices, machine):
        start = min(map(address_of, matrices.values()))
        self._offsets = {tensor: address_of(array) - start for tensor, array in matrices.items()}
        reads = chain(*shares.reads(self._offsets, lowering.phases, machine.threads))
        nodes = [machine.node_of(thread) for thread in range(machine.threads)]
        self._homes, self._starts, _ = np.array(numa.homes(reads, nodes)).T
        self._nodes = machine.nodes

    def reads(self, call, launch, batch, items):
        """The bytes that each item reads from each node. Experts and the cache are interleaved."""
        reads = np.zeros((items, self._nodes))
        if isinstance(call.launcher, Matmul):
            size, sides = call.launcher.blocking.panel_bytes, launch.variant.constants["sides"]
            streams = [x for x in call.arguments.values() if isinstance(x, Weights)][:sides]
            panels = np.arange(items) % (items // max(1, launch.arguments["chunks"]) or 1)
            for stream in streams:
                middles = self._offsets[stream.tensor] + stream.offset + panels * size + size // 2
                reads[range(items), self._homes[self._starts.searchsorted(middles) - 1]] += size
        elif isinstance(call.launcher, GroupedMatmul):
            reads += 2 * call.launcher.each.blocking.panel_bytes / self._nodes
        elif items:
            reads += call.cost.bytes(batch.spans_of(call.buffers[-1].rows), 2) / reads.size
        return reads


def shared_bytes(call, batch, items, threads):
    """What a thread fetches of other threads' results before its first item of a call.

    Its later items' inputs are left out: a matmul's are the same, and others' are prefetched.
    """
    inputs = [x for x in call.buffers if x not in call.written]
    rows = batch.rows[call.buffers[-1].rows]
    sizes = {x: rows * row_bytes(x) for x in inputs}
    if isinstance(launcher := call.launcher, Matmul | GroupedMatmul):
        each = launcher if isinstance(launcher, Matmul) else launcher.each
        prepared = sum(size for x, size in sizes.items() if isinstance(x, ByteBuffer))
        prepared *= min(1, math.ceil(items / threads) / each.parts)
        return prepared / max(1, items // each.pairs) if len(batch.tokens) > 1 else prepared
    heads = launcher.heads.kv_heads if isinstance(launcher, Attend) else items
    return sum(sizes.values()) / max(1, items if len(batch.tokens) > 1 else heads)


def time_items(row, twice):
    """Run a row of a launch table, and return the seconds of each of its items. Beside those are
    the seconds that it takes at once again, from the cache, if it is run `twice`.
    """
    items = int(row[Column.ITEMS])
    if address := int(row[Column.COUNT_ADDRESS]):
        items = min(items, ctypes.c_int64.from_address(address).value * row[Column.ITEMS_PER_COUNT])
    if not items:
        return []
    kernel, arguments = KERNEL(int(row[Column.KERNEL])), address_of(row[Column.ARGUMENTS :])
    memory = address_of(SCRATCH)
    # A call of no items is the cost of calling from Python.
    empty = min(seconds(kernel, arguments, items, items, memory) for _ in range(5))

    def time_item(n):
        return max(1e-8, seconds(kernel, arguments, n, n + 1, memory) - empty)

    return [(cold := time_item(n), time_item(n) if twice else cold) for n in range(items)]


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def predict(subject, machine):
    prompt, token = subject.batches
    bandwidth = machine.nodes * machine.node_bandwidth
    for batch, title, ideal in (
        (prompt, "a prompt, and its share of linear", lambda total: total[1] / machine.threads),
        (token, "decoding, and its share of the bandwidth", lambda total: total[2] / bandwidth),
    ):
        totals = subject.predict(batch, machine, subject.layers)
        print(title)
        for name, total in (totals | {"all": sum(totals.values())}).items():
            print(f"{1e3 * total[0]:10.2f} ms {ideal(total) / total[0]:5.0%}  {name}")


def compare(subject, machine):
    """Measure on this machine, and predict for one with its cores and its bandwidth."""
    cores = usable_cores()
    most, nodes = CpuBackend().threads, len({core.node for core in cores}) or 1
    bandwidth = measure_limits(subject.tier, most).bytes / nodes
    print("| threads | prompt t/s | predicted | decoding t/s | predicted |\n|--:|--:|--:|--:|--:|")
    for threads in sorted({most, *(2**n for n in range(most.bit_length()))}):
        own = replace(machine, threads=threads, nodes=nodes, node_bandwidth=bandwidth)
        cells = [threads]
        for batch, measured in zip(subject.batches, subject.measure(threads), strict=True):
            predicted = sum(subject.predict(batch, own).values())[0]
            cells += [f"{len(batch.tokens) / each:.1f}" for each in (measured, predicted)]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--mix", default="Q4_K_M")
    parser.add_argument("--measure", action="store_true")
    for each in fields(Machine):
        parser.add_argument(
            f"--{each.name.replace('_', '-')}", type=each.type, default=each.default
        )
    given = parser.parse_args()
    machine = Machine(**{each.name: getattr(given, each.name) for each in fields(Machine)})
    (compare if given.measure else predict)(Subject(given.shape, given.mix), machine)


if __name__ == "__main__":
    main()
