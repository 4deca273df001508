"""Elementwise functions that are not ufuncs: clipping, rounding, complex parts and NaN."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy import conditionals
from mlrt.tracing.numpy.support.arrays import emit, emit_full
from mlrt.tracing.numpy.support.casts import (
    as_tracer,
    cast,
    is_complex,
    probe_dtype,
)
from mlrt.tracing.numpy.support.registration import implements
from mlrt_ops.core import dtypes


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


@implements(np.round, np.around, method="round")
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


@dispatch.method("__round__")
def _builtin_round(number: Any, ndigits: int | None = None) -> Any:
    """Python's `round`, which without `ndigits` turns a scalar into an int."""
    result = round_(number, ndigits or 0)
    if ndigits is None and not number.ndim:
        return tracer.WeakScalar(cast(result, np.int64).value)
    is_number = isinstance(number, tracer.WeakScalar)
    return tracer.WeakScalar(result.value) if is_number else tracer.copy(result)


def _make_complex(real: Any, imaginary: Any) -> Any:
    """Build complex numbers from their parts by a view, as arithmetic turns infinity into NaN."""
    dtype = np.result_type(real.dtype, np.complex64)
    return emit("np.view", np.stack([real, imaginary], -1), dtype=dtype)[..., 0]


implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: np.isinf(x) & ~np.signbit(x))
implements(np.isneginf)(lambda x: np.isinf(x) & np.signbit(x))
implements(np.iscomplex)(lambda x: np.imag(x) != 0)
implements(np.isreal)(lambda x: np.imag(x) == 0)
implements(np.iscomplexobj)(lambda x: is_complex(as_tracer(x)))
implements(np.isrealobj)(lambda x: not is_complex(as_tracer(x)))
implements(method=("conj", "conjugate"), may_alias=True)(
    lambda x: np.conj(x) if is_complex(x) else x
)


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
    divisor = np.where(y == 0, 1, y)  # So that `check_numerics` finds no 0 / 0.
    return cast(np.where(y == 0, 1, np.sin(y) / divisor), probe_dtype(np.sinc, as_tracer(x)))


@implements(np.nan_to_num, may_alias=True)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    result = as_tracer(x)
    if is_complex(result):
        result = _make_complex(
            *(nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag))
        )
    elif result.dtype.kind == "f" and not dtypes.is_extension(result.dtype):
        # NumPy leaves the floats of `ml_dtypes`, such as bfloat16, unchanged.
        low, high = dtypes.limits(result.dtype)
        for mask, value in (
            (np.isnan(x), nan),
            (x == math.inf, high if posinf is None else posinf),
            (x == -math.inf, low if neginf is None else neginf),
        ):
            result = conditionals.where(mask, cast(value, x.dtype), result)
    return tracer.copy(result) if copy else dispatch.store(x, result)
