"""The real hub client against a small hub on loopback.

The client reads its address and cache once, at import, so each user is a process of its own.
"""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.tiny import write_tiny_gguf
from support.tiny_folder import write_tiny_folder

COMMIT = "c" * 40
USER = """
import sys
from llathe.errors import ModelError
from llathe.models import open_checkpoint

sys.stderr.isatty = lambda: True
for source in sys.argv[2:]:
    try:
        checkpoint = open_checkpoint(source, progress=sys.argv[1] == "True")
        print(checkpoint.path.name, len(checkpoint.tensors))
    except ModelError as error:
        print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        match self.path.partition("?")[0].split("/")[1:]:
            case ["api", "models", "gated", _]:
                self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
            case ["api", "models", owner, name] if (self.server.root / owner / name).is_dir():
                root = self.server.root / owner / name
                names = [p.relative_to(root).as_posix() for p in root.rglob("*") if p.is_file()]
                info = {"id": f"{owner}/{name}", "siblings": [{"rfilename": n} for n in names]}
                self.reply(200, json.dumps(info).encode(), {})
            case [owner, name, "resolve", _, *file]:
                data = self.server.root.joinpath(owner, name, *file).read_bytes()
                if self.command == "GET":
                    self.server.downloads.append("/".join(file))
                tag = hashlib.sha256(data).hexdigest()
                self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{tag}"'})
            case _:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, root, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.home, self.requests, self.downloads = root, home, 0, []

    def open(self, *sources, progress=False, **variables):
        """One line for each source; what went to standard error is left in `errors`."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "no_proxy": "*"}
        environment |= {"HF_HOME": str(self.home), "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        command = [sys.executable, "-c", USER, str(progress), *sources]
        result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
        self.errors = result.stderr
        return result.stdout.splitlines()

    def cached(self, pattern):
        return next(self.home.rglob(pattern))


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    floats = write_tiny_folder(root / "us/floats", shards=2)
    for name in ("tokenizer.json", "vocab.json", "consolidated.safetensors", "pytorch_model.bin"):
        (floats / name).write_text(name)
    for name in ("quants/Q8_0", "single"):
        (root / "us" / name).mkdir(parents=True)
    for name in ("tiny-BF16", "tiny.f16", "tiny-Q4_K_M", "tiny-IQ4_NL", "mmproj-F16"):
        write_tiny_gguf(root / f"us/quants/{name}.gguf", metadata={"general.name": name})
    write_tiny_gguf(root / "us/quants/Q8_0/tiny-Q8_0.gguf", shard_tensors=11)
    write_tiny_gguf(root / "us/single/model.gguf")
    return root


@pytest.fixture
def hub(repositories, tmp_path):
    with Hub(repositories, tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_a_checkpoints_own_files_are_fetched_and_only_once(hub):
    assert hub.open("us/floats") == [f"{COMMIT} 21"]
    assert hub.errors == ""
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    expected = ["config.json", *shards, "model.safetensors.index.json", "tokenizer.json"]
    assert sorted(hub.downloads) == expected

    hub.requests = 0
    assert hub.open("us/floats") == [f"{COMMIT} 21"]
    assert hub.requests == 0


def test_an_interrupted_download_is_finished(hub):
    hub.open("us/floats")
    hub.cached("tokenizer.json").unlink()
    assert hub.open("us/floats") == [f"{COMMIT} 21"]
    assert hub.cached("tokenizer.json").read_text() == "tokenizer.json"


def test_a_type_picks_its_files(hub):
    lines = hub.open("us/quants:F16", "us/quants:q8_0", "us/quants", "us/single", progress=True)
    shards = [f"tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert lines == [
        f"{n} 21" for n in ("tiny.f16.gguf", shards[0], "tiny-Q4_K_M.gguf", "model.gguf")
    ]
    in_folder = [f"Q8_0/{name}" for name in shards]
    assert hub.downloads == ["tiny.f16.gguf", *in_folder, "tiny-Q4_K_M.gguf", "model.gguf"]
    assert "tiny.f16.gguf: 100%" in hub.errors


def test_offline_a_model_that_another_program_cached_opens(hub):
    hub.open("us/quants:F16")
    hub.cached("llathe-*").unlink()
    cached, absent = hub.open("us/quants:F16", "us/floats", HF_HUB_OFFLINE="1")
    assert cached == "tiny.f16.gguf 21"
    assert "fetching it from the hub failed" in absent


def test_mistakes_are_explained(hub):
    lines = hub.open("models/smol", "gated/model", "us/quants:Q4_NL", "us/floats:Q4_0")
    assert "is not a file or folder here, nor a repository on the hub" in lines[0]
    assert "accept its terms" in lines[1]
    assert lines[2].endswith("one of BF16, IQ4_NL, Q4_K_M, Q8_0, f16")
    assert "has no GGUF files" in lines[3]
    assert not hub.downloads


def test_the_template_for_tools_is_fetched(hub):
    folder = write_tiny_folder(hub.root / "us/tools")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    hub.open("us/tools")
    assert hub.cached("tool_use.jinja").read_text() == "{{ tools }}"
