"""A GPU's limits, as far as WGSL reaches them."""

import time
from collections.abc import Sequence

import numpy as np
import wgpu

from llathe.backends.gpu.device import Device, Dispatch
from llathe.backends.gpu.shader import Shader
from llathe.backends.program import Limits

SECONDS = 0.05
"""For a run, which is long beside the wait for its end. The best of a few counts."""
RUNS = 5
READ_BYTES = 2**29
"""Several times any GPU's last cache."""
THREADS, CHAINS, DEPTH = 256, 8, 8
READ_ROUNDS, MULTIPLY_ROUNDS, MULTIPLY_WORKGROUPS = 4, 16, 2048
WORKGROUP_BYTES = 16 * THREADS * CHAINS * READ_ROUNDS


def measure_limits(device: Device) -> Limits:
    """Takes about a second."""
    with device.in_use():
        workgroups = min(READ_BYTES, device.binding_bytes) // WORKGROUP_BYTES
        size = workgroups * WORKGROUP_BYTES
        out = device.allocate(4 * THREADS * max(workgroups, MULTIPLY_WORKGROUPS), "measuring")
        buffers = [_noise(device, size) for _ in range(READ_BYTES // size)]
        reads = [probe(device, memory, out, workgroups, reads=True) for memory in buffers]
        multiply = probe(device, buffers[0], out, MULTIPLY_WORKGROUPS, reads=False)
        products = MULTIPLY_WORKGROUPS * THREADS * MULTIPLY_ROUNDS * CHAINS * DEPTH * 4
        return Limits(
            len(reads) * size / _best_time(device, reads),
            {"f32": products / _best_time(device, [multiply])},
        )


def probe(
    device: Device, memory: wgpu.GPUBuffer, out: wgpu.GPUBuffer, workgroups: int, *, reads: bool
) -> Dispatch:
    pipeline = device.pipeline(Shader.of("limits", reads=reads, chains=CHAINS, depth=DEPTH))
    arguments = {"rounds": READ_ROUNDS if reads else MULTIPLY_ROUNDS, "factor": 1.0}
    group = device.bind(pipeline, pipeline.source.pack_given(arguments), [memory, out])
    return Dispatch(pipeline.handle, group, (workgroups, 1, 1))


def _noise(device: Device, size: int) -> wgpu.GPUBuffer:
    """Some GPUs compress memory that holds only zeros."""
    buffer = device.allocate(size, "measuring bandwidth")
    values = np.random.default_rng(0).random(WORKGROUP_BYTES // 4, np.float32)
    for start in range(0, size, values.nbytes):
        device.write(buffer, start, values)
    device.wait()
    return buffer


def _best_time(device: Device, dispatches: Sequence[Dispatch]) -> float:
    def seconds(repeats: int) -> float:
        encoder, start = device.encode(list(dispatches) * repeats), time.perf_counter()
        device.submit(encoder.finish())
        device.wait()
        return time.perf_counter() - start

    seconds(1)  # A first run may be slow enough to pass for a long one.
    repeats = 1
    while seconds(repeats) < SECONDS:
        repeats *= 2
    return min(seconds(repeats) for _ in range(RUNS)) / repeats
