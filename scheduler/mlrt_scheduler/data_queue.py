"""A closable, bounded FIFO queue of data items, shared by streams, tasks and threads.

`put` and `get` return *frames*: generators that yield each `Signal` that they must wait for, and
return their result. A stream and a caller outside any program therefore drive the same code.

Putters take turns, and so do getters. Only the putter or getter whose turn it is touches the
items, and only while its frame is running. So a waiter that is cancelled, which closes its frame,
never takes an item with it.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from mlrt_scheduler.futures import Signal
from mlrt_scheduler.semaphores import Semaphore

CLOSED: Any = object()
_WOULD_BLOCK: Any = object()


class Queue:
    """The queue behind `mlrt.Queue` and the ops `mlrt.enqueue` and `mlrt.dequeue`."""

    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self.closed = False
        self.items: deque[Any] = deque()
        self.reset()

    def reset(self) -> None:
        """Forget every waiter, as the child of a fork must. The items stay."""
        self._lock = threading.Lock()
        self._putters = Semaphore(f"room in queue {self.name!r}")
        self._getters = Semaphore(f"an item from queue {self.name!r}")
        # For the putters and for the getters: the signal that the first of them is blocked on.
        self._blocked: dict[Semaphore, Signal] = {}

    def put(self, item: Any) -> Generator[Signal, None, bool]:
        """Return a frame that appends `item`. It returns False if the queue is closed."""

        def try_put() -> Any:
            if self.closed:
                return False
            if len(self.items) >= self.capacity:
                return _WOULD_BLOCK
            self.items.append(item)
            return True

        return self._retry(try_put, self._putters, self._getters)

    def get(self) -> Generator[Signal, None, Any]:
        """Return a frame that takes the oldest item, or `CLOSED` from a closed, empty queue."""

        def try_get() -> Any:
            if self.items:
                return self.items.popleft()
            return CLOSED if self.closed else _WOULD_BLOCK

        return self._retry(try_get, self._getters, self._putters)

    def close(self) -> None:
        """Refuse further items, and wake the blocked putter and getter so that they notice."""
        with self._lock:
            self.closed = True
            blocked, self._blocked = self._blocked, {}
        for signal in blocked.values():
            signal.set()

    def _retry(
        self, attempt: Callable[[], Any], this_side: Semaphore, other_side: Semaphore
    ) -> Generator[Signal, None, Any]:
        """Repeat a put or a get, `attempt`, until it no longer would block.

        `this_side` orders the callers of the same operation, first come, first served. On success,
        the blocked caller of the opposite operation, `other_side`, is woken.
        """
        permit = this_side.request()
        try:
            if not permit.signal.done:
                yield permit.signal
            while True:
                with self._lock:
                    if (result := attempt()) is not _WOULD_BLOCK:
                        unblocked = self._blocked.pop(other_side, None)
                        break
                    changed = self._blocked[this_side] = Signal(this_side.description)
                yield changed
            if unblocked is not None:
                unblocked.set()
            return result
        finally:
            permit.release()
