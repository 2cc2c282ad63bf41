"""Back ends turn a graph into a program that runs batches."""

from llathe.backends.program import Backend, InterruptedStepError, Program, Settings
from llathe.errors import RequestError

__all__ = ["Backend", "InterruptedStepError", "Program", "Settings", "open_backend"]


def open_backend(device: str, threads: int | None = None) -> Backend:
    """The back end for `device`. Each is imported only when it is asked for."""
    if device == "cpu":
        from llathe.backends.cpu import CpuBackend

        return CpuBackend(threads)
    if device == "gpu":
        from llathe.backends.gpu import GpuBackend

        return GpuBackend()
    if device == "reference":
        from llathe.backends.reference import ReferenceBackend

        return ReferenceBackend()
    raise RequestError(f"device must be cpu, gpu or reference, not {device!r}")
