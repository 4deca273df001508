"""Random numbers, which differ in every run."""

from __future__ import annotations

import numpy as np

from mlrt.frontends.emitter import Emitter
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F64, DType


def uniform(node: Emitter, sizes: Value, *, dtype: DType) -> Value:
    samples = node.cast(node.emit("nn.random", sizes, distribution="uniform"), dtype)
    one = dtype.type(1)
    return node.emit("np.minimum", samples, np.nextafter(one, one - one))  # The cast may round up.


def normal(node: Emitter, sizes: Value, *, dtype: DType) -> Value:
    return node.cast(node.emit("nn.random", sizes, distribution="normal"), dtype)


def multinomial(node: Emitter, logits: Value, count: Value, *, output_dtype: DType) -> Value:
    """Draw `count` classes for each row, by counting cumulative probabilities below a sample."""
    cumulative = node.emit("np.cumsum", node.emit("nn.softmax", node.cast(logits, F64)), axis=1)
    sizes = node.size_vector([node.size(logits, 0), *node.int_elements(count), 1])
    samples = node.emit("nn.random", sizes, distribution="uniform")
    is_below = node.emit(
        "np.less_equal", node.getitem(cumulative, [slice(None), None, slice(-1)]), samples
    )
    return node.cast(node.emit("np.sum", is_below, axis=2), output_dtype)
