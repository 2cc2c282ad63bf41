"""The engine's thread over real programs, with a hook that acts at chosen steps."""

import asyncio
import os
import signal
import threading
from contextlib import closing, suppress
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from support.tiny import TOKENS, write_tiny_gguf

from llathe import ModelError, RequestError, models
from llathe.backends import InterruptedStepError, Settings, open_backend
from llathe.engine.engine import Engine
from llathe.engine.jobs import Scoring
from llathe.engine.options import Options
from llathe.engine.requests import Completion, Generate, Score
from llathe.engine.scheduling.watchdog import GRACE_SECONDS
from llathe.engine.state.pools import Budget
from llathe.engine.state.sizing import cache_budget, pool_size, usable_memory
from llathe.engine.stream import Stream
from llathe.models import open_checkpoint
from llathe.text import load_tokenizer

PAGES, MAX_OUTPUTS = 3, 20


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_tiny_gguf(tmp_path_factory.mktemp("engine") / "tiny.gguf"))


class Watched:
    """A program that records its batches, and calls `hook(step)` before each."""

    def __init__(self, program):
        self._program, self.batches, self.hook = program, [], lambda step: None
        self.interrupted = threading.Semaphore(0)

    def __getattr__(self, name):
        return getattr(self._program, name)

    def run(self, batch):
        self.batches.append(batch)
        self.hook(len(self.batches) - 1)
        return self._program.run(batch)

    def interrupt(self):
        self.interrupted.release()
        self._program.interrupt()


@pytest.fixture
def program(checkpoint):
    """Its pool holds exactly one context."""
    backend = open_backend("cpu", 1)
    settings = Settings(PAGES * backend.page_size, PAGES, max_tokens=48)
    return Watched(backend.compile(models.build(checkpoint).graph, settings))


@pytest.fixture
def engine(checkpoint, program, monkeypatch):
    # Load must not shrink chunks.
    monkeypatch.setattr("llathe.engine.scheduling.chunking.STEP_SECONDS", 1e6)
    engine = Engine(program, load_tokenizer(checkpoint), len(TOKENS), MAX_OUTPUTS, Budget(PAGES))
    with closing(engine):
        yield engine


def generate(tokens, count, seed=0, **options):
    options = Options(max_tokens=count, seed=seed, ignore_eos=True, logprobs=True, **options)
    return Generate(tokens, options)


def plainly(request):
    if isinstance(request, Score):
        return request
    return replace(request, options=replace(request.options, speculate=False, cache_prompt=False))


def settled(engine):
    """The status once the engine has dealt with every cancel so far."""
    list(engine.submit(Score([0])))
    return engine.status()


def outcome(stream):
    events = list(stream)
    if events and isinstance(events[0], Completion):
        return events[0].tokens, events[0].logprobs, events[0].prompt_logprobs
    return b"".join(event.rows.tobytes() for event in events)


def submit_together(engine, program, requests, hook=lambda step, streams: None):
    """Hold the first step back until every request is in."""
    ready = threading.Event()
    program.batches.clear()
    program.hook = lambda step: ready.wait() and hook(step, streams)
    streams = [engine.submit(request) for request in requests]
    ready.set()
    return streams


def random_requests(seed, page):
    """Prompts end just short of a page, so that decoding runs out of pages."""
    random = Random(seed)
    prompts = [random.choices(range(256), k=page - random.randint(1, 5)) for _ in range(4)]
    requests = [generate(p, random.randint(7, 12), random.getrandbits(32)) for p in prompts]
    requests.insert(random.randint(3, 4), Score(random.choices(range(256), k=page + 9), page - 30))
    return requests


@pytest.mark.parametrize("seed", range(3))
def test_results_equal_the_run_alone_through_preemption(engine, program, seed):
    requests = random_requests(seed, program.page_size)
    alone = [outcome(engine.submit(request)) for request in requests]
    assert [outcome(s) for s in submit_together(engine, program, requests)] == alone
    assert engine.status().counters.preemptions
    assert max(len(batch.starts) - 1 for batch in program.batches) > 1
    assert max(len(batch.outputs) for batch in program.batches) == MAX_OUTPUTS
    assert settled(engine).used_pages == 0


