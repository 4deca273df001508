"""ONNX's Slice, whose bounds may be operands. Python's slices are in `getitem_setitem`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, index_expr
from mlrt_ops.core.attributes import SIZES
from mlrt_ops.core.axis_maps import AxisMap, ConstantKey, KernelUse
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.slice_bounds import positions_of, python_slice, sliced_axes, slices_from_bounds
from mlrt_ops.core.work import free
from mlrt_ops.gradients import indexing as gradients
from mlrt_ops.lowering import indexing as lowering


def _slice(x: Array, **bounds: Any) -> Any:
    index: Any = (*slices_from_bounds(x.shape, **bounds), ...)
    return np.asarray(x)[index]


def _slice_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if all(isinstance(number, int) for number in (size, start, end, step)):
        return positions_of(size, python_slice(size, start, end, step)).length  # type: ignore[arg-type]
    if (start, step) == (0, 1):
        if dims.same(end, size) or (isinstance(end, int) and end > index_expr.PAST_THE_END):
            return size
        if (length := index_expr.clamped_length(size, end)) is not None:
            return length
    return UNKNOWN


def _slice_shape(x: Shape, starts: Shape, ends: Shape, axes: Any, steps: Any) -> Sequence[Dim]:
    sliced = sliced_axes(len(x), starts, ends, axes, steps)
    if sliced is None:
        return (UNKNOWN,) * len(x)
    result = list(x)
    for axis, *bounds in sliced:
        result[axis] = _slice_length(x[axis], *bounds)
    return result


def _slice_axis_map(use: KernelUse) -> list[AxisMap]:
    """Axes that are certainly selected whole stay in place. The others are unmapped."""
    starts, ends, axes, steps = (use.attributes[key] for key in ("starts", "ends", "axes", "steps"))
    axes = range(len(starts)) if axes is None else axes
    if not all(isinstance(axis, int) for axis in axes):
        return use.unmapped(0)
    shape = use.operands[0].shape
    cut_axes = [
        axis % use.first_operand_rank
        for axis, *bounds in zip(axes, starts, ends, steps or [1] * len(starts), strict=True)
        if not index_expr.is_whole_slice(shape[axis], *bounds)
    ]
    return [axis_maps.right_aligned(use.first_operand_rank, use.first_operand_rank, cut_axes)]


def _slice_constant_key(use: KernelUse) -> ConstantKey | None:
    """The slices, if each takes a whole axis or goes forwards between constant bounds."""
    shape = use.operands[0].shape
    if (sliced := sliced_axes(len(shape), **use.attributes)) is None:
        return None
    key = [slice(None)] * len(shape)
    for axis, start, end, step in sliced:
        if index_expr.is_whole_slice(shape[axis], start, end, step):
            continue
        end = index_expr.PAST_THE_END if dims.same(end, shape[axis]) else end
        if not all(isinstance(bound, int) for bound in (start, end, step)) or step < 0:
            return None
        key[axis] = slice(start, None if end >= index_expr.PAST_THE_END else end, step)
    return tuple(key)


SLICE = define(
    "nn.slice",
    kind=KernelKind.VIEW,
    run=_slice,
    type_rule=tensor_rule(_slice_shape),
    attributes={"starts": SIZES, "ends": SIZES, "axes": SIZES(None), "steps": SIZES(None)},
    work=free,
    aliases=True,
    symbolic_operands=slice(1),
    axis_map=_slice_axis_map,
    constant_key=_slice_constant_key,
    size_attribute="ends",
    lowering=lowering.strided_slice,
    gradient=gradients.SLICE,
    examples=[
        example((4, 5), starts=[1], ends=[99]),
        example((4, 5), np.array([-1]), np.array([0]), axes=[1], steps=[-2]),
    ],
)
