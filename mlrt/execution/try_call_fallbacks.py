"""Counts the fallbacks that `mlrt.try_call` takes, and warns of them without flooding the log."""

from __future__ import annotations

import logging
import math
import threading
import traceback
from time import monotonic

import attrs

from mlrt.errors import KernelError, escape_controls

TIMEOUT = "timeout"
WARNING_PERIOD_S = 60.0  # One location and cause warns at most this often, and else logs as INFO.
_log = logging.getLogger("mlrt")


@attrs.frozen
class FallbackStatistics:
    """How often one `try_call` has fallen back for one cause.

    Attributes:
        location: Where the `try_call` is, in the source or the model.
        cause: "timeout", or the name of the exception's class.
        count: How many times it has fallen back for that cause.
    """

    location: str
    cause: str
    count: int


@attrs.define
class _Counter:
    count: int = 0
    warned_at: float = -math.inf


class Fallbacks:
    """The fallback counters of one runtime, by location and cause. It is thread-safe."""

    def __init__(self) -> None:
        self._counters: dict[tuple[str, str], _Counter] = {}
        self._lock = threading.Lock()

    def timed_out(self, location: str, timeout: float | None) -> str:
        """Count an attempt that took too long, and return its cause."""
        return self._record(location, TIMEOUT, f"no result in {timeout} s")

    def failed(self, location: str, error: BaseException) -> str:
        """Count a failed attempt, and return its cause. For a `KernelError` that is its own."""
        cause = (error.__cause__ if isinstance(error, KernelError) else None) or error
        reason = str(error)
        if cause is not error and (frames := list(traceback.walk_tb(cause.__traceback__))):
            frame, line = frames[-1]
            reason += f" (raised at {frame.f_code.co_filename}:{line})"
        return self._record(location, type(cause).__name__, reason)

    def statistics(self) -> tuple[FallbackStatistics, ...]:
        counters = self._counters.copy()
        return tuple(
            FallbackStatistics(location, cause, counter.count)
            for (location, cause), counter in counters.items()
        )

    def _record(self, location: str, cause: str, reason: str) -> str:
        now = monotonic()
        with self._lock:
            counter = self._counters.setdefault((location, cause), _Counter())
            counter.count = count = counter.count + 1
            if should_warn := now >= counter.warned_at + WARNING_PERIOD_S:
                counter.warned_at = now
        _log.log(
            logging.WARNING if should_warn else logging.INFO,
            "%s: mlrt.try_call falls back: %s%s",
            escape_controls(location),
            escape_controls(reason).replace("\n", "\\n"),
            f" ({count} times so far)" if count > 1 else "",
        )
        return cause
