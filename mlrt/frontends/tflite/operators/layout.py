"""Operators that make tensors from shapes, or rearrange their elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.emitter import (
    I32,
    Size,
    axis_of,
    dtype,
    fixed,
    is_small,
    pending_order,
    rank,
)
from mlrt.frontends.tflite.registry import Node, Operand, operator, quantized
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
    """Sparse tensors are made dense as they are read."""
    return x


@operator("FILL", takes="integers")
def fill(node: Node, sizes: Value, value: Value) -> Value:
    return node.emit("np.full", node.reshape(value, []), sizes)


@operator("ZEROS_LIKE", takes="integers")
def zeros_like(node: Node, x: Value) -> Value:
    return node.emit("np.full", node.constant(0, dtype(x)), node.emit("np.shape", x))


@operator("RANGE")
def arange(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    bounds = [node.reshape(x, []) for x in (start, limit, delta)]
    if dtypes.is_integer(dtype(start)):
        return node.cast(node.emit("np.arange", *map(node.wide, bounds)), dtype(start))
    # The length is rounded in the element type: in float64, 0.3 / 0.1 may come to more than 3.
    span = node.emit("np.divide", node.emit("np.subtract", bounds[1], bounds[0]), bounds[2])
    steps = node.emit("np.arange", 0, node.emit("np.ceil", span), 1)
    return node.emit("np.add", node.emit("np.multiply", steps, bounds[2]), bounds[0])


@operator("RESHAPE", takes="integers")
def reshape(
    node: Node, x: Value, sizes: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if sizes is not None and rank(sizes) == 1:
        return (
            node.reshape(x, node.items(sizes))
            if is_small(sizes)
            else node.emit("np.reshape", x, sizes)
        )
    return node.reshape(x, [] if list(new_shape) == [0] else new_shape)  # Once, [0] meant a scalar.


@operator("SQUEEZE", takes="integers")
def squeeze(node: Node, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    axes = sorted({type_rules.normalize_axis(axis, rank(x)) for axis in squeeze_dims})
    return node.emit("np.squeeze", x, axis=axes or None)


@operator("EXPAND_DIMS", takes="integers")
def expand_dims(node: Node, x: Value, axis: Value) -> Value:
    return node.emit("np.expand_dims", x, axis)


@operator("TRANSPOSE", takes="integers")
def transpose(node: Node, x: Value, permutation: Value) -> Value:
    return node.transpose(x, fixed(permutation, "permutation"))


@operator("BROADCAST_TO", takes="integers")
def broadcast_to(node: Node, x: Value, sizes: Value) -> Value:
    return node.emit("np.broadcast_to", x, sizes)


@operator("BROADCAST_ARGS")
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    views = (node.emit("np.broadcast_to", np.False_, sizes) for sizes in (a, b))
    return shape(node, node.emit("np.logical_or", *views))


@operator("TILE", takes="integers")
def tile(node: Node, x: Value, multiples: Value) -> Value:
    return node.emit("np.tile", x, multiples)


@operator("CONCATENATION", takes="integers")
def concatenate(
    node: Node, first: Value, *others: Value, axis: int = 0, fused_activation_function: int = 0
) -> Value:
    parts, order = [first, *others], pending_order(first)
    if order and all(rank(x) == len(order) for x in others):
        inner = order[type_rules.normalize_axis(axis, len(order))]
        joined = node.emit("np.concatenate", *(node.beneath(x, order) for x in parts), axis=inner)
        joined = node.transpose(joined, order)
    else:
        joined = node.emit("np.concatenate", *parts, axis=axis) if others else first
    return integers.activate(node, joined, fused_activation_function)


@quantized("CONCATENATION")
def concatenate_integers(
    node: Node, *parts: Operand, axis: int = 0, fused_activation_function: int = 0
) -> Value:
    if fused_activation_function:
        raise RuleError("a fused activation is not supported here")

    def rescaled(x: Operand) -> Value:
        if x.scheme.equals(node.scheme):
            return x.value
        if x.dtype != integers.U8:  # LiteRT rescales no other type.
            return integers.quantize(node, integers.real(node, x), node.outputs[0])
        ratio = x.scheme.scale * (1 / node.scheme.scale)  # In float32, in LiteRT's order.
        steps = node.map("np.multiply", node.cast(x.value, dtypes.F32), ratio)
        steps = node.map("np.subtract", steps, x.scheme.zero_point * ratio)
        return integers.rounded(node, steps, node.dtype, node.scheme.zero_point)

    return concatenate(node, *map(rescaled, parts), axis=axis)


@operator("PACK", takes="integers")
def pack(node: Node, *parts: Value, axis: int = 0) -> Value:
    return node.emit("np.stack", *parts, axis=axis)


@operator("UNPACK", takes="integers")
def unpack(node: Node, x: Value, *, axis: int = 0) -> Sequence[Value]:
    sizes = node.sizes(x)
    sizes[type_rules.normalize_axis(axis, len(sizes))] = count = len(node.outputs)
    x = x if node.size(x, axis) == count else node.reshape(x, sizes)  # Fails on any other count.
    return [node.along(x, axis, index) for index in range(count)]


@operator("SPLIT", takes="integers")
def split(node: Node, axis: Value, x: Value) -> Sequence[Value]:
    along, count = axis_of(axis, rank(x)), len(node.outputs)
    length = node.compute("np.floor_divide", node.size(x, along), count or 1)
    return _split(node, x, along, [length] * count)


@operator("SPLIT_V", takes="integers")
def split_v(node: Node, x: Value, lengths: Value, axis: Value) -> Sequence[Value]:
    along, given = axis_of(axis, rank(x)), node.items(lengths)
    rest = node.compute("np.add", node.size(x, along), -1)  # One of the lengths is -1.
    for length in given:
        rest = node.compute("np.subtract", rest, length)
    return _split(node, x, along, [node.unless_negative(n, rest) for n in given])


def _split(node: Node, x: Value, axis: int, lengths: Sequence[Size]) -> Sequence[Value]:
    bounds: list[Size] = [0]
    for length in lengths:
        bounds.append(node.compute("np.add", bounds[-1], length))
    sizes = node.sizes(x)
    if sizes[axis] != bounds[-1]:  # This then fails, unless they are equal at run time.
        x = node.reshape(x, [*sizes[:axis], bounds[-1], *sizes[axis + 1 :]])
    return [node.along(x, axis, slice(*pair)) for pair in itertools.pairwise(bounds)]


def padded(
    node: Node, x: Value, fill: Value, widths: Sequence[Size], mode: str = "constant"
) -> Value:
    """`widths` has what goes before and what goes after, for each axis in turn."""
    if len(widths) != 2 * rank(x):
        raise RuleError(f"needs two widths for each of {rank(x)} axes, got {len(widths)}")
    order = pending_order(x) or range(rank(x))
    inner = np.argsort(order).tolist()
    sides = (node.vector([widths[2 * axis + side] for axis in inner]) for side in (0, 1))
    return node.transpose(
        node.emit("np.pad", node.beneath(x, order), fill, *sides, mode=mode), order
    )


def zero(node: Node) -> Value:
    return node.constant(node.scheme.zero_point, node.dtype)


@operator("PAD", "PADV2", takes="integers")
def pad(node: Node, x: Value, widths: Value, fill: Value | None = None) -> Value:
    return padded(
        node, x, node.reshape(fill, []) if fill else zero(node), node.items(widths, 2 * rank(x))
    )


@operator("MIRROR_PAD", takes="integers")
def mirror_pad(node: Node, x: Value, widths: Value, *, mode: int = 0) -> Value:
    return padded(
        node, x, zero(node), node.items(widths, 2 * rank(x)), "symmetric" if mode else "reflect"
    )


@operator("REVERSE_V2", takes="integers")
def reverse(node: Node, x: Value, axes: Value) -> Value:
    chosen = type_rules.normalize_axes(fixed(axes, "axes"), rank(x)) or ()
    return node.index(x, [slice(None, None, -1 if i in chosen else None) for i in range(rank(x))])


def _positive(*blocks: int) -> None:
    if min(blocks, default=0) < 1:
        raise RuleError(f"the sides of a block must be positive, got {list(blocks)}")


@operator("SPACE_TO_DEPTH", takes="integers")
def space_to_depth(node: Node, x: Value, *, block_size: int) -> Value:
    _positive(side := block_size)
    batch, height, width, channels = node.sizes(x)
    rows, columns = (node.compute("np.floor_divide", size, side) for size in (height, width))
    blocks = node.reshape(x, [batch, rows, side, columns, side, channels])
    depth = node.compute("np.multiply", channels, side * side)
    return node.reshape(node.transpose(blocks, [0, 1, 3, 2, 4, 5]), [batch, rows, columns, depth])


@operator("DEPTH_TO_SPACE", takes="integers")
def depth_to_space(node: Node, x: Value, *, block_size: int) -> Value:
    _positive(side := block_size)
    batch, rows, columns, depth = node.sizes(x)
    channels = node.compute("np.floor_divide", depth, side * side)
    blocks = node.reshape(x, [batch, rows, columns, side, side, channels])
    height, width = (node.compute("np.multiply", size, side) for size in (rows, columns))
    return node.reshape(
        node.transpose(blocks, [0, 1, 3, 2, 4, 5]), [batch, height, width, channels]
    )


@operator("SPACE_TO_BATCH_ND", takes="integers")
def space_to_batch(node: Node, x: Value, block: Value, widths: Value) -> Value:
    _positive(*(sides := fixed(block, "block shape")))
    count = len(sides)
    x = padded(node, x, zero(node), [0, 0, *node.items(widths), *[0, 0] * (rank(x) - count - 1)])
    batch, *sizes = node.sizes(x)
    outer = [node.compute("np.floor_divide", *pair) for pair in zip(sizes, sides, strict=False)]
    pairs = itertools.chain(*zip(outer, sides, strict=True))
    x = node.reshape(x, [batch, *pairs, *sizes[count:]])
    end = 2 * count + 1
    x = node.transpose(x, [*range(2, end, 2), 0, *range(1, end, 2), *range(end, rank(x))])
    batch = node.compute("np.multiply", batch, int(np.prod(sides)))
    return node.reshape(x, [batch, *outer, *sizes[count:]])


@operator("BATCH_TO_SPACE_ND", takes="integers")
def batch_to_space(node: Node, x: Value, block: Value, crops: Value) -> Value:
    _positive(*(sides := fixed(block, "block shape")))
    count, cut = len(sides), node.items(crops)
    batch, *sizes = node.sizes(x)
    batch = node.compute("np.floor_divide", batch, int(np.prod(sides)))
    x = node.reshape(x, [*sides, batch, *sizes])
    pairs = itertools.chain(*((count + 1 + axis, axis) for axis in range(count)))
    x = node.transpose(x, [count, *pairs, *range(2 * count + 1, rank(x))])
    whole = [node.compute("np.multiply", *pair) for pair in zip(sizes, sides, strict=False)]
    ends = (node.compute("np.subtract", *pair) for pair in zip(whole, cut[1::2], strict=True))
    x = node.reshape(x, [batch, *whole, *sizes[count:]])
    return node.index(x, [slice(None), *map(slice, cut[::2], ends)])
