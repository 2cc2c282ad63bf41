"""A dialect is one API: a set of routes with their handlers, and the format of their errors."""

from collections.abc import Callable
from functools import cached_property
from inspect import signature
from typing import Any, TypeVar

from llathe.frozen import Frozen
from llathe.server.bodies import Body, Json
from llathe.server.description import Capability
from llathe.server.errors import ErrorFormat
from llathe.server.reply import Reply

Handler = TypeVar("Handler", bound=Callable[..., Any])


class Route(Frozen):
    """A dialect's handler for one method and path. `documented` routes are in /openapi.json.

    `task` is what its model must be able to do. Dialects may share a POST path. Then a body goes to
    the first route whose `claims` accepts it, and the last route, which has no `claims`, takes the
    rest.
    """

    dialect: "Dialect"
    method: str
    path: str
    handler: Callable[..., Any]
    documented: bool
    task: Capability | None = None
    claims: Callable[[Json], bool] | None = None

    @cached_property
    def body(self) -> type[Body]:
        """The class of the request's body, from the handler's signature."""
        body: type[Body] = signature(self.handler).parameters["body"].annotation
        return body

    @cached_property
    def takes_model(self) -> bool:
        return "served" in signature(self.handler).parameters

    @cached_property
    def queues(self) -> bool:
        """Whether the handler gives the engine work, and so counts against the queue's limit."""
        return signature(self.handler).return_annotation is Reply


class Dialect:
    """One API: its routes, which `get` and `post` register, and the format of their errors.

    A GET handler is a coroutine that takes the service and the request. A POST handler takes the
    `served` model and the `body`, and runs on a thread of its own. Both return JSON or a response,
    and the second may return a Reply. Paths after the first are aliases. The dialect also words the
    errors for unknown paths that start with one of `prefixes`.
    """

    def __init__(self, name: str, errors: ErrorFormat, prefixes: tuple[str, ...] = ()) -> None:
        self.name, self.errors, self.prefixes = name, errors, prefixes
        self.routes: list[Route] = []

    def get(self, *paths: str, documented: bool = True) -> Callable[[Handler], Handler]:
        return self._register("GET", paths, documented)

    def post(
        self,
        *paths: str,
        task: Capability | None = None,
        claims: Callable[[Json], bool] | None = None,
    ) -> Callable[[Handler], Handler]:
        return self._register("POST", paths, True, task=task, claims=claims)

    def _register(
        self, method: str, paths: tuple[str, ...], documented: bool, **choice: Any
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            for path in paths:
                listed = documented and path == paths[0]
                self.routes.append(Route(self, method, path, handler, listed, **choice))
            return handler

        return add
