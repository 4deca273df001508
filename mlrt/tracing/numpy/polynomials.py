"""Polynomials, as coefficients from the highest power down."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from mlrt.tracing.numpy.support.arrays import iota
from mlrt.tracing.numpy.support.casts import as_tracer
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import max_size


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = as_tracer(x)
    result = np.zeros_like(x)
    for step, coefficient in enumerate(as_tracer(p)):
        result = (result if step else result.dtype.type(0)) * x + coefficient
    return result


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, *, w: Any = None) -> Any:
    x, y = as_tracer(x) + 0.0, as_tracer(y) + 0.0
    powers: Any = np.vander(x, operator.index(deg) + 1)
    if w is not None:
        powers, y = powers * as_tracer(w)[:, None], (y.T * w).T
    scale = np.sqrt(np.sum(powers * powers, 0))
    rcond = x.size * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    return (np.linalg.lstsq(powers / scale, y, rcond)[0].T / scale).T


def _pad_to_same_degree(*polynomials: Any) -> list[Any]:
    a, b = np.atleast_1d(*map(as_tracer, polynomials))
    return [np.pad(x, (max_size(a.size, b.size) - x.size, 0)) for x in (a, b)]


implements(np.polyadd)(lambda a1, a2: np.add(*_pad_to_same_degree(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_pad_to_same_degree(a1, a2)))


@implements(np.polyder, may_alias=True)
def polyder(p: Any, m: int = 1) -> Any:
    if m < 0:
        raise ValueError(f"the order cannot be negative, got {m}")
    for _ in range(m):
        p = p[:-1] * iota(p.size)[:0:-1]
    return p
