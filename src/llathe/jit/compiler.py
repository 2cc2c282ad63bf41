"""The LLVM driver: compiles IR to object code, and links object code into this process."""

import ctypes
import os
import sys
import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from llathe.errors import LlatheError
from llathe.jit.target import Tier

lock = threading.RLock()
"""Held around all compiling and loading, and across a fork, so no child inherits LLVM mid-call."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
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
    """Compile LLVM IR to object code for `triple`, by default this system's."""
    triple = triple or host_triple()
    with lock:
        machine = _machine(tier, triple)
        return bytes(machine.emit_object(_optimized(source, machine, triple)))


def to_assembly(source: str, tier: Tier, triple: str | None = None) -> str:
    """Compile LLVM IR to assembly for `triple`, by default this system on the tier's processor."""
    architecture, _, system = host_triple().partition("-")
    triple = triple or f"{tier.architecture or architecture}-{system}"
    with lock:
        machine = _machine(tier, triple)
        return str(machine.emit_assembly(_optimized(source, machine, triple)))


def load(code: bytes, symbol: str) -> int:
    """Link object code into this process for good, and return `symbol`'s address."""
    with lock:
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        if not (address := engine.get_function_address(symbol)):
            raise LlatheError(f"the kernel {symbol} could not be linked")
        return int(address)


def _optimized(source: str, machine: Any, triple: str) -> Any:
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # Kernels are already unrolled and vectorized the way that their authors measured.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


@cache
def _machine(tier: Tier, triple: str) -> Any:
    return _new_machine(triple, tier.cpu, ",".join(f"+{name}" for name in tier.features))


def _new_machine(triple: str, cpu: str = "", features: str = "") -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # The default code model is also what makes llvmlite emit ELF on Windows, where LLVM's loader
    # of COFF objects is unreliable.
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


@cache
def _engine() -> Any:
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise LlatheError(f"this system does not allow generated code to run: {error}") from error
    if sys.platform == "win32":
        # A function with over 4 KiB of stack calls this, to touch each of its pages in turn.
        probe = ctypes.WinDLL("ntdll")["__chkstk"]
        llvm.add_symbol("__chkstk", ctypes.cast(probe, ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host_triple()))
