"""Operators that read shapes, create tensors from them, or reshape, join and split tensors."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.emitter import (
    rank,
)
from mlrt.frontends.lowerings import layout
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.fused_activation import apply_activation
from mlrt.frontends.tflite.quantized_math import U8, dequantize, quantize, round_to_int
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.types import RuleError

operator("RANK", takes="integers")(layout.rank_of)
operator("FILL", takes="integers")(layout.fill)
operator("ZEROS_LIKE", takes="integers")(layout.zeros_like)
operator("RANGE")(layout.arange)
operator("SQUEEZE", takes="integers")(layout.squeeze)
operator("EXPAND_DIMS", takes="integers")(layout.expand_dims)
operator("TRANSPOSE", takes="integers")(layout.transpose)
operator("BROADCAST_TO", takes="integers")(layout.broadcast_to)
operator("TILE", takes="integers")(layout.tile)
operator("PACK", takes="integers")(layout.pack)
operator("SPLIT_V", takes="integers")(layout.split_v)
operator("REVERSE_V2", takes="integers")(layout.reverse)


@operator("SHAPE", takes="integers")
def shape(node: Node, x: Value) -> Value:
    return node.cast(node.emit("np.shape", x), node.dtype)


@operator("DENSIFY", takes="integers")
def densify(node: Node, x: Value) -> Value:
    """Return `x` unchanged, since sparse constants are made dense when they are decoded."""
    return x


@operator("RESHAPE", takes="integers")
def reshape(
    node: Node, x: Value, sizes: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    """Reshape to the second input if that is a vector, and otherwise to `new_shape`."""
    if sizes is None or rank(sizes) != 1:
        # Old converters wrote [0] for a scalar.
        return node.reshape(x, [] if list(new_shape) == [0] else new_shape)
    return layout.reshape(node, x, sizes)


@operator("BROADCAST_ARGS")
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    return node.cast(layout.broadcast_shapes(node, a, b), node.dtype)


@operator("CONCATENATION", takes="integers")
def concatenate(
    node: Node, first: Value, *others: Value, axis: int = 0, fused_activation_function: int = 0
) -> Value:
    joined = layout.concatenate(node, [first, *others], axis)
    return apply_activation(node, joined, fused_activation_function)


@quantized("CONCATENATION")
def concatenate_quantized(
    node: Node, *parts: Operand, axis: int = 0, fused_activation_function: int = 0
) -> Value:
    """Requantize each part to the output's quantization, and concatenate."""
    if fused_activation_function:
        raise RuleError("a fused activation is not supported here")

    def requantize(x: Operand) -> Value:
        if x.quantization.equals(node.quantization):
            return x.value
        if x.dtype != U8:  # LiteRT requantizes only uint8.
            return quantize(node, dequantize(node, x), node.outputs[0])
        # The ratio is computed in float32, in LiteRT's order.
        ratio = x.quantization.scale * (1 / node.quantization.scale)
        steps = node.elementwise("np.multiply", node.cast(x.value, dtypes.F32), ratio)
        steps = node.elementwise("np.subtract", steps, x.quantization.zero_point * ratio)
        return round_to_int(node, steps, node.dtype, node.quantization.zero_point)

    return concatenate(node, *map(requantize, parts), axis=axis)


@operator("UNPACK", takes="integers")
def unpack(node: Node, x: Value, *, axis: int = 0) -> Sequence[Value]:
    return layout.unpack(node, x, axis=axis, num=len(node.outputs))


@operator("SPLIT", takes="integers")
def split(node: Node, axis: Value, x: Value) -> Sequence[Value]:
    return layout.split(node, axis, x, num_split=len(node.outputs))
