"""Finite differences, integration, phase unwrapping and interpolation along an axis."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.support.arrays import broadcast, emit, flatten, index_axis, reshape_to
from mlrt.tracing.numpy.support.casts import as_tracer, cast, is_inexact, to_inexact
from mlrt.tracing.numpy.support.checks import check_option, ensure
from mlrt.tracing.numpy.support.registration import MISSING, implements
from mlrt.tracing.numpy.support.sizes import normalize_axes, normalize_axis
from mlrt_ops.core import dtypes

_ALL_BUT_FIRST = slice(1, None)
_ALL_BUT_LAST = slice(-1)


@implements(np.diff, may_alias=True)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = MISSING, append: Any = MISSING) -> Any:
    if n < 0:
        raise ValueError(f"the order cannot be negative, got {n}")
    if n == 0:
        return a
    a = as_tracer(a)
    axis = normalize_axis(axis, a.ndim)
    edge_shape = [*a.shape[:axis], 1, *a.shape[axis + 1 :]]
    parts = [as_tracer(x) for x in (prepend, a, append) if x is not MISSING]
    if len(parts) > 1:
        a = np.concatenate([x if x.ndim else broadcast(x, edge_shape) for x in parts], axis)
    subtract = np.not_equal if a.dtype == dtypes.BOOL else np.subtract
    for _ in range(n):
        a = subtract(index_axis(a, axis, _ALL_BUT_FIRST), index_axis(a, axis, _ALL_BUT_LAST))
    return a


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = flatten(ary)
    parts = [flatten(part) for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    return np.concatenate(parts, dtype=x.dtype) if len(parts) > 1 else parts[0]


def _gradient_along(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """`np.gradient` along one axis: the slope of the parabola through each three neighbours.

    `spacing` is a scalar step, or a vector of coordinates.
    """

    def slice_axis(x: Any, start: int | None, stop: int | None) -> Any:
        return index_axis(x, axis, slice(start, stop))

    f = ensure(f, f.shape[axis] > edge_order, f"an axis needs {edge_order + 1} elements or more")
    if not np.ndim(spacing):
        interior = (slice_axis(f, 2, None) - slice_axis(f, 0, -2)) / (2.0 * spacing)
        ends = [
            diff(slice_axis(f, 0, 2), axis=axis) / spacing,
            diff(slice_axis(f, -2, None), axis=axis) / spacing,
        ]
    else:
        shape = [size if index == axis else 1 for index, size in enumerate(f.shape)]
        gaps = diff(to_inexact(reshape_to(as_tracer(spacing), shape)), axis=axis)
        slopes, before, after = (
            diff(f, axis=axis) / gaps,
            slice_axis(gaps, 0, -1),
            slice_axis(gaps, 1, None),
        )
        interior = (slice_axis(slopes, 0, -1) * after + slice_axis(slopes, 1, None) * before) / (
            before + after
        )
        ends = [slice_axis(slopes, 0, 1), slice_axis(slopes, -1, None)]
    if edge_order == 2:
        ends = [
            2 * ends[0] - slice_axis(interior, 0, 1),
            2 * ends[1] - slice_axis(interior, -1, None),
        ]
    return cast(reshape_to(np.concatenate([ends[0], interior, ends[1]], axis), f.shape), f.dtype)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    check_option("edge_order", edge_order, 1, 2)
    f = to_inexact(f)
    axes = normalize_axes(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    slopes = tuple(
        _gradient_along(f, index, spacing, edge_order)
        for index, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_tracer(y)
    axis = normalize_axis(axis, y.ndim)
    if x is not None and (x := as_tracer(x)).ndim == 1:
        dx = diff(x)[(..., *[None] * (y.ndim - 1 - axis))]
    elif x is not None:
        dx = diff(x, axis=axis - y.ndim)
    return np.sum(
        dx * (index_axis(y, axis, _ALL_BUT_FIRST) + index_axis(y, axis, _ALL_BUT_LAST)) / 2.0,
        axis - y.ndim,
    )


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    p = cast(p, tracer.result_type(p, period))
    if not is_inexact(p):
        raise TypeError("the period must be a float")
    axis = normalize_axis(axis, p.ndim)
    steps, half = diff(p, axis=axis), period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    corrections = np.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    unwrapped = index_axis(p, axis, _ALL_BUT_FIRST) + np.cumsum(corrections, axis)
    return reshape_to(np.concatenate([index_axis(p, axis, slice(1)), unwrapped], axis), p.shape)


@implements(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, xp, fp = as_tracer(x), as_tracer(xp), as_tracer(fp)
    if period is not None:
        period = ensure(abs(period), period != 0, "the period cannot be zero")
        x, xp = cast(x, dtypes.F64) % period, cast(xp, dtypes.F64) % period
        order = np.argsort(xp)
        xp, fp = xp[order], reshape_to(fp, xp.shape)[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        return emit("np.interp", x, xp, np.concatenate([fp[-1:], fp, fp[:1]]))
    result = emit("np.interp", x, xp, fp)
    for value, is_beyond, end in ((left, operator.lt, 0), (right, operator.gt, -1)):
        if value is not None:
            result = np.where(is_beyond(x, xp[end]), cast(value, result.dtype), result)
    return result
