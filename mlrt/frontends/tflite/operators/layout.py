"""Operators that read shapes, create tensors from them, or reshape, join and split tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.emitter import (
    I32,
    Size,
    dtype,
    is_small,
    pending_permutation,
    rank,
    require_static_values,
    static_axis,
)
from mlrt.frontends.tflite.fused_activation import apply_activation
from mlrt.frontends.tflite.quantized_math import U8, dequantize, quantize, round_to_int
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.types import RuleError


@operator("SHAPE", takes="integers")
def shape(node: Node, x: Value) -> Value:
    return node.cast(node.emit("np.shape", x), node.dtype)


@operator("RANK", takes="integers")
def rank_of(node: Node, x: Value) -> Value:
    return node.constant(rank(x), I32)


@operator("DENSIFY", takes="integers")
def densify(node: Node, x: Value) -> Value:
    """Return `x` unchanged, since sparse constants are made dense when they are decoded."""
    return x


@operator("FILL", takes="integers")
def fill(node: Node, sizes: Value, value: Value) -> Value:
    return node.emit("np.full", node.reshape(value, []), sizes)


@operator("ZEROS_LIKE", takes="integers")
def zeros_like(node: Node, x: Value) -> Value:
    return node.emit("np.full", node.constant(0, dtype(x)), node.emit("np.shape", x))


@operator("RANGE")
def arange(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (node.reshape(x, []) for x in (start, limit, delta))
    if dtypes.is_integer(dtype(start)):
        bounds = map(node.to_int64, (start, limit, delta))
        return node.cast(node.emit("np.arange", *bounds), dtype(start))
    # The length is computed in the element type: in float64, 0.3 / 0.1 may come to more than 3.
    length = node.emit("np.divide", node.emit("np.subtract", limit, start), delta)
    indices = node.emit("np.arange", 0, node.emit("np.ceil", length), 1)
    return node.emit("np.add", node.emit("np.multiply", indices, delta), start)


@operator("RESHAPE", takes="integers")
def reshape(
    node: Node, x: Value, sizes: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    """Reshape to the second input if that is a vector, and otherwise to `new_shape`."""
    if sizes is None or rank(sizes) != 1:
        # Old converters wrote [0] for a scalar.
        return node.reshape(x, [] if list(new_shape) == [0] else new_shape)
    if is_small(sizes):
        return node.reshape(x, node.int_elements(sizes))
    return node.emit("np.reshape", x, sizes)


@operator("SQUEEZE", takes="integers")
def squeeze(node: Node, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    axes = sorted({type_rules.normalize_axis(axis, rank(x)) for axis in squeeze_dims})
    return node.emit("np.squeeze", x, axis=axes or None)


@operator("EXPAND_DIMS", takes="integers")
def expand_dims(node: Node, x: Value, axis: Value) -> Value:
    return node.emit("np.expand_dims", x, axis)


@operator("TRANSPOSE", takes="integers")
def transpose(node: Node, x: Value, permutation: Value) -> Value:
    return node.transpose(x, require_static_values(permutation, "permutation"))


@operator("BROADCAST_TO", takes="integers")
def broadcast_to(node: Node, x: Value, sizes: Value) -> Value:
    return node.emit("np.broadcast_to", x, sizes)


@operator("BROADCAST_ARGS")
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    """The shape that the shapes `a` and `b` broadcast to."""
    views = (node.emit("np.broadcast_to", np.False_, sizes) for sizes in (a, b))
    return shape(node, node.emit("np.logical_or", *views))


@operator("TILE", takes="integers")
def tile(node: Node, x: Value, multiples: Value) -> Value:
    return node.emit("np.tile", x, multiples)


@operator("CONCATENATION", takes="integers")
def concatenate(
    node: Node, first: Value, *others: Value, axis: int = 0, fused_activation_function: int = 0
) -> Value:
    parts, order = [first, *others], pending_permutation(first)
    if order and all(rank(x) == len(order) for x in others):  # Keep the transpose pending.
        untransposed_axis = order[type_rules.normalize_axis(axis, len(order))]
        joined = node.emit(
            "np.concatenate", *(node.untranspose(x, order) for x in parts), axis=untransposed_axis
        )
        joined = node.transpose(joined, order)
    else:
        joined = node.emit("np.concatenate", *parts, axis=axis) if others else first
    return apply_activation(node, joined, fused_activation_function)


@quantized("CONCATENATION")
def concatenate_quantized(
    node: Node, *parts: Operand, axis: int = 0, fused_activation_function: int = 0
) -> Value:
    """Requantize each part to the output's quantization, and concatenate."""
    if fused_activation_function:
        raise RuleError("a fused activation is not supported here")

    def requantize(x: Operand) -> Value:
        if x.quantization.equals(node.quantization):
            return x.value
        if x.dtype != U8:  # LiteRT requantizes only uint8.
            return quantize(node, dequantize(node, x), node.outputs[0])
        # The ratio is computed in float32, in LiteRT's order.
        ratio = x.quantization.scale * (1 / node.quantization.scale)
        steps = node.elementwise("np.multiply", node.cast(x.value, dtypes.F32), ratio)
        steps = node.elementwise("np.subtract", steps, x.quantization.zero_point * ratio)
        return round_to_int(node, steps, node.dtype, node.quantization.zero_point)

    return concatenate(node, *map(requantize, parts), axis=axis)


