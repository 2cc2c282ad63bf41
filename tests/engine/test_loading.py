import io
import re
import sys
import threading
import time

import pytest
from support.server import wait_for
from support.tiny import write_tiny_gguf

import llathe
from llathe.backends.cpu import program
from llathe.engine import loading


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_load_counts_to_the_end_and_erases_its_line(monkeypatch, tmp_path):
    def slow_pack(*arguments, pack=program.pack_tensors):
        pack(*arguments)
        wait_for(lambda: re.search(r"llathe: loading 0 MiB: (9\d|100)%", terminal.getvalue()))

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(loading, "QUIET_SECONDS", 0)
    monkeypatch.setattr(program, "pack_tensors", slow_pack)
    llathe.load(write_tiny_gguf(tmp_path / "tiny.gguf"), progress=True).close()
    *_, line, blanks, rest = terminal.getvalue().split("\r")
    assert (blanks, rest) == (" " * len(line), "")


@pytest.mark.parametrize(
    ("stream", "wanted", "quiet"),
    [(Terminal, True, 600), (Terminal, False, 0), (io.StringIO, True, 0)],
)
def test_nothing_is_shown_early_unasked_or_off_a_terminal(monkeypatch, stream, wanted, quiet):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(loading, "QUIET_SECONDS", quiet)
    with loading.loading_progress(10, wanted=wanted) as advance:
        advance(5)
        time.sleep(0.05)
    assert not sys.stderr.getvalue()


def test_an_interrupted_load_erases_its_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(loading, "QUIET_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt), loading.status_line("busy", wanted=True):
        wait_for(terminal.getvalue)
        raise KeyboardInterrupt
    assert terminal.getvalue() == f"\rllathe: busy\r{' ' * 12}\r"
    assert "llathe progress" not in [thread.name for thread in threading.enumerate()]
