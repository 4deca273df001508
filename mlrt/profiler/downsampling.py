"""Shrinks a long call's timeline so that it can be saved and viewed. Totals stay exact."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from mlrt_scheduler.timeline import Span

MAX_POINTS = 50_000  # Timelines with at most this many spans, or memory changes, are kept whole.
_BUCKETS = 2_000  # A longer timeline is cut into up to this many parts: about one for each pixel.


def merge_spans(spans: Sequence[Span], wall: int) -> Sequence[Span]:
    """Merge the spans of each kind within each contiguous run of spans in one time bucket.

    The merged spans are laid end to end, so they keep their total lengths but not their order.
    """
    if len(spans) <= MAX_POINTS:
        return spans
    # In a loop, each bucket may have every one of the kernels.
    buckets = max(1, min(_BUCKETS, MAX_POINTS // len({span.op_id for span in spans})))
    runs: list[tuple[int, Counter[tuple[int, Any, Any, str]]]] = []  # Starts, and times by kind.
    previous_end = previous_bucket = -1
    for span in spans:
        bucket = span.start * buckets // wall
        if span.start != previous_end or bucket != previous_bucket:
            runs.append((span.start, Counter()))
        previous_end, previous_bucket = span.end, bucket
        _, totals = runs[-1]
        totals[span.stream, span.state, span.op_id, span.what] += span.end - span.start
    merged = []
    for start, totals in runs:
        for (stream, state, op_id, what), length in totals.items():
            end = start + length
            merged.append(Span(stream, state, start, end, op_id=op_id, what=what))
            start = end
    return merged


def thin_memory(levels: Sequence[tuple[int, int]]) -> Sequence[tuple[int, int]]:
    """Keep the highest and the last of each bucket of (time, bytes) points."""
    if len(levels) <= MAX_POINTS:
        return levels
    step = len(levels) // _BUCKETS
    thinned = []
    for start in range(0, len(levels), step):
        bucket = levels[start : start + step]
        thinned += [max(bucket, key=lambda point: point[1]), bucket[-1]]
    return thinned
