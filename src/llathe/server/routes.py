"""Routing: which dialect's handler gets a request, and how the request's body is read."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import getdoc, signature
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.types import Scope

from llathe.server import request_limits
from llathe.server.bodies import Body, Json, parse_json
from llathe.server.errors import ErrorFormat, HttpError
from llathe.server.reply import Reply, json_response
from llathe.server.service import Service

Handler = TypeVar("Handler", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    """A dialect's handler for one method and path. `documented` routes are in /openapi.json.

    Dialects may share a POST path. Then a body goes to the first route whose `claims` accepts it,
    and the last route, which has no `claims`, takes the rest.
    """

    dialect: "Dialect"
    method: str
    path: str
    handler: Callable[..., Any]
    claims: Callable[[Json], bool] | None
    documented: bool

    @property
    def body(self) -> type[Body]:
        """The class of the request's body, from the handler's signature."""
        body: type[Body] = signature(self.handler).parameters["body"].annotation
        return body

    @property
    def queues(self) -> bool:
        """Whether the handler gives the engine work, and so counts against the queue's limit."""
        return signature(self.handler).return_annotation is Reply


class Dialect:
    """One API: its routes, which `get` and `post` register, and the format of their errors.

    A GET handler takes the service and the request. A POST handler takes the service and a `body`,
    and runs on a thread of its own. Both return JSON or a response. Paths after the first are
    aliases. The dialect also words the errors for unknown paths that start with one of `prefixes`.
    """

    def __init__(self, name: str, errors: ErrorFormat, prefixes: tuple[str, ...] = ()) -> None:
        self.name, self.errors, self.prefixes = name, errors, prefixes
        self.routes: list[Route] = []

    def get(self, *paths: str, documented: bool = True) -> Callable[[Handler], Handler]:
        return self._register("GET", paths, None, documented)

    def post(
        self, *paths: str, claims: Callable[[Json], bool] | None = None
    ) -> Callable[[Handler], Handler]:
        return self._register("POST", paths, claims, documented=True)

    def _register(
        self,
        method: str,
        paths: tuple[str, ...],
        claims: Callable[[Json], bool] | None,
        documented: bool,
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            for path in paths:
                listed = documented and path == paths[0]
                self.routes.append(Route(self, method, path, handler, claims, listed))
            return handler

        return add


class RouteTable:
    """The routes of all `dialects`, one of which must have the prefix "" for any other path."""

    def __init__(self, dialects: Sequence[Dialect]) -> None:
        self._dialects = dialects
        self._routes = [route for dialect in dialects for route in dialect.routes]
        self._owners = {route.path: route.dialect for route in self._routes if not route.claims}

    def error_format(self, scope: Scope) -> ErrorFormat:
        """The format of the dialect that a request belongs to.

        That is the dialect whose handler has taken the request. Before then, as when its key is
        wrong, it is the one that has a route at its path.
        """
        path = scope["path"]
        dialect: Dialect = (
            scope.get("dialect")
            or self._owners.get(path)
            or next(dialect for dialect in self._dialects if path.startswith(dialect.prefixes))
        )
        return dialect.errors

    def mount(self, app: FastAPI, service: Service) -> None:
        """Add the routes to `app`, with `service` as their handlers' first argument."""
        shared: dict[tuple[str, str], list[Route]] = {}
        for route in self._routes:
            shared.setdefault((route.method, route.path), []).append(route)
        for (method, path), routes in shared.items():
            gets = method == "GET"
            app.add_api_route(
                path,
                _get_endpoint(service, *routes) if gets else _post_endpoint(service, routes),
                methods=[method],
                name=routes[0].handler.__name__,
                tags=[route.dialect.name for route in routes],
                description="\n\n".join(getdoc(route.handler) or "" for route in routes),
                openapi_extra=None if gets else _request_schema(routes),
                include_in_schema=routes[0].documented,
            )


def _get_endpoint(service: Service, route: Route) -> Callable[..., Any]:
    async def endpoint(request: Request) -> Response:
        return _respond(route.handler(service, request))

    return endpoint


def _post_endpoint(service: Service, routes: list[Route]) -> Callable[..., Any]:
    choices = [(route, route.body) for route in routes]

    def handle(scope: Scope, data: bytes) -> Response:
        given = parse_json(data)
        route, body = next((r, b) for r, b in choices if r.claims is None or r.claims(given))
        scope["dialect"] = route.dialect
        return _respond(route.handler(service, body.parse(given)))

    async def at_once(request: Request) -> Response:
        return await asyncio.to_thread(handle, request.scope, await read_body(request))

    async def queued(request: Request) -> Response:
        data = await read_body(request)
        service.check_queue(1)
        service.preparing += 1
        try:
            response = await asyncio.to_thread(handle, request.scope, data)
        finally:
            service.preparing -= 1
        if isinstance(response, Reply):
            service.check_queue(len(response.jobs))
        return response

    return queued if any(route.queues for route in routes) else at_once


async def read_body(request: Request) -> bytes:
    """The body's bytes, or a 413 as soon as they are known to be too many."""
    data, promised = bytearray(), int(request.headers.get("content-length", 0))
    if promised <= request_limits.BODY_BYTES:
        async for chunk in request.stream():
            data += chunk
            if len(data) > request_limits.BODY_BYTES:
                break
        else:
            return bytes(data)
    raise HttpError(413, f"the body is over the limit of {request_limits.BODY_BYTES} bytes")


def _respond(result: object) -> Response:
    return result if isinstance(result, Response) else json_response(result)


def _request_schema(routes: list[Route]) -> Json:
    """The OpenAPI description of the bodies that `routes` take."""
    schemas = [route.body.model_json_schema() for route in routes]
    schemas = [_inline(schema, schema.pop("$defs", {})) for schema in schemas]
    schema = {"anyOf": schemas} if len(schemas) > 1 else schemas[0]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _inline(node: Any, definitions: Json) -> Any:
    """`node` with each $ref expanded, since it would resolve against the whole OpenAPI document."""
    match node:
        case {"$ref": str(reference)}:
            return _inline(definitions[reference.rpartition("/")[2]], definitions)
        case dict():
            return {key: _inline(value, definitions) for key, value in node.items()}
        case list():
            return [_inline(item, definitions) for item in node]
    return node
