"""The engine loop: one thread that schedules a step, runs the model and hands out the logits."""

import atexit
import os
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import cast
from weakref import WeakSet

from llathe.backends import InterruptedStepError, Program
from llathe.engine.adapters import Adapters
from llathe.engine.jobs import Encoding, Generation, Job, Scoring
from llathe.engine.options import SEEDS
from llathe.engine.requests import Encode, Generate, Request, Score
from llathe.engine.sampling import candidates, in_step
from llathe.engine.sampling.healing import split_tail
from llathe.engine.scheduling.chunking import SOLO_CHUNK_FACTOR, STEP_SECONDS, ChunkSizer
from llathe.engine.scheduling.packer import Packer
from llathe.engine.scheduling.scheduler import Scheduler
from llathe.engine.scheduling.time_slicing import TimeSlicer
from llathe.engine.scheduling.watchdog import RETRY_SECONDS, Watchdog
from llathe.engine.speculation.prompt_lookup import PromptLookupProposer
from llathe.engine.speculation.speculator import Speculator
from llathe.engine.state.pools import Budget, make_pool
from llathe.engine.status import Counters, Progress, Status
from llathe.engine.stream import Stream
from llathe.engine.validation import check_request
from llathe.errors import RequestError
from llathe.formats.tensor import Floats
from llathe.graph import Batch, Lookahead, Shortlist, Span
from llathe.jit import compile_all, compile_seconds
from llathe.text import Tokenizer
from llathe.text.constraint import Constraints

MASK_PATIENCE = 0.1
"""The share of a step's time for which other requests wait on a grammar's mask."""


