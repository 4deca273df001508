"""Lowering rules for reductions over any axes.

A reduction over just the last axis usually goes through its kernel's `scalar_expr` instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.symbolic import derive
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter, ReduceOp
from mlrt_ops.lowering.views import Sizes, View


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
        return _reduce(emitter, op, shape, x, axis)

    return rule


def mean(emitter: Emitter, shape: Sizes, x: View, axis: Sizes | None, **_: Any) -> View:
    total = _reduce(emitter, "sum", shape, x, axis)
    count = View.of_derived(derive(np.array, x.size // math.prod(shape), x.dtype), x.dtype, ())
    result = View.new(x.dtype, shape, total.order)
    return emitter.elementwise_into(Expr.__truediv__, result, total, count)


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
