"""The access log: one line for each request, with its tokens and times but none of its text."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from http import HTTPMethod
from typing import Any, NamedTuple, Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llathe.engine.jobs import Job
from llathe.engine.requests import Completion
from llathe.frozen import Frozen
from llathe.server.errors import HttpError

CLIENT_CLOSED_REQUEST = 499
"""What nginx logs for a client that left before the end of its reply."""
HEALTH_CHECKS = ("/health", "/v1/health")

_REQUEST_ID = re.compile(r"[\w.:;=+/@-]{1,128}", re.ASCII)

log = logging.getLogger("llathe.server")


class Durations(NamedTuple):
    """A request's phases in seconds. `load` is all before its first step, `queue` included."""

    load: float
    queue: float
    prompt: float
    decode: float


class Usage(Frozen):
    """The tokens and time of all of a request's jobs. `seconds` is None unless all were answers
    that finished. `gaps` are the seconds between one token and the next.
    """

    model: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    seconds: Durations | None
    finish_reason: str
    gaps: Sequence[float]

    @classmethod
    def of(
        cls,
        model: str,
        jobs: Sequence[Job],
        done: list[Completion],
        arrived: float,
        gaps: Sequence[float],
    ) -> Self:
        seconds = None
        if len(done) == len(jobs):
            seconds = Durations(
                load=min(job.started for job in jobs) - arrived,
                queue=min(completion.timings.queue_seconds for completion in done),
                prompt=max(completion.timings.prompt_seconds for completion in done),
                decode=max(completion.timings.decode_seconds for completion in done),
            )
        counts = [(job.prompt_tokens, job.cached, len(job.sampled)) for job in jobs]
        prompt, cached, generated = map(sum, zip(*counts, strict=True))
        reasons = ",".join(sorted({completion.finish_reason for completion in done}))
        return cls(model, prompt, cached, generated, seconds, reasons, gaps)

    def __str__(self) -> str:
        prompt = f"prompt {self.prompt_tokens} tokens, {self.cached_tokens} cached"
        decode = f"decode {self.generated_tokens} tokens"
        if not (seconds := self.seconds):
            return f"{self.model} | {prompt} | {decode}"
        return (
            f"{self.model} | load {seconds.load:.3f} s | {prompt}, {seconds.prompt:.3f} s | "
            f"{decode}, {seconds.decode:.3f} s | finish {self.finish_reason}"
        )

    def fields(self) -> dict[str, Any]:
        names = "model", "prompt_tokens", "cached_tokens", "generated_tokens", "finish_reason"
        phases = self.seconds._asdict() if self.seconds else {}
        times = {f"{phase}_seconds": round(seconds, 6) for phase, seconds in phases.items()}
        return {name: getattr(self, name) for name in names} | times


@dataclass
class AccessRecord:
    """One request's line in the log. Handlers add to it through `scope["access_record"]`.

    `key` is the number of the API key that the client gave, from 1.
    """

    route: str
    arrived: float
    method: str = "POST"
    id: str = ""
    address: str = ""
    agent: str = ""
    key: int = 0
    status: int = 0
    reason: str = ""
    seconds: float = 0
    replica: str = ""
    usage: Usage | None = None

    @property
    def client(self) -> str:
        """Who gets a fair share. Programs on one machine differ in their User-Agent or route."""
        return f"{self.key} {self.address} {self.route} {self.agent}"

    def fail(self, error: HttpError) -> None:
        self.status, self.reason = error.status, error.reason

    def __str__(self) -> str:
        parts = (
            f"{self.method} {self.route} {self.status} {self.seconds:.3f} s",
            self.replica and f"replica {self.replica}",
            self.usage,
            self.reason,
            f"client {self.address}" + f", key {self.key}" * bool(self.key),
            f"id {self.id}",
        )
        return " | ".join(str(part) for part in parts if part)

    def fields(self) -> dict[str, Any]:
        """The same for a JSON line, without what does not apply."""
        own = {name: getattr(self, name) for name in ("id", "method", "route", "status", "reason")}
        own |= {"seconds": round(self.seconds, 6), "client": self.address, "key": self.key or ""}
        own |= {"user_agent": self.agent, "replica": self.replica}
        own |= self.usage.fields() if self.usage else {}
        return {name: value for name, value in own.items() if value != ""}


class AccessLogMiddleware:
    """Gives each request an id, logs it when it ends, and passes its record to `observe`.

    An unknown method, or a path that is not in `paths`, is the client's text and is left out. So
    is the end of a path that stands for a parameter.
    """

    def __init__(
        self, app: ASGIApp, paths: Collection[str], observe: Callable[[AccessRecord], None]
    ) -> None:
        self._app, self._paths, self._observe = app, paths, observe
        self._stems = {path.partition("{")[0]: path for path in paths if "{" in path}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["access_record"] = record = self._record(scope)
        arrival = record.method, record.route, record.address, record.agent, record.id
        log.debug("%s %s arrived | client %s, %r | id %s", *arrival)
        sent = False

        async def watch(message: Message) -> None:
            nonlocal sent
            if "status" in message:
                record.status = message["status"]
                headers = [*message.get("headers", ()), (b"x-request-id", record.id.encode())]
                message = {**message, "headers": headers}
            await send(message)
            sent = "status" not in message and not message.get("more_body")

        try:
            await self._app(scope, receive, watch)
        except Exception as error:
            record.status, record.reason = 500, f"{type(error).__name__}: see the traceback"
            raise
        else:
            if not sent:
                record.status = CLIENT_CLOSED_REQUEST
                record.reason = record.reason or "the client hung up"
            elif record.status >= 400 and not record.reason:  # Only CORS answers for itself.
                record.reason = "the preflight is refused: see --cors-origins"
        finally:
            record.seconds = time.perf_counter() - record.arrived
            routine = record.route in HEALTH_CHECKS and record.status == 200
            level = logging.DEBUG if routine else logging.INFO
            log.log(level, "%s", record, extra={"fields": record.fields()})
            self._observe(record)

    def _record(self, scope: Scope) -> AccessRecord:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        return AccessRecord(
            self._route(scope["path"]),
            time.perf_counter(),
            method=scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER",
            id=given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8),
            address=(scope.get("client") or [""])[0],
            agent=headers.get("user-agent", "")[:120],
        )

    def _route(self, path: str) -> str:
        if path in self._paths:
            return path
        return next((x for stem, x in self._stems.items() if path.startswith(stem)), "other")
