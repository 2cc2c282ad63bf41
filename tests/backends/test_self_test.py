"""A tier that crashes or miscalculates is found out in a child process, and passed over."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import MagicMock

import numpy as np
import pytest
from support.graphs import hybrid, mixture, transformer

from llathe.backends import Settings, cpu
from llathe.backends.cpu import CpuBackend, tiers
from llathe.backends.cpu.tiers import STARTED, VERDICT, Sample
from llathe.errors import LlatheError, ModelError
from llathe.formats.tensor import Q4_0, Tensor
from llathe.graph import Batch, Embed, Graph, Linear, Span
from llathe.jit import best_tier, cache, compiler, find_tier
from llathe.jit.isa import missing_features

staged = pytest.mark.skipif(
    bool(missing_features(find_tier("avx2"))), reason="the faults are staged for x86 with AVX2"
)
PASS = f"echo '{VERDICT}passed'"
WIDE_TIERS = ("avx512-bw", "avx512-vnni", "avx512")
ABSENT = next((name for name in WIDE_TIERS if missing_features(find_tier(name))), None)
# Python runs such a file in every process, the self-test's child included.
FALSE_CLAIM = f"""
from llathe.jit import compiler, find_tier
claimed = compiler.host_features() | set(find_tier("{ABSENT}").features)
compiler.host_features = lambda: claimed
"""
ONE_TYPE = """
from llathe.formats import tensor
tensor.TYPES = (tensor.Q4_0,)  # The portable kernels of them all take a minute to compile.
"""
ONLY_AVX2 = """
from llathe.jit import compiler
claimed = {name for name in compiler.host_features() if not name.startswith(("avx512", "avxvnni"))}
compiler.host_features = lambda: claimed
"""
WRONG_INSTRUCTION = """
from llathe.jit.isa import x86
intrinsic = x86.intrinsic
x86.intrinsic = lambda name, type, a, b: intrinsic(name, type, a & 127, b)
"""
WRONG_IN_PROMPTS = """
from llathe.backends.cpu.kernels import matmul
many_tokens = matmul._many_tokens
def nudged(work, operands, finish, *sizes):
    def finish_nudged(token, pair, totals):
        totals.store(totals.load() * (1 + 2**-16))
        finish(token, pair, totals)
    many_tokens(work, operands, finish_nudged, *sizes)
matmul._many_tokens = nudged
"""


@pytest.fixture
def info(tmp_path):
    def info(fault, *flags):
        (tmp_path / "sitecustomize.py").write_text(fault)
        environment = os.environ | {"LLATHE_CACHE": str(tmp_path / "cache"), "LLATHE_ISA": ""}
        environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
        program = "import sys; from llathe.cli.main import main; sys.exit(main())"
        command = [sys.executable, "-c", program, "info", "--json", *flags]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return info


@staged
@pytest.mark.parametrize(
    ("fault", "message"),
    [(WRONG_INSTRUCTION, "differ from the portable"), (WRONG_IN_PROMPTS, "other bits")],
    ids=["against portable", "against itself"],
)
def test_wrong_results_cost_a_tier_and_are_remembered(info, fault, message):
    for run in (info(ONLY_AVX2 + fault), info(ONLY_AVX2)):
        assert json.loads(run.stdout)["tier"] == "generic"
        assert "avx2 failed its self-test" in run.stderr and message in run.stderr


@staged
@pytest.mark.skipif(not ABSENT, reason="every vector instruction is legal here")
def test_an_illegal_instruction_costs_a_tier_and_fails_the_check(info):
    run = info(FALSE_CLAIM)
    assert json.loads(run.stdout)["tier"] == best_tier().name
    assert f"{ABSENT} failed its self-test: it ended with SIGILL" in run.stderr
    run = info(FALSE_CLAIM + ONE_TYPE, "--check")
    assert run.returncode == 1 and "SIGILL" in run.stderr and "Traceback" not in run.stderr


def test_a_child_that_cannot_start_says_nothing_about_the_tier(info, tmp_path):
    run = info("import sys; sys.executable = '/no/such/python'")
    assert json.loads(run.stdout)["tier"] == best_tier().name and "unchecked" in run.stderr
    assert not list(tmp_path.glob("cache/self_test*"))


@pytest.fixture
def child(monkeypatch, tmp_path):
    """Makes a shell script the child. What it returns lists each run's tier and samples."""
    python, log = tmp_path / "python", tmp_path / "log"
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(tiers, "_results", {})
    monkeypatch.setenv("LLATHE_CACHE", str(tmp_path / "cache"))

    def child(script):
        python.write_text(f'#!/bin/sh\nulimit -c 0\nshift 3\necho "$@" >> {log}\n{script}\n')
        python.chmod(0o755)
        return lambda: log.read_text().splitlines()

    return child


