"""Operators that read shapes, create tensors from them, or reshape, join, split and pad."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.emitter import I32, dtype, rank, require_static_values
from mlrt.frontends.lowerings import layout, space_to_depth
from mlrt.frontends.lowerings.pad import pad_axes
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import DType

operator("BatchToSpaceND")(space_to_depth.batch_to_space)
operator("BroadcastTo")(layout.broadcast_to)
operator("ExpandDims")(layout.expand_dims)
operator("Fill")(layout.fill)
operator("Pack")(layout.pack)
operator("Range")(layout.arange)
operator("ReverseV2")(layout.reverse)
operator("Split")(layout.split)
operator("SplitV")(layout.split_v)
operator("Squeeze")(layout.squeeze)
operator("Tile")(layout.tile)
operator("Transpose")(layout.transpose)
operator("Unpack")(layout.unpack)


@operator("Shape", "ShapeN")
def shape_of(node: Node, *tensors: Value, out_type: DType = I32) -> Sequence[Value]:
    return [node.cast(node.emit("np.shape", x), out_type) for x in tensors]


@operator("Size")
def size(node: Node, x: Value, *, out_type: DType = I32) -> Value:
    return node.cast(node.emit("np.prod", node.emit("np.shape", x)), out_type)


@operator("Rank")
def rank_of(node: Node, x: Value) -> Value:
    return size(node, node.emit("np.shape", x))


@operator("Reshape")
def reshape(node: Node, x: Value, sizes: Value) -> Value:
    return layout.reshape(node, x, sizes)


@operator("ZerosLike", "OnesLike")
def zeros_like(node: Node, x: Value) -> Value:
    fill = node.zero(dtype(x)) if node.op == "ZerosLike" else node.constant(1, dtype(x))
    return node.emit("np.full", fill, node.emit("np.shape", x))


@operator("Empty")
def empty(node: Node, sizes: Value, *, dtype: DType) -> Value:
    return layout.fill(node, sizes, node.zero(dtype))


@operator("LinSpace")
def linspace(node: Node, start: Value, stop: Value, count: Value) -> Value:
    (steps,) = node.int_elements(count)
    intervals = node.emit("np.maximum", node.compute_size("np.subtract", steps, 1), 1)
    step = node.emit(
        "np.divide", node.emit("np.subtract", stop, start), node.cast(intervals, dtype(start))
    )
    indices = node.cast(node.emit("np.arange", 0, steps, 1), dtype(start))
    return node.emit("np.add", start, node.emit("np.multiply", indices, step))


@operator("BroadcastArgs")
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    return node.cast(layout.broadcast_shapes(node, a, b), dtype(a))


@operator("ConcatV2")
def concatenate(node: Node, *inputs: Value) -> Value:
    *parts, axis = inputs
    return layout.concatenate(node, parts, require_static_values(axis, "axis")[0])


@operator("Concat")
def concatenate_v1(node: Node, axis: Value, *parts: Value) -> Value:
    return concatenate(node, *parts, axis)


@operator("ConjugateTranspose")
def conjugate_transpose(node: Node, x: Value, permutation: Value) -> Value:
    return node.elementwise("np.conjugate", layout.transpose(node, x, permutation))


@operator("InvertPermutation")
def invert_permutation(node: Node, x: Value) -> Value:
    return node.cast(node.emit("np.argsort", x), dtype(x))


@operator("Roll")
def roll(node: Node, x: Value, shifts: Value, axes: Value) -> Value:
    for shift, axis in zip(
        node.int_elements(shifts), require_static_values(axes, "axes"), strict=True
    ):
        length = node.compute_size("np.maximum", node.size(x, axis), 1)
        cut = node.compute_size("np.remainder", node.compute_size("np.negative", shift), length)
        parts = [node.index_axis(x, axis, part) for part in (slice(cut, None), slice(cut))]
        x = node.reshape(node.emit("np.concatenate", *parts, axis=axis), node.sizes(x))
    return x


@operator("Pad", "PadV2", "MirrorPad")
def pad(
    node: Node, x: Value, widths: Value, fill: Value | None = None, *, mode: str = "constant"
) -> Value:
    fill = fill or node.zero(dtype(x))
    return pad_axes(node, x, fill, node.int_elements(widths, 2 * rank(x)), mode.lower())


@operator("SpaceToBatchND")
def space_to_batch(node: Node, x: Value, block: Value, widths: Value) -> Value:
    return space_to_depth.space_to_batch(node, x, block, widths, node.zero(dtype(x)))


@operator("SpaceToDepth", "DepthToSpace")
def move_blocks(node: Node, x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    move = (
        space_to_depth.space_to_depth
        if node.op == "SpaceToDepth"
        else space_to_depth.depth_to_space
    )
    if data_format == "NHWC":
        return move(node, x, block_size=block_size)
    return node.channels_first(move(node, node.channels_last(x), block_size=block_size))
