"""A Ray Serve replica: a server with no socket, whose responses are streamed as ASGI messages."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import replace

from ray import serve
from starlette.types import Message, Scope

from llathe.engine.status import Status
from llathe.frozen import Frozen
from llathe.server.access_log import AccessRecord
from llathe.server.allocator import limit_free_memory
from llathe.server.app import create_api, paths_of
from llathe.server.bodies import Json
from llathe.server.dialects import ROUTES
from llathe.server.dialects.llamacpp import slots_of
from llathe.server.loading import ServiceConfig, open_service
from llathe.server.metrics import Metrics
from llathe.server.process import tune_interpreter

FLUSH_SECONDS = 0.05
"""Between the chunks of a stream. Each costs a remote call, which takes time from the engine."""

Chunk = tuple[list[Message], AccessRecord | None]
"""Some of a response's ASGI messages. The last chunk also has the record for the access log."""


class ReplicaReport(Frozen):
    """A replica's state, for the front. `notes` are its start-up messages."""

    replica: str
    notes: list[str]
    paths: set[str]
    statuses: dict[str, Status]
    slots: list[Json]


class Replica:
    def __init__(self, config: ServiceConfig, page: bool) -> None:
        limit_free_memory()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._notes: deque[str] = deque(maxlen=100)
        self._models = ExitStack()  # They stay open for as long as the process.
        self._service = self._models.enter_context(open_service(config, self._notes.append))
        self._api = create_api(self._service, Metrics(), ROUTES, page=page)
        tune_interpreter()

    async def report(self) -> ReplicaReport:
        statuses, slots = self._service.statuses, slots_of(self._service)
        return ReplicaReport(self._name, list(self._notes), paths_of(self._api), statuses, slots)

    async def answer(self, scope: Scope, body: bytes, record: AccessRecord) -> AsyncIterator[Chunk]:
        """Run one request and yield its response. Cancelling this is a client's disconnect."""
        record = replace(record, arrived=time.perf_counter(), replica=self._name)
        scope["access_record"] = record
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: list[Message] = []
        ready = asyncio.Event()

        async def send(message: Message) -> None:
            record.status = message.get("status", record.status)
            outbox.append(message)
            ready.set()

        inbox.put_nowait({"type": "http.request", "body": body})
        running = asyncio.create_task(self._api(scope, inbox.get, send))
        running.add_done_callback(lambda _: ready.set())
        try:
            while await ready.wait() and not running.done():
                ready.clear()
                if outbox[-1].get("more_body"):
                    gathered, outbox = outbox, []
                    yield gathered, None
                    await asyncio.wait([running], timeout=FLUSH_SECONDS)
            running.result()
            yield outbox, record
        finally:
            inbox.put_nowait({"type": "http.disconnect"})
