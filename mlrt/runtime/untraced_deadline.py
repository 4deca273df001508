"""The deadline of an `mlrt.try_call` that runs as plain Python.

Nothing can interrupt Python code. So the calls of programs and kernels that the code waits for
limit themselves by `time_left`, and the `try_call` looks at the clock when the code returns.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from time import monotonic

import attrs


@attrs.define
class Deadline:
    """The time by which an attempt must end. A `timeout` of None means never."""

    timeout: float | None
    began: float = attrs.Factory(monotonic)

    def time_left(self) -> float | None:
        """The seconds until it passes. Under a debugger, which pauses, each wait gets them all."""
        if self.timeout is None or _is_being_debugged():
            return self.timeout
        return max(0.0, self.timeout - (monotonic() - self.began))


_DEADLINES: contextvars.ContextVar[tuple[Deadline, ...]] = contextvars.ContextVar(
    "mlrt.deadlines", default=()
)


@contextlib.contextmanager
def within(timeout: float | None) -> Iterator[Deadline]:
    """Limit the waits inside the `with` to `timeout` seconds in all, unless that is None."""
    deadline = Deadline(timeout)
    token = _DEADLINES.set((*_DEADLINES.get(), deadline))
    try:
        yield deadline
    finally:
        deadline.timeout = None  # A task that was started inside may live on, with this context.
        _DEADLINES.reset(token)


def time_left(timeout: float | None = None) -> float | None:
    """The seconds that a wait may take, given its own `timeout`. None means no limit."""
    if not (deadlines := _DEADLINES.get()):
        return timeout
    limits = (timeout, *(deadline.time_left() for deadline in deadlines))
    return min((seconds for seconds in limits if seconds is not None), default=None)


def _is_being_debugged() -> bool:
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        return True
    tracer = sys.gettrace()
    owner = getattr(tracer, "__self__", tracer)
    return tracer is not None and not type(owner).__module__.startswith("coverage")
