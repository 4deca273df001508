"""Counts the fallbacks that `mlrt.try_call` takes, and warns of them without flooding the log."""

from __future__ import annotations

import logging
import math
import threading
import traceback
from time import monotonic

import attrs

from mlrt.errors import KernelError, printable

TIMEOUT = "timeout"
WARNING_PERIOD_S = 60.0
_log = logging.getLogger("mlrt")


@attrs.frozen
class FallbackStatistics:
    """How often one `try_call` has fallen back for one cause."""

    location: str
    cause: str  # "timeout", or the name of the exception's class.
    count: int


@attrs.define
class _Counter:
    count: int = 0
    warned_at: float = -math.inf


class Fallbacks:
    """The totals of one runtime, by site and cause."""

    def __init__(self) -> None:
        self._counters: dict[tuple[str, str], _Counter] = {}
        self._lock = threading.Lock()

    def timed_out(self, location: str, timeout: float | None) -> None:
        self._record(location, TIMEOUT, f"no result in {timeout} s")

    def failed(self, location: str, error: BaseException) -> None:
        cause = (error.__cause__ if isinstance(error, KernelError) else None) or error
        reason = str(error)
        if cause is not error and (frames := list(traceback.walk_tb(cause.__traceback__))):
            frame, line = frames[-1]
            reason += f" (raised at {frame.f_code.co_filename}:{line})"
        self._record(location, type(cause).__name__, reason)

    def statistics(self) -> tuple[FallbackStatistics, ...]:
        counters = self._counters.copy()
        return tuple(FallbackStatistics(*key, each.count) for key, each in counters.items())

    def _record(self, location: str, cause: str, reason: str) -> None:
        now = monotonic()
        with self._lock:
            counter = self._counters.setdefault((location, cause), _Counter())
            counter.count = count = counter.count + 1
            if warn := now >= counter.warned_at + WARNING_PERIOD_S:
                counter.warned_at = now
        _log.log(
            logging.WARNING if warn else logging.INFO,
            "%s: mlrt.try_call falls back: %s%s",
            printable(location),
            printable(reason).replace("\n", "\\n"),
            f" ({count} times so far)" if count > 1 else "",
        )
