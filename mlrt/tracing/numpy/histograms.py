"""Histograms, and counting and locating values in bins."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.support.arrays import emit, flatten, reshape_to
from mlrt.tracing.numpy.support.casts import as_tracer, cast, probe_dtype
from mlrt.tracing.numpy.support.checks import ensure
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integer, max_size
from mlrt_ops.core import dtypes


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    x = as_tracer(x)
    x = cast(x, dtypes.I64) if x.dtype == dtypes.BOOL else x
    counts = emit("np.bincount", x, *([] if weights is None else [weights]))
    minlength = as_integer(minlength)
    counts = ensure(counts, minlength >= 0, "minlength cannot be negative")
    missing = max_size(minlength - counts.size, 0)
    return counts if tracer.dim_of(missing) == 0 else np.pad(counts, (0, missing))


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    """Return the edges of the bins. As in NumPy, `weights` do not move them."""
    if isinstance(bins, str):
        raise ValueError(f"bins={bins!r} cannot be traced; give a number of bins, or their edges")
    if isinstance(bins, list | tuple) or np.ndim(bins):
        return as_tracer(bins)
    a, count = flatten(a), as_integer(bins)
    if range is None:
        first = np.concatenate([a[:1], np.zeros(1, a.dtype)])[0]
        is_empty = a.size == 0
        range = np.min(a, initial=first), np.where(is_empty, 1, np.max(a, initial=first))
    dtype = tracer.result_type(*range, a)
    dtype = dtype if dtypes.is_float(dtype) else dtypes.F64
    low, high = (cast(end, probe_dtype(np.linspace, *range)) for end in range)
    is_valid = np.isfinite(low) & np.isfinite(high) & (low <= high) & (count > 0)
    low = ensure(low, is_valid, "needs at least one bin, and a range that is finite and in order")
    margin = cast(low == high, low.dtype) / 2
    return np.linspace(low - margin, high + margin, count + 1, dtype=dtype)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    edges = histogram_bin_edges(a, bins, range)
    counts = emit(
        "np.histogram", flatten(a), edges, *([] if weights is None else [flatten(weights)])
    )
    if density:
        counts = counts / cast(np.diff(edges), dtypes.F64) / counts.sum()
    return counts, edges


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, ...]:
    is_sequence = isinstance(bins, list | tuple) or bool(np.ndim(bins))
    bins = bins if is_sequence and len(bins) == 2 else (bins, bins)
    samples = np.stack([flatten(x), flatten(y)])
    samples = samples if range is None else cast(samples, dtypes.F64)
    edges = list(map(histogram_bin_edges, samples, bins, (None, None) if range is None else range))
    # The first and the last bin collect the outliers. The last real bin includes its upper edge.
    row, column = (
        np.searchsorted(axis_edges, sample, "right") - (sample == axis_edges[-1])
        for axis_edges, sample in zip(edges, samples, strict=True)
    )
    shape = [axis_edges.size + 1 for axis_edges in edges]
    counts = bincount(row * shape[1] + column, weights, shape[0] * shape[1])
    counts = cast(reshape_to(counts, shape)[1:-1, 1:-1], dtypes.F64)
    if density:
        counts = counts / np.diff(edges[0])[:, None] / np.diff(edges[1]) / counts.sum()
    return counts, *edges


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = as_tracer(x), as_tracer(bins)
    is_increasing = np.all(bins[1:] >= bins[:-1])
    bins = ensure(bins, is_increasing | np.all(bins[1:] <= bins[:-1]), "the bins must be monotonic")
    indices = np.searchsorted(
        np.where(is_increasing, bins, bins[::-1]), x, "left" if right else "right"
    )
    return np.where(is_increasing, indices, bins.size - indices)
