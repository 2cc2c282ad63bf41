"""A GPU's roofline: the peak bandwidth and multiply-add rates that WGSL reaches."""

from collections.abc import Sequence

import numpy as np
import wgpu

from llathe.backends.gpu.device import Device, Dispatch
from llathe.backends.gpu.shader import Shader
from llathe.backends.program import Limits

SECONDS = 0.05
"""For a run, which is long beside the wait for its end. The best of a few counts."""
RUNS = 5
READ_BYTES = 2**30
"""Several times any GPU's last cache."""
THREADS, CHAINS, DEPTH = 256, 8, 8
READ_ROUNDS, MULTIPLY_ROUNDS, MULTIPLY_WORKGROUPS = 4, 64, 2048
PRODUCTS = {"f32": 1, "int8": 4}
"""In one instruction."""
WORKGROUP_BYTES = 16 * THREADS * CHAINS * READ_ROUNDS


def measure_limits(device: Device) -> Limits:
    """Takes about a second."""
    with device.in_use():
        workgroups = min(READ_BYTES, device.binding_bytes) // WORKGROUP_BYTES
        size = workgroups * WORKGROUP_BYTES
        out = device.allocate(4 * THREADS * max(workgroups, MULTIPLY_WORKGROUPS), "measuring")
        buffers = [_noise(device, size) for _ in range(READ_BYTES // size)]
        reads = [probe(device, memory, out, workgroups, "reads") for memory in buffers]
        steps = MULTIPLY_WORKGROUPS * THREADS * MULTIPLY_ROUNDS * CHAINS * DEPTH * 4
        rates = {}
        for operands, products in PRODUCTS.items():
            multiply = probe(device, buffers[0], out, MULTIPLY_WORKGROUPS, operands)
            rates[operands] = steps * products / _best_time(device, [multiply])
        return Limits(len(reads) * size / _best_time(device, reads), rates)


def probe(
    device: Device, memory: wgpu.GPUBuffer, out: wgpu.GPUBuffer, workgroups: int, kind: str
) -> Dispatch:
    """`kind` is "reads", or the operands to multiply."""
    pipeline = device.pipeline(Shader.of("roofline", kind=kind, chains=CHAINS, depth=DEPTH))
    rounds = READ_ROUNDS if kind == "reads" else MULTIPLY_ROUNDS
    given = pipeline.source.pack_given({"rounds": rounds, "factor": 1.0, "codes": 0x01010101})
    return Dispatch(
        pipeline.handle, device.bind(pipeline, given, [memory, out]), (workgroups, 1, 1)
    )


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
        return device.seconds(list(dispatches) * repeats)

    seconds(1)  # A first run may be slow enough to pass for a long one.
    repeats = 1
    while seconds(repeats) < SECONDS:
        repeats *= 2
    return min(seconds(repeats) for _ in range(RUNS)) / repeats
