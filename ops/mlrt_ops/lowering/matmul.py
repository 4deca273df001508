"""Lowering rules for matrix multiplication. A vector operand becomes a matrix, as in NumPy."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core.dtypes import I32, DType
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.lowering import repeats
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter, ZeroPoints
from mlrt_ops.lowering.views import Sizes, View


def matmul(
    emitter: Emitter, shape: Sizes, a: View, b: View, zero_points: ZeroPoints | None = None
) -> View:
    if len(a.shape) == 1:
        a = reshape(emitter, (1, a.size), a)
    if len(b.shape) == 1:
        b = reshape(emitter, (b.size, 1), b)
    repeat = None if zero_points else repeats.as_repeat(b)
    if repeat and repeat.axis < len(b.shape) - 2 and len(a.shape) == len(b.shape):
        original, axis, count = repeat
        a = repeats.split_axis(a, axis, original.shape[axis], count)
        b = repeats.with_new_axis(original, axis + 1, 1, 0)
    return reshape(emitter, shape, emitter.matmul(a, b, zero_points))


def matmul_integer(
    emitter: Emitter,
    shape: Sizes,
    x: View,
    weights: View,
    x_zero: View,
    weights_zero: View,
    dtype: DType,
    **_: Any,
) -> View:
    if dtype != I32:
        raise Unsupported(f"native integer matmul sums in int32, not {dtype}")
    if len(weights.shape) < 2:
        raise Unsupported("native integer matmul does not take a vector of weights")
    return matmul(emitter, shape, x, weights, ZeroPoints(x_zero, weights_zero))
