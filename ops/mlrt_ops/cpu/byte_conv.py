"""Emits dense convolutions of bytes into int32, as an implicit GEMM over an NHWC image.

The weights stay bytes, and go through the microkernel of `narrow_matmul`. That takes one matrix, so
a convolution with groups widens them to int16.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import same
from mlrt_ops.cpu import implicit_gemm, int16_sums, narrow_matmul, nhwc
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.narrow_matmul import I16, widen_to_int16
from mlrt_ops.lowering.emitter_protocol import ZeroPoints
from mlrt_ops.lowering.views import Sizes, View


def convolve(
    commands: CommandList,
    x: View,
    weights: View,
    window: Sequence[Axis],
    groups: int,
    shape: Sizes,
    zero_points: ZeroPoints,
) -> View:
    """Returns a channels-first view of the NHWC result, whose shape is `shape`."""
    x_zero, zero = zero_points
    is_constant = weights.is_constant and zero.is_constant
    if groups > 1 or not (is_constant and _is_uniform(x_zero, x) and _is_uniform(zero, weights)):
        return _convolve_int16(commands, x, weights, window, groups, shape, zero_points)
    weights, zero = nhwc.channels_last(weights), zero.broadcast(weights.shape)
    zero = zero.as_strided(zero.shape[:1], zero.strides[:1])
    x_zero = x_zero.as_strided((), ()) if same(x_zero.size, 1) else nhwc.channels_last(x_zero)
    kernel = narrow_matmul.choose_byte_microkernel(weights)
    image = _prepare_input(commands, nhwc.channels_last(x), x_zero, window, kernel.input_dtype)
    is_pointwise = math.prod(weights.shape[1:-1]) == 1 and all(axis.stride == 1 for axis in window)
    runs = () if is_pointwise else nhwc.window_reduction(image, window, x.shape[1]).run_offsets
    origins = nhwc.window_origins(image, window, shape)
    sums = narrow_matmul.byte_product(commands, kernel, origins, x_zero, weights, zero, runs)
    return nhwc.channels_first(sums)


def _is_uniform(zero_point: View, x: View) -> bool:
    """Whether a zero point varies along no axis of `x` but the first."""
    return all(same(size, 1) for size in zero_point.shape[1 - len(x.shape) :])


def _prepare_input(
    commands: CommandList, image: View, zero: View, window: Sequence[Axis], dtype: DType
) -> View:
    """`image` as the microkernel reads it, padded with its zero point. It is copied if need be."""
    margins = [(0, 0), *nhwc.window_margins(image, window), (0, 0)]
    has_margins = not all(same(size, 0) for margin in margins for size in margin)
    overread = image.shape[-1] % int16_sums.DEPTH != 0  # The weights there are zero.
    lacks_slack = overread and not image.buffer.is_temporary
    if image.dtype != dtype or has_margins or lacks_slack or image.has_strided_rows:
        shape = tuple(size + sum(margin) for size, margin in zip(image.shape, margins, strict=True))
        padded = View.new(dtype, shape)
        interior, borders = padded.split_margins(margins)
        narrow_matmul.convert_input(commands, image, zero, interior)
        for border in borders:
            if not same(border.size, 0):
                narrow_matmul.convert_input(commands, zero, zero, border)
        image = padded
    image.buffer.overread |= overread
    return image


def _convolve_int16(
    commands: CommandList,
    x: View,
    weights: View,
    window: Sequence[Axis],
    groups: int,
    shape: Sizes,
    zero_points: ZeroPoints,
) -> View:
    """Convolves with operands widened to int16, for the cases that byte kernels do not cover.

    The copy that pads the image also subtracts its zero point, so the padding is 0.
    """
    image, zero = nhwc.channels_last(x), nhwc.channels_last(zero_points.x.broadcast(x.shape))

    def write_int16(target: View) -> None:
        widen_to_int16(commands, image, zero, target)

    padded = nhwc.pad(commands, image, nhwc.window_margins(image, window), I16.type(0), write_int16)
    return implicit_gemm.convolve(
        commands, padded, weights, zero_points.weights, window, groups, shape
    )
