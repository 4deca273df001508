"""Operators that read a tensor's shape, or reshape, transpose or repeat it."""

from __future__ import annotations

from mlrt.frontends.onnx.attributes import Ints, decode_enum
from mlrt.frontends.onnx.node import SLICE_END, Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import rank, static_length
from mlrt.ir.graph import Value


@operator("Identity")
def identity(node: Node, x: Value) -> Value:
    return x


@operator("Shape", moves_data=True)
def shape(node: Node, x: Value, *, start: int = 0, end: int = SLICE_END) -> Value:
    return node.shape_of(x, start, end)


@operator("Size", moves_data=True)
def size(node: Node, x: Value) -> Value:
    return node.emit("np.prod", node.shape_of(x))


@operator("Expand", moves_data=True)
def expand(node: Node, x: Value, shape: Value) -> Value:
    return node.emit("nn.expand", x, shape)


@operator("Tile", moves_data=True)
def tile(node: Node, x: Value, repeats: Value) -> Value:
    count = static_length(repeats)
    return node.emit("np.tile", x if count is None else node.with_rank(x, count), repeats)


@operator("Reshape", moves_data=True)
def reshape(node: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return node.emit("np.reshape", x, shape, copy_zeros=not allowzero)


@operator("Flatten", moves_data=True)
def flatten(node: Node, x: Value, *, axis: int = 1) -> Value:
    if rank(x) == 2 and axis in (1, -1):
        return x
    parts = (node.shape_of(x, end=axis), node.shape_of(x, start=axis))
    sizes = [node.emit("np.prod", part, keepdims=True) for part in parts]
    return node.emit("np.reshape", x, node.emit("np.concatenate", *sizes))


@operator("Transpose", moves_data=True)
def transpose(node: Node, x: Value, *, perm: Ints = None) -> Value:
    return node.emit("np.transpose", node.with_rank(x, len(perm)) if perm else x, axes=perm or None)


@operator("Unsqueeze", moves_data=True)
def unsqueeze_1(node: Node, x: Value, *, axes: list[int]) -> Value:
    return node.emit("np.expand_dims", x, axis=axes)


@operator("Unsqueeze", since=13, moves_data=True)
def unsqueeze_13(node: Node, x: Value, axes: Value) -> Value:
    return node.emit("np.expand_dims", x, axes)


@operator("Squeeze", moves_data=True)
def squeeze_1(node: Node, x: Value, *, axes: Ints = None) -> Value:
    return node.emit("np.squeeze", x, axis=axes or None)


@operator("Squeeze", since=13, moves_data=True)
def squeeze_13(node: Node, x: Value, axes: Value | None = None) -> Value:
    return node.emit("np.squeeze", x, None if axes is None or static_length(axes) == 0 else axes)


@operator("DepthToSpace", moves_data=True)
def depth_to_space(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, height, width = (node.dim(node.with_rank(x, 4), axis) for axis in range(4))
    channels, block = node.divide(depth, blocksize**2), (blocksize, blocksize)
    parts, order = decode_enum(
        "mode",
        mode,
        {
            "DCR": ((*block, channels), [0, 3, 4, 1, 5, 2]),
            "CRD": ((channels, *block), [0, 1, 4, 2, 5, 3]),
        },
    )
    x = node.emit("np.transpose", node.reshape(x, batch, *parts, height, width), axes=order)
    return node.reshape(x, batch, channels, *(node.multiply(n, blocksize) for n in (height, width)))


@operator("SpaceToDepth", moves_data=True)
def space_to_depth(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, *sides = (node.dim(node.with_rank(x, 4), axis) for axis in range(4))
    height, width = (node.divide(side, blocksize) for side in sides)
    order = decode_enum("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    x = node.reshape(x, batch, channels, height, blocksize, width, blocksize)
    depth = node.multiply(channels, blocksize**2)
    return node.reshape(node.emit("np.transpose", x, axes=order), batch, depth, height, width)
