"""`llathe serve --replicas` on real Ray nodes, in a namespace that has only loopback."""

import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from support.namespace import namespace
from support.oracles import require_modules
from support.server import PATIENCE, PROGRAM, Answer, launch, serve, wait_for
from support.tiny import write_tiny_gguf

from llathe.server.cluster.affinity import MAX_RUNNING_PER_KEY

pytestmark = pytest.mark.release

HEAD = "127.0.0.1:6379"
TWO_NODES = """
import signal
from ray.cluster_utils import Cluster

cluster = Cluster()
cluster.add_node(num_cpus=1, include_dashboard=False, gcs_server_port=6379, no_monitor=True)
cluster.add_node(num_cpus=1)
print("ready", flush=True)
signal.pause()
"""
FREE_CORES = f"import ray; ray.init({HEAD!r}); print(ray.available_resources().get('CPU', 0))"
LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"
SEEDED = {"seed": 7, "temperature": 1.2, "max_tokens": 24, "ignore_eos": True}
ENDLESS = {"prompt": "a", "ignore_eos": True}
VARYING = {"id", "created", "created_at", "timings", "prompt_tokens_details"}


class Sealed:
    """Commands for a namespace, in which Ray has no reason to call out."""

    def __init__(self, inside, folder):
        self.inside = inside
        # Without this file, Ray asks the clouds' metadata addresses even with its statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        self._settings = [f"HOME={folder}", f"RAY_TMPDIR={folder}", "RAY_USAGE_STATS_ENABLED=0"]
        # And it reports that they are off.
        self._settings += ["RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9"]
        self._settings += [f"RAY_AUTH_TOKEN={secrets.token_hex()}"]

    def command(self, *words):
        return self.inside.command(*self._settings, *words)

    def python(self, code):
        return self.command(LOOPBACK, sys.executable, "-c", code)

    def serve(self, *arguments):
        return self.command(LOOPBACK, *PROGRAM, "serve", *arguments, "--ray-address", HEAD)


@contextmanager
def sealed():
    require_modules("ray")
    # pytest's folders have names too long for Ray's sockets.
    with TemporaryDirectory() as folder, namespace() as inside:
        yield Sealed(inside, folder)
        assert inside.attempts_to_leave() == 0


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("cluster") / "tiny.gguf", context=1 << 18)


@pytest.fixture(scope="module")
def cluster():
    """Two nodes of one core each."""
    with ExitStack() as later, sealed() as ray:
        nodes = later.enter_context(subprocess.Popen(ray.python(TWO_NODES), stdout=subprocess.PIPE))
        assert b"ready\n" in nodes.stdout
        yield ray


@pytest.fixture(scope="module")
def front(cluster, tiny):
    with launch(
        cluster.serve(tiny, "--replicas", 2, "--no-warmup"), new_socket=cluster.inside.socket
    ) as server:
        yield server


def steady(value):
    """Without what differs from one request to the next."""
    if isinstance(value, dict):
        return {key: steady(item) for key, item in value.items() if key not in VARYING}
    return list(map(steady, value)) if isinstance(value, list) else value


def busy(server):
    return [slot for slot in server.get("/slots").json if slot["is_processing"]]


def replicas(server):
    return {slot["replica"] for slot in server.get("/slots").json}


def stop(server):
    """SIGTERM for llathe, whose process is the only child of nsenter's."""
    psutil.Process(server.process.pid).children()[0].terminate()


def test_each_node_has_a_replica_that_reserves_its_core(cluster, front):
    assert subprocess.check_output(cluster.python(FREE_CORES)) == b"0\n"
    assert len({replica.ppid() for replica in cluster.inside.processes("ray::ServeReplica")}) == 2


def test_answers_equal_the_single_process_s(front, tiny):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    posts = [
        (path, body | SEEDED | {"stream": stream})
        for path, body in (
            ("/v1/completions", {"prompt": ["Once", "upon"], "logprobs": 2, "n": 2}),
            ("/v1/chat/completions", chat),
            ("/completion", {"prompt": "a time", "n_probs": 1}),
            ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
        )
        for stream in (False, True)
    ]
    posts += [("/v1/completions", {"segments": {"prefix": "def"}, "seed": 1})]
    posts += [("/tokenize", {"content": "é"}), ("/v1/completions", b"{"), ("/slots", {})]
    gets = ["/", "/health", "/v1/models", "/props", "/openapi.json", "/infill", "/nothing"]

    def outcome(answer):
        match kind := answer.headers.get_content_type():
            case "text/event-stream":  # The order among a request's answers is not fixed.
                return kind, sorted(map(str, steady(answer.events)))
            case "application/json":
                return answer.status, steady(answer.json)
        return answer.status, kind, answer.data

    with serve(tiny, "--no-warmup") as single:
        for path, body in posts:
            assert outcome(front.post(path, body)) == outcome(single.post(path, body))
        for path in gets:
            assert outcome(front.get(path)) == outcome(single.get(path))
    assert front.get("/v1/models", {"Origin": "https://site.test"}).status == 403
    assert any("| replica " in line and "decode 24 tokens" in line for line in front.log)


