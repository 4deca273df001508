"""The StableHLO operators that the JAX and PyTorch converters emit and that LiteRT can run."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from mlrt.frontends.emitter import Size, dtype, rank
from mlrt.frontends.lowerings.pad import pad_axes
from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError

Ints = Sequence[int]
_ALL = slice(None)


@attrs.frozen
class _Reducer:
    """The ways to apply the binary operator that is the body of a scatter or a window."""

    scatter_mode: str  # The `combine` attribute of `np.setitem`.
    reduce_kernel: str
    binary_kernel: str


_REDUCERS = {
    "ADD": _Reducer("add", "np.sum", "np.add"),
    "MUL": _Reducer("multiply", "np.prod", "np.multiply"),
    "MULTIPLY": _Reducer("multiply", "np.prod", "np.multiply"),
    "MAXIMUM": _Reducer("max", "np.max", "np.maximum"),
    "MINIMUM": _Reducer("min", "np.min", "np.minimum"),
    "LOGICAL_AND": _Reducer("min", "np.all", "np.logical_and"),
    "LOGICAL_OR": _Reducer("max", "np.any", "np.logical_or"),
}


def _match_reducer(node: Node, index: int) -> _Reducer:
    """Recognise subgraph `index` as a single binary operator on its two inputs."""
    body = node.scope.callee(index)
    names = [op.name.removeprefix("STABLEHLO_") for op in body.operators]
    is_single_op = len(names) == 1 and sorted(body.operators[0].inputs) == sorted(body.inputs)
    if not is_single_op or names[0] not in _REDUCERS:
        raise RuleError(f"its body must be one sum, product or extreme, got {names}")
    return _REDUCERS[names[0]]


def _dilate(node: Node, x: Value, fill: Value, steps: Sequence[Size]) -> Value:
    """Spread the elements of `x` `steps` apart along each axis, with `fill` between them."""
    if all(step == 1 for step in steps):
        return x
    sizes = []
    for size, step in zip(node.sizes(x), steps, strict=True):
        last = node.compute_size("np.multiply", node.compute_size("np.subtract", size, 1), step)
        sizes.append(node.compute_size("np.maximum", node.compute_size("np.add", last, 1), 0))
    background = node.emit("np.full", fill, node.size_vector(sizes))
    return node.setitem(background, [slice(None, None, step) for step in steps], x)


@operator("DILATE", takes="integers")
def dilate(node: Node, x: Value, steps: Value, fill: Value) -> Value:
    return _dilate(node, x, node.reshape(fill, []), node.int_elements(steps, rank(x)))


def _pad_or_crop(node: Node, x: Value, fill: Value, widths: Ints) -> Value:
    """Pad by (before, after) for each axis, given flat in `widths`. A negative width crops."""
    x = pad_axes(node, x, fill, [max(0, width) for width in widths]) if any(widths) else x
    pairs = zip(widths[::2], widths[1::2], strict=True)
    return node.getitem(x, [slice(max(0, -low), min(0, high) or None) for low, high in pairs])


@operator("STABLEHLO_PAD", takes="integers")
def pad(
    node: Node,
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Ints,
    edge_padding_high: Ints,
    interior_padding: Ints,
) -> Value:
    fill = node.reshape(fill, [])
    x = _dilate(node, x, fill, [gap + 1 for gap in interior_padding])
    pairs = zip(edge_padding_low, edge_padding_high, strict=True)
    return _pad_or_crop(node, x, fill, [width for pair in pairs for width in pair])


@operator("STABLEHLO_REDUCE_WINDOW")
def reduce_window(
    node: Node,
    x: Value,
    initial: Value,
    *,
    window_dimensions: Ints,
    window_strides: Ints,
    base_dilations: Ints,
    window_dilations: Ints,
    padding: Ints,
    body_subgraph_index: int,
) -> Value:
    """Reduce sliding windows one axis at a time, and combine the result with `initial`."""
    reducer = _match_reducer(node, body_subgraph_index)
    initial, ones = node.reshape(initial, []), [1] * rank(x)
    x = _pad_or_crop(node, _dilate(node, x, initial, base_dilations), initial, padding)
    windows = zip(window_dimensions, window_strides or ones, window_dilations or ones, strict=True)
    for axis, (window, stride, dilation) in enumerate(windows):
        if min(window, stride, dilation) < 1:
            raise RuleError("windows, strides and dilations must be positive")
        x = node.emit("np.sliding_window_view", x, size=(window - 1) * dilation + 1, axis=axis)
        x = node.getitem(
            x, [*[_ALL] * axis, slice(None, None, stride), ..., slice(0, None, dilation)]
        )
        x = node.cast(node.emit(reducer.reduce_kernel, x, axis=-1), dtype(initial))
    return node.emit(reducer.binary_kernel, x, initial)


def _start_indices(
    node: Node, indices: Value, vector_axis: int, axes: Ints, window_dims: Ints
) -> dict[int, Value]:
    """Split `indices` along `vector_axis` into start indices on each of the operand's `axes`.

    Each result has a dimension of size 1 at each of `window_dims`, where the slices will run.
    """
    if vector_axis == rank(indices):
        indices = node.emit("np.expand_dims", indices, axis=-1)
    parts = (
        node.index_axis(node.to_int64(indices), vector_axis, component)
        for component in range(len(axes))
    )
    starts = (node.emit("np.expand_dims", part, axis=list(window_dims)) for part in parts)
    return dict(zip(axes, starts, strict=True))


def _element_indices(
    node: Node,
    starts: dict[int, Value],
    lengths: Sequence[Size],
    collapsed: Ints,
    window_dims: Ints,
    result_rank: int,
) -> list[Value]:
    """Return, for each axis of the operand, its index at every element of the slices.

    The slices form a tensor of rank `result_rank`. The operand's axes that are not `collapsed` run
    along its `window_dims`, in order.
    """
    window_axes = [axis for axis in range(len(lengths)) if axis not in collapsed]
    dim_of_axis = dict(zip(window_axes, window_dims, strict=True))
    indices = []
    for axis, length in enumerate(lengths):
        sizes = [length if dim == dim_of_axis.get(axis) else 1 for dim in range(result_rank)]
        offsets = node.reshape(node.emit("np.arange", 0, length, 1), sizes)
        indices.append(node.emit("np.add", starts[axis], offsets) if axis in starts else offsets)
    return indices


@operator("STABLEHLO_GATHER", takes="integers")
def gather(
    node: Node,
    x: Value,
    indices: Value,
    *,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    start_index_map: Ints,
    index_vector_dim: int,
    slice_sizes: Ints,
) -> Value:
    """Gather slices of `x`. Each start index is clamped so that its slice fits."""
    starts = _start_indices(node, indices, index_vector_dim, start_index_map, offset_dims)
    for axis, start in starts.items():
        max_start = node.compute_size("np.subtract", node.size(x, axis), slice_sizes[axis])
        starts[axis] = node.emit("np.clip", start, 0, max_start)
    batch_rank = rank(indices) - 1 if index_vector_dim < rank(indices) else rank(indices)
    result_rank = batch_rank + len(offset_dims)
    return node.getitem(
        x,
        _element_indices(node, starts, slice_sizes, collapsed_slice_dims, offset_dims, result_rank),
    )


@operator("STABLEHLO_SCATTER")
def scatter(
    node: Node,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    scatter_dims_to_operand_dims: Ints,
    index_vector_dim: int,
    update_computation_subgraph_index: int,
) -> Value:
    """Scatter slices of `updates` into `x`. An update that falls outside `x` is dropped."""
    body = node.scope.callee(update_computation_subgraph_index)
    replaces = not body.operators and list(body.outputs) == list(body.inputs[1:])
    combine = (
        "set" if replaces else _match_reducer(node, update_computation_subgraph_index).scatter_mode
    )
    remaining_dims = iter(update_window_dims)
    lengths = [
        1
        if axis in inserted_window_dims
        else node.size(updates, next(remaining_dims, rank(updates)))
        for axis in range(rank(x))
    ]
    starts = _start_indices(
        node, indices, index_vector_dim, scatter_dims_to_operand_dims, update_window_dims
    )
    targets = _element_indices(
        node, starts, lengths, inserted_window_dims, update_window_dims, rank(updates)
    )
    # Each indexed axis gets a spare element at its end, which takes the out-of-range updates.
    for axis in starts:
        clamped = node.emit("np.minimum", targets[axis], node.size(x, axis))
        targets[axis] = node.emit("np.maximum", clamped, -1)
    spare_widths = [width for axis in range(rank(x)) for width in (0, int(axis in starts))]
    x = node.setitem(
        pad_axes(node, x, node.constant(0, dtype(x)), spare_widths), targets, updates, combine
    )
    return node.getitem(x, [slice(-1) if axis in starts else _ALL for axis in range(rank(x))])
