"""Weighted averages, covariances and correlation coefficients."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from mlrt.tracing.numpy.support.arrays import broadcast
from mlrt.tracing.numpy.support.casts import as_tracer, cast, is_complex, to_inexact
from mlrt.tracing.numpy.support.checks import ensure
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import normalize_axes
from mlrt_ops.core import dtypes


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = as_tracer(a)
    axes = normalize_axes(axis, a.ndim)
    if weights is None:
        result = np.mean(a, axes, keepdims=keepdims)
        total = cast(np.size(a, axes), result.dtype)
    else:
        weights = as_tracer(weights)
        dtype = np.result_type(to_inexact(a).dtype, weights.dtype)
        if weights.ndim != a.ndim:
            if axis is None or weights.ndim != len(axes):
                raise TypeError("weights must have the array's shape, or its shape along axis=")
            others = tuple(index for index in range(a.ndim) if index not in axes)
            weights = np.expand_dims(np.transpose(weights, np.argsort(axes).tolist()), others)
            expected_shape = [size if index in axes else 1 for index, size in enumerate(a.shape)]
        else:
            expected_shape = list(a.shape)
        fits = functools.reduce(
            operator.and_, map(operator.eq, weights.shape, expected_shape), True
        )
        weights = ensure(cast(weights, dtype), fits, "the weights do not have the array's shape")
        total = np.sum(weights, axes, keepdims=keepdims)
        total = ensure(total, total != 0, "the weights sum to zero")
        result = np.sum(cast(a, dtype) * weights, axes, keepdims=keepdims) / total
    return (result, broadcast(total, result.shape)) if returned else result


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
    parts = [as_tracer(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ValueError("the observations have more than 2 dimensions")
    dtype = np.result_type(*(x.dtype for x in parts), dtypes.F64) if dtype is None else dtype
    x = cast(np.vstack([x if rowvar else x.T for x in parts]), dtype)
    if ddof is None:
        ddof = 0 if bias else 1
    weight_vectors = [cast(w, dtypes.F64) for w in (fweights, aweights) if w is not None]
    weights: Any = functools.reduce(operator.mul, weight_vectors) if weight_vectors else None
    x = x - cast(average(x, 1, weights, keepdims=True), dtype)
    if weights is None:
        degrees_of_freedom, weighted = x.shape[1] - ddof, x
    else:
        x = ensure(x, weights >= 0, "weights cannot be negative")
        total, weighted = weights.sum(), x * weights
        degrees_of_freedom = total - ddof * (
            1 if aweights is None else np.sum(weights * aweights) / total
        )
    result = x @ weighted.T.conj()
    result = result * cast(np.divide(1, as_tracer(np.maximum(degrees_of_freedom, 0))), result.dtype)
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
