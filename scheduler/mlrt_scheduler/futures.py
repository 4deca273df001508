"""Two kinds of one-shot result: `Future` inside one call, `Signal` across any boundary.

Neither takes a lock, so a finalizer may set a signal wherever the collector happens to run it.
A waiter registers, and then checks the result again. A setter stores the result, and then takes
each waiter with an atomic pop. At least one side sees the other, so each waiter wakes exactly once.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, TypeAlias

PENDING: Any = object()

# A resumable function call. The module `call` lists what it may yield.
Frame: TypeAlias = Generator[Any, Any, Any]


class Future:
    """A one-shot value passed between the streams of a call. One object is promise and future.

    A future never holds an error, because the first error stops the whole call.
    """

    __slots__ = ("value", "waiters", "setter")

    value: Any
    waiters: list[Stream]
    setter: object  # Set only in a traced call, to match awaits with their promise.


def new_future() -> Future:
    """Return a pending future. This is twice as quick as an `__init__`, and hand-offs are hot."""
    future = Future()
    future.value = PENDING
    future.waiters = []
    return future


class Stream(Future):
    """A call stack that runs in order. As a future, it resolves when the stack empties.

    `Call.spawn` makes streams.
    """

    __slots__ = ("frame", "callers", "waiting")

    frame: Frame  # The innermost frame.
    callers: list[Frame]  # The rest of the stack, outermost first.
    waiting: Future | Signal | None  # What the stream is suspended on.

    def close(self) -> None:
        self.frame.close()
        while self.callers:
            self.callers.pop().close()
        self.waiting = None


class Signal:
    """A value or an error that comes from outside a call, set from any thread."""

    __slots__ = ("description", "done", "value", "error", "_unset", "_callbacks")

    def __init__(self, description: str) -> None:
        self.description = description  # Completes "waiting for ..." in reports.
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self._unset = [True]  # The one setter that pops this item wins.
        self._callbacks: dict[Callable[[], object], bool] = {}

    def set(self, value: Any = None, error: BaseException | None = None) -> bool:
        """Resolve the signal. Returns False, and changes nothing, if it was resolved already."""
        try:
            self._unset.pop()
        except IndexError:
            return False
        self.value, self.error = value, error
        self.done = True
        for callback in self._callbacks.copy():
            self._fire(callback)
        return True

    def subscribe(self, callback: Callable[[], object]) -> None:
        """Call `callback` once: on the thread that resolves the signal, or now if it is done."""
        self._callbacks[callback] = True
        if self.done:
            self._fire(callback)

    def unsubscribe(self, callback: Callable[[], object]) -> None:
        self._callbacks.pop(callback, None)

    def _fire(self, callback: Callable[[], object]) -> None:
        if self._callbacks.pop(callback, False):
            callback()
