"""Kernels: Python functions that are traced, compiled and cached for each set of constants.

    @kernel
    def double(work: Work, x: Pointer, *, width: int) -> None:
        for row in work.items():
            for column, lanes in spans(width, tier().lanes):
                place = x.view(f32, width)[row, column]
                place.store(2 * place.load(lanes))

    double.specialize(tier, width=100).run(len(array), x=array)

Positional parameters are given at run time: a `Pointer`, or an i64 `Value`. Keyword-only ones are
constants, which must be hashable and have a repr that identifies them. All kernels share one C
signature, so that a table of them can be walked by generated code:

    void kernel(int64_t *arguments, int64_t start, int64_t stop, void *scratch)
"""

import ctypes
import hashlib
import inspect
import math
import os
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llathe.errors import ModelError
from llathe.jit import cache as object_cache
from llathe.jit import compiler
from llathe.jit.cache import digest
from llathe.jit.control import loop
from llathe.jit.memory import CACHE_LINE, Pointer
from llathe.jit.target import Tier
from llathe.jit.trace import tracing
from llathe.jit.types import Type, i64
from llathe.jit.values import Value

SCRATCH_BYTES = 2**21
"""For each thread. It is passed in because a thread's stack may be as small as 512 KiB."""
MOST_COMPILERS = 4
"""Threads. A step has about that many large kernels, and each takes memory to compile."""

_HERE = Path(__file__).absolute()
_PACKAGE = _HERE.parents[1]
KERNEL_FOLDERS = [
    _PACKAGE / name for name in ("engine/sampling", "backends", "plan", "graph", "formats", "jit")
]
"""The source that can shape llathe's own kernels. Every start hashes it, so it is kept small."""
_PARAMETERS = "ptr %arguments, i64 %start, i64 %stop, ptr %scratch"
_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)


class Work:
    """A kernel call's range of work items, `start` to `stop`, and its thread's scratch memory."""

    def __init__(self) -> None:
        self.start, self.stop = Value(i64, "%start"), Value(i64, "%stop")
        self._used = 0

    def items(self) -> Iterator[Value]:
        return loop(self.start, self.stop)

    def scratch(self, type: Type, *shape: int) -> Pointer:
        """An uninitialized array of `shape` that lasts for this call."""
        array = Pointer("%scratch")[self._used].view(type, *shape[1:])
        self._used += math.ceil(type.bytes * math.prod(shape) / CACHE_LINE) * CACHE_LINE
        if self._used > SCRATCH_BYTES:
            raise ModelError(f"an array of shape {list(shape)} is too large for a kernel's scratch")
        return array


class Kernel:
    """A kernel's Python function, and its variants so far. `@kernel` makes one."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        _, *parameters = inspect.signature(function).parameters.values()
        self.parameters = {p.name: p.annotation for p in parameters if p.kind != p.KEYWORD_ONLY}
        # Read now, while the files are still the ones that were imported.
        self.sources = _sources(function)
        self._variants: dict[Hashable, Variant] = {}

    def specialize(self, tier: Tier, **constants: object) -> "Variant":
        key = (tier, *constants.items())
        return self._variants.get(key) or self._variants.setdefault(
            key, Variant(self, tier, constants)
        )


kernel = Kernel


class Variant:
    """A kernel with its tier and constants fixed. It is compiled when its address is needed."""

    def __init__(self, kernel: Kernel, tier: Tier, constants: dict[str, object]) -> None:
        self.kernel, self.tier, self.constants = kernel, tier, constants
        self.symbol, self._address = self._name(), 0

    def _name(self) -> str:
        """The kernel's name, and a hash of everything that its code depends on."""
        function = self.kernel.function
        sources = self.kernel.sources or secrets.token_hex()
        identity = (function.__module__, function.__qualname__, sorted(self.constants.items()))
        target = (self.tier, compiler.host_triple(), compiler.VERSION)
        key = hashlib.sha256(repr((sources, identity, target)).encode())
        return f"{function.__name__}_{key.hexdigest()[:24]}"

    @property
    def address(self) -> int:
        if not self._address:
            with _stopwatch.running():
                self._address = _cached_address(self) or _compile(self)
        return self._address

    def trace(self) -> str:
        """The kernel's LLVM IR."""
        with tracing(self.tier) as trace:
            slots = Pointer("%arguments", i64)
            arguments = [
                Pointer.at(slots[index].load()) if kind is Pointer else slots[index].load()
                for index, kind in enumerate(self.kernel.parameters.values())
            ]
            self.kernel.function(Work(), *arguments, **self.constants)
            return trace.module(self.symbol, _PARAMETERS)

    def assembly(self, triple: str | None = None) -> str:
        return compiler.to_assembly(self.trace(), self.tier, triple)

    def bind(self, **arguments: int | NDArray[Any]) -> "Call":
        return Call(self, arguments)

    def run(self, items: int, **arguments: int | NDArray[Any]) -> None:
        self.bind(**arguments)(items)