def test_cancelling_at_any_step_spares_the_others_and_leaks_no_page(engine, program):
    requests = [plainly(request) for request in random_requests(0, program.page_size)]
    expected = [outcome(stream) for stream in submit_together(engine, program, requests)]
    cut_short = 0
    for moment in range(len(program.batches)):
        victim = moment % len(requests)

        def cancel(step, streams, moment=moment, victim=victim):
            if step == moment:
                streams[victim].cancel()

        results = [outcome(s) for s in submit_together(engine, program, requests, cancel)]
        cut_short += results[victim] != expected[victim]
        results[victim] = expected[victim]
        assert results == expected
        assert settled(engine).used_pages == 0
    assert cut_short >= 10


def test_an_interrupted_step_is_run_again(engine, program):
    request = generate(list(range(100)), 5)
    expected = outcome(engine.submit(request))

    def run_and_be_interrupted(step):
        if step % 2:
            batch = program.batches[step]
            program._program.run(replace(batch, tokens=batch.tokens * 0))
            raise InterruptedStepError

    program.batches[:], program.hook = [None], run_and_be_interrupted
    assert outcome(engine.submit(request)) == expected
    assert len(program.batches[1].copies) == 1


def related_requests(random, page):
    """They branch off one text anywhere, and their few tokens make drafts often right."""
    text = random.choices(range(4), k=2 * page + 40)
    for _ in range(14):
        tokens = text[: random.randint(1, len(text))] + random.choices(
            range(4), k=random.randrange(9)
        )
        options = {
            "logit_bias": {0: 9.0, 1: 8.0},
            "temperature": random.choice([0, 0.5, 1]),
            "mirostat": random.choice([0, 0, 2]),
            "frequency_penalty": random.choice([0, 0.02]),
            "prompt_logprobs": random.random() < 0.15,
        }
        if random.random() < 0.15:
            yield Score(tokens, random.randrange(len(tokens)))
        else:
            yield generate(tokens, random.randint(1, 70), random.getrandbits(32), **options)


@pytest.mark.parametrize("seed", range(6))
def test_random_arrivals_and_cancels_in_a_tiny_pool_equal_the_runs_alone(engine, program, seed):
    random = Random(seed)
    requests = list(related_requests(random, program.page_size))
    streams, cancelled, all_in = [], set(), threading.Event()

    def traffic(step):
        while len(streams) < len(requests) and (random.random() < 0.3 or len(streams) < 2):
            streams.append(engine.submit(requests[len(streams)]))
        if random.random() < 0.02:
            cancelled.add(victim := random.choice(streams))
            victim.cancel()
        if len(streams) == len(requests):
            all_in.set()

    program.hook = traffic
    while not all_in.is_set():
        list(engine.submit(generate([7], 9)))
    results = [outcome(stream) for stream in streams]
    program.hook = lambda step: None
    status = settled(engine)
    assert (status.running, status.waiting, status.used_pages) == (0, 0, 0)
    assert status.counters.cached_tokens and status.counters.accepted_tokens
    for request, stream, result in zip(requests, streams, results, strict=True):
        engine._pool.clear_cache()
        assert stream in cancelled or result == outcome(engine.submit(plainly(request)))


def test_a_cancel_ends_the_stream_at_once_and_only_an_unwanted_step_is_interrupted(engine, program):
    """The step has not reached native code, so each interrupt is lost and must be repeated."""
    stalled, resume = threading.Event(), threading.Event()

    def stall(step, streams):
        if step == 2:
            stalled.set()
            resume.wait()

    requests = [generate([1], 50), generate([2], 50), generate([3] * 300, 1)]
    first, second, queued = submit_together(engine, program, requests, stall)
    try:
        stalled.wait()
        assert [progress.state for progress in engine.progress()] == ["decoding"] * 2 + ["waiting"]
        assert (engine.status().running, engine.status().waiting) == (2, 1)
        for stream in (queued, first):
            stream.cancel()
            assert list(stream) == []
        assert not program.interrupted.acquire(timeout=1.5 * GRACE_SECONDS)
        second.cancel()
        assert all(program.interrupted.acquire(timeout=20) for _ in range(3))
    finally:
        resume.set()
    status = settled(engine)
    assert (status.counters.cancelled_requests, status.used_pages) == (3, 0)


