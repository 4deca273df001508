"""Emits a convolution of a padded NHWC image as a GEMM that reads each window where it lies.

Each pixel of the result is a row, each filter is a column, and the reduction axis runs over the
window's taps and channels. With a zero point for the weights, the image is int16.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlrt_ops.core.dtypes import F32, I32
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.cpu import gemm, nhwc, packing
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.microkernels import GemmMode
from mlrt_ops.lowering.views import Sizes, View


def convolve(
    commands: CommandList,
    image: View,
    weights: View,
    weights_zero: View | None,
    window: Sequence[Axis],
    groups: int,
    shape: Sizes,
) -> View:
    """Returns a channels-first view of a new NHWC image, whose shape is `shape`."""
    filters = shape[1] // groups

    def to_gemm_layout(x: View) -> View:
        x = x.broadcast(weights.shape)
        x = x.as_strided((groups, filters, *x.shape[1:]), (x.strides[0] * filters, *x.strides))
        return x.transpose([0, *range(3, len(x.shape)), 2, 1])

    result = nhwc.channels_first(nhwc.new_image(F32 if weights_zero is None else I32, shape))
    zero = None if weights_zero is None else to_gemm_layout(weights_zero)
    convolve_into(commands, image, to_gemm_layout(weights), zero, window, result)
    return result


def convolve_into(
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
    gemm.emit(commands, microkernel, a, k, panels, c, takes_epilogue=weights_zero is None)


def _split_groups(image: View, groups: int) -> View:
    """An NHWC image as (groups, batch, spatial axes..., channels of a group)."""
    channels = image.shape[-1] // groups
    shape = (groups, *image.shape[:-1], channels)
    return image.as_strided(shape, (channels * image.dtype.itemsize, *image.strides))
