"""Resizing by interpolation, one axis at a time. Attributes mean what they do in ONNX's Resize.

`nn.resize(x)` stretches `axes` to `size`. `nn.rescale(x, scales, region)` is also told each
axis's scale, which need not be the ratio of its sizes, and for "tf_crop_and_resize" where each
axis starts and then where each ends, as fractions.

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

from mlrt_ops.core import axis_maps, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, FLOAT, INTS, SIZES, Attributes, one_of
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import F32, F64, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import resize as gradients

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TIE_TOLERANCE = 1e-6  # A float32 position this near to a tie counts as one, as in onnxruntime.
_ATTRIBUTES = {
    "size": SIZES,
    "axes": INTS(None),
    "mode": one_of("nearest", "linear", "cubic"),
    "coordinates": one_of(
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
        *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
    ),
    "rounding": one_of(*_ROUNDINGS, "ceil_if_shrinking"),
    "antialias": BOOL(False),
    "cubic_coefficient": FLOAT(-0.75),
    "exclude_outside": BOOL(False),
    "fill": FLOAT(0.0),
}
_TAP_FLOPS = 8  # The cost of a tap for each element.
_TAP_SETUP_FLOPS = 100_000  # The cost of a tap for each call.


def _resized_axes(rank: int, size: Shape, axes: Sequence[int] | None) -> list[int]:
    chosen = type_rules.normalize_axes(range(rank) if axes is None else axes, rank) or []
    if len(chosen) != len(size) or any(isinstance(dim, int) and dim < 0 for dim in size):
        raise RuleError(f"needs a size for each of {len(chosen)} axes, got {list(size)}")
    return chosen


def _shape(x: Shape, *_: Shape, size: Shape, axes: Sequence[int] | None, **others: Any) -> Shape:
    changed = dict(zip(_resized_axes(len(x), size, axes), size, strict=True))
    return tuple(changed.get(axis, dim) for axis, dim in enumerate(x))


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
    rounded = _ROUNDINGS.get(rounding, np.ceil if shrinks else np.floor)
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
class _AxisResize:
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


def _plan_axis(
    axis: int,
    old_size: int,
    new_size: int,
    scale: float | None,
    region: Array,
    precision: DType,
    attributes: Attributes,
) -> _AxisResize:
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
        return _AxisResize(axis, indices[None], None, outside)
    if precision != F64:
        positions = sources(F64)  # Weights are continuous in the position, so no tie can flip.
    filter_scale = min(1, ratio) if attributes["antialias"] else 1
    return _AxisResize(axis, *_filter_taps(old_size, positions, filter_scale, attributes), outside)


def _scales_and_regions(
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


def _plan_resize(
    before: Sequence[int],
    after: Sequence[int],
    scales: Array | None,
    region: Array | None,
    attributes: Attributes,
) -> list[_AxisResize]:
    """The steps that resize shape `before` to shape `after`, in the order in which they run."""
    axes = _resized_axes(len(before), attributes["size"], attributes["axes"])
    crops = attributes["coordinates"] == "tf_crop_and_resize"
    factors, regions, precision = _scales_and_regions(len(axes), scales, region, crops)
    if not math.prod(after):
        return []
    if not math.prod(before):
        raise RuleError(f"cannot resize an empty tensor to shape {list(after)}")
    # Inner axes are the slow ones to gather along, so they go while the tensor is small.
    grows = math.prod(after) > math.prod(before)
    steps = []
    for index in sorted(range(len(axes)), key=axes.__getitem__, reverse=grows):
        axis, scale, span = axes[index], factors[index], regions[index]
        old_size, new_size = before[axis], after[axis]
        if new_size != old_size or scale not in (None, 1) or span.tolist() != [0, 1]:
            steps.append(_plan_axis(axis, old_size, new_size, scale, span, precision, attributes))
    return steps


def _resize(
    x: Array, scales: Array | None = None, region: Array | None = None, **attributes: Any
) -> Array:
    shape: Any = _shape(x.shape, **attributes)
    steps = _plan_resize(x.shape, shape, scales, region, attributes)
    nearest = attributes["mode"] == "nearest"
    if not math.prod(shape):
        return np.empty(shape, x.dtype)
    result = x
    if not nearest:
        inexact = dtypes.is_float(type_rules.require_numeric(x.dtype)[0]) or x.dtype.kind == "c"
        result = dtypes.widen(x) if inexact else x.astype(F64)
    for step in steps:
        result = step.apply(result)
    for where in filter(None, (step.outside for step in steps)):
        result[where] = attributes["fill"]
    if not nearest and dtypes.is_integer(x.dtype):
        result = np.rint(result).clip(*dtypes.limits(x.dtype))
    return result.astype(x.dtype, copy=result is x)


def _resize_transpose(cotangent: Array, scales: Array, region: Array, **attributes: Any) -> Array:
    shape: Any = _shape(cotangent.shape, **attributes)
    result = dtypes.widen(cotangent) if cotangent.size else np.zeros(shape, cotangent.dtype)
    for step in reversed(_plan_resize(shape, cotangent.shape, scales, region, attributes)):
        result = step.apply_transpose(result, shape[step.axis])
    return np.array(result, cotangent.dtype, order="C")


def _inexact_dtype(x: DType, *others: DType, **attributes: Any) -> DType:
    return x if x.kind == "c" else type_rules.require_one_float(x)


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    taps = {"nearest": 1, "linear": 5, "cubic": 10}[attributes["mode"]]
    # A widened filter reads every element of the input.
    elements = result.size + operands[0].size * attributes["antialias"]
    return Work(
        elements * taps * _TAP_FLOPS + _TAP_SETUP_FLOPS * taps, traffic(operands[0], result)
    )


def _axis_map(use: KernelUse) -> list[AxisMap]:
    """The axis maps. An axis that keeps its size is mapped, unless a scale or region moves it."""
    moved_axes: list[int] = []
    if len(use.operands) > 1:
        moved_axes, scales = use.axes("axes"), use.constants[1]
        if scales is not None and use.attributes["coordinates"] != "tf_crop_and_resize":
            scaled = zip(moved_axes, scales.flat, strict=False)
            moved_axes = [axis for axis, scale in scaled if scale != 1]
    return [
        axis_maps.right_aligned(use.first_operand_rank, use.first_operand_rank, moved_axes),
        *use.unmapped(1),
    ]


define(
    "nn.resize",
    kind=KernelKind.RESAMPLING,
    run=_resize,
    type_rule=tensor_rule(_shape),
    attributes=_ATTRIBUTES,
    work=_work,
    axis_map=_axis_map,
    size_attribute="size",
    gradient=gradients.resize,
    examples=[
        example((1, 3, 4, 2), np.array([5, 3]), axes=[1, 2], mode="linear"),
        example((3, 4), size=[3, 4]),
        example((3, 8), size=[2], axes=[-1], mode="cubic", antialias=True),
    ],
)
define(
    "nn.rescale",
    kind=KernelKind.RESAMPLING,
    run=_resize,
    type_rule=tensor_rule(_shape),
    arity=(3, 3),
    attributes=_ATTRIBUTES,
    work=_work,
    axis_map=_axis_map,
    size_attribute="size",
    gradient=gradients.resize,
    examples=[example((3, 4), np.array([1, 0.6]), (0,), size=[3, 2], mode="linear")],
)
define(
    "nn.rescale_transpose",  # The transpose of `nn.rescale` from `size` to the operand's shape.
    kind=KernelKind.RESAMPLING,
    run=_resize_transpose,
    type_rule=tensor_rule(_shape, _inexact_dtype),
    arity=(3, 3),
    attributes=_ATTRIBUTES,
    work=lambda operands, result, attributes: _work([result], operands[0], attributes),
    gradient=gradients.resize_transpose,
    examples=[example((3, 2), np.array([1, 0.6]), (0,), size=[3, 4], mode="linear")],
)
