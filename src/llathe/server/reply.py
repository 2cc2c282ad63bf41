"""Responses that run a request's jobs and send the results, whole or as server-sent events."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import ExitStack
from typing import Any, cast

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from llathe.engine.jobs import Job
from llathe.engine.requests import Completion, Token
from llathe.engine.stream import Stream
from llathe.errors import LlatheError
from llathe.server.access_log import AccessRecord, Usage
from llathe.server.bodies import Json, Streaming
from llathe.server.errors import ErrorFormat, HttpError
from llathe.server.service import ServedModel

TICK_SECONDS = 0.02
"""How often a prompt's progress is read, and the least time between keep-alives."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: object) -> Response:
    return Response(to_json(body), media_type="application/json")


def event(body: Json) -> bytes:
    """`body` as one server-sent event."""
    # ASCII, as some clients also split lines at Unicode's separators.
    return b"data: %b\n\n" % to_json(body, ensure_ascii=True)


def named_event(body: Json) -> bytes:
    """`body` as a server-sent event that is named after its `type`."""
    return b"event: %b\n%b" % (body["type"].encode(), event(body))


def timings(completion: Completion) -> Json:
    """llama.cpp's `timings` object, which counts only the prompt tokens that were computed."""
    computed = completion.prompt_tokens - completion.cached_tokens
    generated = len(completion.tokens)
    body: Json = {"cache_n": completion.cached_tokens}
    for name, count, timed, seconds in (
        ("prompt", computed, computed, completion.timings.prompt_seconds),
        # The first token comes with the prompt, and takes none of the decoding time.
        ("predicted", generated, max(0, generated - 1), completion.timings.decode_seconds),
    ):
        body[f"{name}_n"], body[f"{name}_ms"] = count, 1000 * seconds
        body[f"{name}_per_token_ms"] = 1000 * seconds / timed if timed else 0.0
        body[f"{name}_per_second"] = timed / seconds if seconds else 0.0
    if completion.guessed_tokens:
        body["draft_n"] = completion.guessed_tokens
        body["draft_n_accepted"] = completion.accepted_tokens
    return body


async def until_disconnect(answer: Awaitable[None], receive: Receive) -> None:
    """Await `answer`, and cancel it if the client disconnects.

    The request's body must have been read, so that a disconnect is all that is left to receive.
    """
    answering, disconnect = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        answering.cancel()
        disconnect.cancel()
    await asyncio.wait([answering])
    if not answering.cancelled():
        answering.result()


