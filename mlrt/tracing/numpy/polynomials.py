"""Polynomials, as coefficients from the highest power down."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from mlrt.tracing.numpy.common import array, count_up, implements, larger


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = array(x)
    result = np.zeros_like(x)
    for number, coefficient in enumerate(array(p)):
        result = (result if number else result.dtype.type(0)) * x + coefficient
    return result


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, *, w: Any = None) -> Any:
    x, y = array(x) + 0.0, array(y) + 0.0
    powers: Any = np.vander(x, operator.index(deg) + 1)
    if w is not None:
        powers, y = powers * array(w)[:, None], (y.T * w).T
    scale = np.sqrt(np.sum(powers * powers, 0))
    rcond = x.size * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    return (np.linalg.lstsq(powers / scale, y, rcond)[0].T / scale).T


def _aligned(*polynomials: Any) -> list[Any]:
    a, b = np.atleast_1d(*map(array, polynomials))
    return [np.pad(x, (larger(a.size, b.size) - x.size, 0)) for x in (a, b)]


implements(np.polyadd)(lambda a1, a2: np.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_aligned(a1, a2)))


@implements(np.polyder, shares=True)
def polyder(p: Any, m: int = 1) -> Any:
    if m < 0:
        raise ValueError(f"the order cannot be negative, got {m}")
    for _ in range(m):
        p = p[:-1] * count_up(p.size)[:0:-1]
    return p
