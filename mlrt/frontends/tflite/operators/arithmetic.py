"""Elementwise arithmetic, comparisons and conversions."""

from __future__ import annotations

import functools

import numpy as np

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.emitter import I32, dtype, rank
from mlrt.frontends.tflite.registry import Node, Operand, operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32
from mlrt_ops.core.types import RuleError
from mlrt_ops.kernels.quantization import round_away

_UNARY = {
    **{name.upper(): name for name in ("abs", "ceil", "cos", "exp", "floor", "imag", "log")},
    **{name.upper(): name for name in ("logical_not", "real", "sign", "sin", "sqrt", "square")},
    "COMPLEX_ABS": "abs",
    "NEG": "negative",
    "ROUND": "rint",
}
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_BINARY = {
    **{name: f"np.{name.lower()}" for name in (*_COMPARISONS, "LOGICAL_AND", "LOGICAL_OR")},
    "ADD": "np.add",
    "SUB": "np.subtract",
    "MUL": "np.multiply",
    "DIV": "nn.divide",
    "POW": "np.power",
    "ATAN2": "np.arctan2",
    "BITWISE_XOR": "np.bitwise_xor",
    "STABLEHLO_ADD": "np.add",
    "STABLEHLO_AND": "np.bitwise_and",
    "STABLEHLO_MULTIPLY": "np.multiply",
    "STABLEHLO_SHIFT_LEFT": "np.left_shift",
}


@operator(*_UNARY)
def unary(node: Node, x: Value) -> Value:
    return node.map(f"np.{_UNARY[node.name]}", x)


@operator(*_BINARY)
def binary(node: Node, a: Value, b: Value, *, fused_activation_function: int = 0) -> Value:
    return integers.activate(node, node.map(_BINARY[node.name], a, b), fused_activation_function)


