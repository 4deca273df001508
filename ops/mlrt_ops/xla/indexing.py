"""Rules for gathers and scatters. XLA would clamp or drop an index that is out of range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlrt_ops.core import dims, dtypes, index_expr, types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.index_expr import HOLE
from mlrt_ops.core.types import TensorType, Type
from mlrt_ops.kernels.getitem_setitem import check_values_fit
from mlrt_ops.xla.rules import Traced, Use, convert, rule, widen

_COMBINERS = ("add", "subtract", "multiply", "max", "min")  # Methods of JAX's `x.at[key]`.


def _checked(use: Use, index: Traced, known: Array | None, size: int) -> Traced:
    """Return `index` counted from the start, and make the call fail if it is out of range."""
    is_unsigned = index.dtype.kind == "u"

    def error(value: int) -> IndexError:
        value = value % 2**64 if is_unsigned else value
        return IndexError(f"index {value} is out of bounds for an axis of size {size}")

    wide = index.astype(dtypes.I64)
    if known is None:
        use.fail_if((wide < (0 if is_unsigned else -size)) | (wide >= size), error, wide)
    elif known.size:
        for extreme in (int(known.min()), int(known.max())):
            if not -size <= extreme < size:
                raise error(extreme)
    return jnp.where(wide < 0, wide + size, wide)


def _gather(use: Use, x: Traced, key: Any) -> Traced:
    # From an empty tensor, either the result is empty too or a check fails.
    return x.at[key].get(mode="clip") if x.size else jnp.zeros(use.shape, x.dtype)


def _scatter(x: Traced, key: tuple[Any, ...], values: Traced, combine: str) -> Traced:
    if not x.size:
        return x
    shape = x.at[key].get(mode="clip").shape
    check_values_fit(values.shape, shape)
    values = values.reshape(values.shape[max(0, values.ndim - len(shape)) :])
    values = jnp.broadcast_to(convert(values, x.dtype), shape)
    if not values.size:
        return x
    if combine != "set":
        return getattr(widen(x).at[key], combine)(widen(values), mode="clip")
    if all(getattr(part, "size", 1) == 1 for part in key):
        return x.at[key].set(values, mode="clip")
    # Of equal indices the last must win, and a parallel scatter has no order.
    order = jnp.arange(values.size).reshape(shape)
    winner = jnp.full(x.shape, -1).at[key].max(order, mode="clip")
    return jnp.where(winner < 0, x, jnp.take(values.ravel(), winner, mode="clip"))


@rule("np.take", takes_complex=True)
def _take(use: Use, x: Traced, indices: Traced, axis: int | None) -> Traced:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    positions = _checked(use, indices, use.known[1], x.shape[axis])
    return _gather(use, x, (*[slice(None)] * axis, positions))


def _key_along(use: Use, x: Traced, indices: Traced, axis: int, broadcast: bool) -> tuple[Any, ...]:
    sizes = list(x.shape if broadcast else indices.shape)
    sizes[axis] = 1
    key = list(jnp.indices(sizes, sparse=True))
    is_empty = not math.prod(jnp.broadcast_shapes(tuple(sizes), indices.shape))
    key[axis] = indices if is_empty else _checked(use, indices, use.known[1], x.shape[axis])
    return tuple(key)


@rule("np.take_along_axis", takes_complex=True)
def _take_along(use: Use, x: Traced, indices: Traced, **layout: Any) -> Traced:
    return _gather(use, x, _key_along(use, x, indices, **layout))


def _combining_declines(x: Type, values: Type, combine: str) -> str | None:
    target, source = types.dtype_of(x), types.dtype_of(values)
    assert target is not None and source is not None
    is_plain = combine in _COMBINERS and target != dtypes.BOOL and np.can_cast(source, target)
    return None if combine == "set" or is_plain else f"that combines these dtypes by {combine!r}"


@rule(
    "np.put_along_axis",
    declines=lambda x, indices, values, combine, **_: _combining_declines(x, values, combine),
)
def _put_along(
    use: Use, x: Traced, indices: Traced, values: Traced, combine: str, **layout: Any
) -> Traced:
    return _scatter(x, _key_along(use, x, indices, **layout), values, combine)


def _slice_bounds(key: str, first: int) -> list[int]:
    """Return the positions of the operands that bound a slice. The key's start at `first`."""
    is_bound = [
        isinstance(part, slice)
        for part in index_expr.parse(key)
        for _ in range(index_expr.count_holes([part]))
    ]
    return [position for position, flag in enumerate(is_bound, first) if flag]


def _fill_key(use: Use, x: Traced, key: str, indices: Sequence[Traced]) -> tuple[Any, ...]:
    """Return the key with its holes filled, and with every index checked."""
    parts = index_expr.parse(key)
    operands = iter(zip(indices, use.known[len(use.known) - len(indices) :], strict=True))
    # NumPy checks no index array if, broadcast together, they select nothing.
    selects_nothing = any(not index.size for index in indices)
    axis, filled = 0, []
    for part in parts:
        if part is ...:
            axis += x.ndim - sum(other is not None and other is not ... for other in parts)
        elif isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            part = slice(*[int(next(operands)[0]) if bound == HOLE else bound for bound in bounds])
        elif part == HOLE:
            part, known = next(operands)
            if not (selects_nothing and part.ndim):
                part = _checked(use, part, known, x.shape[axis])
        elif part is not None:
            _checked(use, np.int64(part), np.array(part), x.shape[axis])
        axis += part is not None and part is not ...
        filled.append(part)
    return tuple(filled)


def _has_mask(indices: Sequence[Type]) -> bool:
    return dtypes.BOOL in map(types.dtype_of, indices)


@rule(
    "np.getitem",
    declines=lambda x, *indices, key: "with a mask, which sets a size" * _has_mask(indices) or None,
    static=lambda key: _slice_bounds(key, 1),
    takes_complex=True,
)
def _getitem(use: Use, x: Traced, *indices: Traced, key: str) -> Traced:
    return _gather(use, x, _fill_key(use, x, key, indices))


def _setitem_declines(x: Type, values: Type, *indices: Type, key: str, combine: str) -> str | None:
    if not _has_mask(indices):
        return _combining_declines(x, values, combine)
    is_scalar = isinstance(values, TensorType) and dims.static_size(values.shape) == 1
    is_fill = is_scalar and combine == "set" and index_expr.parse(key) in ((HOLE,), (HOLE, ...))
    return None if is_fill else "with a mask, except to fill with one number"


@rule("np.setitem", declines=_setitem_declines, static=lambda key, **_: _slice_bounds(key, 2))
def _setitem(
    use: Use, x: Traced, values: Traced, *indices: Traced, key: str, combine: str
) -> Traced:
    if indices and indices[0].dtype == dtypes.BOOL:
        (mask,) = indices
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {list(mask.shape)} does not fit {list(x.shape)}")
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        return jnp.where(mask, convert(values, x.dtype).reshape(()), x)
    return _scatter(x, _fill_key(use, x, key, indices), values, combine)
