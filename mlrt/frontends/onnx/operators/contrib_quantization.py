"""The quantized operators in onnxruntime's `com.microsoft` domain, which its quantizer emits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt.frontends.onnx import registry
from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node, as_sequence
from mlrt.frontends.onnx.operators import quantization, recurrent
from mlrt.frontends.onnx.operators.quantization import accumulator_scale, dequantize, quantize
from mlrt.frontends.onnx.registry import NEWEST_OPSET, contrib_operator
from mlrt.frontends.onnx.static_info import dtype, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.dtypes import F32, F64
from mlrt_ops.core.types import RuleError

_PACKED_WIDTHS = (2, 4, 8)
# The `accuracy_level` that lets the input be rounded to int8. The others allow float32 or 16-bit
# floats, and all get float32.
_INT8_ACCURACY = 4
_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# The value of each 4-bit code of bitsandbytes, by `quant_type`. Type 0 is FP4, a 4-bit float.
# Type 1 is NF4, the quantiles of a normal distribution.
_BNB4_CODEBOOKS = {
    0: [*_FP4_MAGNITUDES, *(-size for size in _FP4_MAGNITUDES)],
    1: [
        *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
}


def _call_standard(
    name: str, opset: int, node: Node, /, *inputs: Value, **attributes: Any
) -> Value:
    """Emit a standard operator, and return its first output."""
    if (translator := registry.translator_for(name, opset)) is None:
        raise RuleError(f"there is no {name} at opset {opset}")
    return as_sequence(translator(node, *inputs, **attributes))[0]


def _compute_in_floats(
    node: Node, function: Callable[..., Any], count: int, inputs: Sequence[Value | None]
) -> Value:
    """Dequantize `count` tensors, apply `function(node, *tensors)`, and quantize the result.

    `inputs` has (tensor, scale, zero point) for each, and then the result's scale and zero point.
    Any zero point may be omitted.
    """
    padded: list[Any] = [*inputs, None]
    result_parameter_count = len(inputs) - 3 * count
    tensors_and_scales = (*inputs[:-2:3], *inputs[1:-2:3])
    if result_parameter_count not in (1, 2) or None in tensors_and_scales:
        raise RuleError("needs a scale for each input, and then one for the result")
    floats = [dequantize(node, *padded[start : start + 3]) for start in range(0, 3 * count, 3)]
    scale, zero = padded[3 * count : 3 * count + 2]
    return quantize(node, function(node, *floats), scale, zero or node.zero(dtype(padded[0])))


def _qlinear_op(
    name: str,
    count: int,
    node: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    other: Value | None = None,
    other_scale: Value | None = None,
    other_zero: Value | None = None,
    /,
    *rest: Value,
    channels_last: int = 0,
    opset: int = NEWEST_OPSET,
    **attributes: Any,
) -> Value:
    """The quantized form of the standard operator `name`, which has `count` inputs (1 or 2).

    With one input, `other` and `other_scale` hold the result's scale and zero point.
    """
    inputs = [x, scale, zero, other, other_scale, other_zero, *rest][: 3 * count + 2]
    function = functools.partial(_call_standard, name, opset, **attributes)
    if not channels_last:
        return _compute_in_floats(node, function, count, inputs)
    order = [0, len(require_shape(x)) - 1, *range(1, len(require_shape(x)) - 1)]
    inputs[0] = node.emit("np.transpose", x, axes=order)
    y = _compute_in_floats(node, function, count, inputs)
    return node.emit("np.transpose", y, axes=np.argsort(order).tolist())


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool"):
    _count = 2 if _name in ("Add", "Mul") else 1
    contrib_operator(f"QLinear{_name}")(functools.partial(_qlinear_op, _name, _count))
contrib_operator("QuantizeLinear")(quantize)
contrib_operator("DequantizeLinear")(dequantize)


@contrib_operator("QLinearGlobalAveragePool")
def global_average_pool(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    channels_last: int = 0,
) -> Value:
    """Average over the spatial axes: sum exactly, and divide as part of the requantization.

    The sums are in float64, since native code sums only a few integers.
    """
    axes = node.index(node.arange(node.rank_of(x)), "1:-1" if channels_last else "2:")
    count = node.emit("np.prod", node.emit("np.take", node.shape_of(x), axes))
    centred = node.subtract(node.cast(x, F64), node.cast(node.to_scalar(x_zero), F64))
    sums = node.emit("np.sum", centred, axes, keepdims=True)
    divisor = node.multiply(y_scale, node.cast(count, F32))
    return quantization.requantize(node, sums, node.to_scalar(x_scale), divisor, y_zero)


@contrib_operator("QLinearConcat")
def concatenate(node: Node, y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    join = functools.partial(_call_standard, "Concat", NEWEST_OPSET, axis=axis)
    return _compute_in_floats(node, join, len(inputs) // 3, [*inputs, y_scale, y_zero])


@contrib_operator("QLinearWhere")
def where(node: Node, condition: Value, *inputs: Value) -> Value:
    return _compute_in_floats(node, lambda _, *x: node.emit("np.where", condition, *x), 2, inputs)


@contrib_operator("QGemm")
def gemm(
    node: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Translate QGemm. The result is quantized if there is a `y_scale`, and otherwise float32."""
    a, b = (
        node.emit("np.transpose", node.with_rank(x, 2)) if swap else node.with_rank(x, 2)
        for x, swap in ((a, transA), (b, transB))
    )
    sums = quantization.matmul_integer(node, a, b, a_zero, b_zero)
    sums = node.add(sums, c) if c else sums
    scale = accumulator_scale(node, node.multiply(a_scale, alpha), b_scale)
    if y_scale is None:
        return node.multiply(node.cast(sums, F32), scale)
    return quantization.requantize(node, sums, scale, y_scale, y_zero or node.zero(dtype(a)))


