"""A server without a socket: requests come as calls, and their replies leave as ASGI messages."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass

from ray import serve
from starlette.types import Message, Scope

from llathe.engine.status import Status
from llathe.server.app import create_api, paths_of
from llathe.server.bodies import Json
from llathe.server.journal import Entry
from llathe.server.llamacpp import slots_of
from llathe.server.loading import Recipe, open_service
from llathe.server.metrics import Metrics
from llathe.server.process import favour_engine

GATHER_SECONDS = 0.05
"""Between the parts of a stream. Each costs a remote call, which takes time from the engine."""

Part = tuple[list[Message], Entry | None]
"""Some of a reply. The last part has what the front needs for its journal."""


@dataclass(frozen=True)
class Survey:
    """`notes` are what the replica said as it started."""

    replica: str
    notes: list[str]
    paths: set[str]
    statuses: dict[str, Status]
    slots: list[Json]


class Replica:
    def __init__(self, recipe: Recipe) -> None:
        self._name = serve.get_replica_context().replica_id.unique_id
        self._notes: list[str] = []
        self._models = ExitStack()  # They stay open for as long as the process.
        self._service = self._models.enter_context(open_service(recipe, self._notes.append))
        self._api = create_api(self._service, Metrics())
        favour_engine()

    async def survey(self) -> Survey:
        statuses, slots = self._service.statuses, slots_of(self._service)
        return Survey(self._name, self._notes, paths_of(self._api), statuses, slots)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Part]:
        """Cancelling this is a hang-up."""
        scope["entry"] = entry = Entry(scope["path"], time.perf_counter(), replica=self._name)
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: list[Message] = []
        ready = asyncio.Event()

        async def send(message: Message) -> None:
            entry.status = message.get("status", entry.status)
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
                    await asyncio.wait([running], timeout=GATHER_SECONDS)
            running.result()
            yield outbox, entry
        finally:
            inbox.put_nowait({"type": "http.disconnect"})
