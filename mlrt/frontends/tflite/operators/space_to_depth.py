"""Moves blocks of pixels into the channel axis or the batch axis, and back."""

from __future__ import annotations

from mlrt.frontends.lowerings import space_to_depth
from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.operators.pad import output_zero
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value

operator("SPACE_TO_DEPTH", takes="integers")(space_to_depth.space_to_depth)
operator("DEPTH_TO_SPACE", takes="integers")(space_to_depth.depth_to_space)
operator("BATCH_TO_SPACE_ND", takes="integers")(space_to_depth.batch_to_space)


@operator("SPACE_TO_BATCH_ND", takes="integers")
def space_to_batch(node: Node, x: Value, block: Value, widths: Value) -> Value:
    return space_to_depth.space_to_batch(node, x, block, widths, output_zero(node))
