"""`llathe run` on a pseudo-terminal."""

import os
import select
import subprocess
import sys

import pytest
from support.tiny import BOS, EOS, write_tiny_gguf

import llathe

pty = pytest.importorskip("pty", reason="needs a pseudo-terminal")
readline = pytest.importorskip("readline", reason="needs line editing")

# Ctrl-C needs a controlling terminal, and a background job inherits an ignored SIGINT.
START = """
import fcntl, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
from llathe.cli.main import main
sys.exit(main())
"""
WORD = "root ::= [a-z]{12}"
ENDLESS = "-l", f"{BOS}-inf", "-l", f"{EOS}-inf"
UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"


class Terminal:
    def __init__(self, arguments):
        self.screen, far_end = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", START, "run", *arguments],
            **dict.fromkeys(["stdin", "stdout", "stderr"], far_end),
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "PYTHONUTF8": "1"},
        )
        os.close(far_end)

    def type(self, keys, until="\n> "):
        """What appears from now until `until`."""
        os.write(self.screen, keys.encode())
        shown = b""
        while until.encode() not in shown.replace(b"\x1b[?2004h", b""):
            assert select.select([self.screen], [], [], 60)[0], shown
            shown += os.read(self.screen, 4096)
        return shown.decode(errors="replace")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("conversation") / "tiny.gguf")


@pytest.fixture
def start(path):
    terminals = []

    def start(*arguments):
        terminals.append(Terminal([str(path), "-t", "1", "-s", "1", *arguments]))
        assert "Ctrl-D leaves" in terminals[-1].type("")
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.screen)


def test_lines_are_edited_recalled_joined_and_remembered(start, path):
    terminal = start("--grammar", WORD, "--temp", "0")
    history = []
    with llathe.load(path, threads=1) as model:

        def check(keys, message):
            history.append({"role": "user", "content": message})
            reply = model.chat(history, grammar=WORD, temperature=0)
            history.append({"role": "assistant", "content": reply.text})
            assert f"{reply.text}\r\nprompt {reply.prompt_tokens} tokens" in terminal.type(keys)

        check(f"hllo{LEFT * 3}e\r", "hello")
        check(f"{UP} again\r", "hello again")
        assert "remembered: 1" in terminal.type("/undo\r")
        del history[2:]
        terminal.type("one\\\r", until=". ")
        check("two\r", "one\ntwo")
        assert "remembered: 0" in terminal.type("/clear\r")
        history.clear()
        if "GNU" in readline.__doc__:
            check("\x1b[200~a\r\tb\x1b[201~\r", "a\n\tb")
    terminal.type("/exit\r", until="\n")
    assert terminal.process.wait(60) == 0


def test_ctrl_c_stops_the_answer_and_ctrl_d_the_program(start):
    terminal = start("--grammar", 'root ::= "\\x1b[2J!" "ab"+', *ENDLESS, "-c", "1000000")
    for _ in range(2):
        assert "\x1b[2J" not in terminal.type("go\r", until="[2J!abab")
        assert "Traceback" not in terminal.type(CTRL_C)
    assert "remembered: 1" in terminal.type("/undo\r")
    terminal.type(CTRL_D, until="\n")
    assert terminal.process.wait(60) == 0


def test_a_full_context_is_explained_and_can_be_cleared(start):
    terminal = start("--grammar", "root ::= [a-z]+", *ENDLESS, "-c", "40")
    assert "40 tokens is full. Send less" in terminal.type("x" * 50 + "\r")
    assert "context 40 of 40\r\nThe context of 40 tokens is full. /undo" in terminal.type("hi\r")
    assert "/clear makes room" in terminal.type("more\r")
    terminal.type("/clear\r")
    assert "decode" in terminal.type("more\r")
