"""Constant and mirror padding."""

from __future__ import annotations

from mlrt.frontends.emitter import rank
from mlrt.frontends.lowerings.pad import pad_axes
from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value


def output_zero(node: Node) -> Value:
    """The constant that represents real zero in the node's output."""
    return node.constant(node.quantization.zero_point, node.dtype)


@operator("PAD", "PADV2", takes="integers")
def pad(node: Node, x: Value, widths: Value, fill: Value | None = None) -> Value:
    return pad_axes(
        node,
        x,
        node.reshape(fill, []) if fill else output_zero(node),
        node.int_elements(widths, 2 * rank(x)),
    )


@operator("MIRROR_PAD", takes="integers")
def mirror_pad(node: Node, x: Value, widths: Value, *, mode: int = 0) -> Value:
    return pad_axes(
        node,
        x,
        output_zero(node),
        node.int_elements(widths, 2 * rank(x)),
        "symmetric" if mode else "reflect",
    )