def test_cancelling_queued_requests_does_not_put_off_an_interrupt(engine, program, monkeypatch):
    """Each alarm starts the grace again, and an editor cancels a request at every keystroke."""
    stalled, resume, alarms = threading.Event(), threading.Event(), []
    monkeypatch.setattr(engine._watchdog, "alarm", alarms.append)
    program.hook = lambda step: (stalled.set(), resume.wait())
    stream = engine.submit(generate([1], 5))
    stalled.wait()
    stream.cancel()
    engine.submit(generate([2], 5)).cancel()
    resume.set()
    assert len(alarms) == 1


def test_a_cancelled_prompt_leaves_what_it_computed(engine, program):
    request = generate(list(range(250)), 3)

    def cancel(step, streams):
        if step == 3:
            streams[0].cancel()

    assert list(*submit_together(engine, program, [request], cancel)) == []
    (completion,) = engine.submit(request)
    assert completion.cached_tokens >= sum(len(batch.tokens) for batch in program.batches[:3])
    assert completion.logprobs == outcome(engine.submit(plainly(request)))[1]


def test_a_failed_step_loses_its_copies_and_nobody_reads_them(engine, program):
    def fail(step):
        if len(program.batches[step].copies):
            program.hook = lambda step: None
            raise OSError

    # The copy goes to the oldest of these pages, and the same step evicts its source.
    for tokens in ([200] * 100, list(range(127)), [201] * 100):
        list(engine.submit(generate(tokens, 1)))
    request = generate([*range(125), *[9] * 9], 4)
    program.hook = fail
    with pytest.raises(OSError):
        list(engine.submit(request))
    first = outcome(engine.submit(request))
    engine._pool.clear_cache()
    assert first == outcome(engine.submit(request))


def test_coroutines_read_streams_without_a_thread_each(engine):
    requests = [replace(generate([seed], 30, seed), streamed=True) for seed in range(3)]
    expected = [list(engine.submit(request))[:-1] for request in requests]
    threads = threading.active_count()

    async def read(request, leave_after=None):
        with engine.submit(request) as stream:
            events = []
            async for event in stream:
                assert threading.active_count() <= threads
                events.append(event)
                if len(events) == leave_after:
                    stream.cancel()
            return events[:30]

    async def main():
        return await asyncio.gather(*map(read, requests), read(requests[0], leave_after=2))

    *results, left = asyncio.run(main())
    assert results == expected
    assert left == expected[0][: len(left)]


def test_a_reader_whose_loop_has_closed_harms_nobody(engine, program):
    closed = threading.Event()
    program.hook = lambda step: closed.wait()
    stream = engine.submit(generate([1], 5))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(anext(stream), 0.01))
    closed.set()
    assert len(outcome(stream)[0]) == 5


def test_the_counters_add_up(engine):
    request = generate([1, 2, 3] * 50, 40, logit_bias={1: 50.0})
    completions = [next(engine.submit(request)) for _ in range(2)]
    counters = settled(engine).counters
    assert (counters.requests, counters.generated_tokens) == (3, 80)
    assert (counters.cached_tokens, counters.computed_prompt_tokens) == (149, 150 + 1 + 1)
    assert counters.accepted_tokens == sum(done.accepted_tokens for done in completions) > 0
    assert counters.guessed_tokens == sum(done.guessed_tokens for done in completions)
    assert min(counters.prompt_seconds, counters.decode_seconds) > 0


def test_a_request_is_counted_by_the_time_that_it_ends(engine, monkeypatch):
    read = threading.Event()
    monkeypatch.setattr(engine.speculator, "observe", lambda *_, **__: read.wait(60))
    next(engine.submit(generate([1, 2, 3], 1)))
    counters = engine.status().counters
    read.set()
    assert (counters.steps, counters.computed_prompt_tokens, counters.generated_tokens) == (1, 3, 1)


def test_a_failed_step_fails_its_requests_and_not_the_engine(engine, program):
    def fail(step):
        if step == 0:
            raise MemoryError("no room")

    program.hook = fail
    with pytest.raises(MemoryError, match="no room"):
        list(engine.submit(generate([1, 2], 3)))
    assert len(outcome(engine.submit(generate([1, 2], 3)))[0]) == 3
    assert settled(engine).used_pages == 0


