"""`mlrt.spawn` and `mlrt.promise` as plain Python, for a function whose decorator is removed.

A spawned function runs at once, on the calling thread, so that a debugger can step into it. But
while some promise is unset, the function might wait for code that comes after the `spawn`. It then
gets a thread of its own.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mlrt.api import futures
from mlrt.api.futures import Future, Promise
from mlrt.errors import Error, InputError
from mlrt.tracing import untraced
from mlrt.values import conversion, pytrees
from mlrt.values.lazy_coroutine import value_of
from mlrt_ops.core.types import RuleError, Type
from mlrt_scheduler.futures import Signal

_log = logging.getLogger("mlrt")
# The future of each promise from `promise` that is still alive.
_futures: weakref.WeakKeyDictionary[Promise, Future] = weakref.WeakKeyDictionary()


class _TypedPromise(Promise):
    """A promise that converts its value to a declared type, as that of traced code does."""

    __slots__ = ("_declared",)

    def __init__(self, signal: Signal, declared: Type) -> None:
        super().__init__(signal)
        self._declared = declared

    def set(self, value: Any) -> None:
        try:
            value = conversion.convert(value_of(value), self._declared, {})
        except RuleError as error:
            raise InputError(f"this does not fit the promise: {error}") from None
        super().set(value)


def promise(declared: Type | None) -> tuple[Promise, Future]:
    if declared is None:
        new_promise, future = futures.promise()
    else:
        signal = Signal("a promise that the host holds")
        new_promise, future = _TypedPromise(signal, declared), Future(signal)
    _futures[new_promise] = future
    return new_promise, future


def spawn(function: Callable[..., Any], operands: Sequence[Any]) -> Future:
    """Run `function`, here or on a thread, and return the future of its result."""
    on_thread = _some_promise_is_unset()
    result, future = promise(None) if on_thread else futures.promise()

    def run() -> None:
        result.set(untraced.call_to_end(function, operands))

    def run_on_thread() -> None:
        try:
            run()
        except Exception as error:
            # In a program this would fail the whole call. Here nobody may ever ask for the result.
            _log.error("a function that mlrt.spawn started has failed", exc_info=error)
            for unset in (result, *_promises_of(function, operands)):
                with contextlib.suppress(Error):  # It has been set.
                    unset.fail(error)

    if on_thread:
        context = contextvars.copy_context()
        threading.Thread(None, context.run, "mlrt-spawn", [run_on_thread], daemon=True).start()
    else:
        run()
    return future


def _some_promise_is_unset() -> bool:
    alive = (reference() for reference in _futures.keyrefs())  # A copy, so threads may add more.
    return any(x is not None and not _futures[x].done() for x in alive)


def _promises_of(function: Callable[..., Any], operands: Sequence[Any]) -> list[Promise]:
    """The promises that a function was given, or that it uses from the code around it."""
    closure = []
    for cell in (function.__closure__ or ()) if inspect.isfunction(function) else ():
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            closure.append(cell.cell_contents)
    return [x for x in pytrees.flatten([closure, list(operands)])[0] if isinstance(x, Promise)]
