import os
import signal
import sys
from pathlib import Path

import pytest

# The tests compile hundreds of kernels that no user needs. They are kept for the next run.
os.environ.setdefault("LLATHE_CACHE", str(Path(__file__).parent.parent / ".kernel_cache"))
# Without bytecode, each process that a test starts would first compile all of llathe.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would every process that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "exhaustive: runs only when -m names it, as it is slow")
    if "exhaustive" not in (chosen := config.option.markexpr):
        config.option.markexpr = f"({chosen}) and not exhaustive" if chosen else "not exhaustive"


@pytest.fixture(autouse=True)
def untimed_drafts(monkeypatch):
    """Drafts keep their first guesses at costs, so that the machine's load cannot change them."""
    monkeypatch.setattr("llathe.engine.speculation.estimates.Median.add", lambda *_: None)
    monkeypatch.setattr("llathe.engine.speculation.estimates.SURPRISE", float("inf"))
