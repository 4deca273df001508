"""Emits the gradient of a convolution's weights, as a GEMM whose reduction axis is the pixels.

Each tap of each channel is a row, which reads the padded NHWC input in place, a pixel at a step.
Each filter is a column, and B is the cotangent. The batch is cut into *chunks* of images whose
results are summed afterwards. So a chunk's operands stay in cache, threads have work to share even
if the weights are few, and no running sum gets long.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import pin, same
from mlrt_ops.cpu import gemm, nhwc, packing, reduction
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.copy import contiguous, reshape
from mlrt_ops.cpu.microkernels import GemmKernel
from mlrt_ops.lowering.views import View, coalesce_axes

_CHUNK_PIXELS = 1024  # With this many, summing the chunks' results costs little beside the GEMM.
_MAX_PARTIAL_BYTES = 16 << 20  # For the results of all chunks.
_MAX_RUNS = 1 << 14  # Each run is in the command's encoding.
_MIN_ROWS_TO_PACK = 128  # Fewer rows do not repay a copy of B.


def weights_gradient(
    commands: CommandList, g: View, x: View, window: Sequence[Axis], groups: int
) -> View:
    """Returns a view that is (filters, channels / groups, taps...)."""
    if x.dtype != F32:
        raise Unsupported(f"native convolution has no {x.dtype} microkernel")
    # The reduction axis has a run for each line of each image, so a plan is for one number of them.
    g = g.as_strided(list(map(pin, g.shape)), g.strides)
    (batch, filters), channels = g.shape[:2], pin(x.shape[1])
    is_depthwise = groups == filters == channels > 1
    microkernel = _choose_microkernel(is_depthwise, filters // (1 if is_depthwise else groups))
    image = _padded(commands, x, window, is_depthwise and channels % microkernel.panel_width != 0)
    origins = nhwc.window_origins(image, window, g.shape)
    cotangent = contiguous(commands, nhwc.channels_last(g))

    taps = tuple(axis.taps for axis in window)
    tap_strides = [
        axis.dilation * step for axis, step in zip(window, image.strides[1:], strict=False)
    ]
    # A depthwise convolution is one matrix, whose columns each read their own channel.
    matrices, depth = (1, 1) if is_depthwise else (groups, channels // groups)
    row_shape = (matrices, *taps, depth, filters // matrices)
    row_strides = (depth * F32.itemsize, *tap_strides, F32.itemsize, F32.itemsize)
    size = _images_per_chunk(batch, math.prod(g.shape[2:]), math.prod(row_shape))
    partials = View.new(F32, (ceil_div(batch, size), *row_shape))
    whole, rest = divmod(batch, size)
    for first, chunks, images in [(0, whole, size), (whole, 1, rest)][: 2 if rest else 1]:
        pixels = origins.narrow(0, first * size, images)
        a = pixels.as_strided((chunks, *row_shape), (pixels.strides[0] * size, *row_strides))
        b = cotangent.narrow(0, first * size, chunks * images)
        _multiply(
            commands, microkernel, a, _along_pixels(pixels), b, partials.narrow(0, first, chunks)
        )
    total = (
        reduction.reduce(commands, "sum", partials, [0]) if batch > size else partials.index(0, 0)
    )
    return reshape(commands, _filters_first(commands, total), (filters, channels // groups, *taps))


def _filters_first(commands: CommandList, x: View) -> View:
    """From (matrices, taps..., channels, filters) to (matrices, filters, the rest) in C order.

    The weights are usually in that order. Whole rows move first, and then blocks are transposed.
    """
    matrices, *taps, channels, filters = x.shape
    by_channel = x.transpose([0, -2, *range(1, 1 + len(taps)), -1])
    rows = reshape(commands, by_channel, (matrices, channels * math.prod(taps), filters))
    return contiguous(commands, rows.transpose([0, 2, 1]))


def _choose_microkernel(is_depthwise: bool, columns: int) -> GemmKernel:
    if is_depthwise:
        return gemm.choose_microkernel("depthwise", columns)
    return attrs.evolve(gemm.choose_microkernel("gemm", columns), strided_a=True)


def _padded(commands: CommandList, x: View, window: Sequence[Axis], overread: bool) -> View:
    """`x` as an NHWC image with zeros for the padding. With `overread`, slack follows its end."""
    image = nhwc.channels_last(x)
    margins = nhwc.window_margins(image, window)
    has_margins = not all(same(size, 0) for margin in margins for size in margin)
    if has_margins or image.has_strided_rows or (overread and not image.buffer.is_temporary):
        image = nhwc.pad(commands, image, margins, F32.type(0))
    image.buffer.overread |= overread
    return image


def _images_per_chunk(batch: int, pixels: int, weights: int) -> int:
    most_chunks = min(batch * pixels // _CHUNK_PIXELS, _MAX_PARTIAL_BYTES // (4 * weights))
    return ceil_div(batch, max(1, most_chunks))


def _along_pixels(images: View) -> gemm.ReductionAxis:
    """The reduction axis that visits every pixel of some NHWC images."""
    *outer, (length, stride) = coalesce_axes(images.shape[:-1], images.strides[:-1]) or [(1, 0)]
    if math.prod(size for size, _ in outer) > _MAX_RUNS:
        raise Unsupported(f"its images have over {_MAX_RUNS} lines")
    offsets = ([index * step for index in range(size)] for size, step in outer)
    return gemm.ReductionAxis(list(map(sum, itertools.product(*offsets))), length, stride)


def _multiply(
    commands: CommandList,
    microkernel: GemmKernel,
    a: View,
    k: gemm.ReductionAxis,
    g: View,
    result: View,
) -> None:
    """Writes `result`, which is (chunks, matrices, rows..., columns), from the dense NHWC `g`."""
    chunks, matrices, *rows, columns = result.shape
    pixel_bytes, width = matrices * columns * F32.itemsize, microkernel.panel_width
    b = g.as_strided(
        (chunks, matrices, k.size, columns),
        (k.size * pixel_bytes, columns * F32.itemsize, pixel_bytes, F32.itemsize),
    )
    if same(pixel_bytes, width * F32.itemsize) and matrices == 1:  # It is one panel as it stands.
        panels = packing.view_as_panels(b, width)
    elif math.prod(rows) < _MIN_ROWS_TO_PACK and (columns % width == 0 or g.buffer.is_temporary):
        g.buffer.overread |= columns % width != 0
        microkernel = attrs.evolve(microkernel, unpacked_b=True)
        panels = packing.view_as_panels(b, width)
    else:
        panels = packing.pack(commands, b, None, 2, k, microkernel)
    gemm.emit(commands, microkernel, a, k, panels, result)
