"""Operators on shapes, and those that rearrange elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlrt.frontends.onnx.registry import (
    END,
    Ints,
    Node,
    choice,
    dtype,
    length,
    operator,
    same_dtype,
    symbols,
)
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.types import RuleError, TensorType


@operator("Identity")
def identity(node: Node, x: Value) -> Value:
    return x


@operator("Shape", moves=True)
def shape(node: Node, x: Value, *, start: int = 0, end: int = END) -> Value:
    return node.sizes(x, start, end)


@operator("Size", moves=True)
def size(node: Node, x: Value) -> Value:
    return node.emit("np.prod", node.sizes(x))


@operator("Expand", moves=True)
def expand(node: Node, x: Value, shape: Value) -> Value:
    return node.emit("nn.expand", x, shape)


@operator("Tile", moves=True)
def tile(node: Node, x: Value, repeats: Value) -> Value:
    count = length(repeats)
    return node.emit("np.tile", x if count is None else node.with_rank(x, count), repeats)


@operator("Reshape", moves=True)
def reshape(node: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return node.emit("np.reshape", x, shape, copy_zeros=not allowzero)


@operator("Flatten", moves=True)
def flatten(node: Node, x: Value, *, axis: int = 1) -> Value:
    parts = (node.sizes(x, end=axis), node.sizes(x, start=axis))
    sizes = [node.emit("np.prod", part, keepdims=True) for part in parts]
    return node.emit("np.reshape", x, node.emit("np.concatenate", *sizes))


@operator("Transpose", moves=True)
def transpose(node: Node, x: Value, *, perm: Ints = None) -> Value:
    return node.emit("np.transpose", node.with_rank(x, len(perm)) if perm else x, axes=perm or None)


@operator("Unsqueeze", moves=True)
def unsqueeze_1(node: Node, x: Value, *, axes: list[int]) -> Value:
    return node.emit("np.expand_dims", x, axis=axes)


@operator("Unsqueeze", since=13, moves=True)
def unsqueeze_13(node: Node, x: Value, axes: Value) -> Value:
    return node.emit("np.expand_dims", x, axes)


@operator("Squeeze", moves=True)
def squeeze_1(node: Node, x: Value, *, axes: Ints = None) -> Value:
    return node.emit("np.squeeze", x, axis=axes or None)


@operator("Squeeze", since=13, moves=True)
def squeeze_13(node: Node, x: Value, axes: Value | None = None) -> Value:
    return node.emit("np.squeeze", x, None if axes is None or length(axes) == 0 else axes)


@operator("Concat", moves=True)
def concat(node: Node, first: Value, *rest: Value, axis: int) -> Value:
    same_dtype(first, *rest)
    return node.emit("np.concatenate", first, *rest, axis=axis)


@operator("Slice", moves=True)
def slice_1(
    node: Node, x: Value, *, starts: list[int], ends: list[int], axes: Ints = None
) -> Value:
    return node.emit("nn.slice", x, starts=starts, ends=ends, axes=axes)


@operator("Slice", since=10, moves=True)
def slice_10(
    node: Node,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    if axes is None and steps is not None:  # Operands are positional, so the axes must be there.
        count = length(starts)
        if count is not None:
            return node.emit("nn.slice", x, starts, ends, steps, axes=list(range(min(count, 64))))
        axes = node.arange(node.size(starts, 0))
    return node.emit("nn.slice", x, starts, ends, axes, steps)


@operator("Split", moves=True)
def split_2(node: Node, x: Value, *, axis: int = 0, split: Ints = None) -> Sequence[Value]:
    return split_13(node, x, node.constant(split) if split else None, axis=axis)


@operator("Split", since=13, moves=True)
def split_13(
    node: Node,
    x: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> Sequence[Value]:
    count, whole = len(node.outputs), node.size(x, axis)
    if num_outputs not in (None, count):
        raise RuleError(f"num_outputs is {num_outputs}, but it has {count} outputs")
    if split is not None and length(split) != 0:
        split = node.checked(split, TensorType(dtype(split), (count,)))
        sizes = [node.cast(node.index(split, str(at)), dtypes.I64) for at in range(count)]
        node.require(node.emit("np.greater_equal", split, 0), "a part has a negative size")
    else:
        sizes = [node.divide(node.add(whole, count - 1), count)] * count
    edges = [node.constant(0), *itertools.accumulate(sizes, node.add)]
    if split is not None or num_outputs is None:  # Only `num_outputs` lets the last be short.
        node.require(node.equal(edges[-1], whole), f"the parts do not add up to axis {axis}")
    return [node.index(x, "?:?", *pair, axis=axis) for pair in itertools.pairwise(edges)]


@operator("Pad", moves=True)
def pad_2(
    node: Node, x: Value, *, pads: list[int], mode: str = "constant", value: float = 0.0
) -> Value:
    return pad_11(node, x, node.constant(pads), node.constant(value, dtype(x)), mode=mode)


@operator("Pad", since=11, moves=True)
def pad_11(
    node: Node,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    choice("mode", mode, dict.fromkeys(["constant", "reflect", "edge", "wrap"]))
    if axes is None and (count := length(pads)) is not None:
        x = node.with_rank(x, count // 2)
    dimensions = node.sizes(node.sizes(x))
    sides = node.reshape(node.cast(pads, dtypes.I64), 2, node.sizes(axes) if axes else dimensions)
    if axes is not None:
        zeros = node.emit("np.full", 0, node.vector(2, dimensions))
        sides = node.emit("np.setitem", zeros, sides, axes, key=":, ?")
    before, after = node.index(sides, "0"), node.index(sides, "1")
    fill = node.zero(dtype(x)) if fill is None or length(fill) == 0 else node.scalar(fill)
    widths = symbols(sides)
    if widths is not None and all(map(dims.nonnegative, widths.flat)):
        return node.emit("np.pad", x, fill, before, after, mode=mode)

    def padded(y: Value) -> Value:
        outward = (node.emit("np.maximum", side, 0) for side in (before, after))
        return node.emit("np.pad", y, fill, *outward, mode=mode)

    def cropped(y: Value) -> Value:
        starts = node.emit("np.maximum", node.emit("np.negative", before), 0)
        ends = node.emit("np.where", node.emit("np.less", after, 0), after, END)
        return node.emit("nn.slice", y, starts, ends)

    # A negative pad crops. It may reach into constant padding, but what it removes is not copied.
    return cropped(padded(x)) if mode == "constant" else padded(cropped(x))


@operator("Trilu", moves=True)
def trilu(node: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return node.emit("np.triu" if upper else "np.tril", x, k)


@operator("DepthToSpace", moves=True)
def depth_to_space(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, height, width = (node.size(node.with_rank(x, 4), axis) for axis in range(4))
    channels, block = node.divide(depth, blocksize**2), (blocksize, blocksize)
    parts, order = choice(
        "mode",
        mode,
        {
            "DCR": ((*block, channels), [0, 3, 4, 1, 5, 2]),
            "CRD": ((channels, *block), [0, 1, 4, 2, 5, 3]),
        },
    )
    x = node.emit("np.transpose", node.reshape(x, batch, *parts, height, width), axes=order)
    return node.reshape(x, batch, channels, *(node.multiply(n, blocksize) for n in (height, width)))


@operator("SpaceToDepth", moves=True)
def space_to_depth(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, *sides = (node.size(node.with_rank(x, 4), axis) for axis in range(4))
    height, width = (node.divide(side, blocksize) for side in sides)
    order = choice("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    x = node.reshape(x, batch, channels, height, blocksize, width, blocksize)
    depth = node.multiply(channels, blocksize**2)
    return node.reshape(node.emit("np.transpose", x, axes=order), batch, depth, height, width)
