"""Functions that create arrays. NumPy dispatches most of them only if given `like=`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.support.arrays import broadcast, emit, emit_full, flatten, iota
from mlrt.tracing.numpy.support.casts import as_tracer, cast, is_complex, probe_dtype, program_dtype
from mlrt.tracing.numpy.support.checks import check_option, check_order_and_device, ensure
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integer, as_integers, max_size
from mlrt.tracing.tracer import Tracer
from mlrt_ops.core import dtypes


@implements(np.array, may_alias=True)
def _array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Any:
    check_order_and_device(order)
    result = cast(object, dtype)
    unchanged = isinstance(object, Tracer | np.ndarray) and object.dtype == result.dtype
    if copy is False and not unchanged:
        raise ValueError("copy=False, but a copy cannot be avoided")
    if result.ndim < ndmin:
        result = result[(None,) * (ndmin - result.ndim)]
    return tracer.copy(result) if copy else result


@implements(np.asarray, np.asanyarray, may_alias=True)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None
) -> Any:
    check_order_and_device(order, device)
    return _array(a, dtype, copy=copy)


@implements(np.ascontiguousarray, may_alias=True)
def _ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    result = cast(a, dtype)
    return result if result.ndim else flatten(result)


@implements(np.copy, method="copy")
def _copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    check_order_and_device(order)
    return as_tracer(a)


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Any:
    check_order_and_device(order, device)
    value = cast(fill_value, dtype)
    return (
        broadcast(value, as_integers(shape))
        if value.ndim
        else emit_full(as_integers(shape), value, dtype=None)
    )


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    a = as_tracer(a)
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    return full(shape, fill_value, dtype, order, device=device)


def _register_constant_fill(value: int, function: Any, like_function: Any) -> None:
    """Implement a pair such as `np.zeros` and `np.zeros_like`, which fill with `value`."""

    def fill_value(dtype: Any) -> Any:
        if program_dtype(dtype) == dtypes.STRING:
            raise TypeError("an array of strings cannot be filled with a number; use np.full")
        return np.array(value).astype(dtype)

    @implements(function)
    def create(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
        return full(shape, fill_value(np.dtype(dtype)), order=order, device=device)

    @implements(like_function)
    def create_like(
        a: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: bool = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        a = as_tracer(a)
        shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
        return create(shape, dtype, order, device=device)


_register_constant_fill(0, np.zeros, np.zeros_like)
_register_constant_fill(0, np.empty, np.empty_like)
_register_constant_fill(1, np.ones, np.ones_like)


@implements(np.arange)
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Any:
    check_order_and_device(device=device)
    if stop is None:
        start, stop = 0, start
    elif start is None:
        start = 0
    bounds = [start, stop, 1 if step is None else step]
    if not tracer.holds_tracers(bounds):
        return as_tracer(np.arange(*bounds, dtype=dtype))
    bounds_dtype = np.result_type(dtypes.I64, *(as_tracer(bound).dtype for bound in bounds))
    if dtype is not None and bounds_dtype.kind == "f" and np.dtype(dtype).kind != "f":
        raise TypeError("with an integer dtype, the bounds must be integers")
    return cast(emit("np.arange", *(cast(bound, bounds_dtype) for bound in bounds)), dtype)


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    check_order_and_device(device=device)
    compute_dtype = probe_dtype(functools.partial(np.linspace, num=2), start, stop)
    start, stop, num = cast(start, compute_dtype), cast(stop, compute_dtype), as_integer(num)
    span = stop - start
    num_steps = num - 1 if endpoint else num
    span = ensure(span, num >= 0, "the number of samples cannot be negative")
    index = iota(num)[(..., *[None] * span.ndim)]
    step = span / max_size(num_steps, 1)
    result = cast(index, compute_dtype) * step + start
    if endpoint:
        result = np.where((index == num_steps) & (index > 0), stop, result)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        result = np.floor(result)
    result = cast(np.moveaxis(result, 0, axis), dtype)
    return (result, np.where(num_steps > 0, step, np.nan)) if retstep else result


@implements(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if np.ndim(base):
        raise ValueError("the base must be a scalar")
    return cast(np.power(base, linspace(start, stop, num, endpoint, axis=axis)), dtype)


@implements(np.geomspace)
def geomspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop = as_tracer(start), as_tracer(stop)
    if is_complex(start) or is_complex(stop):
        raise TypeError("the ends must be real")
    start, stop = cast(start, dtypes.F64), cast(stop, dtypes.F64)
    sign = ensure(np.sign(start), (start != 0) & (stop != 0), "the ends cannot be zero")
    result = logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint) * sign
    if endpoint:
        result[-1:] = stop
    result[:1] = start
    return cast(np.moveaxis(result, 0, axis), dtype)


def _diagonal_offsets(rows: Any, columns: Any) -> Any:
    """A matrix that holds `column - row`. It is square if `columns` is None."""
    rows, columns = as_integer(rows), as_integer(rows if columns is None else columns)
    return broadcast(iota(columns) - iota(rows)[:, None], [rows, columns])


@implements(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None
) -> Any:
    check_order_and_device(order, device)
    return cast(_diagonal_offsets(N, M) == as_integer(k), np.dtype(dtype))


implements(np.identity)(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return cast(_diagonal_offsets(N, M) <= as_integer(k), np.dtype(dtype))


def _triangle(kernel_name: str, m: Any, k: Any = 0) -> Any:
    if m.ndim == 1:  # NumPy repeats a vector into a square matrix.
        m = broadcast(m, m.shape * 2)
    return emit(kernel_name, m, k=[as_integer(k)])


implements(np.tril)(functools.partial(_triangle, "np.tril"))
implements(np.triu)(functools.partial(_triangle, "np.triu"))


@implements(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    v = flatten(v)
    result, index = np.zeros_like(v, shape=[v.size + abs(k)] * 2), iota(v.size)
    result[index + max(-k, 0), index + max(k, 0)] = v
    return result


@implements(np.diag, may_alias=True)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError("the input must have one or two dimensions")
    return diagflat(v, k) if v.ndim == 1 else np.diagonal(v, k)


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise ValueError("x must have one dimension")
    x = cast(x, np.promote_types(x.dtype, int))
    powers = np.cumprod(np.where(iota(x.size if N is None else N) > 0, x[:, None], 1), 1)
    return powers if increasing else powers[:, ::-1]


@implements(np.meshgrid, may_alias=True)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    check_option("indexing", indexing, "xy", "ij")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    grids = [
        flatten(x)[tuple(slice(None) if other == axis else None for other in range(len(xi)))]
        for x, axis in zip(xi, axes, strict=True)
    ]
    results = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(np.copy(grid) if copy else grid for grid in results)
