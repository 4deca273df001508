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
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TIE_TOLERANCE = 1e-6  # A float32 position this near to a half is one, as in onnxruntime.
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


def _axes(rank: int, size: Shape, axes: Sequence[int] | None) -> list[int]:
    chosen = type_rules.normalize_axes(range(rank) if axes is None else axes, rank) or []
    if len(chosen) != len(size) or any(isinstance(dim, int) and dim < 0 for dim in size):
        raise RuleError(f"needs a size for each of {len(chosen)} axes, got {list(size)}")
    return chosen


def _shape(x: Shape, *_: Shape, size: Shape, axes: Sequence[int] | None, **others: Any) -> Shape:
    changed = dict(zip(_axes(len(x), size, axes), size, strict=True))
    return tuple(changed.get(axis, dim) for axis, dim in enumerate(x))


def _sources(
    old: int, new: int, scale: float | None, region: Array, coordinates: str, precision: DType
) -> Any:
    """Where in the input each element of the result lies."""

    def unscaled(at: Any) -> Any:
        return at * old / new if scale is None else at / scale

    at = np.arange(new, dtype=precision)
    match coordinates:
        case "asymmetric":
            return unscaled(at)
        case "tf_half_pixel_for_nn":
            return unscaled(at + 0.5)
        case "align_corners":
            return at * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize":
            start, end = region.astype(precision)
            if new == 1:
                return at + (start + end) / 2 * (old - 1)
            return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
        case "pytorch_half_pixel" if new == 1:
            return at
        case "half_pixel_symmetric" if scale is not None:
            offset = old / 2 * (1 - new / (precision.type(scale) * old))
            return (offset + unscaled(at.astype(F64) + 0.5) - 0.5).astype(precision)
    return unscaled(at + 0.5) - 0.5


def _nearest(at: Array, rounding: str, shrinks: bool) -> Array:
    if at.dtype == F32 and rounding.startswith("round"):
        half = np.floor(at) + 0.5
        at = np.where(np.abs(at - half) <= _TIE_TOLERANCE, half, at)
    rounded = _ROUNDINGS.get(rounding, np.ceil if shrinks else np.floor)
    return np.asarray(rounded(at.astype(F64)), np.intp)


def cubic_weight(distance: Array, a: float) -> Array:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _filter(old: int, at: Array, squeeze: float, given: Attributes) -> tuple[Array, Array]:
    """The places and weights of each tap. `squeeze` below 1 widens it, against aliasing."""
    reach = math.ceil((1 if given["mode"] == "linear" else 2) / squeeze)
    places = np.floor(at).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(places - at) * squeeze
    if given["mode"] == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = cubic_weight(distance, given["cubic_coefficient"])
    if given["exclude_outside"]:
        weights *= (places >= 0) & (places < old)
    total = weights.sum(0)
    return places, weights / np.where(total, total, 1)


@attrs.frozen
class _Step:
    """How one axis is resized."""

    axis: int
    places: Array  # A row for each tap.
    weights: Array | None  # None where the nearest element is taken.
    outside: Any  # The key of what a crop fills in, if it may.

    def apply(self, x: Array) -> Any:
        if self.weights is None:
            return x.take(self.places[0], self.axis, mode="clip")
        result = None
        for place, weight in zip(self.places, self.weights.astype(x.dtype), strict=True):
            term = x.take(place, self.axis, mode="clip")
            term *= weight.reshape(-1, *[1] * (x.ndim - self.axis - 1))
            result = term if result is None else np.add(result, term, out=result)
        return result

    def transposed(self, g: Array, size: int) -> Array:
        lines = np.array(np.moveaxis(g, self.axis, 0), order="C")
        if self.outside is not None:
            lines[self.outside[-1]] = 0
        total = np.zeros((size, *lines.shape[1:]), g.dtype)
        for tap, places in enumerate(self.places.clip(0, size - 1)):
            weight = 1 if self.weights is None else self.weights[tap].astype(g.dtype)
            weighted = (lines.T * weight).T
            # Neighbours that read one place are summed first. No place comes up again later.
            starts = np.flatnonzero(np.diff(places, prepend=-1))
            total[places[starts]] += np.add.reduceat(weighted, starts)
        return np.moveaxis(total, 0, self.axis)


