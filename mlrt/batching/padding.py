"""Chooses which lengths to pad to one another, and checks that padding changes no answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from mlrt.batching.join_split import Request
from mlrt_ops.core import dtypes

_OVERHEAD_ROWS = 2  # The fixed cost of a batch, counted as this many extra rows.
_MIN_CANDIDATES = 16  # Under a backlog, a batch is still chosen from this many requests.
_INITIAL_CHECKS = 16  # The first so many padded requests also run unpadded, for comparison.
_CHECK_INTERVAL = 256  # After those, one padded request in this many does.
# Sums of different lengths round differently, so these errors are allowed.
_RELATIVE_ERROR = 1e-4  # Relative to the element itself.
_SCALE_ERROR = 1e-5  # Relative to the largest element.
_MIN_ERROR_ULPS = 4  # The least error that is allowed, in units of the dtype's epsilon.
_MAX_SCALE_OVER_MEDIAN = 100  # An element counts as the largest only up to this many medians.


def choose_batch(waiting: Sequence[Request], max_rows: int) -> list[Request]:
    """Return the oldest request, with others of similar lengths that improve its batch.

    `waiting` is in order of arrival. Lengths are tried nearest first, and each is taken if it does
    not lower the fraction of the batch's cost that is useful work.
    """
    oldest = waiting[0]
    has_backlog = len(waiting) > _MIN_CANDIDATES and any(
        request.lengths != oldest.lengths for request in waiting
    )
    if has_backlog:
        # A newcomer of the right length would overtake others, whose waits make the worst case.
        waiting = waiting[: max(_MIN_CANDIDATES, len(waiting) // 2)]
    by_lengths: dict[tuple[int, ...], list[Request]] = {}
    for request in waiting[1:]:
        by_lengths.setdefault(request.lengths, []).append(request)
    batch, rows, useful, lengths = [oldest], oldest.rows, oldest.rows * oldest.area, oldest.lengths
    for group in sorted(by_lengths.values(), key=lambda group: _distance(group[0], oldest)):
        added, added_rows = _requests_that_fit(group, max_rows - rows)
        new_rows, new_useful = rows + added_rows, useful + added_rows * group[0].area
        new_lengths = tuple(map(max, lengths, group[0].lengths))
        before = _efficiency(useful, rows, lengths)
        if added and _efficiency(new_useful, new_rows, new_lengths) >= before:
            batch += added
            rows, useful, lengths = new_rows, new_useful, new_lengths
    return batch


def _requests_that_fit(requests: Sequence[Request], max_rows: int) -> tuple[list[Request], int]:
    """Take each request in turn that still fits in `max_rows`. Returns those, and their rows."""
    taken, rows = [], 0
    for request in requests:
        if rows + request.rows <= max_rows:
            taken.append(request)
            rows += request.rows
    return taken, rows


def _efficiency(useful_elements: int, rows: int, lengths: Sequence[int]) -> float:
    """Return the fraction of a padded batch's cost that is neither padding nor overhead."""
    return useful_elements / ((rows + _OVERHEAD_ROWS) * math.prod(lengths))


def _distance(a: Request, b: Request) -> float:
    """Return how far apart two requests' lengths are, on a logarithmic scale."""
    return sum(abs(math.log(x / y)) for x, y in zip(a.lengths, b.lengths, strict=True))


def _padded_area(batch: Sequence[Request]) -> int:
    """Return the `area` of each request of `batch` once it is padded."""
    return math.prod(map(max, zip(*(request.lengths for request in batch), strict=True)))


class PaddingChecker:
    """Decides which padded requests also run unpadded, to compare the two answers.

    The check uses real requests, because made-up inputs would prove nothing about masks.
    """

    def __init__(self) -> None:
        self.failed = False  # Padding has changed an answer.
        self._passed = 0
        self._since_last_check = 0
        self._most_padding_checked = 0  # In elements of one row.

    def to_check(self, batch: Sequence[Request]) -> list[int]:
        """Return the indices of the requests in `batch` that must also run unpadded, as a check."""
        full_area = _padded_area(batch)
        padded = [index for index, request in enumerate(batch) if request.area < full_area]
        padded.sort(key=lambda index: batch[index].area)  # The most padding first.
        if not padded or self._passed < _INITIAL_CHECKS:
            return padded[:_INITIAL_CHECKS]
        self._since_last_check += len(padded)
        most_padding = full_area - batch[padded[0]].area
        if self._since_last_check < _CHECK_INTERVAL and most_padding <= self._most_padding_checked:
            return []
        self._since_last_check = 0
        return padded[:1]

    def record_pass(self, request: Request, batch: Sequence[Request]) -> None:
        """Note that `request` got the same answer in `batch` as it did unpadded."""
        self._passed += 1
        padding = _padded_area(batch) - request.area
        self._most_padding_checked = max(self._most_padding_checked, padding)


def describe_difference(padded: Any, unpadded: Any) -> str | None:
    """Describe how a request's two results differ, or return None if only by rounding."""
    if padded.shape != unpadded.shape:
        return f"has shape {list(padded.shape)} where it should have {list(unpadded.shape)}"
    if not (dtypes.is_float(unpadded.dtype) or unpadded.dtype.kind == "c"):
        wrong = np.count_nonzero(padded != unpadded)
        return f"differs in {wrong} of {unpadded.size} elements" if wrong else None
    # Narrow floats round more coarsely than the usual tolerances allow.
    min_error = _MIN_ERROR_ULPS * float(ml_dtypes.finfo(unpadded.dtype).eps)  # type: ignore[no-untyped-call]
    actual, expected = (
        np.asarray(x).astype(np.result_type(dtypes.widen(x), float)) for x in (padded, unpadded)
    )
    magnitudes = np.unique(np.abs(expected[np.isfinite(expected) & (expected != 0)]))
    scale = 0
    if len(magnitudes):  # A mask's one huge number must not excuse errors in the other elements.
        median = magnitudes[(len(magnitudes) - 1) // 2]
        scale = min(magnitudes[-1], _MAX_SCALE_OVER_MEDIAN * median)
    rtol, atol = max(_RELATIVE_ERROR, min_error), max(_SCALE_ERROR, min_error) * scale
    close = np.isclose(actual, expected, rtol, atol, equal_nan=True)
    if close.all():
        return None
    return f"is off by up to {np.abs(actual - expected)[~close].max():.3g}"
