"""Differences, integrals, interpolation and filters along an axis."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.common import (
    MISSING,
    along,
    array,
    axes_of,
    axis_of,
    cast,
    emit,
    ensure,
    flat,
    flat_or_along,
    implements,
    inexact,
    integer,
    is_inexact,
    larger,
    only,
    reshaped,
    stretched,
)
from mlrt_ops.core import dtypes

_LATER, _EARLIER = slice(1, None), slice(-1)


@implements(np.diff, shares=True)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = MISSING, append: Any = MISSING) -> Any:
    if n < 0:
        raise ValueError(f"the order cannot be negative, got {n}")
    if n == 0:
        return a
    a = array(a)
    axis = axis_of(axis, a.ndim)
    edge = [*a.shape[:axis], 1, *a.shape[axis + 1 :]]
    parts = [array(x) for x in (prepend, a, append) if x is not MISSING]
    if len(parts) > 1:
        a = np.concatenate([x if x.ndim else stretched(x, edge) for x in parts], axis)
    subtract = np.not_equal if a.dtype == dtypes.BOOL else np.subtract
    for _ in range(n):
        a = subtract(along(a, axis, _LATER), along(a, axis, _EARLIER))
    return a


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = flat(ary)
    parts = [flat(part) for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    return np.concatenate(parts, dtype=x.dtype) if len(parts) > 1 else parts[0]


def _slope(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """The slopes of the parabolas through each three neighbours."""

    def cut(x: Any, start: int | None, stop: int | None) -> Any:
        return along(x, axis, slice(start, stop))

    f = ensure(f, f.shape[axis] > edge_order, f"an axis needs {edge_order + 1} elements or more")
    if not np.ndim(spacing):
        inner = (cut(f, 2, None) - cut(f, 0, -2)) / (2.0 * spacing)
        ends = [
            diff(cut(f, 0, 2), axis=axis) / spacing,
            diff(cut(f, -2, None), axis=axis) / spacing,
        ]
    else:
        shape = [size if each == axis else 1 for each, size in enumerate(f.shape)]
        gaps = diff(inexact(reshaped(array(spacing), shape)), axis=axis)
        slopes, before, after = diff(f, axis=axis) / gaps, cut(gaps, 0, -1), cut(gaps, 1, None)
        inner = (cut(slopes, 0, -1) * after + cut(slopes, 1, None) * before) / (before + after)
        ends = [cut(slopes, 0, 1), cut(slopes, -1, None)]
    if edge_order == 2:
        ends = [2 * ends[0] - cut(inner, 0, 1), 2 * ends[1] - cut(inner, -1, None)]
    return cast(reshaped(np.concatenate([ends[0], inner, ends[1]], axis), f.shape), f.dtype)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    only("edge_order", edge_order, 1, 2)
    f = inexact(f)
    axes = axes_of(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    slopes = tuple(
        _slope(f, each, spacing, edge_order) for each, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = array(y)
    axis = axis_of(axis, y.ndim)
    if x is not None and (x := array(x)).ndim == 1:
        dx = diff(x)[(..., *[None] * (y.ndim - 1 - axis))]
    elif x is not None:
        dx = diff(x, axis=axis - y.ndim)
    return np.sum(dx * (along(y, axis, _LATER) + along(y, axis, _EARLIER)) / 2.0, axis - y.ndim)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    p = cast(p, tracer.result_type(p, period))
    if not is_inexact(p):
        raise TypeError("the period must be a float")
    axis = axis_of(axis, p.ndim)
    steps, half = diff(p, axis=axis), period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = np.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    later = along(p, axis, _LATER) + np.cumsum(jumps, axis)
    return reshaped(np.concatenate([along(p, axis, slice(1)), later], axis), p.shape)


@implements(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, xp, fp = array(x), array(xp), array(fp)
    if period is not None:
        period = ensure(abs(period), period != 0, "the period cannot be zero")
        x, xp = cast(x, dtypes.F64) % period, cast(xp, dtypes.F64) % period
        order = np.argsort(xp)
        xp, fp = xp[order], reshaped(fp, xp.shape)[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        return emit("np.interp", x, xp, np.concatenate([fp[-1:], fp, fp[:1]]))
    result = emit("np.interp", x, xp, fp)
    for value, beyond, end in ((left, operator.lt, 0), (right, operator.gt, -1)):
        if value is not None:
            result = np.where(beyond(x, xp[end]), cast(value, result.dtype), result)
    return result


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return emit("np.convolve", *np.atleast_1d(array(a), array(v)), mode=mode)


implements(np.correlate)(lambda a, v, mode="valid": emit("np.correlate", a, v, mode=mode))


@implements(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    a, axis = flat_or_along(a, axis)
    return np.moveaxis(emit("np.packbits", np.moveaxis(a, axis, -1), bitorder=bitorder), -1, axis)


@implements(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big") -> Any:
    a, axis = flat_or_along(a, axis)
    bits = emit("np.unpackbits", np.moveaxis(a, axis, -1), bitorder=bitorder)
    if count is not None:
        missing = larger(integer(count) - bits.shape[-1], 0)
        bits = np.pad(bits, [(0, 0)] * (a.ndim - 1) + [(0, missing)])[..., :count]
    return np.moveaxis(bits, -1, axis)
