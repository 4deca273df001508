"""Keeps a long call's record small enough to save and to view, with its totals still exact."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mlrt_scheduler.timeline import Span

MOST = 50_000
_SLOTS = 2_000


def spans(given: Sequence[Span], wall: int) -> Sequence[Span]:
    """Within each short stretch of the call, neighbouring spans of one kind are gathered."""
    if len(given) <= MOST:
        return given
    stretches: list[tuple[int, Counter[tuple[int, Any, Any, str]]]] = []
    end = slot = -1
    for span in given:
        if (span.start, span.start * _SLOTS // wall) != (end, slot):
            stretches.append((span.start, Counter()))
        end, slot = span.end, span.start * _SLOTS // wall
        stretches[-1][1][span.stream, span.state, span.op_id, span.waiting_for] += (
            span.end - span.start
        )
    gathered = []
    for start, totals in stretches:
        for (stream, state, site, what), length in totals.items():
            gathered.append(
                Span(stream, state, start, start + length, op_id=site, waiting_for=what)
            )
            start += length
    return gathered


def levels(given: Sequence[tuple[int, int]]) -> Sequence[tuple[int, int]]:
    """Of each run of (time, bytes), the highest and the last."""
    if len(given) <= MOST:
        return given
    step = len(given) // _SLOTS
    runs = (given[start : start + step] for start in range(0, len(given), step))
    return list(itertools.chain(*((max(run, key=lambda x: x[1]), run[-1]) for run in runs)))
