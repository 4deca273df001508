"""Semaphores that serve the most urgent request first, for use from any thread, stream or task.

Nothing here blocks. A request returns a `Permit`, whose signal is set once it has been granted.
"""

from __future__ import annotations

import threading
from time import perf_counter

from mlrt_scheduler import forks
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.urgency import ROUTINE, Urgency, UrgencyQueue

MAX_BLOCKING_THREADS = 1024  # Bounds a burst of blocking kernels, which take a thread each.
ADMISSION = "a place among the calls in flight"  # Describes the wait for `max_in_flight`.


class Permit:
    """A request for a semaphore. Its signal is set when the request is granted."""

    __slots__ = ("signal", "_semaphore")

    def __init__(self, semaphore: Semaphore) -> None:
        self.signal = Signal(semaphore.description)
        self._semaphore = semaphore

    def release(self) -> None:
        """Give the permit back, or stop waiting for it. Releasing twice does nothing."""
        self._semaphore.release(self)


class Semaphore:
    """Grants at most `capacity` permits at a time. Equally urgent requests go in their order.

    `description` completes "waiting for ..." in reports.
    """

    def __init__(self, description: str, capacity: int = 1) -> None:
        self.description, self.capacity = description, capacity
        self._granted: set[Permit] = set()
        self._waiting: UrgencyQueue[Permit] = UrgencyQueue()
        self._lock = threading.RLock()  # A collected frame releases its permit from a finalizer.

    @property
    def serving(self) -> int:
        """How many permits are granted and not yet released."""
        return len(self._granted)

    @property
    def waiting(self) -> int:
        return len(self._waiting.items)

    def request(self, urgency: Urgency = ROUTINE) -> Permit:
        permit = self.try_request(None, urgency)
        assert permit is not None
        return permit

    def try_request(self, max_waiting: int | None, urgency: Urgency = ROUTINE) -> Permit | None:
        """Request a permit, or return None if `max_waiting` other requests already wait."""
        permit = Permit(self)
        with self._lock:
            if len(self._granted) < self.capacity:
                self._granted.add(permit)
                permit.signal.set()
            elif max_waiting is None or self.waiting < max_waiting:
                self._waiting.advance(now := perf_counter())
                self._waiting.push(permit, now, urgency)
            else:
                return None
        return permit

    def release(self, permit: Permit) -> None:
        """Forget `permit`, and grant the first waiting request if that makes room."""
        with self._lock:
            self._granted.discard(permit)
            if not self._waiting.items:
                return
            self._waiting.advance(perf_counter())
            if permit in self._waiting.items:
                self._waiting.remove(permit)
            if not self.waiting or len(self._granted) >= self.capacity:
                return
            self._waiting.take(successor := self._waiting.first())
            self._granted.add(successor)
        successor.signal.set()


# By the name of a resource. The key None is for the threads of blocking kernels.
_semaphores: dict[str | None, Semaphore] = {}


def resource(name: str) -> Semaphore:
    """Return the mutex of a kernel's `resource=`. It is process-wide, like what it guards."""
    return _semaphores.get(name) or _semaphores.setdefault(name, Semaphore(f"resource {name!r}"))


def blocking_threads() -> Semaphore:
    """Return the process-wide limit on blocking kernels that run at once."""
    return _semaphores.get(None) or _semaphores.setdefault(
        None, Semaphore("a thread for a blocking kernel", MAX_BLOCKING_THREADS)
    )


forks.in_child(_semaphores.clear)  # The threads that hold permits do not exist in the child.
