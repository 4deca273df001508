"""Random operators. They follow LiteRT's distributions but not its sequences, and ignore seeds."""

from __future__ import annotations

from mlrt.frontends.lowerings import random
from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value


@operator("RANDOM_UNIFORM")
def uniform(node: Node, sizes: Value) -> Value:
    return random.uniform(node, sizes, dtype=node.dtype)


@operator("RANDOM_STANDARD_NORMAL")
def normal(node: Node, sizes: Value) -> Value:
    return random.normal(node, sizes, dtype=node.dtype)


@operator("MULTINOMIAL")
def multinomial(node: Node, logits: Value, count: Value) -> Value:
    return random.multinomial(node, logits, count, output_dtype=node.dtype)
