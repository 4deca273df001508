"""Operators that draw random numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.frontends.onnx.attributes import dtype_attribute
from mlrt.frontends.onnx.branch_builder import emit_branches
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64


def _draw(node: Node, shape: Value, seed: float | None, distribution: str = "uniform") -> Value:
    """Standard uniform or normal samples. A seed with a fraction is read as its float32 bits."""
    if seed is not None and not float(seed).is_integer():
        seed = int(np.float32(seed).view(np.uint32))
    integer_seed = None if seed is None else int(seed) % 2**32
    return node.emit("nn.random", shape, distribution=distribution, seed=integer_seed)


def _uniform(
    node: Node, shape: Value, *, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return node.add(node.multiply(_draw(node, shape, seed), high - low), low)


def _normal(
    node: Node, shape: Value, *, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return node.add(node.multiply(_draw(node, shape, seed, "normal"), scale), mean)


def _random_of_shape(
    distribution: Any, node: Node, /, *, shape: list[int], **attributes: Any
) -> Value:
    target = dtype_attribute(F32, dtype=attributes.pop("dtype", None))
    return node.cast(distribution(node, node.constant(shape), **attributes), target)


def _random_like(distribution: Any, node: Node, x: Value, /, **attributes: Any) -> Value:
    target = dtype_attribute(dtype(x), dtype=attributes.pop("dtype", None))
    return node.cast(distribution(node, node.shape_of(x), **attributes), target)


for _name, _distribution in (("RandomUniform", _uniform), ("RandomNormal", _normal)):
    operator(_name)(functools.partial(_random_of_shape, _distribution))
    operator(f"{_name}Like")(functools.partial(_random_like, _distribution))


@operator("Bernoulli")
def bernoulli(node: Node, x: Value, *, seed: float | None = None, **attributes: int) -> Value:
    """Translate Bernoulli, where `x` is the probability of a 1.

    That follows the standard's text. The standard's function body has the opposite.
    """
    ones = node.emit("np.less", _draw(node, node.shape_of(x), seed), node.cast(x, F64))
    return node.cast(ones, dtype_attribute(dtype(x), **attributes))


@operator("Multinomial")
def multinomial(
    node: Node, x: Value, *, sample_size: int = 1, seed: float | None = None, **attributes: int
) -> Value:
    """Sample classes by inverting the cumulative distribution of each row.

    `x` holds each row's log-probabilities, up to a constant.
    """
    x = node.cast(node.with_rank(x, 2), F64)
    cumulative = node.emit("np.cumsum", node.emit("nn.softmax", x), axis=1)
    samples = _draw(node, node.int_vector(node.dim(x, 0), sample_size, 1), seed)
    samples = node.multiply(samples, node.index(cumulative, ":, None, -1:"))
    is_past = node.emit("np.greater_equal", samples, node.index(cumulative, ":, None, :-1"))
    return node.cast(
        node.emit("np.sum", is_past, axis=-1), dtype_attribute(np.dtype("i4"), **attributes)
    )


def _dropout_nothing(
    node: Node, x: Value, mask_dtype: dtypes.DType = dtypes.BOOL
) -> Sequence[Value]:
    """Dropout's outputs outside training: the input, and a mask of ones."""
    return [x, node.emit("nn.expand", node.constant(1, mask_dtype), node.shape_of(x))]


@operator("Dropout")
def dropout_7(node: Node, x: Value, *, ratio: float = 0.5) -> Sequence[Value]:
    return _dropout_nothing(node, x, dtype(x))


@operator("Dropout", since=10)
def dropout_10(node: Node, x: Value, *, ratio: float = 0.5) -> Sequence[Value]:
    return _dropout_nothing(node, x)


@operator("Dropout", since=12)
def dropout_12(
    node: Node,
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
) -> Sequence[Value]:
    """Translate Dropout, as a branch on its `training` input. Returns the result and the mask."""

    def drop(inner: Node) -> Sequence[Value]:
        drop_ratio = (
            inner.constant(0.5, F64) if ratio is None else inner.cast(inner.to_scalar(ratio), F64)
        )
        mask = inner.emit("np.greater_equal", _draw(inner, inner.shape_of(x), seed), drop_ratio)
        scale = inner.divide(inner.cast(mask, F64), inner.subtract(1, drop_ratio))
        wide = inner.widen(x)
        y = inner.cast(inner.multiply(inner.cast(wide, F64), scale), dtype(wide))
        return [inner.narrow(y, dtype(x)), mask]

    is_training = training or node.constant(False, dtypes.BOOL)
    return emit_branches(node, is_training, [lambda inner: _dropout_nothing(inner, x), drop])
