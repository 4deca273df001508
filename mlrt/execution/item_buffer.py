"""The bounded buffer between one call's `mlrt.emit` ops and the caller who reads the items.

Nothing here blocks. A side that cannot go on gets a `Signal` to wait for, and then tries again.
So a producer that waits holds no worker, and a reader that is cancelled takes no item with it.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import Signal

CAPACITY = 16
# A full buffer wakes its producers only once it is down to this, so that one switch between
# threads or tasks serves several items.
_RESUME_AT = CAPACITY // 2
END: Any = object()  # What `take` returns after the last item.


class ItemBuffer:
    """The items that a call has emitted and its caller has not yet taken. It is thread-safe."""

    def __init__(self) -> None:
        self._items: deque[Any] = deque()
        self._lock = threading.RLock()  # A finalizer may leave a stream, on any thread.
        self._room: Signal | None = None  # Producers wait for this.
        self._arrival: Signal | None = None  # Readers wait for this.
        self._has_ended = self._is_discarding = False

    def put(self, item: Any, producer: Call) -> Signal | None:
        """Add `item` and return None. If the buffer is full, return the signal of more room."""
        with self._lock:
            # Checked under the lock, so that a `try_call`'s attempt cannot follow its fallback.
            if producer.stopped or self._is_discarding:
                return None
            if len(self._items) >= CAPACITY:
                self._room = self._room or Signal("the caller to take an item")
                return self._room
            self._items.append(item)
            arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival.set()
        return None

    def take(self) -> Any:
        """Return the oldest item. With none, return `END`, or else the signal of a change."""
        room = None
        with self._lock:
            if not self._items:
                if self._has_ended:
                    return END
                self._arrival = self._arrival or Signal("the next item")
                return self._arrival
            item = self._items.popleft()
            if len(self._items) <= _RESUME_AT:
                room, self._room = self._room, None
        if room is not None:
            room.set()
        return item

    def discard(self) -> bool:
        """Drop the items that are here, and all later ones. Returns whether any were here."""
        with self._lock:
            had_items, self._is_discarding = bool(self._items), True
            self._items.clear()
            room, self._room = self._room, None
        if room is not None:
            room.set()
        return had_items

    def end(self) -> None:
        """Note that the call has ended, so that no more items come."""
        with self._lock:
            self._has_ended = True
            arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival.set()
