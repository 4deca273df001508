"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.emitter import dtype, rank, shape
from mlrt.frontends.tflite.operators.windows import window
from mlrt.frontends.tflite.registry import Node, Operand, operator
from mlrt.frontends.tflite.weights import Product, dense, matmul, sums
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.types import RuleError


def _result(node: Node, product: Product, x: Operand, w: Operand, bias: Operand | None) -> Value:
    total = sums(node, product, x, w, bias)
    activation = node.operator.options.get("fused_activation_function", 0)
    if not x.scheme:
        return integers.activate(node, total, activation)
    if dtypes.is_float(node.dtype):
        real = node.map("np.multiply", node.cast(total, F32), w.scheme.scales * x.scheme.scale)
        return integers.activate(node, real, activation)
    if not node.scheme and node.dtype == dtype(total):
        return total
    ratio = w.scheme.scales.astype(F64) * x.scale / node.scale
    if node.name == "FULLY_CONNECTED":  # Alone among them, it rescales in float64.
        steps = node.map("np.multiply", node.cast(total, F64), integers.single(ratio))
        whole = integers.rounded(node, steps, node.dtype, node.scheme.zero_point)
        limits = integers.step_bounds(node, *integers.bounds(activation))
        return node.map("np.clip", whole, *limits) if activation else whole
    return integers.stored(node, integers.scaled(node, total, ratio), integers.bounds(activation))


@operator("FULLY_CONNECTED", takes="operands")
def fully_connected(
    node: Node,
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: int = 0,
) -> Value:
    if weights_format:
        raise RuleError("shuffled weights are not supported")
    depth = node.size(w.value, -1)
    if not keep_num_dims and shape(x.value)[1:] != (depth,):
        x = attrs.evolve(x, value=node.reshape(x.value, [-1, depth]))
    return _result(node, dense(node), x, w, bias)


@operator("BATCH_MATMUL", takes="operands")
def batch_matmul(
    node: Node,
    x: Operand,
    w: Operand,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Value:
    def swapped(matrices: Value) -> Value:
        return node.transpose(matrices, [*range(rank(matrices) - 2), -1, -2])

    def multiply(a: Value, b: Value, *zeros: Value, **given: Any) -> Value:
        return matmul(node, a, swapped(b) if adj_y else b, *zeros, **given)

    x = attrs.evolve(x, value=swapped(x.value)) if adj_x else x
    if not (x.scheme or w.scheme) and x.dtype.itemsize < node.dtype.itemsize:
        return multiply(*(node.cast(each.value, node.dtype) for each in (x, w)))
    product = Product(multiply, -2 if adj_y else -1, [-1], asymmetric_quantize_inputs)
    return _result(node, product, x, w, None)


def _convolve(
    node: Node, x: Operand, w: Operand, bias: Operand | None, order: Sequence[int], groups: int
) -> Value:
    """`order` transposes the weights to (filters, channels, taps...)."""

    def multiply(images: Value, filters: Value, *zeros: Value, **given: Any) -> Value:
        result = node.emit(
            "nn.conv_integer" if zeros else "nn.conv",
            node.channels_first(images),
            node.transpose(filters, order),
            *zeros,
            groups=groups,
            **window(node, len(order) - 2),
            **given,
        )
        return node.channels_last(result)

    asymmetric = w.scheme.scales.size > 1 or node.name == "DEPTHWISE_CONV_2D"
    return _result(node, Product(multiply, order[0], [1, 2, 3], asymmetric), x, w, bias)


def _channels(node: Node, x: Operand) -> int | None:
    """As inferred, or else as declared. The kernel fails if that is wrong."""
    declared = node.frame.subgraph.tensors[node.operator.inputs[0]].shape_signature
    sizes = (*shape(x.value)[-1:], *declared[-1:])
    return next((size for size in sizes if isinstance(size, int) and size >= 0), None)


@operator("CONV_2D", takes="operands")
def conv_2d(node: Node, x: Operand, w: Operand, bias: Operand | None = None) -> Value:
    have, each = _channels(node, x), shape(w.value)[-1]
    groups = have // each if isinstance(have, int) and isinstance(each, int) and each else 1
    return _convolve(node, x, w, bias, [0, 3, 1, 2], groups or 1)


@operator("DEPTHWISE_CONV_2D", takes="operands")
def depthwise_conv_2d(
    node: Node, x: Operand, w: Operand, bias: Operand | None = None, *, depth_multiplier: int = 1
) -> Value:
    groups, filters = _channels(node, x), shape(w.value)[-1]
    if not isinstance(groups, int):  # The option is often left out, so it is the last resort.
        groups = filters // max(1, depth_multiplier) if isinstance(filters, int) else 0
    return _convolve(node, x, w, bias, [3, 0, 1, 2], groups)


@operator("CONV_3D", takes="operands")
def conv_3d(node: Node, x: Operand, w: Operand, bias: Operand | None = None) -> Value:
    return _convolve(node, x, w, bias, [4, 3, 0, 1, 2], 1)


@operator("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", takes="operands")
def transpose_conv(
    node: Node, sizes: Operand, w: Operand, x: Operand, bias: Operand | None = None
) -> Value:
    order = [3, 0, 1, 2] if node.name == "TRANSPOSE_CONV" else [4, 3, 0, 1, 2]
    size = node.vector(node.items(sizes.value)[1:-1])

    def multiply(images: Value, filters: Value, *zeros: Value, dtype: DType | None = None) -> Value:
        if zeros:  # In float64, every sum is exact.
            images, filters = (
                node.map("np.subtract", node.cast(each, F64), node.cast(zero, F64))
                for each, zero in zip((images, filters), zeros, strict=True)
            )
        operands = node.channels_first(images), node.transpose(filters, order), size
        result = node.emit("nn.conv_transpose", *operands, **window(node, len(order) - 2))
        return node.channels_last(result if dtype is None else node.cast(result, dtype))

    return _result(node, Product(multiply, order[1], [1, 2, 3], True), x, w, bias)
