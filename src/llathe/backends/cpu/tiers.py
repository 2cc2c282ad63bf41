"""Selects the instruction set tier: the best one that passes its self-test on this machine."""

import hashlib
import os
import signal
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

from llathe.backends.cpu.kernels.matmul import matmul
from llathe.errors import LlatheError
from llathe.jit import Tier, best_tier, compiler, select_tier
from llathe.jit import cache as object_cache

STARTED, VERDICT, PASSED = "self-test: started", "self-test: verdict: ", "passed"
"""The child prints the first just before it runs the tier's own code."""
SECONDS = 600
"""The quick test takes a few, but under an emulator many times that."""
_CRASHES = {"SIGILL", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGTRAP"}
_STOPS = {"SIGKILL", "SIGTERM", "SIGINT"}
"""These come from outside, and say nothing about the tier."""
_WINDOWS_SIGNALS = {0xC0000005: "SIGSEGV", 0xC000001D: "SIGILL", 0xC0000096: "SIGILL"}
"""There a crash is a status: an access violation, an illegal instruction or a privileged one."""


def trusted_tier(name: str | None = None) -> tuple[Tier, str]:
    """Like `select_tier`, but skips any tier that fails its self-test, with a warning."""
    tier, reason = select_tier(name)
    while (result := _known_result(tier)) != PASSED:
        reason = f"{tier.name} failed its self-test: {result}"
        tier = best_tier(below=tier)
        message = f"{reason}; trying {tier.name} (`llathe info --check` tests again)"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return tier, reason


def run_self_test(tier: Tier, *, thorough: bool = False) -> str:
    """Test a tier in a child process: PASSED, or the failure. It raises if there is no verdict.

    Only what would happen again is remembered: LLVM also aborts for lack of memory.
    """
    lines, ending = _run_child(tier, thorough)
    verdicts = [line.removeprefix(VERDICT) for line in lines if line.startswith(VERDICT)]
    if not verdicts and (STARTED not in lines or ending in _STOPS):
        raise LlatheError(f"the {tier.name} tier's self-test did not finish: {ending}")
    result = verdicts[0] if verdicts else f"it ended with {ending}"
    if verdicts or ending in _CRASHES:
        object_cache.write(_entry(tier), result.encode())
    return result


def _run_child(tier: Tier, thorough: bool) -> tuple[list[str], str]:
    """The child's lines of output, and how it ended: a signal's name, an error or a status."""
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        return [], "this program has no Python to start"
    command = [sys.executable, "-P", "-m", "llathe.backends.cpu.self_test", tier.name]
    try:
        child = subprocess.run(
            command + ["thorough"] * thorough,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=None if thorough else SECONDS,
        )
    except OSError as error:
        return [], str(error)
    except subprocess.TimeoutExpired as error:
        return _lines(error.stdout), f"no answer in {SECONDS} s"
    signals = [each.name for each in signal.Signals if each == -child.returncode]
    signals += [name for status, name in _WINDOWS_SIGNALS.items() if status == child.returncode]
    *_, ending = f"status {child.returncode}", *_lines(child.stderr), *signals
    return _lines(child.stdout), ending


def _lines(output: bytes | None) -> list[str]:
    return (output or b"").decode(errors="replace").splitlines()


@cache
def _known_result(tier: Tier) -> str:
    if tier.is_emulated or not tier.primitives:
        return PASSED
    if remembered := object_cache.read(_entry(tier)):
        return remembered.decode()
    try:
        return run_self_test(tier)
    except LlatheError as error:
        # That says nothing about the processor, and the next tier's test would fare no better.
        warnings.warn(f"{error}; using the tier unchecked", RuntimeWarning, stacklevel=3)
        return PASSED


def _entry(tier: Tier) -> str:
    """The verdict's cache key. It names the processor, as unlike machines may share a home."""
    machine = compiler.host_triple(), compiler.host_processor(), sorted(compiler.host_features())
    key = repr((tier, machine, matmul.sources, compiler.VERSION))
    return f"self_test_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
