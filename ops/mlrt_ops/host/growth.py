"""Appends to a tensor in place, in amortised constant time, without changing any existing array.

A *grown* array is a read-only view of the start of a larger store, with the axis that grows
outermost in memory. Appending fills the space after it, and gives a longer view. Only one append
may claim that space. Any other, and one that finds the store full, copies to a new store.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import Array

_GROWTH = 2  # The pages that are not filled yet take no memory.


class _Store(np.ndarray[Any, Any]):
    """Bytes that grown arrays view."""

    # The shape and dtype of the longest view, until an append pops them, atomically.
    unclaimed: dict[Hashable, bool]


def _store_of(array: Any) -> _Store | None:
    base = getattr(array, "base", None)
    if type(base) is not _Store:  # NumPy shortens a chain of bases, but not past a subclass.
        base = getattr(base, "base", None)
    return base if type(base) is _Store else None


def is_grown(array: Any) -> bool:
    """Whether `array` views a store. Nothing will then ever change its elements."""
    return _store_of(array) is not None


def outermost_first(axis: int, rank: int) -> list[int]:
    """The axes of a grown array, in memory order."""
    return [axis, *range(axis), *range(axis + 1, rank)]


def lengthen(prefix: Array, shape: Sequence[int]) -> Array:
    """Returns a C-contiguous array of `shape` that starts with `prefix`. The caller fills the rest.

    The two differ only along the first axis. The caller has to make the result read-only.
    """
    store, dtype = _store_of(prefix), prefix.dtype
    size = math.prod(shape) * dtype.itemsize
    # Of all the views of a store, only the whole of the longest has its shape and is contiguous.
    if (
        store is not None
        and size <= store.size
        and prefix.flags.c_contiguous
        and store.unclaimed.pop((prefix.shape, dtype), False)
    ):
        longer: Array = np.ndarray(shape, dtype, store)
    else:
        store = _Store(size * _GROWTH, np.uint8)
        longer = np.ndarray(shape, dtype, store)
        longer[: len(prefix)] = prefix
    store.unclaimed = {(longer.shape, dtype): True}
    return longer


def append(first: Array, *others: Array, axis: int = 0) -> Array:
    """`np.concatenate`, with a result that is grown unless its dtypes or shapes forbid that."""
    rank = first.ndim
    if not -rank <= axis < rank or first.dtype.hasobject or any(x.ndim != rank for x in others):
        return np.concatenate((first, *others), axis)
    order = outermost_first(axis % rank, rank)
    prefix, parts = first.transpose(order), [x.transpose(order) for x in others]
    start, *row = prefix.shape
    if any(x.dtype != first.dtype or list(x.shape[1:]) != row for x in parts):
        return np.concatenate((first, *others), axis)
    longer = lengthen(prefix, (start + sum(map(len, parts)), *row))
    for part in parts:
        longer[start : start + len(part)] = part
        start += len(part)
    longer.flags.writeable = False
    return np.moveaxis(longer, 0, axis) if axis else longer
