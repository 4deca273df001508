"""Takes garbage collections, and time off the CPU, out of the spans of a call's timeline.

`host_monitor` knows how much time a thread lost between two samples, but not when. A span that was
held up is therefore shortened, and followed by a span for the time that it lost.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import TypeVar

import attrs

from mlrt.eventlog import host_monitor
from mlrt.eventlog.host_monitor import HostMonitor, LostTime
from mlrt_scheduler.timeline import Span, Timeline

Interval = TypeVar("Interval", LostTime, host_monitor.Collection)

# A wait that ends this soon after a collection was held up by it. A thread may have to wait for
# the GIL until Python's next switch, 5 ms later, but a short collection explains no such delay.
_MAX_LAG_NS = 6_000_000
_EXPLAINED_SHARE = 0.75  # A collection is why a thread slept if it covers this much of the sleep.
_MIN_COLLECTION_NS = 20_000
_START, _END = attrgetter("start"), attrgetter("end")


@attrs.frozen
class HostHistory:
    """What a `HostMonitor` has recorded, each kind in order of time."""

    collections: Sequence[host_monitor.Collection]
    lost: dict[int, list[LostTime]]  # By thread.

    @staticmethod
    def of(monitor: HostMonitor) -> HostHistory:
        collections = [x for x in monitor.collections() if x.end - x.start >= _MIN_COLLECTION_NS]
        by_thread = monitor.lost.copy().items()
        lost = {thread: sorted(times.copy(), key=_END) for thread, times in by_thread}
        return HostHistory(collections, lost)


def deduct(timeline: Timeline, host: HostHistory, native: Collection[int]) -> None:
    """Split the time that was lost off the spans of a closed timeline, and set their `asleep`.

    `native` has the ids of the spans that ran in native code, which needs no GIL.
    """
    losses = _Losses(host, native)
    lanes = [lane.spans for lane in timeline.lanes] + [timeline.tail]
    for spans in filter(None, lanes):
        for collection in _overlapping(host.collections, spans[0].start, spans[-1].end):
            for span in _spans_during(spans, collection.start, collection.end):
                losses.add_collection(span, collection)
    by_thread: defaultdict[int | None, list[Span]] = defaultdict(list)
    for spans in lanes:
        for span in spans:
            by_thread[span.thread or span.next_thread].append(span)
    for thread in host.lost.keys() & by_thread.keys():
        if lost_times := _overlapping(host.lost[thread], timeline.began, timeline.ended):
            spans = sorted(by_thread[thread], key=_END)
            for lost in lost_times:
                losses.add_lost_time(_spans_during(spans, lost.start, lost.end), lost, thread)
    for spans in lanes if losses.gc or losses.off_cpu else ():
        spans[:] = [piece for span in spans for piece in losses.split(span)]


def _overlapping(intervals: Sequence[Interval], start: int, end: int) -> Sequence[Interval]:
    first = bisect.bisect_right(intervals, start, key=_END)
    last = bisect.bisect_left(intervals, end, first, key=_END)
    return [x for x in intervals[first : last + 1] if x.start < end]


def _spans_during(spans: Sequence[Span], start: int, end: int) -> list[Span]:
    """Return the spans that overlap an interval. They are in order of their ends."""
    first = bisect.bisect_right(spans, start, key=_END)
    return list(spans[first : bisect.bisect_left(spans, end, first, key=_START)])


def _overlap(one: Span | Interval, other: Interval | LostTime) -> int:
    return max(0, min(one.end, other.end) - max(one.start, other.start))


class _Losses:
    """The nanoseconds that spans have lost, by their ids."""

    def __init__(self, host: HostHistory, native: Collection[int]) -> None:
        self._host, self._native = host, native
        self.gc: defaultdict[int, int] = defaultdict(int)
        self.off_cpu: defaultdict[int, int] = defaultdict(int)

    def add_collection(self, span: Span, collection: host_monitor.Collection) -> None:
        if self._was_held_up(span, collection):
            self.gc[id(span)] += _overlap(span, collection)

    def _was_held_up(self, span: Span, collection: host_monitor.Collection) -> bool:
        if span.is_final or id(span) in self._native or span.state in ("worker", "blocked"):
            return False
        if span.thread == collection.thread or span.state in ("scheduling", "ready", "planning"):
            return True
        # A kernel or a wait that needs no GIL is held up only if it would have ended meanwhile.
        if span.end - collection.end <= min(_MAX_LAG_NS, (collection.end - collection.start) // 4):
            return True
        lost_times = _overlapping(self._host.lost.get(span.thread or 0, ()), span.start, span.end)
        asleep = sum(lost.asleep for lost in lost_times if _overlap(collection, lost))
        return asleep * _EXPLAINED_SHARE <= _overlap(span, collection) <= asleep / _EXPLAINED_SHARE

    def add_lost_time(self, spans: Sequence[Span], lost: LostTime, thread: int) -> None:
        """Share out `lost` among the spans of its thread. Any doubt counts as another call's."""
        off_cpu, asleep = lost.off_cpu, lost.asleep
        for collection in _overlapping(self._host.collections, lost.start, lost.end):
            length = _overlap(collection, lost)
            if collection.thread == thread:  # Its time has been deducted whole.
                off_cpu -= max(0, length - collection.cpu)
        # Its other time went to other calls, or to waiting for work.
        elsewhere = max(0, lost.end - lost.start - sum(_overlap(span, lost) for span in spans))
        off_cpu -= max(0, elsewhere - asleep)
        asleep -= elsewhere

        def room(span: Span) -> int:
            taken = self.gc.get(id(span), 0) + self.off_cpu.get(id(span), 0) + span.asleep
            return min(_overlap(span, lost), span.end - span.start - taken)

        in_python = [span for span in spans if span.thread and id(span) not in self._native]
        asleep -= sum(self._slept_through_collections(span, lost) for span in in_python)
        for span, ns in _share_out(asleep, asleep, in_python, room):
            span.asleep += ns
        for span, ns in _share_out(off_cpu, off_cpu // lost.preemptions, spans, room):
            self.off_cpu[id(span)] += ns
        # Without its helpers a plan is slower throughout. They would not have sped up the rest of
        # the interval, so the kernels lose only their share.
        kernels = [span for span in spans if lost.by_helpers and span.op_id and room(span) > 0]
        running = max(1, lost.end - lost.start - lost.off_cpu - lost.asleep)
        by_helpers = lost.by_helpers * min(running, sum(map(room, kernels))) // running
        for span, ns in _share_out(by_helpers, 0, kernels, room):
            self.off_cpu[id(span)] += ns

    def _slept_through_collections(self, span: Span, lost: LostTime) -> int:
        if id(span) not in self.gc:
            return 0
        collections = _overlapping(self._host.collections, lost.start, lost.end)
        return sum(_overlap(span, x) for x in collections if x.thread != span.thread)

    def split(self, span: Span) -> Iterator[Span]:
        """Shorten `span`, and yield it with a span for each kind of time that it lost."""
        gc, off_cpu = self.gc.get(id(span), 0), self.off_cpu.get(id(span), 0)
        start = span.end = span.end - gc - off_cpu
        if span.end > span.start:
            yield span
        for state, ns in (("gc", gc), ("off_cpu", off_cpu)):
            if ns:
                yield Span(span.stream, state, start, start + ns)
                start += ns


def _share_out(
    total: int, stretch: int, spans: Sequence[Span], room: Callable[[Span], int]
) -> Iterator[tuple[Span, int]]:
    """Divide `total` among the spans that can hold a delay of about `stretch`, by their lengths.

    A delay lengthens the one kernel that it hits. Shared among all, it would make the others seem
    faster than they are.
    """
    if total <= 0:
        return
    chosen, chosen_ns = [], 0
    rooms = zip(spans, map(room, spans), strict=True)
    for span, ns in sorted(rooms, key=itemgetter(1), reverse=True):
        if ns <= 0 or (chosen_ns >= total and 2 * ns < stretch):
            break
        chosen.append((span, ns))
        chosen_ns += ns
    for span, ns in chosen:
        yield span, ns * min(total, chosen_ns) // chosen_ns
