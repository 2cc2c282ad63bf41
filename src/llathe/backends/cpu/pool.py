"""The thread pool. The caller is thread 0, and the others run the `worker.serve` kernel."""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from llathe.backends.cpu.kernels.worker import Column, Own, Slot, serve, shut_down
from llathe.backends.cpu.memory import reserve
from llathe.backends.cpu.pinning import Pinning
from llathe.backends.cpu.threads import default_threads, refuse_throttling
from llathe.backends.program import InterruptedStepError
from llathe.errors import LlatheError
from llathe.graph.batch import Integers
from llathe.jit import SCRATCH_BYTES, Tier, address_of

SPINS = 50_000
"""A millisecond or two of x86's `pause`, which outlasts the Python between two decoding steps."""
SPINS_IN_STEP = 2048
"""About 0.1 ms. A longer wait for another thread's items may mean that it has lost its core to
another process. Sleeping frees a core that the system can move it to."""
CROWDED_SPINS = 100
"""With more threads than cores, a spinning thread may be keeping a working one off its core."""

# CPython's own locks are a sleep and a wake-up that every platform has, and need no GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class ThreadPool:
    """Runs launch tables on `threads` threads, without the GIL.

    Threads do not survive a fork, so a child must make a new pool: see `inherited`. Each holds a
    reference to `kept`, which is for whatever the tables' UPCOMING columns point to.
    """

    def __init__(self, tier: Tier, threads: int, kept: object = None) -> None:
        refuse_throttling()
        self._process = os.getpid()
        slots = Slot.THREAD_BLOCKS + Own.SIZE * threads
        control = reserve(8 * slots, "threads", huge=False).view(np.int64)
        self._control = control.data  # Quicker than NumPy, for single numbers between steps.
        control[Slot.THREADS] = threads
        control[Slot.SPINS] = SPINS if threads <= default_threads()[0] else CROWDED_SPINS
        control[Slot.SPINS_IN_STEP] = SPINS_IN_STEP
        control[Slot.SLEEP] = ctypes.cast(_acquire, ctypes.c_void_p).value or 0
        control[Slot.WAKE] = ctypes.cast(_release, ctypes.c_void_p).value or 0
        for thread in range(threads):
            _locks(control)[thread] = lock = _new_lock()
            _acquire(lock, 1)
        scratch = reserve(threads * SCRATCH_BYTES, "scratch memory").reshape(threads, -1)
        self._serve, *others = (
            serve.specialize(tier).bind(block=control, thread=thread, scratch=scratch[thread])
            for thread in range(threads)
        )
        workers: list[threading.Thread] = []
        stop = shut_down.specialize(tier).bind(block=control)
        self.close = weakref.finalize(self, _close, self._process, control, stop, workers)
        # At exit the workers are left alone, as other threads and handlers may still run steps.
        self.close.atexit = False
        for work in others:
            worker = threading.Thread(
                target=_work, args=(work, kept), name="llathe worker", daemon=True
            )
            try:
                worker.start()
            except RuntimeError as error:
                self.close()
                raise LlatheError(f"cannot start {threads} threads: {error}") from None
            workers.append(worker)
        self._pinning = Pinning.of([worker.native_id or 0 for worker in workers])

    @property
    def inherited(self) -> bool:
        return self._process != os.getpid()

    def clear_abort(self) -> None:
        """Clear the abort flag."""
        self._control[Slot.ABORT] = 0

    def abort(self) -> None:
        self._control[Slot.ABORT] = 1

    def run(self, table: Integers, *, timed: bool = False) -> None:
        """Run the calls of `table` [calls, columns]."""
        control = self._control
        if self._pinning and self._pinning.review():
            control[Slot.SPINS_IN_STEP] = SPINS if self._pinning.pinned else SPINS_IN_STEP
        control[Slot.TABLE] = address_of(table)
        control[Slot.ROWS], control[Slot.TABLE_WIDTH] = table.shape
        control[Slot.ROW_LIMIT] = control[Slot.FINISHED] = 0
        control[Slot.TIMED] = timed
        self._serve()
        if control[Slot.ABORT]:
            raise InterruptedStepError

    def time(self, table: Integers) -> tuple[list[float], list[float]]:
        """Run each call as a phase of its own, and return the seconds at its start and its end."""
        table[:, Column.ENDS_PHASE] = 1
        start = time.perf_counter()
        self.run(table, timed=True)
        seconds = time.perf_counter() - start
        ticks = np.maximum.accumulate([self._control[Slot.STARTED_AT], *table[:, Column.ENDED_AT]])
        times = ((ticks - ticks[0]) * seconds / max(1, ticks[-1] - ticks[0])).tolist()
        return times[:-1], times[1:]


def _work(serving: Callable[[], None], kept: object) -> None:
    """This frame keeps `kept` alive for as long as native code may prefetch by it."""
    serving()


def _locks(control: Integers) -> Integers:
    return control[Slot.THREAD_BLOCKS + Own.LOCK :: Own.SIZE]


def _close(
    process: int, control: Integers, stop: Callable[[], None], workers: list[threading.Thread]
) -> None:
    if process != os.getpid():
        return
    stop()
    if threading.current_thread() not in workers:
        for worker in workers:
            worker.join()
        for lock in _locks(control).tolist():
            _release(lock)
            _free_lock(lock)
