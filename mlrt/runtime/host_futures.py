"""The part of `mlrt.Future` that the runtime sees, when a future is an input of a call."""

from __future__ import annotations

from collections.abc import Callable

from mlrt_scheduler.futures import Signal


class HostFuture:
    """The base class of `mlrt.Future`: a signal that code outside any call can wait for."""

    __slots__ = ("_signal", "_on_error_seen", "__weakref__")

    def __init__(
        self, signal: Signal, seen: Callable[[BaseException], object] | None = None
    ) -> None:
        self._signal = signal
        self._on_error_seen = seen  # Tells a runtime that it need not raise this error itself.


def signal_of(future: HostFuture) -> Signal:
    return future._signal


def take_error(future: HostFuture) -> BaseException | None:
    """Return a finished future's error, if any. The caller must then report that error."""
    error = future._signal.error
    if error is not None and future._on_error_seen is not None:
        future._on_error_seen(error)
    return error
