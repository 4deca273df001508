"""Turns a trace's events into spans for each stream, and finds the critical path among them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import attrs

from mlrt_scheduler.semaphores import ADMISSION
from mlrt_scheduler.trace import BATCH, SAME_PLAN, Mark

# "io" is a wait for the outside, and "worker" for a worker slot or for admission. "blocked" is a
# wait for another stream, and "ready" for a thread: neither of those two is on a critical path.
# Those after them come from events that the scheduler knows nothing of.
State: TypeAlias = Literal[
    "compute", "io", "worker", "scheduling", "ready", "blocked",
    "planning", "batch_wait", "batch_compute", "gc", "off_cpu",
]  # fmt: skip
_RUNNING = "running"  # Becomes "compute" where an op claims the time, and "scheduling" elsewhere.
_WAITS = ("ready", "blocked")
_END = attrgetter("end")
_STATE_BY_SIGNAL = {ADMISSION: "worker", BATCH: "batch_wait", SAME_PLAN: "planning"}


@attrs.define
class Span:
    """An interval, in nanoseconds, that one stream spent in one `State`."""

    stream: int
    state: Any
    start: int
    end: int
    thread: int | None = None  # The one that was running it.
    op_id: Any = None
    what: str = ""  # In a wait for the outside, the description of the signal.
    cause: int | None = None  # The stream that ended this wait.
    next_thread: int | None = None  # The thread, not busy with other streams, that ended this wait.
    asleep: int = 0  # For how much of it `thread` slept.
    is_final: bool = False  # It comes from another timeline, whose losses have been deducted.


@attrs.define(eq=False)
class Lane:
    """The timeline of a stream: spans that follow one another with no gap."""

    number: int
    parent: int | None  # The stream that spawned this one.
    spans: list[Span]


class Timeline:
    """The timeline of a call, with a `Lane` for each stream.

    To build one, pass it the scheduler's events with `add`, and the ops with `claim` or
    `claim_wait`, in the order of the log. Then `close` it.

    Attributes:
        tail: The time after the last lane has ended, in which the call's owner takes the results.
    """

    def __init__(self, began: int, owner: int | None = None) -> None:
        self.began = self.ended = began
        self.lanes: list[Lane] = []
        self.tail: list[Span] = []
        self._owner = owner
        # The owner may plan before the first stream exists, and that stream then takes this lane.
        self._first_lane = Lane(0, None, [Span(0, _RUNNING, began, began, owner)])
        self._lanes_by_stream: dict[object, Lane] = {}
        self._running_by_thread: dict[int, Lane] = {}
        self._cut_streams: set[int] = set()
        # For a thread whose last event stopped a call: the lane that was holding that call up.
        self._cut_by_thread: dict[int, Lane] = {}

    def running(self, thread: int) -> Lane | None:
        """Return the lane of the stream that `thread` is running, as of the last event."""
        return self._running_by_thread.get(thread) if self.lanes else self._first_lane

    def lane(self, stream: object) -> Lane | None:
        return self._lanes_by_stream.get(stream)

    def add(self, mark: Mark, time: int, thread: int, stream: object, detail: Any) -> None:
        """Apply one of the scheduler's events."""
        running = self._running_by_thread.get(thread)
        just_cut = self._cut_by_thread.pop(thread, None)
        if mark in (Mark.RUNS, Mark.PAUSED):
            self._running_by_thread.pop(thread, None)
            # The stream that this thread was running may already be in a later state.
            if running is not None and running.spans[-1].thread == thread:
                _begin_span(running, "blocked", time)
            if mark is Mark.PAUSED:
                return
        lane = self._lanes_by_stream.get(stream) or self._new_lane(stream, running, time)
        if mark is Mark.RUNS:
            self._running_by_thread[thread] = lane
            if running in (None, lane):
                for wait in itertools.takewhile(_awaits_thread, reversed(lane.spans)):
                    wait.next_thread = thread
            _begin_span(lane, _RUNNING, time).thread = thread
        elif mark is Mark.CUT:
            self._cut(lane, time, thread, just_cut)
        elif lane.number not in self._cut_streams:
            # A call that times out wakes its caller, which was really waiting for the cut lane.
            waker = running or (just_cut if mark is Mark.WOKEN else None)
            if mark is Mark.QUEUED and lane.spans[-1].state == "blocked":
                lane.spans[-1].next_thread = thread  # Since it paused, that was queueing it.
            _begin_wait(lane, mark, time, detail, waker)

    def _new_lane(self, stream: object, parent: Lane | None, time: int) -> Lane:
        lane = self._first_lane
        if number := len(self.lanes):
            first_span = Span(number, "scheduling", time, time)
            lane = Lane(number, None if parent is None else parent.number, [first_span])
        self.lanes.append(lane)
        self._lanes_by_stream[stream] = lane
        return lane

    def _cut(self, lane: Lane, time: int, thread: int, previously_cut: Lane | None) -> None:
        """End a lane whose call has stopped. A thread logs the cuts of one call in a row."""
        self._cut_streams.add(lane.number)
        state = lane.spans[-1].state
        if culprit := previously_cut if state == "blocked" else lane:
            self._cut_by_thread[thread] = culprit
        if state not in ("blocked", _RUNNING):  # A running kernel goes on to its end.
            _begin_span(lane, "blocked", time)

    def running_ns(self, lane: Lane, start: int, end: int) -> int:
        """Return how much of an interval that has just ended `claim` can give to ops."""
        spans = lane.spans[_index_at(lane, start) :]
        return sum(
            max(0, (end if span is spans[-1] else span.end) - max(start, span.start))
            for span in spans
            if span.state == _RUNNING
        )

    def claim(
        self, lane: Lane, start: int, end: int, ops: Sequence[tuple[Any, int]]
    ) -> list[list[Span]]:
        """Give ops, one after another, the time that a stream ran in an interval that has ended.

        `ops` has each one's id and nanoseconds. Returns the spans of each. An op has several if it
        gave up its worker in mid-run, and none if there is no time left for it.
        """
        first = _index_at(lane, start)
        old, last = lane.spans[first:], lane.spans[-1]
        del lane.spans[first:]
        claimed: list[list[Span]] = [[] for _ in ops]
        index, left = 0, ops[0][1] if ops else 0
        for span in old:
            now, stop = max(start, span.start), end if span is last else span.end
            while span.state == _RUNNING and now < stop and index < len(ops):
                if now > span.start:
                    lane.spans.append(Span(lane.number, _RUNNING, span.start, now, span.thread))
                until = min(stop, now + left)
                piece = Span(lane.number, "compute", now, until, span.thread, ops[index][0])
                lane.spans.append(piece)
                claimed[index].append(piece)
                left -= until - now
                now = span.start = until
                if not left and (index := index + 1) < len(ops):
                    left = ops[index][1]
            lane.spans.append(span)
        return claimed

    def claim_wait(self, lane: Lane, op_id: Any, start: int) -> list[Span]:
        """Give an op that has just ended its last wait for the outside, and return that, if any."""
        # The op's earlier waits were for a resource or a thread, and keep those descriptions.
        for span in reversed(lane.spans[_index_at(lane, start) :]):
            if span.what:
                span.op_id = op_id
                return [span]
        return []

    def close(self, ended: int) -> None:
        """End every lane at the time `ended`, and drop empty spans."""
        self.ended = ended
        for lane in self.lanes:
            lane.spans[-1].end = max(lane.spans[-1].start, ended)
            if lane.spans[-1].state == "blocked":  # The stream has returned, or will never go on.
                lane.spans.pop()
            lane.spans = [span for span in lane.spans if span.end > span.start]
            for span in lane.spans:
                span.state = "scheduling" if span.state == _RUNNING else span.state
        last = max((lane.spans[-1] for lane in self.lanes if lane.spans), key=_END, default=None)
        stream, start = (last.stream, last.end) if last else (0, self.began)
        if start < ended:
            self.tail = [Span(stream, "scheduling", start, ended, next_thread=self._owner)]

    def critical_path(self) -> list[Span]:
        """Return consecutive spans that cover the call, each of which the next had to wait for."""
        path = list(self._walk_back())[::-1]
        # A stream that is ready waits for whatever the call's other streams are doing.
        for states, part in ((("compute", "planning"), "worker"), (("off_cpu",), "off_cpu")):
            if any(span.state in _WAITS for span in path):
                spans = [x for lane in self.lanes for x in lane.spans if x.state in states]
                edges = _union_edges(spans)
                path = [piece for span in path for piece in _split_wait(span, edges, part)]
        return [
            Span(x.stream, "scheduling", x.start, x.end) if x.state in _WAITS else x for x in path
        ]

    def _walk_back(self) -> Iterator[Span]:
        """Yield the spans of the critical path, last span first.

        The walk follows one lane back in time. At the end of a wait it moves to the stream that
        ended the wait, and at the start of a lane to the stream's parent. Gaps are "scheduling".
        """
        starts = [[span.start for span in lane.spans] for lane in self.lanes]
        nonempty = (lane for lane in self.lanes if lane.spans)
        lane = max(nonempty, key=lambda lane: lane.spans[-1].end, default=None)
        yield from reversed(self.tail)
        now = self.tail[0].start if self.tail else self.ended
        followed = set()  # Two waits that end at the same moment may name each other as the cause.
        while now > self.began:
            if lane is None:
                span = Span(0, "scheduling", self.began, now)
            elif (index := bisect.bisect_left(starts[lane.number], now) - 1) < 0:
                lane = None if lane.parent is None else self.lanes[lane.parent]
                continue
            elif (span := lane.spans[index]).end < now:
                span = Span(lane.number, "scheduling", span.end, now)
            elif span.cause is not None and span.end == now and (lane.number, now) not in followed:
                followed.add((lane.number, now))
                lane = self.lanes[span.cause]
                continue
            if span.start < self.began or span.end != now:
                span = attrs.evolve(span, start=max(span.start, self.began), end=now)
            yield span
            now = span.start


