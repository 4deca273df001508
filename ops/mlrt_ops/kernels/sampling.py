"""Reads a (batch, channel, spatial...) tensor at fractional positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, Attributes, one_of
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_result, traffic
from mlrt_ops.gradients import sampling as gradients
from mlrt_ops.kernels.resize import cubic_weight

_TAPS = {"linear": 2, "nearest": 1, "cubic": 4}
_FAR = 2.0**31  # Beyond every image, and still an index.


def _shape(x: Shape, points: Shape, **attributes: Any) -> Shape:
    """`points` is (batch, any..., coordinate), in pixels and in the order of the axes."""
    ranked = len(x) > 2 and len(points) > 1
    if not ranked or dims.differ(x[0], points[0]) or dims.differ(len(x) - 2, points[-1]):
        raise RuleError(f"points of shape {list(points)} do not fit an image of shape {list(x)}")
    return (*x[:2], *points[1:-1])


def _dtype(x: DType, points: DType, **attributes: Any) -> DType:
    type_rules.one_float(points)
    return type_rules.one_float(x)


def _reflected(at: Any, size: int, align_corners: bool) -> Any:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if not span:
        return np.zeros_like(at)
    return low + span - np.abs((at - low) % (2 * span) - span)


def _neighbours(
    at: Array, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Array, Array]]:
    """The index and the weight of each tap along one axis. Zeros lie at index `size`."""
    at = np.where(at == at, at.clip(-_FAR, _FAR), -_FAR)
    if padding == "reflection" and mode == "linear":
        at = _reflected(at, size, align_corners)
    reach = _TAPS[mode] // 2
    taps = []
    for place in [np.floor(at) + n for n in range(1 - reach, reach + 1)] or [np.rint(at)]:
        distance = np.abs(place - at)
        weight = cubic_weight(distance, -0.75) if reach == 2 else 1 - distance * reach
        if padding == "reflection" and mode != "linear":  # A tie is rounded before it is mirrored.
            place = _reflected(place, size, align_corners)
        index = place.astype(np.intp)
        inside = index.clip(0, size - 1)
        taps.append(
            (np.where(index == inside, index, size) if padding == "zeros" else inside, weight)
        )
    return taps


def _sample(x: Array, points: Array, **given: Any) -> Array:
    shape: Any = _shape(x.shape, points.shape)
    wide, sizes = dtypes.widened(x), x.shape[2:]
    result = np.zeros((*shape[:2], math.prod(shape[2:])), wide.dtype)
    for image, spots, total in zip(wide, dtypes.widened(points), result, strict=True):
        if not image.size:
            break
        if given["padding"] == "zeros":  # A weight of 0 would not hide an infinity at the edge.
            image = np.pad(image, [(0, 0), *[(0, 1)] * len(sizes)])
        flat, spots = image.reshape(len(image), -1), spots.reshape(-1, len(sizes))
        axes = [_neighbours(at, size, **given) for at, size in zip(spots.T, sizes, strict=True)]
        for corner in itertools.product(*axes):
            places, weights = zip(*corner, strict=True)
            term = flat.take(np.ravel_multi_index(places, image.shape[1:]), 1)
            term *= math.prod(weights)
            total += term
    return result.reshape(shape).astype(x.dtype, copy=False)


def _work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    corners = _TAPS[given["mode"]] ** (operands[0].rank - 2)
    return Work((result.size * 25 + operands[1].size * 120) * corners, traffic(*operands, result))


define(
    "nn.sample",
    kind=KernelKind.RESAMPLING,
    run=_sample,
    type_rule=tensor_rule(_shape, _dtype),
    arity=(2, 2),
    attributes={
        "mode": one_of(*_TAPS),
        "padding": one_of("zeros", "border", "reflection"),
        "align_corners": BOOL(False),  # Reflect about the outer pixels' centres, not their edges.
    },
    work=_work,
    axis_map=lambda use: [axis_maps.leading(x.rank, 1) for x in use.operands],
    gradient=gradients.sample,
    examples=[
        example((2, 3, 4, 5), (2, 6, 2)),
        example((1, 2, 4), (1, 2, 3, 1), mode="cubic", padding="reflection"),
    ],
)


def _interpolated(x: Shape, points: Shape, values: Shape) -> Shape:
    type_rules.require_vectors(points, values)
    if dims.differ(points[0], values[0]):
        raise RuleError(f"got {points[0]} points, but {values[0]} values")
    return x


define(
    "np.interp",
    kind=KernelKind.RESAMPLING,
    run=np.interp,
    type_rule=tensor_rule(_interpolated, lambda *each: type_rules.probed(np.interp, *each)),
    arity=(3, 3),
    work=per_result(300),
    axis_map=axis_maps.table_lookup(0),
    gradient=gradients.interp,
    examples=[example((2, 3), np.array([-1.0, 0.0, 0.25, 2.0]), (4,))],
)
