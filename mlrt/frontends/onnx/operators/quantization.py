"""Conversions to and from quantized types, and matmul and convolution of quantized tensors.

A quantized element `q` represents `scale * (q - zero_point)`. A scale or a zero point is called a
*parameter* here. A parameter applies to the whole tensor, or along an axis, or to blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.frontends.onnx import qdq, type_protos
from mlrt.frontends.onnx.attributes import Ints, decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators.conv import check_kernel_shape
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype, rank, static_length
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.types import RuleError
from mlrt_ops.kernels import gguf

_U8: DType = np.dtype(np.uint8)


def _is_per_tensor(x: Value) -> bool:
    return rank(x) == 0 or static_length(x) == 1


def _granularity(axis: int, block_size: int, *parameters: Value) -> dict[str, Any]:
    """The kernel attributes that say whether the parameters are per tensor, axis or block."""
    if all(map(_is_per_tensor, parameters)):
        return {}
    return {"axis": axis, "block_size": block_size or None}


def _scalar_if_single(node: Node, x: Value) -> Value:
    return node.emit("np.reshape", x, shape=[]) if static_length(x) == 1 else x


def _zero_point_or_default(node: Node, zero_point: Value | None, element: DType) -> Value:
    """The zero point, as a scalar if it has one element. If omitted, a 0 of dtype `element`."""
    if zero_point is None:
        return node.constant(0, element)
    return _scalar_if_single(node, zero_point)


@operator("QuantizeLinear", since=10)
def quantize(
    node: Node,
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = _zero_point_or_default(
        node, y_zero_point, type_protos.dtype_of(output_dtype) if output_dtype else _U8
    )
    if output_dtype and type_protos.dtype_of(output_dtype) != dtype(zero):
        raise RuleError(f"output_dtype is not the type of the zero point, {zero.type}")
    float_dtype = type_protos.dtype_of(precision) if precision else dtype(y_scale)
    # A float16 quotient could be many steps off, so it is used only if `precision` asks for it.
    min_itemsize = 2 if precision else 4
    if dtypes.is_integer(float_dtype):
        float_dtype = F64
    elif float_dtype.itemsize < min_itemsize:
        float_dtype = F32
    x, y_scale = node.cast(x, float_dtype), node.cast(y_scale, float_dtype)
    if (activation := qdq.quantize(node, x, y_scale, zero)) is not None:
        return activation
    return node.emit(
        "nn.quantize",
        x,
        y_scale,
        zero,
        saturate=None if saturate else False,
        **_granularity(axis, block_size, y_scale, zero),
    )


@operator("DequantizeLinear", since=10)
def dequantize(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    float_dtype = type_protos.dtype_of(output_dtype) if output_dtype else dtype(x_scale)
    scale = x_scale if dtype(x_scale) == float_dtype == F64 else node.cast(x_scale, F32)
    zero = _zero_point_or_default(node, x_zero_point, dtype(x))
    granularity = _granularity(axis, block_size, scale, zero)
    return node.narrow(qdq.dequantize(node, x, scale, zero, **granularity), float_dtype)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize(node: Node, x: Value) -> Sequence[Value]:
    """Quantize to uint8 over the range of `x` and 0. Also returns the scale and the zero point."""
    extent = node.emit("nn.extent", x)
    low, high = (node.emit("np.take", extent, node.constant(end)) for end in (0, 1))
    step = node.emit("np.divide", node.emit("np.subtract", high, low), node.constant(255, F32))
    scale = node.emit("np.where", node.emit("np.equal", high, low), node.constant(1, F32), step)
    zero = node.emit("nn.quantize", node.emit("np.negative", low), scale, node.constant(0, _U8))
    return [node.emit("nn.quantize", x, scale, zero), scale, zero]


@operator("DequantizePacked")
def dequantize_packed(
    node: Node, x: Value, *, format: str, shape: list[int], output_dtype: int = 1
) -> Value:
    """Decode bytes that hold blocks in one of GGUF's quantized formats."""
    name = decode_enum("format", format, {f"gguf:{name}": name for name in gguf.FORMATS})
    if not shape or min(shape) < 0 or shape[-1] % gguf.FORMATS[name][0]:
        raise RuleError(f"rows of shape {shape} are not whole blocks of {format}")
    y = node.emit("np.reshape", node.emit("nn.decode_gguf", x, format=name), shape=shape)
    return node.cast(y, type_protos.dtype_of(output_dtype))


