"""Emits the stencil microkernel's command, for depthwise convolution and pooling.

Each pixel of the result is a row, and each channel a column, unless the image arrives in planes
(NCHW). The microkernel finds the image's borders itself, so the image is not copied to pad it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import is_symbolic, same
from mlrt_ops.cpu import microkernels, nhwc
from mlrt_ops.cpu.commands import Access, Command, CommandList, StencilLines
from mlrt_ops.cpu.copy import contiguous
from mlrt_ops.cpu.elementwise import NS_PER_BYTE
from mlrt_ops.cpu.encoding import StencilAxis, StencilParams, StencilRun
from mlrt_ops.cpu.gemm import NS_PER_FMA
from mlrt_ops.cpu.microkernels import StencilKernel, StencilMode
from mlrt_ops.lowering.views import Sizes, View

_SPATIAL_AXES = 3
_PIXELS = 8  # So many independent sums hide the latency of an FMA.
_MAX_RUN_TAPS = 8  # The taps of a run are unrolled, and their weights are held in registers.
_MIN_PLANAR_WIDTH = 8
_MAX_RUNS = 1 << 14  # Each run is in the command's encoding.
_NS_PER_VECTOR = 1.0  # For storing a vector of the result, on the reference machine.
_UNIT_AXIS = Axis(1, 1, 1, 0, 0, "explicit", False)


def emit(
    commands: CommandList,
    mode: StencilMode,
    image: View,
    weights: View | None,
    window: Sequence[Axis],
    shape: Sizes,
    dtype: DType,
    zero_point: int = 0,
) -> View:
    """Slides `window` over an NHWC image, and returns a new image of `dtype`, channels first.

    `weights` is (taps, channels), with contiguous rows. `zero_point` is subtracted from integers.
    """
    if len(window) > _SPATIAL_AXES:
        raise Unsupported(f"native stencils have at most {_SPATIAL_AXES} spatial axes")
    if dtype == image.dtype == F32 and _suits_planes(image, window, shape):
        return _emit_planar(commands, mode, image, weights, window, shape)
    if image.has_strided_rows:
        image = contiguous(commands, image)
    result = nhwc.new_image(dtype, shape)
    while len(window) > 1 and same(image.shape[-2], 1) and _reads_one_pixel(window[-1]):
        image, window, shape = image.index(-2, 0), window[:-1], shape[:-1]  # For longer lines.
    last, pixels = window[-1], _PIXELS if is_symbolic(shape[-1]) or shape[-1] > 2 else 1
    rows, channels = result.shape[:-1], result.shape[-1]
    taps = max(n for n in range(1, _MAX_RUN_TAPS + 1) if last.taps % n == 0)
    lanes = _choose_lanes(channels, F64 if dtype == F64 else F32)
    dilation = last.dilation if taps > 1 else 1
    microkernel = StencilKernel(
        mode, image.dtype, dtype, lanes, pixels, taps, last.stride, dilation
    )

    def by_channel(x: View) -> Access:
        strides = (*[0] * len(rows), x.dtype.itemsize)
        return Access(x.as_strided(result.shape, strides), "any")

    inputs = [image] if weights is None else [image, weights]
    commands.add(
        Command(
            microkernel,
            rows,
            channels,
            [*map(by_channel, inputs), Access(result, "element")],
            _estimate_ns(image, result, window, lanes),
            _encode_params(image, window, shape, taps, weights, zero_point),
            row_multiple=_PIXELS,
            stencil_lines=_describe_lines(image, window, shape),
            takes_epilogue=mode == "depthwise" and dtype == F32,
        )
    )
    return nhwc.channels_first(result)


def _describe_lines(image: View, window: Sequence[Axis], shape: Sizes) -> StencilLines | None:
    """The stencil's geometry, if `image` has two spatial axes and is all of its buffer."""
    is_whole = same(image.offset, 0) and same(image.size * image.dtype.itemsize, image.buffer.size)
    if len(window) != 2 or not (is_whole and image.is_contiguous):
        return None
    (images, height, width, channels), axis = image.shape, window[0]
    source = images, height, width, channels * image.dtype.itemsize
    return StencilLines(
        *source, shape[2], shape[3], axis.stride, axis.margins(height)[0], axis.span
    )