def _steps(
    before: Sequence[int],
    after: Sequence[int],
    scales: Array | None,
    region: Array | None,
    given: Attributes,
) -> list[_Step]:
    axes = _axes(len(before), given["size"], given["axes"])
    crops = given["coordinates"] == "tf_crop_and_resize"
    if scales is not None and scales.size and (scales.shape != (len(axes),) or scales.min() <= 0):
        raise RuleError(f"needs a positive scale for each of {len(axes)} axes")
    if not crops or region is None or not region.size:
        region = np.repeat([0.0, 1.0], len(axes))
    inexact = region if crops else scales
    precision = F32 if inexact is not None and inexact.size and inexact.dtype == F32 else F64
    regions, steps = region.reshape(2, len(axes)).T, []
    if not math.prod(after):
        return []
    if not math.prod(before):
        raise RuleError(f"cannot resize an empty tensor to shape {list(after)}")
    # Inner axes are the slow ones to gather along, so they go while the tensor is small.
    grows = math.prod(after) > math.prod(before)
    for index in sorted(range(len(axes)), key=axes.__getitem__, reverse=grows):
        axis, new, old = axes[index], after[axes[index]], before[axes[index]]
        scale = float(scales[index]) if scales is not None and scales.size else None
        if new == old and scale in (None, 1) and regions[index].tolist() == [0, 1]:
            continue
        sources = functools.partial(_sources, old, new, scale, regions[index], given["coordinates"])
        at, ratio = sources(precision), scale or new / old
        outside = (*[slice(None)] * axis, (at < 0) | (at > old - 1)) if crops else None
        if given["mode"] == "nearest":
            places = _nearest(at, given["rounding"], ratio < 1)
            steps.append(_Step(axis, places[None], None, outside))
        else:
            at = at if precision == F64 else sources(F64)  # Weights do not jump.
            squeeze = min(1, ratio) if given["antialias"] else 1
            steps.append(_Step(axis, *_filter(old, at, squeeze, given), outside))
    return steps


def _resize(
    x: Array, scales: Array | None = None, region: Array | None = None, **given: Any
) -> Array:
    shape: Any = _shape(x.shape, **given)
    steps, nearest = _steps(x.shape, shape, scales, region, given), given["mode"] == "nearest"
    if not math.prod(shape):
        return np.empty(shape, x.dtype)
    result = x
    if not nearest:
        inexact = dtypes.is_float(type_rules.numeric(x.dtype)[0]) or x.dtype.kind == "c"
        result = dtypes.widened(x) if inexact else x.astype(F64)
    for step in steps:
        result = step.apply(result)
    for where in filter(None, (step.outside for step in steps)):
        result[where] = given["fill"]
    if not nearest and dtypes.is_integer(x.dtype):
        result = np.rint(result).clip(*dtypes.limits(x.dtype))
    return result.astype(x.dtype, copy=result is x)


def _resize_transpose(g: Array, scales: Array, region: Array, **given: Any) -> Array:
    shape: Any = _shape(g.shape, **given)
    result = dtypes.widened(g) if g.size else np.zeros(shape, g.dtype)
    for step in reversed(_steps(shape, g.shape, scales, region, given)):
        result = step.transposed(result, shape[step.axis])
    return np.array(result, g.dtype, order="C")


def _inexact(x: DType, *others: DType, **given: Any) -> DType:
    return x if x.kind == "c" else type_rules.one_float(x)


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    taps = {"nearest": 1, "linear": 5, "cubic": 10}[attributes["mode"]]
    # A widened filter reads every element of the input.
    elements = result.size + operands[0].size * attributes["antialias"]
    return Work(elements * taps * 8 + 100_000 * taps, traffic(operands[0], result))


def _axis_map(use: KernelUse) -> list[AxisMap]:
    """An axis that keeps its size is left alone, unless a scale or a region moves it."""
    moved_axes: list[int] = []
    if len(use.operands) > 1:
        moved_axes, scales = use.axes("axes"), use.constants[1]
        if scales is not None and use.attributes["coordinates"] != "tf_crop_and_resize":
            scaled = zip(moved_axes, scales.flat, strict=False)
            moved_axes = [axis for axis, scale in scaled if scale != 1]
    return [axis_maps.right_aligned(use.rank, use.rank, moved_axes), *use.unmapped(1)]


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
    "nn.rescale_transpose",  # Of the linear map by which `nn.rescale` gets from `size` to here.
    kind=KernelKind.RESAMPLING,
    run=_resize_transpose,
    type_rule=tensor_rule(_shape, _inexact),
    arity=(3, 3),
    attributes=_ATTRIBUTES,
    work=lambda operands, result, given: _work([result], operands[0], given),
    gradient=gradients.resize_transpose,
    examples=[example((3, 2), np.array([1, 0.6]), (0,), size=[3, 4], mode="linear")],
)
