"""Connects this process to a Ray cluster: the one at an address, or else one of its own."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from llathe.backends.cpu.threads import default_threads
from llathe.errors import LlatheError, require_extra

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def connect(address: str | None, least_cores: int) -> Iterator[list[int]]:
    """Connect to Ray for the length of the block, and yield each node's number of cores.

    With no `address`, this starts a local cluster of at least `least_cores`.
    """
    if not address:
        # Whoever can call Ray can run code as this user. It reads these when it is imported.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Its nodes keep to loopback.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    require_extra("ray", "ray.serve", "--replicas")
    import ray

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        if address:
            ray.init(address, **_QUIET)
        else:
            # With no dashboard, all that this server does is gather usage statistics. It asks
            # the clouds' metadata addresses even when they are off, and no setting stops it.
            with patch("ray._private.node.Node.start_api_server"):
                cores = max(least_cores, default_threads()[0])
                ray.init("local", num_cpus=cores, include_dashboard=False, **_QUIET)
    except Exception as error:  # Ray raises many kinds, and this very class too.
        attempt = f"join Ray at {address}" if address else "start Ray"
        raise LlatheError(f"cannot {attempt}: {error}") from None
    try:
        yield [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    finally:
        ray.shutdown()
