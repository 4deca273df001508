"""Notices when every seat of a pool is held by a user's kernel that waits instead of computing.

Such a kernel may be waiting for another call, which is queued for that very seat. The pool then
runs the calls of other programs on one extra thread. The kernel's own program stays queued, so a
kernel that merely waits for a subprocess still runs no more often at once than there are workers.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlrt_scheduler.call import Call

PERIOD_S = 0.25
_IDLE_SHARE = 0.1  # A thread that uses less of a core than this is waiting, though it may poll.
_log = logging.getLogger("mlrt")


class KernelRun:
    """One run of a user's plain kernel."""

    __slots__ = ("call", "name", "cpu_s", "is_stalled")

    def __init__(self, call: Call, name: str) -> None:
        self.call, self.name = call, name
        self.cpu_s: float | None = None
        self.is_stalled = False

    def sample(self, thread: int) -> None:
        """Called once a period, while `thread` is certain to be alive."""
        before, self.cpu_s = self.cpu_s, _cpu_seconds(thread)
        self.is_stalled = before is not None and self.cpu_s - before < PERIOD_S * _IDLE_SHARE

    def may_wait_for(self, call: Call) -> bool:
        # Once its own call has stopped, only the kernel keeps the caller from leaving.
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
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._reported: set[str] = set()
        self.is_awake = False

    def wake(self) -> None:
        self.is_awake = True
        self._orders.put(True)

    def close(self) -> None:
        self._orders.put(False)
        self.thread.join()

    def _serve(self) -> None:
        while True:
            try:
                if not self._orders.get(timeout=PERIOD_S if self.is_awake else None):
                    return
            except queue.Empty:
                self._check()

    def report(self, name: str) -> None:
        if name not in self._reported:
            self._reported.add(name)
            _log.warning(
                "kernel %s holds a worker while it waits, so other calls run on an extra thread. "
                "Declare it with blocking=True.",
                name,
            )
