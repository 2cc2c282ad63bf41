"""The host's time for a decoding step on the GPU, with a tiny Llama of 16 layers.

It is the processor time of the thread that runs the step, which leaves out waiting. Part of it is
spent while the GPU is busy, and delays nothing.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from llathe.backends import Settings
from llathe.backends.gpu import GpuBackend
from llathe.graph import Batch, Span
from llathe.models import build, open_checkpoint

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.tiny import write_tiny_gguf

STEPS = 200


def main():
    backend, times = GpuBackend(), []

    def timed(method):
        def call(*arguments):
            times[-1].append(time.thread_time())
            result = method(*arguments)
            times[-1].append(time.thread_time())
            return result

        return call

    with tempfile.TemporaryDirectory() as folder:
        path = write_tiny_gguf(Path(folder, "tiny.gguf"), type="Q8_0", layers=16)
        program = backend.compile(build(open_checkpoint(path)).graph, Settings(STEPS, 2))
    device, run = backend.device, timed(program.run)
    device.submit, device.read = timed(device.submit), timed(device.read)
    for position in range(STEPS):
        times.append([])
        run(Batch.of([Span([1], position, [0, 1])]))
    whole = median(marks[-1] - marks[0] for marks in times)
    hidden = median(reading - submitted for *_, submitted, reading, _, _ in times)
    print(f"{backend.name}: {1e3 * whole:.2f} ms a step, {1e3 * hidden:.2f} while the GPU is busy")


if __name__ == "__main__":
    main()
