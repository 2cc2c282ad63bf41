"""The tracer: collects a kernel's LLVM IR, a line at a time, as its Python runs.

Text is several times quicker to build than llvmlite's IR objects, and can spell every type.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from llathe.jit.target import Tier
from llathe.jit.types import Type

_current: ContextVar["Trace"] = ContextVar("trace")


class Trace:
    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.declarations: dict[str, None] = {}
        self.subroutines: dict[str, Type] = {}
        """Those among the declarations, each with the type of its result."""
        self.slots: list[str] = []
        self.lines: list[str] = []
        self._numbers = count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def module(self, symbol: str, parameters: str) -> str:
        # Without no-builtins, LLVM turns a loop that clears memory into a call to memset.
        attributes = 'nounwind "no-builtins"'
        if self.tier.lanes > 4:
            # LLVM aligns wide spills only if it has a frame pointer. Unaligned, they straddle cache
            # lines or pages, and a kernel's speed depends on where its thread's stack begins.
            attributes += ' "frame-pointer"="all"'
        header = f"define void @{symbol}({parameters}) {attributes} {{"
        return "\n".join([*self.declarations, header, *self.slots, *self.lines, "ret void", "}"])


@contextmanager
def tracing(tier: Tier) -> Iterator[Trace]:
    token = _current.set(Trace(tier))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def current() -> Trace:
    return _current.get()


def tier() -> Tier:
    """The tier that the kernel is being traced for."""
    return current().tier


def emit(instruction: str) -> None:
    current().lines.append(instruction)


def define(instruction: str) -> str:
    """Emit an instruction that has a result, and return the result's name."""
    trace = current()
    name = trace.fresh("%v")
    trace.lines.append(f"{name} = {instruction}")
    return name
