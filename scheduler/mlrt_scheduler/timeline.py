"""Turns a trace's events into spans for each stream, and finds the critical path among them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import attrs

from mlrt_scheduler.semaphores import ADMISSION
from mlrt_scheduler.trace import Mark

# "blocked" is waiting for another stream, and "ready" for a thread: neither is on a critical path.
State: TypeAlias = Literal["compute", "io", "worker", "scheduling", "ready", "blocked"]
_RUNNING = "running"  # Becomes compute where an op claims it, and scheduling elsewhere.


@attrs.define
class Span:
    stream: int
    state: Any
    start: int
    end: int
    thread: int | None = None
    op_id: Any = None
    waiting_for: str = ""  # What it waits for outside.
    cause: int | None = None  # The stream that ended its wait.


@attrs.define
class Lane:
    """One stream's spans, which follow one another with no gap."""

    number: int
    parent: int | None
    spans: list[Span]


class Timeline:
    """Give it each of the scheduler's events, tell it of ops with `claim`, and then `close` it."""

    def __init__(self, began: int) -> None:
        self.began = self.ended = began
        self.lanes: list[Lane] = []
        self._lanes: dict[object, Lane] = {}
        self._running: dict[int, Lane] = {}
        self._cut: set[int] = set()
        self._last_cut: dict[int, Lane] = {}  # By thread: what held up the call that it stopped.

    def running(self, thread: int) -> Lane | None:
        return self._running.get(thread)

    def lane(self, stream: object) -> Lane | None:
        return self._lanes.get(stream)

    def add(self, mark: Mark, time: int, thread: int, stream: object, detail: Any) -> None:
        actor, cut = self._running.get(thread), self._last_cut.pop(thread, None)
        if mark in (Mark.RUNS, Mark.PAUSED):
            self._running.pop(thread, None)
            if actor is not None and actor.spans[-1].thread == thread:  # Else it has moved on.
                self._enter(actor, "blocked", time)
            if mark is Mark.PAUSED:
                return
        lane = self._lanes.get(stream)
        if lane is None:
            lane = Lane(len(self.lanes), None if actor is None else actor.number, [])
            start = time if self.lanes else self.began
            lane.spans.append(Span(lane.number, "scheduling", start, start))
            self.lanes.append(lane)
            self._lanes[stream] = lane
        last = lane.spans[-1]
        if mark is Mark.RUNS:
            self._running[thread] = lane
            self._enter(lane, _RUNNING, time).thread = thread
        elif mark is Mark.CUT:
            self._cut.add(lane.number)
            if cut := cut if last.state == "blocked" else lane:
                self._last_cut[thread] = cut
            if last.state not in ("blocked", _RUNNING):  # A running kernel goes on to its end.
                self._enter(lane, "blocked", time)
        elif lane.number in self._cut:
            pass
        elif mark is Mark.OUTSIDE:
            self._enter(lane, "worker" if detail == ADMISSION else "io", time).waiting_for = detail
        elif mark in (Mark.QUEUED, Mark.SEATED):
            if last.state == "blocked":  # It stopped for want of a seat.
                last.state = "ready"
            self._enter(lane, "worker" if mark is Mark.QUEUED else "scheduling", time)
        else:
            actor = actor or (cut if mark is Mark.WOKEN else None)
            if last.state in ("blocked", "io") and actor is not None and actor is not lane:
                last.state, last.cause = "blocked", actor.number
            self._enter(lane, "ready", time)

    @staticmethod
    def _enter(lane: Lane, state: str, time: int) -> Span:
        last = lane.spans[-1]
        last.end = max(last.start, time)  # Threads may log a little out of order.
        lane.spans.append(Span(lane.number, state, last.end, last.end))
        return lane.spans[-1]

    def claim(self, lane: Lane, op_id: Any, start: int, end: int, computes: bool) -> int:
        """Mark an op that has just ended. Returns how long it computed, or else last waited."""
        spans = lane.spans
        first = len(spans) - 1
        while first and spans[first].start > start:
            first -= 1
        if computes:
            # What comes before its last turn on a thread is its wait for that turn.
            running = spans[-1]
            if running.state != _RUNNING:
                return 0
            self._enter(lane, "compute", start).op_id = op_id
            self._enter(lane, _RUNNING, end)
            spans[-2].thread = spans[-1].thread = running.thread
            return spans[-2].end - spans[-2].start
        # Its earlier waits were for a resource or a thread, and keep those names.
        wait = next((span for span in reversed(spans[first:]) if span.waiting_for), None)
        if wait is None:
            return 0
        wait.op_id = op_id
        return wait.end - wait.start

    def close(self, ended: int) -> None:
        self.ended = ended
        for lane in self.lanes:
            lane.spans[-1].end = max(lane.spans[-1].start, ended)
            if lane.spans[-1].state == "blocked":  # It has returned, or will never go on.
                lane.spans.pop()
            lane.spans = [span for span in lane.spans if span.end > span.start]
            for span in lane.spans:
                span.state = "scheduling" if span.state == _RUNNING else span.state

    def critical_path(self) -> list[Span]:
        """Spans that cover the call exactly, each of which the next had to wait for."""
        busy = _union([s for lane in self.lanes for s in lane.spans if s.state == "compute"])
        starts = [[span.start for span in lane.spans] for lane in self.lanes]
        path: list[Span] = []
        live = (lane for lane in self.lanes if lane.spans)
        lane = max(live, key=lambda lane: lane.spans[-1].end, default=None)
        now, tried = self.ended, set()
        while now > self.began:
            index = -1 if lane is None else bisect.bisect_left(starts[lane.number], now) - 1
            if lane is None:
                span = Span(0, "scheduling", self.began, now)
            elif index < 0:
                lane = None if lane.parent is None else self.lanes[lane.parent]
                continue
            elif (span := lane.spans[index]).end < now:
                span = Span(lane.number, "scheduling", span.end, now)
            elif span.cause is not None and span.end == now and (lane.number, now) not in tried:
                tried.add((lane.number, now))
                lane = self.lanes[span.cause]
                continue
            span = attrs.evolve(span, start=max(span.start, self.began), end=now)
            if span.state in ("ready", "blocked"):
                path += reversed(list(_behind_compute(span, busy)))
            else:
                path.append(span)
            now = span.start
        return path[::-1]


def _union(spans: list[Span]) -> list[int]:
    """The times at which some span starts, and then none goes on, in turn."""
    edges: list[int] = []
    for span in sorted(spans, key=lambda span: span.start):
        if edges and span.start <= edges[-1]:
            edges[-1] = max(edges[-1], span.end)
        else:
            edges += [span.start, span.end]
    return edges


def _behind_compute(span: Span, busy: list[int]) -> Iterator[Span]:
    """A ready stream waits for a worker while others of its call compute."""
    low, high = bisect.bisect_right(busy, span.start), bisect.bisect_left(busy, span.end)
    for index, edges in enumerate(itertools.pairwise([span.start, *busy[low:high], span.end]), low):
        yield Span(span.stream, "worker" if index % 2 else "scheduling", *edges)
