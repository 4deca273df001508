"""The part of `mlrt.Future` that the runtime sees, when a future is an input of a call."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from mlrt.errors import Error
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.pool import Job


class Owner(NamedTuple):
    """The thread whose event loop runs a started call, and that call's `activity`."""

    thread: int
    activity: set[Any]


class HostFuture:
    """The base class of `mlrt.Future`: a signal that code outside any call can wait for."""

    __slots__ = ("_signal", "_on_error_seen", "_owner", "__weakref__")

    def __init__(
        self,
        signal: Signal,
        seen: Callable[[BaseException], object] | None = None,
        owner: Owner | None = None,
    ) -> None:
        self._signal, self._owner = signal, owner
        self._on_error_seen = seen  # Tells a runtime that it need not raise this error itself.


def signal_of(future: HostFuture) -> Signal:
    return future._signal


def refuse_if_stuck(future: HostFuture, remedy: str) -> None:
    """Raise `Error` if only this thread's event loop could take the future's call any further."""
    if (owner := future._owner) is None or owner.thread != get_ident():
        return
    if not any(isinstance(x, Job) for x in owner.activity.copy()) and not future._signal.done:
        raise Error(
            f"waiting for {future._signal.description} would block the event loop that runs "
            f"that call: use {remedy}"
        )


def take_error(future: HostFuture) -> BaseException | None:
    """Return a finished future's error, if any. The caller must then report that error."""
    error = future._signal.error
    if error is not None and future._on_error_seen is not None:
        future._on_error_seen(error)
    return error
