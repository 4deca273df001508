"""Operators that draw random numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.frontends.onnx import control_flow
from mlrt.frontends.onnx.operators.casts import output_dtype
from mlrt.frontends.onnx.registry import Node, dtype, operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64


def _draw(node: Node, shape: Value, seed: float | None, distribution: str = "uniform") -> Value:
    if seed is not None and not float(seed).is_integer():
        seed = int(np.float32(seed).view(np.uint32))
    number = None if seed is None else int(seed) % 2**32
    return node.emit("nn.random", shape, distribution=distribution, seed=number)


def _uniform(
    node: Node, shape: Value, *, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return node.add(node.multiply(_draw(node, shape, seed), high - low), low)


def _normal(
    node: Node, shape: Value, *, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return node.add(node.multiply(_draw(node, shape, seed, "normal"), scale), mean)


def _of_shape(draw: Any, node: Node, /, *, shape: list[int], **given: Any) -> Value:
    target = output_dtype(F32, dtype=given.pop("dtype", None))
    return node.cast(draw(node, node.constant(shape), **given), target)


def _like(draw: Any, node: Node, x: Value, /, **given: Any) -> Value:
    target = output_dtype(dtype(x), dtype=given.pop("dtype", None))
    return node.cast(draw(node, node.sizes(x), **given), target)


for _name, _distribution in (("RandomUniform", _uniform), ("RandomNormal", _normal)):
    operator(_name)(functools.partial(_of_shape, _distribution))
    operator(f"{_name}Like")(functools.partial(_like, _distribution))


@operator("Bernoulli")
def bernoulli(node: Node, x: Value, *, seed: float | None = None, **given: int) -> Value:
    """`x` is the chance of a 1, as the standard's text has it. Its function body gives a 0."""
    ones = node.emit("np.less", _draw(node, node.sizes(x), seed), node.cast(x, F64))
    return node.cast(ones, output_dtype(dtype(x), **given))


@operator("Multinomial")
def multinomial(
    node: Node, x: Value, *, sample_size: int = 1, seed: float | None = None, **given: int
) -> Value:
    """`x` holds the logarithms of each row's chances, up to a constant."""
    x = node.cast(node.with_rank(x, 2), F64)
    edges = node.emit("np.cumsum", node.emit("nn.softmax", x), axis=1)
    drawn = _draw(node, node.vector(node.size(x, 0), sample_size, 1), seed)
    drawn = node.multiply(drawn, node.index(edges, ":, None, -1:"))
    passed = node.emit("np.greater_equal", drawn, node.index(edges, ":, None, :-1"))
    return node.cast(node.emit("np.sum", passed, axis=-1), output_dtype(np.dtype("i4"), **given))


def _all_kept(node: Node, x: Value, kind: dtypes.DType = dtypes.BOOL) -> Sequence[Value]:
    return [x, node.emit("nn.expand", node.constant(1, kind), node.sizes(x))]


@operator("Dropout")
def dropout_7(node: Node, x: Value, *, ratio: float = 0.5) -> Sequence[Value]:
    return _all_kept(node, x, dtype(x))


@operator("Dropout", since=10)
def dropout_10(node: Node, x: Value, *, ratio: float = 0.5) -> Sequence[Value]:
    return _all_kept(node, x)


@operator("Dropout", since=12)
def dropout_12(
    node: Node,
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
) -> Sequence[Value]:
    def drop(inner: Node) -> Sequence[Value]:
        share = inner.constant(0.5, F64) if ratio is None else inner.cast(inner.scalar(ratio), F64)
        kept = inner.emit("np.greater_equal", _draw(inner, inner.sizes(x), seed), share)
        scale = inner.divide(inner.cast(kept, F64), inner.subtract(1, share))
        wide = inner.widened(x)
        y = inner.cast(inner.multiply(inner.cast(wide, F64), scale), dtype(wide))
        return [inner.narrowed(y, dtype(x)), kept]

    mode = training or node.constant(False, dtypes.BOOL)
    return control_flow.choose(node, mode, [lambda inner: _all_kept(inner, x), drop])
