"""Rules for the kernels that move elements by a fixed pattern: views, joins, padding, resizing."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlrt_ops.core import dtypes, type_rules, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.slice_bounds import slices_from_bounds
from mlrt_ops.core.types import Type
from mlrt_ops.kernels.resize import plan_resize
from mlrt_ops.xla.rules import Rule, Traced, Use, convert, rule, widen


def _reshape(use: Use, x: Traced, **_: Any) -> Traced:
    return x.reshape(use.shape)


def _replicate(use: Use, x: Traced, **_: Any) -> Traced:
    sizes = (1,) * (len(use.shape) - x.ndim) + x.shape
    if all(size in (1, wanted) for size, wanted in zip(sizes, use.shape, strict=True)):
        return jnp.broadcast_to(x, use.shape)
    return jnp.tile(x, [n // max(size, 1) for size, n in zip(sizes, use.shape, strict=True)])


# The rules of the kernels whose records say `reshapes`, and `replicates`.
RESHAPE = Rule(_reshape, takes_complex=True)
REPLICATE = Rule(_replicate, takes_complex=True)


@rule("np.transpose", takes_complex=True)
def _transpose(use: Use, x: Traced, axes: tuple[int, ...] | None) -> Traced:
    return jnp.transpose(x, axes)


@rule("nn.slice", takes_complex=True)
def _slice(use: Use, x: Traced, **bounds: Any) -> Traced:
    return x[tuple(slices_from_bounds(x.shape, **bounds))]


def _view_declines(x: Type, dtype: DType) -> str | None:
    pair: Any = (types.dtype_of(x), dtype)
    is_plain = pair[0].itemsize == dtype.itemsize and all(each.kind not in "bc" for each in pair)
    return None if is_plain else "for booleans or complex numbers, or between different widths"


@rule("np.view", declines=_view_declines)
def _view(use: Use, x: Traced, dtype: DType) -> Traced:
    return lax.bitcast_convert_type(x, dtype)


@rule("np.diagonal", takes_complex=True)
def _diagonal(use: Use, x: Traced, offset: int) -> Traced:
    steps = np.arange(use.shape[-1])
    return x[..., steps + max(0, -offset), steps + max(0, offset)]


@rule("np.sliding_window_view", takes_complex=True)
def _sliding_windows(use: Use, x: Traced, size: object, axis: int) -> Traced:
    axis %= x.ndim
    positions = jnp.arange(use.shape[axis])[:, None] + jnp.arange(use.shape[-1])
    return jnp.moveaxis(jnp.take(x, positions, axis, mode="clip"), axis + 1, -1)


@rule("np.concatenate", takes_complex=True)
def _concatenate(use: Use, *parts: Traced, axis: int) -> Traced:
    return jnp.concatenate([convert(part, use.dtype) for part in parts], axis)


@rule("np.stack", takes_complex=True)
def _stack(use: Use, *parts: Traced, axis: int) -> Traced:
    return jnp.stack([convert(part, use.dtype) for part in parts], axis)


@rule("np.pad", takes_complex=True)
def _pad(use: Use, x: Traced, fill: Traced, before: Any, after: Any, mode: Any) -> Traced:
    widths = list(zip(before, after, strict=True))
    if mode == "constant":
        return lax.pad(x, convert(fill, x.dtype).reshape(()), [(*pair, 0) for pair in widths])
    for axis, pair in enumerate(widths):
        if any(pair):
            x = jnp.take(x, np.pad(np.arange(x.shape[axis]), pair, mode), axis, mode="clip")
    return x


@rule("np.repeat", takes_complex=True)
def _repeat(use: Use, x: Traced, repeats: Array, axis: int) -> Traced:
    positions = np.arange(x.shape[axis]).repeat(repeats.astype(np.intp))
    return jnp.take(x, positions, axis, mode="clip")


def _below_diagonal(x: Traced, k: Any, shift: int) -> Traced:
    rows, columns = x.shape[-2:]
    offset = min(max(int(type_rules.single_size("k", k)), -rows - 1), columns + 1)
    return jnp.tri(rows, columns, offset + shift, bool)


@rule("np.tril", takes_complex=True)
def _lower_triangle(use: Use, x: Traced, k: Any) -> Traced:
    return jnp.where(_below_diagonal(x, k, 0), x, jnp.zeros((), x.dtype))


@rule("np.triu", takes_complex=True)
def _upper_triangle(use: Use, x: Traced, k: Any) -> Traced:
    return jnp.where(_below_diagonal(x, k, -1), jnp.zeros((), x.dtype), x)


def _resample(x: Traced, shape: Any, scales: Any, region: Any, attributes: Attributes) -> Traced:
    """Resize each axis as a weighted sum of gathers, with the host's indices and weights."""
    steps = plan_resize(x.shape, shape, scales, region, attributes)
    for step in steps:
        taps = [jnp.take(x, row.clip(0), step.axis, mode="clip") for row in step.indices]
        if step.weights is not None:
            weights = step.weights.reshape(len(taps), -1, *[1] * (x.ndim - step.axis - 1))
            taps = [tap * row for tap, row in zip(taps, weights.astype(x.dtype), strict=True)]
        x = sum(taps[1:], taps[0])
    for step in steps:
        if step.outside is not None:
            is_outside = step.outside[-1].reshape(-1, *[1] * (x.ndim - step.axis - 1))
            x = jnp.where(is_outside, np.array(attributes["fill"]).astype(x.dtype), x)
    return x


def _resize(use: Use, x: Traced, scales: Any = None, region: Any = None, **options: Any) -> Traced:
    if options["mode"] == "nearest" or dtypes.is_float(x.dtype):
        return _resample(widen(x), use.shape, scales, region, options)
    result = _resample(x.astype(dtypes.F64), use.shape, scales, region, options)
    if x.dtype == dtypes.BOOL:
        return result
    return jnp.rint(result).clip(*map(float, dtypes.limits(x.dtype)))


rule("nn.resize")(_resize)
rule("nn.rescale", static=lambda **_: (1, 2))(_resize)


@rule("nn.rescale_transpose", static=lambda **_: (1, 2))
def _resize_transpose(use: Use, g: Traced, scales: Array, region: Array, **options: Any) -> Traced:
    g = widen(g)
    x = jnp.zeros(use.shape, g.dtype)
    if not g.size:
        return x
    return jax.vjp(lambda x: _resample(x, g.shape, scales, region, options), x)[1](g)[0]
