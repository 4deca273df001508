"""Views that reshape, transpose or broadcast a tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, type_rules
from mlrt_ops.core.attributes import BOOL, INTS, SIZES
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import free
from mlrt_ops.gradients import layout as gradients
from mlrt_ops.lowering import data_movement as lowering


def _reshape(x: Array, shape: tuple[int, ...], copy_zeros: bool) -> Array:
    if shape and min(shape) < 1:  # NumPy would take any negative size as -1.
        shape = _reshape_shape(x.shape, shape, copy_zeros)  # type: ignore[assignment]
    return x.reshape(shape)


def _requested_sizes(x: Shape, shape: Shape, copy_zeros: bool) -> list[Dim]:
    """`shape` with zeros copied from `x`, and UNKNOWN for a symbol that could be -1 or such a 0."""
    # A symbol that turns out to be 0 would copy a size, unless that could only fail.
    has_one_unknown = sum(not (isinstance(dim, int) and dim > 0) for dim in shape) == 1
    zero_is_literal = not copy_zeros or (
        has_one_unknown and dims.same(dims.product(x), dims.product(shape))
    )
    sizes: list[Dim] = []
    for index, dim in enumerate(shape):
        if isinstance(dim, int):
            sizes.append(x[index] if copy_zeros and dim == 0 else dim)
        elif dims.is_nonnegative(dim) and (zero_is_literal or x[index : index + 1] == (dim,)):
            sizes.append(dim)
        else:
            sizes.append(UNKNOWN)
    return sizes


def _reshape_shape(x: Shape, shape: Shape, copy_zeros: bool) -> Shape:
    """The shape rule of `np.reshape`.

    One size may be -1, and is then inferred. With `copy_zeros`, 0 copies a size, as in ONNX.
    """
    problem = f"cannot reshape {list(x)} to {list(shape)}"
    if shape.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in shape):
        raise RuleError(f"{problem}: only one size may be negative, and it must be -1")
    if copy_zeros and 0 in shape[len(x) :]:
        raise RuleError(f"{problem}: a 0 has no dimension to copy")
    size, result = dims.product(x), _requested_sizes(x, shape, copy_zeros)
    if -1 in result:
        others = dims.product(dim for dim in result if dim != -1)
        missing = dims.exact_quotient(size, others)
        if missing is UNKNOWN and isinstance(size, int) and isinstance(others, int):
            raise RuleError(f"{problem}: {size} elements do not divide by {others}")
        result[result.index(-1)] = missing
    elif dims.differ(size, dims.product(result)):
        raise RuleError(f"{problem}: {size} elements are not {dims.product(result)}")
    return tuple(result)


def _prepare_reshape(x: TensorType, shape: Shape, copy_zeros: bool) -> Callable[..., Any] | None:
    return None if 0 in shape else operator.methodcaller("reshape", shape)


def _prepare_expand_dims(x: TensorType, axis: Shape) -> Callable[..., Any]:
    rank = x.rank + len(axis)
    new_axes = type_rules.normalize_axes(axis, rank) or ()
    return operator.itemgetter(
        (*(None if index in new_axes else slice(None) for index in range(rank)), ...)
    )


RESHAPE = define(
    "np.reshape",
    kind=KernelKind.VIEW,
    run=_reshape,
    prepare=_prepare_reshape,
    identity_operand=lambda x, *shape: None if shape else 0,
    type_rule=tensor_rule(_reshape_shape),
    attributes={"shape": SIZES, "copy_zeros": BOOL(False)},
    work=free,
    aliases=True,
    symbolic_operands=slice(1),
    reshapes=True,
    copies_elements=True,
    size_attribute="shape",
    lowering=lowering.reshape,
    gradient=gradients.RESHAPE,
    examples=[
        example((2, 6), shape=[3, -1]),
        example((2, 6), np.array([0, 2, 3]), copy_zeros=True),
    ],
)


def _transpose_shape(x: Shape, axes: tuple[int, ...] | None) -> Shape:
    if axes is None:
        return x[::-1]
    if len(axes) != len(x):
        raise RuleError(f"axes {list(axes)} are not a permutation of {len(x)} dimensions")
    return tuple(x[axis] for axis in type_rules.normalize_axes(axes, len(x)) or ())


def _transpose_axis_map(use: KernelUse) -> list[AxisMap]:
    """Each axis maps to its position in the permutation."""
    order = (
        list(range(use.first_operand_rank))[::-1]
        if use.attributes["axes"] is None
        else use.axes("axes")
    )
    return [[order.index(axis) for axis in range(use.first_operand_rank)]]


TRANSPOSE = define(
    "np.transpose",
    kind=KernelKind.VIEW,
    run=lambda x, axes: x.transpose(axes),
    prepare=lambda x, axes: operator.methodcaller("transpose", axes),
    type_rule=tensor_rule(_transpose_shape),
    attributes={"axes": INTS(None)},
    work=free,
    aliases=True,
    symbolic_operands=slice(1),
    axis_map=_transpose_axis_map,
    copies_elements=True,
    lowering=lowering.transpose,
    gradient=gradients.TRANSPOSE,
    examples=[example((2, 3)), example((2, 3, 4), axes=[1, -1, 0])],
)


def _expand_dims_shape(x: Shape, axis: Shape) -> Shape:
    rank = len(x) + len(axis)
    axes = type_rules.normalize_axes(axis, rank)
    if axes is None:
        return (UNKNOWN,) * rank
    rest = iter(x)
    return tuple(1 if index in axes else next(rest) for index in range(rank))


define(
    "np.expand_dims",
    kind=KernelKind.VIEW,
    run=lambda x, axis: x.reshape(_expand_dims_shape(x.shape, axis)),
    prepare=_prepare_expand_dims,
    type_rule=tensor_rule(_expand_dims_shape),
    attributes={"axis": SIZES},
    work=free,
    aliases=True,
    symbolic_operands=slice(1),
    reshapes=True,
    copies_elements=True,
    lowering=lowering.reshape,
    gradient=gradients.RESHAPE,
    examples=[example((2, 3), axis=[-1, 0])],
)


def _squeeze_shape(x: Shape, axis: Shape | None) -> Shape | None:
    if axis is None:
        return None if dims.static_size(x) is None else tuple(dim for dim in x if dim != 1)
    axes = type_rules.normalize_axes(axis, len(x))
    if axes is None:
        return (UNKNOWN,) * (len(x) - len(axis))
    if any(dims.differ(x[index], 1) for index in axes):
        raise RuleError(f"cannot squeeze axes {axes} of shape {list(x)}: their sizes must be 1")
    return tuple(dim for index, dim in enumerate(x) if index not in axes)


define(
    "np.squeeze",
    kind=KernelKind.VIEW,
    run=lambda x, axis: x.squeeze(axis),
    type_rule=tensor_rule(_squeeze_shape),
    attributes={"axis": SIZES(None)},
    work=free,
    aliases=True,
    symbolic_operands=slice(1),
    reshapes=True,
    copies_elements=True,
    lowering=lowering.reshape,
    gradient=gradients.RESHAPE,
    examples=[example((1, 3, 1)), example((1, 3, 1), axis=-1)],
)


def _broadcast_to_shape(x: Shape, shape: Shape) -> Shape:
    broadcast = type_rules.broadcast(x, shape)
    if len(broadcast) > len(shape) or any(map(dims.differ, broadcast, shape)):
        raise RuleError(f"cannot broadcast shape {list(x)} to {list(shape)}")
    return shape


define(
    "np.broadcast_to",
    kind=KernelKind.VIEW,
    run=np.broadcast_to,
    identity_operand=lambda x, *shape: None if shape else 0,
    type_rule=tensor_rule(_broadcast_to_shape),
    attributes={"shape": SIZES},
    work=free,
    aliases=True,
    axis_map=axis_maps.elementwise,
    replicates=True,
    copies_elements=True,
    size_attribute="shape",
    lowering=lowering.broadcast,
    gradient=gradients.BROADCAST,
    examples=[example((3, 1), shape=[2, 3, 4])],
)


def _expand(x: Array, shape: tuple[int, ...]) -> Array:
    broadcast = np.broadcast_shapes(x.shape, shape)
    return x if broadcast == x.shape else np.broadcast_to(x, broadcast)


define(
    "nn.expand",  # Unlike in `np.broadcast_to`, the shape may have 1 where the tensor has more.
    kind=KernelKind.VIEW,
    run=_expand,
    type_rule=tensor_rule(lambda x, shape: type_rules.broadcast(x, shape)),
    attributes={"shape": SIZES},
    work=free,
    aliases=True,
    axis_map=axis_maps.elementwise,
    replicates=True,
    copies_elements=True,
    size_attribute="shape",
    lowering=lowering.broadcast,
    gradient=gradients.BROADCAST,
    examples=[example((3, 1), shape=[2, 1, 4])],
)
