"""What onnxruntime's quantizer emits in its own domain, beside the standard's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt.frontends.onnx import registry
from mlrt.frontends.onnx.operators import quantization, recurrent
from mlrt.frontends.onnx.operators.quantization import dequantize, quantize, sum_scale
from mlrt.frontends.onnx.registry import NEWEST_OPSET, Given, Node, choice, dtype, shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.dtypes import F32, I64
from mlrt_ops.core.types import RuleError

# What each of 16 codes stands for: the floats of 4 bits, and the quantiles of a normal curve.
_SIZES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODES = {
    0: [*_SIZES, *(-size for size in _SIZES)],
    1: [
        *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
}


def operator(name: str) -> Callable[[Given], Given]:
    return registry.operator(f"com.microsoft.{name}")


def _standard(name: str, opset: int, node: Node, /, *inputs: Value, **attributes: Any) -> Value:
    if (translator := registry.translator_for(name, opset)) is None:
        raise RuleError(f"there is no {name} at opset {opset}")
    results = translator(node, *inputs, **attributes)
    return results if isinstance(results, Value) else results[0]


def _through_reals(
    node: Node, function: Callable[..., Any], count: int, given: Sequence[Value | None]
) -> Value:
    """`given` has `count` inputs, each with its scale and zero point, and then the result's."""
    padded: list[Any] = [*given, None]
    if len(given) - 3 * count not in (1, 2) or None in (*given[:-2:3], *given[1:-2:3]):
        raise RuleError("needs a scale for each input, and then one for the result")
    reals = [dequantize(node, *padded[at : at + 3]) for at in range(0, 3 * count, 3)]
    scale, zero = padded[3 * count : 3 * count + 2]
    return quantize(node, function(node, *reals), scale, zero or node.zero(dtype(padded[0])))


