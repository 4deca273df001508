"""The transpose of a sliding window within each channel, as elementwise operations.

Each tap of each window adds a term to the pixel that it would read. Along an axis of stride s, the
pixels that are equal modulo s are reached by the same taps. So each such *residue* is a sum over
those taps of shifted views, and no pixel is written twice.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import maximum, same
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Margins, Sizes, View

_MAX_OPERATIONS = 256  # Residues or taps, each of which may be an operation.
_MAX_OPERANDS = 12  # Of the terms that one operation sums.
_FEW_TAPS = 9  # Up to this, an operation for each tap has longer rows than one for all.


class _Residue(NamedTuple):
    start: int  # Its first pixel.
    length: int
    shifts: dict[int, int]  # For each tap that reaches it, the window that reaches its first pixel.


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def pad_images(emitter: Emitter, x: View, margins: Margins, fill: float = 0) -> View:
    """Images with contiguous channels and these spatial margins. They are copied if need be."""
    has_margins = not all(same(size, 0) for margin in margins for size in margin)
    if not has_margins and (same(x.strides[1], x.dtype.itemsize) or same(x.shape[1], 1)):
        return x
    margins = [(0, 0), (0, 0), *margins]
    shape = tuple(size + sum(margin) for size, margin in zip(x.shape, margins, strict=True))
    padded = View.new(x.dtype, shape, channels_last_order(len(shape)))
    interior, borders = padded.split_margins(margins)
    emitter.copy(x, interior)
    for border in borders:
        emitter.copy(View.of(x.dtype.type(fill)), border)
    return padded


def overlap_add(
    emitter: Emitter,
    term: Callable[..., Expr],
    by_tap: View,
    by_window: Sequence[View],
    window: Sequence[Axis],
    crops: Sequence[int],
    shape: Sizes,
) -> View:
    """Sums `term(by_tap, *by_window)` into images of `shape`.

    `by_tap` is (channels or 1, taps...), and each of `by_window` is (batch, channels, windows...).
    `term` must be 0 where those are. `crops` is how far the first window starts before the image.
    """
    result = View.new(by_window[0].dtype, shape, channels_last_order(len(shape)))
    counts, taps = by_window[0].shape[2:], math.prod(axis.taps for axis in window)
    if taps > _FEW_TAPS and all(map(_tiles_exactly, window, crops, counts, shape[2:])):
        _fill_tiles(emitter, term, by_tap, by_window, result)
        return result
    if max(taps, math.prod(axis.stride for axis in window)) > _MAX_OPERATIONS:
        raise Unsupported(f"its taps, or the product of its strides, are over {_MAX_OPERATIONS}")
    residues = list(map(_find_residues, window, crops, shape[2:]))
    margins = list(map(_margins, residues, counts))
    by_window = [pad_images(emitter, x, margins) for x in by_window]
    for combination in itertools.product(*residues):
        target = result
        for index, (axis, residue) in enumerate(zip(window, combination, strict=True), 2):
            target = target.narrow(index, residue.start, residue.length, axis.stride)
        terms = [
            _operands_of_tap(by_tap, by_window, margins, combination, tap)
            for tap in itertools.product(*(residue.shifts for residue in combination))
        ]
        _sum_terms(emitter, term, terms, target)
    return result


def _tiles_exactly(axis: Axis, crop: int, count: int, size: int) -> bool:
    """Whether each pixel along `axis` is in just one window."""
    return (
        axis.dilation == 1
        and crop == 0
        and size == count * axis.taps == ((count - 1) * axis.stride + axis.taps)
    )


def _fill_tiles(
    emitter: Emitter,
    term: Callable[..., Expr],
    by_tap: View,
    by_window: Sequence[View],
    result: View,
) -> None:
    """Writes windows that do not overlap, as one operation on (images..., windows..., taps...)."""
    taps, counts, steps = by_tap.shape[1:], by_window[0].shape[2:], result.strides[2:]
    ones, zeros = (1,) * len(taps), (0,) * len(taps)
    window_steps = [step * size for step, size in zip(steps, taps, strict=True)]
    target = result.as_strided(
        (*result.shape[:2], *counts, *taps), (*result.strides[:2], *window_steps, *steps)
    )
    by_tap = by_tap.as_strided(
        (by_tap.shape[0], *ones, *taps), (by_tap.strides[0], *zeros, *by_tap.strides[1:])
    )
    operands = (x.as_strided(x.shape + ones, x.strides + zeros) for x in by_window)
    emitter.elementwise_into(term, target, by_tap, *operands)


def _find_residues(axis: Axis, crop: int, size: int) -> list[_Residue]:
    residues = []
    for start in range(axis.stride):
        if (count := ceil_div(size - start, axis.stride)) > 0:
            distances = {tap: start + crop - tap * axis.dilation for tap in range(axis.taps)}
            shifts = {tap: n // axis.stride for tap, n in distances.items() if n % axis.stride == 0}
            residues.append(_Residue(start, count, shifts))
    return residues


def _margins(residues: Sequence[_Residue], windows: int) -> tuple[int, int]:
    """The windows to add at each end of an axis, so that every shifted view is in bounds."""
    before = after = 0
    for _, count, shifts in residues:
        for shift in shifts.values():
            before, after = maximum(before, -shift), maximum(after, shift + count - windows)
    return before, after


def _operands_of_tap(
    by_tap: View,
    by_window: Sequence[View],
    margins: Margins,
    residues: Sequence[_Residue],
    tap: Sequence[int],
) -> list[View]:
    for axis, (residue, position) in enumerate(zip(residues, tap, strict=True)):
        start = margins[axis][0] + residue.shifts[position]
        by_window = [x.narrow(2 + axis, start, residue.length) for x in by_window]
        by_tap = by_tap.narrow(1 + axis, position, 1)
    return [by_tap, *by_window]


def _sum_terms(
    emitter: Emitter, term: Callable[..., Expr], terms: Sequence[Sequence[View]], target: View
) -> None:
    """Writes the sum of `term` of each list of operands to `target`, a few terms at a time."""
    if not terms:
        emitter.copy(View.zero(target.dtype), target)
        return
    carried: list[View] = []
    arity = len(terms[0])
    step = _MAX_OPERANDS // arity
    for start in range(0, len(terms), step):
        is_last = start + step >= len(terms)
        total = target if is_last else View.new(target.dtype, target.shape, target.order)
        operands = itertools.chain(*terms[start : start + step], carried)
        carried = [emitter.elementwise_into(_sum_of(term, arity), total, *operands)]


@functools.cache  # Expressions are cached by their functions' identity.
def _sum_of(term: Callable[..., Expr], arity: int) -> Callable[..., Expr]:
    """A function that sums `term` of each `arity` of its operands, and any that is left over."""

    def total(*operands: Expr) -> Expr:
        end = len(operands) - len(operands) % arity
        terms = [term(*operands[start : start + arity]) for start in range(0, end, arity)]
        return functools.reduce(Expr.__add__, [*operands[end:], *terms])

    return total
