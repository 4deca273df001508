"""The linear models and support vector machines of `ai.onnx.ml`, and onnxruntime's CDist."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.ml_scores import (
    EMPTY,
    affine,
    as_matrix,
    as_rows,
    best_label,
    label_above,
    one_given,
    transform_scores,
    two_scores,
)
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import check_same_dtype, dtype
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, F64, Array

# An RBF kernel finds distances by a matrix product, whose terms cancel. Beyond this size of its
# exponent's terms, float32 would lose more than 1e-5 of the result.
_MAX_FLOAT32_EXPONENT = 50
_MIN_PAIR_PROBABILITY = 1e-7  # As in LIBSVM.


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    node: Node,
    x: Value,
    *,
    coefficients: Array,
    intercepts: Array = EMPTY,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    weights = as_matrix("coefficients", coefficients, targets)
    scores = affine(node, as_rows(node, x), weights, intercepts)
    return transform_scores(node, scores, post_transform)


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    node: Node,
    x: Value,
    *,
    coefficients: Array,
    classlabels_ints: Array = EMPTY,
    classlabels_strings: Array = EMPTY,
    intercepts: Array = EMPTY,
    multi_class: int = 0,  # It says how the model was trained, and changes nothing.
    post_transform: str = "NONE",
) -> Sequence[Value]:
    labels = one_given(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    weights = as_matrix("coefficients", coefficients, len(intercepts) or len(labels))
    scores = affine(node, as_rows(node, x), weights, intercepts)
    if (len(weights), len(labels)) == (1, 2):
        label = label_above(node, labels, scores, 0)
        return label, two_scores(node, scores, post_transform, is_probability=True)
    if len(weights) != len(labels):
        raise ValueError(f"it has {len(weights)} intercepts for {len(labels)} labels")
    return best_label(node, labels, scores), transform_scores(node, scores, post_transform)


def _squared_distances(node: Node, a: Value, b: Value) -> Value:
    """The squared distance from each row of `a` to each row of `b`, by a matrix product."""
    a_norms = node.emit("np.sum", node.emit("np.square", a), axis=[1], keepdims=True)
    b_norms = node.emit("np.sum", node.emit("np.square", b), axis=[1])
    products = node.emit("np.matmul", a, node.emit("np.transpose", b))
    distances = node.add(node.add(node.multiply(products, -2), a_norms), b_norms)
    return node.emit("np.maximum", distances, 0)


@operator("com.microsoft.CDist")
def cdist(node: Node, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    check_same_dtype(a, b)
    squares = _squared_distances(node, node.with_rank(a, 2), node.with_rank(b, 2))
    takes_root = decode_enum("metric", metric, {"sqeuclidean": False, "euclidean": True})
    return node.emit("np.sqrt", squares) if takes_root else squares


@np.errstate(invalid="ignore")
def _rbf(node: Node, x: Value, vectors: Array, gamma: float) -> Value:
    centre = vectors.mean(0, F64).astype(F32)
    centred = vectors.astype(F64) - centre
    is_mild = abs(gamma) * np.square(centred).sum(1).max() <= _MAX_FLOAT32_EXPONENT
    element = F32 if is_mild else F64
    x = node.subtract(node.cast(x, element), node.constant(centre, element))
    distances = _squared_distances(node, x, node.constant(centred, element))
    return node.emit("np.exp", node.cast(node.multiply(distances, -gamma), F32))


def _kernel_values(node: Node, x: Value, vectors: Array, kind: str, parameters: Array) -> Value:
    """The SVM's kernel function, of each row of `x` and each support vector."""
    decode_enum("kernel_type", kind, dict.fromkeys(["LINEAR", "POLY", "RBF", "SIGMOID"]))
    if len(parameters) not in (0, 3):
        raise ValueError(f"kernel_params must be gamma, coef0 and degree, not {len(parameters)}")
    gamma, offset, degree = parameters.tolist() or (0, 0, 0)
    if kind == "RBF":
        return _rbf(node, x, vectors, gamma)
    products = affine(node, x, vectors)
    if kind == "LINEAR":
        return products
    scaled = node.add(node.multiply(products, gamma), offset)
    return node.emit("np.power", scaled, degree) if kind == "POLY" else node.emit("np.tanh", scaled)


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    node: Node,
    x: Value,
    *,
    coefficients: Array,
    rho: Array,
    kernel_params: Array = EMPTY,
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",  # onnxruntime ignores it.
    support_vectors: Array = EMPTY,
) -> Value:
    features = as_rows(node, x)
    if n_supports:
        vectors = as_matrix("support_vectors", support_vectors, n_supports)
        features = _kernel_values(node, features, vectors, kernel_type, kernel_params)
    score = affine(node, features, as_matrix("coefficients", coefficients, 1), rho[:1])
    return _signs(node, score) if one_class else score


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    node: Node,
    x: Value,
    *,
    coefficients: Array,
    rho: Array,
    classlabels_ints: Array = EMPTY,
    classlabels_strings: Array = EMPTY,
    kernel_params: Array = EMPTY,
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Array = EMPTY,
    prob_b: Array = EMPTY,
    support_vectors: Array = EMPTY,
    vectors_per_class: Array = EMPTY,
) -> Sequence[Value]:
    """One classifier for each pair of classes, as in LIBSVM. The label is the one with most votes.

    Without support vectors, it is a linear model with a score for each class.
    """
    labels = one_given(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    rows, classes = as_rows(node, x), len(labels)
    if not vectors_per_class.any():
        scores = affine(node, rows, as_matrix("coefficients", coefficients, classes), rho[:1])
        return best_label(node, labels, scores), transform_scores(node, scores, post_transform)
    pair_count = classes * (classes - 1) // 2
    if len(vectors_per_class) != classes or (vectors_per_class < 0).any() or len(rho) != pair_count:
        raise ValueError(f"{classes} classes need as many vectors_per_class, and {pair_count} rho")
    vectors = as_matrix("support_vectors", support_vectors, sum(vectors_per_class.tolist()))
    weights = as_matrix("coefficients", coefficients, classes - 1)
    kernels = _kernel_values(node, rows, vectors, kernel_type, kernel_params)
    margins = node.add(_margins(node, kernels, weights, vectors_per_class), node.constant(rho, F32))
    label = best_label(node, labels, _votes(node, margins, classes))
    if len(prob_a) or len(prob_b):
        scores = _probabilities(node, margins, prob_a, prob_b, classes)
        return label, transform_scores(node, scores, post_transform)
    if classes == 2:
        return label, two_scores(node, margins, post_transform, post_transform != "NONE")
    return label, transform_scores(node, margins, post_transform)


def _margins(node: Node, kernels: Value, coefficients: Array, counts: Array) -> Value:
    """For each pair of classes, the weighted sum of the kernel's values for both classes' vectors.

    A support vector has a row of `coefficients` for each class but its own.
    """
    rivals, ends = len(coefficients), np.cumsum(counts).tolist()
    if coefficients.shape[1] != ends[-1]:
        raise ValueError(f"its coefficients do not fit {ends[-1]} support vectors")
    if rivals == 1:
        return affine(node, kernels, coefficients)
    by_class = [
        affine(node, node.index(kernels, f":, {start}:{end}"), coefficients[:, start:end])
        for start, end in itertools.pairwise([0, *ends])
    ]
    sums = node.emit("np.concatenate", *by_class, axis=1)
    first, second = np.triu_indices(len(counts), 1)
    halves = (first * rivals + second - 1, second * rivals + first)
    return node.add(*(node.emit("np.take", sums, node.constant(half), axis=1) for half in halves))


def _votes(node: Node, margins: Value, classes: int) -> Value:
    """Each class's wins less its losses. A positive margin is a win for the first of its pair."""
    first, second = np.triu_indices(classes, 1)
    pairs = np.zeros((classes, classes), np.int64)
    pairs[first, second] = pairs[second, first] = np.arange(len(first))
    sides = np.sign(np.arange(classes) - np.arange(classes)[:, None])
    results = node.emit("np.take", _signs(node, margins), node.constant(pairs), axis=1)
    return node.emit("np.sum", node.multiply(results, node.constant(sides, F32)), axis=[2])


def _signs(node: Node, x: Value) -> Value:
    """1 where `x` is positive, and elsewhere -1."""
    signs = (node.constant(sign, F32) for sign in (1, -1))
    return node.emit("np.where", node.emit("np.greater", x, 0), *signs)


def _probabilities(
    node: Node, margins: Value, slopes: Array, offsets: Array, classes: int
) -> Value:
    """Platt's scaling of each pair's margin, and then the probabilities that fit those best."""
    if not len(slopes) == len(offsets) == classes * (classes - 1) // 2:
        raise ValueError("prob_a and prob_b must have one number for each pair of classes")
    element = dtype(margins)
    scaled = node.multiply(margins, node.constant(-slopes, element))
    pairs = node.emit("nn.sigmoid", node.subtract(scaled, node.constant(offsets, element)))
    pairs = node.emit("np.maximum", pairs, _MIN_PAIR_PROBABILITY)
    pairs = node.emit("np.minimum", pairs, 1 - _MIN_PAIR_PROBABILITY)
    return node.emit("nn.couple_pairs", pairs, classes=classes)
