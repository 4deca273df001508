"""Basic operations on traced arrays. They emit kernels directly, and skip steps that do nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.support.casts import as_tracer, cast
from mlrt.tracing.numpy.support.sizes import normalize_axis, size_product
from mlrt_ops.core import dims

# Typed as Any, since NumPy's stubs say that its functions take and return only its own arrays.
emit: Callable[..., Any] = tracer.emit


def reshape_to(x: Any, shape: Sequence[Any]) -> Any:
    """Reshape `x`. This also serves to tell type inference the sizes that `x` is known to have."""
    new_dims = list(map(tracer.dim_of, shape))
    if len(new_dims) == x.ndim and all(map(dims.same, new_dims, x.dims)):
        return x
    return emit("np.reshape", x, shape=list(shape))


def flatten(x: Any) -> Any:
    x = as_tracer(x)
    return x if x.ndim == 1 else emit("np.reshape", x, shape=[-1])


def flatten_if_no_axis(x: Any, axis: Any) -> tuple[Any, int]:
    """The array and the normalised axis, for a function in which `axis=None` means flattened."""
    x = as_tracer(x)
    if axis is None or not x.ndim:
        return flatten(x), normalize_axis(axis or 0, 1)
    return x, normalize_axis(axis, x.ndim)


def index_axis(x: Any, axis: int, index: Any) -> Any:
    """Apply `index` to one axis, which must not be negative."""
    return x[(slice(None),) * axis + (index,)]


def merge_axes_last(x: Any, axes: Sequence[int]) -> Any:
    """Move `axes` to the end, and merge them into one."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in others), size_product([x.shape[axis] for axis in axes])]
    return reshape_to(np.transpose(x, [*others, *axes]), shape)


def iota(count: Any) -> Any:
    """`np.arange(count)` as a tracer."""
    return emit("np.arange", 0, count, 1)


def emit_full(shape: Sequence[Any], value: Any, dtype: Any) -> Any:
    """`np.full` as a tracer, for a scalar `value`."""
    return emit("np.full", cast(value, dtype), shape=list(shape))


def broadcast(x: Any, shape: Sequence[Any]) -> Any:
    new_dims = tuple(map(tracer.dim_of, shape))
    return x if new_dims == x.dims else emit("np.broadcast_to", x, shape=list(shape))
