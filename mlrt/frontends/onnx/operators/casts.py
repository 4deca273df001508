"""Constants, ranges, and conversions between element types."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.frontends.onnx import tensors
from mlrt.frontends.onnx.registry import Node, choice, dtype, operator, same_dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, I64, STRING, Array, DType
from mlrt_ops.core.types import RuleError
from mlrt_ops.kernels import gguf

_CONSTANT_DTYPES = {
    f"value_{kind}{plural}": element
    for kind, element in (("float", F32), ("int", I64), ("string", STRING))
    for plural in ("", "s")
}
_POWER_OF_TWO = dtypes.BY_NAME["f8E8M0FNU"]


@operator("Constant")
def constant(node: Node, **given: Any) -> Value:
    if len(given) != 1 or not given.keys() <= {"value", "sparse_value", *_CONSTANT_DTYPES}:
        raise RuleError(f"needs exactly one value attribute, got {sorted(given)}")
    ((name, value),) = given.items()
    array = np.array(value, _CONSTANT_DTYPES[name]) if name in _CONSTANT_DTYPES else value
    return node.scope.constant(array, node.location)


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), F32) if value is None else value.reshape(())
    return node.emit("np.full", node.constant(fill, fill.dtype), shape)


@operator("Range")
def range_(node: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    same_dtype(start, limit, delta)
    bounds = [node.widened(node.scalar(x)) for x in (start, limit, delta)]
    if dtypes.is_integer(dtype(start)):
        return node.emit("np.arange", *bounds)
    first, last, step = (node.cast(x, F64) for x in bounds)
    node.require(node.emit("np.not_equal", step, 0), "the step of a range cannot be 0")
    count = node.emit("np.ceil", node.divide(node.subtract(last, first), step))
    steps = node.cast(node.arange(node.cast(count, I64)), F64)
    return node.cast(node.add(node.multiply(steps, step), first), dtype(start))


@operator("EyeLike")
def eye_like(node: Node, x: Value, *, k: int = 0, **given: int) -> Value:
    target = output_dtype(dtype(x), **given)
    rows, columns = (node.arange(node.size(node.with_rank(x, 2), axis)) for axis in (0, 1))
    return node.cast(node.equal(node.add(node.index(rows, ":, None"), k), columns), target)


def output_dtype(default: DType, *, dtype: int | None = None) -> DType:
    return default if dtype is None else tensors.dtype_of(dtype)


@operator("BitCast")
def bit_cast(node: Node, x: Value, *, to: int) -> Value:
    target = tensors.dtype_of(to)
    if tensors.bits(target) != tensors.bits(dtype(x)):
        raise RuleError(f"{dtype(x)} and {target} differ in width")
    return node.emit("np.view", x, dtype=target)


@operator("DequantizePacked")
def dequantize_packed(
    node: Node, x: Value, *, format: str, shape: list[int], output_dtype: int = 1
) -> Value:
    name = choice("format", format, {f"gguf:{name}": name for name in gguf.FORMATS})
    if not shape or min(shape) < 0 or shape[-1] % gguf.FORMATS[name][0]:
        raise RuleError(f"rows of shape {shape} are not whole blocks of {format}")
    y = node.emit("np.reshape", node.emit("nn.decode_gguf", x, format=name), shape=shape)
    return node.cast(y, tensors.dtype_of(output_dtype))


@operator("Cast")
def cast(node: Node, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(node, x, tensors.dtype_of(to), saturate, round_mode)


@operator("CastLike")
def cast_like(
    node: Node, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _convert(node, x, dtype(like), saturate, round_mode)


def _convert(node: Node, x: Value, target: DType, saturate: int, round_mode: str) -> Value:
    if target in (F32, F64):
        return node.cast(node.unrounded(x), target)
    if target == dtype(x) or not dtypes.NAMES[target].startswith("f8"):
        return node.cast(x, target)
    x = node.cast(x, F64)
    if target == _POWER_OF_TWO:
        x = _to_power_of_two(node, x, round_mode)
    if saturate:
        x = node.emit("np.clip", x, *(node.constant(limit, F64) for limit in dtypes.limits(target)))
    return node.cast(x, target)


def _to_power_of_two(node: Node, x: Value, round_mode: str) -> Value:
    if round_mode not in ("up", "down", "nearest"):
        raise RuleError(f"unknown round_mode {round_mode!r}")
    if round_mode == "nearest":  # Halfway between two powers is 1.5 times the lower one.
        x = node.emit("np.divide", x, node.constant(0.75, F64))
    exponent = node.emit("np.ceil" if round_mode == "up" else "np.floor", node.emit("np.log2", x))
    return node.emit("np.power", node.constant(2, F64), exponent)
