"""The calls that go straight to wgpu's C interface, since its Python one lacks them or is slow."""

import itertools
from collections.abc import Iterable
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import GPUShaderModule, ffi, lib
from wgpu.backends.wgpu_native._api import libf

CHECKS = lib.WGPUShaderRuntimeChecks_BoundsChecks
"""Without the counter that wgpu would add to every loop, which keeps drivers from unrolling."""

_tickets = itertools.count(1)
_map_statuses: dict[int, int] = {}


def shader_module(device: wgpu.GPUDevice, code: str) -> wgpu.GPUShaderModule:
    text = ffi.from_buffer(code.encode())
    fields = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": (text, len(text))}
    source = ffi.new("WGPUShaderSourceWGSL *", fields)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(source, "chain")])
    module = libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, CHECKS)
    return GPUShaderModule("", module, device)


def record(encoder: wgpu.GPUComputePassEncoder, dispatches: Iterable[Any]) -> None:
    """Fill and end a pass. Mistakes in it are reported by `finish`."""
    handle = encoder._internal
    for pipeline, group, grid, _ in dispatches:
        lib.wgpuComputePassEncoderSetPipeline(handle, pipeline._internal)
        lib.wgpuComputePassEncoderSetBindGroup(handle, 0, group._internal, 0, ffi.NULL)
        lib.wgpuComputePassEncoderDispatchWorkgroups(handle, *grid)
    encoder.end()


def write(device: wgpu.GPUDevice, buffer: wgpu.GPUBuffer, offset: int, data: Any) -> None:
    source = ffi.from_buffer(data)
    libf.wgpuQueueWriteBuffer(device.queue._internal, buffer._internal, offset, source, len(source))


def submit(device: wgpu.GPUDevice, commands: wgpu.GPUCommandBuffer) -> int:
    return int(libf.wgpuQueueSubmitForIndex(device.queue._internal, 1, [commands._internal]))


def poll(device: wgpu.GPUDevice) -> None:
    """Wait for all that was submitted."""
    libf.wgpuDevicePoll(device._internal, True, ffi.NULL)


def read(
    device: wgpu.GPUDevice, buffer: wgpu.GPUBuffer, size: int, earlier: Iterable[int]
) -> memoryview:
    """Map a buffer and copy its start. This thread waits, where wgpu's `map` would wake another."""
    ticket, handle = next(_tickets), buffer._internal
    callback = (
        ffi.NULL,
        lib.WGPUCallbackMode_AllowProcessEvents,
        _mapped,
        ffi.cast("void *", ticket),
    )
    libf.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, size, (*callback, ffi.NULL))
    for submission in earlier:
        libf.wgpuDevicePoll(device._internal, True, [submission])
    while ticket not in _map_statuses:
        poll(device)
    if _map_statuses.pop(ticket) != lib.WGPUMapAsyncStatus_Success:
        raise wgpu.GPUError("the device is lost")  # With valid arguments, there is no other cause.
    try:
        start = libf.wgpuBufferGetConstMappedRange(handle, 0, size)
        return memoryview(bytearray(ffi.buffer(start, size)))
    finally:
        libf.wgpuBufferUnmap(handle)


def tick_seconds(device: wgpu.GPUDevice) -> float:
    """The unit of timestamps."""
    return 1e-9 * float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal))


def _note_status(status: int, message: Any, ticket: Any, unused: Any) -> None:
    _map_statuses[int(ffi.cast("uintptr_t", ticket))] = status


_mapped = ffi.callback("WGPUBufferMapCallback", _note_status)