def _like_standard(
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
    """With one input, the second one's places hold the result's scale and zero point."""
    given = [x, scale, zero, other, other_scale, other_zero, *rest][: 3 * count + 2]
    function = functools.partial(_standard, name, opset, **attributes)
    if not channels_last:
        return _through_reals(node, function, count, given)
    order = [0, len(shape(x)) - 1, *range(1, len(shape(x)) - 1)]
    given[0] = node.emit("np.transpose", x, axes=order)
    y = _through_reals(node, function, count, given)
    return node.emit("np.transpose", y, axes=np.argsort(order).tolist())


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool"):
    _count = 2 if _name in ("Add", "Mul") else 1
    operator(f"QLinear{_name}")(functools.partial(_like_standard, _name, _count))
operator("QuantizeLinear")(quantize)
operator("DequantizeLinear")(dequantize)


@operator("QLinearGlobalAveragePool")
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
    """The sums are of integers, and the division by their count is part of the rescaling."""
    axes = node.index(node.arange(node.size(node.sizes(x), 0)), "1:-1" if channels_last else "2:")
    count = node.emit("np.prod", node.emit("np.take", node.sizes(x), axes))
    steps = node.subtract(node.cast(x, I64), node.cast(node.scalar(x_zero), I64))
    sums = node.emit("np.sum", steps, axes, keepdims=True)
    divisor = node.multiply(y_scale, node.cast(count, F32))
    return quantization.requantize(node, sums, node.scalar(x_scale), divisor, y_zero)


@operator("QLinearConcat")
def concatenate(node: Node, y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    join = functools.partial(_standard, "Concat", NEWEST_OPSET, axis=axis)
    return _through_reals(node, join, len(inputs) // 3, [*inputs, y_scale, y_zero])


@operator("QLinearWhere")
def where(node: Node, condition: Value, *inputs: Value) -> Value:
    return _through_reals(node, lambda _, *x: node.emit("np.where", condition, *x), 2, inputs)


@operator("QGemm")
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
    a, b = (
        node.emit("np.transpose", node.with_rank(x, 2)) if swap else node.with_rank(x, 2)
        for x, swap in ((a, transA), (b, transB))
    )
    sums = quantization.matmul_integer(node, a, b, a_zero, b_zero)
    sums = node.add(sums, c) if c else sums
    scale = sum_scale(node, node.multiply(a_scale, alpha), b_scale)
    if y_scale is None:
        return node.multiply(node.cast(sums, F32), scale)
    return quantization.requantize(node, sums, scale, y_scale, y_zero or node.zero(dtype(a)))


@operator("MatMulIntegerToFloat")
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
    y = node.multiply(sums, sum_scale(node, a_scale, b_scale))
    return node.cast(node.add(y, node.cast(bias, F32)) if bias else y, dtype(a_scale))


@operator("DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    steps, scale, zero = quantization.dynamic_quantize(node, a)
    return matmul_to_float(node, steps, b, scale, b_scale, zero, b_zero, bias)


@operator("DynamicQuantizeLSTM")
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
    """The whole input is rounded to 8 bits, and so is the state at each step."""

    def rounded(node: Node, x: Value) -> Value:
        return dequantize(node, *quantization.dynamic_quantize(node, x))

    def real(weights: Value, scale: Value, zero: Value) -> Value:
        each = (node.reshape(v, node.size(weights, 0), 1, -1) for v in (scale, zero))
        return node.emit("np.transpose", node.emit("nn.dequantize", weights, *each), axes=[0, 2, 1])

    w, r = real(w, *parameters[:2]), real(r, *parameters[2:])
    inputs = rounded(node, x), w, r, b, lengths, h, c, peepholes
    return recurrent.lstm(node, *inputs, recalled=rounded, **attributes)


def _unpacked(node: Node, packed: Value, bits: int, high_first: bool = False) -> Value:
    """The bytes along the last axis, cut into their fields."""
    shifts = choice("bits", bits, {each: list(range(0, 8, each)) for each in (2, 4, 8)})
    by = node.constant(shifts[::-1] if high_first else shifts, dtype(packed))
    fields = node.emit("np.right_shift", node.emit("np.expand_dims", packed, axis=-1), by)
    length = node.multiply(node.size(packed, -1), len(shifts))
    fields = node.emit("np.bitwise_and", fields, (1 << bits) - 1)
    return node.reshape(fields, node.sizes(packed, end=-1), length)


def _times(node: Node, a: Value, weights: Value, transpose: bool) -> Value:
    weights = node.emit("np.transpose", weights) if transpose else weights
    return node.emit("np.matmul", node.widened(a), weights)


@operator("MatMulNBits")
def matmul_bits(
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
    accuracy_level: int = 0,  # How coarsely the input may be rounded. It never is.
) -> Value:
    def by_column(blocks: Value) -> Value:
        which = groups or node.divide(node.arange(K), block_size)
        return node.emit("np.take", node.reshape(blocks, N, -1), which, axis=1)

    steps = node.index(_unpacked(node, node.reshape(b, N, -1), bits), f":, :{K}")
    if zeros is not None and dtypes.is_integer(dtype(zeros)):
        zeros = _unpacked(node, node.reshape(zeros, N, -1), bits)
    middle = node.cast(by_column(zeros), F32) if zeros else 1 << (bits - 1)
    centred = node.subtract(node.cast(steps, F32), middle)
    y = _times(node, a, node.multiply(centred, by_column(node.cast(scales, F32))), True)
    return node.narrowed(node.add(y, node.widened(bias)) if bias else y, dtype(a))


@operator("MatMulBnb4")
def matmul_codes(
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
    codes = node.index(_unpacked(node, b, 4, high_first=True), f":{N * K}")
    units = node.emit(
        "np.take", node.constant(choice("quant_type", quant_type, _CODES), F32), codes
    )
    weights = dequantize(node, units, node.cast(scales, F32), axis=0, block_size=block_size)
    return node.narrowed(_times(node, a, node.reshape(weights, N, K), bool(transB)), dtype(a))


@operator("GatherBlockQuantized")
def gather_blocks(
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
    count = len(shape(data))
    axis, blocked = (
        type_rules.normalize_axis(each, count) for each in (gather_axis, quantize_axis)
    )
    packed = dtype(data) == np.uint8

    def real(steps: Value, scales: Value, zeros: Value | None) -> Value:
        if packed:
            steps, blocks = _unpacked(node, steps, bits), node.size(scales, -1)
            middle = node.constant(1 << (bits - 1), dtype(data))
            zeros = node.index(_unpacked(node, zeros, bits), "..., :?", blocks) if zeros else middle
        # Counted from the end or from the start, whichever the gather leaves alone.
        along = blocked - count * (blocked > axis)
        return dequantize(node, steps, scales, zeros, axis=along, block_size=block_size)

    if blocked == axis:
        return node.emit("np.take", real(data, scales, zeros), indices, axis=axis)
    steps, scales = (node.emit("np.take", x, indices, axis=axis) for x in (data, scales))
    return real(steps, scales, zeros and node.emit("np.take", zeros, indices, axis=axis))