class Call:
    """A variant bound to its arguments and scratch memory. It keeps their arrays alive."""

    def __init__(self, variant: Variant, arguments: dict[str, int | NDArray[Any]]) -> None:
        values = [arguments[name] for name in variant.kernel.parameters]
        slots = np.array([v if isinstance(v, int) else address_of(v) for v in values], np.int64)
        scratch = np.empty(SCRATCH_BYTES + CACHE_LINE, np.uint8)
        self._arrays = (values, slots, scratch)
        self._slots = address_of(slots)
        self._scratch = address_of(scratch[-address_of(scratch) % CACHE_LINE :])
        self._function = _SIGNATURE(variant.address)

    def __call__(self, items: int = 0) -> None:
        """Do the first `items` on this thread, without the GIL."""
        self._function(self._slots, 0, items, self._scratch)


def address_of(array: NDArray[Any]) -> int:
    if not array.flags.c_contiguous:
        raise ValueError("kernels take contiguous arrays")
    return array.ctypes.data


class _Stopwatch(threading.local):
    seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


_stopwatch = _Stopwatch()


def compile_seconds() -> float:
    """How long this thread has waited so far for kernels to be compiled, or read from the cache."""
    return _stopwatch.seconds


@_stopwatch.running()
def compile_all(variants: Iterable[Variant], cores: int) -> None:
    """Compile those of `variants` that are not cached, side by side on `cores` cores."""
    waiting = deque(x for x in dict.fromkeys(variants) if not _cached_address(x))

    def work() -> None:
        while waiting:
            try:
                variant = waiting.popleft()
            except IndexError:  # Another thread took the last.
                return
            if not _cached_address(variant):  # Another process may have compiled it by now.
                _compile(variant)

    def assist() -> None:
        with suppress(Exception):  # It is raised again when the kernel's address is asked for.
            work()

    # With threads to spare, three large kernels share two cores and no core idles for the third.
    count, helpers = min(len(waiting), 2 * cores - 1, MOST_COMPILERS), []
    try:
        with suppress(RuntimeError):  # None can be started while Python exits, or at a limit.
            for _ in range(count - 1):
                helper = threading.Thread(target=assist, name="llathe compiler", daemon=False)
                helper.start()
                helpers.append(helper)
        work()
    finally:
        waiting.clear()
    for helper in helpers:
        helper.join()


_addresses: dict[str, int] = {}


def _cached_address(variant: Variant) -> int:
    """Zero if the variant is neither in this process nor in the cache on disk."""
    if address := _addresses.get(variant.symbol):
        return address
    code = variant.kernel.sources and object_cache.read(variant.symbol)
    return _link(variant.symbol, code) if code else 0


def _compile(variant: Variant) -> int:
    code = compiler.to_object(variant.trace(), variant.tier)
    if variant.kernel.sources:
        object_cache.write(variant.symbol, code)
    return _link(variant.symbol, code)


def _link(symbol: str, code: bytes) -> int:
    with compiler.lock:
        if symbol not in _addresses:  # Two threads may have compiled it.
            _addresses[symbol] = compiler.load(code, symbol)
        return _addresses[symbol]


def _sources(function: Callable[..., None]) -> tuple[str, ...] | None:
    """Hashes of the source that can shape a kernel: llathe's, and the kernel's own program.

    None if that source is in no file, as in the interpreter or an archive. Then nothing is cached.
    """
    own = Path(inspect.getfile(function)).absolute()
    if not (_HERE.is_file() and own.is_file()):
        return None
    if str(own).startswith(f"{_PACKAGE}{os.sep}"):
        return tuple(map(digest, KERNEL_FOLDERS))
    return tuple(map(digest, (_PACKAGE, *_program_of(own))))


def _program_of(file: Path) -> list[Path]:
    """The top-level package that holds `file`, or else `file` and its imported neighbours."""
    if packages := list(takewhile(lambda x: (x / "__init__.py").exists(), file.parents)):
        return packages[-1:]
    return [file, *sorted(x for x in file.parent.glob("*.py") if x.stem in sys.modules)]
