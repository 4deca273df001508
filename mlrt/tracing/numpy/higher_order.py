"""NumPy's functions that call a function of the user's."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing import control_flow
from mlrt.tracing.numpy.support.arrays import iota, reshape_to
from mlrt.tracing.numpy.support.casts import as_tracer, cast
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integers, normalize_axis, size_product


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    axis = normalize_axis(axis, arr.ndim)
    x = np.moveaxis(arr, axis, -1)
    rows = reshape_to(x, [size_product(x.shape[:-1]), x.shape[-1]])
    results = control_flow.map(lambda row: as_tracer(func1d(row, *args, **kwargs)), rows)
    results = reshape_to(results, [*x.shape[:-1], *results.shape[1:]])
    result_axes = range(x.ndim - 1, results.ndim)
    return np.moveaxis(results, result_axes, range(axis, axis + len(result_axes)))


@implements(np.apply_over_axes)
def apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    for axis in (normalize_axis(axis, a.ndim) for axis in as_integers(axes)):
        result = func(a, axis)
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ValueError("the function must keep all the axes, or all but one")
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a


@implements(np.fromfunction)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    indices = [cast(iota(size), dtype) for size in as_integers(shape)]
    return function(*np.meshgrid(*indices, indexing="ij"), **kwargs)