def _reshape_per_row(node: Node, parameter: Value) -> Value:
    """Reshape a parameter of a matmul's left operand: a vector has an element for each row."""
    if rank(parameter) != 1:
        return parameter
    return node.emit(
        "np.reshape", parameter, shape=[] if static_length(parameter) == 1 else [-1, 1]
    )


@operator("MatMulInteger", since=10)
def matmul_integer(
    node: Node,
    a: Value,
    b: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
) -> Value:
    a, a_zero = qdq.as_unsigned(node, a, _zero_point_or_default(node, a_zero_point, dtype(a)))
    a_zero = _reshape_per_row(node, a_zero)
    return node.emit(
        "nn.matmul_integer", a, b, a_zero, _zero_point_or_default(node, b_zero_point, dtype(b))
    )


def accumulator_scale(node: Node, left: Value, right: Value) -> Value:
    """The scale of the integer sums in a matmul or convolution, from its operands' scales."""
    scales = (_scalar_if_single(node, x) for x in (left, right))
    return node.emit("np.multiply", *(node.cast(x, F32) for x in scales))


def requantize(node: Node, sums: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """Convert `sums`, whose scale is `scale`, to the output's scale and zero point."""
    one = node.constant(1, F32)
    ratio = node.emit("np.divide", scale, accumulator_scale(node, y_scale, one))
    return quantize(node, node.emit("np.multiply", node.cast(sums, F32), ratio), one, y_zero)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    node: Node,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    if dtypes.is_integer(dtype(a)) and dtypes.is_integer(dtype(b)):
        sums = matmul_integer(node, a, b, a_zero_point, b_zero_point)
    else:
        one = node.constant(1, F32)
        left = node.emit("nn.dequantize", a, one, _reshape_per_row(node, a_zero_point))
        sums = node.emit("np.matmul", left, node.emit("nn.dequantize", b, one, b_zero_point))
    scale = accumulator_scale(node, _reshape_per_row(node, a_scale), b_scale)
    return requantize(node, sums, scale, y_scale, y_zero_point)


def _reshape_per_filter(node: Node, parameter: Value, w: Value, first_axis: int) -> Value:
    """Reshape a vector with an element per filter to (filters, 1, ...), so that it broadcasts.

    There is a 1 for each axis of `w` from `first_axis` on. So `first_axis` is 1 to broadcast with
    the weights, and 2 to broadcast with the output.
    """
    if _is_per_tensor(parameter):
        return parameter
    if (ndim := rank(w)) is None:
        raise RuleError("parameters for each filter need weights of known rank")
    return node.emit("np.reshape", parameter, shape=[-1, *[1] * (ndim - first_axis)])


@operator("ConvInteger", since=10)
def conv_integer(
    node: Node,
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    check_kernel_shape(w, kernel_shape)
    x, x_zero = qdq.as_unsigned(node, x, _zero_point_or_default(node, x_zero_point, dtype(x)))
    has_explicit_pads = auto_pad in ("NOTSET", "")
    return node.emit(
        "nn.conv_integer",
        x,
        w,
        node.emit("np.reshape", x_zero, shape=[]),
        _reshape_per_filter(
            node, _zero_point_or_default(node, w_zero_point, dtype(w)), w, first_axis=1
        ),
        strides=strides,
        dilations=dilations,
        groups=group,
        pads=pads if has_explicit_pads else None,
        padding=None if has_explicit_pads or auto_pad == "VALID" else auto_pad.lower(),
    )


@operator("QLinearConv", since=10)
def qlinear_conv(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    b: Value | None = None,
    **window: Any,
) -> Value:
    sums = conv_integer(node, x, w, x_zero_point, w_zero_point, **window)
    if b is not None:
        sums = node.emit("np.add", sums, _reshape_per_filter(node, b, w, first_axis=2))
    scale = accumulator_scale(node, x_scale, _reshape_per_filter(node, w_scale, w, first_axis=2))
    return requantize(node, sums, scale, y_scale, y_zero_point)
