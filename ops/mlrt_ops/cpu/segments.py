"""Cuts a run of phases into segments. This runs for every new shape, on plain numbers."""

from __future__ import annotations

import array
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlrt_ops.cpu.encoding import NO_CONDITION, SegmentRecord
from mlrt_ops.cpu.thread_pool import Segment

# A plan returns to Python this often, to see Ctrl-C and to ask again for idle workers. Any more
# often, and it would wait for the GIL beside a busy thread. Cancellation does not wait for this.
SEGMENT_NS = 20_000_000
HELPER_WAKEUP_NS = 40_000  # A segment with less parallel work than this asks for no helpers.
# A shorter segment keeps the GIL. Beside a busy thread, it would wait 5 ms to get that back.
GIL_RELEASE_NS = 20_000


class PhaseRun(NamedTuple):
    """Consecutive phases of an encoding. Each list ends with the position after the last phase."""

    words: Sequence[int]  # Where each phase starts.
    counters: Sequence[int]  # Its first profiling counter.
    workers: int
    is_loop: bool


class Trip(NamedTuple):
    """One pass through some of a run's phases, from which segments of many passes are made."""

    first_phase: int
    end_phase: int
    counters: range
    ns: float
    parallel_ns: float
    threads: int

    def segment(self, first_trip: int, trips: int, condition: int = NO_CONDITION) -> Segment:
        ns, end_trip = self.ns * trips, first_trip + trips
        record = SegmentRecord(
            first_phase=self.first_phase,
            end_phase=self.end_phase,
            first_trip=first_trip,
            end_trip=end_trip,
            condition=condition,
            releases_gil=ns >= GIL_RELEASE_NS,
        )
        helpers = self.threads - 1 if self.parallel_ns * trips >= HELPER_WAKEUP_NS else 0
        return Segment(array.array("q", record).tobytes(), helpers, ns, self.counters, end_trip)

    def count_within(self, ns: float) -> int:
        return max(1, int(ns // max(1, self.ns)))


def trip_through(run: PhaseRun, first: int, end: int, numbers: Sequence[Any]) -> Trip:
    """The pass through phases `first` to `end`. `cut_into_segments` describes `numbers`."""
    count = len(run.words) - 1
    times, tasks = numbers[first:end], numbers[count + first : count + end]
    parallel_ns, threads = 0, 1
    if tasks:
        parallel_ns = sum(itertools.compress(times, tasks))
        threads = min(run.workers, max(1, *tasks))
    counters = range(run.counters[first], run.counters[end])
    return Trip(run.words[first], run.words[end], counters, sum(times), parallel_ns, threads)


def cut_into_segments(run: PhaseRun, trips: int, *numbers: Any) -> list[Segment]:
    """The segments that run the phases `trips` times. A long loop's trips are split among several.

    `numbers` has each phase's nanoseconds and then, with several workers, its parallel tasks.
    """
    times = numbers[: len(run.words) - 1]
    ends = [len(times)] if run.is_loop or sum(times) < SEGMENT_NS else _segment_ends(times)
    segments = []
    for first, end in zip([0, *ends], ends, strict=False):
        trip = trip_through(run, first, end, numbers)
        step = trip.count_within(SEGMENT_NS)
        segments += [
            trip.segment(start, min(step, trips - start)) for start in range(0, trips, step)
        ]
    return segments


def _segment_ends(times: Sequence[float]) -> list[int]:
    """The position after each phase that fills a segment, and after the last."""
    ends, elapsed = [], 0.0
    for position, ns in enumerate(times, 1):
        elapsed += ns
        if elapsed >= SEGMENT_NS or position == len(times):
            ends.append(position)
            elapsed = 0
    return ends
