"""Ties a dialect's functions to paths, so that reading a request is the same for all."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from inspect import getdoc, signature
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response

from llathe.server import limits
from llathe.server.bodies import Body, Json, parse_json
from llathe.server.errors import HttpError
from llathe.server.reply import Reply, json_response
from llathe.server.service import Service

Handler = TypeVar("Handler", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    """Dialects may share a path. Then the first whose `claims` says yes to a body takes it."""

    dialect: str
    method: str
    paths: tuple[str, ...]
    handler: Callable[..., Any]
    claims: Callable[[Json], bool] | None = None

    @property
    def body(self) -> type[Body]:
        body: type[Body] = signature(self.handler).parameters["body"].annotation
        return body

    @property
    def queues(self) -> bool:
        """Whether it gives the engine work."""
        return signature(self.handler).return_annotation is Reply


class Dialect:
    """A GET handler takes the service and the request. A POST handler takes the service and a
    `body`, and runs on a thread of its own. Both give JSON or a response.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.routes: list[Route] = []

    def get(self, *paths: str) -> Callable[[Handler], Handler]:
        return self._route("GET", paths, None)

    def post(
        self, *paths: str, claims: Callable[[Json], bool] | None = None
    ) -> Callable[[Handler], Handler]:
        return self._route("POST", paths, claims)

    def _route(
        self, method: str, paths: tuple[str, ...], claims: Callable[[Json], bool] | None
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.routes.append(Route(self._name, method, paths, handler, claims))
            return handler

        return add


def mount(app: FastAPI, service: Service, dialects: list[Dialect]) -> None:
    shared: dict[tuple[str, str], list[Route]] = {}
    for route in (route for dialect in dialects for route in dialect.routes):
        for path in route.paths:
            shared.setdefault((route.method, path), []).append(route)
    for (method, path), routes in shared.items():
        app.add_api_route(
            path,
            _getter(service, *routes) if method == "GET" else _poster(service, routes),
            methods=[method],
            name=routes[0].handler.__name__,
            tags=[route.dialect for route in routes],
            description="\n\n".join(getdoc(route.handler) or "" for route in routes),
            openapi_extra=None if method == "GET" else _request_schema(routes),
            include_in_schema=path == routes[0].paths[0],
        )


def _getter(service: Service, route: Route) -> Callable[..., Any]:
    async def endpoint(request: Request) -> Response:
        return _respond(route.handler(service, request))

    return endpoint


def _poster(service: Service, routes: list[Route]) -> Callable[..., Any]:
    choices = [(route, route.body) for route in routes]

    def handle(data: bytes) -> Response:
        given = parse_json(data)
        route, body = next((r, b) for r, b in choices if r.claims is None or r.claims(given))
        return _respond(route.handler(service, body.parse(given)))

    async def at_once(request: Request) -> Response:
        return await asyncio.to_thread(handle, await read_body(request))

    async def queued(request: Request) -> Response:
        data = await read_body(request)
        service.check_room(1)
        service.preparing += 1
        try:
            response = await asyncio.to_thread(handle, data)
        finally:
            service.preparing -= 1
        if isinstance(response, Reply):
            service.check_room(len(response.jobs))
        return response

    return queued if any(route.queues for route in routes) else at_once


async def read_body(request: Request) -> bytes:
    data, promised = bytearray(), int(request.headers.get("content-length", 0))
    if promised <= limits.BODY_BYTES:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limits.BODY_BYTES:
                break
        else:
            return bytes(data)
    raise HttpError(413, f"the body is over the limit of {limits.BODY_BYTES} bytes")


def _respond(result: object) -> Response:
    return result if isinstance(result, Response) else json_response(result)


def _request_schema(routes: list[Route]) -> Json:
    schemas = [route.body.model_json_schema() for route in routes]
    schemas = [_inline(schema, schema.pop("$defs", {})) for schema in schemas]
    schema = {"anyOf": schemas} if len(schemas) > 1 else schemas[0]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _inline(node: Any, definitions: Json) -> Any:
    """References would point at the root of the whole OpenAPI document."""
    match node:
        case {"$ref": str(reference)}:
            return _inline(definitions[reference.rpartition("/")[2]], definitions)
        case dict():
            return {key: _inline(value, definitions) for key, value in node.items()}
        case list():
            return [_inline(item, definitions) for item in node]
    return node
