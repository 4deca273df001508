"""What the models of `ai.onnx.ml` share: their input rows, their labels and their post-transforms.

Where the standard leaves a result open, these follow onnxruntime, which exporters test against.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.static_info import dtype, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import type_rules
from mlrt_ops.core.dtypes import F32, I64, STRING, Array, DType
from mlrt_ops.core.types import RuleError

# The default of an attribute that is a list. In this domain translators get those as arrays.
EMPTY: Array = np.empty(0, np.int64)
_ZERO_SCORE = 1e-7  # SOFTMAX_ZERO leaves out a score that is no larger.
_WINITZKI_A = 0.147


def as_rows(node: Node, x: Value, element: DType = F32) -> Value:
    """`x` as a matrix of `element`, with a row for each example. A vector is one example."""
    type_rules.require_real(dtype(x))
    if (rank := len(require_shape(x))) not in (1, 2):
        raise RuleError(f"needs a matrix of examples, or one vector of features, got {x.type}")
    return node.cast(x if rank == 2 else node.index(x, "None"), element)


def one_given(**alternatives: Array | None) -> Array:
    """The only one of some attributes that is set and not empty."""
    given = [value for value in alternatives.values() if value is not None and len(value)]
    if len(given) != 1:
        raise ValueError(f"exactly one of {', '.join(alternatives)} must be set")
    return given[0]


def as_matrix(name: str, values: Array, rows: int) -> Array:
    """A flat attribute as a float32 matrix."""
    if rows < 1 or not len(values) or len(values) % rows:
        raise ValueError(f"its {len(values)} {name} do not make {rows} rows")
    return values.astype(F32).reshape(rows, -1)


def affine(node: Node, x: Value, weights: Array, offsets: Array = EMPTY) -> Value:
    """`x @ weights.T + offsets`, in the dtype of `x`."""
    y = node.emit("np.matmul", x, node.constant(np.ascontiguousarray(weights.T), dtype(x)))
    if len(offsets) not in (0, 1, len(weights)):
        raise ValueError(f"it has {len(offsets)} offsets for {len(weights)} scores")
    return node.add(y, node.constant(offsets, dtype(x))) if len(offsets) else y


def label_at(node: Node, labels: Array, positions: Value) -> Value:
    """`labels[positions]`."""
    positions = node.cast(positions, I64)
    if labels.dtype != STRING and np.array_equal(labels, np.arange(len(labels))):
        return positions
    return node.emit("np.take", node.constant(labels, labels.dtype), positions, axis=0)


def best_label(node: Node, labels: Array, scores: Value) -> Value:
    """The label of each row's highest score: the first, of equal ones."""
    return label_at(node, labels, node.emit("np.argmax", scores, axis=1))


def label_above(node: Node, labels: Array, column: Value, threshold: float) -> Value:
    """The second label where a column of scores exceeds `threshold`, and elsewhere the first."""
    return label_at(node, labels, node.emit("np.greater", node.index(column, ":, 0"), threshold))


def _softmax_zero(node: Node, x: Value) -> Value:
    """Softmax of the scores that are not zero. The rest stay zero."""
    exponentials = node.emit("np.exp", node.subtract(x, _over_columns(node, "np.max", x)))
    is_zero = node.emit("np.less_equal", node.emit("np.abs", x), _ZERO_SCORE)
    kept = node.emit("np.where", is_zero, 0, exponentials)
    return node.divide(kept, _over_columns(node, "np.sum", kept))


def _over_columns(node: Node, reduction: str, x: Value) -> Value:
    return node.emit(reduction, x, axis=[1], keepdims=True)


def _probit(node: Node, p: Value) -> Value:
    """The normal quantile, by Winitzki's approximation of erfinv, as in ONNX's reference."""
    x = node.subtract(node.multiply(p, 2), 1)
    log = node.emit("np.log", node.multiply(node.subtract(1, x), node.add(1, x)))
    v = node.add(node.multiply(log, 0.5), 2 / (math.pi * _WINITZKI_A))
    root = node.emit("np.sqrt", node.subtract(node.multiply(v, v), node.divide(log, _WINITZKI_A)))
    size = node.multiply(node.emit("np.sqrt", node.subtract(root, v)), math.sqrt(2))
    return node.emit("np.where", node.emit("np.less", x, 0), node.emit("np.negative", size), size)


# In the order of TreeEnsemble's numbers for them.
POST_TRANSFORMS: dict[str, Callable[[Node, Value], Value]] = {
    "NONE": lambda node, x: x,
    "SOFTMAX": lambda node, x: node.emit("nn.softmax", x, axis=1),
    "LOGISTIC": lambda node, x: node.emit("nn.sigmoid", x),
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transform_scores(node: Node, scores: Value, name: str) -> Value:
    """Apply the post-transform `name` to a matrix of scores.

    Only PROBIT applies to a single column: exporters rely on onnxruntime's ignoring the others.
    """
    transform: Callable[[Node, Value], Value] = decode_enum("post_transform", name, POST_TRANSFORMS)
    return scores if require_shape(scores)[1] == 1 and name != "PROBIT" else transform(node, scores)


def two_scores(node: Node, score: Value, name: str, is_probability: bool) -> Value:
    """The scores of two classes, from a column with the second's probability or its margin.

    Of the post-transforms, onnxruntime ignores the two that are softmaxes here.
    """
    scores = node.multiply(score, node.constant([-1, 1], dtype(score)))
    if is_probability and name != "LOGISTIC":
        scores = node.add(scores, node.constant([1, 0], dtype(score)))
    return scores if name in ("SOFTMAX", "SOFTMAX_ZERO") else transform_scores(node, scores, name)
