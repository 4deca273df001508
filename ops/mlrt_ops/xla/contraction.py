"""Rules for matrix products, convolutions and pooling, which reach XLA as its own operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlrt_ops.core import dtypes
from mlrt_ops.core.sliding_window import Axis, axes_of, transposed_axes, window_sizes
from mlrt_ops.xla.rules import Traced, Use, convert, divide, rule, wide_dtype, widen

_MAX_UNROLLED_TAPS = 256  # Each tap of `nn.max_pool_indices` is an operation to compile.


@rule("np.matmul", takes_complex=True)
def _matmul(use: Use, a: Traced, b: Traced) -> Traced:
    a, b = convert(a, use.dtype), convert(b, use.dtype)
    return jnp.matmul(a, b, preferred_element_type=wide_dtype(use.dtype))


@rule("np.einsum", takes_complex=True)
def _einsum(use: Use, *operands: Traced, subscripts: str) -> Traced:
    dtype = wide_dtype(use.dtype)
    wide = [convert(x, dtype) for x in operands]
    return jnp.einsum(subscripts.replace(" ", ""), *wide, preferred_element_type=dtype)


def _margins(axes: Sequence[Axis], shape: Sequence[int]) -> list[tuple[int, int]]:
    return [axis.margins(size) for axis, size in zip(axes, shape[2:], strict=True)]


def convolve(x: Traced, weights: Traced, groups: int, **window: Any) -> Traced:
    axes = axes_of(x.shape, weights.shape[2:], **window)
    return lax.conv_general_dilated(
        x,
        weights,
        window_strides=[axis.stride for axis in axes],
        padding=_margins(axes, x.shape),
        rhs_dilation=[axis.dilation for axis in axes],
        feature_group_count=groups,
        preferred_element_type=wide_dtype(x.dtype),
    )


@rule("nn.conv")
def _conv(use: Use, x: Traced, weights: Traced, **window: Any) -> Traced:
    return convolve(x, weights, **window)


@rule("nn.conv_weights_gradient")
def _weights_gradient(use: Use, g: Traced, x: Traced, block: object, **window: Any) -> Traced:
    weights = jax.ShapeDtypeStruct(use.shape, wide_dtype(use.dtype))
    return jax.linear_transpose(lambda w: convolve(widen(x), w, **window), weights)(widen(g))[0]


@rule("nn.conv_transpose")
def _conv_transpose(use: Use, x: Traced, weights: Traced, groups: int, **window: Any) -> Traced:
    taps = weights.shape[2:]
    axes, cropped, sizes = transposed_axes(x.shape, taps, **window)
    by_group = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    filters = jnp.flip(by_group.reshape(use.shape[1], -1, *taps), tuple(range(2, x.ndim)))
    padding = [
        (axis.span - 1 - before, size + before - (count - 1) * axis.stride - 1)
        for axis, before, size, count in zip(axes, cropped, sizes, x.shape[2:], strict=True)
    ]
    # Some back ends take no negative padding, so that part is cropped afterwards.
    result = lax.conv_general_dilated(
        x,
        filters,
        window_strides=[1] * len(axes),
        padding=[(max(0, low), max(0, high)) for low, high in padding],
        lhs_dilation=[axis.stride for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        feature_group_count=groups,
        preferred_element_type=wide_dtype(x.dtype),
    )
    crops = [(min(0, low), min(0, high), 0) for low, high in [(0, 0), (0, 0), *padding]]
    return lax.pad(result, np.zeros((), result.dtype), crops)


def _pool(x: Traced, combine: Any, identity: Any, axes: Sequence[Axis]) -> Traced:
    return lax.reduce_window(
        x,
        np.array(identity, x.dtype),
        combine,
        window_dimensions=[1, 1, *(axis.taps for axis in axes)],
        window_strides=[1, 1, *(axis.stride for axis in axes)],
        padding=[(0, 0), (0, 0), *_margins(axes, x.shape)],
        window_dilation=[1, 1, *(axis.dilation for axis in axes)],
    )


def _max_pool(x: Traced, axes: Sequence[Axis]) -> Traced:
    maxima = _pool(x, lax.max, dtypes.extremes(x.dtype)[0], axes)
    if x.dtype.kind != "f":
        return maxima
    # XLA's CPU library would pass over a NaN in a large window.
    return jnp.where(_pool(jnp.isnan(x).astype(np.int8), lax.max, 0, axes), np.nan, maxima)


def _crop(use: Use, x: Traced) -> Traced:
    """Drop a last window that starts in the padding, which `ceil_mode` does not count."""
    return x[tuple(map(slice, use.shape))]


@rule("nn.max_pool")
def _maximum(use: Use, x: Traced, **window: Any) -> Traced:
    return _crop(use, _max_pool(widen(x), axes_of(x.shape, **window)))


@rule("nn.sum_pool")
def _sum(use: Use, x: Traced, **window: Any) -> Traced:
    return _crop(use, _pool(widen(x), lax.add, 0, axes_of(x.shape, **window)))


@rule("nn.average_pool")
def _average(use: Use, x: Traced, count_padding: bool, **window: Any) -> Traced:
    counts: Any = window_sizes(x.shape, axes_of(x.shape, **window), count_padding)
    return divide(_sum(use, x, **window), functools.reduce(jnp.multiply.outer, counts))


def _taps(x: Traced, axes: Sequence[Axis], fill: Any) -> Iterator[Traced]:
    """Yield an array for each tap, of the element that the tap reads in every window."""
    widths = [(0, 0), (0, 0), *_margins(axes, x.shape)]
    padded = jnp.pad(x, widths, constant_values=fill)
    counts: Any = list(map(Axis.count, axes, x.shape[2:]))
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        key = [
            slice(start := index * axis.dilation, start + count * axis.stride, axis.stride)
            for index, axis, count in zip(tap, axes, counts, strict=True)
        ]
        yield padded[..., *key]


def _first_maxima(x: Traced, column_major: bool, **window: Any) -> Traced:
    """Return the flat index of each window's first maximum, or -1 if it holds only padding."""
    x, axes, plane = widen(x), axes_of(x.shape, **window), x.shape[2:]
    best = _max_pool(x, axes)
    offsets = jnp.arange(math.prod(plane)).reshape(plane, order="F" if column_major else "C")
    starts = jnp.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(plane))
    positions = starts * math.prod(plane) + offsets
    first = jnp.asarray(-1)
    for tap, position in zip(_taps(x, axes, 0), _taps(positions, axes, -1), strict=True):
        is_best = (tap == best[tuple(map(slice, tap.shape))]) | (tap != tap)
        first = jnp.where((first < 0) & is_best, position, first)
    return first


