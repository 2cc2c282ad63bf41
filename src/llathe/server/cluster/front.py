"""The application that clients reach. It has no model, and leaves the dialects to the replicas."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from ray.exceptions import OutOfMemoryError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from llathe.server.app import explain_errors, expose
from llathe.server.cluster.affinity import Affinity
from llathe.server.cluster.replica import Part, Survey
from llathe.server.errors import HttpError
from llathe.server.guard import Access
from llathe.server.journal import Entry
from llathe.server.llamacpp import list_slots
from llathe.server.metrics import Metrics
from llathe.server.reply import event, json_response, until_hang_up
from llathe.server.routes import read_body

SURVEY_SECONDS = 5
"""How long /metrics and /slots wait for the slowest replica."""


class Front:
    """`load` is the number of requests that are waiting for a replica's next message."""

    def __init__(self, replicas: DeploymentHandle, paths: set[str]) -> None:
        self._replicas, self._paths = replicas, paths
        self._affinity, self._metrics = Affinity(), Metrics(["model", "replica"])
        self.load = 0

    def app(self, access: Access) -> ASGIApp:
        api = FastAPI(openapi_url=None, redirect_slashes=False)
        api.add_route("/metrics", self._report)
        api.add_route("/slots", self._slots)
        api.router.default = self._forward
        explain_errors(api)
        return expose(api, self._paths, self._metrics, access)

    async def _report(self, request: Request) -> Response:
        surveys = await self._survey()
        return self._metrics.response(
            {(model, x.replica): status for x in surveys for model, status in x.statuses.items()}
        )

    async def _slots(self, request: Request) -> Response:
        slots = [slot | {"replica": x.replica} for x in await self._survey() for slot in x.slots]
        return json_response(list_slots(slots, request))

    async def _survey(self) -> list[Survey]:
        calls = self._replicas.broadcast("survey")
        try:
            results = await calls.results_async(timeout_s=SURVEY_SECONDS, return_exceptions=True)
        except DeploymentUnavailableError:
            return []
        except TimeoutError:
            raise HttpError(503, "a replica does not answer") from None
        return [result for result in results if isinstance(result, Survey)]

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(Request(scope, receive))
        await until_hang_up(self._relay(scope, body, send), receive)

    async def _relay(self, scope: Scope, body: bytes, send: Send) -> None:
        entry: Entry = scope["entry"]
        # No header goes along, so the cluster never sees a key.
        request = {name: scope[name] for name in ("type", "method", "path", "query_string")}
        with self._affinity.key(body) as key:
            replica = self._replicas.options(stream=True, session_id=key)
            reply = replica.answer.remote(request | {"headers": []}, body)
            try:
                await self._pass_on(reply, entry, send)
            except asyncio.CancelledError:
                reply.cancel()
                raise
            except BackPressureError:
                raise HttpError(429, "the server is busy: no replica has room") from None
            except (RayActorError, OutOfMemoryError):
                error = HttpError(503, "the replica that had this request has stopped")
                if not entry.status:
                    raise error from None
                entry.status, last = error.status, event(error.last_event(scope["path"]))
                await send({"type": "http.response.body", "body": last})

    async def _pass_on(self, reply: AsyncIterator[Part], entry: Entry, send: Send) -> None:
        theirs = None
        while not theirs:
            self.load += 1
            try:
                (*earlier, latest), theirs = await anext(reply)
            finally:
                self.load -= 1
            for message in earlier:
                await send(message)
            if theirs:
                entry.status, entry.replica, entry.work = theirs.status, theirs.replica, theirs.work
            await send(latest)