@operator("MAXIMUM", "MINIMUM", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM", takes="integers")
def extreme(node: Node, a: Value, b: Value) -> Value:
    return node.map(f"np.{node.name[-7:].lower()}", a, b)


@operator("RSQRT")
def rsqrt(node: Node, x: Value) -> Value:
    return node.map("np.reciprocal", node.map("np.sqrt", x))


@operator("SQUARED_DIFFERENCE")
def squared_difference(node: Node, a: Value, b: Value) -> Value:
    return node.map("np.square", node.map("np.subtract", a, b))


@operator("ADD_N")
def add_n(node: Node, first: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(node.map, "np.add"), others, first)


@operator("FLOOR_DIV", "FLOOR_MOD")
def floor_division(node: Node, a: Value, b: Value) -> Value:
    wants_quotient = node.name == "FLOOR_DIV"
    if not dtypes.is_integer(dtype(a)) or (b.constant is not None and b.constant.all()):
        return node.map("np.floor_divide" if wants_quotient else "np.remainder", a, b)
    # NumPy gives 0 for a divisor of 0, where this kernel fails as it should.
    truncated = node.map("nn.divide", a, b)
    overshot = node.map("np.not_equal", node.map("np.fmod", a, b), node.map("np.remainder", a, b))
    quotient = node.map("np.subtract", truncated, node.cast(overshot, dtype(a)))
    return (
        quotient
        if wants_quotient
        else node.map("np.subtract", a, node.map("np.multiply", quotient, b))
    )


@operator("RIGHT_SHIFT")
def right_shift(node: Node, x: Value, bits: Value) -> Value:
    return node.map("np.right_shift", x, node.map("np.clip", bits, 0, dtype(x).itemsize * 8 - 1))


@operator("CAST", takes="integers")
def cast(node: Node, x: Value) -> Value:
    return node.cast(x, node.dtype)


@operator("BITCAST", takes="integers")
def bitcast(node: Node, x: Value) -> Value:
    """Narrower elements get a last axis of their own, and wider ones use it up."""
    before, after = dtype(x).itemsize, node.dtype.itemsize
    x = node.emit("np.expand_dims", x, axis=-1) if after < before else x
    x = node.emit("np.view", x, dtype=node.dtype)
    return node.emit("np.squeeze", x, axis=-1) if after > before else x


@operator("SELECT", "SELECT_V2", takes="integers")
def select(node: Node, condition: Value, yes: Value, no: Value) -> Value:
    if node.name == "SELECT" and rank(condition) == 1 < rank(yes):  # It chooses whole rows.
        condition = node.reshape(condition, [-1, *[1] * (rank(yes) - 1)])
    return node.map("np.where", condition, yes, no)


@operator("BUCKETIZE")
def bucketize(node: Node, x: Value, *, boundaries: list[float]) -> Value:
    return node.cast(node.emit("np.searchsorted", np.array(boundaries, F32), x, side="right"), I32)


@operator("DEQUANTIZE", takes="operands")
def dequantize(node: Node, x: Operand) -> Value:
    if dtypes.is_integer(x.dtype) and not x.scheme:
        raise RuleError("its input has no scale")
    return node.cast(integers.real(node, x), node.dtype)


@operator("QUANTIZE", takes="operands")
def quantize(node: Node, x: Operand) -> Value:
    if dtypes.is_float(x.dtype):
        return integers.quantize(node, x.value, node.outputs[0])
    steps = integers.scaled(node, integers.centred(node, x), x.scale / node.scale)
    return integers.stored(node, steps)


@operator("FAKE_QUANT")
def fake_quant(
    node: Node, x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool = False
) -> Value:
    """Rounds to a grid over the range, which is first moved so that zero lies on the grid."""
    if not (2 <= num_bits <= 16 and min < max):
        raise RuleError(f"cannot quantize the range from {min} to {max} to {num_bits} bits")
    steps = 2**num_bits - 1 - narrow_range
    step = (np.float32(max) - np.float32(min)) / np.float32(steps)
    zero = np.clip(round_away(-min / step + narrow_range) - narrow_range, 0, steps)
    low, high = -zero * step, (steps - zero) * step
    above = node.map("np.subtract", node.map("np.clip", x, low, high), low)
    whole = integers.rounded(node, node.map("np.multiply", above, 1 / step), I32)
    return node.map("np.add", node.map("np.multiply", node.cast(whole, F32), step), low)


def _on_one_scale(node: Node, x: Operand, spare_bits: int, scale: float) -> Value:
    steps = node.map("np.multiply", integers.centred(node, x), 1 << spare_bits)
    return integers.scaled(node, steps, x.scale / scale)


@quantized("ADD", "SUB")
def add_integers(
    node: Node, a: Operand, b: Operand, *, fused_activation_function: int = 0
) -> Value:
    bits, scale = 20 if a.dtype.itemsize == 1 else 15, 2 * max(a.scale, b.scale)
    total = node.map(_BINARY[node.name], *(_on_one_scale(node, x, bits, scale) for x in (a, b)))
    steps = integers.scaled(node, total, scale / (2**bits * node.scale))
    return integers.stored(node, steps, integers.bounds(fused_activation_function))


@quantized("MUL")
def multiply_integers(
    node: Node, a: Operand, b: Operand, *, fused_activation_function: int = 0
) -> Value:
    product = node.map("np.multiply", integers.centred(node, a), integers.centred(node, b))
    ratio = a.scale * b.scale / node.scale
    steps = integers.scaled(node, product, ratio)
    return integers.stored(node, steps, integers.bounds(fused_activation_function))


@quantized("SQUARED_DIFFERENCE")
def squared_difference_of_integers(node: Node, a: Operand, b: Operand) -> Value:
    bits, scale = 7 if a.dtype.itemsize == 1 else 0, 2 * max(a.scale, b.scale)
    square = squared_difference(node, *(_on_one_scale(node, x, bits, scale) for x in (a, b)))
    return integers.stored(node, integers.scaled(node, square, scale**2 / (4**bits * node.scale)))


@quantized(*_COMPARISONS)
def compare_integers(node: Node, a: Operand, b: Operand) -> Value | None:
    """LiteRT rounds both sides to multiples of 1/256, so nearby numbers count as equal."""
    if not all(x.scheme and x.dtype.itemsize == 1 for x in (a, b)):
        return None
    return node.map(_BINARY[node.name], *(_on_one_scale(node, x, 8, 1) for x in (a, b)))


@quantized("ABS")
def abs_of_integers(node: Node, x: Operand) -> Value:
    size = node.map("np.abs", integers.centred(node, x))
    return integers.stored(node, integers.scaled(node, size, x.scale / node.scale))
