"""The tier that models run on: the best one that has passed its self-test on this machine."""

import hashlib
import os
import signal
import subprocess
import sys
import warnings
from functools import cache

from llathe.backends.cpu.kernels.matmul import matmul
from llathe.errors import LlatheError
from llathe.jit import Tier, best_tier, compiler, select_tier
from llathe.jit import cache as object_cache

STARTED, PASSED = "started", "passed"
SECONDS = 600
"""It takes a few, but under an emulator many times that."""
_CRASHES = {"SIGILL", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGABRT", "SIGTRAP"}
_WINDOWS_CRASHES = {0xC0000005, 0xC000001D}


def trusted_tier(name: str | None = None) -> tuple[Tier, str]:
    """Like `select_tier`, but past any tier that fails, with a warning."""
    tier, reason = select_tier(name)
    while (result := _known_result(tier)) != PASSED:
        reason = f"{tier.name} failed its self-test: {result}"
        tier = best_tier(below=tier)
        warnings.warn(f"{reason}; trying {tier.name}", RuntimeWarning, stacklevel=2)
    return tier, reason


def run_self_test(tier: Tier, *, thorough: bool = False) -> str:
    """PASSED, or what went wrong, which is remembered. An error says that there is no verdict."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise LlatheError(f"the {tier.name} tier's self-test needs a Python to run in")
    command = [sys.executable, "-P", "-m", "llathe.backends.cpu.self_test", tier.name]
    command += ["thorough"] * thorough
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        child = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LlatheError(f"the {tier.name} tier's self-test did not finish: {error}") from None
    _, started, result = child.stdout.decode(errors="replace").partition(STARTED)
    if started and (crash := _crash(child.returncode)):
        result = f"it crashed with {crash}"
    elif child.returncode or not result.strip():
        *_, cause = f"exit status {child.returncode}", *child.stderr.splitlines()
        raise LlatheError(f"the {tier.name} tier's self-test did not finish: {os.fsdecode(cause)}")
    object_cache.write(_entry(tier), result.strip().encode())
    return result.strip()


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


def _crash(status: int) -> str | None:
    """A fault of the code itself, and not a stop from outside, such as for lack of memory."""
    if status in _WINDOWS_CRASHES:
        return f"status {status:#x}"
    return next((s.name for s in signal.Signals if s == -status and s.name in _CRASHES), None)


def _entry(tier: Tier) -> str:
    """A home folder may be shared by unlike machines, so the processor is part of the name."""
    machine = compiler.host_triple(), compiler.host_processor(), sorted(compiler.host_features())
    key = repr((tier, machine, compiler.VERSION, matmul.sources))
    return f"self_test_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
