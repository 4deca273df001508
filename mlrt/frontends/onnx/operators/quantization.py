"""Conversions to and from quantized types, and products of quantized tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.frontends.onnx import tensors
from mlrt.frontends.onnx.registry import Node, dtype, length, operator, rank
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.types import RuleError

Ints = list[int] | None
_U8: DType = np.dtype(np.uint8)


def _is_single(x: Value) -> bool:
    return rank(x) == 0 or length(x) == 1


def _layout(axis: int, block_size: int, *parameters: Value) -> dict[str, Any]:
    return (
        {} if all(map(_is_single, parameters)) else {"axis": axis, "block_size": block_size or None}
    )


def _or_zero(node: Node, zero_point: Value | None, element: DType) -> Value:
    if zero_point is None:
        return node.constant(0, element)
    return node.emit("np.reshape", zero_point, shape=[]) if length(zero_point) == 1 else zero_point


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
    zero = _or_zero(node, y_zero_point, tensors.dtype_of(output_dtype) if output_dtype else _U8)
    if output_dtype and tensors.dtype_of(output_dtype) != dtype(zero):
        raise RuleError(f"output_dtype is not the type of the zero point, {zero.type}")
    real = tensors.dtype_of(precision) if precision else dtype(y_scale)
    if dtypes.is_integer(real):
        real = F64
    elif real.itemsize < (2 if precision else 4):  # A float16 quotient could be many steps off.
        real = F32
    return node.emit(
        "nn.quantize",
        node.cast(x, real),
        node.cast(y_scale, real),
        zero,
        saturate=None if saturate else False,
        **_layout(axis, block_size, y_scale, zero),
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
    real = tensors.dtype_of(output_dtype) if output_dtype else dtype(x_scale)
    scale = x_scale if dtype(x_scale) == real else node.cast(x_scale, F32)
    zero = _or_zero(node, x_zero_point, dtype(x))
    layout = _layout(axis, block_size, scale, zero)
    return node.cast(node.emit("nn.dequantize", x, scale, zero, **layout), real)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize(node: Node, x: Value) -> Sequence[Value]:
    extent = node.emit("nn.extent", x)
    low, high = (node.emit("np.take", extent, node.constant(end)) for end in (0, 1))
    step = node.emit("np.divide", node.emit("np.subtract", high, low), node.constant(255, F32))
    scale = node.emit("np.where", node.emit("np.equal", high, low), node.constant(1, F32), step)
    zero = node.emit("nn.quantize", node.emit("np.negative", low), scale, node.constant(0, _U8))
    return [node.emit("nn.quantize", x, scale, zero), scale, zero]


def _by_row(node: Node, parameter: Value) -> Value:
    """A vector of parameters for a product's left operand has one for each row."""
    if rank(parameter) != 1:
        return parameter
    return node.emit("np.reshape", parameter, shape=[] if length(parameter) == 1 else [-1, 1])


@operator("MatMulInteger", since=10)
def matmul_integer(
    node: Node,
    a: Value,
    b: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
) -> Value:
    a_zero = _by_row(node, _or_zero(node, a_zero_point, dtype(a)))
    return node.emit("nn.matmul_integer", a, b, a_zero, _or_zero(node, b_zero_point, dtype(b)))


def sum_scale(node: Node, left: Value, right: Value) -> Value:
    """The scale of the sums in a product of two quantized tensors."""
    each = (node.emit("np.reshape", x, shape=[]) if length(x) == 1 else x for x in (left, right))
    return node.emit("np.multiply", *(node.cast(x, F32) for x in each))


def requantize(node: Node, sums: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """`sums`, whose scale is `scale`, with the result's own scale and zero point."""
    one = node.constant(1, F32)
    ratio = node.emit("np.divide", scale, sum_scale(node, y_scale, one))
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
        left = node.emit("nn.dequantize", a, one, _by_row(node, a_zero_point))
        sums = node.emit("np.matmul", left, node.emit("nn.dequantize", b, one, b_zero_point))
    scale = sum_scale(node, _by_row(node, a_scale), b_scale)
    return requantize(node, sums, scale, y_scale, y_zero_point)


def _by_filter(node: Node, parameter: Value, w: Value, trailing: int) -> Value:
    """A vector with an entry for each filter, then an axis of 1 for `w`'s from `trailing` on."""
    if _is_single(parameter):
        return parameter
    if (count := rank(w)) is None:
        raise RuleError("parameters for each filter need weights of known rank")
    return node.emit("np.reshape", parameter, shape=[-1, *[1] * (count - trailing)])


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
    taps = getattr(w.type, "shape", ())[2:]
    if (
        kernel_shape
        and taps
        and (len(taps) != len(kernel_shape) or any(map(dims.differ, taps, kernel_shape)))
    ):
        raise RuleError(f"kernel_shape {kernel_shape} does not match the weights, {w.type}")
    explicit = auto_pad in ("NOTSET", "")
    return node.emit(
        "nn.conv_integer",
        x,
        w,
        node.emit("np.reshape", _or_zero(node, x_zero_point, dtype(x)), shape=[]),
        _by_filter(node, _or_zero(node, w_zero_point, dtype(w)), w, 1),
        strides=strides,
        dilations=dilations,
        groups=group,
        pads=pads if explicit else None,
        padding=None if explicit or auto_pad == "VALID" else auto_pad.lower(),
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
        sums = node.emit("np.add", sums, _by_filter(node, b, w, 2))
    scale = sum_scale(node, x_scale, _by_filter(node, w_scale, w, 2))
    return requantize(node, sums, scale, y_scale, y_zero_point)
