"""Translates models in QDQ form to integer kernels.

Such a model has float operators between `DequantizeLinear` and `QuantizeLinear`. Their translators
look here at what produced their inputs, and take the bytes in place of the floats. The conversions
that nothing reads any longer are left to dead code elimination.

Only constant parameters count: one scale for an activation, and one for each column of the weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.static_info import constant_value
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, types
from mlrt_ops.core.dtypes import F32, I32, Array

_U8, _I8 = np.dtype(np.uint8), np.dtype(np.int8)
_SIGN_BIT = 0x80
_MAX_SUM, _MAX_PRODUCT = 2**31 - 1, 255 * 255
_MIN_SCALE, _MAX_SCALE = 2.0**-60, 2.0**30  # The product of two such is a normal float.
_SCALE_TOLERANCE = 1e-6  # A bias's scale is the product of two others, but for its rounding.
_MAX_CHAIN = 8  # The most ops to look back through.
# Kernels that only select elements of their first operand, and so commute with its conversion.
_SELECTIONS = ("np.reshape", "np.transpose", "np.squeeze", "np.expand_dims", "nn.slice")
_SELECTIONS_AND_POOLING = (*_SELECTIONS, "nn.max_pool")


class _Quantized(NamedTuple):
    """Floats that are `scale * (codes - zero)`. Each parameter is a scalar, or is along `axis`."""

    codes: Value
    scale: Array
    zero: Array
    axis: int | None


def _parameter(x: Value) -> Array | None:
    """A constant scale or zero point, as a scalar if its elements are all equal."""
    array = constant_value(x)
    if array is None or not array.size:
        return None
    return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array


def _is_usual(scale: Array) -> bool:
    return scale.dtype == F32 and bool(((scale > _MIN_SCALE) & (scale < _MAX_SCALE)).all())


def _is_constant(x: Value) -> bool:
    """Whether `x` will fold. Quantization-aware training leaves weights to be quantized."""
    for _ in range(_MAX_CHAIN):
        if x.op is None or x.op.name not in (*_SELECTIONS, "np.astype", "nn.quantize"):
            break
        x, *others = x.op.operands
        if any(constant_value(other) is None for other in others):
            return False
    return x.constant is not None


def dequantize(node: Node, x: Value, scale: Value, zero: Value, **granularity: Any) -> Value:
    """Emits `nn.dequantize`, and notes its operands for the operators that read its result."""
    x, zero = as_unsigned(node, x, zero)
    y = node.emit("nn.dequantize", x, scale, zero, **granularity)
    if not granularity.get("block_size"):
        node.scope.module.dequantized[y] = x, scale, zero, granularity.get("axis")
    return y


def _dequantized(node: Node, x: Value) -> _Quantized | None:
    """What `x` was dequantized from, if its parameters are constants."""
    if x not in node.scope.module.dequantized:
        return None
    codes, *parameters, axis = node.scope.module.dequantized[x]
    scale, zero = map(_parameter, parameters)
    if scale is None or zero is None or not _is_usual(scale):
        return None
    if not (scale.ndim or zero.ndim):
        return _Quantized(codes, scale, zero, None)
    rank = len(types.shape_of(codes.type))
    return _Quantized(codes, scale, zero, axis % rank) if axis is not None and rank else None


def _as_bytes(node: Node, x: Value, chain: int = _MAX_CHAIN) -> _Quantized | None:
    """The bytes that `x` stands for. Any selections since their conversion are made of them."""
    if x.op is None or x.op.name not in _SELECTIONS_AND_POOLING:
        found = _dequantized(node, x)
        return found if found and found.zero.dtype in (_U8, _I8) else None
    op = x.op
    if not chain or (source := _as_bytes(node, op.operands[0], chain - 1)) is None:
        return None
    if source.axis is not None:
        if op.name != "np.transpose":
            return None
        rank = len(types.shape_of(x.type))
        axes = [axis % rank for axis in op.attributes.get("axes") or range(rank)[::-1]]
        source = source._replace(axis=axes.index(source.axis))
    return source._replace(
        codes=node.emit(op.name, source.codes, *op.operands[1:], **op.attributes)
    )


def _constant(node: Node, array: Array, trailing_axes: int = 0) -> Value:
    """A scalar, or a vector that is followed by so many axes of size 1."""
    shaped = array.reshape(-1, *[1] * trailing_axes) if array.ndim else array
    return node.constant(shaped, array.dtype)


def conv(node: Node, x: Value, w: Value, bias: Value | None, **window: Any) -> Value | None:
    """A convolution in integers, or None unless `x` and the constant `w` stand for bytes."""
    rank = len(types.shape_of(w.type))

    def multiply(*operands: Value) -> Value:
        return node.emit("nn.conv_integer", *operands, **window)

    return _layer(node, multiply, x, w, bias, 0, rank - 2) if rank > 2 else None


def matmul(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value | None:
    """`x @ w + bias` in integers, or None unless `x` and a constant matrix `w` stand for bytes."""

    def multiply(*operands: Value) -> Value:
        return node.emit("nn.matmul_integer", *operands)

    return _layer(node, multiply, x, w, bias, 1, 0) if len(types.shape_of(w.type)) == 2 else None


def _layer(
    node: Node,
    multiply: Callable[..., Value],
    x: Value,
    w: Value,
    bias: Value | None,
    column_axis: int,
    spatial_axes: int,
) -> Value | None:
    """`multiply` of bytes, plus `bias`, as floats. `column_axis` is that of the weights."""
    shape: Any = types.shape_of(w.type)
    if not (size := dims.static_size(shape)) or (left := _as_bytes(node, x)) is None:
        return None
    right, columns = _as_bytes(node, w), shape[column_axis]
    headroom = _MAX_SUM - size // columns * _MAX_PRODUCT
    if right is None or right.axis not in (None, column_axis) or not _is_constant(right.codes):
        return None
    has_other_bias = bias is not None and types.shape_of(bias.type) != (columns,)
    if left.axis is not None or headroom < 0 or (has_other_bias and spatial_axes):
        return None
    zeros = _constant(node, left.zero), _constant(node, right.zero, len(shape) - column_axis - 1)
    sums, scale = multiply(left.codes, right.codes, *zeros), np.asarray(left.scale * right.scale)
    offsets = None if bias is None or has_other_bias else _int32_bias(node, bias, scale, headroom)
    if offsets is not None:
        sums, bias = node.add(sums, _constant(node, offsets, spatial_axes)), None
    y = node.multiply(node.cast(sums, F32), _constant(node, scale, spatial_axes))
    node.scope.module.scaled_sums.add(y)
    if bias is None:
        return y
    return node.add(y, node.reshape(bias, -1, *[1] * spatial_axes) if spatial_axes else bias)


def _int32_bias(node: Node, bias: Value, scale: Array, headroom: int) -> Array | None:
    """The integers of `bias`, if they can be added as they are to sums whose scale is `scale`."""
    source = _dequantized(node, bias)
    codes = source and constant_value(source.codes)
    if source is None or codes is None or codes.dtype != I32 or source.zero.any():
        return None
    fits = -headroom <= codes.min() and codes.max() <= headroom
    return codes if fits and np.allclose(source.scale, scale, _SCALE_TOLERANCE, 0) else None


def quantize(node: Node, x: Value, scale: Value, zero: Value) -> Value | None:
    """`nn.quantize` of an activation to bytes. Returns None for other uses of that kernel.

    x86 multiplies unsigned bytes by signed ones. So an int8 is computed as a uint8, which is what
    `as_unsigned` then gives to its readers.
    """
    step, offset = constant_value(scale), constant_value(zero)
    if step is None or offset is None or step.size != 1 or offset.ndim or step.ndim > 1:
        return None
    if offset.dtype not in (_U8, _I8) or not _is_usual(step) or _is_constant(x):
        return None
    unsigned = _quantize(node, x, step.reshape(()), _to_unsigned(offset))
    if offset.dtype == _U8:
        return unsigned
    signed = node.cast(node.emit("np.bitwise_xor", unsigned, _SIGN_BIT), _I8)
    node.scope.module.unsigned[signed] = unsigned
    return signed


def _to_unsigned(zero: Array) -> Array:
    return zero if zero.dtype == _U8 else np.asarray(zero.view(_U8) ^ _SIGN_BIT)


def as_unsigned(node: Node, x: Value, zero: Value) -> tuple[Value, Value]:
    """`x` and its zero point, as uint8 if `x` was computed that way."""
    unsigned, offset = node.scope.module.unsigned.get(x), constant_value(zero)
    if unsigned is None or offset is None or offset.dtype != _I8:
        return x, zero
    return unsigned, node.constant(_to_unsigned(offset), _U8)


def _quantize(node: Node, x: Value, scale: Array, zero: Array, chain: int = _MAX_CHAIN) -> Value:
    """Quantizes `x` to uint8, as early as gives the same result. Sums skip their float form."""

    def convert(floats: Value, step: Array | float) -> Value:
        return node.emit("nn.quantize", floats, node.constant(step, F32), _constant(node, zero))

    def early(operand: Value) -> Value:
        return _quantize(node, operand, scale, zero, chain - 1)

    op, module = x.op, node.scope.module
    if op is None or not chain:
        return convert(x, scale)
    if x in module.scaled_sums:  # One product with a ratio, as in `QLinearConv`.
        sums, sums_scale = op.operands
        return convert(node.multiply(sums, node.constant(sums_scale.constant / scale, F32)), 1)
    if op.name == "np.concatenate" and all(v in module.dequantized for v in op.operands):
        return node.emit(op.name, *map(early, op.operands), **op.attributes)
    if _clips_sums(node, x):  # Quantizing keeps the order of numbers.
        limit = op.operands[1] if op.name != "nn.relu" else node.constant(0, F32)
        kernel = "np.minimum" if op.name == "np.minimum" else "np.maximum"
        return node.emit(kernel, early(op.operands[0]), convert(limit, scale))
    source = _as_bytes(node, x)
    if source is None or source.axis is not None or source.zero.dtype != _U8:
        return convert(x, scale)
    return source.codes if (source.scale, source.zero) == (scale, zero) else convert(x, scale)


def _clips_sums(node: Node, x: Value) -> bool:
    """Whether `x` is the result of an integer kernel, with a constant limit or two."""
    for _ in range(2):
        if x.op is None or x.op.name not in ("nn.relu", "np.maximum", "np.minimum"):
            break
        x, *limits = x.op.operands
        arrays = list(map(constant_value, limits))
        if any(limit is None or limit.ndim or np.isnan(limit) for limit in arrays):
            break
        if x in node.scope.module.scaled_sums:
            return True
    return False
