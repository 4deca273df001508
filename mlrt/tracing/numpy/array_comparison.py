"""`np.isclose`, `np.allclose` and `np.array_equal`."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.support.casts import (
    as_tracer,
    is_inexact,
)
from mlrt.tracing.numpy.support.registration import implements
from mlrt_ops.core import dims


def _tracer_or_python_number(x: Any) -> Any:
    """Convert `x` to a tracer, unless it is a Python number, which must keep its weak dtype."""
    is_weak = type(x) in (int, float, complex) or isinstance(x, tracer.WeakScalar)
    return x if is_weak else as_tracer(x)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = _tracer_or_python_number(a), _tracer_or_python_number(b)
    if not (isinstance(b, tracer.Tracer) and is_inexact(b)):
        b = b * 1.0  # As in NumPy, so that `abs(b)` cannot overflow for the lowest integer.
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
