"""Notices when every worker slot is held by a user's kernel that waits instead of computing.

Such a kernel may be waiting for another call, which is queued for that very slot. The pool then
runs the calls of other programs on one extra thread. Calls of the kernel's own program stay queued,
so a kernel that merely waits for a subprocess never has more runs at once than there are workers.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

PERIOD_S = 0.25  # Between samples. Long enough that a short wait for a lock is no stall.
_IDLE_SHARE = 0.1  # A thread that uses less of a core than this is waiting, though it may poll.
_log = logging.getLogger("mlrt")


class CallStatus(Protocol):
    """The part of a `Call` that a `KernelRun` reads."""

    program: object
    stopped: bool
    kernel_times: dict[str, float] | None


class KernelRun:
    """Times a user's synchronous kernel while it runs, to detect a stall and to predict its end."""

    __slots__ = ("call", "name", "began", "cpu_s", "is_stalled")

    def __init__(self, call: CallStatus, name: str) -> None:
        self.call, self.name, self.began = call, name, time.perf_counter()
        self.cpu_s: float | None = None
        self.is_stalled = False

    def time_left_s(self, now: float) -> float:
        """Return how much longer it takes if it is like its last run, or 0 if that is unknown."""
        times = self.call.kernel_times or {}
        return max(0.0, self.began + times.get(self.name, 0) - now)

    def sample(self, thread: int) -> None:
        """Update `is_stalled`. Call this once a period, while `thread` is certain to be alive."""
        previous_s, self.cpu_s = self.cpu_s, _cpu_seconds(thread)
        self.is_stalled = (
            previous_s is not None and self.cpu_s - previous_s < PERIOD_S * _IDLE_SHARE
        )

    def may_wait_for(self, call: CallStatus) -> bool:
        """Whether to suppose that this kernel, if stalled, is waiting for `call`."""
        # Once the kernel's call has stopped, nothing but the kernel keeps its caller waiting.
        return call.program is not self.call.program or self.call.stopped


def _cpu_seconds(thread: int) -> float:
    if hasattr(time, "pthread_getcpuclockid"):
        return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return time.process_time()  # macOS and Windows have no clock for another thread.


class Monitor:
    """A thread that calls `check` once a period, for as long as `is_awake` is set."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self.thread = threading.Thread(target=self._serve, name="mlrt-monitor", daemon=True)
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the thread.
        self._reported: set[str] = set()
        self.is_awake = False

    def wake(self) -> None:
        self.is_awake = True
        self._wakeups.put(True)

    def close(self) -> None:
        self._wakeups.put(False)
        self.thread.join()

    def _serve(self) -> None:
        while True:
            try:
                if not self._wakeups.get(timeout=PERIOD_S if self.is_awake else None):
                    return
            except queue.Empty:
                self._check()

    def report(self, name: str) -> None:
        """Warn, once for each kernel `name`, that the kernel has stalled."""
        if name not in self._reported:
            self._reported.add(name)
            _log.warning(
                "kernel %s holds a worker while it waits, so other calls run on an extra thread. "
                "Declare it with blocking=True.",
                name,
            )
