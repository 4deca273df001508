"""A profile in Chrome's trace event format: a process for each call, a thread for each stream."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from mlrt.profiler.records import Call, Record, Span, Subject

_PATH = 1  # The thread that shows the critical path. Streams follow it.


def trace(record: Record) -> str:
    events: list[dict[str, Any]] = []
    shown = [(s, name, call) for s in record.subjects for name, call in s.shown.items()]
    for process, (subject, name, call) in enumerate(shown, 1):
        title = _name("process", 0, f"{subject.title}, {name} call")
        own = [title, *_call(subject, call), *_arrows(call, len(events))]
        events += [event | {"pid": process} for event in own]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, separators=(",", ":"))


def _name(of: str, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{of}_name", "tid": thread, "args": {"name": name}}


def _slice(thread: int, name: str, category: str, start: int, end: int) -> dict[str, Any]:
    times = {"ts": start / 1000, "dur": (end - start) / 1000}
    return {"ph": "X", "tid": thread, "name": name, "cat": category} | times


def _call(subject: Subject, call: Call) -> Iterator[dict[str, Any]]:
    def of_span(thread: int, span: Span) -> dict[str, Any]:
        event = _slice(thread, subject.label(span), span.state, span.start, span.end)
        if span.kernel is None:
            return event
        kernel = subject.kernels[span.kernel]
        return event | {"args": {"location": kernel.location, "predicted_ns": kernel.predicted}}

    yield _name("thread", _PATH, "critical path")
    for thread, stream in enumerate(call.streams, _PATH + 1):
        yield _name("thread", thread, f"@{stream.function}")
    yield from (of_span(_PATH, span) for span in call.path)
    yield from (of_span(_PATH + 1 + span.stream, span) for span in call.spans)
    for time, level in call.memory:
        yield {"ph": "C", "name": "live tensors", "ts": time / 1000, "args": {"bytes": level}}


def _arrows(call: Call, first_id: int) -> Iterator[dict[str, Any]]:
    """Each end of an arrow attaches to the slice that surrounds it."""
    for number, handoff in enumerate(call.handoffs, first_id):
        arrow = {"name": "promise", "cat": "handoff", "id": number, "bp": "e"}
        ends = ("s", handoff.source, handoff.sent), ("f", handoff.target, handoff.received)
        for phase, stream, time in ends:
            yield arrow | {"ph": phase, "tid": _PATH + 1 + stream, "ts": time / 1000}
