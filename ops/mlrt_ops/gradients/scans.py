"""Gradient rules: scans."""

from __future__ import annotations

import functools
from typing import Any

from mlrt_ops.core.gradient_rule import (
    Term,
    VJPRule,
    rt,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    fitted,
    known_axes,
    zeros,
)
from mlrt_ops.gradients.combinators import from_partials, holomorphic
from mlrt_ops.gradients.elementwise import UFUNCS
from mlrt_ops.gradients.reduction import Axes


def _backwards(x: Term, axis: int) -> Term:
    return x.part(axis, step=-1)


def _delayed(x: Term, axis: int) -> Term:
    """Each element one place later, after a zero."""
    return x.padded(axis, 1, 0).part(axis, stop=x.shape[axis])


def _recurred_backwards(factors: Term, g: Term, axis: int) -> Term:
    """`total[t] = g[t] + factors[t + 1] * total[t + 1]`."""
    delayed = _delayed(_backwards(factors, axis), axis)
    return _backwards(rt.recur(delayed, _backwards(g, axis), axis=axis), axis)


def _recur(at: int, g: Term, y: Term, factors: Term, terms: Term, axis: int) -> Term:
    total = _recurred_backwards(factors, g, axis)
    return total if at else total * _delayed(y, axis)


def _accumulate(g: Term, y: Term, x: Term, axis: Axes, ufunc: str) -> Term | None:
    (along,) = known_axes(axis, x.rank)
    if ufunc == "add":
        return _backwards(xp.cumsum(_backwards(g, along), axis=[along]), along)
    rule = UFUNCS[ufunc]
    steps = y.part(along, 1), y.part(along, stop=-1), y.like(x).part(along, 1)
    shape = [*x.shape[:along], *steps[0].shape[along:]]
    result, *pair = (step.reshape(shape) for step in steps)  # So that they are known to be alike.

    def slopes(at: int, first: int) -> Term:
        found: Any = rule(at, zeros(result) + 1, result, *pair) if callable(rule) else None
        later = zeros(result) if found is None else found
        before = [int(axis == along) for axis in range(x.rank)]
        whole = xp.pad(later, first, before=before, after=[0] * x.rank)
        return fitted(whole, along, x.shape[along])

    return _recurred_backwards(slopes(0, 0), g, along) * slopes(1, 1)


def scan(ufunc: str) -> VJPRule:
    return from_partials(functools.partial(_accumulate, ufunc=ufunc))


ACCUMULATE = from_partials(_accumulate)
RECUR = holomorphic(_recur)
