"""Conversions between element types."""

from __future__ import annotations

from mlrt.frontends.onnx import type_protos
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.types import RuleError

_POWER_OF_TWO = dtypes.BY_NAME["f8E8M0FNU"]  # A float that has only an exponent.


@operator("BitCast")
def bit_cast(node: Node, x: Value, *, to: int) -> Value:
    target = type_protos.dtype_of(to)
    if type_protos.element_bits(target) != type_protos.element_bits(dtype(x)):
        raise RuleError(f"{dtype(x)} and {target} differ in width")
    return node.emit("np.view", x, dtype=target)


@operator("Cast")
def cast(node: Node, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(node, x, type_protos.dtype_of(to), saturate, round_mode)


@operator("CastLike")
def cast_like(
    node: Node, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _convert(node, x, dtype(like), saturate, round_mode)


def _convert(node: Node, x: Value, target: DType, saturate: int, round_mode: str) -> Value:
    """Emit a cast of `x` to `target`, for Cast and CastLike.

    `saturate` applies only to 8-bit floats, and `round_mode` only to f8E8M0FNU. A narrow float such
    as float16 is usually computed in float32 and then rounded (see `narrow_floats`). A cast of one
    to float32 or float64 reads the unrounded value, which is more exact.
    """
    if target in (F32, F64):
        return node.cast(node.skip_rounding(x), target)
    is_8bit_float = dtypes.NAMES[target].startswith("f8")
    if target == dtype(x) or not is_8bit_float:
        return node.cast(x, target)
    # The target is an 8-bit float. Rounding and clipping are exact in float64.
    x = node.cast(x, F64)
    if target == _POWER_OF_TWO:
        x = _round_to_power_of_two(node, x, round_mode)
    if saturate:
        x = node.emit("np.clip", x, *(node.constant(limit, F64) for limit in dtypes.limits(target)))
    return node.cast(x, target)


def _round_to_power_of_two(node: Node, x: Value, round_mode: str) -> Value:
    """Round float64 values "up", "down" or to the "nearest" power of two."""
    if round_mode not in ("up", "down", "nearest"):
        raise RuleError(f"unknown round_mode {round_mode!r}")
    if round_mode == "nearest":
        # Halfway between two powers is 0.75 times the higher one. Dividing by 0.75 moves that
        # point up to the higher power, so rounding down then gives the nearest.
        x = node.emit("np.divide", x, node.constant(0.75, F64))
    exponent = node.emit("np.ceil" if round_mode == "up" else "np.floor", node.emit("np.log2", x))
    return node.emit("np.power", node.constant(2, F64), exponent)
