"""tabby-agent, the language server inside Tabby's editor plug-ins, against a real server."""

import os
import shutil

import pytest
from support.lsp import editing
from support.oracles import absent
from support.scripted import write_scripted_gguf
from support.server import serve, wait_for

pytestmark = pytest.mark.oracle

# The line break and indentation before the cursor are healed.
SCRIPT = {"<|fim_middle|>": ["\n    if n < 2:", "\n        return n", "\ndef", " unwanted():"]}
CONFIG = """
server = {{ endpoint = "{url}", token = "{key}" }}
anonymousUsageTracking = {{ disable = true }}
"""
URI = "file:///project/fib.py"


@pytest.fixture(scope="module")
def program():
    return shutil.which("tabby-agent") or absent("tabby-agent, from npm, is not on PATH")


@pytest.fixture(scope="module")
def server(program, tmp_path_factory):
    model = write_scripted_gguf(tmp_path_factory.mktemp("tabby") / "scripted.gguf", SCRIPT)
    with serve(model, "--api-key", "sesame") as server:
        yield server


@pytest.fixture
def connect(program, server, tmp_path):
    def connect(key):
        config = tmp_path / ".tabby-client" / "agent" / "config.toml"
        config.parent.mkdir(parents=True)
        config.write_text(CONFIG.format(url=server.url, key=key))
        environment = {"PATH": os.environ["PATH"], "HOME": tmp_path, "USERPROFILE": tmp_path}
        return editing([program, "--lsp", "--stdio"], environment)

    return connect


def suggestions(editor, newline="\n"):
    text = newline.join(["def fib(n):", "    ", "    return fib(n - 1) + fib(n - 2)", ""])
    document = {"uri": URI, "languageId": "python", "version": 1, "text": text}
    editor.notify("textDocument/didOpen", textDocument=document)
    cursor = {"line": 1, "character": 4}
    found = editor.request("textDocument/completion", textDocument={"uri": URI}, position=cursor)
    return [item["textEdit"]["newText"] for item in found["items"]]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_completion_reaches_the_editor_and_ends_at_a_stop_word(connect, newline):
    with connect("sesame") as editor:
        assert suggestions(editor, newline) == [f"if n < 2:{newline}        return n"]
        assert not editor.notices


def test_the_agent_reads_the_setting_that_turns_its_telemetry_off(connect, server):
    seen = len(server.log)
    with connect("sesame") as editor:
        suggestions(editor)
        wait_for(lambda: any("/v1/completions 200" in line for line in server.log[seen:]))
    assert any("/v1beta/server_setting 200" in line for line in server.log[seen:])


def test_a_wrong_key_shows_as_unauthorized(connect):
    with connect("barley") as editor:
        assert suggestions(editor) == []
        assert "unauthorized" in editor.notices[0]["message"]