@contrib_operator("MatMulIntegerToFloat")
def matmul_to_float(
    node: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = node.cast(quantization.matmul_integer(node, a, b, a_zero, b_zero), F32)
    y = node.multiply(sums, accumulator_scale(node, a_scale, b_scale))
    return node.cast(node.add(y, node.cast(bias, F32)) if bias else y, dtype(a_scale))


@contrib_operator("DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    quantized, scale, zero = quantization.dynamic_quantize(node, a)
    return matmul_to_float(node, quantized, b, scale, b_scale, zero, b_zero, bias)


@contrib_operator("DynamicQuantizeLSTM")
def dynamic_lstm(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *parameters: Value,
    **attributes: Any,
) -> Sequence[Value]:
    """An LSTM in floats whose whole input, and hidden state at each step, are rounded to 8 bits.

    `parameters` are the scale and zero point of `w`, and then those of `r`.
    """

    def round_to_8_bits(node: Node, x: Value) -> Value:
        return dequantize(node, *quantization.dynamic_quantize(node, x))

    def dequantize_weights(weights: Value, scale: Value, zero: Value) -> Value:
        scale_and_zero = (node.reshape(v, node.dim(weights, 0), 1, -1) for v in (scale, zero))
        return node.emit(
            "np.transpose", node.emit("nn.dequantize", weights, *scale_and_zero), axes=[0, 2, 1]
        )

    w, r = dequantize_weights(w, *parameters[:2]), dequantize_weights(r, *parameters[2:])
    inputs = round_to_8_bits(node, x), w, r, b, lengths, h, c, peepholes
    return recurrent.lstm(node, *inputs, transform_state=round_to_8_bits, **attributes)


def _unpack_bits(node: Node, packed: Value, bits: int, high_first: bool = False) -> Value:
    """Cut each byte along the last axis into fields of `bits` bits, by default low bits first."""
    shifts = decode_enum(
        "bits", bits, {width: list(range(0, 8, width)) for width in _PACKED_WIDTHS}
    )
    if bits == 8:
        return packed
    column = node.emit("np.expand_dims", packed, axis=-1)
    fields = [
        node.emit("np.bitwise_and", node.emit("np.right_shift", column, shift), (1 << bits) - 1)
        for shift in (shifts[::-1] if high_first else shifts)
    ]
    length = node.multiply(node.dim(packed, -1), len(shifts))
    joined = node.emit("np.concatenate", *fields, axis=-1)
    return node.reshape(joined, node.shape_of(packed, end=-1), length)


@contrib_operator("MatMulNBits")
def matmul_n_bits(
    node: Node,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`a @ W.T`, where W is (N, K), packed in `bits` bits, and quantized in blocks."""
    if weight_prepacked:
        raise ValueError(
            "its weights are in the layout of one kind of GPU (weight_prepacked); "
            "use the model's export for a CPU"
        )
    if min(K, N, block_size) < 1:
        raise RuleError(f"K, N and block_size must be positive, got {K}, {N} and {block_size}")
    decode_enum("bits", bits, dict.fromkeys(_PACKED_WIDTHS, True))
    scales = node.reshape(scales, N, -1)
    if zeros is None:
        zeros = node.constant(1 << (bits - 1), dtype(b))
    elif dtypes.is_integer(dtype(zeros)):
        zeros = _unpack_bits(node, node.reshape(zeros, N, -1), bits)
        zeros = node.index(zeros, ":, :?", node.dim(scales, 1))
    else:
        zeros = node.reshape(zeros, N, -1)
    y = node.emit(
        "nn.matmul_quantized",
        node.widen(a),
        node.reshape(b, N, -1),
        scales,
        zeros,
        groups and node.index(groups, f":{K}"),
        depth=K,
        bits=bits,
        block_size=block_size,
        round_input=(accuracy_level == _INT8_ACCURACY and groups is None) or None,
    )
    return node.narrow(node.add(y, node.widen(bias)) if bias else y, dtype(a))


@contrib_operator("MatMulBnb4")
def matmul_bnb4(
    node: Node,
    a: Value,
    b: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """Matmul by (N, K) weights that are 4-bit indices into a codebook, with a scale per block."""
    codes = node.index(_unpack_bits(node, b, 4, high_first=True), f":{N * K}")
    unscaled = node.emit(
        "np.take", node.constant(decode_enum("quant_type", quant_type, _BNB4_CODEBOOKS), F32), codes
    )
    weights = dequantize(node, unscaled, node.cast(scales, F32), axis=0, block_size=block_size)
    weights = node.reshape(weights, N, K)
    weights = node.emit("np.transpose", weights) if transB else weights
    return node.narrow(node.emit("np.matmul", node.widen(a), weights), dtype(a))


@contrib_operator("GatherBlockQuantized")
def gather_block_quantized(
    node: Node,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Gather from a table that is quantized in blocks, and dequantize as little as possible."""
    ndim = len(require_shape(data))
    axis, block_axis = (type_rules.normalize_axis(a, ndim) for a in (gather_axis, quantize_axis))
    is_packed = dtype(data) == np.uint8

    def dequantize_blocks(quantized: Value, scales: Value, zeros: Value | None) -> Value:
        if is_packed:
            quantized, blocks = _unpack_bits(node, quantized, bits), node.dim(scales, -1)
            default_zero = node.constant(1 << (bits - 1), dtype(data))
            if zeros is None:
                zeros = default_zero
            else:
                zeros = node.index(_unpack_bits(node, zeros, bits), "..., :?", blocks)
        # A gather can change the rank, so an axis after the gathered one is counted from the end.
        dequantize_axis = block_axis - ndim if block_axis > axis else block_axis
        return dequantize(
            node, quantized, scales, zeros, axis=dequantize_axis, block_size=block_size
        )

    if block_axis == axis:
        return node.emit("np.take", dequantize_blocks(data, scales, zeros), indices, axis=axis)
    quantized, scales = (node.emit("np.take", x, indices, axis=axis) for x in (data, scales))
    return dequantize_blocks(
        quantized, scales, zeros and node.emit("np.take", zeros, indices, axis=axis)
    )
