"""Writes a profile in Chrome's trace event format, which Perfetto opens.

Each call becomes a process, and each stream a thread. The format's times are in microseconds.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

from mlrt.profiler.records import Call, Record, Span, Subject

_PATH_THREAD = 1  # The thread that shows the critical path.
_FIRST_STREAM_THREAD = 2


def render(record: Record) -> str:
    events: list[dict[str, Any]] = []
    process_ids = itertools.count(1)
    for subject in record.subjects:
        for name, call in subject.timelines.items():
            call_events = [
                _name_event("process", 0, f"{subject.title}, {name} call"),
                *_timeline_events(subject, call),
                *_flow_events(call, first_id=len(events)),
            ]
            process = {"pid": next(process_ids)}
            events += [event | process for event in call_events]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, separators=(",", ":"))


def _name_event(scope: str, thread: int, name: str) -> dict[str, Any]:
    """Return the metadata event that names a "process" or a "thread"."""
    return {"ph": "M", "name": f"{scope}_name", "tid": thread, "args": {"name": name}}


def _slice_event(thread: int, name: str, category: str, start: int, end: int) -> dict[str, Any]:
    times = {"ts": start / 1000, "dur": (end - start) / 1000}
    return {"ph": "X", "tid": thread, "name": name, "cat": category} | times


def _timeline_events(subject: Subject, call: Call) -> Iterator[dict[str, Any]]:
    def span_event(thread: int, span: Span) -> dict[str, Any]:
        event = _slice_event(thread, subject.label(span), span.state, span.start, span.end)
        if span.kernel is None:
            return event
        kernel = subject.kernels[span.kernel]
        return event | {"args": {"location": kernel.location, "predicted_ns": kernel.predicted}}

    yield _name_event("thread", _PATH_THREAD, "critical path")
    for thread, stream in enumerate(call.streams, _FIRST_STREAM_THREAD):
        yield _name_event("thread", thread, f"@{stream.function}")
    yield from (span_event(_PATH_THREAD, span) for span in call.path)
    yield from (span_event(_FIRST_STREAM_THREAD + span.stream, span) for span in call.spans)
    for time, live_bytes in call.memory:
        yield {"ph": "C", "name": "live tensors", "ts": time / 1000, "args": {"bytes": live_bytes}}


def _flow_events(call: Call, first_id: int) -> Iterator[dict[str, Any]]:
    """Yield an arrow for each handoff. Each end attaches to the slice that surrounds it."""
    for number, handoff in enumerate(call.handoffs, first_id):
        arrow = {"name": "promise", "cat": "handoff", "id": number, "bp": "e"}
        ends = ("s", handoff.source, handoff.sent), ("f", handoff.target, handoff.received)
        for phase, stream, time in ends:
            yield arrow | {"ph": phase, "tid": _FIRST_STREAM_THREAD + stream, "ts": time / 1000}
