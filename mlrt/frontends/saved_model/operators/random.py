"""Random operators. They have TensorFlow's distributions but not its sequences, and no seeds."""

from __future__ import annotations

from mlrt.frontends.emitter import dtype
from mlrt.frontends.lowerings import random
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F64

operator("Multinomial")(random.multinomial)
operator("RandomStandardNormal")(random.normal)
operator("RandomUniform")(random.uniform)


@operator("RandomUniformInt")
def uniform_integers(node: Node, sizes: Value, low: Value, high: Value) -> Value:
    count = node.cast(node.emit("np.subtract", high, low), F64)
    offsets = node.emit("np.multiply", random.uniform(node, sizes, dtype=F64), count)
    return node.emit("np.add", low, node.cast(offsets, dtype(low)))
