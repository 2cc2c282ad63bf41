"""What a model asks of the machine: memory while it loads, and threads while it works or waits."""

import subprocess
import sys
import threading
import time

import pytest
from support.tiny import write_tiny_gguf

import llathe
from llathe.text import Tokenizer

SEEDED = {"max_tokens": 8, "seed": 3, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("footprint") / "tiny.gguf")


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)


def test_importing_prints_nothing_and_starts_no_thread():
    done = python("from llathe import *; import threading; print(threading.active_count())")
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_never_holds_the_weights_twice(tmp_path):
    """Nearly all of them are tied embeddings. The small model brings in the compiler first."""
    small, large = (
        write_tiny_gguf(tmp_path / f"{rows}.gguf", type="F16", width=256, tied=True, padding=rows)
        for rows in (0, 2**17)
    )
    code = """if True:
        import llathe, pathlib, sys
        for path in sys.argv[1:]:
            llathe.load(path, threads=2).close()
            print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    """
    before, after = map(int, python(code, small, large).stdout.split())
    assert 0.5 < 1024 * (after - before) / large.stat().st_size < 1.5


def test_idle_threads_sleep(path):
    with llathe.load(path, threads=2) as model:
        model.generate("a", **SEEDED)
        start = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - start < 0.05


def test_no_step_waits_for_a_thread_that_never_gets_a_core(path, monkeypatch):
    with llathe.load(path, threads=1) as model:
        expected = model.generate("a" * 40, **SEEDED).logprobs
    run, absent = threading.Thread.run, []

    def run_unless_worker(thread):
        (absent.append if thread.name == "llathe worker" else run)(thread)

    monkeypatch.setattr(threading.Thread, "run", run_unless_worker)
    with llathe.load(path, threads=5) as model:
        assert model.generate("a" * 40, **SEEDED).logprobs == expected
    assert len(absent) == 4


def test_a_prompt_is_tokenized_on_its_callers_thread_and_not_the_engines(path, monkeypatch):
    encode, threads = Tokenizer.encode, set()

    def spy(*arguments, **keywords):
        threads.add(threading.current_thread())
        return encode(*arguments, **keywords)

    monkeypatch.setattr(Tokenizer, "encode", spy)
    with llathe.load(path, threads=1) as model:
        model.generate("a", **SEEDED)
    assert threads == {threading.current_thread()}
