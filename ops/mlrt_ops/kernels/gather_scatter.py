"""Reads and writes along one axis, at the positions that an index tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, index_expr, type_rules
from mlrt_ops.core.attributes import BOOL, INT, Attributes
from mlrt_ops.core.axis_maps import AxisMap, ConstantKey, KernelUse
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Sweep, Work, traffic
from mlrt_ops.gradients import indexing as gradients
from mlrt_ops.kernels.getitem_setitem import (
    COMBINE,
    check_values_fit,
    copy_if_overlapping,
    write,
    written_dtype,
)
from mlrt_ops.lowering import along_axis
from mlrt_ops.lowering import indexing as lowering

_ROWS = np.array([[2, 0, -1], [0, 0, 1]])
# The cost of each index.
_TAKE_FLOPS = 20
_TAKE_ALONG_FLOPS = 40
_PUT_ALONG_FLOPS = 80


def _take(x: Array, indices: Array, axis: int | None) -> Array:
    """`np.take`, with the bounds checks that NumPy leaves out."""
    type_rules.require_integer_indices(x.dtype, indices.dtype)
    shape = _take_shape(x.shape, indices.shape, axis)
    if indices.size and (indices.dtype == np.uint64 or not x.size):
        # NumPy wraps large uint64 indices around, and checks no index into an empty array.
        size = x.size if axis is None else x.shape[axis]
        for index in (int(indices.min()), int(indices.max())):
            if not -size <= index < size:
                raise IndexError(f"index {index} is out of bounds for an axis of size {size}")
    return x.take(indices.reshape(-1).astype(np.intp, copy=False), axis).reshape(shape)  # type: ignore[arg-type]


def _prepare_take(x: TensorType, indices: TensorType, axis: int | None) -> Any:
    """NumPy's plain `take`, except in the cases that `_take` guards against."""
    # NumPy would give one string as a `str`, and not as an array.
    if indices.dtype.kind != "i" or (x.dtype == object and not indices.rank):
        return None
    return lambda x, indices: x.take(indices, axis) if x.size else _take(x, indices, axis)


def _take_shape(x: Shape, indices: Shape, axis: int | None) -> Shape:
    if axis is None:
        return indices
    axis = type_rules.normalize_axis(axis, len(x))
    return (*x[:axis], *indices, *x[axis + 1 :])


def _take_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    return Work(operands[1].size * _TAKE_FLOPS, traffic(result, result))


def _take_axis_map(use: KernelUse) -> list[AxisMap]:
    """The axes of the indices replace `axis`, which is unmapped unless they count 0, 1, 2, ..."""
    index_rank = use.operands[1].rank
    if use.attributes["axis"] is None:
        return [[None] * use.first_operand_rank, list(range(index_rank))]
    (axis,) = use.axes()
    target = axis + use.counting_indices[1] if 1 in use.counting_indices else None
    x_map = [*range(axis), target, *range(axis + index_rank, use.result.rank)]
    return [x_map, list(range(axis, axis + index_rank))]


def _take_constant_key(use: KernelUse) -> ConstantKey | None:
    """A single index is an integer, and its own axes are new ones."""
    x, indices = use.operands
    if use.attributes["axis"] is None:
        return None
    (axis,) = use.axes()
    if (index := index_expr.constant_index(indices, x.shape[axis])) is None:
        return None
    parts: ConstantKey = (index,)
    if isinstance(index, tuple) and len(index) == 1:
        parts = (*index, *[None] * indices.rank)
    return (*[slice(None)] * axis, *parts, *[slice(None)] * (x.rank - axis - 1))


define(
    "np.take",
    kind=KernelKind.GATHER,
    run=_take,
    prepare=_prepare_take,
    type_rule=tensor_rule(_take_shape, type_rules.require_integer_indices),
    arity=(2, 2),
    attributes={"axis": INT(None)},
    work=_take_work,
    symbolic_operands=slice(1),
    sweep=Sweep.GATHER,
    axis_map=_take_axis_map,
    constant_key=_take_constant_key,
    lowering=lowering.take,
    gradient=gradients.TAKE,
    examples=[example((4, 3), np.array([[0, -1]]), axis=0), example((4, 3), np.int32(7))],
)


def _along_axis_shape(x: Shape, indices: Shape, axis: int, broadcast: bool) -> Shape:
    """The shape that the indices select. Without `broadcast` it is their own, as in ONNX."""
    if len(x) != len(indices):
        raise RuleError(f"indices of shape {list(indices)} do not have the rank of {list(x)}")
    axis = type_rules.normalize_axis(axis, len(x))
    return type_rules.broadcast((*x[:axis], 1, *x[axis + 1 :]), indices) if broadcast else indices