def _declines_large_windows(*operands: object, window: Sequence[int], **_: Any) -> str | None:
    is_large = math.prod(window) > _MAX_UNROLLED_TAPS
    return f"for windows of over {_MAX_UNROLLED_TAPS} elements" if is_large else None


@rule("nn.max_pool_indices", declines=_declines_large_windows)
def _max_pool_indices(use: Use, x: Traced, **window: Any) -> Traced:
    return _first_maxima(x, **window)


@rule("nn.max_pool_gradient", declines=_declines_large_windows)
def _max_pool_gradient(use: Use, g: Traced, x: Traced, **window: Any) -> Traced:
    total = jnp.zeros(x.size + 1, wide_dtype(x.dtype))  # The last takes what goes to padding.
    return total.at[_first_maxima(x, False, **window)].add(widen(g))[:-1].reshape(x.shape)


def _patches(x: Traced, block: Any, **window: Any) -> Traced:
    return jnp.stack(list(_taps(x, axes_of(x.shape, block, **window), 0)), 2)


@rule("nn.unfold")
def _unfold(use: Use, x: Traced, **window: Any) -> Traced:
    return _patches(x, **window).reshape(use.shape)


@rule("nn.fold")
def _fold(use: Use, x: Traced, size: object, **window: Any) -> Traced:
    image = jnp.zeros(use.shape, wide_dtype(x.dtype) if dtypes.is_float(x.dtype) else dtypes.F64)
    patches, transpose = jax.vjp(lambda image: _patches(image, **window), image)
    return transpose(x.astype(image.dtype).reshape(patches.shape))[0]
