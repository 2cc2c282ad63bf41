import pytest
from support.library import write_librarian_gguf
from support.scripted import write_scripted_gguf
from support.server import serve
from support.tiny import write_tiny_gguf

CALL = '{"name": "add", "arguments": {"a": 1}}'
SCRIPT = {
    "<|fim_middle|>": ["one()", "\n    two()", "\n  three()", "\ndef", " four"],
    "!": ["Hel", "lo é"],
    "?": ["<think>", "Hmm", "</think>", "Yes"],
    "=": ["<tool_call>", CALL, "</tool_call>"],
    "^": ["up", "<|im_start|>", "down"],
    "~": ["tick\n", "tock\n", "tick\n"],
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Random weights, and a context that takes long enough to fill that an answer seems endless."""
    return write_tiny_gguf(tmp_path_factory.mktemp("server") / "tiny.gguf", context=1 << 18)


@pytest.fixture(scope="session")
def script(tmp_path_factory):
    return write_scripted_gguf(tmp_path_factory.mktemp("server") / "scripted.gguf", SCRIPT)


@pytest.fixture(scope="session")
def server(tiny):
    with serve(tiny, "--cache-ram", 1) as running:
        yield running


@pytest.fixture(scope="session")
def scripted(script):
    with serve(script) as running:
        yield running


@pytest.fixture(scope="session")
def librarian(tmp_path_factory):
    path = write_librarian_gguf(tmp_path_factory.mktemp("server") / "librarian.gguf")
    with serve(path, "--alias", "town/librarian", "--no-warmup") as running:
        yield running
