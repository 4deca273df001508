"""Which lengths are worth padding to one another, and whether padding can be trusted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from mlrt.batching.layout import Request
from mlrt_ops.core import dtypes

_OVERHEAD_ROWS = 2  # A batch is taken to cost this many more rows than it has.
_CHOICE = 16  # Of requests of different lengths, at least so many are chosen from.
_PROBATION = 16  # So many padded requests are all compared with their unpadded selves,
_SAMPLED = 256  # and afterwards one in so many.
# Sums of other lengths round otherwise: this much of an element, and of the largest one.
_OWN_ERROR, _COMMON_ERROR = 1e-4, 1e-5


def group(waiting: Sequence[Request], limit: int) -> list[Request]:
    """The first request, with those around its length that give the most work for the cost."""
    first = waiting[0]
    backlog = len(waiting) > _CHOICE and any(each.lengths != first.lengths for each in waiting)
    if backlog:
        # A newcomer of the right length would overtake others, whose waits make the worst case.
        waiting = waiting[: max(_CHOICE, len(waiting) // 2)]
    by_lengths: dict[tuple[int, ...], list[Request]] = {}
    for request in waiting[1:]:
        by_lengths.setdefault(request.lengths, []).append(request)
    nearest = sorted(by_lengths.values(), key=lambda same: _distance(same[0], first))
    chosen, rows, useful, widest = [first], first.rows, first.rows * first.area, first.lengths
    for same in nearest:
        added, more = [], 0
        for request in same:
            if rows + more + request.rows <= limit:
                added.append(request)
                more += request.rows
        wider = tuple(map(max, widest, same[0].lengths))
        gained = more * same[0].area
        before = useful / ((rows + _OVERHEAD_ROWS) * math.prod(widest))
        if (
            added
            and (useful + gained) / ((rows + more + _OVERHEAD_ROWS) * math.prod(wider)) >= before
        ):
            chosen += added
            rows, useful, widest = rows + more, useful + gained, wider
    if backlog and len(chosen) < len(waiting):
        # Each new shape costs a plan. The youngest may as well go with those who are left.
        kept = set(sorted(chosen, key=waiting.index)[: _rounded(len(chosen))])
        return [request for request in chosen if request in kept]
    return chosen


def _rounded(count: int) -> int:
    """Down to one of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    dropped = max(0, count.bit_length() - 2)
    return count >> dropped << dropped


def _distance(a: Request, b: Request) -> float:
    return sum(abs(math.log(x / y)) for x, y in zip(a.lengths, b.lengths, strict=True))


class Trust:
    """Padding is on trial with real requests, since made-up ones would prove nothing of masks."""

    def __init__(self) -> None:
        self.lost = False
        self._passed = self._unchecked = self._most = 0

    def to_check(self, requests: Sequence[Request]) -> list[int]:
        """Which of a batch must also run unpadded, before any of it is answered."""
        full = math.prod(map(max, zip(*(request.lengths for request in requests), strict=True)))
        padded = [at for at, request in enumerate(requests) if request.area < full]
        padded.sort(key=lambda at: requests[at].area)
        if not padded or self._passed < _PROBATION:
            return padded[:_PROBATION]
        self._unchecked += len(padded)
        if self._unchecked < _SAMPLED and full - requests[padded[0]].area <= self._most:
            return []
        self._unchecked = 0
        return padded[:1]

    def passed(self, request: Request, batch: Sequence[Request]) -> None:
        full = math.prod(map(max, zip(*(each.lengths for each in batch), strict=True)))
        self._passed += 1
        self._most = max(self._most, full - request.area)


def difference(padded: Any, plain: Any) -> str | None:
    """In words, if it is more than rounding."""
    if padded.shape != plain.shape:
        return f"has shape {list(padded.shape)} where it should have {list(plain.shape)}"
    if not (dtypes.is_float(plain.dtype) or plain.dtype.kind == "c"):
        wrong = np.count_nonzero(padded != plain)
        return f"differs in {wrong} of {plain.size} elements" if wrong else None
    step = 4 * float(ml_dtypes.finfo(plain.dtype).eps)  # type: ignore[no-untyped-call]
    got, wanted = (
        np.asarray(x).astype(np.result_type(dtypes.widened(x), float)) for x in (padded, plain)
    )
    sizes = np.unique(np.abs(wanted[np.isfinite(wanted) & (wanted != 0)]))
    # A mask's one huge number must not excuse errors in the other elements.
    scale = min(sizes[-1], 100 * sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0
    close = np.isclose(got, wanted, max(_OWN_ERROR, step), max(_COMMON_ERROR, step) * scale, True)
    return None if close.all() else f"is off by up to {np.abs(got - wanted)[~close].max():.3g}"
