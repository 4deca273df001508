"""Lowering rules for reductions over any axes.

A reduction over just the last axis usually goes through its kernel's `scalar_expr` instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import BOOL, F32, F64, I64, Array
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import derive, nominal
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter, ReduceOp
from mlrt_ops.lowering.views import Sizes, View

_MAX_FLOAT32_INTEGER = 1 << 24
_MAX_SUMMED_INTEGERS = 1 << 14  # For more, NumPy's single pass repays a host callback.
_MAX_EXACT_TERMS = 1 << 21  # So many 32-bit numbers fit the 53 bits of a float64.
# These are made once, because expressions are cached by their functions' identity.
_CASTS = {dtype: functools.partial(Expr.cast, dtype=dtype) for dtype in (BOOL, F32, F64, I64)}


def _reduce(
    emitter: Emitter, op: ReduceOp, shape: Sizes, x: View, axes: Sequence[int] | None
) -> View:
    """Reduces `axes`, or all axes if it is None. The reshape takes care of `keepdims`."""
    rank = len(x.shape)
    reduced = range(rank) if axes is None else {axis % rank for axis in axes}
    return reshape(emitter, shape, emitter.reduce(op, x, reduced))


def rule_for(op: ReduceOp) -> Callable[..., View]:
    """The rule for a sum, maximum or minimum."""

    def rule(emitter: Emitter, shape: Sizes, x: View, axis: Sizes | None, **_: Any) -> View:
        if op == "sum" and x.dtype.kind in "bi" and nominal(x.size) <= _MAX_SUMMED_INTEGERS:
            return _sum_integers(emitter, shape, x, axis)
        return _reduce(emitter, op, shape, x, axis)

    return rule


def _sum_integers(emitter: Emitter, shape: Sizes, x: View, axes: Sequence[int] | None) -> View:
    """Sums into int64, as for a mask's lengths. Each half of the bits sums exactly in float64."""
    if x.size > _MAX_EXACT_TERMS:
        raise Unsupported("it sums too many integers for native code")
    sums = []
    for half in (_high_half, _low_half):
        halves = emitter.elementwise_into(half, View.new(F64, x.shape, x.order), x)
        sums.append(_reduce(emitter, "sum", shape, halves, axes))
    return emitter.elementwise_into(_join_halves, View.new(I64, shape, sums[0].order), *sums)


def _high_half(x: Expr) -> Expr:
    return x.cast(I64).apply("shr", 32).cast(F64)


def _low_half(x: Expr) -> Expr:
    return x.cast(I64).apply("and", 0xFFFFFFFF).cast(F64)


def _join_halves(high: Expr, low: Expr) -> Expr:
    return high.cast(I64).apply("shl", 32) + low.cast(I64)


def mean(emitter: Emitter, shape: Sizes, x: View, axis: Sizes | None, **_: Any) -> View:
    total = _reduce(emitter, "sum", shape, x, axis)
    count = View.of_derived(derive(np.array, x.size // math.prod(shape), x.dtype), x.dtype, ())
    result = View.new(x.dtype, shape, total.order)
    return emitter.elementwise_into(Expr.__truediv__, result, total, count)


def arg_rule_for(op: ReduceOp) -> Callable[..., View]:
    """The rule for argmax or argmin: the least of the positions at which the extreme is found."""

    def rule(emitter: Emitter, shape: Sizes, x: View, axis: int | None, **_: Any) -> View:
        if axis is None:
            x, axis = reshape(emitter, (x.size,), x), 0
        axis %= len(x.shape)
        if x.dtype not in (F32, F64):
            if x.dtype.kind not in "biu" or x.dtype.itemsize > 4:
                raise Unsupported(f"native code does not search {x.dtype}")
            exact = F32 if x.dtype.itemsize < 4 else F64
            x = emitter.elementwise_into(_CASTS[exact], View.new(exact, x.shape, x.order), x)
        if (length := x.shape[axis]) > _MAX_FLOAT32_INTEGER:
            raise Unsupported("its axis is too long for native code to search")
        kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        extreme = _reduce(emitter, op, kept, x, [axis])
        positions = View.of_derived(derive(_positions, length), F32, (length,))
        positions = reshape(emitter, (length, *[1] * (len(x.shape) - axis - 1)), positions)
        found = View.new(F32, x.shape, x.order)
        emitter.elementwise_into(_position_if_extreme, found, x, extreme, positions)
        first = _reduce(emitter, "min", shape, found, [axis])
        return emitter.elementwise_into(_CASTS[I64], View.new(I64, shape, first.order), first)

    return rule


def _positions(length: int) -> Array:
    return np.arange(length, dtype=F32)


def _position_if_extreme(x: Expr, extreme: Expr, position: Expr) -> Expr:
    """A NaN counts as the extreme, as it does in NumPy."""
    return (x.apply("==", extreme) | x.apply("!=", x)).where(position, _MAX_FLOAT32_INTEGER)


def truth_rule_for(op: ReduceOp) -> Callable[..., View]:
    """The rule for any or all, as the maximum or minimum of zeros and ones."""

    def rule(emitter: Emitter, shape: Sizes, x: View, axis: Sizes | None, **_: Any) -> View:
        flags = emitter.elementwise_into(_zero_or_one, View.new(F32, x.shape, x.order), x)
        reduced = _reduce(emitter, op, shape, flags, axis)
        return emitter.elementwise_into(_CASTS[BOOL], View.new(BOOL, shape, reduced.order), reduced)

    return rule


def _zero_or_one(x: Expr) -> Expr:
    return x.cast(BOOL).cast(F32)


def sum_to(emitter: Emitter, shape: Sizes, x: View, /, **_: Any) -> View:
    """Sums the axes along which `shape` would be broadcast to that of `x`."""
    aligned_shape = (1,) * (len(x.shape) - len(shape)) + shape
    axes = [axis for axis, size in enumerate(aligned_shape) if size == 1]
    return _reduce(emitter, "sum", shape, x, axes)


def extent(emitter: Emitter, shape: Sizes, x: View, axis: Sizes | None) -> View:
    """Lowers `nn.extent`, the range of real numbers that dynamic quantization must cover.

    The result is `stack([minimum(min(x), 0), maximum(max(x), 0)])`, reduced over `axis`. The range
    includes zero so that zero has an exact quantized value.
    """
    result, zero = View.new(x.dtype, shape), View.zero(x.dtype)
    lowest = _reduce(emitter, "min", shape[1:], x, axis)
    emitter.elementwise_into(Expr.minimum, result.index(0, 0), lowest, zero)
    highest = _reduce(emitter, "max", shape[1:], x, axis)
    emitter.elementwise_into(Expr.maximum, result.index(0, 1), highest, zero)
    return result
