"""A log of what one call's streams do. `timeline` makes sense of it afterwards.

The scheduler's hot loop has no hook. A traced call gets a ready queue that logs, so a call that
is not traced pays nothing.

An event is `(what, nanoseconds, thread, subject, detail)`. The scheduler logs a `Mark`, about a
stream. Frames log anything else, for an op that has just ended; its subject is when it began.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from mlrt_scheduler.futures import Stream

MAX_EVENTS = 1_000_000


class Mark(enum.Enum):
    READY = enum.auto()
    RUNS = enum.auto()
    PAUSED = enum.auto()  # Whichever stream this thread was running.
    QUEUED = enum.auto()  # It needs a seat.
    SEATED = enum.auto()
    OUTSIDE = enum.auto()  # The detail says what it waits for.
    WOKEN = enum.auto()
    CUT = enum.auto()  # Its call has failed or timed out, so it starts nothing more.
    FULL = enum.auto()  # Nothing later is logged.


class Trace:
    def __init__(self) -> None:
        self.events: list[Any] = []
        self.note: Callable[[Any], object] = self.events.append
        self.began = self.ended = perf_counter_ns()

    def mark(self, mark: Mark, stream: object = None, detail: object = None) -> None:
        if len(self.events) >= MAX_EVENTS:
            note, self.note = self.note, id  # Any quick function that keeps nothing.
            note((Mark.FULL, perf_counter_ns(), get_ident(), None, None))
        self.note((mark, perf_counter_ns(), get_ident(), stream, detail))


class LoggedQueue(deque[Stream]):
    trace: Trace

    def append(self, stream: Stream) -> None:
        self.trace.mark(Mark.READY, stream)
        super().append(stream)

    def popleft(self) -> Stream:
        stream = super().popleft()
        self.trace.mark(Mark.RUNS, stream)
        return stream
