"""Activations of quantized numbers that are looked up in tables."""

from __future__ import annotations

import functools
import math

import numpy as np

from mlrt.frontends.tflite import integers, tables
from mlrt.frontends.tflite.emitter import I32
from mlrt.frontends.tflite.integers import I16
from mlrt.frontends.tflite.registry import Node, Operand, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, Array

_LAST = {"axis": -1, "keepdims": True}


def _gelu(x: Array, approximate: bool) -> Array:
    """Each step is rounded to float32, as in LiteRT."""
    x = x.astype(F32)
    if approximate:
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        gate = 1 + np.tanh(inner, dtype=F64).astype(F32)
    else:
        gate = np.array([math.erfc(each) for each in x * -math.sqrt(0.5)], F32)
    return np.asarray(0.5 * x * gate)


def _curve(node: Node, approximate: bool) -> tables.Curve:
    low, high = (tables.every(node.dtype)[[0, -1]] - node.scheme.zero_point) * node.scale
    curves: dict[str, tables.Curve] = {
        "EXP": np.exp,
        "LOG": lambda x: np.where(x > 0, np.log(x), low),
        "RSQRT": lambda x: np.where(x > 0, 1 / np.sqrt(x).astype(F32), high),
        "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
        "TANH": np.tanh,
        "LOGISTIC": lambda x: 1 / (1 + np.exp(-x).astype(F32)),
        "GELU": functools.partial(_gelu, approximate=approximate),
    }
    return curves[node.name]


def _table(node: Node, x: Operand, approximate: bool) -> Array | None:
    schemes = x.scheme, node.scheme
    if node.name == "SQRT":
        return tables.root(x.dtype, *schemes)
    if x.dtype.itemsize == 1:
        if special := {"RSQRT": tables.inverse_root, "HARD_SWISH": tables.hard_swish}.get(
            node.name
        ):
            return special(x.dtype, *schemes)
        return tables.sampled(_curve(node, approximate), x.dtype, *schemes)
    if x.dtype != I16 or x.scheme.zero_point or node.scheme.zero_point or node.name == "HARD_SWISH":
        return None
    if node.name in ("LOGISTIC", "TANH"):
        usual = abs(node.scale * 2**15 - 1) < 1e-3
        return tables.sigmoid(x.scale, node.name == "TANH") if usual else None
    return tables.interpolated(_curve(node, approximate), *((each.scale, 0) for each in schemes))


@quantized("EXP", "LOG", "SQRT", "RSQRT", "ELU", "TANH", "LOGISTIC", "GELU", "HARD_SWISH")
def look_up(node: Node, x: Operand, *, approximate: bool = False) -> Value | None:
    with np.errstate(all="ignore"):
        table = _table(node, x, approximate) if x.dtype == node.dtype else None
    return None if table is None else integers.look_up(node, table, x.value)


@quantized("SOFTMAX")
def softmax(node: Node, x: Operand, *, beta: float = 0) -> Value | None:
    if beta <= 0 or not node.scheme:
        return None
    steps = node.cast(x.value, I32)
    below = node.emit("np.subtract", node.emit("nn.reduce_max", steps, **_LAST), steps)
    if x.dtype.itemsize > 1:
        usual = node.dtype == I16 and abs(node.scale * 2**15 - 1) < 1e-3
        return _short_softmax(node, below, x.scale * beta) if usual else None
    # Each term of the sum is rounded to 19 bits.
    shares = node.emit("np.take", tables.decay(x.scale * beta) * 2**19, below)
    total = node.emit("np.sum", node.emit("np.rint", shares), **_LAST)
    steps = node.emit("np.divide", shares, node.emit("np.multiply", total, node.scale))
    return integers.rounded(node, steps, node.dtype, node.scheme.zero_point)


def _short_softmax(node: Node, below: Value, step: float) -> Value:
    shares = node.emit("np.take", tables.short_decay(step), below)
    total = node.emit("np.sum", shares, **_LAST)
    bits = integers.bit_length(node, total)
    fraction = node.emit("np.subtract", node.emit("nn.multiply_fixed", total, 2**17, bits), 2**16)
    places = node.emit("np.clip", fraction, 0, 0xFFFF)
    inverse = node.emit("np.take", tables.short_reciprocal(), places)
    steps = node.emit("nn.multiply_fixed", shares, inverse, node.emit("np.subtract", bits, 1))
    return node.cast(node.emit("np.clip", steps, 0, dtypes.limits(I16)[1]), I16)
