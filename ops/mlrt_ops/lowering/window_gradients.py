"""Lowering rules for the gradient kernels of convolution and max pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import F32, F64, Array, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.sliding_window import Axis, axes_of, window_viewer
from mlrt_ops.core.symbolic import derive, same
from mlrt_ops.lowering.conv import has_depth_multiplier, repeat_channels
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.overlap_add import channels_last_order, overlap_add, pad_images
from mlrt_ops.lowering.views import Sizes, View

# Taps are numbered from 1, as floats. This stands for none, and float32 counts exactly up to it.
_NO_TAP = 1 << 24
_MAX_UNROLLED_OPERANDS = 18  # A window with more is searched by reductions.


def conv_weights_gradient(
    emitter: Emitter, shape: Sizes, g: View, x: View, block: Sizes, groups: int, **attributes: Any
) -> View:
    if x.dtype == F32 and has_depth_multiplier(x.shape[1], shape[0], groups):
        x, groups = repeat_channels(emitter, x, shape[0]), shape[0]
    return emitter.conv_weights_gradient(g, x, axes_of(x.shape, block, **attributes), groups)


def max_pool_gradient(emitter: Emitter, shape: Sizes, g: View, x: View, **attributes: Any) -> View:
    """Finds the tap that reads each window's first maximum, and gives it the window's cotangent."""
    if x.dtype not in (F32, F64):
        raise Unsupported(f"native max pooling has no {x.dtype} gradient")
    window = axes_of(x.shape, **attributes)
    taps = tuple(axis.taps for axis in window)
    if math.prod(taps) >= _NO_TAP:
        raise Unsupported("its window is too large for native code to search")
    numbers = View.of(_tap_numbers(x.dtype, taps)[None])
    chosen = _first_maxima(emitter, x, window, g.shape)
    crops = [axis.margins(size)[0] for axis, size in zip(window, shape[2:], strict=True)]
    by_window = [chosen, pad_images(emitter, g, [(0, 0)] * len(window))]
    return overlap_add(emitter, _if_chosen, numbers, by_window, window, crops, shape)


def _if_chosen(number: Expr, chosen: Expr, g: Expr) -> Expr:
    return number.apply("==", chosen).where(g, 0)


def _first_maxima(emitter: Emitter, x: View, window: Sequence[Axis], shape: Sizes) -> View:
    """The number of the tap that reads each window's first maximum. `shape` is the result's."""
    taps, rank = tuple(axis.taps for axis in window), len(window)
    margins = list(map(Axis.margins, window, x.shape[2:]))
    if all(same(size, 0) for margin in margins for size in margin):
        numbers = View.of(_tap_numbers(x.dtype, taps).reshape(*taps, *[1] * (rank + 2)))
    else:
        inside = derive(_numbers_inside, x.dtype, tuple(window), *x.shape[2:])
        numbers = View.of_derived(inside, x.dtype, (*taps, 1, 1, *shape[2:]))
    x = pad_images(emitter, x, margins, -math.inf)
    spatial = list(zip(window, x.strides[2:], strict=True))
    tap_strides = [axis.dilation * step if axis.taps > 1 else 0 for axis, step in spatial]
    window_strides = [axis.stride * step for axis, step in spatial]
    patches = x.as_strided((*taps, *shape), (*tap_strides, *x.strides[:2], *window_strides))
    order = channels_last_order(len(shape))
    if 2 * math.prod(taps) <= _MAX_UNROLLED_OPERANDS:
        operands = [_at(view, tap) for view in (patches, numbers) for tap in np.ndindex(taps)]
        return emitter.elementwise_into(_first_maximum, View.new(x.dtype, shape, order), *operands)
    largest = emitter.reduce("max", patches, range(rank))
    *outer, channels = (rank + axis for axis in order)
    found = View.new(x.dtype, patches.shape, [*outer, *range(rank), channels])
    emitter.elementwise_into(_number_if_largest, found, patches, numbers, largest)
    return emitter.reduce("min", found, range(rank))


def _at(x: View, tap: Sequence[int]) -> View:
    return functools.reduce(lambda view, position: view.index(0, position), tap, x)


def _tap_numbers(dtype: DType, taps: Sizes) -> Array:
    return np.arange(1, math.prod(taps) + 1, dtype=dtype).reshape(taps)


def _numbers_inside(dtype: DType, window: Sequence[Axis], *sizes: int) -> Array:
    """Each tap's number in each window, as (taps..., windows...), or `_NO_TAP` in the padding.

    Padding must not be chosen even where a window's maximum is minus infinity.
    """
    image = np.ones((1, 1, *sizes), bool)
    is_inside = window_viewer(image, window, False)(image)[0, 0]
    numbers = _tap_numbers(dtype, is_inside.shape[: len(sizes)] + (1,) * len(sizes))
    return np.ascontiguousarray(np.where(is_inside, numbers, _NO_TAP), dtype)


def _number_if_largest(x: Expr, number: Expr, largest: Expr) -> Expr:
    """A NaN counts as the largest, as it does in NumPy."""
    return (x.apply("==", largest) | x.apply("!=", x)).where(number, _NO_TAP)


def _first_maximum(*operands: Expr) -> Expr:
    """The least number of a tap that reads the maximum, from each tap's value and then numbers."""
    values, numbers = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    largest = functools.reduce(Expr.maximum, values)
    found = (_number_if_largest(x, n, largest) for x, n in zip(values, numbers, strict=True))
    return functools.reduce(lambda a, b: (a < b).where(a, b), found)
