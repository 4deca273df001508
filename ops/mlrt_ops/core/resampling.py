"""The geometry of resizing: which elements each result reads along an axis, with what weights.

Positions that follow from sizes alone are exact. A float32 scale or region only comes near the
number that was meant: 1 / float32(0.2) is just under 5 unless it is rounded to float32 too. So
where such a position picks an element, it is computed in float32, in onnxruntime's order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core import type_rules
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import F32, F64, Array, DType
from mlrt_ops.core.types import RuleError

ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TIE_TOLERANCE = 1e-6  # A float32 position this near to a tie counts as one, as in onnxruntime.


def resized_axes(rank: int, size: Shape, axes: Sequence[int] | None) -> list[int]:
    chosen = type_rules.normalize_axes(range(rank) if axes is None else axes, rank) or []
    if len(chosen) != len(size) or any(isinstance(dim, int) and dim < 0 for dim in size):
        raise RuleError(f"needs a size for each of {len(chosen)} axes, got {list(size)}")
    return chosen


def _source_positions(
    old_size: int,
    new_size: int,
    scale: float | None,
    region: Array,
    coordinates: str,
    precision: DType,
) -> Any:
    """The position in the input, along one axis, of each element of the result."""

    def divide_by_scale(positions: Any) -> Any:
        return positions * old_size / new_size if scale is None else positions / scale

    positions = np.arange(new_size, dtype=precision)
    match coordinates:
        case "asymmetric":
            return divide_by_scale(positions)
        case "tf_half_pixel_for_nn":
            return divide_by_scale(positions + 0.5)
        case "align_corners":
            return positions * (old_size - 1) / max(new_size - 1, 1)
        case "tf_crop_and_resize":
            start, end = region.astype(precision)
            if new_size == 1:
                return positions + (start + end) / 2 * (old_size - 1)
            offsets = positions * (end - start) * (old_size - 1) / (new_size - 1)
            return start * (old_size - 1) + offsets
        case "pytorch_half_pixel" if new_size == 1:
            return positions
        case "half_pixel_symmetric" if scale is not None:
            offset = old_size / 2 * (1 - new_size / (precision.type(scale) * old_size))
            return (offset + divide_by_scale(positions.astype(F64) + 0.5) - 0.5).astype(precision)
    return divide_by_scale(positions + 0.5) - 0.5


def _nearest_indices(positions: Array, rounding: str, shrinks: bool) -> Array:
    if positions.dtype == F32 and rounding.startswith("round"):
        half = np.floor(positions) + 0.5
        positions = np.where(np.abs(positions - half) <= _TIE_TOLERANCE, half, positions)
    rounded = ROUNDINGS.get(rounding, np.ceil if shrinks else np.floor)
    return np.asarray(rounded(positions.astype(F64)), np.intp)


def cubic_weight(distance: Array, a: float) -> Array:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _filter_taps(
    old_size: int, positions: Array, filter_scale: float, attributes: Attributes
) -> tuple[Array, Array]:
    """The indices and the weights of each tap. A `filter_scale` below 1 widens it, to antialias."""
    reach = math.ceil((1 if attributes["mode"] == "linear" else 2) / filter_scale)
    indices = np.floor(positions).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - positions) * filter_scale
    if attributes["mode"] == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = cubic_weight(distance, attributes["cubic_coefficient"])
    if attributes["exclude_outside"]:
        weights *= (indices >= 0) & (indices < old_size)
    total = weights.sum(0)
    return indices, weights / np.where(total, total, 1)


@attrs.frozen
class AxisResize:
    """The resizing of one axis: a weighted sum of gathers."""

    axis: int
    indices: Array  # Into the input, with a row for each tap and a column for each result element.
    weights: Array | None  # None where the nearest element is taken.
    outside: Any  # For a crop, the key of the result elements outside the input. Else None.

    def apply(self, x: Array) -> Any:
        if self.weights is None:
            return x.take(self.indices[0], self.axis, mode="clip")
        result = None
        for index, weight in zip(self.indices, self.weights.astype(x.dtype), strict=True):
            term = x.take(index, self.axis, mode="clip")
            term *= weight.reshape(-1, *[1] * (x.ndim - self.axis - 1))
            result = term if result is None else np.add(result, term, out=result)
        return result

    def apply_transpose(self, cotangent: Array, size: int) -> Array:
        """The transpose of `apply`, for an input whose axis has `size`."""
        lines = np.array(np.moveaxis(cotangent, self.axis, 0), order="C")
        if self.outside is not None:
            lines[self.outside[-1]] = 0
        total = np.zeros((size, *lines.shape[1:]), cotangent.dtype)
        for tap, indices in enumerate(self.indices.clip(0, size - 1)):
            weight = 1 if self.weights is None else self.weights[tap].astype(cotangent.dtype)
            weighted = (lines.T * weight).T
            # Neighbours that read the same index are summed first. Indices are monotonic, so
            # none repeats after that.
            starts = np.flatnonzero(np.diff(indices, prepend=-1))
            total[indices[starts]] += np.add.reduceat(weighted, starts)
        return np.moveaxis(total, 0, self.axis)


def plan_axis(
    axis: int,
    old_size: int,
    new_size: int,
    scale: float | None,
    region: Array,
    precision: DType,
    attributes: Attributes,
) -> AxisResize:
    """Compute the indices and weights that resize one axis.

    `region` is the axis's (start, end), and `precision` is the dtype of source positions.
    """
    coordinates = attributes["coordinates"]
    sources = functools.partial(_source_positions, old_size, new_size, scale, region, coordinates)
    positions, ratio = sources(precision), scale or new_size / old_size
    outside = None
    if coordinates == "tf_crop_and_resize":
        outside = (*[slice(None)] * axis, (positions < 0) | (positions > old_size - 1))
    if attributes["mode"] == "nearest":
        indices = _nearest_indices(positions, attributes["rounding"], ratio < 1)
        return AxisResize(axis, indices[None], None, outside)
    if precision != F64:
        positions = sources(F64)  # Weights are continuous in the position, so no tie can flip.
    filter_scale = min(1, ratio) if attributes["antialias"] else 1
    return AxisResize(axis, *_filter_taps(old_size, positions, filter_scale, attributes), outside)


def scales_and_regions(
    count: int, scales: Array | None, region: Array | None, crops: bool
) -> tuple[Sequence[float | None], Array, DType]:
    """Return the scale and the (start, end) of each of `count` axes, and the positions' dtype.

    An empty operand counts as one that is left out.
    """
    if scales is None or not scales.size:
        scales = None
    elif scales.shape != (count,) or scales.min() <= 0:
        raise RuleError(f"needs a positive scale for each of {count} axes")
    if not crops or region is None or not region.size:
        region = np.repeat([0.0, 1.0], count)
    inexact = region if crops else scales
    precision = F32 if inexact is not None and inexact.dtype == F32 else F64
    factors = [None] * count if scales is None else list(map(float, scales))
    return factors, region.reshape(2, count).T, precision
