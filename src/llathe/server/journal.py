"""One line in the log for each request, and its share of the metrics. Neither has anyone's text."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from http import HTTPMethod
from typing import NamedTuple, Self

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llathe.engine.jobs import Job
from llathe.engine.requests import Completion

HUNG_UP = 499
"""What nginx logs for a client that left before the end of its reply."""

log = logging.getLogger("llathe.server")


class Seconds(NamedTuple):
    """`load` is all that comes before the first step: reading, tokenizing and queueing."""

    load: float
    prompt: float
    decode: float


@dataclass(frozen=True)
class Work:
    """What a request's jobs came to. `seconds` is None if they did not all finish."""

    model: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    seconds: Seconds | None

    @classmethod
    def of(cls, model: str, jobs: list[Job], done: list[Completion], arrived: float) -> Self:
        seconds = None
        if len(done) == len(jobs):
            seconds = Seconds(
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
class Entry:
    route: str
    arrived: float
    status: int = 0
    seconds: float = 0
    replica: str = ""
    work: Work | None = None

    def __str__(self) -> str:
        outcome = f"{self.route} {self.status} {self.seconds:.3f} s"
        parts = outcome, self.replica and f"replica {self.replica}", self.work
        return " | ".join(str(part) for part in parts if part)


class Journal:
    """Middleware. An unknown method or path is the client's text, and is left out."""

    def __init__(
        self, app: ASGIApp, paths: Collection[str], observe: Callable[[Entry], None]
    ) -> None:
        self._app, self._paths, self._observe = app, paths, observe

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        route = scope["path"] if scope["path"] in self._paths else "other"
        scope["entry"] = entry = Entry(route, time.perf_counter())
        outcome = HUNG_UP

        async def watch(message: Message) -> None:
            nonlocal outcome
            if "status" in message:
                entry.status = message["status"]
            elif not message.get("more_body"):
                outcome = entry.status
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            outcome = 500
            raise
        finally:
            entry.status, entry.seconds = outcome, time.perf_counter() - entry.arrived
            log.info("%s %s", method, entry)
            self._observe(entry)
