"""Selects the instruction set tier: the best one that passes its self-test on this machine.

A model needs only the kinds of matmul that it uses to have passed. One that fails, fails its tier.
"""

import hashlib
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from llathe.backends.cpu.kernels.arithmetic import choose_arithmetic
from llathe.backends.cpu.kernels.layouts import QuantizedLayout
from llathe.backends.cpu.kernels.matmul import matmul
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.errors import LlatheError
from llathe.jit import Tier, add_byte_tiles, best_tier, compiler, select_tier
from llathe.jit import cache as object_cache

STARTED, VERDICT, PASSED = "self-test: started", "self-test: verdict: ", "passed"
"""The child prints the first just before it runs the tier's own code."""
SECONDS = 600
"""The quick test takes a few, but under an emulator many times that."""
_WHOLE_TIER = "every kind"
_CRASHES = {"SIGILL", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGTRAP"}
_STOPS = {"SIGKILL", "SIGTERM", "SIGINT"}
"""These come from outside, and say nothing about the tier."""
_WINDOWS_SIGNALS = {0xC0000005: "SIGSEGV", 0xC000001D: "SIGILL", 0xC0000096: "SIGILL"}
"""There a crash is a status: an access violation, an illegal instruction or a privileged one."""


class NoVerdictError(LlatheError):
    """The self-test did not get far enough to say anything about its tier."""


class Sample(NamedTuple):
    """A matmul to test. With a model's own number of columns, the model reuses its kernels."""

    type: str
    columns: int = 256
    compute: str = "auto"

    def kind(self, tier: Tier) -> str:
        """The way in which `tier` multiplies it."""
        layout = LAYOUTS[self.type]
        name = type(choose_arithmetic(tier, layout, self.compute)).__name__
        # A tile unit takes blocks with parts in another way, unsigned and at full depth.
        parts = issubclass(layout, QuantizedLayout) and layout.parts > 1
        return f"{name} with parts" if parts and tier.has(add_byte_tiles) else name


EVERY_KIND = tuple(map(Sample, ("Q4_0", "IQ4_NL", "MXFP4", "F16", "BF16", "Q4_K")))
_results: dict[str, str] = {}
"""What this process has found out, for where the cache cannot be written."""


def trusted_tier(
    name: str | None = None,
    samples: Sequence[Sample] = EVERY_KIND,
    meanwhile: Callable[[Tier], None] = lambda tier: None,
) -> tuple[Tier, str]:
    """Like `select_tier`, but skips any tier that fails its self-test, with a warning.

    `meanwhile` is called if a test must be waited for. It must not run the tier's code.
    """
    tier, reason = select_tier(name)
    while (result := _known_result(tier, samples, partial(meanwhile, tier))) != PASSED:
        reason = f"{tier.name} failed its self-test: {result}"
        tier = best_tier(below=tier)
        message = f"{reason}; trying {tier.name} (`llathe info --check` tests again)"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return tier, reason


def run_self_test(
    tier: Tier,
    samples: Iterable[Sample] = EVERY_KIND,
    meanwhile: Callable[[], None] = lambda: None,
    *,
    thorough: bool = False,
) -> str:
    """Test a tier in a child process: PASSED, or the failure. It raises if there is no verdict.

    Only what would happen again is remembered: LLVM also aborts for lack of memory.
    """
    kinds = _by_kind(tier, samples)
    arguments = ["thorough"] if thorough else [":".join(map(str, x)) for x in kinds.values()]
    lines, ending = _run_child([tier.name, *arguments], None if thorough else SECONDS, meanwhile)
    verdicts = [line.removeprefix(VERDICT) for line in lines if line.startswith(VERDICT)]
    if not verdicts and (STARTED not in lines or ending in _STOPS):
        raise NoVerdictError(f"the {tier.name} tier's self-test did not finish: {ending}")
    result = verdicts[0] if verdicts else f"it ended with {ending}"
    for kind in kinds if result == PASSED and not thorough else [_WHOLE_TIER]:
        _results[entry := _entry(tier, kind)] = result
        if verdicts or ending in _CRASHES:
            object_cache.write(entry, result.encode())
    return result


def _run_child(
    arguments: list[str], seconds: float | None, meanwhile: Callable[[], None]
) -> tuple[list[str], str]:
    """The child's lines of output, and how it ended: a signal's name, an error or a status."""
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        return [], "this program has no Python to start"
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "llathe.backends.cpu.self_test", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        return [], str(error)
    with child:
        try:
            meanwhile()
            output, errors = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            child.kill()
            return _lines(child.communicate()[0]), f"no answer in {seconds} s"
        finally:
            child.kill()
    signals = [each.name for each in signal.Signals if each == -child.returncode]
    signals += [name for status, name in _WINDOWS_SIGNALS.items() if status == child.returncode]
    *_, ending = f"status {child.returncode}", *_lines(errors), *signals
    return _lines(output), ending


def _lines(output: bytes) -> list[str]:
    return output.decode(errors="replace").splitlines()


def _known_result(tier: Tier, samples: Iterable[Sample], meanwhile: Callable[[], None]) -> str:
    if tier.is_emulated or not tier.primitives:
        return PASSED
    kinds, whole = _by_kind(tier, samples), _entry(tier, _WHOLE_TIER)

    def untested() -> list[Sample]:
        if _recall(whole):
            return []
        return [sample for kind, sample in kinds.items() if not _recall(_entry(tier, kind))]

    if untested():
        with object_cache.turn(whole, meanwhile):
            try:
                if left := untested():  # Another process may have had its turn first.
                    return run_self_test(tier, left, meanwhile)
            except NoVerdictError as error:
                # That says nothing about the processor, and the next tier would fare no better.
                warnings.warn(f"{error}; using the tier unchecked", RuntimeWarning, stacklevel=3)
                _results[whole] = PASSED
    return _recall(whole) or PASSED


def _by_kind(tier: Tier, samples: Iterable[Sample]) -> dict[str, Sample]:
    """The first sample of each kind."""
    kinds: dict[str, Sample] = {}
    for sample in dict.fromkeys(samples):
        kinds.setdefault(sample.kind(tier), sample)
    return kinds


def _recall(entry: str) -> str:
    return _results.get(entry) or (object_cache.read(entry) or b"").decode()


def _entry(tier: Tier, kind: str) -> str:
    """A verdict's cache key. It names the processor, as unlike machines may share a home."""
    machine = compiler.host_triple(), compiler.host_processor(), sorted(compiler.host_features())
    key = repr((tier, kind, machine, matmul.sources, compiler.VERSION))
    return f"self_test_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
