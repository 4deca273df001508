"""Emits convolutions over NHWC images: depthwise, by Winograd's method, or as an implicit GEMM.

In the GEMM, each pixel of the result is a row, each filter is a column, and the reduction axis
runs over the window's taps and channels. Every `shape` here is the result's, with channels first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlrt_ops.core.dtypes import F32, I32
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.cpu import byte_conv, depthwise, gemm, nhwc, packing, winograd
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.matmul import require_bytes
from mlrt_ops.cpu.microkernels import GemmMode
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
    return _grouped(commands, image, weights, None, window, groups, shape)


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


def _grouped(
    commands: CommandList,
    image: View,
    weights: View,
    weights_zero: View | None,
    window: Sequence[Axis],
    groups: int,
    shape: Sizes,
) -> View:
    """Convolves a padded NHWC image into a new one, with any number of groups."""
    filters = shape[1] // groups

    def to_gemm_layout(x: View) -> View:
        x = x.broadcast(weights.shape)
        x = x.as_strided((groups, filters, *x.shape[1:]), (x.strides[0] * filters, *x.strides))
        return x.transpose([0, *range(3, len(x.shape)), 2, 1])

    result = nhwc.channels_first(nhwc.new_image(F32 if weights_zero is None else I32, shape))
    zero = None if weights_zero is None else to_gemm_layout(weights_zero)
    implicit_gemm(commands, image, to_gemm_layout(weights), zero, window, result)
    return result


def implicit_gemm(
    commands: CommandList,
    image: View,
    weights: View,
    weights_zero: View | None,
    window: Sequence[Axis],
    target: View,
) -> None:
    """Convolves a padded NHWC image into `target`, a channels-first view of an NHWC buffer.

    `weights` is (groups, taps..., channels of a group, filters of a group).
    """
    groups, *_, channels, filters = weights.shape
    k = nhwc.window_reduction(image, window, channels)
    mode: GemmMode = "gemv" if filters <= gemm.MAX_GEMV_COLUMNS else "gemm"
    if weights_zero is not None:
        mode, k = "int16_gemm", k.in_int16_pairs()
    microkernel = gemm.choose_microkernel(mode, filters)
    a = _split_groups(nhwc.window_origins(image, window, target.shape), groups)
    c = _split_groups(nhwc.channels_last(target), groups)
    panels = packing.pack(commands, weights, weights_zero, 1, k, microkernel)
    gemm.emit(commands, microkernel, a, k, panels, c, takes_epilogue=True)


def _split_groups(image: View, groups: int) -> View:
    """An NHWC image as (groups, batch, spatial axes..., channels of a group)."""
    channels = image.shape[-1] // groups
    shape = (groups, *image.shape[:-1], channels)
    return image.as_strided(shape, (channels * image.dtype.itemsize, *image.strides))
