"""Operators on shapes, and those that rearrange or select elements."""

from __future__ import annotations

from mlrt.frontends.onnx.registry import Node, length, operator, same_dtype
from mlrt.ir.graph import Value


@operator("Identity")
def identity(node: Node, x: Value) -> Value:
    return x


@operator("Shape")
def shape(node: Node, x: Value, *, start: int = 0, end: int = 2**63 - 1) -> Value:
    return node.sizes(x, start, end)


@operator("Reshape")
def reshape(node: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return node.emit("np.reshape", x, shape, copy_zeros=not allowzero)


@operator("Flatten")
def flatten(node: Node, x: Value, *, axis: int = 1) -> Value:
    parts = (node.sizes(x, end=axis), node.sizes(x, start=axis))
    sizes = [node.emit("np.prod", part, keepdims=True) for part in parts]
    return node.emit("np.reshape", x, node.emit("np.concatenate", *sizes))


@operator("Transpose")
def transpose(node: Node, x: Value, *, perm: list[int] | None = None) -> Value:
    return node.emit("np.transpose", x, axes=perm)


@operator("Unsqueeze")
def unsqueeze_1(node: Node, x: Value, *, axes: list[int]) -> Value:
    return node.emit("np.expand_dims", x, axis=axes)


@operator("Unsqueeze", since=13)
def unsqueeze_13(node: Node, x: Value, axes: Value) -> Value:
    return node.emit("np.expand_dims", x, axes)


@operator("Squeeze")
def squeeze_1(node: Node, x: Value, *, axes: list[int] | None = None) -> Value:
    return node.emit("np.squeeze", x, axis=axes or None)


@operator("Squeeze", since=13)
def squeeze_13(node: Node, x: Value, axes: Value | None = None) -> Value:
    return node.emit("np.squeeze", x, axes)


@operator("Concat")
def concat(node: Node, first: Value, *rest: Value, axis: int) -> Value:
    same_dtype(first, *rest)
    return node.emit("np.concatenate", first, *rest, axis=axis)


@operator("Gather")
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return node.emit("np.take", x, indices, axis=axis)


@operator("Slice")
def slice_1(
    node: Node, x: Value, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Value:
    return node.emit("nn.slice", x, starts=starts, ends=ends, axes=axes)


@operator("Slice", since=10)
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
        end = node.emit("np.take", node.sizes(starts), node.constant(0))
        axes = node.emit("np.arange", node.constant(0), end, node.constant(1))
    return node.emit("nn.slice", x, starts, ends, axes, steps)
