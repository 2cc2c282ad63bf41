"""Limits on connections: how many there are, and how long each may keep the server waiting."""

import asyncio
import logging
import sys
from http import HTTPStatus
from typing import Any, Literal, cast

import h11
from pydantic_core import to_json
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from llathe.frozen import Frozen
from llathe.server.dialects.llamacpp import LlamaCppErrors
from llathe.server.errors import HttpError
from llathe.server.request_limits import HEADER_BYTES

OTHER_FILES = 256
"""Descriptors for all but connections, and for those that are accepted only to be refused."""

Wait = Literal["headers", "request", "reader"]

log = logging.getLogger("llathe.server")


class ConnectionLimits(Frozen):
    connections: int = 4096
    header_seconds: float = 30
    body_seconds: float = 120
    idle_seconds: float = 75
    """Longer than clients keep an idle connection, so that none sends into one that is closing."""
    unread_seconds: float = 600


def allow_connections(wanted: int) -> int:
    """Raise the process's limit on open files, and return how many connections it allows."""
    if sys.platform == "win32":
        return wanted
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + OTHER_FILES
    soft, hard = (needed if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if soft < (files := min(needed, hard)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, limits[1]))
    return min(wanted, max(files - OTHER_FILES, files // 2))


def limit_body_time(app: ASGIApp, seconds: float) -> ASGIApp:
    """`app`, whose reading of a body fails with 408 `seconds` after the headers."""

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        deadline: float | None = asyncio.get_running_loop().time() + seconds

        async def receive_in_time() -> Message:
            nonlocal deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                cause = f"the body took over {seconds:g} s: see --body-timeout"
                raise HttpError(408, cause) from None
            deadline = deadline if message.get("more_body") else None
            return message

        await app(scope, receive_in_time, send)

    return limited


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1, with a deadline whenever it is the client's turn.

    `spare` is shared by all, and has those with no request under way, the longest idle first. At
    the limit a newcomer replaces one of them, so that idle connections lock nobody out.
    """

    def __init__(self, limits: ConnectionLimits, spare: dict["Connection", None], **own: Any):
        super().__init__(**own)
        self._limits, self._spare = limits, spare
        self._waiting: Wait | None = None
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) <= (most := self._limits.connections):
            self._watch()
        elif self._spare:
            next(iter(self._spare))._drop()
            self._watch()
        else:
            self._refuse(503, f"all {most} connections are busy: see --max-connections")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._wait_for(None)

    def handle_events(self) -> None:
        super().handle_events()
        self._watch()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch()

    def send_400_response(self, msg: str) -> None:
        """uvicorn's names no cause and has no length, so a client that is sending loses it."""
        if self.conn.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            self._drop()
        elif len(self.conn.trailing_data[0]) > HEADER_BYTES and self.conn.our_state is h11.IDLE:
            self._refuse(400, f"the headers are over the limit of {HEADER_BYTES} bytes")
        else:
            self._refuse(400, "the request is not valid HTTP/1.1")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    def _watch(self) -> None:
        """Time whatever the client now owes."""
        if self not in self.connections:
            self._wait_for(None)
        elif self.flow.write_paused:
            self._wait_for("reader")
        elif self.cycle and not self.cycle.response_complete:
            self._wait_for(None)
        elif self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]:
            self._wait_for("headers")
        else:  # uvicorn's own timer misses a first request, and the rest of a refused body.
            self._wait_for("request")

    def _wait_for(self, what: Wait | None) -> None:
        if what == self._waiting:
            return
        if self._timer:
            self._timer.cancel()
        self._spare.pop(self, None)
        self._waiting, self._timer, limits = what, None, self._limits
        if what is None:
            return
        seconds = {
            "headers": limits.header_seconds,
            "request": limits.idle_seconds,
            "reader": limits.unread_seconds,
        }[what]
        self._timer = self.loop.call_later(seconds, self._time_out, seconds)
        if what != "reader":
            self._spare[self] = None

    def _time_out(self, seconds: float) -> None:
        if self._waiting == "headers":
            self._refuse(408, f"the headers took over {seconds:g} s: see --header-timeout")
            return
        if self._waiting == "reader" and (scope := cast("Scope", self.scope)):
            cause = f"the client read nothing for {seconds:g} s: see --timeout"
            scope["access_record"].reason = cause
        self._drop()

    def _refuse(self, status: int, cause: str) -> None:
        """Answer before there is a request, and so a dialect, and close."""
        body = to_json(LlamaCppErrors().body(HttpError(status, cause)))
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        address = self.client[0] if self.client else ""
        fields = {"status": status, "reason": cause, "client": address}
        log.info("connection %s | %s | client %s", *fields.values(), extra={"fields": fields})
        if not self.transport.is_closing():
            self.transport.write(head.encode() + body)
        self._drop()

    def _drop(self) -> None:
        """Close at once. A graceful close would wait for the client to read, or to end TLS."""
        self.connections.discard(self)
        self._wait_for(None)
        self.transport.abort()
