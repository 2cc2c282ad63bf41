"""A failure's status, and its body in each dialect."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse

from llathe.chat import ToolError
from llathe.errors import LlatheError, RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_OPENAI_PATHS = ("/v1", "/chat/")
"""Tabby's errors have no body, so its routes use OpenAI's."""


class HttpError(LlatheError):
    """`field` is the part of the request that is at fault."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field

    @staticmethod
    def of(error: LlatheError) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        return HttpError(400 if isinstance(error, RequestError) else 500, str(error))

    def openai(self) -> dict[str, Any]:
        return {"message": str(self), "type": self._type, "param": self.field, "code": None}

    def llamacpp(self) -> dict[str, Any]:
        return {"code": self.status, "message": str(self), "type": self._type}

    def response(self, path: str) -> JSONResponse:
        error = self.openai() if path.startswith(_OPENAI_PATHS) else self.llamacpp()
        return JSONResponse({"error": error}, self.status, _HEADERS.get(self.status))

    def last_event(self, path: str) -> dict[str, Any]:
        """For a stream that has begun."""
        if path.startswith(_OPENAI_PATHS):
            return {"error": self.openai()}
        # Tabby, with this server as its back end, cannot read an event without the last two.
        return {"error": self.llamacpp(), "content": "", "stop": True}

    @property
    def _type(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error")


class ContextExceededError(HttpError):
    """Clients shorten a conversation when they recognize this error."""

    def __init__(self, field: str, tokens: int, context: int, counted_all: bool = True) -> None:
        count = f"{tokens} tokens" if counted_all else f"{tokens} or more tokens"
        message = f"{field}: {count} leave no room to answer in a context of {context}"
        super().__init__(400, message, field)
        self._sizes = {"n_prompt_tokens": tokens, "n_ctx": context}

    def openai(self) -> dict[str, Any]:
        return super().openai() | {"code": "context_length_exceeded"} | self._sizes

    def llamacpp(self) -> dict[str, Any]:
        return super().llamacpp() | {"type": "exceed_context_size_error"} | self._sizes


def invalid(field: str, message: str) -> HttpError:
    return HttpError(400, message if message.startswith(field) else f"{field}: {message}", field)


@contextmanager
def blame(field: str) -> Iterator[None]:
    """The layers below do not know what a request's fields are called."""
    try:
        yield
    except ToolError as error:
        raise invalid(error.field, str(error)) from None
    except RequestError as error:
        raise invalid(field, str(error)) from None