def _key_along(x: Array, indices: Array, axis: int, broadcast: bool) -> tuple[Array, ...]:
    """The key that has `indices` for `axis`, and counts along every other axis."""
    rank = x.ndim
    if indices.ndim != rank or indices.dtype.kind == "b":
        # The indices are invalid. These two rules are called only to raise the error that says why.
        type_rules.require_integer_indices(x.dtype, indices.dtype)
        _along_axis_shape(x.shape, indices.shape, axis, broadcast)
    key = [
        np.arange(size).reshape((size,) + (1,) * (rank - 1 - dimension))
        for dimension, size in enumerate(x.shape if broadcast else indices.shape)
    ]
    key[axis] = index_expr.as_index_array(indices)
    return tuple(key)


def _take_along_axis_map(use: KernelUse) -> list[AxisMap]:
    """Every axis of both operands stays in place, except that `axis` of `x` is unmapped."""
    return [
        axis_maps.right_aligned(use.first_operand_rank, use.first_operand_rank, use.axes()),
        list(range(use.first_operand_rank)),
    ]


define(
    "np.take_along_axis",
    kind=KernelKind.GATHER,
    run=lambda x, indices, axis, broadcast: x[_key_along(x, indices, axis, broadcast)],
    type_rule=tensor_rule(_along_axis_shape, type_rules.require_integer_indices),
    arity=(2, 2),
    attributes={"axis": INT(-1), "broadcast": BOOL(True)},
    work=lambda operands, result, _: Work(result.size * _TAKE_ALONG_FLOPS, traffic(result, result)),
    axis_map=_take_along_axis_map,
    lowering=along_axis.take_along_axis,
    gradient=gradients.TAKE_ALONG,
    examples=[example((2, 3), _ROWS[:1]), example((4, 5), _ROWS, axis=0, broadcast=False)],
)


def _put_along(x: Array, indices: Array, values: Array, combine: str, **attributes: Any) -> Array:
    return write(np.array(x), _key_along(x, indices, **attributes), values, combine)


def _put_along_in_place(position: int, *types: TensorType, combine: str, **attributes: Any) -> Any:
    def run(x: Array, indices: Array, values: Array) -> Array:
        return write(
            x,
            _key_along(x, copy_if_overlapping(x, indices), **attributes),
            copy_if_overlapping(x, values),
            combine,
        )

    return None if position != 0 else run


def _put_shape(x: Shape, indices: Shape, values: Shape, combine: str, **attributes: Any) -> Shape:
    check_values_fit(values, _along_axis_shape(x, indices, **attributes))
    return x


def _put_dtype(x: DType, indices: DType, values: DType, combine: str, **attributes: Any) -> DType:
    return written_dtype(type_rules.require_integer_indices(x, indices), values, combine)


def _put_along_axis_map(use: KernelUse) -> list[AxisMap]:
    """Axes stay in place, except `axis` and any that the indices do not cover in full."""
    x, indices, values = use.operands
    unmapped_axes = use.axes()
    if not use.attributes["broadcast"]:
        # Indices that are shorter than the tensor write only to its first slices.
        sizes = enumerate(zip(x.shape, indices.shape, strict=True))
        unmapped_axes += [axis for axis, (size, index_size) in sizes if size != index_size]
    x_map = axis_maps.right_aligned(use.first_operand_rank, use.first_operand_rank, unmapped_axes)
    return [
        x_map,
        x_map,
        axis_maps.right_aligned(values.rank, use.first_operand_rank, unmapped_axes),
    ]


define(
    "np.put_along_axis",
    kind=KernelKind.SCATTER,
    run=_put_along,
    in_place=_put_along_in_place,
    type_rule=tensor_rule(_put_shape, _put_dtype),
    arity=(3, 3),
    attributes={"axis": INT(-1), "broadcast": BOOL(True), "combine": COMBINE},
    work=lambda operands, result, _: Work(
        operands[1].size * _PUT_ALONG_FLOPS, traffic(result, result)
    ),
    axis_map=_put_along_axis_map,
    lowering=along_axis.put_along_axis,
    gradient=gradients.put_along,
    examples=[
        example((2, 3), _ROWS, ()),
        example((4, 5), _ROWS, (2, 3), axis=0, broadcast=False, combine="max"),
    ],
)
