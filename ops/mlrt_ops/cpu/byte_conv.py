"""Emits dense convolutions of bytes into int32, as an implicit GEMM over an NHWC image."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt_ops.core.dtypes import I32
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.cpu import gemm, nhwc, packing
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
    """The copy that pads the image also subtracts its zero point, so the padding is 0."""
    image, zero = nhwc.channels_last(x), nhwc.channels_last(zero_points.x.broadcast(x.shape))
    filters = shape[1] // groups

    def write_int16(target: View) -> None:
        widen_to_int16(commands, image, zero, target)

    def to_gemm_layout(x: View) -> View:
        x = x.broadcast(weights.shape)
        x = x.as_strided((groups, filters, *x.shape[1:]), (x.strides[0] * filters, *x.strides))
        return x.transpose([0, *range(3, len(x.shape)), 2, 1])

    padded = nhwc.pad(commands, image, nhwc.window_margins(image, window), I16.type(0), write_int16)
    k = nhwc.window_reduction(padded, window, weights.shape[1]).in_int16_pairs()
    microkernel, result = gemm.choose_microkernel("int16_gemm", filters), nhwc.new_image(I32, shape)
    a = _split_groups(nhwc.window_origins(padded, window, shape), groups)
    b, b_zero = to_gemm_layout(weights), to_gemm_layout(zero_points.weights)
    panels = packing.pack(commands, b, b_zero, 1, k, microkernel)
    gemm.emit(commands, microkernel, a, k, panels, _split_groups(result, groups))
    return nhwc.channels_first(result)


def _split_groups(image: View, groups: int) -> View:
    """An NHWC image as (groups, batch, spatial axes..., channels of a group)."""
    channels = image.shape[-1] // groups
    shape = (groups, *image.shape[:-1], channels)
    return image.as_strided(shape, (channels * image.dtype.itemsize, *image.strides))
