"""Calls of ufuncs, and so the operators, with NumPy 2's promotion."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.common import (
    any_layout,
    array,
    cast,
    dtype_of,
    emit,
    implements,
    is_inexact,
)
from mlrt.tracing.tracer import Tracer, WeakScalar
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import DType
from mlrt_ops.kernels import KERNELS

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_KERNEL_OF: dict[np.ufunc, str] = {
    **{
        ufunc: f"np.{ufunc.__name__}"
        for ufunc in vars(np).values()
        if isinstance(ufunc, np.ufunc) and not ufunc.signature and f"np.{ufunc.__name__}" in KERNELS
    },
    np.radians: "np.deg2rad",
    np.degrees: "np.rad2deg",
}
_BORROWERS = (np.radians, np.degrees, np.divmod)  # Their kernels have loops for other dtypes.
ELEMENTWISE = (*_KERNEL_OF, np.divmod)


def _comparable(x: Any, other: Any) -> Any:
    """A Python integer compares by value, even with a type that cannot hold it."""
    if tracer.operand_type(x) is not int:
        return x
    kind = tracer.operand_type(other)
    if not isinstance(kind, np.dtype) or kind.kind not in "iu":
        return x
    if isinstance(x, WeakScalar):
        return array(x)
    low, high = dtypes.limits(kind)
    return x if low <= x <= high else np.float64(math.inf if x > 0 else -math.inf)


def resolved(
    ufunc: np.ufunc,
    inputs: Any,
    dtype: Any = None,
    casting: Any = "same_kind",
    signature: Any = None,
) -> list[Any]:
    """The inputs as arrays for which the ufunc takes the loop that NumPy would."""
    if ufunc in _COMPARISONS:
        inputs = list(map(_comparable, inputs, inputs[::-1]))
    outputs = (None,) * ufunc.nout
    options: Any = {"casting": casting}
    if dtype is not None:
        options["signature"] = (None,) * ufunc.nin + (dtype_of(dtype),) * ufunc.nout
    elif signature is not None:
        options["signature"] = signature
    kinds = list(map(tracer.operand_type, inputs))
    if ufunc in _COMPARISONS and kinds == [int, int]:
        kinds = [dtypes.I64] * 2  # NumPy would compare them as objects.
    loop = ufunc.resolve_dtypes((*kinds, *outputs), **options)
    # A kernel casts as it goes, which beats a cast of the whole array beforehand.
    own = [
        kind if isinstance(kind, np.dtype) else to for kind, to in zip(kinds, loop, strict=False)
    ]
    logical = ufunc.__name__.startswith("logical")
    if logical:
        own = [tracer.result_type(x) for x in inputs]
    elif len(options) > 1 or ufunc in _BORROWERS or ufunc.resolve_dtypes((*own, *outputs)) != loop:
        own = list(loop)
    return list(map(cast, inputs, own))


def _compute(ufunc: np.ufunc, inputs: list[Any]) -> Any:
    if ufunc is np.divmod:
        return emit("np.floor_divide", *inputs), emit("np.remainder", *inputs)
    if ufunc is np.add and inputs[0].dtype == dtypes.STRING:
        return emit("np.strings.add", *inputs)
    if ufunc.nout == 1:
        return emit(_KERNEL_OF[ufunc], *inputs)
    parts = ("mantissa", "exponent") if ufunc is np.frexp else ("fraction", "whole")
    return tuple(emit(_KERNEL_OF[ufunc], *inputs, part=part) for part in parts)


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
    any_layout(order)
    result = _compute(ufunc, resolved(ufunc, inputs, dtype, casting, signature))
    if where is not True:
        if out is None or any(old is None for old in out):
            raise ValueError("without out=, where= would leave elements undefined; use np.where")
        mask = array(where)
        if mask.dtype != dtypes.BOOL:
            raise TypeError(f"where= must hold booleans, not {mask.dtype}")
        results = result if ufunc.nout > 1 else [result]
        for new, old in zip(results, out, strict=True):
            if not np.can_cast(new.dtype, old.dtype, casting):
                raise TypeError(f"cannot cast the result from {new.dtype} to {old.dtype}")
        result = tuple(
            np.where(mask, cast(new, old.dtype), old) for new, old in zip(results, out, strict=True)
        )
    return result if out is None else dispatch.store(out, result, casting)


def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = array(a), array(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **options)


for _ufunc in ELEMENTWISE:
    dispatch.ufunc(_ufunc)(functools.partial(_call, _ufunc))
    if _ufunc.nin == 2:
        dispatch.ufunc(_ufunc, method="outer")(functools.partial(_outer, _ufunc))


@implements(method="__pow__")
def _raised(x: Tracer, exponent: Any) -> Any:
    """As for arrays, `**` takes short cuts that differ from np.power in type and at -inf."""
    if x.ndim and type(exponent) is int and exponent == 2:
        return np.square(x)
    if x.ndim and type(exponent) is float and exponent == 0.5 and is_inexact(x):
        return np.sqrt(x)
    return np.power(x, exponent)
