"""Order statistics, weighted averages, covariances and histograms."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.common import (
    array,
    axes_of,
    cast,
    dtype_from,
    emit,
    ensure,
    flat,
    implements,
    inexact,
    integer,
    is_complex,
    is_inexact,
    known,
    larger,
    last,
    only,
    reshaped,
    stretched,
    widened,
)
from mlrt_ops.core import dims, dtypes

# Hyndman and Fan's continuous estimates, by their alpha and beta.
_PLOTTING = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# Methods that pick one element: its place, from the count and the fraction.
_PICKS: dict[str, Any] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
_METHODS = ("linear", "midpoint", "averaged_inverted_cdf", *_PLOTTING, *_PICKS)


class _Ranked:
    """The rows of an array, sorted. A sort is as fast as NumPy's selection of several places."""

    def __init__(self, a: Any, axis: Any, skips_nan: bool) -> None:
        self.axes = axes_of(axis, a.ndim)
        self._rows = np.sort(last(a, self.axes))
        self.count = size = self._rows.shape[-1]
        if not isinstance(size, int) or not size:  # There must be something to pick.
            self._rows = np.pad(self._rows, [(0, 0)] * (self._rows.ndim - 1) + [(0, 1)])
        self._defined: Any = size > 0
        if is_inexact(a) and skips_nan:
            self.count = np.sum(~np.isnan(self._rows[..., :size]), -1, keepdims=True)
            self._defined = self.count > 0
        elif is_inexact(a):
            self._defined = self._defined & ~np.isnan(self.at(size - 1))

    def _within(self, places: Any) -> Any:
        return cast(np.maximum(np.minimum(places, self.count - 1), 0), dtypes.I64)

    def neighbours(self, places: Any) -> list[Any]:
        return [self.at(places), self.at(places + 1)]

    def at(self, places: Any) -> Any:
        places = self._within(places)
        if places.ndim < 2:
            return np.take(self._rows, flat(places), -1)
        return np.take_along_axis(self._rows, places, -1)

    def where_defined(self, result: Any) -> Any:
        if self._defined is True:
            return result
        if is_inexact(result):
            return np.where(self._defined, result, cast(math.nan, result.dtype))
        return ensure(result, self._defined, "there are no elements to pick from")


class _Selected(_Ranked):
    """Where one place and the next are all that is wanted, selection beats a sort."""

    def __init__(self, a: Any, axis: Any) -> None:
        self.axes = axes_of(axis, a.ndim)
        self._rows = last(a, self.axes)
        self.count = self._rows.shape[-1]
        self._defined = ~np.isnan(np.max(self._rows, -1, keepdims=True)) if is_inexact(a) else True

    def neighbours(self, places: Any) -> list[Any]:
        low, high = (self._within(places + step) for step in (0, 1))
        parted = np.partition(self._rows, integer(low[0]))
        rest = parted[..., integer(high[0]) :]
        return [np.take(parted, low, -1), np.min(rest, -1, keepdims=True)]


