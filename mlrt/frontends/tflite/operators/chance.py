"""Random numbers. They have LiteRT's distributions but not its sequence, so seeds are ignored."""

from __future__ import annotations

import numpy as np

from mlrt.frontends.tflite.registry import Node, operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F64


@operator("RANDOM_UNIFORM")
def uniform(node: Node, sizes: Value) -> Value:
    drawn = node.cast(node.emit("nn.random", sizes, distribution="uniform"), node.dtype)
    one = node.dtype.type(1)
    return node.emit("np.minimum", drawn, np.nextafter(one, one - one))  # The cast may round up.


@operator("RANDOM_STANDARD_NORMAL")
def normal(node: Node, sizes: Value) -> Value:
    return node.cast(node.emit("nn.random", sizes, distribution="normal"), node.dtype)


@operator("MULTINOMIAL")
def multinomial(node: Node, logits: Value, count: Value) -> Value:
    bounds = node.emit("np.cumsum", node.emit("nn.softmax", node.cast(logits, F64)), axis=1)
    sizes = node.vector([node.size(logits, 0), *node.items(count), 1])
    drawn = node.emit("nn.random", sizes, distribution="uniform")
    passed = node.emit("np.less_equal", node.index(bounds, [slice(None), None, slice(-1)]), drawn)
    return node.cast(node.emit("np.sum", passed, axis=2), node.dtype)
