"""Interrupts a step whose requests have all been cancelled."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from llathe.engine.scheduling.chunking import SOLO_CHUNK_FACTOR, STEP_SECONDS

GRACE_SECONDS = SOLO_CHUNK_FACTOR * STEP_SECONDS
"""How long such a step may go on: as long as the longest step that is planned."""
RETRY_SECONDS = 0.02


class Watchdog:
    """A thread that calls `interrupt` if an abandoned step outlasts GRACE_SECONDS.

    The grace is there because an interrupted step leaves nothing in the prefix cache, and an
    editor's next request would have used it. An interrupt that comes before native code has begun
    is lost, so it is repeated.
    """

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._alarms: SimpleQueue[Callable[[], bool] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._watch, name="llathe watchdog", daemon=True)

    def alarm(self, still_running: Callable[[], bool]) -> None:
        """Start the countdown for the current step. `still_running` says if it has yet to end."""
        self._alarms.put(still_running)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._alarms.put(None)
        self._thread.join()

    def _watch(self) -> None:
        still_running, wait = self._alarms.get(), GRACE_SECONDS
        while still_running:
            try:
                alarm = self._alarms.get(timeout=wait)
            except Empty:
                if still_running():
                    self._interrupt()
                    wait = RETRY_SECONDS
                    continue
                alarm = self._alarms.get()
            still_running, wait = alarm, GRACE_SECONDS
