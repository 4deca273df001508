"""Sees through a tensor in which each slice is repeated, so that the copy need not be made.

Grouped-query attention repeats each head of its keys and values for several query heads. The copy
is emitted as usual, but is noted on its buffer. A reader that can work on the original does so, and
if all do, the copy is dead.
"""

from __future__ import annotations

from typing import NamedTuple

from mlrt_ops.core.symbolic import all_same, is_symbolic, same
from mlrt_ops.lowering.views import View


class Repeat(NamedTuple):
    """The tensor `np.repeat(original, times, axis)`."""

    original: View
    axis: int
    times: int


def note_if_repeat(source: View, result: View) -> None:
    """Notes whether `result`, a new copy of `source` with two axes merged, is a `Repeat`."""
    for axis in range(len(source.shape) - 1):
        count, is_broadcast = source.shape[axis + 1], same(source.strides[axis + 1], 0)
        if is_broadcast and not is_symbolic(count) and count > 1:
            original = source.index(axis + 1, 0)
            merged = list(original.shape)
            merged[axis] *= count
            if len(merged) == len(result.shape) and all_same(merged, result.shape):
                result.buffer.repeat = result, Repeat(original, axis, count)


def as_repeat(x: View) -> Repeat | None:
    """Returns `x` as a `Repeat`, if it is a noted one, with its axes in any order."""
    if x.buffer.repeat is None or not same(x.offset, 0) or not same(x.trip_stride, 0):
        return None
    whole, (original, axis, count) = x.buffer.repeat
    if x.dtype != whole.dtype or len(x.shape) != len(whole.shape):
        return None
    unmatched, order = list(range(len(whole.shape))), []
    for size, stride in zip(x.shape, x.strides, strict=True):
        matches = (
            other
            for other in unmatched
            if same(size, whole.shape[other])
            and (same(size, 1) or same(stride, whole.strides[other]))
        )
        if (match := next(matches, None)) is None:
            return None
        unmatched.remove(match)
        order.append(match)
    return Repeat(original.transpose(order), order.index(axis), count)


def with_new_axis(x: View, axis: int, size: int, stride: int) -> View:
    """Returns `x` with an axis of this size and stride inserted at `axis`."""
    return x.as_strided(
        (*x.shape[:axis], size, *x.shape[axis:]), (*x.strides[:axis], stride, *x.strides[axis:])
    )


def split_axis(x: View, axis: int, groups: int, count: int) -> View:
    """Returns `x` with `axis` divided into `groups` of `count`. An axis of 1 becomes two."""
    if same(x.shape[axis], 1):
        return with_new_axis(x, axis, 1, 0)
    stride = x.strides[axis]
    return with_new_axis(x.narrow(axis, 0, count), axis, groups, stride * count)
