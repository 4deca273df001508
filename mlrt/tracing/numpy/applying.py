"""Functions that call the user's own."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing import control_flow
from mlrt.tracing.numpy.common import (
    array,
    axis_of,
    cast,
    count_up,
    implements,
    integers,
    product,
    reshaped,
)


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    axis = axis_of(axis, arr.ndim)
    x = np.moveaxis(arr, axis, -1)
    rows = reshaped(x, [product(x.shape[:-1]), x.shape[-1]])
    results = control_flow.map(lambda row: array(func1d(row, *args, **kwargs)), rows)
    results = reshaped(results, [*x.shape[:-1], *results.shape[1:]])
    new = range(x.ndim - 1, results.ndim)
    return np.moveaxis(results, new, range(axis, axis + len(new)))


@implements(np.apply_over_axes)
def apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    for axis in (axis_of(axis, a.ndim) for axis in integers(axes)):
        result = func(a, axis)
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ValueError("the function must keep all the axes, or all but one")
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a


@implements(np.fromfunction)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    indices = [cast(count_up(size), dtype) for size in integers(shape)]
    return function(*np.meshgrid(*indices, indexing="ij"), **kwargs)