def test_a_prefix_returns_to_its_replica_and_prefixes_are_spread(front):
    start = len(front.log)
    for ending in "ab":
        for number in range(32):
            body = {"prompt": f"{number:x<300}{ending}", "max_tokens": 1}
            cached = front.post("/completion", body).json["timings"]["cache_n"]
            assert (cached >= 300) == (ending == "b")
    assert all(any(name in line for line in front.log[start:]) for name in replicas(front))


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"prompt": [1] * 200_000}])
def test_hanging_up_frees_the_work(front, fields):
    cancelled = front.metric("llathe:cancelled_answers_total")
    with closing(front.send("POST", "/completion", ENDLESS | fields)) as connection:
        wait_for(lambda: busy(front))
        if "stream" in fields:
            assert connection.getresponse().readline().startswith(b"data: ")
    wait_for(lambda: not busy(front))
    assert front.metric("llathe:cancelled_answers_total") == cancelled + 1


def test_a_crowd_with_one_prefix_reaches_both_replicas(front):
    with ExitStack() as crowd:
        for count in range(1, 4 * MAX_RUNNING_PER_KEY + 30):
            crowd.enter_context(closing(front.send("POST", "/completion", ENDLESS)))
            wait_for(lambda count=count: len(busy(front)) == count)
            if len({slot["replica"] for slot in busy(front)}) == 2:
                break
        assert MAX_RUNNING_PER_KEY < count < 4 * MAX_RUNNING_PER_KEY + 29
    wait_for(lambda: not busy(front))


def test_after_a_replica_is_killed_new_requests_succeed_and_it_is_replaced(cluster, front):
    def ask(number):
        return front.post("/completion", {"prompt": str(number)} | SEEDED).json["content"]

    before, expected = replicas(front), list(map(ask, range(16)))
    whole = front.send("POST", "/completion", ENDLESS)
    streamed = front.send("POST", "/completion", ENDLESS | {"stream": True})
    with closing(whole), closing(streamed):
        stream = streamed.getresponse()
        wait_for(lambda: len(busy(front)) == 2)
        (name,) = {slot["replica"] for slot in busy(front)}
        (victim,) = [
            process
            for process in cluster.inside.processes("ray::ServeReplica")
            if any(name in file.path for file in process.open_files())  # Its log.
        ]
        victim.kill()
        with ThreadPoolExecutor(4) as clients:
            assert list(clients.map(ask, range(16))) == expected
        assert whole.getresponse().status == 503
        assert Answer(200, stream.headers, stream.read()).events[-1]["error"]["code"] == 503
    wait_for(lambda: len(replicas(front) - {name}) == 2)
    assert len(replicas(front) & before) == 1
    assert not any("Traceback" in line for line in front.log)


def test_sigterm_finishes_the_requests_and_gives_the_cores_back(cluster, front):
    body = ENDLESS | {"max_tokens": 1200, "stream": True}
    with closing(front.send("POST", "/completion", body)) as connection:
        response = connection.getresponse()
        stop(front)
        assert b'"tokens_predicted":1200' in response.read()
    assert front.process.wait(PATIENCE) == 0
    wait_for(lambda: not cluster.inside.processes("ray::ServeReplica"))


@pytest.mark.parametrize(
    ("count", "cause"), [(3, "the nodes have [1, 1] cores"), (1, "no file or folder absent.gguf")]
)
def test_a_mistake_is_one_message(cluster, count, cause):
    command = cluster.serve("absent.gguf", "--replicas", count, "--port", 0)
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    assert cause in done.stderr


def test_with_no_address_ray_is_private_and_ends_with_the_server(tiny):
    with sealed() as ray:
        command = ray.command(*PROGRAM, "serve", tiny, "--replicas", 2, "--no-warmup")
        with launch(command, new_socket=ray.inside.socket) as server:
            assert server.post("/completion", {"prompt": "a"} | SEEDED).status == 200
            assert len(replicas(server)) == 2
            assert not ray.inside.processes("dashboard.py")  # It is what gathers the statistics.
            for line in subprocess.check_output(ray.command("ss", "-Hltnp")).splitlines():
                assert b"127.0.0.1" in line or b"ray::ServeRepli" in line
            for replica in ray.inside.processes("ray::ServeReplica"):
                assert replica.parent().environ()["RAY_AUTH_MODE"] == "token"
            stop(server)
            assert server.process.wait(PATIENCE) == 0
            wait_for(lambda: not ray.inside.processes("ray::") + ray.inside.processes("gcs_server"))