@staged
def test_each_kind_of_matmul_is_tested_when_it_is_first_needed(child):
    runs = child(PASS)
    for samples in ([("Q8_0", 576), ("Q8_0", 64)], [("Q8_0", 96), ("F16", 40)], [("F32", 8)]):
        tiers._results.clear()
        assert tiers.trusted_tier("avx2", [Sample(*x) for x in samples])[0].name == "avx2"
    assert runs() == ["avx2 Q8_0:576:auto", "avx2 F16:40:auto"]


@staged
def test_a_model_loads_on_the_next_tier_if_its_matmul_crashes(child):
    runs = child(f"echo '{STARTED}'; kill -ILL $$")
    identity = Tensor.from_floats("identity", np.eye(8, dtype=np.float32))
    backend, graph = CpuBackend(1, "avx2"), Graph.of(Linear(Embed(identity), identity))
    with (
        pytest.warns(RuntimeWarning, match="SIGILL"),
        backend.compile(graph, Settings(8, 1)) as program,
    ):
        assert (program.run(Batch.of([Span([3], 0, [0], outputs=1)])) == np.eye(8)[3]).all()
    assert backend.name == "cpu generic"
    with pytest.warns(RuntimeWarning, match="SIGILL"):
        assert tiers.trusted_tier("avx2", [Sample("Q4_0")])[0].name == "generic"
    assert runs() == ["avx2 F32:8:auto"]


@pytest.mark.parametrize("build", [transformer, mixture, hybrid])
def test_all_but_the_matmuls_are_compiled_during_the_test(monkeypatch, build):
    ahead, arguments = [], (build(Q4_0), Settings(128, 1), best_tier())
    monkeypatch.setattr(cpu, "compile_all", lambda variants, cores: ahead.extend(variants))
    monkeypatch.setattr(compiler, "to_object", None)
    CpuBackend(2)._compile_ahead(*arguments)
    names = {variant.kernel.function.__name__ for variant in ahead}
    assert {"serve", "attend", "prepare"} <= names and not {"matmul", "grouped_matmul"} & names


@staged
def test_those_that_start_together_share_one_test(child, tmp_path):
    # The child ends only when both have done what they do while they wait.
    runs = child(f"until [ -e {tmp_path}/a -a -e {tmp_path}/b ]; do sleep 0.01; done; {PASS}")

    def start(name):
        return tiers.trusted_tier("avx2", meanwhile=lambda _: (tmp_path / name).touch())[0].name

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, "ab")) == ["avx2", "avx2"]
    assert len(runs()) == 1


@staged
def test_a_suspended_process_or_an_unwritable_cache_holds_no_one_up(child, monkeypatch, tmp_path):
    runs = child(PASS)
    monkeypatch.setattr(cache, "PATIENCE_SECONDS", 0)
    with cache.turn(tiers._entry(find_tier("avx2"), tiers._WHOLE_TIER), pytest.fail):
        tiers.trusted_tier("avx2", [Sample("F16")])
    monkeypatch.setenv("LLATHE_CACHE", str(tmp_path / "log" / "cache"))
    for _ in range(2):
        tiers.trusted_tier("avx2", [Sample("Q4_0")])
    assert len(runs()) == 2


@staged
@pytest.mark.parametrize("error", [KeyboardInterrupt, ModelError])
def test_an_error_meanwhile_ends_the_child_and_leaves_no_verdict(child, tmp_path, error):
    def fail(tier):
        raise error

    child("exec sleep 600")
    with pytest.raises(error):
        tiers.trusted_tier("avx2", meanwhile=fail)
    assert not tiers._results and not any(tmp_path.glob("cache/self_test*"))


@pytest.mark.parametrize(
    ("script", "result", "remembered"),
    [
        (f"echo '{STARTED}'; echo '{VERDICT}passed'; echo goodbye", "passed", True),
        (f"echo '{STARTED}'; kill -SEGV $$", "it ended with SIGSEGV", True),
        (f"echo '{STARTED}'; kill -ABRT $$", "it ended with SIGABRT", False),
        (f"echo '{STARTED}'; echo OSError >&2; exit 1", "it ended with OSError", False),
        (f"echo '{STARTED}'; exec sleep 60", "it ended with no answer in 2 s", False),
        (f"echo '{STARTED}'; kill -KILL $$", None, False),
        ("kill -SEGV $$", None, False),
    ],
)
def test_each_way_that_the_child_can_end(child, monkeypatch, tmp_path, script, result, remembered):
    child(script)
    monkeypatch.setattr(tiers, "SECONDS", 2)
    with nullcontext() if result else pytest.raises(LlatheError, match="did not finish"):
        assert tiers.run_self_test(best_tier()) == result
    assert any(tmp_path.glob("cache/*")) == remembered


def test_a_crash_on_windows_is_remembered_too(monkeypatch, tmp_path):
    child = MagicMock(returncode=0xC000001D)
    child.communicate.return_value = STARTED.encode(), b"a warning"
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: child)
    monkeypatch.setattr(tiers, "_results", {})
    monkeypatch.setenv("LLATHE_CACHE", str(tmp_path))
    assert tiers.run_self_test(best_tier()) == "it ended with SIGILL"
    assert any(tmp_path.iterdir())
