"""Sorting, partitioning and searching."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.tracing.numpy.support.arrays import emit, flatten_if_no_axis
from mlrt.tracing.numpy.support.casts import as_tracer, cast, probe_dtype
from mlrt.tracing.numpy.support.checks import check_option
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integers

_SORT_KINDS = (None, "quicksort", "heapsort", "mergesort", "stable")


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    check_option("kind", kind, *_SORT_KINDS)
    check_option("order", order, None)
    return bool(stable) or kind in ("mergesort", "stable")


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
    a, axis = flatten_if_no_axis(a, axis)
    if descending:  # Equal elements keep their order, as they are flipped twice.
        ascending = argsort(np.flip(a, axis), axis, kind, order, stable=stable)
        return a.shape[axis] - 1 - np.flip(ascending, axis)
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
    a, axis = flatten_if_no_axis(a, axis)
    # Stability matters even without indices: 0.0 and -0.0 compare equal but can be told apart, and
    # only a stable sort keeps them in their original order.
    stable = _is_stable(kind, order, stable)
    result = emit("np.sort", np.flip(a, axis) if descending else a, axis=axis, stable=stable)
    return np.flip(result, axis) if descending else result


def _partition(
    kernel_name: str, a: Any, kth: Any, axis: Any = -1, kind: str = "introselect", order: Any = None
) -> Any:
    check_option("kind", kind, "introselect")
    check_option("order", order, None)
    a, axis = flatten_if_no_axis(a, axis)
    return emit(kernel_name, a, kth=as_integers(kth), axis=axis)


def _register_in_place_method(function: Any) -> None:
    implements(method=function.__name__)(
        lambda a, *args, **kwargs: a.write(function(a, *args, **kwargs))
    )


implements(np.partition)(functools.partial(_partition, "np.partition"))
implements(np.argpartition, method="argpartition")(functools.partial(_partition, "np.argpartition"))
_register_in_place_method(np.sort)
_register_in_place_method(np.partition)


implements(np.sort_complex)(lambda a: cast(sort(a), probe_dtype(np.sort_complex, a)))


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    first, *others = map(as_tracer, keys)
    if not first.ndim:
        return np.zeros((), np.int64, like=first)
    order = argsort(first, axis, stable=True)
    for key in others:
        permutation = argsort(np.take_along_axis(key, order, axis), axis, stable=True)
        order = np.take_along_axis(order, permutation, axis)
    return order


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    return emit("np.searchsorted", a if sorter is None else as_tracer(a)[sorter], v, side=side)
