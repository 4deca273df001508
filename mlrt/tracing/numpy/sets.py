"""`np.unique` and the set operations."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing.numpy.sorting import argsort, sort
from mlrt.tracing.numpy.support.arrays import emit, flatten, iota, reshape_to
from mlrt.tracing.numpy.support.casts import as_tracer, is_inexact
from mlrt.tracing.numpy.support.checks import check_option
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import normalize_axis


def _unique_parts(x: Any, wanted: list[str], equal_nan: bool) -> dict[str, Any]:
    """All four results of `np.unique` for a vector. The compiler drops the unused ones."""
    order = argsort(x, stable="index" in wanted)
    sorted_x = x[order] if {"index", "inverse"} & {*wanted} else sort(x)
    differs = sorted_x[1:] != sorted_x[:-1]
    if equal_nan and is_inexact(x):
        differs &= ~np.isnan(sorted_x[:-1])
    is_edge = np.ones(x.size + 1, bool, like=x)  # True at the bounds of each run of equal values.
    is_edge[1:-1] = differs
    edges = np.flatnonzero(is_edge)
    starts = edges[:-1]
    inverse = np.empty_like(order)
    inverse[order] = np.cumsum(is_edge[:-1]) - 1
    counts = reshape_to(edges[1:] - starts, starts.shape)
    return {
        "values": sorted_x[starts],
        "index": order[starts],
        "inverse": inverse,
        "counts": counts,
    }


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,  # False allows any order, so sorted results are still right.
) -> Any:
    ar = as_tracer(ar)
    axis = None if axis is None else normalize_axis(axis, ar.ndim)
    flags = {"index": return_index, "inverse": return_inverse, "counts": return_counts}
    wanted = ["values", *(part for part in flags if flags[part])]
    if len(wanted) > 1 and (axis is None or ar.ndim == 1):
        parts = _unique_parts(flatten(ar), wanted, equal_nan)
        parts["inverse"] = reshape_to(parts["inverse"], ar.shape)
    else:
        options = {"axis": axis, "equal_nan": bool(equal_nan)}
        parts = {part: emit("np.unique", ar, part=part, **options) for part in wanted}
    return tuple(parts[part] for part in wanted) if len(wanted) > 1 else parts["values"]


def _register_standard_unique(function: Any, **return_flags: Any) -> None:
    """Implement one of the Array API's `unique_*` functions, in which NaNs are distinct."""
    result_type = type(function(np.zeros(1)))  # A named tuple that NumPy does not export.
    implements(function)(lambda x: result_type(*unique(x, equal_nan=False, **return_flags)))


implements(np.unique_values)(lambda x: unique(x, equal_nan=False))
_register_standard_unique(np.unique_all, return_index=True, return_inverse=True, return_counts=True)
_register_standard_unique(np.unique_inverse, return_inverse=True)
_register_standard_unique(np.unique_counts, return_counts=True)


@implements(np.isin)
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Any:
    check_option("kind", kind, None)  # `assume_unique` is only a hint, and is ignored.
    is_member = emit("np.isin", element, test_elements)
    return ~is_member if invert else is_member


def _as_set(x: Any, assume_unique: bool) -> Any:
    return flatten(x) if assume_unique else unique(x)


@implements(np.intersect1d)
def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    sets = [
        (flatten(x), iota(as_tracer(x).size)) if assume_unique else unique(x, return_index=True)
        for x in (ar1, ar2)
    ]
    combined, indices = (np.concatenate(pair) for pair in zip(*sets, strict=True))
    order = argsort(combined, stable=True)
    duplicates = np.flatnonzero(combined[order[1:]] == combined[order[:-1]])
    common = combined[order[duplicates]]
    return (
        (common, indices[order[duplicates]], indices[order[duplicates + 1]])
        if return_indices
        else common
    )


implements(np.union1d)(lambda ar1, ar2: unique(np.concatenate([flatten(ar1), flatten(ar2)])))


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    ar1 = _as_set(ar1, assume_unique)
    return ar1[~isin(ar1, ar2)]


@implements(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    combined = np.concatenate([_as_set(ar1, assume_unique), _as_set(ar2, assume_unique)])
    values, counts = unique(combined, return_counts=True, equal_nan=False)
    return values[counts == 1]
