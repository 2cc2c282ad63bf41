"""Time slicing between the engines of one process, each of which would use all the cores."""

import threading
import time
from collections import deque

SLICE_SECONDS = 0.1
"""A slice is a length of time, so that a small model does not crawl at a large one's pace. It also
dwarfs the millisecond or two for which the last engine's idle workers go on spinning.
"""


class TimeSlicer:
    """A round-robin lock: one engine runs steps at a time. An engine that is alone never waits."""

    def __init__(self, seconds: float = SLICE_SECONDS) -> None:
        self._seconds, self._ends = seconds, 0.0
        self._queue: deque[object] = deque()
        self._moved = threading.Condition()

    def acquire(self, engine: object) -> None:
        """Call before each step. If the engine's slice is over, this waits for its next."""
        with self._moved:
            if engine in self._queue and time.monotonic() < self._ends:
                return
            self.release(engine)
            self._queue.append(engine)
            self._moved.wait_for(lambda: self._queue[0] is engine)
            self._ends = time.monotonic() + self._seconds

    def release(self, engine: object) -> None:
        """Call when the engine has no step to run."""
        with self._moved:
            if engine in self._queue:
                self._queue.remove(engine)
                self._moved.notify_all()