def _median(
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    # `overwrite_input` only permits.
    ranked = _Ranked(a, axis, skips_nan)
    low, high = (widened(inexact(ranked.at((ranked.count - i) // 2))) for i in (1, 0))
    middle = ranked.where_defined(np.where(ranked.count % 2 == 1, low, (low + high) / 2))
    result = cast(middle[..., 0], dtype_from(np.median, a))
    return np.expand_dims(result, ranked.axes) if keepdims else result


implements(np.median)(functools.partial(_median, False))
implements(np.nanmedian)(functools.partial(_median, True))


def _interpolated(ranked: _Ranked, q: Any, method: str, dtype: Any) -> Any:
    n = ranked.count
    if method in _PLOTTING:
        alpha, beta = _PLOTTING[method]
        place = n * q + (alpha + q * (1 - alpha - beta)) - 1
    else:
        place = n * q - 1 if method == "averaged_inverted_cdf" else (n - 1) * q
    below = np.floor(place)
    weight = place - below
    if method == "midpoint":
        weight = np.where(weight == 0, 0.0, 0.5)
        below = np.floor((below + np.ceil(place)) / 2)
    elif method == "averaged_inverted_cdf":
        weight = np.where(weight == 0, 0.5, 1.0)
    low, high = (widened(cast(x, dtype)) for x in ranked.neighbours(below))
    gap, weight = high - low, cast(weight, low.dtype)
    return np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))


def _quantiles(function: Any, whole: int, skips_nan: bool) -> None:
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
        only("method", method, *_METHODS)
        only("weights", weights, None)
        a, given = array(a), known(q)
        if is_complex(a):
            raise TypeError("the array must hold real numbers")
        dtype = dtype_from(function, a, q, method=method)
        fractions = given.reshape(-1).astype(dtypes.F64) / whole
        inside = (fractions >= 0) & (fractions <= 1)
        fractions = ensure(array(fractions), inside, f"q must be between 0 and {whole}")
        lone = fractions.dims == (1,) and dims.static_size(a.dims) and method not in _PICKS
        ranked = _Selected(a, axis) if lone and not skips_nan else _Ranked(a, axis, skips_nan)
        if method in _PICKS:
            found = ranked.at(_PICKS[method](ranked.count, fractions))
        else:
            found = _interpolated(ranked, fractions, method, dtype)
        result = np.moveaxis(cast(ranked.where_defined(found), dtype), -1, 0)
        if keepdims:
            result = np.expand_dims(result, tuple(each + 1 for each in ranked.axes))
        return reshaped(result, [*given.shape, *result.shape[1:]])


_quantiles(np.quantile, 1, False)
_quantiles(np.nanquantile, 1, True)
_quantiles(np.percentile, 100, False)
_quantiles(np.nanpercentile, 100, True)


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = array(a)
    axes = axes_of(axis, a.ndim)
    if weights is None:
        result = np.mean(a, axes, keepdims=keepdims)
        total = cast(np.size(a, axes), result.dtype)
    else:
        weights = array(weights)
        dtype = np.result_type(inexact(a).dtype, weights.dtype)
        if weights.ndim != a.ndim:
            if axis is None or weights.ndim != len(axes):
                raise TypeError("weights must have the array's shape, or its shape along axis=")
            others = tuple(each for each in range(a.ndim) if each not in axes)
            weights = np.expand_dims(np.transpose(weights, np.argsort(axes).tolist()), others)
            wanted = [size if each in axes else 1 for each, size in enumerate(a.shape)]
        else:
            wanted = list(a.shape)
        fits = functools.reduce(operator.and_, map(operator.eq, weights.shape, wanted), True)
        weights = ensure(cast(weights, dtype), fits, "the weights do not have the array's shape")
        total = np.sum(weights, axes, keepdims=keepdims)
        total = ensure(total, total != 0, "the weights sum to zero")
        result = np.sum(cast(a, dtype) * weights, axes, keepdims=keepdims) / total
    return (result, stretched(total, result.shape)) if returned else result


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    parts = [array(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ValueError("the observations have more than 2 dimensions")
    dtype = np.result_type(*(x.dtype for x in parts), dtypes.F64) if dtype is None else dtype
    x = cast(np.vstack([x if rowvar else x.T for x in parts]), dtype)
    ddof = int(not bias) if ddof is None else ddof
    given = [cast(w, dtypes.F64) for w in (fweights, aweights) if w is not None]
    weights: Any = functools.reduce(operator.mul, given) if given else None
    x = x - cast(average(x, 1, weights, keepdims=True), dtype)
    if weights is None:
        freedom, weighted = x.shape[1] - ddof, x
    else:
        x = ensure(x, weights >= 0, "weights cannot be negative")
        total, weighted = weights.sum(), x * weights
        freedom = total - ddof * (1 if aweights is None else np.sum(weights * aweights) / total)
    result = x @ weighted.T.conj()
    result = result * cast(np.divide(1, array(np.maximum(freedom, 0))), result.dtype)
    if not isinstance(result.dims[0], int):
        raise ValueError("the number of variables must be fixed, as one alone gives a scalar")
    return np.squeeze(result)


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diagonal(c).real)
    c = c / deviations[:, None] / deviations
    return np.clip(c.real, -1, 1) + 1j * np.clip(c.imag, -1, 1) if is_complex(c) else c.clip(-1, 1)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    x = array(x)
    x = cast(x, dtypes.I64) if x.dtype == dtypes.BOOL else x
    counts = emit("np.bincount", x, *([] if weights is None else [weights]))
    minlength = integer(minlength)
    counts = ensure(counts, minlength >= 0, "minlength cannot be negative")
    missing = larger(minlength - counts.size, 0)
    return counts if tracer.dim_of(missing) == 0 else np.pad(counts, (0, missing))


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    """As in NumPy, weights do not move the edges."""
    if isinstance(bins, str):
        raise ValueError(f"bins={bins!r} cannot be traced; give a number of bins, or their edges")
    if isinstance(bins, list | tuple) or np.ndim(bins):
        return array(bins)
    a, count = flat(a), integer(bins)
    if range is None:
        first = np.concatenate([a[:1], np.zeros(1, a.dtype)])[0]
        empty = a.size == 0
        range = np.min(a, initial=first), np.where(empty, 1, np.max(a, initial=first))
    dtype = tracer.result_type(*range, a)
    dtype = dtype if dtypes.is_float(dtype) else dtypes.F64
    low, high = (cast(end, dtype_from(np.linspace, *range)) for end in range)
    fits = np.isfinite(low) & np.isfinite(high) & (low <= high) & (count > 0)
    low = ensure(low, fits, "needs at least one bin, and a range that is finite and in order")
    margin = cast(low == high, low.dtype) / 2
    return np.linspace(low - margin, high + margin, count + 1, dtype=dtype)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    edges = histogram_bin_edges(a, bins, range)
    counts = emit("np.histogram", flat(a), edges, *([] if weights is None else [flat(weights)]))
    return counts / cast(np.diff(edges), dtypes.F64) / counts.sum() if density else counts, edges


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, ...]:
    pair = isinstance(bins, list | tuple) or bool(np.ndim(bins))
    bins = bins if pair and len(bins) == 2 else (bins, bins)
    samples = np.stack([flat(x), flat(y)])
    samples = samples if range is None else cast(samples, dtypes.F64)
    edges = list(map(histogram_bin_edges, samples, bins, (None, None) if range is None else range))
    # Places 0 and the last are for what falls outside. The last bin includes its upper edge.
    row, column = (
        np.searchsorted(own, sample, "right") - (sample == own[-1])
        for own, sample in zip(edges, samples, strict=True)
    )
    shape = [own.size + 1 for own in edges]
    counts = bincount(row * shape[1] + column, weights, shape[0] * shape[1])
    counts = cast(reshaped(counts, shape)[1:-1, 1:-1], dtypes.F64)
    if density:
        counts = counts / np.diff(edges[0])[:, None] / np.diff(edges[1]) / counts.sum()
    return counts, *edges


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = array(x), array(bins)
    rising = np.all(bins[1:] >= bins[:-1])
    bins = ensure(bins, rising | np.all(bins[1:] <= bins[:-1]), "the bins must be monotonic")
    found = np.searchsorted(np.where(rising, bins, bins[::-1]), x, "left" if right else "right")
    return np.where(rising, found, bins.size - found)
