"""Interpolation at arbitrary positions: in a (batch, channel, spatial...) tensor, or in a table."""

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
from mlrt_ops.core.resampling import cubic_weight
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_result, traffic
from mlrt_ops.gradients import sampling as gradients

_TAPS = {"linear": 2, "nearest": 1, "cubic": 4}
_FAR = 2.0**31  # Outside every image, yet small enough to convert to an index.
_CUBIC_COEFFICIENT = -0.75  # As in ONNX's GridSample.
# The costs for each neighbour of a sampled point.
_PIXEL_FLOPS = 25  # For reading a pixel.
_COORDINATE_FLOPS = 120  # For computing a coordinate.


def _shape(x: Shape, points: Shape, **attributes: Any) -> Shape:
    """The shape rule of `nn.sample`.

    `points` is (batch, any..., coordinate), in pixels and in the order of the axes.
    """
    ranked = len(x) > 2 and len(points) > 1
    if not ranked or dims.differ(x[0], points[0]) or dims.differ(len(x) - 2, points[-1]):
        raise RuleError(f"points of shape {list(points)} do not fit an image of shape {list(x)}")
    return (*x[:2], *points[1:-1])


def _dtype(x: DType, points: DType, **attributes: Any) -> DType:
    type_rules.require_one_float(points)
    return type_rules.require_one_float(x)


def _reflect(positions: Any, size: int, align_corners: bool) -> Any:
    """Mirror `positions` into an axis of `size`."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if not span:
        return np.zeros_like(positions)
    return low + span - np.abs((positions - low) % (2 * span) - span)


def _neighbours(
    positions: Array, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Array, Array]]:
    """The indices and the weights of each tap along one axis. Index `size` means zero padding."""
    positions = np.where(positions == positions, positions.clip(-_FAR, _FAR), -_FAR)
    if padding == "reflection" and mode == "linear":
        positions = _reflect(positions, size, align_corners)
    reach = _TAPS[mode] // 2
    taps = []
    tap_positions = [np.floor(positions) + n for n in range(1 - reach, reach + 1)]
    for position in tap_positions or [np.rint(positions)]:  # "nearest" has a reach of 0.
        distance = np.abs(position - positions)
        weight = cubic_weight(distance, _CUBIC_COEFFICIENT) if reach == 2 else 1 - distance * reach
        if padding == "reflection" and mode != "linear":  # A tie is rounded before it is mirrored.
            position = _reflect(position, size, align_corners)
        index = position.astype(np.intp)
        inside = index.clip(0, size - 1)
        taps.append(
            (np.where(index == inside, index, size) if padding == "zeros" else inside, weight)
        )
    return taps


def _sample(x: Array, points: Array, **attributes: Any) -> Array:
    """Interpolate each image at its points, as a weighted sum of the neighbouring pixels."""
    shape: Any = _shape(x.shape, points.shape)
    wide, sizes = dtypes.widen(x), x.shape[2:]
    result = np.zeros((*shape[:2], math.prod(shape[2:])), wide.dtype)
    for image, image_points, total in zip(wide, dtypes.widen(points), result, strict=True):
        if not image.size:
            break
        if attributes["padding"] == "zeros":
            # Real zeros, since a weight of 0 would not hide an infinity at the edge.
            image = np.pad(image, [(0, 0), *[(0, 1)] * len(sizes)])
        flat, image_points = image.reshape(len(image), -1), image_points.reshape(-1, len(sizes))
        axes = [
            _neighbours(positions, size, **attributes)
            for positions, size in zip(image_points.T, sizes, strict=True)
        ]
        for corner in itertools.product(*axes):
            indices, weights = zip(*corner, strict=True)
            term = flat.take(np.ravel_multi_index(indices, image.shape[1:]), 1)
            term *= math.prod(weights)
            total += term
    return result.reshape(shape).astype(x.dtype, copy=False)


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    corners = _TAPS[attributes["mode"]] ** (operands[0].rank - 2)
    return Work(
        (result.size * _PIXEL_FLOPS + operands[1].size * _COORDINATE_FLOPS) * corners,
        traffic(*operands, result),
    )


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


def _interp_shape(x: Shape, points: Shape, values: Shape) -> Shape:
    type_rules.require_vectors(points, values)
    if dims.differ(points[0], values[0]):
        raise RuleError(f"got {points[0]} points, but {values[0]} values")
    return x


define(
    "np.interp",
    kind=KernelKind.RESAMPLING,
    run=np.interp,
    type_rule=tensor_rule(
        _interp_shape, lambda *operands: type_rules.probe_dtype(np.interp, *operands)
    ),
    arity=(3, 3),
    work=per_result(300),
    axis_map=axis_maps.table_lookup(0),
    gradient=gradients.interp,
    examples=[example((2, 3), np.array([-1.0, 0.0, 0.25, 2.0]), (4,))],
)
