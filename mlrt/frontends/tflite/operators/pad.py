"""Constant and mirror padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.emitter import Size, pending_permutation, rank
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError


def pad_axes(
    node: Node, x: Value, fill: Value, widths: Sequence[Size], mode: str = "constant"
) -> Value:
    """Pad `x`, keeping its transpose pending. `widths` is (before, after) for each axis, flat."""
    if len(widths) != 2 * rank(x):
        raise RuleError(f"needs two widths for each of {rank(x)} axes, got {len(widths)}")
    order = pending_permutation(x) or range(rank(x))
    inverse_order = np.argsort(order).tolist()
    sides = (
        node.size_vector([widths[2 * axis + side] for axis in inverse_order]) for side in (0, 1)
    )
    return node.transpose(
        node.emit("np.pad", node.untranspose(x, order), fill, *sides, mode=mode), order
    )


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
