"""QUANTIZE, DEQUANTIZE and FAKE_QUANT."""

from __future__ import annotations

import numpy as np

from mlrt.frontends.emitter import I32
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.quantized_math import (
    dequantize,
    quantize,
    rescale,
    round_to_int,
    saturate_to_output,
    subtract_zero_point,
)
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32
from mlrt_ops.core.types import RuleError
from mlrt_ops.kernels.quantization import round_away


@operator("DEQUANTIZE", takes="operands")
def dequantize_op(node: Node, x: Operand) -> Value:
    """Dequantize integers, or widen float16."""
    if dtypes.is_integer(x.dtype) and not x.quantization:
        raise RuleError("its input has no scale")
    return node.cast(dequantize(node, x), node.dtype)


@operator("QUANTIZE", takes="operands")
def quantize_op(node: Node, x: Operand) -> Value:
    """Quantize floats, or requantize integers."""
    if dtypes.is_float(x.dtype):
        return quantize(node, x.value, node.outputs[0])
    steps = rescale(node, subtract_zero_point(node, x), x.scale / node.scale)
    return saturate_to_output(node, steps)


@operator("FAKE_QUANT")
def fake_quant(
    node: Node, x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool = False
) -> Value:
    """Round to a grid from `min` to `max`, which is first nudged so that zero lies on it."""
    if not (2 <= num_bits <= 16 and min < max):
        raise RuleError(f"cannot quantize the range from {min} to {max} to {num_bits} bits")
    step_count = 2**num_bits - 1 - narrow_range
    scale = (np.float32(max) - np.float32(min)) / np.float32(step_count)
    zero_point = np.clip(round_away(-min / scale + narrow_range) - narrow_range, 0, step_count)
    low, high = -zero_point * scale, (step_count - zero_point) * scale
    offset = node.elementwise("np.subtract", node.elementwise("np.clip", x, low, high), low)
    steps = round_to_int(node, node.elementwise("np.multiply", offset, 1 / scale), I32)
    return node.elementwise(
        "np.add", node.elementwise("np.multiply", node.cast(steps, F32), scale), low
    )
