"""Elementwise arithmetic, comparisons, casts and activation functions."""

from __future__ import annotations

import numpy as np

from mlrt.frontends.emitter import I32, dtype, rank
from mlrt.frontends.lowerings import activations, elementwise
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, I64, STRING, DType
from mlrt_ops.core.types import RuleError

_SAME_NAMES = (
    "Abs Ceil Cos Cosh Exp Expm1 Floor Invert Log Log1p Reciprocal Rint Sign Sin Sinh Sqrt "
    "Square Tan Tanh IsFinite IsInf IsNan Equal Greater Less Maximum Minimum NextAfter"
)
# The operators that are one kernel.
_KERNELS = {
    **{name: f"np.{name.lower()}" for name in _SAME_NAMES.split()},
    **{name: f"np.arc{name[1:]}" for name in ("Acos", "Asin", "Atan", "Atan2")},
    **{name: f"np.arc{name[1:]}" for name in ("Acosh", "Asinh", "Atanh")},
    **{f"Logical{name}": f"np.logical_{name.lower()}" for name in ("And", "Not", "Or")},
    **{f"Bitwise{name}": f"np.bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
    **dict.fromkeys(("Div", "RealDiv"), "nn.divide"),
    **dict.fromkeys(("Mod", "TruncateMod"), "np.fmod"),
    "ClipByValue": "np.clip",
    "ComplexAbs": "np.abs",
    "Conj": "np.conjugate",
    "Erf": "nn.erf",
    "GreaterEqual": "np.greater_equal",
    "Imag": "np.imag",
    "Inv": "np.reciprocal",
    "LessEqual": "np.less_equal",
    "Mul": "np.multiply",
    "Neg": "np.negative",
    "NotEqual": "np.not_equal",
    "Pow": "np.power",
    "Real": "np.real",
    "Relu": "nn.relu",
    "Sigmoid": "nn.sigmoid",
    "Sub": "np.subtract",
}
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

operator("AddN", "AccumulateNV2")(elementwise.add_n)
operator("Bitcast")(elementwise.bitcast)
operator("Bucketize")(elementwise.bucketize)
operator("Elu")(activations.elu)
operator("LogSoftmax")(activations.log_softmax)
operator("RightShift")(elementwise.right_shift)
operator("Rsqrt")(elementwise.rsqrt)
operator("Select")(elementwise.select_rows)
operator("SelectV2")(elementwise.select)
operator("SquaredDifference")(elementwise.squared_difference)


@operator(*_KERNELS)
def one_kernel(node: Node, *operands: Value) -> Value:
    return node.elementwise(_KERNELS[node.op], *operands)


@operator("Add", "AddV2")
def add(node: Node, a: Value, b: Value) -> Value:
    return node.elementwise("nn.string_concat" if dtype(a) == STRING else "np.add", a, b)


@operator("BiasAdd", "BiasAddV1")
def bias_add(node: Node, x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    return node.elementwise("np.add", x, along_channels(node, bias, x, data_format))


def along_channels(node: Node, vector: Value, x: Value, data_format: str) -> Value:
    """A vector with one number for each channel of `x`, shaped to broadcast against it."""
    if data_format.endswith("C"):
        return vector
    return node.emit("np.expand_dims", vector, axis=list(range(1, rank(x) - 1)))


@operator("Cast")
def cast(node: Node, x: Value, *, DstT: DType, Truncate: bool = False) -> Value:
    if Truncate and dtypes.is_float(DstT) and DstT.itemsize < dtype(x).itemsize:
        raise RuleError("a cast that truncates a float's bits is not supported")
    return node.to_int64(x) if (dtype(x), DstT) == (I32, I64) else node.cast(x, DstT)


@operator("FloorDiv", "FloorMod")
def floor_division(node: Node, a: Value, b: Value) -> Value:
    return elementwise.floor_division(node, a, b, wants_quotient=node.op == "FloorDiv")


@operator("TruncateDiv")
def truncate_divide(node: Node, a: Value, b: Value) -> Value:
    quotient = node.elementwise("nn.divide", a, b)
    return quotient if dtypes.is_integer(dtype(a)) else node.elementwise("np.trunc", quotient)


@operator("DivNoNan", "Xdivy", "MulNoNan", "Xlogy", "Xlog1py")
def zero_where_zero(node: Node, x: Value, y: Value) -> Value:
    """An operation whose result is 0 where one operand is 0, whatever the other is."""
    if node.op.startswith("Xlog"):
        y = node.elementwise("np.log" if node.op == "Xlogy" else "np.log1p", y)
    result = node.elementwise("np.divide" if "div" in node.op.lower() else "np.multiply", x, y)
    is_zero = node.elementwise("np.equal", x if node.op.startswith("X") else y, 0)
    return node.elementwise("np.where", is_zero, 0, result)


@operator("Round")
def round_(node: Node, x: Value) -> Value:
    return x if dtypes.is_integer(dtype(x)) else node.elementwise("np.rint", x)


@operator("LeftShift")
def left_shift(node: Node, x: Value, bits: Value) -> Value:
    bits = node.elementwise("np.clip", bits, 0, dtype(x).itemsize * 8 - 1)
    return node.elementwise("np.left_shift", x, bits)


@operator("PopulationCount")
def count_bits(node: Node, x: Value) -> Value:
    return node.elementwise("np.bitwise_count", node.cast(x, np.dtype(f"u{dtype(x).itemsize}")))


def polynomial(node: Node, x: Value, *coefficients: float) -> Value:
    """The polynomial in `x` whose highest power has the first coefficient."""
    total = node.constant(coefficients[0], dtype(x))
    for coefficient in coefficients[1:]:
        total = node.elementwise("np.add", node.elementwise("np.multiply", total, x), coefficient)
    return total


@operator("Complex")
def complex_(node: Node, real: Value, imaginary: Value, *, Tout: DType) -> Value:
    parts = (
        node.emit("np.broadcast_to", x, node.emit("np.shape", node.emit("np.add", real, imaginary)))
        for x in (real, imaginary)
    )
    return elementwise.bitcast(node, node.emit("np.stack", *parts, axis=-1), type=Tout)


@operator("Angle")
def angle(node: Node, x: Value) -> Value:
    return node.emit("np.arctan2", node.emit("np.imag", x), node.emit("np.real", x))


@operator("ApproximateEqual")
def approximately_equal(node: Node, a: Value, b: Value, *, tolerance: float) -> Value:
    return node.emit("np.less", node.emit("np.abs", node.emit("np.subtract", a, b)), tolerance)


@operator("Relu6")
def relu6(node: Node, x: Value) -> Value:
    return node.elementwise("np.clip", x, 0, 6)


@operator("LeakyRelu")
def leaky_relu(node: Node, x: Value, *, alpha: float = 0.2) -> Value:
    return activations.leaky_relu(node, x, alpha=alpha)


@operator("Selu")
def selu(node: Node, x: Value) -> Value:
    scaled = activations.leaky_relu(node, activations.elu(node, x), alpha=_SELU_ALPHA)
    return node.elementwise("np.multiply", scaled, _SELU_SCALE)


@operator("Softplus")
def softplus(node: Node, x: Value) -> Value:
    return activations.softplus(node.elementwise, x)


@operator("Softsign")
def softsign(node: Node, x: Value) -> Value:
    return node.elementwise(
        "np.divide", x, node.elementwise("np.add", node.elementwise("np.abs", x), 1)
    )


@operator("Softmax")
def softmax(node: Node, x: Value) -> Value:
    return node.emit("nn.softmax", x)


@operator("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    node: Node, x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    """Round `x` to a grid from about `low` to about `high`, which is shifted to include 0."""
    emit, first, last = node.elementwise, int(narrow_range), 2**num_bits - 1
    width = emit("np.subtract", high, low)
    step = emit("np.divide", width, last - first)
    zero_point = emit(
        "np.clip", emit("np.subtract", first, emit("np.divide", low, step)), first, last
    )
    zero_point = emit("np.floor", emit("np.add", zero_point, 0.5))
    start, end = (
        emit("np.multiply", emit("np.subtract", n, zero_point), step) for n in (first, last)
    )
    steps = emit(
        "np.multiply",
        emit("np.subtract", emit("np.clip", x, start, end), start),
        emit("np.divide", last - first, width),
    )
    rounded = emit(
        "np.add", emit("np.multiply", emit("np.floor", emit("np.add", steps, 0.5)), step), start
    )
    return emit("np.where", emit("np.equal", width, 0), 0, rounded)


@operator("FakeQuantWithMinMaxArgs")
def fake_quantize_args(
    node: Node, x: Value, *, min: float, max: float, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    low, high = node.constant(min, F32), node.constant(max, F32)
    return fake_quantize(node, x, low, high, num_bits=num_bits, narrow_range=narrow_range)
