"""The promises and futures that Python code holds, outside any program."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Generator
from typing import Any

from mlrt.errors import BrokenPromiseError, DeadlineError, Error, InputError
from mlrt.execution.context import FREE_THREADED
from mlrt.runtime.host_futures import HostFuture, refuse_if_stuck, take_error
from mlrt.values.active_trace import refuse_in_trace
from mlrt_scheduler import hosts, interrupts
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.hosts import on_thread


def check_wait(timeout: object) -> None:
    """Raise `InputError` unless `timeout` can limit a wait. A negative one has run out already."""
    if timeout is not None and (not isinstance(timeout, numbers.Real) or math.isnan(timeout)):
        raise InputError(f"timeout must be a number of seconds, not {timeout!r}")


class Future(HostFuture):
    """A value that will arrive. Await it under trio or asyncio, any number of times.

    Get one from `Runtime.start` or `mlrt.promise`. It can be an input of any call. Cancelling a
    wait affects neither the future nor whatever is computing it.

    Example:
        >>> promise, future = mlrt.promise()
        >>> future.done()
        False
        >>> promise.set(3)
        >>> future.result()
        3
    """

    __slots__ = ()

    def done(self) -> bool:
        """Return whether the future has its value or its error."""
        return self._signal.done

    def result(self, timeout: float | None = None) -> Any:
        """Block this thread until the value arrives. Async code should await the future instead.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Returns:
            The value.

        Raises:
            DeadlineError: The timeout ran out. The future can still be waited for.
            Error: With no timeout, the wait would block the event loop that runs its call.
            Exception: The error with which the future failed.
        """
        check_wait(timeout)
        while timeout is None and self._owner and not self._signal.done:
            refuse_if_stuck(self, "`await future`")
            on_thread.wait(self._signal, interrupts.MAX_SLEEP_S)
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
        state = "pending"
        if self.done():
            state = "failed" if self._signal.error else "ready"
        return f"<mlrt.Future for {self._signal.description}: {state}>"


class Promise:
    """Resolves a future, once, from any thread. Get one from `mlrt.promise`.

    If the promise is dropped unset, its future fails with `BrokenPromiseError`.

    Example:
        >>> promise, future = mlrt.promise()
        >>> promise.fail(ValueError("no data"))
        >>> future.result()
        Traceback (most recent call last):
        ValueError: no data
    """

    __slots__ = ("_signal", "__weakref__")

    def __init__(self, signal: Signal) -> None:
        self._signal = signal

    @interrupts.protect
    def set(self, value: Any) -> None:
        """Give the future its value.

        Args:
            value: It is borrowed, so leave it alone until the calls that read it have ended.

        Raises:
            Error: The promise has already been set or failed.
        """
        refuse_in_trace("setting the host's promise", "Return the value, or set it in a kernel.")
        if not self._signal.set(value):
            raise Error("this promise has already been set or failed")

    @interrupts.protect
    def fail(self, error: Exception) -> None:
        """Make the future fail.

        Args:
            error: What waiting for the future raises. A call that has the future as an input
                raises it too if it is an `mlrt.Error`, and `BrokenPromiseError` otherwise.

        Raises:
            TypeError: `error` is not an exception.
            Error: The promise has already been set or failed.
        """
        if not isinstance(error, Exception):
            raise TypeError(f"fail() takes an exception, not {error!r}")
        if not self._signal.set(error=error):
            raise Error("this promise has already been set or failed")

    def __del__(self) -> None:
        if not self._signal.done:
            broken = BrokenPromiseError("a promise was dropped without being set")
            interrupts.protect(self._signal.set)(error=broken)


def promise() -> tuple[Promise, Future]:
    """Return a new promise and its future: what `mlrt.promise` returns outside traced code."""
    signal = Signal("a promise that the host holds")
    new_promise = _ownerless_promise() if FREE_THREADED else Promise(signal)
    new_promise._signal = signal
    return new_promise, Future(signal)


_spare_promises: list[Promise] = []
_SPARES_AT_ONCE = 256  # Spreads the cost of starting a thread.


def _ownerless_promise() -> Promise:
    """Return a promise that is finalized at once by whichever thread drops it last.

    Without the GIL, Python leaves finalizing to the thread that created an object, and that thread
    may be asleep, waiting for this very promise. An object has no such owner once its creator has
    dropped its references, so a short-lived thread creates the promises and then drops them.
    """
    from concurrent.futures import ThreadPoolExecutor

    while True:
        with contextlib.suppress(IndexError):
            return _spare_promises.pop()
        unused = Signal("nothing")
        try:
            with ThreadPoolExecutor(1, "mlrt-promises") as maker:
                spares = maker.submit(list, map(Promise, [unused] * _SPARES_AT_ONCE)).result()
                _spare_promises.extend(spares)
                maker.submit(spares.clear)
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            return Promise(unused)
