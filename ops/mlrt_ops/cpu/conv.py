"""Emits convolutions over NHWC images: depthwise, by Winograd's method, or as an implicit GEMM.

Every `shape` here is the result's, with channels first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlrt_ops.core.dtypes import F32
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.cpu import byte_conv, depthwise, implicit_gemm, nhwc, winograd
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.matmul import require_bytes
from mlrt_ops.lowering.emitter_protocol import ZeroPoints
from mlrt_ops.lowering.views import Sizes, View


def float_conv(
    commands: CommandList, x: View, weights: View, window: Sequence[Axis], groups: int, shape: Sizes
) -> View:
    """Emits a float32 convolution, by whichever method suits its groups and its window."""
    if x.dtype != F32:
        raise Unsupported(f"native convolution has no {x.dtype} microkernel")
    if _is_depthwise(x, groups, shape):
        return depthwise.convolve(commands, x, weights, window, shape)
    image = nhwc.channels_last(x)
    if groups == 1 and winograd.is_profitable(weights, window, shape):
        return nhwc.channels_first(winograd.convolve(commands, image, weights, window, shape))
    image = nhwc.prepare_input(commands, image, window)
    return implicit_gemm.convolve(commands, image, weights, None, window, groups, shape)


def integer_conv(
    commands: CommandList,
    x: View,
    weights: View,
    window: Sequence[Axis],
    groups: int,
    shape: Sizes,
    zero_points: ZeroPoints,
) -> View:
    """Emits a convolution of bytes into int32."""
    require_bytes(x, weights)
    if _is_depthwise(x, groups, shape) and math.prod(weights.shape[2:]) <= depthwise.MAX_EXACT_TAPS:
        return depthwise.convolve_bytes(commands, x, weights, window, shape, zero_points)
    return byte_conv.convolve(commands, x, weights, window, groups, shape, zero_points)


def _is_depthwise(x: View, groups: int, shape: Sizes) -> bool:
    return groups == shape[1] == x.shape[1] > 1
