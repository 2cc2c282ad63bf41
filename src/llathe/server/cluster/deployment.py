"""Keeps replicas on the cluster for as long as the front runs."""

import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ray import serve
from ray.serve.config import RequestRouterConfig

from llathe.errors import ModelError, RequestError
from llathe.server.cluster.front import Front
from llathe.server.cluster.replica import Replica
from llathe.server.loading import Recipe

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


@contextmanager
def deploy(
    recipe: Recipe, replicas: int, nodes: list[int], port: int, say: Callable[[str], object]
) -> Iterator[Front]:
    """Replicas outlive a front that is killed, until one on the same `port` replaces them."""
    threads = _share_cores(nodes, replicas, recipe.settings["threads"])
    recipe = replace(
        recipe,
        model=_absolute(recipe.model),
        chat_model=recipe.chat_model and _absolute(recipe.chat_model),
        settings=recipe.settings | {"threads": threads, "progress": False},
    )
    deployment = serve.deployment(
        num_replicas=replicas,
        ray_actor_options={"num_cpus": threads},
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER),
        max_ongoing_requests=1 << 16,  # A replica has a queue of its own, and refuses for itself.
        max_queued_requests=recipe.queue,
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": False},
    )(Replica)
    name = f"llathe-{socket.gethostname()}-{port}"
    serve.start(proxy_location="Disabled")
    try:
        with _plain_errors(name):
            handle = serve.run(deployment.bind(recipe), name=name, route_prefix=None)
        surveys = handle.broadcast("survey").results()
        for survey in surveys:
            for note in survey.notes:
                say(f"replica {survey.replica}: {note}")
        yield Front(handle, surveys[0].paths)
    finally:
        serve.delete(name)


def _share_cores(nodes: list[int], replicas: int, threads: int | None) -> int:
    """The `threads` for each replica, or else the most with which they all fit."""
    for share in [threads] if threads else range(max(nodes), 0, -1):
        if sum(cores // share for cores in nodes) >= replicas:
            return share
    raise RequestError(
        f"--replicas {replicas} with -t {threads or 1} does not fit: the nodes have {nodes} cores"
    )


def _absolute(source: str) -> str:
    """A replica has another working folder."""
    return str(Path(source).absolute()) if Path(source).exists() else source


@contextmanager
def _plain_errors(name: str) -> Iterator[None]:
    """Of a replica that cannot start, Ray keeps only the text of the traceback."""
    try:
        yield
    except RuntimeError:
        (status,) = serve.status().applications[name].deployments.values()
        ours = re.search(r"^llathe\.errors\.\w+: (.*)", status.message, re.MULTILINE)
        raise ModelError(f"a replica cannot start: {ours[1] if ours else status.message}") from None
