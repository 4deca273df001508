"""Elementwise functions that are not ufuncs, casts, and queries about dtypes."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.support.arrays import broadcast, emit, emit_full
from mlrt.tracing.numpy.support.casts import (
    as_tracer,
    cast,
    is_complex,
    is_inexact,
    probe_dtype,
    program_dtype,
    promote,
)
from mlrt.tracing.numpy.support.checks import check_order_and_device
from mlrt.tracing.numpy.support.registration import MISSING, implements
from mlrt_ops.core import dims, dtypes


@implements(np.where)
def where(condition: Any, x: Any = MISSING, y: Any = MISSING, /) -> Any:
    if x is MISSING and y is MISSING:
        return np.nonzero(condition)
    if x is MISSING or y is MISSING:
        raise ValueError("either both or neither of x and y should be given")
    return emit("np.where", condition, *promote(x, y))


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    *choices, result = promote(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        if as_tracer(condition).dtype != dtypes.BOOL:
            raise TypeError("conditions must hold booleans")
        result = where(condition, choice, result)
    return result


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **options: Any) -> Any:
    x = as_tracer(x)
    is_sequence = isinstance(condlist, list | tuple) or condlist.ndim > x.ndim
    conditions = [cast(condition, bool) for condition in (condlist if is_sequence else [condlist])]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(operator.or_, conditions))
    result = np.zeros_like(x)
    for condition, function in zip(conditions, funclist, strict=True):
        result[condition] = (
            function(x[condition], *args, **options) if callable(function) else function
        )
    return result


@implements(np.clip, method="clip")
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("give either a_min and a_max, or min and max")
    a = as_tracer(a)
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    if a.dtype.kind in "iu":  # Python integers beyond the type's range clip nothing.
        dtype_min, dtype_max = dtypes.limits(a.dtype)
        low = None if type(low) is int and low <= dtype_min else low
        high = None if type(high) is int and high >= dtype_max else high
    if low is None:
        return a if high is None else np.minimum(a, high)
    if high is None:
        return np.maximum(a, low)
    dtype = probe_dtype(np.clip, a, low, high)
    return emit("np.clip", *(cast(x, dtype) for x in (a, low, high)))


@implements(np.round, np.around, method="round __round__")
def round_(a: Any, decimals: int = 0) -> Any:
    a, decimals = as_tracer(a), operator.index(decimals)
    if is_complex(a):
        return _make_complex(round_(a.real, decimals), round_(a.imag, decimals))
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    if not decimals:
        return np.rint(a)
    scale = 10.0 ** abs(decimals)
    result = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return cast(result, probe_dtype(np.round, a, decimals=decimals))


def _make_complex(real: Any, imaginary: Any) -> Any:
    """The complex numbers with these parts. Arithmetic would turn infinities into NaN."""
    dtype = np.result_type(real.dtype, np.complex64)
    return emit("np.view", np.stack([real, imaginary], -1), dtype=dtype)[..., 0]


implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: np.isinf(x) & ~np.signbit(x))
implements(np.isneginf)(lambda x: np.isinf(x) & np.signbit(x))
implements(np.iscomplex)(lambda x: np.imag(x) != 0)
implements(np.isreal)(lambda x: np.imag(x) == 0)
implements(np.iscomplexobj)(lambda x: is_complex(as_tracer(x)))
implements(np.isrealobj)(lambda x: not is_complex(as_tracer(x)))
implements(method="conj conjugate", may_alias=True)(lambda x: np.conj(x) if is_complex(x) else x)


@dispatch.attribute("real")
@implements(np.real, may_alias=True)
def real(val: Any) -> Any:
    return emit("np.real", val) if is_complex(val) else val


@dispatch.attribute("imag")
@implements(np.imag, may_alias=True)
def imag(val: Any) -> Any:
    return emit("np.imag", val) if is_complex(val) else emit_full(val.shape, 0, val.dtype)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag if is_complex(z) else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


@implements(np.sinc)
def sinc(x: Any) -> Any:
    y = math.pi * as_tracer(x)
    return cast(np.where(y == 0, 1, np.sin(y) / y), probe_dtype(np.sinc, as_tracer(x)))


@implements(np.nan_to_num, may_alias=True)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    result = as_tracer(x)
    if is_complex(result):
        result = _make_complex(
            *(nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag))
        )
    elif result.dtype.kind == "f" and not dtypes.is_extension(result.dtype):
        low, high = dtypes.limits(result.dtype)
        for mask, value in (
            (np.isnan(x), nan),
            (x == math.inf, high if posinf is None else posinf),
            (x == -math.inf, low if neginf is None else neginf),
        ):
            result = where(mask, cast(value, x.dtype), result)
    return tracer.copy(result) if copy else dispatch.store(x, result)


def _tracer_or_python_number(x: Any) -> Any:
    """Convert `x` to a tracer, unless it is a Python number, which must keep its weak dtype."""
    is_weak = type(x) in (int, float, complex) or isinstance(x, tracer.WeakScalar)
    return x if is_weak else as_tracer(x)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = _tracer_or_python_number(a), _tracer_or_python_number(b)
    if not (isinstance(b, tracer.Tracer) and is_inexact(b)):
        b = b * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.all(isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = as_tracer(a1), as_tracer(a2)
    if a.ndim != b.ndim or any(map(dims.differ, a.dims, b.dims)):
        return as_tracer(False)
    same_shape: Any = True
    if a.dims != b.dims:  # Compare the part that both have, and then the shapes.
        same_shape = np.all(as_tracer(a.shape) == as_tracer(b.shape))
        a, b = a[tuple(map(slice, b.shape))], b[tuple(map(slice, a.shape))]
    equal = (a == b) | ((a != a) & (b != b)) if equal_nan else a == b
    return np.all(equal) & same_shape


@implements(method="astype", may_alias=True)
def astype(
    x: Any,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Any:
    check_order_and_device(order)
    if np.dtype(dtype) == dtypes.STRING and x.dtype != dtypes.STRING:
        raise TypeError("programs have no arrays of objects; for text, use astype(str)")
    if not np.can_cast(x.dtype, dtype, casting) and casting != "unsafe":
        raise TypeError(f"cannot cast from {x.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
    result = as_tracer(x, program_dtype(dtype))
    return tracer.copy(result) if copy else result


@implements(np.astype, may_alias=True)
def _astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    check_order_and_device(device=device)
    return astype(x, dtype, copy=copy)


@implements(method="view", may_alias=True)
def view(x: Any, dtype: Any = None) -> Any:
    return x[...] if dtype is None else emit("np.view", x, dtype=program_dtype(dtype))


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    is_weak = not isinstance(tracer.operand_type(src), np.dtype)
    src = cast(src, tracer.result_type(dst, src) if is_weak else None)
    if not np.can_cast(src.dtype, dst.dtype, casting):
        raise TypeError(f"cannot cast from {src.dtype} to {dst.dtype} by the rule {casting!r}")
    src = broadcast(cast(src, dst.dtype), dst.shape)
    dispatch.store(dst, src if where is True else np.where(where, src, dst))


def _untraced_example(x: Any) -> Any:
    """Replace a tracer with an empty array or a Python number that promotes as it does."""
    if not isinstance(x, tracer.Tracer):
        return x
    kind = tracer.operand_type(x)
    return np.empty(0, kind) if isinstance(kind, np.dtype) else kind()


def _register_dtype_query(function: Any) -> None:
    """Implement a function that reads only dtypes, by calling NumPy's own."""
    implements(function)(
        lambda *args, **options: function(*map(_untraced_example, args), **options)
    )


for _function in (np.result_type, np.can_cast, np.common_type):
    _register_dtype_query(_function)
dispatch.attribute("itemsize")(lambda x: x.dtype.itemsize)
dispatch.attribute("nbytes")(lambda x: x.size * x.dtype.itemsize)