def _suits_planes(image: View, window: Sequence[Axis], shape: Sizes) -> bool:
    """Whether the image's lines are contiguous, and long enough to run the SIMD lanes along."""
    last, width = window[-1], shape[-1]
    is_simple = len(window) <= 2 and last.taps <= _MAX_RUN_TAPS and last.stride <= 2
    is_long = is_symbolic(width) or width >= _MIN_PLANAR_WIDTH
    return is_simple and is_long and same(image.strides[-2], F32.itemsize)


def _emit_planar(
    commands: CommandList,
    mode: StencilMode,
    image: View,
    weights: View | None,
    window: Sequence[Axis],
    shape: Sizes,
) -> View:
    """`emit` for an image that is not converted to NHWC. The result is in C order."""
    result, last, lanes = View.new(F32, shape), window[-1], microkernels.vector_unit().lanes
    geometry = 1, last.taps, last.stride, last.dilation

    def by_plane(x: View, batch_stride: int) -> Access:
        strides = (batch_stride, x.strides[-1], *[0] * len(window))
        return Access(x.as_strided(shape, strides), "any")

    inputs = [by_plane(image, image.strides[0]), *([by_plane(weights, 0)] if weights else [])]
    commands.add(
        Command(
            StencilKernel(mode, F32, F32, lanes, *geometry, is_planar=True),
            shape[:-1],
            shape[-1],
            [*inputs, Access(result, "element")],
            _estimate_ns(image, result, window, lanes),
            _encode_params(image, window, shape, last.taps, weights, 0),
            splits_columns=False,
        )
    )
    return result


def _estimate_ns(image: View, result: View, window: Sequence[Axis], lanes: int) -> float:
    vector_ns = math.prod(axis.taps for axis in window) * NS_PER_FMA + _NS_PER_VECTOR
    return result.size * (vector_ns / lanes) + image.size * (image.dtype.itemsize * NS_PER_BYTE)


def _reads_one_pixel(axis: Axis) -> bool:
    return axis.taps == 1 and axis.before == axis.after == 0


def _choose_lanes(channels: int, dtype: DType) -> int:
    """The widest vector that the channels fill. The last vector overlaps the one before."""
    lanes = microkernels.vector_unit().lanes * F32.itemsize // dtype.itemsize
    while lanes > 1 and channels < lanes:
        lanes = 1 if is_symbolic(channels) else lanes // 2  # Each comparison splits a family.
    return lanes


def _encode_params(
    image: View,
    window: Sequence[Axis],
    shape: Sizes,
    taps: int,
    weights: View | None,
    zero_point: int,
) -> list[int]:
    """The words of `StencilParams`, followed by those of each axis and each run."""
    margins = nhwc.window_margins(image, window)
    axes = [StencilAxis(1, 0, 1, 1, 0)] * (_SPATIAL_AXES - len(window))
    for i, (axis, (before, _)) in enumerate(zip(window, margins, strict=True), 1):
        axes.append(
            StencilAxis(image.shape[i], image.strides[i], shape[i + 1], axis.stride, before)
        )
    *outer, last = [*[_UNIT_AXIS] * (_SPATIAL_AXES - len(window)), *window]
    starts = [range(0, axis.span, axis.dilation) for axis in outer]
    starts.append(range(0, last.span, last.dilation * taps))
    if (runs := math.prod(map(len, starts))) > _MAX_RUNS:
        raise Unsupported(f"its window has over {_MAX_RUNS} separate runs of memory")
    tap_stride = 0 if weights is None else weights.strides[0]
    params = list(StencilParams(image.strides[0], tap_stride, zero_point, runs, last.span))
    for record in axes:
        params += record
    for start in itertools.product(*starts):
        offset = sum(n * axis.byte_stride for n, axis in zip(start, axes, strict=True) if n)
        params += StencilRun._make((*start, offset))
    return params