def test_whatever_ends_the_thread_fails_its_requests(engine, program):
    def panic(step):
        raise BaseException("panic")

    program.hook = panic
    with pytest.raises(RuntimeError, match=r"has stopped.*panic"):
        list(engine.submit(generate([1, 2], 3)))


def test_a_thread_that_cannot_start_fails_one_call(engine, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        engine.submit(generate([1, 2], 3))
    assert len(outcome(engine.submit(generate([1, 2], 3)))[0]) == 3


def test_closing_interrupts_the_step_and_fails_running_and_queued_requests(engine, program):
    stepping = threading.Event()
    program.hook = lambda step: (stepping.set(), program.interrupted.acquire())
    streams = [engine.submit(generate([1] * 300, 9)) for _ in range(3)]
    stepping.wait()
    engine.close()
    for stream in streams:
        with pytest.raises(RequestError, match="closed"):
            next(stream)
    assert len(program.batches) == 1
    status = engine.status()
    assert (status.running, status.waiting, status.used_pages, engine.progress()) == (0, 0, 0, [])
    assert status.counters.failed_requests == 3


def test_ctrl_c_just_before_the_with_block_cancels(engine, program, monkeypatch):
    def interrupt(stream):
        raise KeyboardInterrupt

    resume = threading.Event()
    program.hook = lambda step: resume.wait()
    monkeypatch.setattr(Stream, "__enter__", interrupt)
    with suppress(KeyboardInterrupt), engine.submit(generate([1], 300)):
        pass
    resume.set()
    assert settled(engine).counters.cancelled_requests == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_just_as_a_job_ends_leaves_the_child_no_endless_wait(engine):
    ending, forked = threading.Event(), threading.Event()
    (job,) = engine.prepare(generate([1], 2))
    send = job.send

    def send_after_the_fork(event):
        if event is None:
            ending.set()
            forked.wait()
        send(event)

    job.send = send_after_the_fork
    stream = engine.start(job)
    ending.wait()
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            list(stream)
        finally:
            os._exit(0)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
    assert len(outcome(stream)[0]) == 2


@pytest.mark.parametrize(
    "request_", [generate([1] * 1000, 1), generate([len(TOKENS)], 1), Score([]), Score([1], -1)]
)
def test_a_request_that_cannot_run_never_reaches_a_step(engine, request_):
    with pytest.raises(RequestError):
        engine.submit(request_)


def test_a_stream_gives_tokens_and_then_their_completion(engine):
    options = Options(max_tokens=6, seed=2, ignore_eos=True, logprobs=True)
    *tokens, completion = engine.submit(Generate([5, 6], options, streamed=True))
    assert [token.id for token in tokens] == completion.tokens
    assert "".join(token.text for token in tokens) == completion.text
    assert np.array_equal([token.logprob for token in tokens], completion.logprobs)


def test_the_pool_fits_the_memory_but_never_less_than_a_context(checkpoint):
    graph, settings = models.build(checkpoint).graph, Settings(context=1000, pages=1)
    page_bytes = 128 * 2 * 2 * 32 * 2  # positions, layers, keys and values, width, bytes
    assert pool_size(graph, settings, 128, usable_memory() - 200 * page_bytes) == 100
    assert pool_size(graph, settings, 128, 2 * usable_memory()) == 8


def test_the_cache_budget_is_in_mebibytes_and_modest_by_default(checkpoint):
    graph, settings = models.build(checkpoint).graph, Settings(context=1000, pages=1)
    budgets = [cache_budget(graph, settings, 128, mib, 0) for mib in (0, 3, None)]
    assert budgets == [Budget(0), Budget(96), Budget(128)]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [(0, 0), (1, 500), (2, 999)])
def test_one_logit_that_is_not_finite_is_noticed(value, place):
    rows, job = np.zeros((3, 1024), np.float32)[:, :1000], Scoring(Score([1, 2, 3]))
    rows[1, 1:3] = 3e38, -3e38
    assert job.process_logits(rows) == 3
    rows[place] = value
    with pytest.raises(ModelError, match="not finite"):
        job.process_logits(rows)
