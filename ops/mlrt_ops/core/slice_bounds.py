"""Turns the bounds of ONNX's Slice into Python slices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt_ops.core import type_rules
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.types import RuleError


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
