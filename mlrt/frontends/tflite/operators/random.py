"""Random operators. They follow LiteRT's distributions but not its sequences, and ignore seeds."""

from __future__ import annotations

import numpy as np

from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F64


@operator("RANDOM_UNIFORM")
def uniform(node: Node, sizes: Value) -> Value:
    samples = node.cast(node.emit("nn.random", sizes, distribution="uniform"), node.dtype)
    one = node.dtype.type(1)
    return node.emit("np.minimum", samples, np.nextafter(one, one - one))  # The cast may round up.


@operator("RANDOM_STANDARD_NORMAL")
def normal(node: Node, sizes: Value) -> Value:
    return node.cast(node.emit("nn.random", sizes, distribution="normal"), node.dtype)


@operator("MULTINOMIAL")
def multinomial(node: Node, logits: Value, count: Value) -> Value:
    """Draw `count` classes for each row, by counting cumulative probabilities below a sample."""
    cumulative = node.emit("np.cumsum", node.emit("nn.softmax", node.cast(logits, F64)), axis=1)
    sizes = node.size_vector([node.size(logits, 0), *node.int_elements(count), 1])
    samples = node.emit("nn.random", sizes, distribution="uniform")
    is_below = node.emit(
        "np.less_equal", node.getitem(cumulative, [slice(None), None, slice(-1)]), samples
    )
    return node.cast(node.emit("np.sum", is_below, axis=2), node.dtype)
