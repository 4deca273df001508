"""Resolves the bounds of slices: ONNX's into Python's, and Python's into positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mlrt_ops.core import type_rules
from mlrt_ops.core.dims import Shape, ceil_div
from mlrt_ops.core.symbolic import any_symbolic, pin
from mlrt_ops.core.types import RuleError

_MAX_SYMBOLIC_STEP = 2**20  # A longer step, times a stride, might not fit in 64 bits.


class Positions(NamedTuple):
    """The evenly spaced positions that a slice selects."""

    start: int
    step: int
    length: int


def positions_of(size: int, key: slice) -> Positions:
    """What `key` selects from an axis of `size`. Unlike `range`, it keeps symbolic sizes so."""
    if not any_symbolic((size, key.start, key.stop)):
        selected = range(size)[key]
        return Positions(selected.start, selected.step, len(selected))
    step = 1 if key.step is None else pin(key.step)
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def clamp(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        return max(bound + size, lowest) if bound < 0 else min(bound, highest)

    first, last = (lowest, highest) if step > 0 else (highest, lowest)
    start, stop = clamp(key.start, first), clamp(key.stop, last)
    distance = stop - start if step > 0 else start - stop
    length = max(ceil_div(distance, abs(step)), 0)
    return Positions(start, step, length if abs(step) <= _MAX_SYMBOLIC_STEP else pin(length))


def sliced_axes(rank: int, starts: Shape, ends: Shape, axes: Any, steps: Any) -> list[Any] | None:
    """(axis, start, end, step) for each sliced axis; None if the axes are not known yet."""
    axes = range(len(starts)) if axes is None else axes
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise RuleError("starts, ends, axes and steps must be equally long")
    if 0 in steps:
        raise RuleError("a step cannot be 0")
    normalized = type_rules.normalize_axes(axes, rank)
    return None if normalized is None else list(zip(normalized, starts, ends, steps, strict=True))


def python_slice(size: int, start: int, end: int, step: int) -> slice:
    """The Python slice that selects what these ONNX bounds select from an axis of `size`."""
    # Going backwards from before the first element still yields it, unlike in Python.
    return slice(max(start, -size) if step < 0 else start, end, step)


def slices_from_bounds(
    x: Sequence[int], starts: Shape, ends: Shape, axes: Any, steps: Any
) -> list[slice]:
    """The Python slice for each axis of shape `x`."""
    index = [slice(None)] * len(x)
    for axis, *bounds in sliced_axes(len(x), starts, ends, axes, steps) or ():
        index[axis] = python_slice(x[axis], *bounds)
    return index
