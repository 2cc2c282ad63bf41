"""Compiling on several threads."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llathe.jit import Pointer, Work, compile_all, compiler, find_tier, i64, kernel

GENERIC = find_tier("generic")


@pytest.fixture
def writers(monkeypatch, tmp_path, request):
    """Makes new variants that write their numbers, and call `traced` as they are traced."""
    monkeypatch.setenv("LLATHE_CACHE", str(tmp_path))

    def writers(count, traced=lambda: None):
        @kernel
        def write(work: Work, out: Pointer, *, number, test):
            traced()
            out.view(i64).store(number)

        return [write.specialize(GENERIC, number=n, test=request.node.name) for n in range(count)]

    return writers


def result(variant):
    variant.run(1, out=(out := np.full(1, -1)))
    return out[0]


def test_kernels_are_compiled_side_by_side_and_once(writers):
    meeting, traces = threading.Barrier(3, timeout=60), []
    variants = writers(9, lambda: traces.append(meeting.wait()))
    compile_all(variants * 2, cores=2)
    assert len(traces) == 9
    assert [result(variant) for variant in variants] == list(range(9)) and len(traces) == 9


def test_a_kernel_that_is_compiled_elsewhere_while_it_waits_is_not_compiled_again(writers):
    traces = []

    def traced():
        traces.append(True)
        if len(traces) == 1:
            assert result(variants[1]) == 1

    compile_all(variants := writers(2, traced), cores=1)
    assert len(traces) == 2


def test_the_caller_compiles_alone_if_no_thread_can_start(writers, monkeypatch, tmp_path):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    compile_all(writers(3), cores=2)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_kernels_error_reaches_the_caller(writers):
    variants = writers(3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compile_all(variants, cores=2)
        result(variants[0])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_waits_for_compilations_and_its_child_can_compile(writers, monkeypatch):
    (first, second), compile = writers(2), compiler._compile
    began, ended = threading.Event(), threading.Event()

    def slowly(*arguments, **options):
        began.set()
        ended.wait(0.1)
        code = compile(*arguments, **options)
        ended.set()
        return code

    monkeypatch.setattr(compiler, "_compile", slowly)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(result, first)
        began.wait()
        if not (child := os.fork()):
            try:
                os._exit(0 if ended.is_set() and result(second) == 1 else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0 and other.result() == 0
