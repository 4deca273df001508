"""Applies weights and a bias to an input, for matmuls, convolutions and recurrent layers.

There are three cases: floats by floats, integers by integers, and floats by quantized weights
("hybrid" or dynamic-range quantization), where the input is quantized at run time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

from mlrt.frontends.emitter import I32, dtype, rank
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.fused_activation import activation_range, apply_activation
from mlrt.frontends.tflite.quantized_math import (
    as_signed_weights,
    dequantize,
    quantize_dynamic,
    quantized_range,
    rescale,
    round_to_int,
    saturate_to_output,
    scalar_if_uniform,
)
from mlrt.frontends.tflite.schema import Quantization
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, I64, DType
from mlrt_ops.core.types import RuleError

# `multiply(x, w)` for floats, or `multiply(x, w, x_zero_point, w_zero_point, dtype=accumulator)`
# for integers. The result has its channels last.
Multiply: TypeAlias = Callable[..., Value]
_INT32 = 2  # TFLite's TensorType code for int32.


@attrs.frozen
class LinearOp:
    """A matmul or a convolution, and how its operands may be quantized."""

    multiply: Multiply
    channel_axis: int  # The weights' output-channel axis, along which their scale may vary.
    shared_scale_axes: list[int]  # In the hybrid case, the input's axes that share one scale.
    asymmetric: bool  # In the hybrid case, whether the input gets a zero point.


def accumulate(node: Node, op: LinearOp, x: Operand, w: Operand, bias: Operand | None) -> Value:
    """Multiply `x` by `w`, and add `bias`.

    If both are quantized, the result is the integer accumulator, whose scale is the product of
    their scales. Otherwise the result is floats.
    """
    if w.quantization.block_size:
        return _accumulate_blockwise(node, op, x, w, bias)
    axis = w.quantization.axis
    if w.quantization.scales.size > 1 and axis != op.channel_axis % rank(w.value):
        raise RuleError(f"its weights have scales along axis {axis}, not their channels")
    if not w.quantization:
        if x.quantization:
            raise RuleError("its input is quantized, but its weights are not")
        weights = node.cast(w.value, x.dtype) if dtypes.is_float(w.dtype) else w.value
        total = op.multiply(x.value, weights)
    elif x.quantization:
        zero_points = (node.constant(a.quantization.zero_point, a.dtype) for a in (x, w))
        total = op.multiply(x.value, w.value, *zero_points, dtype=_accumulator_dtype(node, x, bias))
    else:
        total = _multiply_hybrid(node, op, x, w)
    if bias is None:
        return total
    offsets = bias.value if x.quantization else node.cast(dequantize(node, bias), dtype(total))
    return node.elementwise("np.add", total, node.reshape(offsets, [-1]))


def _accumulator_dtype(node: Node, x: Operand, bias: Operand | None) -> DType:
    """The dtype of an integer layer's sums: that of the bias, or else int32 or int64."""
    if bias:
        return bias.dtype
    if x.dtype.itemsize == 1 or node.operator.options.get("quantized_bias_type") == _INT32:
        return I32
    return I64


def _multiply_hybrid(node: Node, op: LinearOp, x: Operand, w: Operand) -> Value:
    """Quantize a float input to int8, multiply in integers, and scale the sums back to floats."""
    w = as_signed_weights(node, w)
    x_int8, scales, zero_point = quantize_dynamic(
        node, x.value, op.shared_scale_axes, op.asymmetric
    )
    w_zero_point = node.constant(w.quantization.zero_point, w.dtype)
    total = node.cast(op.multiply(x_int8, w.value, zero_point, w_zero_point, dtype=I32), F32)
    scales = node.elementwise("np.multiply", scales, scalar_if_uniform(w.quantization.scales))
    return node.elementwise("np.multiply", total, scales)


def _accumulate_blockwise(
    node: Node, op: LinearOp, x: Operand, w: Operand, bias: Operand | None
) -> Value:
    """`accumulate` for blockwise weights: round the input to int8, but sum in floats."""
    x_int8, scales, zero_point = quantize_dynamic(
        node, x.value, op.shared_scale_axes, asymmetric=True
    )
    rounded = Operand(node.emit("nn.dequantize", x_int8, scales, zero_point), x.quantization)
    return accumulate(node, op, rounded, Operand(dequantize(node, w), Quantization()), bias)


def emit_matmul(node: Node, *operands: Value, **attributes: Any) -> Value:
    """A `Multiply` for matrices. Only the integer form has attributes."""
    return node.emit("nn.matmul_integer" if attributes else "np.matmul", *operands, **attributes)


def dense_op(node: Node) -> LinearOp:
    """`x @ w.T`, for weights that have one row for each output channel."""

    def multiply(x: Value, w: Value, *zero_points: Value, **attributes: Any) -> Value:
        return emit_matmul(node, x, node.transpose(w, [1, 0]), *zero_points, **attributes)

    asymmetric = node.operator.options.get("asymmetric_quantize_inputs", False)
    return LinearOp(multiply, channel_axis=0, shared_scale_axes=[-1], asymmetric=asymmetric)


def emit_layer(node: Node, op: LinearOp, x: Operand, w: Operand, bias: Operand | None) -> Value:
    """The output of a whole layer: accumulate, requantize, and apply the fused activation."""
    total = accumulate(node, op, x, w, bias)
    activation = node.operator.options.get("fused_activation_function", 0)
    if not x.quantization:
        return apply_activation(node, total, activation)
    if dtypes.is_float(node.dtype):
        floats = node.cast(total, F32)
        real = node.elementwise("np.multiply", floats, w.quantization.scales * x.quantization.scale)
        return apply_activation(node, real, activation)
    if not node.quantization and node.dtype == dtype(total):
        return total
    ratio = w.quantization.scales.astype(F64) * x.scale / node.scale
    if node.name == "FULLY_CONNECTED":  # LiteRT rescales this operator alone in float64.
        steps = node.elementwise("np.multiply", node.cast(total, F64), scalar_if_uniform(ratio))
        result = round_to_int(node, steps, node.dtype, node.quantization.zero_point)
        limits = quantized_range(node, *activation_range(activation))
        return node.elementwise("np.clip", result, *limits) if activation else result
    return saturate_to_output(node, rescale(node, total, ratio), activation_range(activation))
