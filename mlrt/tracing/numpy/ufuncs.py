"""Calls of elementwise ufuncs, which include the operators, with NumPy 2's promotion."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.support.arrays import emit
from mlrt.tracing.numpy.support.casts import as_tracer, cast, is_inexact, program_dtype
from mlrt.tracing.numpy.support.checks import check_order_and_device
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.tracer import Tracer, WeakScalar
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import DType
from mlrt_ops.kernels import KERNELS

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_KERNEL_NAMES: dict[np.ufunc, str] = {
    **{
        ufunc: f"np.{ufunc.__name__}"
        for ufunc in vars(np).values()
        if isinstance(ufunc, np.ufunc) and not ufunc.signature and f"np.{ufunc.__name__}" in KERNELS
    },
    np.radians: "np.deg2rad",
    np.degrees: "np.rad2deg",
}
# Ufuncs that use the kernels of other ufuncs, which may promote differently.
_USES_OTHER_KERNEL = (np.radians, np.degrees, np.divmod)
ELEMENTWISE = (*_KERNEL_NAMES, np.divmod)


def _comparison_operand(x: Any, other: Any) -> Any:
    """Convert `x` so that a Python integer compares by value, even beyond `other`'s range."""
    if tracer.operand_type(x) is not int:
        return x
    kind = tracer.operand_type(other)
    if not isinstance(kind, np.dtype) or kind.kind not in "iu":
        return x
    if isinstance(x, WeakScalar):
        return as_tracer(x)
    low, high = dtypes.limits(kind)
    return x if low <= x <= high else np.float64(math.inf if x > 0 else -math.inf)


def cast_for_loop(
    ufunc: np.ufunc,
    inputs: Any,
    dtype: Any = None,
    casting: Any = "same_kind",
    signature: Any = None,
) -> list[Any]:
    """Convert the inputs to tracers on which the kernel runs the dtype loop that NumPy would."""
    if ufunc in _COMPARISONS:
        inputs = list(map(_comparison_operand, inputs, inputs[::-1]))
    outputs = (None,) * ufunc.nout
    options: Any = {"casting": casting}
    if dtype is not None:
        options["signature"] = (None,) * ufunc.nin + (program_dtype(dtype),) * ufunc.nout
    elif signature is not None:
        options["signature"] = signature
    kinds = list(map(tracer.operand_type, inputs))
    if ufunc in _COMPARISONS and kinds == [int, int]:
        kinds = [dtypes.I64] * 2  # NumPy would compare them as objects.
    loop = ufunc.resolve_dtypes((*kinds, *outputs), **options)
    if ufunc.__name__.startswith("logical"):  # These kernels test any dtype for truth.
        return list(map(cast, inputs, [tracer.result_type(x) for x in inputs]))
    # A kernel casts as it goes, which beats casting a whole array beforehand. So arrays keep their
    # dtypes if those select the same loop, and only Python numbers take the loop's.
    uncast = [
        kind if isinstance(kind, np.dtype) else loop_dtype
        for kind, loop_dtype in zip(kinds, loop, strict=False)
    ]
    must_cast = (
        "signature" in options
        or ufunc in _USES_OTHER_KERNEL
        or ufunc.resolve_dtypes((*uncast, *outputs)) != loop
    )
    return list(map(cast, inputs, loop if must_cast else uncast))


def _emit_ufunc(ufunc: np.ufunc, inputs: list[Any]) -> Any:
    """Emit a ufunc's kernel on inputs that are already cast. Two results come as a tuple."""
    if ufunc is np.divmod:
        return emit("np.floor_divide", *inputs), emit("np.remainder", *inputs)
    if ufunc is np.add and inputs[0].dtype == dtypes.STRING:
        return emit("np.strings.add", *inputs)
    if ufunc.nout == 1:
        return emit(_KERNEL_NAMES[ufunc], *inputs)
    parts = ("mantissa", "exponent") if ufunc is np.frexp else ("fraction", "whole")
    return tuple(emit(_KERNEL_NAMES[ufunc], *inputs, part=part) for part in parts)


def _call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: DType | None = None,
    casting: Any = "same_kind",
    signature: Any = None,
    order: Any = "K",
    subok: bool = True,  # A program has no subclasses to keep or drop.
) -> Any:
    """Implement a call of an elementwise ufunc, with NumPy's keyword arguments."""
    check_order_and_device(order)
    result = _emit_ufunc(ufunc, cast_for_loop(ufunc, inputs, dtype, casting, signature))
    if where is not True:
        result = _merge_where(result if ufunc.nout > 1 else [result], out, where, casting)
    return result if out is None else dispatch.store(out, result, casting)


def _merge_where(results: Any, out: Any, where: Any, casting: Any) -> tuple[Any, ...]:
    """Apply a ufunc's `where=`: take `results` where it is true, and `out` elsewhere."""
    if out is None or any(old is None for old in out):
        raise ValueError("without out=, where= would leave elements undefined; use np.where")
    mask = as_tracer(where)
    if mask.dtype != dtypes.BOOL:
        raise TypeError(f"where= must hold booleans, not {mask.dtype}")
    pairs = list(zip(results, out, strict=True))
    for new, old in pairs:
        if not np.can_cast(new.dtype, old.dtype, casting):
            raise TypeError(f"cannot cast the result from {new.dtype} to {old.dtype}")
    return tuple(np.where(mask, cast(new, old.dtype), old) for new, old in pairs)


def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **options)


for _ufunc in ELEMENTWISE:
    dispatch.ufunc(_ufunc)(functools.partial(_call, _ufunc))
    if _ufunc.nin == 2:
        dispatch.ufunc(_ufunc, method="outer")(functools.partial(_outer, _ufunc))


@implements(method="__pow__")
def _power_operator(x: Tracer, exponent: Any) -> Any:
    """`**`, with NumPy's short cuts, which differ from `np.power` in dtype and at -inf."""
    if x.ndim and type(exponent) is int and exponent == 2:
        return np.square(x)
    if x.ndim and type(exponent) is float and exponent == 0.5 and is_inexact(x):
        return np.sqrt(x)
    return np.power(x, exponent)
