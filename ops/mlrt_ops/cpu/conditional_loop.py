"""Runs a native loop whose number of trips is not known until it ends."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.cpu.failure import Status, failure_of
from mlrt_ops.cpu.segments import GIL_RELEASE_NS, SEGMENT_NS, PhaseRun, trip_through
from mlrt_ops.cpu.thread_pool import Segment

_GROWTH = 3  # From each segment to the next.


class ConditionalLoop:
    """The part of a plan that launches segments of trips until one finds the condition false.

    The segments start short enough for any thread to run, and then grow.
    """

    def __init__(
        self, run: PhaseRun, condition: int, growing: Sequence[int], *numbers: Any
    ) -> None:
        """`growing` has the positions of the results to which each trip adds some rows."""
        self._trip = trip_through(run, 0, len(run.words) - 1, numbers)
        self._condition, self._growing = condition, growing
        self._first = self._segment(0, GIL_RELEASE_NS - 1)

    def run(
        self,
        launch: Callable[[Segment, Sequence[Array]], int | None],
        arrays: Sequence[Array],
        back_edge: int,
    ) -> Generator[int, None, Sequence[Array]]:
        """Runs the loop, and returns the arrays with the grown results in place.

        It yields each segment's time before the segment, and `back_edge` between segments. `launch`
        is like `NativePlan.advance`. The growing results start with room for one trip.
        """
        rows = {position: len(arrays[position]) for position in self._growing}
        arrays, segment = list(arrays), self._first
        while True:
            yield int(segment.ns)
            for position, count in rows.items():
                arrays[position] = _with_capacity(arrays[position], count * segment.end_trip)
            if (trips := launch(segment, arrays)) is not None:
                break
            yield back_edge
            segment = self._segment(segment.end_trip, min(SEGMENT_NS, segment.ns * _GROWTH))
        for position, count in rows.items():
            arrays[position] = arrays[position][: count * trips]
        return tuple(arrays)

    def _segment(self, first_trip: int, ns: float) -> Segment:
        return self._trip.segment(first_trip, self._trip.count_within(ns), self._condition)


def _with_capacity(array: Array, rows: int) -> Array:
    """Returns `array`, or a longer copy if it has fewer than `rows`."""
    if len(array) >= rows:
        return array
    try:
        longer = np.empty((max(rows, 2 * len(array)), *array.shape[1:]), array.dtype)
    except MemoryError:
        raise failure_of(Status.OUT_OF_MEMORY) from None
    longer[: len(array)] = array
    return longer
