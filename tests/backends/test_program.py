"""A CPU program's edges: bad batches, interrupts, threads, forks, and the code that it links."""

import os
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from support.graphs import compile_graph, random_tensor, run_in_chunks, table, transformer

from llathe import ModelError, RequestError
from llathe.backends import InterruptedStepError, Settings, open_backend
from llathe.formats.tensor import F16, Q4_0
from llathe.graph import Attention, Batch, Graph, Input, Linear, Norm, SelectRows, Span

GRAPH = transformer(Q4_0)
GOOD = Batch.of([Span([1, 2], 0, [0]), Span([3], 0, [1])])


def workers():
    return sum(thread.name == "llathe worker" for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("tokens", [1, 100, 3], "token id 100"),
        ("tokens", [1, -1, 3], "token id -1"),
        ("tokens", [], "1 to 8 tokens"),
        ("tokens", [1] * 9, "1 to 8 tokens"),
        ("positions", [0, 1, 300], "position 300"),
        ("positions", [0, 2, 0], "consecutive"),
        ("positions", [127, 128, 0], "1 pages cannot hold 129"),
        ("positions", [0, 1], "do not add up"),
        ("starts", [0, 4, 3], "do not add up"),
        ("page_starts", [0, 2, 2], "do not add up"),
        ("pages", [0, 4], "page 4"),
        ("copies", [[0, -1]], "page -1"),
        ("outputs", [3], "output row 3"),
        ("outputs", [0] * 9, "more rows"),
    ],
)
def test_native_code_never_sees_a_bad_index(field, values, message):
    with compile_graph(GRAPH, context=300, pages=4, max_tokens=8) as program:
        with pytest.raises(RequestError, match=message):
            program.run(replace(GOOD, **{field: np.array(values, np.int64)}))
        assert program.run(GOOD).shape == (2, 100)


def test_shapes_are_checked_as_the_graph_is_built():
    x = table(np.zeros((2, 64)))
    with pytest.raises(ModelError, match="input is 64 wide"):
        Linear(x, random_tensor(np.random.default_rng(0), F16, 8, 32))
    with pytest.raises(ModelError, match="heads of size 48"):
        Attention(x, x, x, 48, 1.0)


def test_only_output_rows_pass_the_last_attention():
    last = GRAPH.attentions[-1]
    users = [node for node in GRAPH.nodes if last in node.inputs.values()]
    assert [type(user) for user in users] == [SelectRows]


def test_an_interrupt_ends_one_step_and_spoils_nothing():
    with compile_graph(GRAPH) as program:
        want = run_in_chunks(program, [7] * 2000)
        program.interrupt()
        np.testing.assert_array_equal(run_in_chunks(program, [7] * 2000), want)
        done = threading.Event()

        def nag():
            while not done.wait(0.001):
                program.interrupt()

        nagging = threading.Thread(target=nag)
        nagging.start()
        try:
            with pytest.raises(InterruptedStepError):
                for _ in range(1000):
                    run_in_chunks(program, [8] * 2000)
        finally:
            done.set()
            nagging.join()
        np.testing.assert_array_equal(run_in_chunks(program, [7] * 2000), want)


def test_many_threads_that_fall_asleep_between_steps():
    with compile_graph(GRAPH, threads=1) as alone, compile_graph(GRAPH, threads=17) as crowd:
        for step in range(200):
            batch = Batch.of([Span([step % 100] * (1 + step % 9), step, range(4))])
            np.testing.assert_array_equal(crowd.run(batch), alone.run(batch))
            time.sleep(0.001 * (step % 3))


def test_threads_end_with_the_program():
    before = workers()
    program = compile_graph(GRAPH, threads=4)
    assert workers() == before + 3
    program.close()
    assert workers() == before
    with pytest.raises(RequestError, match="closed"):
        program.run(GOOD)
    compile_graph(GRAPH, threads=4).run(GOOD)
    assert workers() == before


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(("kind", "rows"), [("tokens", [0, 1, 2]), ("outputs", [1, 2])])
def test_a_guest_takes_rows_in_and_gives_hidden_rows_on_its_hosts_threads_and_weights(
    device, kind, rows
):
    random, backend, loaded = np.random.default_rng(0), open_backend(device, 2), []
    embeddings, inputs = random.standard_normal((2, 4, 64), np.float32)
    x, output = table(embeddings), random_tensor(random, F16, 8, 64)
    logits = Linear(Norm(x + Input(64), np.ones(64, np.float32), 1e-6), output)
    settings, before = Settings(8, 2), workers()
    with backend.compile(Graph.of(Linear(x, output)), settings) as host:
        settings = replace(settings, advance=loaded.append)
        with backend.compile(Graph.of(logits, kind), settings, host) as guest:
            assert (workers() - before, sum(loaded)) == (backend.threads - 1, 0)
            with pytest.raises(RequestError, match=r"inputs of shape \[3, 64\]"):
                guest.run(replace(GOOD, inputs=inputs))
            result = guest.run(replace(GOOD, inputs=inputs[:3]))
            total = embeddings[1:] + inputs[:3]
            normed = total / np.sqrt((total**2).mean(1, keepdims=True))
            np.testing.assert_allclose(guest.hidden(), normed[rows], atol=1e-5)
            np.testing.assert_allclose(result, normed[1:] @ output.floats().T, atol=1e-4)
        assert workers() - before == backend.threads - 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_its_own_threads():
    with compile_graph(GRAPH) as program:
        want = program.run(GOOD)
        if not (child := os.fork()):
            try:
                os._exit(0 if (program.run(GOOD) == want).all() and workers() == 1 else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        np.testing.assert_array_equal(program.run(GOOD), want)
