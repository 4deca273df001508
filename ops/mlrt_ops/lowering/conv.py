"""Lowering rules for convolutions. They resolve the window's attributes into its geometry."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core.dtypes import I32, DType
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import axes_of, transposed_axes
from mlrt_ops.lowering.emitter_protocol import Emitter, ZeroPoints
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
    return emitter.conv_transpose(x, weights, window, crops, groups, shape)
