"""A sequence's logits do not depend on threads, chunks, neighbours or pages."""

from functools import cache

import numpy as np
import pytest
from support.graphs import compile_graph, hybrid, mixture, run_in_chunks, transformer

from llathe.formats.tensor import F16, MXFP4, Q4_0, Q6_K, Q8_0
from llathe.graph import Batch, Slots, Span

LENGTH = 1100
TOKENS = np.random.default_rng(0).integers(0, 100, LENGTH).tolist()
CASES = {
    "F16": (transformer(F16), {}),
    "Q8_0": (transformer(Q8_0), {}),
    "Q4_0": (transformer(Q4_0), {}),
    "Q6_K": (transformer(Q6_K, width=256, heads=16), {}),
    "window, q8_0 cache": (transformer(Q4_0, window=200), {"kv": "q8_0"}),
    "f32, bf16 cache": (transformer(Q4_0), {"compute": "f32", "kv": "bf16"}),
    "experts, sinks": (mixture(MXFP4), {}),
    "experts, latent attention": (mixture(Q8_0, latent=True), {}),
    "recurrent, shared cache": (hybrid(Q8_0), {}),
    "generic": (transformer(Q4_0), {"tier": "generic"}),
    "gpu": (transformer(Q4_0), {"tier": "gpu"}),
    "gpu, experts, sinks": (mixture(MXFP4), {"tier": "gpu"}),
    "gpu, int8, latent attention": (mixture(Q8_0, latent=True), {"tier": "gpu-int8"}),
    "gpu, recurrent, shared cache": (hybrid(Q8_0), {"tier": "gpu"}),
    "gpu-plain, int8, window": (
        transformer(Q8_0, window=200),
        {"tier": "gpu-plain", "compute": "int8"},
    ),
}


def case_with(name, *threads):
    """On a software adapter, most take many seconds. So does a third count of threads."""
    slow = name.startswith(("gpu,", "gpu-")) or threads == (2,)
    return pytest.param(name, *threads, marks=[pytest.mark.exhaustive] * slow)


with_any_threads = pytest.mark.parametrize(
    ("case", "threads"),
    [case_with(case, n) for case in CASES for n in ([1] if "gpu" in case else [1, 2, 3])],
)


def program_for(case, threads):
    graph, settings = CASES[case]
    return compile_graph(graph, threads=threads, slots=4, **settings)


@cache
def prompted(case):
    with program_for(case, 1) as program:
        return run_in_chunks(program, TOKENS)


@pytest.mark.parametrize("case", list(map(case_with, CASES)))
@pytest.mark.parametrize("length", [300, pytest.param(LENGTH, marks=pytest.mark.exhaustive)])
def test_the_logits_are_the_models(case, length):
    """With rounding of activations and of the cache off, as the operators' tests cover those."""
    graph, settings = CASES[case]
    exact = settings | {"compute": "f32", "kv": "f32"}
    with (
        compile_graph(graph, **exact) as cpu,
        compile_graph(graph, "reference", kv="f32") as oracle,
    ):
        got, want = (run_in_chunks(program, TOKENS[:length]) for program in (cpu, oracle))
    np.testing.assert_allclose(got, want, atol=1e-4 * want.std())


@with_any_threads
def test_decoded_equals_prompted(case, threads):
    with program_for(case, threads) as program:
        np.testing.assert_array_equal(run_in_chunks(program, TOKENS, [1] * LENGTH), prompted(case))


@with_any_threads
def test_any_chunks_among_any_neighbours_on_any_pages(case, threads):
    rng = np.random.default_rng(threads)
    ours, *theirs = rng.permutation(36).reshape(4, 9).tolist()
    position = 0
    with program_for(case, threads) as program:
        while position < LENGTH:
            tokens = TOKENS[position : position + rng.choice([1, 1, 2, 5, 17, 64, 200])]
            span = Span(tokens, position, ours, outputs=int(rng.integers(len(tokens) + 1)))
            spans = [
                Span(rng.integers(0, 100, size), rng.integers(1000), pages, slots=Slots(slot))
                for slot, pages in enumerate(theirs[: rng.integers(4)], 1)
                for size in [rng.choice([1, 3, 40])]
            ]
            place = rng.integers(len(spans) + 1)
            spans.insert(place, span)
            logits = program.run(Batch.of(spans))[place : place + span.outputs]
            position += len(tokens)
            np.testing.assert_array_equal(
                logits, prompted(case)[position - span.outputs : position]
            )


@pytest.mark.parametrize(
    "case", ["window, q8_0 cache", "experts, sinks", "recurrent, shared cache"]
)
def test_sequences_that_decode_side_by_side_in_a_changing_order(case):
    """Most of these steps run the table of the step before, whose results are still held."""
    rng, starts, results = np.random.default_rng(0), [100, 290, 310], []
    tables = rng.permutation(36).reshape(3, 12).tolist()

    def span(own, start, stop):
        return Span(TOKENS[start:stop], start, tables[own], slots=Slots(own))

    with program_for(case, 2) as program:
        for own, start in enumerate(starts):
            program.run(Batch.of([span(own, 0, start)]))
        for step in range(100):
            order = np.roll(range(3), step // 7).tolist()
            spans = [span(own, starts[own] + step, starts[own] + step + 1) for own in order]
            results.append((program.run(Batch.of(spans)), [x.position for x in spans]))
    for logits, positions in results:
        np.testing.assert_array_equal(logits, prompted(case)[positions])


def test_going_back_within_a_page_brings_an_older_page_into_the_window_again():
    case = "window, q8_0 cache"
    with program_for(case, 3) as program:
        run_in_chunks(program, TOKENS[:340])
        for position in (330, 320):
            (logits,) = program.run(Batch.of([Span([TOKENS[position]], position, range(9))]))
            np.testing.assert_array_equal(logits, prompted(case)[position])
