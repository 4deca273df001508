"""Reductions and running totals, with their variants that skip NaN."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mlrt.tracing import dispatch
from mlrt.tracing.numpy.common import (
    MISSING,
    array,
    axes_of,
    axis_of,
    cast,
    dtype_from,
    emit,
    ensure,
    filled,
    flat_or_along,
    implements,
    inexact,
    is_complex,
    is_inexact,
    last,
    product,
    reshaped,
    stretched,
    widened,
)
from mlrt_ops.core import dtypes
from mlrt_ops.kernels.scans import UFUNCS

_REDUCERS: dict[np.ufunc, str] = {
    np.add: "np.sum",
    np.multiply: "np.prod",
    np.maximum: "np.max",
    np.minimum: "np.min",
    np.logical_or: "np.any",
    np.logical_and: "np.all",
}
_SCANNERS: dict[np.ufunc, str] = {np.add: "np.cumsum", np.multiply: "np.cumprod"}
_CHOOSERS = (np.maximum, np.minimum, np.fmax, np.fmin)


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    """NumPy lets a 0-d array be reduced along axis 0 or -1."""
    return () if not x.ndim and axis in (0, -1) else axes_of(axis, x.ndim)


def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Any:
    x = array(a)
    axes, keepdims = _axes(x, axis), bool(keepdims)
    wanted = dtype_from(ufunc.reduce, x, dtype=dtype)
    if initial is None:
        raise ValueError("initial=None cannot be traced")
    if dtype is not None or ufunc not in _REDUCERS:
        x = cast(x, wanted)
    if where is not True:
        if ufunc.identity is None and (initial is MISSING or ufunc not in _CHOOSERS):
            raise ValueError("where= needs an operation with an identity, or initial=")
        neutral = initial if ufunc.identity is None else np.array(ufunc.identity).astype(x.dtype)
        x = np.where(stretched(array(where), x.shape), x, cast(neutral, x.dtype))
    if ufunc in _REDUCERS:
        empty = {"allow_empty": True} if initial is not MISSING and ufunc in _CHOOSERS else {}
        result = emit(_REDUCERS[ufunc], x, axis=axes, keepdims=keepdims or None, **empty)
        result = cast(result, wanted)
        return result if initial is MISSING else ufunc(cast(initial, wanted), result)
    if initial is MISSING:
        return cast(
            emit("np.reduce", x, axis=axes, keepdims=keepdims, ufunc=ufunc.__name__), wanted
        )
    rows = last(x, axes)
    rows = np.concatenate([filled([*rows.shape[:-1], 1], initial, wanted), rows], -1)
    result = reduce(ufunc, rows, -1, dtype)
    return np.expand_dims(result, axes) if keepdims else result


def accumulate(ufunc: np.ufunc, a: Any, axis: int = 0, dtype: Any = None) -> Any:
    x = array(a)
    axis, wanted = axis_of(axis, x.ndim), dtype_from(ufunc.accumulate, x, dtype=dtype)
    x = x if dtype is None else cast(x, wanted)
    if ufunc in _SCANNERS:
        return cast(emit(_SCANNERS[ufunc], x, axis=[axis]), wanted)
    return cast(emit("np.accumulate", x, axis=[axis], ufunc=ufunc.__name__), wanted)


def _reduce_at(ufunc: np.ufunc, a: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
    x = array(a)
    wanted = dtype_from(ufunc.reduce, x, dtype=dtype)
    given = {"axis": axis_of(axis, x.ndim), "ufunc": ufunc.__name__}
    return cast(emit("np.reduceat", cast(x, wanted), indices, **given), wanted)


for _ufunc in (getattr(np, name) for name in UFUNCS):
    dispatch.ufunc(_ufunc, method="reduce")(functools.partial(reduce, _ufunc))
    dispatch.ufunc(_ufunc, method="reduceat")(functools.partial(_reduce_at, _ufunc))
    dispatch.ufunc(_ufunc, method="accumulate")(functools.partial(accumulate, _ufunc))


def _without_nan(a: Any, instead: Any) -> Any:
    a = array(a)
    return np.where(np.isnan(a), cast(instead, a.dtype), a) if is_inexact(a) else a


def _totals(ufunc: np.ufunc, name: str) -> None:
    def total(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        return reduce(ufunc, a, axis, dtype, **options)

    def running(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        return accumulate(ufunc, *flat_or_along(a, axis), dtype)

    @implements(getattr(np, f"cumulative_{name}"))
    def cumulative(
        x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError("an array of several dimensions needs axis=")
        x, axis = flat_or_along(x, axis)
        result = accumulate(ufunc, x, axis, dtype)
        widths = [(int(each == axis), 0) for each in range(x.ndim)]
        return np.pad(result, widths, constant_values=ufunc.identity) if include_initial else result

    for prefix, plain in ((name, total), (f"cum{name}", running)):
        implements(getattr(np, prefix), method=prefix)(plain)
        implements(getattr(np, f"nan{prefix}"))(_skipping(plain, ufunc.identity))


def _skipping(plain: Any, instead: Any) -> Any:
    @functools.wraps(plain)
    def skipping(a: Any, *args: Any, **options: Any) -> Any:
        return plain(_without_nan(a, instead), *args, **options)

    return skipping


_totals(np.add, "sum")
_totals(np.multiply, "prod")


def _extreme(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Any:
    return reduce(ufunc, a, axis, keepdims=keepdims, initial=initial, where=where)


def _truth(
    ufunc: np.ufunc, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    return reduce(ufunc, a, axis, keepdims=keepdims, where=where)


implements(np.max, np.amax, method="max")(functools.partial(_extreme, np.maximum))
implements(np.min, np.amin, method="min")(functools.partial(_extreme, np.minimum))
implements(np.nanmax)(functools.partial(_extreme, np.fmax))
implements(np.nanmin)(functools.partial(_extreme, np.fmin))
implements(np.any, method="any")(functools.partial(_truth, np.logical_or))
implements(np.all, method="all")(functools.partial(_truth, np.logical_and))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    truths = a != "" if a.dtype == dtypes.STRING else cast(a, bool)
    return np.sum(truths, axis, keepdims=keepdims)


def _positions(name: str, worst: float) -> None:
    @implements(getattr(np, name), method=name)
    def position(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        axis = None if axis is None or not _axes(a, axis) else axis_of(axis, a.ndim)
        return emit(f"np.{name}", a, axis=axis, keepdims=bool(keepdims))

    @implements(getattr(np, f"nan{name}"))
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        result = position(_without_nan(a, worst), axis, keepdims=keepdims)
        if not is_inexact(a):
            return result
        return ensure(result, np.any(a == a, axis), "a slice holds nothing but NaN")


_positions("argmax", -math.inf)
_positions("argmin", math.inf)


def _count(x: Any, axes: tuple[int, ...], keepdims: bool, where: Any) -> Any:
    if where is True:
        return product([x.shape[axis] for axis in axes])
    return np.sum(stretched(array(where), x.shape), axes, keepdims=keepdims)


def _divided(total: Any, count: Any) -> Any:
    return total / cast(count, dtypes.real_part(total.dtype))


def _averaged(x: Any, dtype: Any) -> Any:
    """`x` in the dtype that its mean is taken in."""
    x = inexact(x) if dtype is None else cast(x, dtype)
    if not is_inexact(x):
        raise TypeError("dtype= must be of floats or complex numbers")
    return x


@implements(np.mean, method="mean")
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    axes, x = axes_of(axis, array(a).ndim), _averaged(a, dtype)
    if where is True:
        x = a if dtype is None and a.dtype.kind in "iub" else x  # The kernel casts as it adds.
        return emit("np.mean", x, axis=axes, keepdims=bool(keepdims) or None)
    total = np.sum(widened(x), axes, keepdims=keepdims, where=where)
    return cast(_divided(total, _count(x, axes, keepdims, where)), x.dtype)


def _present(a: Any, where: Any) -> Any:
    if not is_inexact(a):
        return where
    return a == a if where is True else (a == a) & where


@implements(np.nanmean)
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    return mean(a, axis, dtype, keepdims=keepdims, where=_present(a, where))


def _spread(name: str, takes_root: bool, skips_nan: bool) -> None:
    @implements(getattr(np, name), method="" if skips_nan else name)
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: Any = 0,
        keepdims: bool = False,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Any:
        if correction is not None and (not isinstance(ddof, int) or ddof):
            raise ValueError("give either ddof or correction")
        narrow = _averaged(a, dtype)
        x, axes = widened(narrow), axes_of(axis, narrow.ndim)
        where = _present(a, where) if skips_nan else where
        centred = x - (np.mean(x, axes, keepdims=True, where=where) if mean is None else mean)
        total = np.sum(squared(centred), axes, keepdims=keepdims, where=where)
        freedom = _count(x, axes, keepdims, where) - (ddof if correction is None else correction)
        result = _divided(total, np.maximum(freedom, 0))
        if skips_nan and is_inexact(a):
            result = np.where(freedom > 0, result, math.nan)
        wanted = dtypes.real_part(narrow.dtype) if dtype is None else dtype
        return reshaped(cast(root(result) if takes_root else result, wanted), total.shape)


def root(total: Any, degree: float = 2) -> Any:
    """`total ** (1 / degree)`, with the gradient of 0 that a norm needs where `total` is 0."""
    return emit("nn.root", inexact(total), degree=float(degree))


def squared(x: Any) -> Any:
    """The square of the absolute value."""
    return x.real * x.real + x.imag * x.imag if is_complex(x) else x * x


for _name in ("var", "std", "nanvar", "nanstd"):
    _spread(_name, _name.endswith("std"), _name.startswith("nan"))


@implements(np.trace, method="trace")
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))
