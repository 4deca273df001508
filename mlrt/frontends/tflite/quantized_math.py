"""Emits the arithmetic that TFLite's quantized operators share.

A *step* is one unit of a quantized integer, and a variable named `steps` holds `real / scale`. An
error of one step in an early layer grows to many in later layers, so these functions round exactly
as LiteRT's reference kernels do.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mlrt.frontends.emitter import I32, Emitter, dtype, pending_permutation, rank
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.schema import Quantization, Tensor
from mlrt.frontends.tflite.tensor_types import declared_dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, I64, Array, DType
from mlrt_ops.core.types import RuleError
from mlrt_ops.kernels.quantization import round_away

I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
U8: DType = np.dtype(np.uint8)

_UNBOUNDED = (-math.inf, math.inf)


def scalar_if_uniform(array: Array) -> Array:
    """Return one element if all are equal, so that fused code needs no array; else `array`."""
    return array.flat[0] if array.size and (array == array.flat[0]).all() else array


def _emit_conversion(
    node: Emitter,
    kernel: str,
    x: Value,
    quantization: Quantization,
    integer_type: DType,
    **attributes: Any,
) -> Value:
    """Emit `nn.quantize` or `nn.dequantize`, with per-tensor, per-axis or blockwise scales."""
    if quantization.block_size:
        zero_points = scalar_if_uniform(quantization.zero_points).astype(integer_type)
        return node.emit(
            kernel, x, quantization.scales, zero_points, axis=-1, block_size=quantization.block_size
        )
    scales, zero_points = (
        scalar_if_uniform(quantization.scales),
        scalar_if_uniform(quantization.zero_points).astype(integer_type),
    )
    if not scales.ndim and not zero_points.ndim:
        return node.elementwise(kernel, x, scales, zero_points, **attributes)
    # Old converters gave a bias the quantized axis of its weights, so a vector always uses axis 0.
    return node.emit(
        kernel, x, scales, zero_points, axis=quantization.axis if rank(x) > 1 else 0, **attributes
    )


def dequantize(node: Emitter, x: Operand) -> Value:
    """The real values of `x`. An unquantized operand is returned unchanged."""
    return (
        _emit_conversion(node, "nn.dequantize", x.value, x.quantization, x.dtype)
        if x.quantization
        else x.value
    )


def quantize(node: Emitter, x: Value, target: Tensor) -> Value:
    """Quantize floats to the dtype and the quantization that `target` declares."""
    if not target.quantization:
        raise RuleError(f"tensor {target.name!r} has no scale")
    element_type = declared_dtype(target)
    return _emit_conversion(
        node, "nn.quantize", node.cast(x, F32), target.quantization, element_type, rounding="away"
    )


def round_to_int(node: Emitter, x: Value, element_type: DType, zero_point: int = 0) -> Value:
    """Round floats half away from zero, add `zero_point`, and saturate to `element_type`."""
    return node.elementwise("nn.quantize", x, 1, element_type.type(zero_point), rounding="away")


def subtract_zero_point(node: Emitter, x: Operand, element_type: DType = I32) -> Value:
    """Widen the stored integers of `x` to `element_type`, and subtract its zero point."""
    widened, zero_point = node.cast(x.value, element_type), x.quantization.zero_point
    return node.elementwise("np.subtract", widened, zero_point) if zero_point else widened


def quantize_multiplier(ratio: Array | float) -> tuple[Array, Array]:
    """The 31-bit multiplier and the shift for which `multiplier / 2**shift` is nearest `ratio`."""
    # A ratio beyond 2**30 arises only for an output that was always zero during calibration.
    fraction, exponent = np.frexp(np.clip(np.asarray(ratio, F64), -(2**30), 2**30))
    multiplier = round_away(fraction * 2.0**31).astype(I64)
    overflowed = multiplier == 2**31
    multiplier, shift = multiplier >> overflowed, 31 - exponent - overflowed
    return np.where(shift > 62, 0, multiplier).astype(I32), np.minimum(shift, 62).astype(I32)


def rescale(node: Emitter, x: Value, ratio: Array | float) -> Value:
    """`x * ratio` in fixed point, as int32. For int64 `x`, LiteRT uses a 16-bit multiplier."""
    multiplier, shift = quantize_multiplier(ratio)
    if dtype(x) == I32:
        return node.elementwise(
            "nn.multiply_fixed",
            x,
            scalar_if_uniform(multiplier),
            scalar_if_uniform(shift),
            rounding="twice",
        )
    multiplier16 = np.minimum((multiplier.astype(I64) + (1 << 15)) >> 16, 0x7FFF).astype(I32)
    return node.elementwise(
        "nn.multiply_fixed", x, scalar_if_uniform(multiplier16), scalar_if_uniform(shift - 16)
    )


def bit_length(node: Emitter, x: Value) -> Value:
    """`int.bit_length` of each element of a non-negative `x`."""
    return node.emit("np.searchsorted", 1 << np.arange(63), x, side="right")


def quantized_range(node: Node, low: float, high: float) -> tuple[int, int]:
    """The integers that represent real `low` and `high` in the node's output, saturated."""
    with np.errstate(over="ignore"):
        steps = (
            round_away(np.array([low, high], F32) / node.quantization.scale)
            + node.quantization.zero_point
        )
    lowest, highest = np.clip(steps.astype(F64), *dtypes.limits(node.dtype))
    return int(lowest), int(highest)


