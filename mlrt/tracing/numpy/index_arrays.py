"""Functions that return arrays of indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.support.arrays import emit, flatten, iota
from mlrt.tracing.numpy.support.casts import as_tracer
from mlrt.tracing.numpy.support.checks import check_option, ensure
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integer, as_integers, normalize_axis, size_product
from mlrt.tracing.numpy.take_put import apply_index_mode
from mlrt_ops.core import dtypes


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> tuple[Any, ...]:
    if not a.ndim:
        raise ValueError("nonzero is not defined for 0-d arrays; use np.atleast_1d")
    return tuple(emit("np.nonzero", a))


implements(np.flatnonzero)(lambda a: nonzero(flatten(a))[0])
implements(np.argwhere)(lambda a: emit("np.nonzero", a).T)


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Any, ...]:
    check_option("order", order, "C", "F")
    sizes, step = as_integers(shape), 1 if order == "F" else -1
    rest = as_tracer(indices).astype(dtypes.I64, casting="same_kind")
    rest = ensure(rest, (rest >= 0) & (rest < size_product(sizes)), "an index is out of bounds")
    coordinates = []
    for size in sizes[::step]:
        rest, coordinate = np.divmod(rest, size)
        coordinates.append(coordinate)
    return tuple(coordinates[::step])


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Any:
    check_option("order", order, "C", "F")
    result = 0
    coordinates = list(zip(multi_index, as_integers(dims), strict=True))
    for index, size in coordinates if order == "C" else reversed(coordinates):
        index = apply_index_mode(
            as_tracer(index).astype(dtypes.I64, casting="same_kind"), size, mode
        )
        index = ensure(index, (index >= 0) & (index < size), "a coordinate is out of bounds")
        result = result * size + index
    return result


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    vectors = [nonzero(x)[0] if x.dtype == dtypes.BOOL else x for x in map(as_tracer, args)]
    if any(x.ndim != 1 for x in vectors):
        raise ValueError("each index must have one dimension")
    return tuple(np.meshgrid(*vectors, indexing="ij", sparse=True))


implements(np.diag_indices_from)(lambda arr: (iota(arr.shape[0]),) * arr.ndim)
implements(np.tril_indices_from)(lambda arr, k=0: _triangle_indices(np.tril, arr, k))
implements(np.triu_indices_from)(lambda arr, k=0: _triangle_indices(np.triu, arr, k))


def _triangle_indices(triangle: Any, arr: Any, k: Any) -> Any:
    normalize_axis(1, arr.ndim)  # Raises unless there are at least two axes.
    is_static = not tracer.holds_tracers([*arr.shape, as_integer(k)])
    ones = np.ones(arr.shape, bool) if is_static else np.ones_like(arr, bool)
    return tuple(map(as_tracer, np.nonzero(triangle(ones, k))))
