"""Images with their channels innermost (NHWC), as convolution and pooling read and write them.

In this layout, what a window covers of one line of the image is one run of memory. So the GEMM
microkernel can read windows in place, without the copy that im2col makes. Results stay in NHWC,
behind a transposed view, so a chain of layers never converts between layouts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import same
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.copy import copy
from mlrt_ops.cpu.gemm import ReductionAxis
from mlrt_ops.lowering.views import Margins, Sizes, View

_MAX_RUNS = 1 << 14  # Each run is in the command's encoding.


def channels_last(x: View) -> View:
    return x.transpose([0, *range(2, len(x.shape)), 1])


def channels_first(x: View) -> View:
    return x.transpose([0, -1, *range(1, len(x.shape) - 1)])


def new_image(dtype: DType, shape: Sizes) -> View:
    """A new NHWC image. `shape` has the channels first, and the view has them last."""
    return View.new(dtype, (shape[0], *shape[2:], shape[1]))


def window_margins(image: View, window: Sequence[Axis]) -> Margins:
    """The padding of each spatial axis that keeps every window in bounds."""
    return list(map(Axis.margins, window, image.shape[1:-1]))


def pad(
    commands: CommandList,
    image: View,
    margins: Margins,
    fill: Any,
    write_interior: Callable[[View], object] | None = None,
) -> View:
    """A dense copy of `image`, with spatial margins of the NumPy scalar `fill`, and of its dtype.

    `write_interior(target)`, if given, replaces the plain copy, and so can convert the pixels.
    """
    margins = [(0, 0), *margins, (0, 0)]
    shape = tuple(size + sum(margin) for size, margin in zip(image.shape, margins, strict=True))
    padded, fill_view = View.new(fill.dtype, shape), View.of(fill)
    interior, borders = padded.split_margins(margins)
    if write_interior is None:
        copy(commands, image, interior)
    else:
        write_interior(interior)
    for border in borders:
        copy(commands, fill_view, border)
    return padded


def prepare_input(commands: CommandList, image: View, window: Sequence[Axis]) -> View:
    """`image` with contiguous channels, and zeros for the padding. It is copied only if need be."""
    return with_margins(commands, image, window_margins(image, window))


def with_margins(commands: CommandList, image: View, margins: Margins) -> View:
    """`prepare_input` for given margins."""
    if image.has_strided_rows or not all(same(size, 0) for margin in margins for size in margin):
        return pad(commands, image, margins, image.dtype.type(0))
    return image


def window_origins(image: View, window: Sequence[Axis], shape: Sizes) -> View:
    """The first pixel of each window, for a result whose channels-first shape is `shape`."""
    batch_stride, *pixel_strides, channel_stride = image.strides
    strides = (axis.stride * stride for axis, stride in zip(window, pixel_strides, strict=True))
    return image.as_strided(
        (shape[0], *shape[2:], image.shape[-1]), (batch_stride, *strides, channel_stride)
    )


def window_reduction(image: View, window: Sequence[Axis], channels: int) -> ReductionAxis:
    """The reduction axis that covers one window, in runs that are as long as possible.

    Each tap adds `channels` elements.
    """
    tap_axes = [  # As (size, stride).
        (axis.taps, axis.dilation * stride)
        for axis, stride in zip(window, image.strides[1:], strict=False)
        if axis.taps > 1
    ]
    length, stride = channels, image.dtype.itemsize
    while tap_axes and same(tap_axes[-1][1], length * stride):
        length *= tap_axes.pop()[0]
    if math.prod(taps for taps, _ in tap_axes) > _MAX_RUNS:
        raise Unsupported(f"its window has over {_MAX_RUNS} separate runs of memory")
    offsets = ([tap * step for tap in range(taps)] for taps, step in tap_axes)
    return ReductionAxis(list(map(sum, itertools.product(*offsets))), length, stride)
