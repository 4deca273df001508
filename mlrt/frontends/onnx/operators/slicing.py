"""Operators that join, cut, pad or mask tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlrt.frontends.onnx.attributes import Ints, decode_enum
from mlrt.frontends.onnx.node import SLICE_END, Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import check_same_dtype, dtype, static_length, symbolic_value
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.types import RuleError, TensorType

_MAX_SLICED_AXES = 64  # Above any valid rank. It keeps a damaged model from making a huge list.


@operator("Concat", moves_data=True)
def concat(node: Node, first: Value, *rest: Value, axis: int) -> Value:
    check_same_dtype(first, *rest)
    return node.emit("np.concatenate", first, *rest, axis=axis)


@operator("Slice", moves_data=True)
def slice_1(
    node: Node, x: Value, *, starts: list[int], ends: list[int], axes: Ints = None
) -> Value:
    return node.emit("nn.slice", x, starts=starts, ends=ends, axes=axes)


@operator("Slice", since=10, moves_data=True)
def slice_10(
    node: Node,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    if axes is None and steps is not None:  # Operands are positional, so `steps` needs `axes`.
        count = static_length(starts)
        if count is not None:
            default_axes = list(range(min(count, _MAX_SLICED_AXES)))
            return node.emit("nn.slice", x, starts, ends, steps, axes=default_axes)
        axes = node.arange(node.dim(starts, 0))
    return node.emit("nn.slice", x, starts, ends, axes, steps)


@operator("Split", moves_data=True)
def split_2(node: Node, x: Value, *, axis: int = 0, split: Ints = None) -> Sequence[Value]:
    return split_13(node, x, node.constant(split) if split else None, axis=axis)


@operator("Split", since=13, moves_data=True)
def split_13(
    node: Node,
    x: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> Sequence[Value]:
    """Split into the sizes in `split`, or else into equal parts, one for each output."""
    count, axis_length = len(node.outputs), node.dim(x, axis)
    if num_outputs not in (None, count):
        raise RuleError(f"num_outputs is {num_outputs}, but it has {count} outputs")
    if split is not None and static_length(split) != 0:
        split = node.with_type(split, TensorType(dtype(split), (count,)))
        sizes = [node.cast(node.index(split, str(part)), dtypes.I64) for part in range(count)]
        node.require(node.emit("np.greater_equal", split, 0), "a part has a negative size")
    else:
        sizes = [node.divide(node.add(axis_length, count - 1), count)] * count
    edges = [node.constant(0), *itertools.accumulate(sizes, node.add)]
    if split is not None or num_outputs is None:  # `num_outputs` allows a short last part.
        node.require(node.equal(edges[-1], axis_length), f"the parts do not add up to axis {axis}")
    return [node.index(x, "?:?", *pair, axis=axis) for pair in itertools.pairwise(edges)]


@operator("Pad", moves_data=True)
def pad_2(
    node: Node, x: Value, *, pads: list[int], mode: str = "constant", value: float = 0.0
) -> Value:
    return pad_11(node, x, node.constant(pads), node.constant(value, dtype(x)), mode=mode)


@operator("Pad", since=11, moves_data=True)
def pad_11(
    node: Node,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    """Translate Pad. `pads` holds the amount before each axis, and then the amount after each.

    A negative amount crops.
    """
    decode_enum("mode", mode, dict.fromkeys(["constant", "reflect", "edge", "wrap"]))
    if axes is None and (count := static_length(pads)) is not None:
        x = node.with_rank(x, count // 2)
    ndim = node.shape_of(node.shape_of(x))
    sides = node.reshape(node.cast(pads, dtypes.I64), 2, node.shape_of(axes) if axes else ndim)
    if axes is not None:
        zeros = node.emit("np.full", 0, node.int_vector(2, ndim))
        sides = node.emit("np.setitem", zeros, sides, axes, key=":, ?")
    before, after = node.index(sides, "0"), node.index(sides, "1")
    fill = node.zero(dtype(x)) if fill is None or static_length(fill) == 0 else node.to_scalar(fill)
    widths = symbolic_value(sides)
    if widths is not None and all(map(dims.is_nonnegative, widths.flat)):
        return node.emit("np.pad", x, fill, before, after, mode=mode)

    def pad(y: Value) -> Value:
        amounts = (node.emit("np.maximum", side, 0) for side in (before, after))
        return node.emit("np.pad", y, fill, *amounts, mode=mode)

    def crop(y: Value) -> Value:
        starts = node.emit("np.maximum", node.emit("np.negative", before), 0)
        ends = node.emit("np.where", node.emit("np.less", after, 0), after, SLICE_END)
        return node.emit("nn.slice", y, starts, ends)

    # A crop may reach into constant padding. In other modes, cropped elements must not be copied.
    return crop(pad(x)) if mode == "constant" else pad(crop(x))


@operator("Trilu", moves_data=True)
def trilu(node: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return node.emit("np.triu" if upper else "np.tril", x, k)
