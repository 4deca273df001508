"""Gradient rules: sampling."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

from mlrt_ops.core import dtypes
from mlrt_ops.core.gradient_rule import (
    SparseCotangent,
    Term,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    indices,
    zeros,
)

_FAR = 2.0**31


def _reflected(at: Term, size: Term, align_corners: bool) -> Term:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return xp.where(
        span > 0, low + span - xp.absolute((at - low) % xp.maximum(2 * span, 1) - span), 0
    )


def _neighbours(
    at: Term, size: Term, mode: str, padding: str, align_corners: bool
) -> list[tuple[Term, Term]]:
    """The index and the weight of each tap along one axis, as `nn.sample` has them."""
    at = xp.where(xp.isnan(at), -_FAR, xp.clip(at, -_FAR, _FAR))
    if padding == "reflection" and mode == "linear":
        at = _reflected(at, size, align_corners)
    floor = xp.floor(at)
    part = at - floor
    if mode == "nearest":
        taps = [(xp.rint(at), zeros(at) + 1)]
    elif mode == "linear":
        taps = [(floor, 1 - part), (floor + 1, part)]
    else:
        near = [(1.25 * d - 2.25) * d * d + 1 for d in (part, 1 - part)]
        far = [(((d - 5) * d + 8) * d - 4) * -0.75 for d in (part + 1, 2 - part)]
        taps = [(floor - 1, far[0]), (floor, near[0]), (floor + 1, near[1]), (floor + 2, far[1])]
    result = []
    for place, weight in taps:
        if padding == "reflection" and mode != "linear":
            place = _reflected(place, size, align_corners)
        inside = xp.clip(place, 0, size - 1)
        weight = xp.where(xp.equal(place, inside), weight, 0) if padding == "zeros" else weight
        result.append((inside.astype(dtypes.I64), weight))
    return result


def sample(
    at: int, g: Term, y: Term, *operands: Term, **given: Any
) -> Term | SparseCotangent | None:
    def sampled(own: Term) -> Term:
        x, points = (operands[0], own) if at else (own, operands[1])
        points = points.astype(dtypes.F32) if points.dtype.itemsize < 4 else points
        images = indices(x, x.shape[0]).reshape([-1, *[1] * (points.rank - 2)])
        axes = [
            _neighbours(points[..., axis], points.like(x.length(axis + 2)), **given)
            for axis in range(x.rank - 2)
        ]
        terms = []
        for corner in itertools.product(*axes):
            places, weights = zip(*corner, strict=True)
            pixels = xp.getitem(x, images, *places, key="?, :" + ", ?" * len(places))
            terms.append(pixels * functools.reduce(operator.mul, weights)[..., None])
        total: Term = functools.reduce(operator.add, terms)
        return total.moveaxis(-1, 1)

    return g.emitter.pull(sampled, operands[at], g)


def interp(at: int, g: Term, y: Term, *operands: Term) -> Any:
    def interpolated(own: Term) -> Term:
        x, points, values = (own if n == at else other for n, other in enumerate(operands))
        x, points = x.astype(dtypes.F64), points.astype(dtypes.F64)
        found = xp.searchsorted(points, x, side="right")
        low, high = xp.maximum(found - 1, 0), xp.minimum(found, points.length(0) - 1)
        start, between = xp.take(points, low), high > low
        width = xp.where(between, xp.take(points, high) - start, 1)
        part = xp.where(between, x - start, 0) / width
        return xp.take(values, low) * (1 - part) + xp.take(values, high) * part

    return g.emitter.pull(interpolated, operands[at], g)
