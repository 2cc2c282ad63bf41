"""The LLVM driver: compiles IR to object code, and links object code into this process."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from llathe.errors import LlatheError
from llathe.jit.target import Tier

lock = threading.RLock()
"""Held while code is linked or a compilation begins, and across a fork."""
_compilations: "set[threading.RLock]" = set()
"""A lock for each one under way. A fork waits for them, so no child inherits LLVM mid-call."""


def _before_fork() -> None:
    lock.acquire()
    for compilation in list(_compilations):
        with compilation:
            pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release
    )

VERSION = ".".join(map(str, llvm.llvm_version_info))


@cache
def host_triple() -> str:
    return str(llvm.get_process_triple())


def host_architecture() -> str:
    return host_triple().partition("-")[0].replace("arm64", "aarch64")


def host_processor() -> str:
    return str(llvm.get_host_cpu_name())


@cache
def host_features() -> frozenset[str]:
    """What an x86 processor has and the operating system has enabled."""
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


def to_object(source: str, tier: Tier, triple: str | None = None) -> bytes:
    """Compile LLVM IR to object code for `triple`, by default this system's.

    Many threads can do so at once.
    """
    with _compiling():
        return _compile(source, tier, triple or host_triple(), assembly=False)


def to_assembly(source: str, tier: Tier, triple: str | None = None) -> str:
    """Compile LLVM IR to assembly for `triple`, by default this system on the tier's processor."""
    architecture, _, system = host_triple().partition("-")
    triple = triple or f"{tier.architecture or architecture}-{system}"
    with _compiling():
        return _compile(source, tier, triple, assembly=True).decode()


def load(code: bytes, symbol: str) -> int:
    """Link object code into this process for good, and return `symbol`'s address."""
    with lock:
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        if not (address := engine.get_function_address(symbol)):
            raise LlatheError(f"the kernel {symbol} could not be linked")
        return int(address)


@contextmanager
def _compiling() -> Iterator[None]:
    with (compilation := threading.RLock()):
        try:
            with lock:
                _initialize()
                _compilations.add(compilation)
            yield
        finally:
            _compilations.discard(compilation)


def _compile(source: str, tier: Tier, triple: str, *, assembly: bool) -> bytes:
    features = ",".join(f"+{name}" for name in (*tier.features, *tier.implied_features))
    machine = _new_machine(triple, tier.cpu, features)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    if tier.optimized:
        _optimize(module, machine)
    with ffi.OutputString() as error:
        emit = _unlocked("LLVMPY_TargetMachineEmitToMemory")
        if not (buffer := emit(machine, module, int(not assembly), error)):
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def _optimize(module: Any, machine: Any) -> None:
    # Kernels are already unrolled and vectorized the way that their authors measured.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    _unlocked("LLVMPY_RunNewModulePassManager")(builder.getModulePassManager(), module, builder)


@cache
def _unlocked(name: str) -> Any:
    """One of llvmlite's C functions, without the one lock that it holds around all of them.

    LLVM needs none between compilations that each have their own context and target machine.
    """
    locked = getattr(ffi.lib, name)
    return ctypes.CFUNCTYPE(locked.restype, *locked.argtypes)((name, ffi.lib))


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def _new_machine(triple: str, cpu: str = "", features: str = "") -> Any:
    # The default code model is also what makes llvmlite emit ELF on Windows, where LLVM's loader
    # of COFF objects is unreliable.
    target = llvm.Target.from_triple(triple)
    # Unoptimized kernels would compile quicker still with opt=0, but an Arm target aborts there.
    return target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


@cache
def _engine() -> Any:
    _initialize()
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise LlatheError(f"this system does not allow generated code to run: {error}") from error
    if sys.platform == "win32":
        # A function with over 4 KiB of stack calls this, to touch each of its pages in turn.
        probe = ctypes.WinDLL("ntdll")["__chkstk"]
        llvm.add_symbol("__chkstk", ctypes.cast(probe, ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host_triple()))
