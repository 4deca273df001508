"""Products by weights: of floats, of integers, and of floats by quantized weights ("hybrid")."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.emitter import I32, dtype, rank
from mlrt.frontends.tflite.records import Scheme
from mlrt.frontends.tflite.registry import Node, Operand
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, I64
from mlrt_ops.core.types import RuleError

# Takes the input and the weights and, for integers, both zero points and the type of the sums.
# Its result has channels last.
Multiply: TypeAlias = Callable[..., Value]
_INT32 = 2  # TFLite's code for it.


@attrs.frozen
class Product:
    multiply: Multiply
    channel_axis: int  # That of the weights along which their scale may vary.
    rows: list[int]  # The axes over which a float input shares a scale, once it is quantized.
    asymmetric: bool  # Whether it then has a zero point.


def sums(node: Node, product: Product, x: Operand, w: Operand, bias: Operand | None) -> Value:
    """Integers if both operands are, in steps of the product of their scales; else floats."""
    if w.scheme.block_size:
        return _blockwise(node, product, x, w, bias)
    if w.scheme.scales.size > 1 and w.scheme.axis != product.channel_axis % rank(w.value):
        raise RuleError(f"its weights have scales along axis {w.scheme.axis}, not their channels")
    if not w.scheme:
        if x.scheme:
            raise RuleError("its input is quantized, but its weights are not")
        weights = node.cast(w.value, x.dtype) if dtypes.is_float(w.dtype) else w.value
        total = product.multiply(x.value, weights)
    elif x.scheme:
        narrow = x.dtype.itemsize == 1 or node.operator.options.get("quantized_bias_type") == _INT32
        element = bias.dtype if bias else I32 if narrow else I64
        zeros = (node.constant(each.scheme.zero_point, each.dtype) for each in (x, w))
        total = product.multiply(x.value, w.value, *zeros, dtype=element)
    else:
        w = integers.signed_weights(node, w)
        steps, scales, zero = integers.quantize_rows(
            node, x.value, product.rows, product.asymmetric
        )
        w_zero = node.constant(w.scheme.zero_point, w.dtype)
        total = node.cast(product.multiply(steps, w.value, zero, w_zero, dtype=I32), F32)
        scales = node.map("np.multiply", scales, integers.single(w.scheme.scales))
        total = node.map("np.multiply", total, scales)
    if bias is None:
        return total
    offsets = bias.value if x.scheme else node.cast(integers.real(node, bias), dtype(total))
    return node.map("np.add", total, node.reshape(offsets, [-1]))


def _blockwise(node: Node, product: Product, x: Operand, w: Operand, bias: Operand | None) -> Value:
    """The input is still rounded to 8 bits, but the sums are of floats."""
    steps, scales, zero = integers.quantize_rows(node, x.value, product.rows, True)
    rounded = Operand(node.emit("nn.dequantize", steps, scales, zero), x.scheme)
    return sums(node, product, rounded, Operand(integers.real(node, w), Scheme()), bias)


def matmul(node: Node, *operands: Value, **given: Any) -> Value:
    return node.emit("nn.matmul_integer" if given else "np.matmul", *operands, **given)


def dense(node: Node) -> Product:
    """Rows by weights that have a row for each of the result's channels."""

    def multiply(x: Value, w: Value, *zeros: Value, **given: Any) -> Value:
        return matmul(node, x, node.transpose(w, [1, 0]), *zeros, **given)

    return Product(
        multiply, 0, [-1], node.operator.options.get("asymmetric_quantize_inputs", False)
    )
