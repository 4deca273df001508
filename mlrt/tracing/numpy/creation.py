"""Functions that make arrays. Most reach us through `like=`, or the array namespace."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.common import (
    any_layout,
    array,
    cast,
    count_up,
    dtype_from,
    dtype_of,
    emit,
    ensure,
    filled,
    flat,
    implements,
    integer,
    integers,
    is_complex,
    larger,
    only,
    stretched,
)
from mlrt.tracing.tracer import Tracer
from mlrt_ops.core import dtypes


@implements(np.array, shares=True)
def _array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Any:
    any_layout(order)
    result = cast(object, dtype)
    unchanged = isinstance(object, Tracer | np.ndarray) and object.dtype == result.dtype
    if copy is False and not unchanged:
        raise ValueError("copy=False, but a copy cannot be avoided")
    if result.ndim < ndmin:
        result = result[(None,) * (ndmin - result.ndim)]
    return tracer.copy(result) if copy else result


@implements(np.asarray, np.asanyarray, shares=True)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None
) -> Any:
    any_layout(order, device)
    return _array(a, dtype, copy=copy)


@implements(np.ascontiguousarray, shares=True)
def _contiguous(a: Any, dtype: Any = None) -> Any:
    result = cast(a, dtype)
    return result if result.ndim else flat(result)


@implements(np.copy, method="copy")
def _copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    any_layout(order)
    return array(a)


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Any:
    any_layout(order, device)
    value = cast(fill_value, dtype)
    return stretched(value, integers(shape)) if value.ndim else filled(integers(shape), value, None)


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
    a = array(a)
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    return full(shape, fill_value, dtype, order, device=device)


def _constant(value: int, plain: Any, like: Any) -> None:
    def number(dtype: Any) -> Any:
        if dtype_of(dtype) == dtypes.STRING:
            raise TypeError("an array of strings cannot be filled with a number; use np.full")
        return np.array(value).astype(dtype)

    @implements(plain)
    def make(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
        return full(shape, number(np.dtype(dtype)), None, order, device=device)

    @implements(like)
    def make_like(
        a: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: bool = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        a = array(a)
        shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
        return make(shape, dtype, order, device=device)


_constant(0, np.zeros, np.zeros_like)
_constant(0, np.empty, np.empty_like)
_constant(1, np.ones, np.ones_like)


@implements(np.arange)
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Any:
    any_layout(device=device)
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    bounds = [start, stop, 1 if step is None else step]
    if not tracer.holds_tracers(bounds):
        return array(np.arange(*bounds, dtype=dtype))
    own = np.result_type(dtypes.I64, *(array(bound).dtype for bound in bounds))
    if dtype is not None and own.kind == "f" and np.dtype(dtype).kind != "f":
        raise TypeError("with an integer dtype, the bounds must be integers")
    return cast(emit("np.arange", *(cast(bound, own) for bound in bounds)), dtype)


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
    any_layout(device=device)
    own = dtype_from(functools.partial(np.linspace, num=2), start, stop)
    start, stop, num = cast(start, own), cast(stop, own), integer(num)
    span, gaps = stop - start, num - 1 if endpoint else num
    span = ensure(span, num >= 0, "the number of samples cannot be negative")
    index = count_up(num)[(..., *[None] * span.ndim)]
    step = span / larger(gaps, 1)
    result = cast(index, own) * step + start
    if endpoint:
        result = np.where((index == gaps) & (index > 0), stop, result)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        result = np.floor(result)
    result = cast(np.moveaxis(result, 0, axis), dtype)
    return (result, np.where(gaps > 0, step, np.nan)) if retstep else result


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
    start, stop = array(start), array(stop)
    if is_complex(start) or is_complex(stop):
        raise TypeError("the ends must be real")
    start, stop = cast(start, dtypes.F64), cast(stop, dtypes.F64)
    sign = ensure(np.sign(start), (start != 0) & (stop != 0), "the ends cannot be zero")
    result = logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint) * sign
    if endpoint:
        result[-1:] = stop
    result[:1] = start
    return cast(np.moveaxis(result, 0, axis), dtype)


def _offsets(rows: Any, columns: Any) -> Any:
    """How far each element of a matrix is above the diagonal."""
    rows, columns = integer(rows), integer(rows if columns is None else columns)
    return stretched(count_up(columns) - count_up(rows)[:, None], [rows, columns])


@implements(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None
) -> Any:
    any_layout(order, device)
    return cast(_offsets(N, M) == integer(k), np.dtype(dtype))


implements(np.identity)(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return cast(_offsets(N, M) <= integer(k), np.dtype(dtype))


def _triangle(name: str, m: Any, k: Any = 0) -> Any:
    m = stretched(m, m.shape * 2) if m.ndim == 1 else m
    return emit(name, m, k=[integer(k)])


implements(np.tril)(functools.partial(_triangle, "np.tril"))
implements(np.triu)(functools.partial(_triangle, "np.triu"))


@implements(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    v = flat(v)
    result, index = np.zeros_like(v, shape=[v.size + abs(k)] * 2), count_up(v.size)
    result[index + max(-k, 0), index + max(k, 0)] = v
    return result


@implements(np.diag, shares=True)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError("the input must have one or two dimensions")
    return diagflat(v, k) if v.ndim == 1 else np.diagonal(v, k)


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise ValueError("x must have one dimension")
    x = cast(x, np.promote_types(x.dtype, int))
    powers = np.cumprod(np.where(count_up(x.size if N is None else N) > 0, x[:, None], 1), 1)
    return powers if increasing else powers[:, ::-1]


@implements(np.meshgrid, shares=True)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    only("indexing", indexing, "xy", "ij")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids = [
        flat(x)[tuple(slice(None) if other == axis else None for other in range(len(xi)))]
        for x, axis in zip(xi, axes, strict=True)
    ]
    spread = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(np.copy(grid) if copy else grid for grid in spread)