def _index_at(lane: Lane, time: int) -> int:
    """Return the index of the span that a recent `time` is in."""
    index = len(lane.spans) - 1
    while index and lane.spans[index].start > time:
        index -= 1
    return index


def _awaits_thread(span: Span) -> bool:
    return span.state in ("ready", "scheduling")


def _begin_span(lane: Lane, state: str, time: int) -> Span:
    """End the lane's last span at `time`, and append an empty span in `state`."""
    last = lane.spans[-1]
    last.end = max(last.start, time)  # Threads may log a little out of order.
    lane.spans.append(Span(lane.number, state, last.end, last.end))
    return lane.spans[-1]


def _begin_wait(lane: Lane, mark: Mark, time: int, detail: Any, waker: Lane | None) -> None:
    """Apply an event after which the stream waits: for the outside, a slot or a thread."""
    last = lane.spans[-1]
    if mark is Mark.OUTSIDE:
        _begin_span(lane, _STATE_BY_SIGNAL.get(detail, "io"), time).what = detail
    elif mark in (Mark.QUEUED, Mark.GOT_SLOT):
        if last.state == "blocked":  # The stream stopped only because it needed a slot.
            last.state = "ready"
        _begin_span(lane, "worker" if mark is Mark.QUEUED else "scheduling", time)
    else:
        if last.state in ("blocked", "io") and waker is not None and waker is not lane:
            last.state, last.cause = "blocked", waker.number
        _begin_span(lane, "ready", time)


def _union_edges(spans: list[Span]) -> list[int]:
    """Return the union of the spans' intervals, as a sorted list: start, end, start, end, ..."""
    edges: list[int] = []
    for span in sorted(spans, key=lambda span: span.start):
        if edges and span.start <= edges[-1]:
            edges[-1] = max(edges[-1], span.end)
        else:
            edges += [span.start, span.end]
    return edges


def _split_wait(span: Span, edges: list[int], part: str) -> Iterator[Span]:
    """If `span` waits for a thread or a stream, give `part` to its time between pairs of edges."""
    if span.state not in _WAITS:
        yield span
        return
    low, high = bisect.bisect_right(edges, span.start), bisect.bisect_left(edges, span.end)
    intervals = itertools.pairwise([span.start, *edges[low:high], span.end])
    for edges_passed, (start, end) in enumerate(intervals, low):
        yield Span(span.stream, part if edges_passed % 2 else span.state, start, end)
