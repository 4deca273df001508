"""Max, average and L2 pooling."""

from __future__ import annotations

import math

from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.fused_activation import activation_range, apply_activation
from mlrt.frontends.tflite.quantized_math import quantized_range, round_to_int
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.frontends.tflite.window_options import window_attributes
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, F64


def _window(node: Node) -> list[int]:
    return [node.operator.options.get(f"filter_{side}", 0) for side in ("height", "width")]


def _pool(node: Node, kernel: str, x: Value) -> Value:
    attributes = window_attributes(node, 2)
    return node.channels_last(
        node.emit(kernel, node.channels_first(x), window=_window(node), **attributes)
    )


@operator("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(node: Node, x: Value, *, fused_activation_function: int = 0) -> Value:
    if node.name == "L2_POOL_2D":
        result = node.elementwise(
            "nn.root", _pool(node, "nn.average_pool", node.elementwise("np.square", x))
        )
    else:
        kernel = "nn.max_pool" if node.name == "MAX_POOL_2D" else "nn.average_pool"
        result = _pool(node, kernel, x)
    return apply_activation(node, result, fused_activation_function)


@quantized("MAX_POOL_2D", "AVERAGE_POOL_2D")
def pool_quantized(node: Node, x: Operand, *, fused_activation_function: int = 0) -> Value:
    """Pool the stored integers, since the input and the output share their quantization."""
    if node.name == "MAX_POOL_2D":
        result = _pool(node, "nn.max_pool", x.value)
    else:
        # Up to this size, a mean of bytes is too far from a tie for float32 to round it to one.
        is_small = x.dtype.itemsize == 1 and math.prod(_window(node)) <= 1 << 14
        means = _pool(node, "nn.average_pool", node.cast(x.value, F32 if is_small else F64))
        result = round_to_int(node, means, x.dtype)
    if not fused_activation_function:
        return result
    limits = quantized_range(node, *activation_range(fused_activation_function))
    return node.elementwise("np.clip", result, *limits)
