"""Reads requests in OpenAI's batch format: a JSON object on each line."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from llathe.errors import RequestError
from llathe.frozen import Frozen

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank")

CustomId = str | int


class BatchRequest(Frozen):
    """A POST of the JSON `body` to `url`. `digest` changes with either, but not with spacing or
    with the order of keys.
    """

    line: int
    custom_id: CustomId
    url: str
    body: bytes
    digest: str


def index_requests(path: Path) -> dict[CustomId, str]:
    """Check the whole file, and return each request's digest by its `custom_id`."""
    digests: dict[CustomId, str] = {}
    for request in _read(path):
        if (name := request.custom_id) in digests:
            first = next(other.line for other in _read(path) if other.custom_id == name)
            raise RequestError(
                f"{path}, lines {first} and {request.line}: both have the custom_id {name!r:.60}"
            )
        digests[name] = request.digest
    if not digests:
        raise RequestError(f"{path} has no requests")
    return digests


def reread_requests(path: Path, digests: Mapping[CustomId, str]) -> Iterator[BatchRequest]:
    """The requests again, each once, as long as they are those that were indexed."""
    unread = dict(digests)
    for request in _read(path):
        if unread.pop(request.custom_id, None) != request.digest:
            raise RequestError(f"{path} has changed at line {request.line} since it was checked")
        yield request
    if unread:
        raise RequestError(f"{path} has lost lines since it was checked")


def _read(path: Path) -> Iterator[BatchRequest]:
    """The requests in UTF-8, UTF-16 or UTF-32, a line at a time."""
    if path.exists() and not path.is_file():
        raise RequestError(f"{path} must be a regular file, as it is read twice")
    try:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        # A byte that is wrong then fails in its own line, and not in the block that was read ahead.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                try:
                    if text := line.lstrip("\N{BYTE ORDER MARK}").strip():  # Files get joined.
                        yield _request(number, text)
                except (ValueError, RecursionError) as error:
                    raise RequestError(f"{path}, line {number}: {_reason(error)}") from None
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not valid {encoding.upper()}") from None
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None


def digest_of(value: object) -> str:
    """A short hash of a JSON value. Results store it, so it may change only with their version."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _request(number: int, text: str) -> BatchRequest:
    if not isinstance(given := json.loads(text.encode()), dict):
        raise ValueError(f"each line must be one JSON object, not {text!r:.60}")
    name, url, body = map(given.get, ("custom_id", "url", "body"))
    if isinstance(name, bool) or not isinstance(name, CustomId):
        raise ValueError(f"custom_id must be a string or a whole number, not {name!r:.60}")
    if str(method := given.get("method", "POST")).upper() != "POST":
        raise ValueError(f"method must be POST, not {method!r:.60}")
    if (route := url if url in URLS else f"/v1{url}") not in URLS:  # Azure leaves out the /v1.
        raise ValueError(f"url must be one of {', '.join(URLS)}, not {url!r:.60}")
    if not isinstance(body, dict):
        raise ValueError(f"body must be an object, not {body!r:.60}")
    whole = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    return BatchRequest(number, name, route, json.dumps(whole).encode(), digest_of([route, whole]))


def _reason(error: Exception) -> str:
    match error:
        case UnicodeError():
            return "it is not valid UTF-8: if it is in Windows-1252 or the like, save it as UTF-8"
        case json.JSONDecodeError():
            return f"each line must be one JSON object: {error.msg}, at column {error.colno}"
        case RecursionError():
            return "it is nested too deeply"
    return str(error)
