"""FULLY_CONNECTED and BATCH_MATMUL."""

from __future__ import annotations

from typing import Any

import attrs

from mlrt.frontends.emitter import rank, shape
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.linear import LinearOp, dense_op, emit_layer, emit_matmul
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError


@operator("FULLY_CONNECTED", takes="operands")
def fully_connected(
    node: Node,
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: int = 0,
) -> Value:
    if weights_format:
        raise RuleError("shuffled weights are not supported")
    depth = node.size(w.value, -1)
    if not keep_num_dims and shape(x.value)[1:] != (depth,):
        x = attrs.evolve(x, value=node.reshape(x.value, [-1, depth]))
    return emit_layer(node, dense_op(node), x, w, bias)


@operator("BATCH_MATMUL", takes="operands")
def batch_matmul(
    node: Node,
    x: Operand,
    w: Operand,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Value:
    def swap_last_axes(matrices: Value) -> Value:
        return node.transpose(matrices, [*range(rank(matrices) - 2), -1, -2])

    def multiply(a: Value, b: Value, *zero_points: Value, **attributes: Any) -> Value:
        return emit_matmul(node, a, swap_last_axes(b) if adj_y else b, *zero_points, **attributes)

    x = attrs.evolve(x, value=swap_last_axes(x.value)) if adj_x else x
    # Unquantized operands with a wider output type are multiplied in that type.
    if not (x.quantization or w.quantization) and x.dtype.itemsize < node.dtype.itemsize:
        return multiply(*(node.cast(operand.value, node.dtype) for operand in (x, w)))
    op = LinearOp(
        multiply,
        channel_axis=-2 if adj_y else -1,
        shared_scale_axes=[-1],
        asymmetric=asymmetric_quantize_inputs,
    )
    return emit_layer(node, op, x, w, bias=None)
