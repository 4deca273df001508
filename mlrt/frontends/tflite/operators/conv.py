"""Convolutions: 2-D, depthwise, 3-D and transposed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.frontends.emitter import shape
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.linear import LinearOp, emit_layer
from mlrt.frontends.tflite.registry import operator
from mlrt.frontends.tflite.window_options import window_attributes
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F64, DType

_IMAGE_AXES = [1, 2, 3]  # A hybrid convolution quantizes each image with one scale.


def _convolve(
    node: Node, x: Operand, w: Operand, bias: Operand | None, order: Sequence[int], groups: int
) -> Value:
    """Emit a convolution layer, with its bias and its fused activation.

    `order` transposes the weights to (output channels, input channels, spatial axes...).
    """

    def multiply(images: Value, filters: Value, *zero_points: Value, **attributes: Any) -> Value:
        result = node.emit(
            "nn.conv_integer" if zero_points else "nn.conv",
            node.channels_first(images),
            node.transpose(filters, order),
            *zero_points,
            groups=groups,
            **window_attributes(node, len(order) - 2),
            **attributes,
        )
        return node.channels_last(result)

    asymmetric = w.quantization.scales.size > 1 or node.name == "DEPTHWISE_CONV_2D"
    return emit_layer(node, LinearOp(multiply, order[0], _IMAGE_AXES, asymmetric), x, w, bias)


def _input_channels(node: Node, x: Operand) -> int | None:
    """The input's channel count as inferred, or else as declared, or None if neither is static.

    If the declared count is wrong, the kernel fails at run time.
    """
    declared = node.input_tensor(0).shape_signature
    sizes = (*shape(x.value)[-1:], *declared[-1:])
    return next((size for size in sizes if isinstance(size, int) and size >= 0), None)


@operator("CONV_2D", takes="operands")
def conv_2d(node: Node, x: Operand, w: Operand, bias: Operand | None = None) -> Value:
    """Translate CONV_2D, which is grouped if the input has more channels than a filter does."""
    channels, per_group = _input_channels(node, x), shape(w.value)[-1]
    groups = 1
    if isinstance(channels, int) and isinstance(per_group, int) and per_group:
        groups = channels // per_group or 1
    return _convolve(node, x, w, bias, [0, 3, 1, 2], groups)


@operator("DEPTHWISE_CONV_2D", takes="operands")
def depthwise_conv_2d(
    node: Node, x: Operand, w: Operand, bias: Operand | None = None, *, depth_multiplier: int = 1
) -> Value:
    groups, filters = _input_channels(node, x), shape(w.value)[-1]
    if not isinstance(groups, int):  # `depth_multiplier` is often unset, so it is a last resort.
        groups = filters // max(1, depth_multiplier) if isinstance(filters, int) else 0
    return _convolve(node, x, w, bias, [3, 0, 1, 2], groups)


@operator("CONV_3D", takes="operands")
def conv_3d(node: Node, x: Operand, w: Operand, bias: Operand | None = None) -> Value:
    return _convolve(node, x, w, bias, [4, 3, 0, 1, 2], groups=1)


@operator("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", takes="operands")
def transpose_conv(
    node: Node, output_shape: Operand, w: Operand, x: Operand, bias: Operand | None = None
) -> Value:
    # Transposes the weights to (input channels, output channels, spatial axes...).
    order = [3, 0, 1, 2] if node.name == "TRANSPOSE_CONV" else [4, 3, 0, 1, 2]
    output_size = node.size_vector(node.int_elements(output_shape.value)[1:-1])

    def multiply(
        images: Value, filters: Value, *zero_points: Value, dtype: DType | None = None
    ) -> Value:
        if zero_points:  # In float64, every sum is exact.
            images, filters = (
                node.elementwise("np.subtract", node.cast(operand, F64), node.cast(zero_point, F64))
                for operand, zero_point in zip((images, filters), zero_points, strict=True)
            )
        operands = node.channels_first(images), node.transpose(filters, order), output_size
        result = node.emit(
            "nn.conv_transpose", *operands, **window_attributes(node, len(order) - 2)
        )
        return node.channels_last(result if dtype is None else node.cast(result, dtype))

    return emit_layer(node, LinearOp(multiply, order[1], _IMAGE_AXES, asymmetric=True), x, w, bias)
