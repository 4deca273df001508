"""Quantized activations and softmax, translated as lookups in `activation_tables`."""

from __future__ import annotations

import functools
import math

import numpy as np

from mlrt.frontends.emitter import I32
from mlrt.frontends.tflite import activation_tables
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.quantized_math import I16, bit_length, round_to_int, table_lookup
from mlrt.frontends.tflite.registry import quantized
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, Array

_LAST_AXIS = {"axis": -1, "keepdims": True}


def _gelu(x: Array, approximate: bool) -> Array:
    """GELU with each intermediate result rounded to float32, as in LiteRT."""
    x = x.astype(F32)
    if approximate:
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
        gate = 1 + np.tanh(inner, dtype=F64).astype(F32)
    else:
        gate = np.array([math.erfc(value) for value in x * -math.sqrt(0.5)], F32)
    return np.asarray(0.5 * x * gate)


def _real_function(node: Node, approximate: bool) -> activation_tables.RealFunction:
    """The node's function on floats. Outside its domain it gives an end of the output's range."""
    low, high = (
        activation_tables.all_integers(node.dtype)[[0, -1]] - node.quantization.zero_point
    ) * node.scale
    functions: dict[str, activation_tables.RealFunction] = {
        "EXP": np.exp,
        "LOG": lambda x: np.where(x > 0, np.log(x), low),
        "RSQRT": lambda x: np.where(x > 0, 1 / np.sqrt(x).astype(F32), high),
        "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
        "TANH": np.tanh,
        "LOGISTIC": lambda x: 1 / (1 + np.exp(-x).astype(F32)),
        "GELU": functools.partial(_gelu, approximate=approximate),
    }
    return functions[node.name]


def _has_q15_output(node: Node) -> bool:
    """Whether the output's scale is 2**-15, which LiteRT's int16 kernels assume."""
    return abs(node.scale * 2**15 - 1) < 1e-3


def _table(node: Node, x: Operand, approximate: bool) -> Array | None:
    """The table that reproduces LiteRT's kernel, or None if it has no kernel for this form."""
    if node.name == "SQRT":
        return activation_tables.sqrt_table(x.dtype, x.quantization, node.quantization)
    if x.dtype.itemsize == 1:
        return _8bit_table(node, x, approximate)
    return _int16_table(node, x, approximate) if x.dtype == I16 else None


def _8bit_table(node: Node, x: Operand, approximate: bool) -> Array | None:
    source, target = x.quantization, node.quantization
    if node.name == "RSQRT":
        return activation_tables.rsqrt_table(x.dtype, source, target)
    if node.name == "HARD_SWISH":
        return activation_tables.hard_swish_table(x.dtype, source, target)
    function = _real_function(node, approximate)
    return activation_tables.sampled_table(function, x.dtype, source, target)


def _int16_table(node: Node, x: Operand, approximate: bool) -> Array | None:
    source, target = x.quantization, node.quantization
    if source.zero_point or target.zero_point or node.name == "HARD_SWISH":
        return None
    if node.name in ("LOGISTIC", "TANH"):
        if not _has_q15_output(node):
            return None
        return activation_tables.int16_sigmoid_table(x.scale, as_tanh=node.name == "TANH")
    function = _real_function(node, approximate)
    return activation_tables.interpolated_table(function, (source.scale, 0), (target.scale, 0))


@quantized("EXP", "LOG", "SQRT", "RSQRT", "ELU", "TANH", "LOGISTIC", "GELU", "HARD_SWISH")
def activation_quantized(node: Node, x: Operand, *, approximate: bool = False) -> Value | None:
    with np.errstate(all="ignore"):
        table = _table(node, x, approximate) if x.dtype == node.dtype else None
    return None if table is None else table_lookup(node, table, x.value)


@quantized("SOFTMAX")
def softmax_quantized(node: Node, x: Operand, *, beta: float = 0) -> Value | None:
    """Look up the exponential of each element's distance below its row's maximum, and normalise."""
    if beta <= 0 or not node.quantization:
        return None
    steps = node.cast(x.value, F32)  # It is exact, and native code reduces only floats.
    largest = node.emit("nn.reduce_max", steps, **_LAST_AXIS)
    below_max = node.cast(node.emit("np.subtract", largest, steps), I32)
    if x.dtype.itemsize > 1:
        if node.dtype != I16 or not _has_q15_output(node):
            return None
        return _int16_softmax(node, below_max, x.scale * beta)
    # LiteRT rounds each term of the sum to 19 bits after the point.
    exponentials = node.emit(
        "np.take", activation_tables.softmax_exp_table(x.scale * beta) * 2**19, below_max
    )
    total = node.emit("np.sum", node.emit("np.rint", exponentials), **_LAST_AXIS)
    steps = node.emit("np.divide", exponentials, node.emit("np.multiply", total, node.scale))
    return round_to_int(node, steps, node.dtype, node.quantization.zero_point)


def _int16_softmax(node: Node, below_max: Value, scale: float) -> Value:
    """Emit an int16 softmax, from each element's distance below its row's maximum.

    The sum is split as `2**n * (1 + fraction)`, and a table gives `1 / (1 + fraction)`.
    """
    exponentials = node.emit("np.take", activation_tables.int16_softmax_exp_table(scale), below_max)
    total = node.emit("np.sum", exponentials, **_LAST_AXIS)
    bits = bit_length(node, total)
    fraction = node.emit("np.subtract", node.emit("nn.multiply_fixed", total, 2**17, bits), 2**16)
    indices = node.emit("np.clip", fraction, 0, 0xFFFF)
    reciprocal = node.emit("np.take", activation_tables.int16_reciprocal_table(), indices)
    steps = node.emit(
        "nn.multiply_fixed", exponentials, reciprocal, node.emit("np.subtract", bits, 1)
    )
    return node.cast(node.emit("np.clip", steps, 0, dtypes.limits(I16)[1]), I16)
