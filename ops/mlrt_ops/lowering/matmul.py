"""Lowering rules for matrix multiplication. A vector operand becomes a matrix, as in NumPy."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core.dtypes import F32, I32, DType
from mlrt_ops.core.float16_expr import FLOAT16_DTYPES, ROUNDING_STORES, STORAGE_DTYPE
from mlrt_ops.core.quantized_weights import QuantizedWeights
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
    result = emitter.matmul(a, b, zero_points)
    if a.dtype == b.dtype:
        result = _round_to(emitter, result, a.dtype)
    return reshape(emitter, shape, result)


def _round_to(emitter: Emitter, sums: View, dtype: DType) -> View:
    """Rounds float32 sums to `dtype`, if that is a 16-bit float."""
    if dtype not in FLOAT16_DTYPES:
        return sums
    bits = View.new(STORAGE_DTYPE, sums.shape, sums.order)
    return emitter.elementwise_into(ROUNDING_STORES[dtype], bits, sums).reinterpret(dtype)


def matmul_quantized(
    emitter: Emitter,
    shape: Sizes,
    x: View,
    codes: View,
    scale: View,
    zero: View,
    *block_indices: View,
    depth: int,
    bits: int,
    block_size: int | None,
    round_input: bool,
) -> View:
    if block_indices:
        raise Unsupported("its weights are not stored block by block, so NumPy dequantizes them")
    if x.dtype != F32 and x.dtype not in FLOAT16_DTYPES:
        raise Unsupported(f"native code does not multiply {x.dtype} by quantized weights")
    if len(x.shape) == 1:
        x = reshape(emitter, (1, x.size), x)
    weights = QuantizedWeights(codes, scale, zero, bits, block_size or depth)
    result = emitter.quantized_matmul(x, weights, round_input)
    return reshape(emitter, shape, _round_to(emitter, result, x.dtype))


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
