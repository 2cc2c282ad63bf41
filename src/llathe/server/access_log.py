"""The access log: one line for each request, with its tokens and times but none of its text."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from http import HTTPMethod
from typing import NamedTuple, Self

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llathe.engine.jobs import Job
from llathe.engine.requests import Completion

CLIENT_CLOSED_REQUEST = 499
"""What nginx logs for a client that left before the end of its reply."""

log = logging.getLogger("llathe.server")


class Durations(NamedTuple):
    """A request's phases in seconds. `load` is reading, tokenizing and queueing."""

    load: float
    prompt: float
    decode: float


@dataclass(frozen=True)
class Usage:
    """The tokens and time of all of a request's jobs. `seconds` is None unless all finished."""

    model: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    seconds: Durations | None

    @classmethod
    def of(cls, model: str, jobs: list[Job], done: list[Completion], arrived: float) -> Self:
        seconds = None
        if len(done) == len(jobs):
            seconds = Durations(
                load=min(job.started for job in jobs) - arrived,
                prompt=max(completion.timings.prompt_seconds for completion in done),
                decode=max(completion.timings.decode_seconds for completion in done),
            )
        counts = [(job.prompt_tokens, job.cached, len(job.sampled)) for job in jobs]
        prompt, cached, generated = map(sum, zip(*counts, strict=True))
        return cls(model, prompt, cached, generated, seconds)

    def __str__(self) -> str:
        prompt = f"prompt {self.prompt_tokens} tokens, {self.cached_tokens} cached"
        decode = f"decode {self.generated_tokens} tokens"
        if not (seconds := self.seconds):
            return f"{self.model} | {prompt} | {decode}"
        return (
            f"{self.model} | load {seconds.load:.3f} s | {prompt}, {seconds.prompt:.3f} s | "
            f"{decode}, {seconds.decode:.3f} s"
        )


@dataclass
class AccessRecord:
    """One request's line in the log. Handlers add to it through `scope["access_record"]`."""

    route: str
    arrived: float
    status: int = 0
    seconds: float = 0
    replica: str = ""
    usage: Usage | None = None

    def __str__(self) -> str:
        outcome = f"{self.route} {self.status} {self.seconds:.3f} s"
        parts = outcome, self.replica and f"replica {self.replica}", self.usage
        return " | ".join(str(part) for part in parts if part)


class AccessLogMiddleware:
    """Logs each request when it ends, and passes its record to `observe` for the metrics.

    An unknown method, or a path that is not in `paths`, is the client's text and is left out. So
    is the end of a path that stands for a parameter.
    """

    def __init__(
        self, app: ASGIApp, paths: Collection[str], observe: Callable[[AccessRecord], None]
    ) -> None:
        self._app, self._paths, self._observe = app, paths, observe
        self._stems = {path.partition("{")[0]: path for path in paths if "{" in path}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        route = self._route(scope["path"])
        scope["access_record"] = record = AccessRecord(route, time.perf_counter())
        outcome = CLIENT_CLOSED_REQUEST

        async def watch(message: Message) -> None:
            nonlocal outcome
            if "status" in message:
                record.status = message["status"]
            elif not message.get("more_body"):
                outcome = record.status
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            outcome = 500
            raise
        finally:
            record.status, record.seconds = outcome, time.perf_counter() - record.arrived
            log.info("%s %s", method, record)
            self._observe(record)

    def _route(self, path: str) -> str:
        if path in self._paths:
            return path
        return next((x for stem, x in self._stems.items() if path.startswith(stem)), "other")
