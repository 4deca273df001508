"""Conversions to tracers and between dtypes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.support.checks import ensure
from mlrt.tracing.tracer import WeakScalar
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import DType

# Typed as Any, since NumPy's stubs say that its functions take and return only its own arrays.
as_tracer: Callable[..., Any] = tracer.asarray


def as_array_or_tracer(x: Any) -> Any:
    """`x` as a tracer if it contains traced values, and otherwise as a NumPy array."""
    return as_tracer(x) if tracer.holds_tracers(x) else np.asarray(x)


def program_dtype(dtype_like: Any) -> DType:
    """The dtype that a program uses for a `dtype=` argument. Raises if programs have none."""
    dtype: DType = np.dtype(dtype_like)
    if dtype.kind in dtypes.NUMPY_TEXT_KINDS and dtype in (np.dtype(str), np.dtypes.StringDType()):
        return dtypes.STRING
    if dtype not in dtypes.NAMES:
        raise TypeError(f"programs have no dtype {dtype}")
    return dtype


def cast(x: Any, dtype: Any) -> Any:
    """Convert `x` to a traced array of `dtype`. With None, `x` keeps its dtype.

    A Python integer that is out of range for `dtype` is an error, as in NumPy.
    """
    if dtype is None:
        return as_tracer(x)
    dtype = program_dtype(dtype)
    is_python_int = isinstance(x, WeakScalar) and x.dtype.kind == "i"
    if is_python_int and dtypes.is_integer(dtype) and dtype != x.dtype:
        low, high = dtypes.limits(dtype)
        fits = np.logical_and(x >= low, x <= high)
        x = ensure(as_tracer(x), fits, f"an integer is out of bounds for {dtype}")
    return as_tracer(x, dtype)


def promote(*operands: Any) -> list[Any]:
    """Cast the operands to their common dtype."""
    dtype = tracer.result_type(*operands)
    return [cast(x, dtype) for x in operands]


def to_inexact(x: Any) -> Any:
    """`x` in float64, unless it holds floats or complex numbers."""
    x = as_tracer(x)
    return x if is_inexact(x) else cast(x, dtypes.F64)


def is_inexact(x: Any) -> bool:
    return is_complex(x) or dtypes.is_float(x.dtype)


def is_complex(x: Any) -> bool:
    return bool(x.dtype.kind == "c")


def widen(x: Any) -> Any:
    """`x` in float32 if it is a narrower float."""
    return cast(x, dtypes.widen(np.empty(0, x.dtype)).dtype)


def probe_dtype(
    function: Callable[..., Any], *operands: Any, rank: int = 1, **options: Any
) -> DType:
    """The result dtype of NumPy's own `function`, found by calling it on one-element operands."""

    def sample(x: Any) -> Any:
        kind = tracer.operand_type(x)  # A dtype, or the class of a Python number.
        return np.ones((1,) * rank, kind) if isinstance(kind, np.dtype) else kind(1)

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return program_dtype(np.asarray(function(*map(sample, operands), **options)).dtype)
