"""Functions that select, insert, delete and overwrite elements by their indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.indexing import parse_index
from mlrt.tracing.numpy.support.arrays import (
    broadcast,
    emit,
    flatten,
    flatten_if_no_axis,
    index_axis,
    iota,
    reshape_to,
)
from mlrt.tracing.numpy.support.casts import as_tracer, cast, promote
from mlrt.tracing.numpy.support.checks import check_option, ensure
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import min_size
from mlrt_ops.core import dtypes


def apply_index_mode(indices: Any, size: Any, mode: Any) -> Any:
    """Wrap or clip `indices` into `range(size)`, as the `mode=` of `np.take` asks."""
    check_option("mode", mode, "raise", "wrap", "clip")
    indices = as_tracer(indices, dtypes.I64 if isinstance(indices, list) and not indices else None)
    if indices.dtype == dtypes.BOOL:
        indices = cast(indices, dtypes.I64)
    if mode == "raise" or indices.dtype.kind not in "iu":
        return indices  # The kernel checks the bounds and the dtype.
    indices = cast(indices, dtypes.I64)
    return indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)


@implements(np.take, method="take")
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a, axis = flatten_if_no_axis(a, axis)
    return emit("np.take", a, apply_index_mode(indices, a.shape[axis], mode), axis=axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = flatten_if_no_axis(arr, axis)
    return emit("np.take_along_axis", arr, indices, axis=axis)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x, axis = flatten_if_no_axis(arr, axis)
    changed = emit("np.put_along_axis", x, indices, cast(values, x.dtype), axis=axis)
    dispatch.store(arr, reshape_to(changed, arr.shape))


def _put_flat(target: Any, indices: Any, values: Any, value_indices: Any) -> None:
    """Do `target.flat[indices] = values[value_indices]`, repeating the values as necessary."""
    x, values = flatten(target), flatten(cast(values, target.dtype))
    values = values if values.dims == (1,) else take(values, value_indices, mode="wrap")
    dispatch.store(target, reshape_to(parse_index(indices).write(x, values), target.shape))


@implements(np.put, method="put")
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    indices = flatten(apply_index_mode(ind, a.size, mode))
    _put_flat(a, indices, v, iota(indices.size))


@implements(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    indices = np.flatnonzero(reshape_to(as_tracer(mask), [a.size]))
    _put_flat(a, indices, values, indices)


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    put(arr, np.flatnonzero(reshape_to(as_tracer(mask), [arr.size])), vals)


@implements(method="fill")
def fill(x: Any, value: Any) -> None:
    x.write(emit("np.full", cast(value, x.dtype), shape=x.shape))


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    check_option("wrap", wrap, False)
    if a.ndim != 2:
        raise ValueError("only a matrix's diagonal can be filled; index the others")
    put(a, iota(min_size(*a.shape)) * (a.shape[1] + 1), val)


implements(np.extract)(lambda condition, arr: take(arr, np.flatnonzero(as_tracer(condition))))


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    if np.ndim(condition) != 1:
        raise ValueError("the condition must have one dimension")
    is_traced = tracer.holds_tracers(condition)
    return take(a, np.flatnonzero(as_tracer(condition) if is_traced else condition), axis)


implements(method="compress")(lambda a, condition, axis=None: compress(condition, a, axis))


@implements(np.choose, method="choose")
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    options = promote(*choices)
    index = apply_index_mode(a, len(options), mode)
    index = ensure(index, (index >= 0) & (index < len(options)), "invalid entry in choice array")
    result = np.where(index == 0, options[0], options[-1])
    for number, option in enumerate(options[1:-1], 1):
        result = np.where(index == number, option, result)
    return result


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = flatten_if_no_axis(arr, axis)
    size = arr.shape[axis]
    bounds = [obj.start, obj.stop, obj.step] if isinstance(obj, slice) else [obj]
    is_traced = tracer.holds_tracers([size, *bounds])
    keep = np.ones(size, bool, like=arr) if is_traced else np.ones(size, bool)
    keep[obj] = False
    return take(arr, np.flatnonzero(keep), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = flatten_if_no_axis(arr, axis)
    size = arr.shape[axis]
    positions = iota(size)[obj] if isinstance(obj, slice) else as_tracer(obj)
    if positions.ndim > 1 or not dtypes.is_integer(positions.dtype):
        raise ValueError("the places must be an integer, a slice or a list of integers")
    positions = cast(positions, dtypes.I64)
    positions = ensure(
        positions, (positions >= -size) & (positions <= size), "an index is out of bounds"
    )
    positions = np.where(positions < 0, positions + size, positions)
    values = np.array(values, arr.dtype, ndmin=arr.ndim, like=arr)
    if not positions.ndim:
        values = np.moveaxis(values, 0, axis)
    count = values.shape[axis] if positions.dims in ((), (1,)) else positions.size
    values = broadcast(values, [*arr.shape[:axis], count, *arr.shape[axis + 1 :]])
    # Each new element sorts just before the old element whose index it has.
    order = np.argsort(np.concatenate([broadcast(positions, [count]), iota(size)]), stable=True)
    return index_axis(np.concatenate([values, arr], axis), axis, order)
