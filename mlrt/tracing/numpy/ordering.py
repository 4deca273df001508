"""Sorting, searching and sets."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.tracing.numpy.common import (
    array,
    axis_of,
    cast,
    count_up,
    dtype_from,
    emit,
    flat,
    flat_or_along,
    implements,
    integers,
    is_inexact,
    only,
    reshaped,
)

_KINDS = (None, "quicksort", "heapsort", "mergesort", "stable")


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    only("kind", kind, *_KINDS)
    only("order", order, None)
    return bool(stable) or kind in _KINDS[-2:]


@implements(np.argsort, method="argsort")
def argsort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: bool = False,
) -> Any:
    a, axis = flat_or_along(a, axis)
    if descending:  # Equal elements keep their order, as they are flipped twice.
        rising = argsort(np.flip(a, axis), axis, kind, order, stable=stable)
        return a.shape[axis] - 1 - np.flip(rising, axis)
    return emit("np.argsort", a, axis=axis, stable=_is_stable(kind, order, stable))


@implements(np.sort)
def sort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: bool = False,
) -> Any:
    a, axis = flat_or_along(a, axis)
    stable = _is_stable(kind, order, stable)  # It shows in the order of 0.0 and -0.0.
    result = emit("np.sort", np.flip(a, axis) if descending else a, axis=axis, stable=stable)
    return np.flip(result, axis) if descending else result


def _partition(
    name: str, a: Any, kth: Any, axis: Any = -1, kind: str = "introselect", order: Any = None
) -> Any:
    only("kind", kind, "introselect")
    only("order", order, None)
    a, axis = flat_or_along(a, axis)
    return emit(name, a, kth=integers(kth), axis=axis)


def _in_place(function: Any) -> None:
    implements(method=function.__name__)(
        lambda a, *args, **named: a.write(function(a, *args, **named))
    )


implements(np.partition)(functools.partial(_partition, "np.partition"))
implements(np.argpartition, method="argpartition")(functools.partial(_partition, "np.argpartition"))
_in_place(np.sort)
_in_place(np.partition)


implements(np.sort_complex)(lambda a: cast(sort(a), dtype_from(np.sort_complex, a)))


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    first, *others = map(array, keys)
    order = argsort(first, axis, stable=True)
    for key in others:
        moves = argsort(np.take_along_axis(key, order, axis), axis, stable=True)
        order = np.take_along_axis(order, moves, axis)
    return order


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    return emit("np.searchsorted", a if sorter is None else array(a)[sorter], v, side=side)


def _unique_parts(x: Any, wanted: list[str], equal_nan: bool) -> dict[str, Any]:
    """Every part from one sort. The compiler drops those that nobody uses."""
    order = argsort(x, stable="index" in wanted)
    ranked = x[order] if {"index", "inverse"} & {*wanted} else sort(x)
    differs = ranked[1:] != ranked[:-1]
    if equal_nan and is_inexact(x):
        differs &= ~np.isnan(ranked[:-1])
    is_edge = np.ones(x.size + 1, bool, like=x)  # Of a run of equal elements.
    is_edge[1:-1] = differs
    edges = np.flatnonzero(is_edge)
    starts = edges[:-1]
    inverse = np.empty_like(order)
    inverse[order] = np.cumsum(is_edge[:-1]) - 1
    counts = reshaped(edges[1:] - starts, starts.shape)
    return {"values": ranked[starts], "index": order[starts], "inverse": inverse, "counts": counts}


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,  # False only permits another order.
) -> Any:
    ar = array(ar)
    axis = None if axis is None else axis_of(axis, ar.ndim)
    asked = {"index": return_index, "inverse": return_inverse, "counts": return_counts}
    wanted = ["values", *(part for part in asked if asked[part])]
    if len(wanted) > 1 and (axis is None or ar.ndim == 1):
        parts = _unique_parts(flat(ar), wanted, equal_nan)
        parts["inverse"] = reshaped(parts["inverse"], ar.shape)
    else:
        options = {"axis": axis, "equal_nan": bool(equal_nan)}
        parts = {part: emit("np.unique", ar, part=part, **options) for part in wanted}
    return tuple(parts[part] for part in wanted) if len(wanted) > 1 else parts["values"]


def _standard_unique(function: Any, *wanted: bool) -> None:
    result = type(function(np.zeros(1)))  # A named tuple that NumPy does not export.
    implements(function)(lambda x: result(*unique(x, *wanted, equal_nan=False)))


implements(np.unique_values)(lambda x: unique(x, equal_nan=False))
_standard_unique(np.unique_all, True, True, True)
_standard_unique(np.unique_inverse, False, True)
_standard_unique(np.unique_counts, False, False, True)


@implements(np.isin)
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Any:
    only("kind", kind, None)  # `assume_unique` only permits.
    found = emit("np.isin", element, test_elements)
    return ~found if invert else found


def _set(x: Any, assume_unique: bool) -> Any:
    return flat(x) if assume_unique else unique(x)


@implements(np.intersect1d)
def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    sets = [
        (flat(x), count_up(array(x).size)) if assume_unique else unique(x, True) for x in (ar1, ar2)
    ]
    both, places = (np.concatenate(pair) for pair in zip(*sets, strict=True))
    order = argsort(both, stable=True)
    twice = np.flatnonzero(both[order[1:]] == both[order[:-1]])
    found = both[order[twice]]
    return (found, places[order[twice]], places[order[twice + 1]]) if return_indices else found


implements(np.union1d)(lambda ar1, ar2: unique(np.concatenate([flat(ar1), flat(ar2)])))


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    ar1 = _set(ar1, assume_unique)
    return ar1[~isin(ar1, ar2)]


@implements(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = np.concatenate([_set(ar1, assume_unique), _set(ar2, assume_unique)])
    values, counts = unique(both, return_counts=True, equal_nan=False)
    return values[counts == 1]
