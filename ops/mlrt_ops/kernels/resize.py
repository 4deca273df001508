"""Resizing by interpolation, one axis at a time. Attributes mean what they do in ONNX's Resize.

`nn.resize(x)` stretches `axes` to `size`. `nn.rescale(x, scales, region)` is also told each
axis's scale, which need not be the ratio of its sizes, and for "tf_crop_and_resize" where each
axis starts and then where each ends, as fractions. `core.resampling` finds the positions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, FLOAT, INTS, SIZES, Attributes, one_of
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import F64, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.resampling import (
    ROUNDINGS,
    AxisResize,
    plan_axis,
    resized_axes,
    scales_and_regions,
)
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import resize as gradients
from mlrt_ops.lowering import resize as lowering

_ATTRIBUTES = {
    "size": SIZES,
    "axes": INTS(None),
    "mode": one_of("nearest", "linear", "cubic"),
    "coordinates": one_of(
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
        *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
    ),
    "rounding": one_of(*ROUNDINGS, "ceil_if_shrinking"),
    "antialias": BOOL(False),
    "cubic_coefficient": FLOAT(-0.75),
    "exclude_outside": BOOL(False),
    "fill": FLOAT(0.0),
}
_TAP_FLOPS = 8  # The cost of a tap for each element.
_TAP_SETUP_FLOPS = 100_000  # The cost of a tap for each call.


def _shape(x: Shape, *_: Shape, size: Shape, axes: Sequence[int] | None, **others: Any) -> Shape:
    changed = dict(zip(resized_axes(len(x), size, axes), size, strict=True))
    return tuple(changed.get(axis, dim) for axis, dim in enumerate(x))


def plan_resize(
    before: Sequence[int],
    after: Sequence[int],
    scales: Array | None,
    region: Array | None,
    attributes: Attributes,
) -> list[AxisResize]:
    """The steps that resize shape `before` to shape `after`, in the order in which they run."""
    axes = resized_axes(len(before), attributes["size"], attributes["axes"])
    crops = attributes["coordinates"] == "tf_crop_and_resize"
    factors, regions, precision = scales_and_regions(len(axes), scales, region, crops)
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
            steps.append(plan_axis(axis, old_size, new_size, scale, span, precision, attributes))
    return steps


def _resize(
    x: Array, scales: Array | None = None, region: Array | None = None, **attributes: Any
) -> Array:
    shape: Any = _shape(x.shape, **attributes)
    steps = plan_resize(x.shape, shape, scales, region, attributes)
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
    for step in reversed(plan_resize(shape, cotangent.shape, scales, region, attributes)):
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
    lowering=lowering.resize,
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
    lowering=lowering.resize,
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
