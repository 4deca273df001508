"""First-come, first-served access to something limited, from any thread, stream or task."""

from __future__ import annotations

import threading
from collections import OrderedDict

from mlrt_scheduler import forks
from mlrt_scheduler.futures import Signal

MAX_BLOCKING_THREADS = 1024
ADMISSION = "a place among the calls in flight"


class Permit:
    """A place in a line. Its signal is set when the turn comes."""

    __slots__ = ("signal", "_line")

    def __init__(self, line: FifoSemaphore) -> None:
        self.signal = Signal(line.description)
        self._line = line

    def release(self) -> None:
        """End the turn, or stop waiting for it. Leaving twice does nothing."""
        self._line.remove(self)


class FifoSemaphore:
    """Serves `width` turns at a time."""

    def __init__(self, description: str, width: int = 1) -> None:
        self.description, self.width = description, width
        self._serving: set[Permit] = set()
        self._waiting: OrderedDict[Permit, None] = OrderedDict()
        self._lock = threading.RLock()  # A frame that is collected leaves from a finalizer.

    @property
    def serving(self) -> int:
        return len(self._serving)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def request(self) -> Permit:
        turn = self.try_request(None)
        assert turn is not None
        return turn

    def try_request(self, most_waiting: int | None) -> Permit | None:
        """None if the turn would have to wait behind `most_waiting` others."""
        turn = Permit(self)
        with self._lock:
            if len(self._serving) < self.width:
                self._serving.add(turn)
                turn.signal.set()
            elif most_waiting is None or len(self._waiting) < most_waiting:
                self._waiting[turn] = None
            else:
                return None
        return turn

    def remove(self, turn: Permit) -> None:
        with self._lock:
            self._waiting.pop(turn, None)
            self._serving.discard(turn)
            if not self._waiting or len(self._serving) >= self.width:
                return
            following, _ = self._waiting.popitem(last=False)
            self._serving.add(following)
        following.signal.set()


_lines: dict[str | None, FifoSemaphore] = {}


def resource(name: str) -> FifoSemaphore:
    """Resources belong to the process, since what they guard does."""
    return _lines.get(name) or _lines.setdefault(name, FifoSemaphore(f"resource {name!r}"))


def blocking_threads() -> FifoSemaphore:
    return _lines.get(None) or _lines.setdefault(
        None, FifoSemaphore("a thread for a blocking kernel", MAX_BLOCKING_THREADS)
    )


forks.in_child(_lines.clear)  # Their holders did not come along.
