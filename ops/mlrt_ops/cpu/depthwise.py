"""Emits depthwise convolutions, of float32 or of bytes, with the stencil microkernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from mlrt_ops.core import subnormals
from mlrt_ops.core.dtypes import F32, I32, Array
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.cpu import nhwc, packing, stencil
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.copy import contiguous, reshape
from mlrt_ops.cpu.elementwise import compute
from mlrt_ops.lowering.emitter_protocol import ZeroPoints
from mlrt_ops.lowering.views import Sizes, View

MAX_EXACT_TAPS = 2**24 // 255**2  # This many products of bytes add up exactly in float32.


def convolve(
    commands: CommandList, x: View, weights: View, window: Sequence[Axis], shape: Sizes
) -> View:
    """Convolves each channel of a float32 image with its own filter."""
    image = nhwc.channels_last(x)
    if weights.is_constant:
        by_tap = _pack(weights, None)
    else:
        filters_last = weights.transpose([*range(1, len(shape)), 0])
        by_tap = reshape(commands, filters_last, (math.prod(weights.shape[1:]), shape[1]))
        by_tap = contiguous(commands, by_tap)
    if not (weights.is_constant and np.isfinite(weights.value).all()):
        # The stencil skips lines of padding, whose zeros would turn an infinite weight into NaN.
        image = nhwc.prepare_input(commands, image, window)
        window = [attrs.evolve(axis, before=0, after=0, padding="explicit") for axis in window]
    return stencil.emit(commands, "depthwise", image, by_tap, window, shape, F32)


def convolve_bytes(
    commands: CommandList,
    x: View,
    weights: View,
    window: Sequence[Axis],
    shape: Sizes,
    zero_points: ZeroPoints,
) -> View:
    """The same for bytes, into int32. It is exact for a window of up to `MAX_EXACT_TAPS`."""
    if not (weights.is_constant and zero_points.weights.is_constant):
        raise Unsupported("native integer kernels need constant weights and weight zero points")
    image, zero, zero_point = nhwc.channels_last(x), zero_points.x, 0
    if zero.is_constant and zero.size == 1:
        zero_point = zero.value.item()
    else:
        zero = nhwc.channels_last(zero.broadcast(x.shape))
        image = compute(commands, _subtract_as_float, View.new(F32, image.shape), image, zero)
    by_tap = _pack(weights, zero_points.weights)
    return stencil.emit(commands, "depthwise", image, by_tap, window, shape, I32, zero_point)


def _subtract_as_float(x: Expr, zero_point: Expr) -> Expr:
    return (x.cast(I32) - zero_point.cast(I32)).cast(F32)


def _pack(weights: View, zero_point: View | None) -> View:
    """Constant weights, less any zero point, as float32 (taps, channels). Plans share the copy."""
    channels = weights.shape[0]
    packed = View.new(F32, (math.prod(weights.shape[1:]), channels))

    def pack() -> Array:
        values = weights.value.astype(F32) - (0 if zero_point is None else zero_point.value)
        by_tap = packing.aligned_zeros(packed.shape, F32)
        by_tap[...] = values.reshape(channels, -1).T
        if subnormals.has_dead_weights(by_tap):
            subnormals.flush(by_tap)
        return by_tap

    buffer, zero_key = packed.buffer, zero_point and packing.constant_key(zero_point)
    buffer.constant, buffer.pack = weights.buffer.constant, pack
    buffer.pack_key = _pack, packing.constant_key(weights), zero_key
    return packed