class Reply(Response, ABC):
    """A response that starts `jobs`, and cancels them if the client disconnects.

    Each dialect subclasses it to say what the body is.
    """

    def __init__(self, served: ServedModel, jobs: list[Job]) -> None:
        super().__init__()
        self.served, self.jobs = served, jobs
        self._completions: list[Completion] = []

    @abstractmethod
    def whole(self, completions: list[Completion]) -> Any:
        """The JSON body, from a completion for each job. This runs off the event loop."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: AccessRecord = scope["access_record"]
        try:
            with ExitStack() as stack:
                engine = self.served.model.engine
                streams = [stack.enter_context(engine.start(job)) for job in self.jobs]
                # Readers leave before the jobs are cancelled, so that none sees a stream end early.
                await until_disconnect(self._answer(streams, scope, send), receive)
        finally:
            record.usage = Usage.of(self.served.name, self.jobs, self._completions, record.arrived)

    async def _answer(self, streams: list[Stream], scope: Scope, send: Send) -> None:
        for stream in streams:
            self._completions += [cast("Completion", item) async for item in stream]
        response = await asyncio.to_thread(lambda: json_response(self.whole(self._completions)))
        await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body})


class StreamableReply(Reply):
    """A Reply that is sent as server-sent events if `streaming` says so.

    `index` is a job's place among them. A slow reader holds up only its own coroutine: the engine
    leaves tokens in the job's queue.
    """

    def __init__(self, served: ServedModel, jobs: list[Job], streaming: Streaming) -> None:
        super().__init__(served, jobs)
        self._streaming, self._last_sent = streaming, 0.0
        # For each job whose prompt is still followed, the count of tokens that was last reported.
        self._reported = dict.fromkeys(range(len(jobs)), -1) if streaming.return_progress else {}

    def opening(self) -> bytes:
        """The events that are sent at once."""
        return b""

    def keep_alive(self) -> bytes:
        """What breaks a silence, so that no client or proxy gives up during a long prompt."""
        return b": keep-alive\n\n"

    @abstractmethod
    def progress(self, index: int, report: Json) -> bytes:
        """An event with none of the answer, and the fields of `report`."""

    @abstractmethod
    def token(self, index: int, token: Token) -> bytes:
        """The events for one token. Keep this quick, as it takes the GIL from the engine."""

    @abstractmethod
    def ending(self, index: int, completion: Completion) -> bytes:
        """The events for one job's end."""

    def closing(self, completions: list[Completion]) -> bytes:
        """The events that follow the last job's ending."""
        return b""

    def failure(self, error: HttpError, errors: ErrorFormat) -> bytes:
        """The events that end the stream, in place of `closing`, if a job fails."""
        return errors.stream_event(error)

    async def _answer(self, streams: list[Stream], scope: Scope, send: Send) -> None:
        if not self._streaming.stream:
            await super()._answer(streams, scope, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._last_sent = time.monotonic()
        await self._write(self.opening(), send)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._relay(*x, send)) for x in enumerate(streams)]
                filling = group.create_task(self._fill_silences(send))
                await asyncio.wait(tasks)
                filling.cancel()
            self._completions = [task.result() for task in tasks]
            last = self.closing(self._completions)
        except* LlatheError as errors:
            error = HttpError.of(cast("LlatheError", errors.exceptions[0]))
            scope["access_record"].status = error.status
            last = self.failure(error, scope["dialect"].errors)
        await send({"type": "http.response.body", "body": last})

    async def _relay(self, index: int, stream: Stream, send: Send) -> Completion:
        async for item in stream:
            data = b""
            if index in self._reported:
                data = self._report(index, self.jobs[index].prompt_tokens)
                del self._reported[index]
            if isinstance(item, Token):
                data += self.token(index, item)
            else:
                completion = cast("Completion", item)
                data += self.ending(index, completion)
            await self._write(data, send)
            await asyncio.sleep(0)  # With a backlog of tokens, nothing else here would yield.
        return completion

    async def _fill_silences(self, send: Send) -> None:
        """Send the prompts' progress and keep-alives, for as long as there may be any to send."""
        interval = self._streaming.sse_ping_interval
        while self._reported or interval > 0:
            due = 0 if self._reported else self._last_sent + interval - time.monotonic()
            await asyncio.sleep(max(due, TICK_SECONDS))
            states = [(index, self.jobs[index].progress()) for index in self._reported]
            data = b"".join(
                self._report(i, x.computed_tokens) for i, x in states if x.state == "prompt"
            )
            if not data and 0 < interval <= time.monotonic() - self._last_sent:
                data = self.keep_alive()
            await self._write(data, send)

    def _report(self, index: int, computed: int) -> bytes:
        """The event with llama.cpp's `prompt_progress`, if the job has made any since the last."""
        job = self.jobs[index]
        if (processed := min(computed, job.prompt_tokens)) <= self._reported[index]:
            return b""
        self._reported[index] = processed
        seconds = time.perf_counter() - job.started if job.started else 0
        counts = {"total": job.prompt_tokens, "cache": job.cached, "processed": processed}
        return self.progress(index, {"prompt_progress": counts | {"time_ms": int(1000 * seconds)}})

    async def _write(self, data: bytes, send: Send) -> None:
        if data:
            self._last_sent = time.monotonic()
            await send({"type": "http.response.body", "body": data, "more_body": True})