@operator("PACK", takes="integers")
def pack(node: Node, *parts: Value, axis: int = 0) -> Value:
    return node.emit("np.stack", *parts, axis=axis)


@operator("UNPACK", takes="integers")
def unpack(node: Node, x: Value, *, axis: int = 0) -> Sequence[Value]:
    sizes = node.sizes(x)
    sizes[type_rules.normalize_axis(axis, len(sizes))] = count = len(node.outputs)
    if node.size(x, axis) != count:  # The reshape fails, unless they are equal at run time.
        x = node.reshape(x, sizes)
    return [node.index_axis(x, axis, index) for index in range(count)]


@operator("SPLIT", takes="integers")
def split(node: Node, axis: Value, x: Value) -> Sequence[Value]:
    split_axis, count = static_axis(axis, rank(x)), len(node.outputs)
    length = node.compute_size("np.floor_divide", node.size(x, split_axis), count or 1)
    return _split(node, x, split_axis, [length] * count)


@operator("SPLIT_V", takes="integers")
def split_v(node: Node, x: Value, lengths: Value, axis: Value) -> Sequence[Value]:
    split_axis, part_lengths = static_axis(axis, rank(x)), node.int_elements(lengths)
    # A length of -1 means the remainder. Starting 1 lower cancels that -1 in the sum.
    remainder = node.compute_size("np.add", node.size(x, split_axis), -1)
    for length in part_lengths:
        remainder = node.compute_size("np.subtract", remainder, length)
    return _split(node, x, split_axis, [node.replace_negative(n, remainder) for n in part_lengths])


def _split(node: Node, x: Value, axis: int, lengths: Sequence[Size]) -> Sequence[Value]:
    """Cut `x` along `axis` into consecutive parts, whose `lengths` must add up to its size."""
    bounds: list[Size] = [0]
    for length in lengths:
        bounds.append(node.compute_size("np.add", bounds[-1], length))
    sizes = node.sizes(x)
    if sizes[axis] != bounds[-1]:  # The reshape fails, unless they are equal at run time.
        x = node.reshape(x, [*sizes[:axis], bounds[-1], *sizes[axis + 1 :]])
    return [node.index_axis(x, axis, slice(*pair)) for pair in itertools.pairwise(bounds)]


@operator("REVERSE_V2", takes="integers")
def reverse(node: Node, x: Value, axes: Value) -> Value:
    reversed_axes = type_rules.normalize_axes(require_static_values(axes, "axes"), rank(x)) or ()
    return node.getitem(
        x, [slice(None, None, -1 if i in reversed_axes else None) for i in range(rank(x))]
    )