def saturate_to_output(node: Node, steps: Value, limits: tuple[float, float] = _UNBOUNDED) -> Value:
    """Add the output's zero point, clip to the real-valued `limits`, and cast to its dtype."""
    if zero_point := node.quantization.zero_point:
        steps = node.elementwise("np.add", steps, zero_point)
    return node.cast(
        node.elementwise("np.clip", steps, *quantized_range(node, *limits)), node.dtype
    )


def saturate(node: Emitter, steps: Value, element_type: DType, zero_point: int = 0) -> Value:
    """Add `zero_point`, clip to the range of `element_type`, and cast to that type."""
    steps = node.elementwise("np.add", steps, zero_point) if zero_point else steps
    return node.cast(node.elementwise("np.clip", steps, *dtypes.limits(element_type)), element_type)


def table_lookup(node: Emitter, table: Array, x: Value) -> Value:
    """Map `x` through `table`, which has an entry for each integer of its dtype, lowest first."""
    lowest = dtypes.limits(dtype(x))[0]
    order = pending_permutation(x) or range(rank(x))
    # Rolling the table lets a negative integer index it from the end.
    return node.transpose(
        node.emit("np.take", np.roll(table, lowest), node.untranspose(x, order)), order
    )


def as_signed_weights(node: Emitter, w: Operand) -> Operand:
    """View uint8 weights with zero point 0 as int8, which is what early converters meant."""
    if w.dtype != U8 or not w.quantization or w.quantization.zero_points.any():
        return w
    return Operand(node.emit("np.view", w.value, dtype=I8), w.quantization)


def quantize_dynamic(
    node: Emitter, x: Value, axes: list[int], asymmetric: bool
) -> tuple[Value, Value, Value]:
    """Quantize floats to int8 at run time, for a layer with dynamic-range weights.

    The elements along `axes` share a scale. Returns the integers, the scales and the zero points.
    """
    if dtype(x) != F32:
        raise RuleError(
            f"weights that are quantized need an input of f32 or integers, got {x.type}"
        )
    extent = node.emit("nn.extent", x, axis=axes)
    low, high = (node.getitem(extent, [end]) for end in (0, 1))
    quantize_range = _quantize_asymmetric if asymmetric else _quantize_symmetric
    return quantize_range(node, x, low, high)


def _quantize_symmetric(
    node: Emitter, x: Value, low: Value, high: Value
) -> tuple[Value, Value, Value]:
    """Quantize to -127..127 with a zero point of 0. Returns what `quantize_dynamic` does."""
    max_abs = node.emit("np.maximum", node.emit("np.negative", low), high)
    max_abs = node.emit("np.where", node.emit("np.equal", max_abs, 0), 127, max_abs)
    steps = node.emit("np.multiply", x, node.emit("np.divide", 127, max_abs))
    return round_to_int(node, steps, I8), node.emit("np.divide", max_abs, 127), node.constant(0, I8)


def _quantize_asymmetric(
    node: Emitter, x: Value, low: Value, high: Value
) -> tuple[Value, Value, Value]:
    """Map `low` to -128 and `high` to 127. Returns what `quantize_dynamic` does."""
    scale = node.emit("np.divide", node.cast(node.emit("np.subtract", high, low), F64), 255)
    scale = node.emit("np.where", node.emit("np.equal", scale, 0), 1, scale)
    low_steps, high_steps = (
        node.emit("np.divide", node.cast(end, F64), scale) for end in (low, high)
    )
    # The zero point is computed from the end of the range that is nearer to zero.
    low_is_nearer = node.emit("np.less", node.emit("np.subtract", 1, low_steps), high_steps)
    from_low = node.emit("np.subtract", -128, low_steps)
    from_high = node.emit("np.subtract", 127, high_steps)
    zero_point = round_to_int(node, node.emit("np.where", low_is_nearer, from_low, from_high), I8)
    scale = node.cast(scale, F32)
    steps = node.emit("np.multiply", x, node.emit("np.reciprocal", scale))
    return node.emit("nn.quantize", steps, 1, zero_point, rounding="away"), scale, zero_point
