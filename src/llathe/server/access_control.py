"""Middleware that checks API keys, and the Host and Origin headers."""

import hmac
from collections.abc import Callable, Collection
from hashlib import sha256
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from llathe.frozen import Frozen
from llathe.server.errors import HttpError


class AccessPolicy(Frozen):
    """Who may use the server.

    `keys` are API keys, of which a client needs one if there are any. `origins` are other sites
    whose pages may call, or "*". `hosts` are the names that the server answers to besides localhost
    and addresses, or None for any name.
    """

    keys: Collection[str] = ()
    origins: Collection[str] = ()
    hosts: Collection[str] | None = ()


class AccessControlMiddleware:
    """Answers 401 or 403 to requests that `access` forbids. The `public` paths need no key."""

    def __init__(
        self,
        app: ASGIApp,
        access: AccessPolicy,
        public: Collection[str],
        refuse: Callable[[Scope, HttpError], Response],
    ) -> None:
        self._app, self._access, self._public = app, access, public
        self._refuse = refuse
        # Digests are all of one length, so a comparison does not give away the key's.
        self._digests = [sha256(key.encode()).digest() for key in access.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        scope["access_record"].key = key = self._key_number(headers)
        if not self._host_allowed(headers.get("host", "localhost")):
            error = HttpError(403, "the Host header is not this server's name: see --allow-host")
        elif not self._origin_allowed(headers):
            error = HttpError(403, "the Origin is another site's: see --cors-origins")
        elif self._digests and path not in self._public and not key:
            error = HttpError(401, "the API key is missing or wrong")
        else:
            await self._app(scope, receive, send)
            return
        await self._refuse(scope, error)(scope, receive, send)

    def _host_allowed(self, host: str) -> bool:
        """Stops DNS rebinding, by which a site points its own name at this machine."""
        if self._access.hosts is None:
            return True
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name == "localhost" or name in self._access.hosts or bool(ip_address(name))
        except ValueError:
            return False

    def _origin_allowed(self, headers: Headers) -> bool:
        """Stops cross-site request forgery: any page can post a form here with no preflight."""
        origin, origins = headers.get("origin"), self._access.origins
        if origin is None or origin in origins or "*" in origins:
            return True
        # Behind a proxy that rewrites Host, only the browser can tell.
        same = headers.get("sec-fetch-site") == "same-origin"
        return same or origin.partition("://")[2] == headers.get("host")

    def _key_number(self, headers: Headers) -> int:
        """Which of the keys the client has given, counted from 1, or 0 if none."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [sha256(key.encode("latin-1")).digest() for key in given]
        matches = [any(hmac.compare_digest(x, known) for x in digests) for known in self._digests]
        return matches.index(True) + 1 if any(matches) else 0
