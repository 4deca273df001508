"""The parts of the gradients of convolution and max pooling that no other kernel computes well."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INTS, Attributes, at_least
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.sliding_window import WINDOW, Axis, axes_of, window_viewer
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import conv as conv_gradients
from mlrt_ops.gradients import pooling as pooling_gradients
from mlrt_ops.kernels.matmul import matmul
from mlrt_ops.kernels.pooling import max_pool_indices
from mlrt_ops.lowering import window_gradients as lowering

_PATCH_ELEMENTS = 1 << 20  # About this much of the input is unfolded at a time.
_TAP_FLOPS = 130  # For the cost rule: finding a maximum's position, for each tap.


def _require_windows(g: Shape, x: Shape, axes: Sequence[Axis], channels: Any) -> None:
    """Raises unless `g` has an element for each window of `x`, in this many channels."""
    expected = (x[0], channels, *map(Axis.count, axes, x[2:]))
    if len(g) != len(x) or any(map(dims.differ, g, expected)):
        raise RuleError(f"a cotangent of shape {list(g)} does not fit the windows of {list(x)}")


def _weights_shape(g: Shape, x: Shape, block: Sequence[int], groups: int, **window: Any) -> Shape:
    _require_windows(g, x, axes_of(x, block, **window), dims.UNKNOWN)
    if any(isinstance(size, int) and size % groups for size in (g[1], x[1])):
        raise RuleError(f"{x[1]} channels and {g[1]} filters do not divide into {groups} groups")
    return (g[1], dims.exact_quotient(x[1], groups), *block)


def _weights_gradient(
    g: Array, x: Array, block: Sequence[int], groups: int, **window: Any
) -> Array:
    """Multiplies `g` by the im2col patches of `x`, a few images at a time."""
    shape: Any = _weights_shape(g.shape, x.shape, block, groups, **window)
    dtype = type_rules.require_one_float(g.dtype, x.dtype)
    filters, depth, pixels = shape[0] // groups, math.prod(shape[1:]), math.prod(g.shape[2:])
    total = dtypes.widen(np.zeros((groups, filters, depth), dtype))
    axes = axes_of(x.shape, block, **window)
    step = max(1, _PATCH_ELEMENTS // max(1, groups * depth * pixels))
    for start in range(0, len(x) if total.size and pixels else 0, step):
        images, rows = (dtypes.widen(array[start : start + step]) for array in (x, g))
        patches = np.moveaxis(window_viewer(images, axes, 0)(images), 0, x.ndim - 1)
        rows = rows.swapaxes(0, 1).reshape(groups, filters, -1)
        total += matmul(rows, patches.reshape(groups, depth, -1).swapaxes(1, 2))
    return total.reshape(shape).astype(dtype, copy=False)


def _weights_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    g = operands[0]
    multiplies = g.size * dims.product(result.shape[1:])
    unfolded = result.shape[1] * attributes["groups"] * math.prod(attributes["block"])
    moved = unfolded * g.shape[0] * dims.product(g.shape[2:]) * result.dtype.itemsize
    return Work(2 * multiplies, traffic(*operands, result) + moved, "matrix")


define(
    # The cotangent of the weights of `nn.conv(x, weights)`, from `g` and `x`. `block` has the taps.
    "nn.conv_weights_gradient",
    kind=KernelKind.WINDOW,
    run=_weights_gradient,
    type_rule=tensor_rule(_weights_shape, type_rules.require_one_float),
    arity=(2, 2),
    attributes={"block": INTS, **WINDOW, "groups": at_least(1, default=1)},
    work=_weights_work,
    lowering=lowering.conv_weights_gradient,
    gradient=conv_gradients.conv_weights_gradient,
    examples=[
        example(
            (2, 6, 3, 7), (2, 4, 7, 6), block=[3, 2], groups=2, strides=[2, 1], pads=[1, 0, 0, 2]
        ),
        example((3, 2, 9), (3, 2, 9), block=[3], groups=2, dilations=[2], padding="same_lower"),
    ],
)


def _pooled_shape(g: Shape, x: Shape, **window: Any) -> Shape:
    axes = axes_of(x, **window)
    _require_windows(g, x, axes, x[1])
    return x


def _max_pool_gradient(g: Array, x: Array, **window: Any) -> Array:
    _pooled_shape(g.shape, x.shape, **window)
    dtype = type_rules.require_one_float(g.dtype, x.dtype)
    # A window that is all padding has the index -1, and so adds to an element that is dropped.
    total = dtypes.widen(np.zeros(x.size + 1, dtype))
    indices = max_pool_indices(x, column_major=False, **window)
    np.add.at(total, indices.ravel(), dtypes.widen(g).ravel())
    return total[:-1].reshape(x.shape).astype(dtype, copy=False)


def _pool_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    taps = operands[0].size * math.prod(attributes["window"])
    return Work(taps * _TAP_FLOPS, traffic(*operands, result))


def _pool_axis_map(use: KernelUse) -> list[AxisMap]:
    return [axis_maps.leading(use.first_operand_rank, 2)] * 2  # The batch and the channels.


define(
    # The cotangent of `x` in `nn.max_pool(x)`, from `g` and `x`. A window's first maximum gets all.
    "nn.max_pool_gradient",
    kind=KernelKind.WINDOW,
    run=_max_pool_gradient,
    type_rule=tensor_rule(_pooled_shape, type_rules.require_one_float),
    arity=(2, 2),
    attributes={"window": INTS, **WINDOW, "ceil_mode": BOOL(False)},
    work=_pool_work,
    axis_map=_pool_axis_map,
    lowering=lowering.max_pool_gradient,
    gradient=pooling_gradients.MAX_POOL_GRADIENT,
    examples=[
        example((2, 3, 4, 3), (2, 3, 7, 6), window=[2, 3], strides=[2, 2], ceil_mode=True),
        example((2, 3, 8), (2, 3, 9), window=[3], dilations=[2], pads=[1, 2]),
    ],
)
