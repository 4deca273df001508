"""Elementwise arithmetic, comparisons and casts."""

from __future__ import annotations

from mlrt.frontends.emitter import I32
from mlrt.frontends.lowerings import elementwise
from mlrt.frontends.tflite import affine_sum
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.fused_activation import activation_range, apply_activation
from mlrt.frontends.tflite.quantized_math import (
    quantized_range,
    rescale,
    saturate_to_output,
    subtract_zero_point,
)
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, types

_MIN_AFFINE_ELEMENTS = 2048  # A smaller sum takes under 2 µs as it is.
# The name of the NumPy function for each unary operator.
_UNARY = {
    **{name.upper(): name for name in ("abs", "ceil", "cos", "exp", "floor", "imag", "log")},
    **{name.upper(): name for name in ("logical_not", "real", "sign", "sin", "sqrt", "square")},
    "COMPLEX_ABS": "abs",
    "NEG": "negative",
    "ROUND": "rint",
}
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
# The kernel for each binary operator.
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

operator("RSQRT")(elementwise.rsqrt)
operator("SQUARED_DIFFERENCE")(elementwise.squared_difference)
operator("ADD_N")(elementwise.add_n)
operator("RIGHT_SHIFT")(elementwise.right_shift)
operator("SELECT", takes="integers")(elementwise.select_rows)
operator("SELECT_V2", takes="integers")(elementwise.select)
operator("BUCKETIZE")(elementwise.bucketize)


@operator(*_UNARY)
def unary(node: Node, x: Value) -> Value:
    return node.elementwise(f"np.{_UNARY[node.name]}", x)


@operator(*_BINARY)
def binary(node: Node, a: Value, b: Value, *, fused_activation_function: int = 0) -> Value:
    return apply_activation(
        node, node.elementwise(_BINARY[node.name], a, b), fused_activation_function
    )


@operator("MAXIMUM", "STABLEHLO_MAXIMUM", takes="integers")
def maximum(node: Node, a: Value, b: Value) -> Value:
    return node.elementwise("np.maximum", a, b)


@operator("MINIMUM", "STABLEHLO_MINIMUM", takes="integers")
def minimum(node: Node, a: Value, b: Value) -> Value:
    return node.elementwise("np.minimum", a, b)


@operator("FLOOR_DIV", "FLOOR_MOD")
def floor_division(node: Node, a: Value, b: Value) -> Value:
    return elementwise.floor_division(node, a, b, wants_quotient=node.name == "FLOOR_DIV")


@operator("BITCAST", takes="integers")
def bitcast(node: Node, x: Value) -> Value:
    return elementwise.bitcast(node, x, type=node.dtype)


@operator("CAST", takes="integers")
def cast(node: Node, x: Value) -> Value:
    return node.cast(x, node.dtype)


def _to_common_scale(node: Node, x: Operand, extra_bits: int, scale: float) -> Value:
    """Convert `x` to int32 steps of `scale / 2**extra_bits`, to combine it with another operand."""
    centred, ratio = subtract_zero_point(node, x), x.scale / scale
    if ratio == 0.5 and extra_bits:  # As for the coarser operand of a sum. Nothing is rounded.
        return node.elementwise("np.multiply", centred, 1 << (extra_bits - 1))
    return rescale(node, node.elementwise("np.multiply", centred, 1 << extra_bits), ratio)


@quantized("ADD", "SUB")
def add_quantized(
    node: Node, a: Operand, b: Operand, *, fused_activation_function: int = 0
) -> Value:
    limits = activation_range(fused_activation_function)
    if (result := _add_as_affine(node, a, b, quantized_range(node, *limits))) is not None:
        return result
    bits = affine_sum.LEFT_SHIFT if a.dtype.itemsize == 1 else 15  # LiteRT's, before rescaling.
    scale = 2 * max(a.scale, b.scale)
    total = node.elementwise(
        _BINARY[node.name], *(_to_common_scale(node, x, bits, scale) for x in (a, b))
    )
    steps = rescale(node, total, scale / (2**bits * node.scale))
    return saturate_to_output(node, steps, limits)


def _add_as_affine(node: Node, a: Operand, b: Operand, limits: tuple[int, int]) -> Value | None:
    """The same results in a third of the instructions, if the tensors repay the search for them."""
    sizes = [dims.static_size(types.shape_of(x.value.type)) for x in (a, b)]
    is_small = all(size is not None and size < _MIN_AFFINE_ELEMENTS for size in sizes)
    if is_small or any(x.dtype.itemsize > 1 for x in (a, b, node)):
        return None
    sign, zero_point = 1 if node.name == "ADD" else -1, node.quantization.zero_point
    if (found := affine_sum.find(a, b, sign, node.scale, zero_point, limits)) is None:
        return None
    terms = (
        node.elementwise("np.multiply", node.cast(x.value, I32), factor)
        for x, factor in ((a, found.a_factor), (b, found.b_factor))
    )
    total = node.elementwise("np.add", node.elementwise("np.add", *terms), found.offset)
    steps = node.elementwise("np.right_shift", total, found.shift)
    return node.cast(node.elementwise("np.clip", steps, *limits), node.dtype)


@quantized("MUL")
def multiply_quantized(
    node: Node, a: Operand, b: Operand, *, fused_activation_function: int = 0
) -> Value:
    product = node.elementwise(
        "np.multiply", subtract_zero_point(node, a), subtract_zero_point(node, b)
    )
    ratio = a.scale * b.scale / node.scale
    steps = rescale(node, product, ratio)
    return saturate_to_output(node, steps, activation_range(fused_activation_function))


@quantized("SQUARED_DIFFERENCE")
def squared_difference_quantized(node: Node, a: Operand, b: Operand) -> Value:
    bits = 7 if a.dtype.itemsize == 1 else 0  # LiteRT's left shift before rescaling.
    scale = 2 * max(a.scale, b.scale)
    square = elementwise.squared_difference(
        node, *(_to_common_scale(node, x, bits, scale) for x in (a, b))
    )
    return saturate_to_output(node, rescale(node, square, scale**2 / (4**bits * node.scale)))


@quantized(*_COMPARISONS)
def compare_quantized(node: Node, a: Operand, b: Operand) -> Value | None:
    """Compare 8-bit tensors, or return None to have other operands compared as floats.

    LiteRT rounds both sides to multiples of 1/256, so nearby numbers count as equal.
    """
    if not all(x.quantization and x.dtype.itemsize == 1 for x in (a, b)):
        return None
    return node.elementwise(
        _BINARY[node.name], *(_to_common_scale(node, x, extra_bits=8, scale=1) for x in (a, b))
    )


@quantized("ABS")
def abs_quantized(node: Node, x: Operand) -> Value:
    magnitude = node.elementwise("np.abs", subtract_zero_point(node, x))
    return saturate_to_output(node, rescale(node, magnitude, x.scale / node.scale))
