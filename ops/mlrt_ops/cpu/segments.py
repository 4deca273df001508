"""Cuts a run of phases into segments. This runs for every new shape, on plain numbers."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlrt_ops.cpu.encoding import SegmentRecord
from mlrt_ops.cpu.thread_pool import Segment

# A plan returns to Python this often, to see Ctrl-C and to ask again for idle workers. Any more
# often, and it would wait for the GIL beside a busy thread. Cancellation does not wait for this.
SEGMENT_NS = 20_000_000
HELPER_WAKEUP_NS = 40_000  # A segment with less parallel work than this asks for no helpers.
# A shorter segment keeps the GIL. Beside a busy thread, it would wait 5 ms to get that back.
_GIL_RELEASE_NS = 20_000


class PhaseRun(NamedTuple):
    """Consecutive phases of an encoding. Each list ends with the position after the last phase."""

    words: Sequence[int]  # Where each phase starts.
    counters: Sequence[int]  # Its first profiling counter.
    workers: int
    is_loop: bool


def cut_into_segments(run: PhaseRun, trips: int, *numbers: Any) -> list[Segment]:
    """The segments that run the phases `trips` times. A long loop's trips are split among several.

    `numbers` has each phase's nanoseconds and then, with several workers, its parallel tasks.
    """
    count = len(run.words) - 1
    times, tasks = numbers[:count], numbers[count:]
    ends = [count] if run.is_loop or sum(times) < SEGMENT_NS else _segment_ends(times)
    segments = []
    for first, end in zip([0, *ends], ends, strict=False):
        ns, parallel_ns, threads = sum(times[first:end]), 0, 1
        if tasks:
            parallel_ns = sum([times[phase] for phase in range(first, end) if tasks[phase]])
            threads = min(run.workers, max(1, *tasks[first:end]))
        counters = range(run.counters[first], run.counters[end])
        trips_per_segment = max(1, int(SEGMENT_NS // max(1, ns)))
        for first_trip in range(0, trips, trips_per_segment):
            repeats = min(trips_per_segment, trips - first_trip)
            record = SegmentRecord(
                first_phase=run.words[first],
                end_phase=run.words[end],
                first_trip=first_trip,
                end_trip=first_trip + repeats,
                releases_gil=ns * repeats >= _GIL_RELEASE_NS,
            )
            helpers = threads - 1 if parallel_ns * repeats >= HELPER_WAKEUP_NS else 0
            words = array.array("q", record).tobytes()
            segments.append(Segment(words, helpers, ns * repeats, counters))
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
