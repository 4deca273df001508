"""Reductions and scans, with their variants that skip NaN."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mlrt.tracing import dispatch
from mlrt.tracing.numpy.support.arrays import (
    broadcast,
    emit,
    emit_full,
    flatten_if_no_axis,
    merge_axes_last,
    reshape_to,
)
from mlrt.tracing.numpy.support.casts import (
    as_tracer,
    cast,
    is_complex,
    is_inexact,
    probe_dtype,
    to_inexact,
    widen,
)
from mlrt.tracing.numpy.support.checks import ensure
from mlrt.tracing.numpy.support.registration import MISSING, implements
from mlrt.tracing.numpy.support.sizes import normalize_axes, normalize_axis, size_product
from mlrt_ops.core import dtypes
from mlrt_ops.kernels.scans import UFUNCS

# The ufuncs that have kernels of their own. The others share `np.reduce` and `np.accumulate`.
_REDUCTION_KERNELS: dict[np.ufunc, str] = {
    np.add: "np.sum",
    np.multiply: "np.prod",
    np.maximum: "np.max",
    np.minimum: "np.min",
    np.logical_or: "np.any",
    np.logical_and: "np.all",
}
_SCAN_KERNELS: dict[np.ufunc, str] = {np.add: "np.cumsum", np.multiply: "np.cumprod"}
_EXTREMUM_UFUNCS = (np.maximum, np.minimum, np.fmax, np.fmin)


def _reduction_axes(x: Any, axis: Any) -> tuple[int, ...]:
    """Like `normalize_axes`, but NumPy lets a 0-d array be reduced along axis 0 or -1."""
    return () if not x.ndim and axis in (0, -1) else normalize_axes(axis, x.ndim)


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
    """`ufunc.reduce`, on which the named reductions are built."""
    x = as_tracer(a)
    axes, keepdims = _reduction_axes(x, axis), bool(keepdims)
    result_dtype = probe_dtype(ufunc.reduce, x, dtype=dtype)
    if initial is None:
        raise ValueError("initial=None cannot be traced")
    if dtype is not None or ufunc not in _REDUCTION_KERNELS:
        x = cast(x, result_dtype)
    if where is not True:
        x = _mask_with_neutral(ufunc, x, where, initial)
    if ufunc in _REDUCTION_KERNELS:
        options = (
            {"allow_empty": True} if initial is not MISSING and ufunc in _EXTREMUM_UFUNCS else {}
        )
        result = emit(_REDUCTION_KERNELS[ufunc], x, axis=axes, keepdims=keepdims or None, **options)
        result = cast(result, result_dtype)
        return result if initial is MISSING else ufunc(cast(initial, result_dtype), result)
    if initial is MISSING:
        return cast(
            emit("np.reduce", x, axis=axes, keepdims=keepdims, ufunc=ufunc.__name__), result_dtype
        )
    # The ufunc may not be commutative, so `initial` becomes the first element of each row.
    rows = merge_axes_last(x, axes)
    rows = np.concatenate([emit_full([*rows.shape[:-1], 1], initial, result_dtype), rows], -1)
    result = reduce(ufunc, rows, -1, dtype)
    return np.expand_dims(result, axes) if keepdims else result


def _mask_with_neutral(ufunc: np.ufunc, x: Any, where: Any, initial: Any) -> Any:
    """Replace the elements that `where=` excludes with a value that does not affect the result."""
    if ufunc.identity is None and (initial is MISSING or ufunc not in _EXTREMUM_UFUNCS):
        raise ValueError("where= needs an operation with an identity, or initial=")
    neutral = initial if ufunc.identity is None else np.array(ufunc.identity).astype(x.dtype)
    return np.where(broadcast(as_tracer(where), x.shape), x, cast(neutral, x.dtype))


def accumulate(ufunc: np.ufunc, a: Any, axis: int = 0, dtype: Any = None) -> Any:
    x = as_tracer(a)
    axis, result_dtype = normalize_axis(axis, x.ndim), probe_dtype(ufunc.accumulate, x, dtype=dtype)
    x = x if dtype is None else cast(x, result_dtype)
    if ufunc in _SCAN_KERNELS:
        return cast(emit(_SCAN_KERNELS[ufunc], x, axis=[axis]), result_dtype)
    return cast(emit("np.accumulate", x, axis=[axis], ufunc=ufunc.__name__), result_dtype)


def _reduce_at(ufunc: np.ufunc, a: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
    x = as_tracer(a)
    result_dtype = probe_dtype(ufunc.reduce, x, dtype=dtype)
    attributes = {"axis": normalize_axis(axis, x.ndim), "ufunc": ufunc.__name__}
    return cast(emit("np.reduceat", cast(x, result_dtype), indices, **attributes), result_dtype)


for _ufunc in (getattr(np, name) for name in UFUNCS):
    dispatch.ufunc(_ufunc, method="reduce")(functools.partial(reduce, _ufunc))
    dispatch.ufunc(_ufunc, method="reduceat")(functools.partial(_reduce_at, _ufunc))
    dispatch.ufunc(_ufunc, method="accumulate")(functools.partial(accumulate, _ufunc))


def _replace_nan(a: Any, replacement: Any) -> Any:
    a = as_tracer(a)
    return np.where(np.isnan(a), cast(replacement, a.dtype), a) if is_inexact(a) else a


def _register_totals(ufunc: np.ufunc, name: str) -> None:
    """Implement `np.sum` or `np.prod`, with its cumulative and its NaN-skipping variants."""

    def total(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        return reduce(ufunc, a, axis, dtype, **options)

    def scan(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        return accumulate(ufunc, *flatten_if_no_axis(a, axis), dtype)

    @implements(getattr(np, f"cumulative_{name}"))
    def cumulative(
        x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError("an array of several dimensions needs axis=")
        x, axis = flatten_if_no_axis(x, axis)
        result = accumulate(ufunc, x, axis, dtype)
        widths = [(1 if index == axis else 0, 0) for index in range(x.ndim)]
        return np.pad(result, widths, constant_values=ufunc.identity) if include_initial else result

    for function_name, implementation in ((name, total), (f"cum{name}", scan)):
        implements(getattr(np, function_name), method=function_name)(implementation)
        implements(getattr(np, f"nan{function_name}"))(
            _with_nan_replaced(implementation, ufunc.identity)
        )


def _with_nan_replaced(implementation: Any, replacement: Any) -> Any:
    @functools.wraps(implementation)
    def wrapper(a: Any, *args: Any, **options: Any) -> Any:
        return implementation(_replace_nan(a, replacement), *args, **options)

    return wrapper


_register_totals(np.add, "sum")
_register_totals(np.multiply, "prod")


def _extremum(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Any:
    return reduce(ufunc, a, axis, keepdims=keepdims, initial=initial, where=where)


def _logical_reduce(
    ufunc: np.ufunc, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    return reduce(ufunc, a, axis, keepdims=keepdims, where=where)


implements(np.max, np.amax, method="max")(functools.partial(_extremum, np.maximum))
implements(np.min, np.amin, method="min")(functools.partial(_extremum, np.minimum))
implements(np.nanmax)(functools.partial(_extremum, np.fmax))
implements(np.nanmin)(functools.partial(_extremum, np.fmin))
implements(np.any, method="any")(functools.partial(_logical_reduce, np.logical_or))
implements(np.all, method="all")(functools.partial(_logical_reduce, np.logical_and))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    is_nonzero = a != "" if a.dtype == dtypes.STRING else cast(a, bool)
    return np.sum(is_nonzero, axis, keepdims=keepdims)


def _register_arg_extremum(name: str, nan_replacement: float) -> None:
    """Implement `np.argmax` or `np.argmin`, and its NaN-skipping variant."""

    @implements(getattr(np, name), method=name)
    def arg_extremum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        axis = (
            None if axis is None or not _reduction_axes(a, axis) else normalize_axis(axis, a.ndim)
        )
        return emit(f"np.{name}", a, axis=axis, keepdims=bool(keepdims))

    @implements(getattr(np, f"nan{name}"))
    def nan_arg_extremum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        result = arg_extremum(_replace_nan(a, nan_replacement), axis, keepdims=keepdims)
        if not is_inexact(a):
            return result
        return ensure(result, np.any(a == a, axis), "a slice holds nothing but NaN")


_register_arg_extremum("argmax", -math.inf)
_register_arg_extremum("argmin", math.inf)


def _element_count(x: Any, axes: tuple[int, ...], keepdims: bool, where: Any) -> Any:
    """The number of elements that go into each result of a reduction."""
    if where is True:
        return size_product([x.shape[axis] for axis in axes])
    return np.sum(broadcast(as_tracer(where), x.shape), axes, keepdims=keepdims)


def _divide_by_count(total: Any, count: Any) -> Any:
    return total / cast(count, dtypes.real_part(total.dtype))


def _cast_for_mean(x: Any, dtype: Any) -> Any:
    """`x` in the dtype that its mean is taken in."""
    x = to_inexact(x) if dtype is None else cast(x, dtype)
    if not is_inexact(x):
        raise TypeError("dtype= must be of floats or complex numbers")
    return x


@implements(np.mean, method="mean")
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    axes, x = normalize_axes(axis, as_tracer(a).ndim), _cast_for_mean(a, dtype)
    if where is True:
        x = a if dtype is None and a.dtype.kind in "iub" else x  # The kernel casts as it adds.
        return emit("np.mean", x, axis=axes, keepdims=bool(keepdims) or None)
    total = np.sum(widen(x), axes, keepdims=keepdims, where=where)
    return cast(_divide_by_count(total, _element_count(x, axes, keepdims, where)), x.dtype)


def _exclude_nan(a: Any, where: Any) -> Any:
    """Narrow a `where=` mask to the elements of `a` that are not NaN."""
    if not is_inexact(a):
        return where
    return a == a if where is True else (a == a) & where


@implements(np.nanmean)
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    return mean(a, axis, dtype, keepdims=keepdims, where=_exclude_nan(a, where))


def _register_variance(name: str, takes_root: bool, skips_nan: bool) -> None:
    """Implement `np.var`, `np.std`, or a NaN-skipping variant of one."""

    @implements(getattr(np, name), method=() if skips_nan else name)
    def variance(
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
        operand = _cast_for_mean(a, dtype)
        x, axes = widen(operand), normalize_axes(axis, operand.ndim)
        where = _exclude_nan(a, where) if skips_nan else where
        centred = x - (np.mean(x, axes, keepdims=True, where=where) if mean is None else mean)
        total = np.sum(abs_squared(centred), axes, keepdims=keepdims, where=where)
        degrees_of_freedom = _element_count(x, axes, keepdims, where) - (
            ddof if correction is None else correction
        )
        result = _divide_by_count(total, np.maximum(degrees_of_freedom, 0))
        if skips_nan and is_inexact(a):
            result = np.where(degrees_of_freedom > 0, result, math.nan)
        result_dtype = dtypes.real_part(operand.dtype) if dtype is None else dtype
        return reshape_to(
            cast(norm_root(result) if takes_root else result, result_dtype), total.shape
        )


def norm_root(total: Any, degree: float = 2) -> Any:
    """`total ** (1 / degree)`, with the gradient of 0 that a norm needs where `total` is 0."""
    return emit("nn.root", to_inexact(total), degree=float(degree))


def abs_squared(x: Any) -> Any:
    """The square of the absolute value."""
    return x.real * x.real + x.imag * x.imag if is_complex(x) else x * x


for _name in ("var", "std", "nanvar", "nanstd"):
    _register_variance(_name, takes_root=_name.endswith("std"), skips_nan=_name.startswith("nan"))


@implements(np.trace, method="trace")
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))
