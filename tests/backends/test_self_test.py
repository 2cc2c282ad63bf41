"""A tier that crashes or miscalculates is found out in a child process, and passed over."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest

from llathe.backends.cpu import tiers
from llathe.backends.cpu.tiers import STARTED, VERDICT
from llathe.errors import LlatheError
from llathe.jit import best_tier, find_tier
from llathe.jit.isa import missing_features

staged = pytest.mark.skipif(
    bool(missing_features(find_tier("avx2"))), reason="the faults are staged for x86 with AVX2"
)
WIDE_TIERS = ("avx512-bw", "avx512-vnni", "avx512")
ABSENT = next((name for name in WIDE_TIERS if missing_features(find_tier(name))), None)
# Python runs such a file in every process, the self-test's child included.
FALSE_CLAIM = f"""
from llathe.jit import compiler, find_tier
claimed = compiler.host_features() | set(find_tier("{ABSENT}").features)
compiler.host_features = lambda: claimed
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
    run = info(FALSE_CLAIM, "--check")
    assert run.returncode == 1 and "SIGILL" in run.stderr and "Traceback" not in run.stderr


def test_a_child_that_cannot_start_says_nothing_about_the_tier(info, tmp_path):
    run = info("import sys; sys.executable = '/no/such/python'")
    assert json.loads(run.stdout)["tier"] == best_tier().name and "unchecked" in run.stderr
    assert not list(tmp_path.glob("cache/self_test*"))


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
def test_each_way_that_the_child_can_end(monkeypatch, tmp_path, script, result, remembered):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(tiers, "SECONDS", 2)
    monkeypatch.setenv("LLATHE_CACHE", str(tmp_path / "cache"))
    with nullcontext() if result else pytest.raises(LlatheError, match="did not finish"):
        assert tiers.run_self_test(best_tier()) == result
    assert any(tmp_path.glob("cache/*")) == remembered


def test_a_crash_on_windows_is_remembered_too(monkeypatch, tmp_path):
    child = subprocess.CompletedProcess([], 0xC000001D, STARTED.encode(), b"a warning")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: child)
    monkeypatch.setenv("LLATHE_CACHE", str(tmp_path))
    assert tiers.run_self_test(best_tier()) == "it ended with SIGILL"
    assert any(tmp_path.iterdir())
