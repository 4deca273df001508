"""Lowering rules for convolutions. They resolve the window's attributes into its geometry."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import F32, I32, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.sliding_window import axes_of, transposed_axes
from mlrt_ops.core.symbolic import nominal
from mlrt_ops.lowering import repeats
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter, ZeroPoints
from mlrt_ops.lowering.overlap_add import channels_last_order, overlap_add
from mlrt_ops.lowering.views import Sizes, View

_MAX_DEPTH_MULTIPLIER = 4
_MIN_TRANSPOSED_WEIGHTS = 1 << 13  # Fewer are packed quickly from any order.


def conv(
    emitter: Emitter, shape: Sizes, x: View, weights: View, groups: int, **attributes: Any
) -> View:
    window = axes_of(x.shape, weights.shape[2:], **attributes)
    if x.dtype == F32 and has_depth_multiplier(x.shape[1], shape[1], groups):
        x, groups = repeat_channels(emitter, x, shape[1]), shape[1]
    return emitter.conv(x, _transposed(emitter, weights, 1), window, groups, shape)


def has_depth_multiplier(channels: int, filters: int, groups: int) -> bool:
    """Whether each channel has a few filters of its own: too few to fill a GEMM's vectors."""
    return groups > 1 and groups == channels and groups < filters <= groups * _MAX_DEPTH_MULTIPLIER


def repeat_channels(emitter: Emitter, x: View, channels: int) -> View:
    """Repeats each channel to make this many, so that a convolution of them is depthwise."""
    shape = (x.shape[0], channels, *x.shape[2:])
    result, count = (
        View.new(x.dtype, shape, channels_last_order(len(shape))),
        channels // x.shape[1],
    )
    for start in range(count):
        emitter.copy(x, result.narrow(1, start, x.shape[1], count))
    return result


def _transposed(emitter: Emitter, weights: View, count: int) -> View:
    """Large variable weights, with their first `count` axes moved innermost in memory.

    A back end packs them in that order. As the transpose of a matrix, the move goes block by block.
    """
    is_large = nominal(weights.size) >= _MIN_TRANSPOSED_WEIGHTS
    has_taps = nominal(math.prod(weights.shape[2:])) > 1
    if weights.is_known or not (is_large and has_taps and weights.is_contiguous):
        return weights
    order = [*range(count, len(weights.shape)), *range(count)]
    result = View.new(weights.dtype, weights.shape, order)
    matrix = math.prod(weights.shape[:count]), math.prod(weights.shape[count:])
    emitter.copy(reshape(emitter, matrix, weights), reshape(emitter, matrix, result))
    return result


def conv_integer(
    emitter: Emitter,
    shape: Sizes,
    x: View,
    weights: View,
    x_zero: View,
    weights_zero: View,
    groups: int,
    dtype: DType,
    **attributes: Any,
) -> View:
    if dtype != I32:
        raise Unsupported(f"native integer convolution sums in int32, not {dtype}")
    window = axes_of(x.shape, weights.shape[2:], **attributes)
    return emitter.conv(x, weights, window, groups, shape, ZeroPoints(x_zero, weights_zero))


def conv_transpose(
    emitter: Emitter, shape: Sizes, x: View, weights: View, groups: int, **attributes: Any
) -> View:
    window, crops, _ = transposed_axes(x.shape, weights.shape[2:], **attributes)
    if x.dtype != F32 or (weights.is_constant and not np.isfinite(weights.value).all()):
        return emitter.conv_transpose(x, weights, window, crops, groups, shape)
    if not weights.is_constant:
        # A zero of the padding would turn an infinite weight into NaN, so NumPy gets those.
        weights = _transposed(emitter, weights, 2)
        checked = View.new(F32, weights.shape, [*range(2, len(shape)), 0, 1])
        weights = emitter.elementwise_into(_finite, checked, weights)
    is_depthwise = groups > 1 and groups == x.shape[1] == shape[1]
    if not (is_depthwise or has_depth_multiplier(shape[1], x.shape[1], groups)):
        return emitter.conv_transpose(x, weights, window, crops, groups, shape)
    planes = (*x.shape[:2], *shape[2:])
    spread = overlap_add(emitter, Expr.__mul__, weights.index(1, 0), [x], window, crops, planes)
    if is_depthwise:
        return spread
    return emitter.reduce("sum", repeats.split_axis(spread, 1, groups, x.shape[1] // groups), [2])


def _finite(x: Expr) -> Expr:
    return x.provided(abs(x) < math.inf)
