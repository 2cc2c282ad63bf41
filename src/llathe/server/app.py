"""The ASGI application: the dialects, the page and the metrics, behind the guard."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from llathe.errors import LlatheError
from llathe.server import llamacpp, openai, tabby
from llathe.server.errors import HttpError
from llathe.server.guard import Access, Guard
from llathe.server.journal import HUNG_UP, Journal
from llathe.server.metrics import Metrics
from llathe.server.routes import mount
from llathe.server.service import VERSION, Service

_PAGE = Path(__file__).with_name("page")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def create_app(service: Service, access: Access) -> ASGIApp:
    metrics = Metrics()
    api = create_api(service, metrics)
    return expose(api, paths_of(api), metrics, access)


def create_api(service: Service, metrics: Metrics) -> FastAPI:
    async def report() -> Response:
        """Counters and gauges in Prometheus's text format."""
        return metrics.response({(name,): status for name, status in service.statuses.items()})

    api = FastAPI(title="llathe", version=VERSION, redoc_url=None, redirect_slashes=False)
    mount(api, service, [tabby.dialect, openai.dialect, llamacpp.dialect])
    api.add_api_route(
        "/metrics", report, name="metrics", tags=["llama.cpp"], response_class=Response
    )
    for path, file in _page().items():
        api.add_route(path, _asset(file), include_in_schema=False)
    explain_errors(api)
    return api


def paths_of(api: FastAPI) -> set[str]:
    return {route.path for route in api.routes if isinstance(route, Route)}


def explain_errors(api: FastAPI) -> None:
    for kind in (LlatheError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _explain)


def expose(api: ASGIApp, paths: set[str], metrics: Metrics, access: Access) -> ASGIApp:
    """`api` as clients meet it: guarded, and with its requests logged and counted."""
    app: ASGIApp = Guard(api, access, public={"/health", *_page()})
    if access.origins:
        app = CORSMiddleware(
            app, list(access.origins), allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return Journal(app, paths, metrics.observe)


def _page() -> dict[str, Path]:
    files = {f"/{file.name}": file for file in _PAGE.glob("*") if file.suffix in _MEDIA_TYPES}
    return files | {"/": _PAGE / "index.html"}


def _asset(file: Path) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return Response(file.read_bytes(), 200, _PAGE_HEADERS, _MEDIA_TYPES[file.suffix])

    return endpoint


async def _explain(request: Request, cause: Exception) -> Response:
    match cause:
        case LlatheError():
            error = HttpError.of(cause)
        case HTTPException():
            error = HttpError(cause.status_code, f"{cause.detail}: see /openapi.json")
        case ClientDisconnect():
            error = HttpError(HUNG_UP, "the body was cut short")
        case _:
            error = HttpError(500, "the server failed, and its log says how")
    return error.response(request.scope["path"])
