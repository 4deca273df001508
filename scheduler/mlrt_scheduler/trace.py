"""The event log of one call. `timeline` turns it into spans afterwards.

The scheduler's hot loop has no logging hook. Instead a traced call gets a ready queue that logs,
so a call that is not traced pays nothing.

An event is a tuple `(kind, nanoseconds, thread, subject, detail)`. In the scheduler's events,
`kind` is a `Mark` and `subject` is a stream. Frames log events of any other kind, each for an op
that has just ended, and their `subject` is the time at which the op began.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from mlrt_scheduler.futures import Stream

MAX_EVENTS = 1_000_000  # Bounds the memory that the log of a long call takes.
# The descriptions of two signals whose waits are not I/O.
BATCH = "its batch"
SAME_PLAN = "another call to make the same native plan"


class Mark(enum.Enum):
    """The kind of a scheduler event: what has just happened to a stream."""

    READY = enum.auto()  # The stream joined the ready queue.
    RUNS = enum.auto()  # The logging thread resumed the stream.
    PAUSED = enum.auto()  # The logging thread stopped running streams. There is no subject.
    QUEUED = enum.auto()  # The stream became a job, and waits for a worker slot.
    GOT_SLOT = enum.auto()  # The stream's job got a worker slot.
    OUTSIDE = enum.auto()  # The stream waits for a signal, which the event's detail describes.
    WOKEN = enum.auto()  # That signal was set.
    CUT = enum.auto()  # The stream's call has failed or timed out, so it starts nothing more.
    FULL = enum.auto()  # The log is full, and nothing later is logged. There is no subject.


class Trace:
    """A list of events, to which any thread may add with `note(event)` or `mark`."""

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
    """A ready queue that logs when a stream becomes ready and when it runs."""

    trace: Trace

    def append(self, stream: Stream) -> None:
        self.trace.mark(Mark.READY, stream)
        super().append(stream)

    def popleft(self) -> Stream:
        stream = super().popleft()
        self.trace.mark(Mark.RUNS, stream)
        return stream
