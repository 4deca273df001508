"""Lowering rules for convolutions. They resolve the window's attributes into its geometry."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import F32, I32, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.sliding_window import axes_of, transposed_axes
from mlrt_ops.lowering.emitter_protocol import Emitter, ZeroPoints
from mlrt_ops.lowering.overlap_add import overlap_add
from mlrt_ops.lowering.views import Sizes, View


def conv(
    emitter: Emitter, shape: Sizes, x: View, weights: View, groups: int, **attributes: Any
) -> View:
    window = axes_of(x.shape, weights.shape[2:], **attributes)
    return emitter.conv(x, weights, window, groups, shape)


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
    if x.dtype == F32 and not weights.is_constant:
        # A zero of the padding would turn an infinite weight into NaN, so NumPy gets those. The
        # copy has the channels innermost, as a depthwise convolution reads them.
        order = [*range(1, len(shape)), 0] if groups == x.shape[1] else weights.order
        weights = emitter.elementwise_into(_finite, View.new(F32, weights.shape, order), weights)
    elif x.dtype != F32 or not np.isfinite(weights.value).all():
        return emitter.conv_transpose(x, weights, window, crops, groups, shape)
    if groups == x.shape[1] == shape[1] > 1:
        return overlap_add(emitter, Expr.__mul__, weights.index(1, 0), [x], window, crops, shape)
    return emitter.conv_transpose(x, weights, window, crops, groups, shape)


def _finite(x: Expr) -> Expr:
    return x.provided(abs(x) < math.inf)