class Engine:
    """Runs requests on `program` with continuous batching, and owns it.

    The program's logits are `vocabulary` wide. A step returns at most `max_outputs` rows of them,
    and the prefix cache keeps within `cache_budget`. Drafts come from the `speculator`, which it
    also owns, and by default from look-up. Unless it `generates`, the model is an embedder or a
    reranker, whose row for a text is that wide.

    Callers only put jobs in the inbox and wait on queues, where Ctrl-C reaches them at once. The
    scheduler belongs to the engine's thread, which starts with the first request. Engines that are
    given the same `time_slicer`, while they are idle, take turns on the cores.
    """

    def __init__(
        self,
        program: Program,
        tokenizer: Tokenizer,
        vocabulary: int,
        max_outputs: int,
        cache_budget: Budget,
        speculator: Speculator | None = None,
        adapters: Adapters | None = None,
        generates: bool = True,
    ) -> None:
        self.adapters, self.generates = adapters or Adapters(), generates
        self.speculator = speculator or Speculator([PromptLookupProposer()])
        self.tokenizer, self.vocabulary = tokenizer, vocabulary
        self.context = program.settings.context
        self._sampleable = min(vocabulary, tokenizer.size)  # Either may be the larger.
        self._program, self._max_outputs, self._cache_budget = program, max_outputs, cache_budget
        self._step_sampler = in_step.StepSampler(self._sampleable, program.epilogue_threads)
        self._closed = False
        self._reset()
        _engines.add(self)
        # The thread is a daemon, and must have left native code before that is unloaded.
        atexit.register(self.close)

    def _reset(self) -> None:
        settings = self._program.settings
        sizes = (settings, self._program.page_size, self._cache_budget)
        self._pool = make_pool(self._program.states, *sizes, self.tokenizer.end_tokens)
        kind = Packer if self._program.needs_whole_texts else Scheduler
        self._scheduler = kind(self._pool, settings.max_tokens, self._max_outputs)
        self._chunk_sizer, self._watchdog = (
            ChunkSizer(settings.max_tokens),
            Watchdog(self._program.interrupt),
        )
        self.constraints, self._counters = Constraints(self.tokenizer), Counters()
        self._lock, self.time_slicer = threading.RLock(), TimeSlicer()
        self._thread: threading.Thread | None = None
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._unfinished: set[Job] = set()
        self._scheduled: set[Job] = set()
        self._current_step: dict[Job, Span] = {}

    def submit(self, request: Request) -> Stream:
        """`prepare` a request and `start` it."""
        return self.start(*self.prepare(request))

    def prepare(self, request: Request, samples: int = 1) -> list[Job]:
        """Validate a request and make a job for each of its `samples`, with consecutive seeds.

        This checks every token and compiles any constraint, so keep it off an event loop.
        """
        if isinstance(request, Encode) == self.generates:
            raise RequestError(
                "the model generates text, and is no embedder or reranker"
                if self.generates
                else "the model is an embedder or a reranker, and generates no text"
            )
        check_request(request, self.context, self._program.vocabulary, self._sampleable)
        choice = request.options.lora if isinstance(request, Generate) else request.lora
        adapters = self.adapters.scales(choice)
        match request:
            case Score():
                jobs: list[Job] = [Scoring(request)]
            case Encode():
                jobs = [Encoding(request)]
            case Generate():
                jobs = self._generations(request, samples)
        for job in jobs:
            job.adapters = adapters
        return jobs

    def _generations(self, request: Generate, samples: int) -> list[Job]:
        if request.options.heals(by_default=False):
            start, tail = split_tail(self.tokenizer, request.tokens[1:])
            healed = replace(request.options, healed=tail)
            request = replace(request, tokens=[request.tokens[0], *start], options=healed)
        options, constraint = request.options, None
        if options.constrained:
            constraint = self.constraints.compile(options.json_schema, options.grammar)
        jobs: list[Job] = []
        for index in range(samples):
            seed = -1 if options.seed == -1 else (options.seed + index) % SEEDS
            sample = replace(request, options=replace(options, seed=seed))
            own = constraint.copy() if constraint else None
            jobs.append(Generation(sample, self.tokenizer, self.context, own))
        return jobs

    def start(self, job: Job) -> Stream:
        """Queue a job and return its stream of events at once."""
        job.submitted = time.perf_counter()
        stream = Stream(job, self.cancel)  # First, so that Ctrl-C cannot leave a job without one.
        with self._lock:
            if self._closed:
                raise RequestError("the model is closed")
            if self._thread is None:
                self._thread = threading.Thread(target=self._loop, name="llathe", daemon=True)
                try:
                    self._thread.start()
                except BaseException:  # Ctrl-C, or no thread to be had. The next call asks again.
                    self._thread = None
                    raise
            self._counters.requests += 1
            self._unfinished.add(job)
            self._inbox.put(job)
        return stream

    def cancel(self, job: Job) -> None:
        """Cancel a job without waiting, whether or not it has been started.

        Takes no lock, as the garbage collector also calls it, for a dropped stream.
        """
        job.cancelled = True
        self._inbox.put(job)
        job.send(None)
        if job in (schedule := self._current_step) and all(other.cancelled for other in schedule):
            # If its interrupt should hit the next step instead, that one is simply run again.
            self._watchdog.alarm(lambda: self._current_step is schedule)

    def warm_up(self) -> None:
        """Compile every kernel that a request can need, so that no step stalls for one."""
        self.tokenizer.encode("The tokenizer, too, builds its tables when it is first used.")
        self._program.compile_kernels()
        for proposer in self.speculator.proposers:
            proposer.compile_kernels()
        if self.generates:
            candidates.compile_kernels()
            compile_all([in_step.variant()] if self._program.epilogue_threads else [], 1)

    def status(self) -> Status:
        """A snapshot of the load. It takes no lock, so its numbers may straddle a step."""
        pool, running = self._pool, len(self._scheduler.running)
        return Status(
            running=running,
            waiting=max(0, len(self._live_jobs()) - running),
            pages=pool.size,
            used_pages=pool.size - pool.available,
            cached_pages=pool.cached,
            page_size=pool.page_size,
            counters=replace(self._counters, preemptions=self._scheduler.preemptions),
        )

    def progress(self) -> list[Progress]:
        """The progress of each unfinished request, the oldest first."""
        return [job.progress() for job in sorted(self._live_jobs(), key=lambda job: job.id)]

    def stop(self) -> None:
        """Begin to close, and do not wait: the garbage collector calls this, on any thread."""
        with self._lock:
            closed, self._closed = self._closed, True
        if closed:
            return
        if self._thread is None:
            self._release()
        else:
            self._program.interrupt()
            self._inbox.put(None)

    def close(self) -> None:
        """Fail the unfinished requests, and release the threads and the program."""
        self.stop()
        while self._thread and self._thread.is_alive():
            self._thread.join(RETRY_SECONDS)
            if self._current_step:  # An interrupt just before a step begins is lost.
                self._program.interrupt()

    def _live_jobs(self) -> list[Job]:
        return [job for job in self._unfinished.copy() if not job.ended]

    def _loop(self) -> None:
        """The engine's thread: take in jobs and run steps until the engine is closed."""
        with self._lock:
            if self._thread is not threading.current_thread():  # Its start was interrupted.
                return
        ending: Exception = RequestError("the model was closed before the request had finished")
        try:
            with self._watchdog:
                while not self._closed:
                    if self._scheduled and self._inbox.empty():
                        self.time_slicer.acquire(self)
                        if self._step():
                            continue
                    if self._inbox.empty():
                        self.time_slicer.release(self)
                    if job := self._inbox.get():
                        self._receive(job)
        except BaseException as error:  # Such as a panic in a Rust library. Nobody is left waiting.
            ending = RuntimeError(f"the engine has stopped: {error!r}")
            ending.__cause__ = error
        self.time_slicer.release(self)
        with self._lock:
            self._closed = True
        for job in self._unfinished.copy():
            self._end(job, ending)
        self._release()
        for job in self._scheduled:  # Last, as the scheduler may be what has failed.
            self._scheduler.remove(job)

    def _receive(self, job: Job) -> None:
        """Handle a job from the inbox, where it is put to start, to resume and to cancel."""
        if job not in self._unfinished:
            return
        if job.cancelled:
            self._counters.cancelled_requests += 1
            self._finish(job)
        elif job in self._scheduled:
            self._resume(cast("Generation", job))
        else:
            self._scheduled.add(job)
            self._scheduler.add(job)

    def _step(self) -> bool:
        """Schedule one batch, run it, and give each job its rows of logits.

        Return False if there is nothing to run until a parked job resumes.
        """
        start, counters, alone = time.perf_counter(), self._counters, len(self._scheduled) == 1
        unhurried = alone or all(job.patient for job in self._scheduled)
        chunk = self._chunk_sizer.chunk * (SOLO_CHUNK_FACTOR if unhurried else 1)
        schedule = cast("dict[Job, Span]", self._scheduler.schedule(chunk, self.speculator.draft))
        if not schedule:
            return False
        launched, compiled_before = time.perf_counter(), compile_seconds()
        if (logits := self._run(schedule)) is None:
            return True
        finished = time.perf_counter()
        deadline = finished + (STEP_SECONDS if alone else MASK_PATIENCE * (finished - launched))
        row = prompt_tokens = 0
        drawn = self._step_sampler.take_tokens()
        # Steps and tokens are counted before a job ends, as its caller may read the counters next.
        counters.steps += 1
        for job, span in schedule.items():
            job.drawn = drawn.get(job)
            if not job.sampled or job.pending > 1:
                if not job.started:
                    job.started, job.compiled_before = start, compiled_before
                prompt_tokens += len(span.tokens)
                counters.computed_prompt_tokens += len(span.tokens)
            self._process_output(job, span, logits[row : row + span.outputs], deadline)
            row += span.outputs
        self.speculator.observe(schedule, finished - launched, decoding=not prompt_tokens)
        for job in schedule:  # An event loop that is woken for each token keeps taking the GIL.
            if job.wake:
                job.notify()
        seconds = time.perf_counter() - start - (compile_seconds() - compiled_before)
        if prompt_tokens:
            self._chunk_sizer.observe(prompt_tokens, seconds)
            counters.prompt_seconds += seconds
        else:
            counters.decode_seconds += seconds
        return True

    def _run(self, schedule: dict[Job, Span]) -> Floats | None:
        """The forward pass: logits [outputs, vocabulary], or None if it did not finish."""
        self._current_step = schedule
        try:
            # A cancel either finds the schedule published, or is found here.
            if not all(job.cancelled for job in schedule):
                batch = Batch.of(list(schedule.values()), *self._pool.take_copies())
                if self._program.shortlists:
                    shortlist, lookahead = self._shortlist(schedule), self._lookahead(schedule)
                    batch = replace(batch, shortlist=shortlist, lookahead=lookahead)
                if self._program.epilogue_threads and (
                    epilogue := self._step_sampler.epilogue(_draws(schedule))
                ):
                    batch = replace(batch, epilogue=epilogue)
                for job in schedule:
                    if job.masks:
                        with suppress(RuntimeError):  # If it has no thread, it alone fails, later.
                            job.masks.prefetch()
                return self._program.run(batch)
        except InterruptedStepError:
            pass
        except MemoryError as error:
            # The prefix cache makes way first, and then the longest request. The rest start again.
            if not self._pool.cached:
                running = cast("list[Job]", self._scheduler.running)
                self._finish(max(running, key=lambda job: len(job.tokens)), error)
            self._scheduler.reset()
        except Exception as error:
            for job in schedule:
                self._finish(job, error)
            self._scheduler.reset()  # The copies may not have been made.
        finally:
            self._current_step = {}
        return None

    def _shortlist(self, schedule: dict[Job, Span]) -> Shortlist | None:
        sizes = [job.shortlist for job, span in schedule.items() if span.outputs]
        return Shortlist(max(sizes), self._sampleable) if sizes and all(sizes) else None

    def _lookahead(self, schedule: dict[Job, Span]) -> Lookahead | None:
        """Only for a sequence that decodes alone, with no draft model: a request that came or went
        would waste a step, and a draft's passes would wait behind it.
        """
        (job, span), *others = schedule.items()
        if others or any(proposer.cost for proposer in self.speculator.proposers):
            return None
        return job.lookahead() if len(span.tokens) == span.outputs == 1 else None

    def _process_output(self, job: Job, span: Span, rows: Floats, deadline: float) -> None:
        """Let a job sample from its `rows`, commit the tokens that it kept, and end it if done."""
        before = len(job.sampled)
        try:
            used = job.process_logits(rows, deadline) if span.outputs else 0
        except Exception as error:
            self._finish(job, error)
            return
        self._scheduler.commit(job, span, used)
        self._counters.generated_tokens += len(job.sampled) - before
        if job.parked is None:
            if not job.pending:
                self._finish(job)
        elif used and job.masks:
            job.masks.prefetch().add_done_callback(lambda _: self._inbox.put(job))

    def _resume(self, job: Generation) -> None:
        """Let a parked job sample. It may have been preempted meanwhile."""
        before = len(job.sampled)
        try:
            job.resume()
        except Exception as error:
            self._finish(job, error)
            return
        self._counters.generated_tokens += len(job.sampled) - before
        job.notify()
        if job.next_output == len(job.tokens):
            self._finish(job)

    def _finish(self, job: Job, error: Exception | None = None) -> None:
        """Take a job out of the scheduler, and end it."""
        if job in self._scheduled:
            self._scheduled.remove(job)
            self._scheduler.remove(job)
            self.speculator.release(job)
        self._end(job, error)

    def _end(self, job: Job, error: Exception | None) -> None:
        """Count a job in the totals, and close its stream with `error` or None."""
        counters = self._counters
        counters.failed_requests += error is not None
        counters.cached_tokens += job.cached
        counters.guessed_tokens += job.drafted
        counters.accepted_tokens += job.accepted
        job.ended = True
        if job.masks:
            job.masks.close()
        job.send(error)
        self._unfinished.remove(job)  # Last, or a child forked just now would wait for the end.

    def _release(self) -> None:
        self.speculator.close()
        self._program.close()
        atexit.unregister(self.close)

    def _after_fork(self) -> None:
        """Start afresh in a forked child, which has no engine thread and may inherit held locks."""
        for job in self._unfinished:
            job.events, job.wake = SimpleQueue(), None
            job.send(RequestError("the request belongs to the process that forked this one"))
        self.speculator.reset()
        self._reset()


def _draws(schedule: dict[Job, Span]) -> dict[Hashable, in_step.Draw]:
    """Those that the step can make itself."""
    draws: dict[Hashable, in_step.Draw] = {}
    row = 0
    for job, span in schedule.items():
        if span.outputs == 1 and (draw := job.next_draw(row)):
            draws[job] = draw
        row += span.outputs
    return draws


_engines: WeakSet[Engine] = WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
