"""VJP rules of grid sampling and `np.interp`.

Each rule restates its kernel as gathers and arithmetic, and has that differentiated.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from mlrt_ops.core import dtypes
from mlrt_ops.core.gradient_rule import CompositeVJP, Term, VJPRule, xp
from mlrt_ops.gradients.term_helpers import arange, widen, zeros_like

# The kernel clamps coordinates to this too. It is beyond any image, and fits an int64.
_MAX_COORDINATE = 2.0**31


def _reflect(coordinate: Term, size: Term, align_corners: bool) -> Term:
    """Mirror a coordinate at the image's borders until it lies inside."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return xp.where(
        span > 0, low + span - xp.absolute((coordinate - low) % xp.maximum(2 * span, 1) - span), 0
    )


def _interpolation_taps(coordinate: Term, mode: str) -> list[tuple[Term, Term]]:
    """The position and the weight of each pixel that contributes, ignoring the image's borders."""
    floor = xp.floor(coordinate)
    fraction = coordinate - floor
    if mode == "nearest":
        return [(xp.rint(coordinate), zeros_like(coordinate) + 1)]
    if mode == "linear":
        return [(floor, 1 - fraction), (floor + 1, fraction)]
    # Cubic convolution with a coefficient of -0.75, at a distance `d` below 1 and above 1.
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (fraction, 1 - fraction)]
    far = [(((d - 5) * d + 8) * d - 4) * -0.75 for d in (fraction + 1, 2 - fraction)]
    return [(floor - 1, far[0]), (floor, near[0]), (floor + 1, near[1]), (floor + 2, far[1])]


def _axis_taps(
    coordinate: Term, size: Term, mode: str, padding: str, align_corners: bool
) -> list[tuple[Term, Term]]:
    """The in-bounds index and the weight of each tap along one axis, as `nn.sample` has them."""
    coordinate = xp.where(
        xp.isnan(coordinate),
        -_MAX_COORDINATE,
        xp.clip(coordinate, -_MAX_COORDINATE, _MAX_COORDINATE),
    )
    if padding == "reflection" and mode == "linear":
        coordinate = _reflect(coordinate, size, align_corners)
    taps = []
    for index, weight in _interpolation_taps(coordinate, mode):
        if padding == "reflection" and mode != "linear":
            index = _reflect(index, size, align_corners)
        clamped = xp.clip(index, 0, size - 1)
        if padding == "zeros":
            weight = xp.where(xp.equal(index, clamped), weight, 0)
        taps.append((clamped.astype(dtypes.I64), weight))
    return taps


def _sample_by_gathering(x: Term, points: Term, **attributes: Any) -> Term:
    """Compute `nn.sample` as a weighted sum over all combinations of the axes' taps."""
    points = widen(points)
    images = arange(x, x.shape[0]).reshape([-1, *[1] * (points.rank - 2)])
    taps_by_axis = [
        _axis_taps(points[..., axis], points.coerce(x.length(axis + 2)), **attributes)
        for axis in range(x.rank - 2)
    ]
    contributions = []
    for corner in itertools.product(*taps_by_axis):
        indices, weights = zip(*corner, strict=True)
        pixels = xp.getitem(x, images, *indices, key="?, :" + ", ?" * len(indices))
        contributions.append(pixels * functools.reduce(operator.mul, weights)[..., None])
    total: Term = functools.reduce(operator.add, contributions)
    return total.moveaxis(-1, 1)


def _interp_by_gathering(x: Term, knots: Term, values: Term) -> Term:
    """Compute `np.interp` as a blend of the values at the knots on either side."""
    x, knots = x.astype(dtypes.F64), knots.astype(dtypes.F64)
    above = xp.searchsorted(knots, x, side="right")
    low, high = xp.maximum(above - 1, 0), xp.minimum(above, knots.length(0) - 1)
    start, is_inside = xp.take(knots, low), high > low
    width = xp.where(is_inside, xp.take(knots, high) - start, 1)
    fraction = xp.where(is_inside, x - start, 0) / width
    return xp.take(values, low) * (1 - fraction) + xp.take(values, high) * fraction


def _differentiate_through(equivalent: Callable[..., Term]) -> VJPRule:
    """The rule that differentiates `equivalent(*operands, **attributes)` in the kernel's place."""

    def rule(position: int, g: Term, y: Term, *operands: Term, **attributes: Any) -> CompositeVJP:
        def of_operand(operand: Term) -> Term:
            return equivalent(
                *operands[:position], operand, *operands[position + 1 :], **attributes
            )

        return CompositeVJP(of_operand, operands[position], g)

    return rule


sample = _differentiate_through(_sample_by_gathering)
interp = _differentiate_through(_interp_by_gathering)
