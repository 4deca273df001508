"""Functions that concatenate, split, repeat and roll arrays."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.support.arrays import (
    emit,
    flatten,
    flatten_if_no_axis,
    index_axis,
    reshape_to,
)
from mlrt.tracing.numpy.support.casts import as_tracer, cast
from mlrt.tracing.numpy.support.checks import ensure
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import (
    as_integer,
    as_integers,
    max_size,
    min_size,
    normalize_axis,
)
from mlrt_ops.core import dtypes


def _cast_parts(arrays: Any, dtype: Any, casting: Any) -> list[Any]:
    """The arrays to join as tracers, cast as `dtype=` and `casting=` ask."""
    parts = list(map(as_tracer, arrays))
    if not parts:
        raise ValueError("at least one array is needed")
    target = tracer.result_type(*parts) if dtype is None else dtype
    if dtype is None and casting == "same_kind":
        return parts  # The kernel promotes them.
    return [x.astype(target, casting=casting) for x in parts]


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = _cast_parts(arrays, dtype, casting)
    if axis is None:
        parts, axis = list(map(flatten, parts)), 0
    return emit("np.concatenate", *parts, axis=operator.index(axis))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return emit("np.stack", *_cast_parts(arrays, dtype, casting), axis=operator.index(axis))


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return concatenate([np.atleast_2d(as_tracer(x)) for x in tup], 0, dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [np.atleast_1d(as_tracer(x)) for x in tup]
    return concatenate(parts, 1 if parts[0].ndim > 1 else 0, dtype=dtype, casting=casting)


implements(np.dstack)(lambda tup: concatenate([np.atleast_3d(as_tracer(x)) for x in tup], 2))
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([x if x.ndim > 1 else flatten(x)[:, None] for x in map(as_tracer, tup)], 1)


@implements(np.block)
def block(arrays: Any) -> Any:
    def leaves_with_depth(item: Any, depth: int) -> list[tuple[Any, int]]:
        if isinstance(item, tuple):
            raise TypeError("only lists can be used to arrange blocks")
        if not isinstance(item, list):
            return [(item, depth)]
        return [leaf for part in item for leaf in leaves_with_depth(part, depth + 1)]

    blocks = leaves_with_depth(arrays, 0)
    if len(depths := {depth for _, depth in blocks}) != 1:
        raise ValueError("the lists must be nested equally deep")
    rank = max(*depths, *(as_tracer(leaf).ndim for leaf, _ in blocks))

    def join(item: Any, depth: int) -> Any:
        if depth:
            return concatenate([join(part, depth - 1) for part in item], -depth)
        return as_tracer(item)[(None,) * (rank - as_tracer(item).ndim)]

    return join(arrays, *depths)


def _split(ary: Any, indices_or_sections: Any, axis: int, evenly: bool) -> list[Any]:
    """Implement `np.split`, whose sections must be equal (`evenly`), or `np.array_split`."""
    ary = as_tracer(ary)
    axis = normalize_axis(axis, ary.ndim)
    size = ary.shape[axis]
    if isinstance(indices_or_sections, list | tuple) or np.ndim(indices_or_sections):
        edges = [0, *as_integers(indices_or_sections), None]
    elif (count := operator.index(indices_or_sections)) < 1:
        raise ValueError("the number of sections must be positive")
    else:
        length = size // count
        remainder = size - length * count
        if evenly:
            length = as_integer(ensure(length, remainder == 0, "the array does not split evenly"))
        # In an uneven split, each of the first `remainder` sections has one more element.
        edges = [i * length + (0 if evenly else min_size(i, remainder)) for i in range(count + 1)]
    return [index_axis(ary, axis, slice(*pair)) for pair in itertools.pairwise(edges)]


@implements(np.split, may_alias=True)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    return _split(ary, indices_or_sections, axis, evenly=True)


@implements(np.array_split, may_alias=True)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    return _split(ary, indices_or_sections, axis, evenly=False)


def _register_split(function: Any, axis: int) -> None:
    """Implement `np.vsplit`, `np.hsplit` or `np.dsplit`. `hsplit` splits a vector on axis 0."""

    @implements(function, may_alias=True)
    def split_along(ary: Any, indices_or_sections: Any) -> list[Any]:
        return split(ary, indices_or_sections, 0 if (axis, ary.ndim) == (1, 1) else axis)


for _axis, _function in enumerate((np.vsplit, np.hsplit, np.dsplit)):
    _register_split(_function, _axis)
implements(np.unstack, may_alias=True)(lambda x, /, *, axis=0: tuple(np.moveaxis(x, axis, 0)))
implements(np.tile)(lambda A, reps: emit("np.tile", A, reps=as_integers(reps)))


@implements(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = flatten_if_no_axis(a, axis)
    counts = as_tracer(repeats)
    counts = cast(counts, dtypes.I64) if counts.dtype == dtypes.BOOL else counts
    result = emit("np.repeat", a, counts, axis=axis)
    is_sequence = isinstance(repeats, np.ndarray | list) and np.size(repeats) > 1
    if is_sequence and not tracer.holds_tracers(repeats):  # Then the result's size is static.
        return reshape_to(result, [*a.shape[:axis], int(np.sum(repeats)), *a.shape[axis + 1 :]])
    return result


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return reshape_to(roll(flatten(a), sum(as_integers(shift)), 0), a.shape)
    shifts, axes, shape = as_integers(shift), as_integers(axis), a.shape
    count = max(len(shifts), len(axes))
    shifts, axes = (items * count if len(items) == 1 else items for items in (shifts, axes))
    for steps, roll_axis in zip(shifts, axes, strict=True):
        roll_axis = normalize_axis(roll_axis, a.ndim)
        cut = -steps % max_size(shape[roll_axis], 1)
        a = concatenate(
            [index_axis(a, roll_axis, slice(cut, None)), index_axis(a, roll_axis, slice(cut))],
            roll_axis,
        )
    return reshape_to(a, shape)
