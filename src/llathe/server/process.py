"""Runs the application under uvicorn: the listening socket, logging and graceful shutdown."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from llathe.errors import RequestError
from llathe.server import request_limits

LINGER_SECONDS = 3
"""At shutdown, how long clients have to read once the last answer has been computed."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none sends into one that is closing."""
SWITCH_SECONDS = 0.0005
"""The engine needs the interpreter between steps, and would wait 5 ms behind a long prompt."""


def listen(host: str, port: int) -> socket.socket:
    """Bind the socket. Clients that connect before `serve` is called wait in its backlog."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise RequestError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def tune_interpreter() -> None:
    """Keep the GIL and the garbage collector from delaying steps. Call it after loading."""
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # Or each full collection would stop the engine to walk the vocabulary.


def serve(app: ASGIApp, load: Callable[[], int], listener: socket.socket, banner: str) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until `load`, the unfinished answers, is zero."""
    config = uvicorn.Config(
        app,
        # httptools buffers headers without limit, and drops the body of a request that offers h2c.
        http="h11",
        h11_max_incomplete_event_size=request_limits.HEADER_BYTES,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("llathe").setLevel(logging.INFO)
    # uvicorn raises the signal again when it has finished, and that is no failure.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print(banner, file=sys.stderr, flush=True)
    _Server(config, load).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, load: Callable[[], int]) -> None:
        super().__init__(config)
        self._load = load

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_stalled())
        await super().shutdown(sockets)
        dropping.cancel()
        await self._drop_all()  # After a second Ctrl-C, some are left.

    async def _drop_stalled(self) -> None:
        """Close the connections that outlast the work, which would otherwise block shutdown."""
        busy = time.monotonic()
        while time.monotonic() < busy + LINGER_SECONDS and not self.force_exit:
            await asyncio.sleep(0.1)
            busy = time.monotonic() if self._load() else busy
        await self._drop_all()

    async def _drop_all(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks)
