"""Medians, quantiles and percentiles."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mlrt.tracing.numpy.support.arrays import flatten, merge_axes_last, reshape_to
from mlrt.tracing.numpy.support.casts import (
    as_array_or_tracer,
    as_tracer,
    cast,
    is_complex,
    is_inexact,
    probe_dtype,
    to_inexact,
    widen,
)
from mlrt.tracing.numpy.support.checks import check_option, ensure
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integer, normalize_axes
from mlrt_ops.core import dims, dtypes

# Hyndman and Fan's continuous estimates, by their alpha and beta.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# Methods that pick one element: its rank, from the count `n` and the fraction `q`.
_DISCRETE_METHODS: dict[str, Any] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
_METHODS = ("linear", "midpoint", "averaged_inverted_cdf", *_PLOTTING_POSITIONS, *_DISCRETE_METHODS)


class _SortedRows:
    """Looks up order statistics in the rows of an array, where a row spans the reduced axes.

    It sorts the rows, which is as fast as NumPy's selection of several ranks. `count` is the number
    of elements in each row, without the NaNs if those are skipped.
    """

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        self.axes = normalize_axes(axis, a.ndim)
        self._rows = np.sort(merge_axes_last(a, self.axes))
        self.count = size = self._rows.shape[-1]
        if not isinstance(size, int) or not size:  # An empty row still needs an index to read.
            self._rows = np.pad(self._rows, [(0, 0)] * (self._rows.ndim - 1) + [(0, 1)])
        self._is_defined: Any = size > 0
        if is_inexact(a) and skips_nan:
            self.count = np.sum(~np.isnan(self._rows[..., :size]), -1, keepdims=True)
            self._is_defined = self.count > 0
        elif is_inexact(a):
            self._is_defined = self._is_defined & ~np.isnan(self.order_statistic(size - 1))

    def _clamp(self, ranks: Any) -> Any:
        return cast(np.maximum(np.minimum(ranks, self.count - 1), 0), dtypes.I64)

    def neighbours(self, ranks: Any) -> list[Any]:
        """The elements at `ranks`, and at the next higher ranks."""
        return [self.order_statistic(ranks), self.order_statistic(ranks + 1)]

    def order_statistic(self, ranks: Any) -> Any:
        """Return the k-th smallest element of each row, for each 0-based k in `ranks`.

        A scalar or 1-D `ranks` applies to all rows. Otherwise each row has its own.
        """
        ranks = self._clamp(ranks)
        if ranks.ndim < 2:
            return np.take(self._rows, flatten(ranks), -1)
        return np.take_along_axis(self._rows, ranks, -1)

    def mask_undefined(self, result: Any) -> Any:
        """Give NaN for a row that is empty or has an unskipped NaN. For integers, raise instead."""
        if self._is_defined is True:
            return result
        if is_inexact(result):
            return np.where(self._is_defined, result, cast(math.nan, result.dtype))
        return ensure(result, self._is_defined, "there are no elements to pick from")


class _PartitionedRows(_SortedRows):
    """Finds the two order statistics around a single rank by a partition, which beats a sort.

    Of the lookups of `_SortedRows`, it supports only `neighbours`.
    """

    def __init__(self, a: Any, axis: Any) -> None:
        self.axes = normalize_axes(axis, a.ndim)
        self._rows = merge_axes_last(a, self.axes)
        self.count = self._rows.shape[-1]
        self._is_defined = (
            ~np.isnan(np.max(self._rows, -1, keepdims=True)) if is_inexact(a) else True
        )

    def neighbours(self, ranks: Any) -> list[Any]:
        low, high = (self._clamp(ranks + step) for step in (0, 1))
        partitioned = np.partition(self._rows, as_integer(low[0]))
        rest = partitioned[..., as_integer(high[0]) :]
        return [np.take(partitioned, low, -1), np.min(rest, -1, keepdims=True)]


def _median(
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    # `overwrite_input` is only a permission, and is ignored.
    rows = _SortedRows(a, axis, skips_nan)
    low, high = (widen(to_inexact(rows.order_statistic((rows.count - i) // 2))) for i in (1, 0))
    middle = rows.mask_undefined(np.where(rows.count % 2 == 1, low, (low + high) / 2))
    result = cast(middle[..., 0], probe_dtype(np.median, a))
    return np.expand_dims(result, rows.axes) if keepdims else result


implements(np.median)(functools.partial(_median, False))
implements(np.nanmedian)(functools.partial(_median, True))


def _interpolate(rows: _SortedRows, q: Any, method: str, dtype: Any) -> Any:
    """The quantiles `q` by a method that interpolates between two neighbouring elements."""
    n = rows.count
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        rank = n * q + (alpha + q * (1 - alpha - beta)) - 1
    else:
        rank = n * q - 1 if method == "averaged_inverted_cdf" else (n - 1) * q
    below = np.floor(rank)
    weight = rank - below
    if method == "midpoint":
        weight = np.where(weight == 0, 0.0, 0.5)
        below = np.floor((below + np.ceil(rank)) / 2)
    elif method == "averaged_inverted_cdf":
        weight = np.where(weight == 0, 0.5, 1.0)
    low, high = (widen(cast(x, dtype)) for x in rows.neighbours(below))
    gap, weight = high - low, cast(weight, low.dtype)
    return np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))


def _register_quantile(function: Any, q_max: int, skips_nan: bool) -> None:
    """Implement a quantile or percentile function, whose `q` runs from 0 to `q_max`."""

    @implements(function)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        weights: None = None,
    ) -> Any:
        check_option("method", method, *_METHODS)
        check_option("weights", weights, None)
        a, q_array = as_tracer(a), as_array_or_tracer(q)
        if is_complex(a):
            raise TypeError("the array must hold real numbers")
        dtype = probe_dtype(function, a, q, method=method)
        fractions = q_array.reshape(-1).astype(dtypes.F64) / q_max
        in_range = (fractions >= 0) & (fractions <= 1)
        fractions = ensure(as_tracer(fractions), in_range, f"q must be between 0 and {q_max}")
        can_partition = (
            fractions.dims == (1,)
            and dims.static_size(a.dims)
            and method not in _DISCRETE_METHODS
            and not skips_nan
        )
        rows = _PartitionedRows(a, axis) if can_partition else _SortedRows(a, axis, skips_nan)
        if method in _DISCRETE_METHODS:
            quantiles = rows.order_statistic(_DISCRETE_METHODS[method](rows.count, fractions))
        else:
            quantiles = _interpolate(rows, fractions, method, dtype)
        result = np.moveaxis(cast(rows.mask_undefined(quantiles), dtype), -1, 0)
        if keepdims:
            result = np.expand_dims(result, tuple(reduced_axis + 1 for reduced_axis in rows.axes))
        return reshape_to(result, [*q_array.shape, *result.shape[1:]])


_register_quantile(np.quantile, q_max=1, skips_nan=False)
_register_quantile(np.nanquantile, q_max=1, skips_nan=True)
_register_quantile(np.percentile, q_max=100, skips_nan=False)
_register_quantile(np.nanpercentile, q_max=100, skips_nan=True)
