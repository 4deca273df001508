"""Promises and futures that the host holds."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

from mlrt.errors import BrokenPromiseError, DeadlineError, Error
from mlrt.execution.context import FREE_THREADED
from mlrt.runtime.host_futures import HostFuture, take_error
from mlrt.values.active_trace import refuse_in_trace
from mlrt_scheduler import hosts, interrupts
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.hosts import on_thread


class Future(HostFuture):
    """A value that will arrive. Await it under trio or asyncio, any number of times.

    Cancelling a wait affects neither the future nor whatever is computing it.
    """

    __slots__ = ()

    def done(self) -> bool:
        """Whether it has its value, or its error."""
        return self._signal.done

    def result(self, timeout: float | None = None) -> Any:
        """Block this thread until the value arrives. Async code should await the future instead."""
        if not self._signal.done:
            on_thread.wait(self._signal, timeout)
            if not self._signal.done:
                raise DeadlineError(f"waited {timeout} s for {self._signal.description}")
        if (error := take_error(self)) is not None:
            raise error.with_traceback(None)
        return self._signal.value

    def __await__(self) -> Generator[Any, None, Any]:
        yield from hosts.current().wait(self._signal).__await__()
        return self.result()

    def __repr__(self) -> str:
        state = "pending" if not self.done() else "failed" if self._signal.error else "ready"
        return f"<mlrt.Future for {self._signal.description}: {state}>"


class Promise:
    """The way to resolve a future, once, from any thread. If it is dropped unset, the future
    fails with `BrokenPromiseError`."""

    __slots__ = ("_signal", "__weakref__")

    def __init__(self, signal: Signal) -> None:
        self._signal = signal

    @interrupts.protect
    def set(self, value: Any) -> None:
        """The value is borrowed: leave it alone until the calls that read it have ended."""
        refuse_in_trace("setting the host's promise", "Return the value, or set it in a kernel.")
        if not self._signal.set(value):
            raise Error("this promise has already been set or failed")

    @interrupts.protect
    def fail(self, error: Exception) -> None:
        if not isinstance(error, Exception):
            raise TypeError(f"fail() takes an exception, not {error!r}")
        if not self._signal.set(error=error):
            raise Error("this promise has already been set or failed")

    def __del__(self) -> None:
        if not self._signal.done:
            broken = BrokenPromiseError("a promise was dropped without being set")
            interrupts.protect(self._signal.set)(error=broken)


def promise() -> tuple[Promise, Future]:
    """A promise and its future. The future can be any input of a call."""
    signal = Signal("a promise that the host holds")
    made = _ownerless() if FREE_THREADED else Promise(signal)
    made._signal = signal
    return made, Future(signal)


_blanks: list[Promise] = []


def _ownerless() -> Promise:
    """A promise that whichever thread drops it last will finalize at once.

    Without the GIL, that is left to the thread that made an object, which may be asleep, waiting
    for this very promise. But an object has no owner once its maker has let go of it first.
    """
    from concurrent.futures import ThreadPoolExecutor

    while True:
        with contextlib.suppress(IndexError):
            return _blanks.pop()
        unused = Signal("nothing")
        try:
            with ThreadPoolExecutor(1, "mlrt-promises") as maker:
                made = maker.submit(list, map(Promise, [unused] * 256)).result()
                _blanks.extend(made)
                maker.submit(made.clear)
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            return Promise(unused)
