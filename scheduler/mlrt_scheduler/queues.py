"""A bounded FIFO queue between streams, tasks and threads.

`put` and `get` are frames that yield signals, so a stream and a host drive the same code. Only
the first in each line touches the items, and it does so while it is running. So a waiter that is
cancelled, which closes its frame, never takes an item with it.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from mlrt_scheduler.futures import Signal
from mlrt_scheduler.semaphores import FifoSemaphore

CLOSED: Any = object()
_NOT_YET: Any = object()


class Queue:
    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self.closed = False
        self.items: deque[Any] = deque()
        self.reset()

    def reset(self) -> None:
        """Forget every waiter, as the child of a fork must."""
        self._lock = threading.Lock()
        self._putters = FifoSemaphore(f"room in queue {self.name!r}")
        self._getters = FifoSemaphore(f"an item from queue {self.name!r}")
        self._watchers: dict[FifoSemaphore, Signal] = {}

    def put(self, item: Any) -> Generator[Signal, None, bool]:
        """Returns False if the queue is closed."""

        def attempt() -> Any:
            if self.closed:
                return False
            if len(self.items) >= self.capacity:
                return _NOT_YET
            self.items.append(item)
            return True

        return self._when_possible(attempt, self._putters, self._getters)

    def get(self) -> Generator[Signal, None, Any]:
        """Returns CLOSED once the queue is closed and empty."""

        def attempt() -> Any:
            return self.items.popleft() if self.items else CLOSED if self.closed else _NOT_YET

        return self._when_possible(attempt, self._getters, self._putters)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            watchers, self._watchers = self._watchers, {}
        for watcher in watchers.values():
            watcher.set()

    def _when_possible(
        self, attempt: Callable[[], Any], line: FifoSemaphore, others: FifoSemaphore
    ) -> Generator[Signal, None, Any]:
        turn = line.request()
        try:
            if not turn.signal.done:
                yield turn.signal
            while True:
                with self._lock:
                    if (result := attempt()) is not _NOT_YET:
                        watcher = self._watchers.pop(others, None)
                        break
                    changed = self._watchers[line] = Signal(line.description)
                yield changed
            if watcher is not None:
                watcher.set()
            return result
        finally:
            turn.release()
