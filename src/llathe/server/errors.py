"""HTTP errors in no particular dialect, and the interface by which a dialect formats them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse

from llathe.chat import ToolError
from llathe.errors import LlatheError, RequestError

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class HttpError(LlatheError):
    """A failure with its HTTP status. `field` is the field of the request that is at fault."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field

    @staticmethod
    def of(error: LlatheError) -> "HttpError":
        """`error` with a status: 400 if it is the request's fault, and 500 if the model's."""
        if isinstance(error, HttpError):
            return error
        return HttpError(400 if isinstance(error, RequestError) else 500, str(error))

    @property
    def kind(self) -> str:
        """The customary name of the status, for an error body's `type`."""
        return _KINDS.get(self.status, "invalid_request_error")


class ContextExceededError(HttpError):
    """A prompt is too long. Clients shorten a conversation when they recognize this error."""

    def __init__(self, field: str, tokens: int, context: int, counted_all: bool = True) -> None:
        count = f"{tokens} tokens" if counted_all else f"{tokens} or more tokens"
        message = f"{field}: {count} leave no room to answer in a context of {context}"
        super().__init__(400, message, field)
        self.tokens, self.context = tokens, context


class ErrorFormat(ABC):
    """How one dialect writes errors."""

    @abstractmethod
    def body(self, error: HttpError) -> dict[str, Any]:
        """The JSON body of an error response."""

    @abstractmethod
    def stream_event(self, error: HttpError) -> bytes:
        """The server-sent event that ends a stream which fails after it has begun."""

    def response(self, error: HttpError) -> JSONResponse:
        return JSONResponse(self.body(error), error.status, _HEADERS.get(error.status))


def invalid(field: str, message: str) -> HttpError:
    """A 400 about `field`, whose message starts with the field's name."""
    return HttpError(400, message if message.startswith(field) else f"{field}: {message}", field)


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Turn a RequestError into a 400 about `field`, whose name the layers below do not know."""
    try:
        yield
    except ToolError as error:
        raise invalid(error.field, str(error)) from None
    except RequestError as error:
        raise invalid(field, str(error)) from None
