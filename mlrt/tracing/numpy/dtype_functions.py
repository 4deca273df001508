"""Casts (`astype`, `view`, `np.copyto`), and queries about dtypes such as `np.result_type`."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.support.arrays import broadcast, emit
from mlrt.tracing.numpy.support.casts import (
    as_tracer,
    cast,
    program_dtype,
)
from mlrt.tracing.numpy.support.checks import check_order_and_device
from mlrt.tracing.numpy.support.registration import implements
from mlrt_ops.core import dtypes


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
