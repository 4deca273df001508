"""What the converters for JAX and PyTorch leave as StableHLO, and LiteRT has kernels for."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.tflite.emitter import Size, dtype, rank
from mlrt.frontends.tflite.operators.layout import padded
from mlrt.frontends.tflite.registry import Node, operator
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError

Ints = Sequence[int]
_ALL = slice(None)
# For each operator that a body may be: how it combines in a scatter, and in a window.
_BODIES = {
    "ADD": ("add", "np.sum", "np.add"),
    "MUL": ("multiply", "np.prod", "np.multiply"),
    "MULTIPLY": ("multiply", "np.prod", "np.multiply"),
    "MAXIMUM": ("max", "np.max", "np.maximum"),
    "MINIMUM": ("min", "np.min", "np.minimum"),
    "LOGICAL_AND": ("min", "np.all", "np.logical_and"),
    "LOGICAL_OR": ("max", "np.any", "np.logical_or"),
}


def _body(node: Node, index: int) -> tuple[str, str, str]:
    body = node.frame.callee(index)
    names = [op.name.removeprefix("STABLEHLO_") for op in body.operators]
    whole = len(names) == 1 and sorted(body.operators[0].inputs) == sorted(body.inputs)
    if not whole or names[0] not in _BODIES:
        raise RuleError(f"its body must be one sum, product or extreme, got {names}")
    return _BODIES[names[0]]


def _dilated(node: Node, x: Value, fill: Value, steps: Sequence[Size]) -> Value:
    if all(step == 1 for step in steps):
        return x
    sizes = []
    for size, step in zip(node.sizes(x), steps, strict=True):
        last = node.compute("np.multiply", node.compute("np.subtract", size, 1), step)
        sizes.append(node.compute("np.maximum", node.compute("np.add", last, 1), 0))
    blank = node.emit("np.full", fill, node.vector(sizes))
    return node.write(blank, [slice(None, None, step) for step in steps], x)


@operator("DILATE", takes="integers")
def dilate(node: Node, x: Value, steps: Value, fill: Value) -> Value:
    return _dilated(node, x, node.reshape(fill, []), node.items(steps, rank(x)))


def _edged(node: Node, x: Value, fill: Value, widths: Ints) -> Value:
    """A negative width crops."""
    x = padded(node, x, fill, [max(0, width) for width in widths]) if any(widths) else x
    pairs = zip(widths[::2], widths[1::2], strict=True)
    return node.index(x, [slice(max(0, -low), min(0, high) or None) for low, high in pairs])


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
    x = _dilated(node, x, fill, [gap + 1 for gap in interior_padding])
    pairs = zip(edge_padding_low, edge_padding_high, strict=True)
    return _edged(node, x, fill, [width for pair in pairs for width in pair])


@operator("STABLEHLO_REDUCE_WINDOW")
def reduce_window(
    node: Node,
    x: Value,
    start: Value,
    *,
    window_dimensions: Ints,
    window_strides: Ints,
    base_dilations: Ints,
    window_dilations: Ints,
    padding: Ints,
    body_subgraph_index: int,
) -> Value:
    _, reduce, combine = _body(node, body_subgraph_index)
    start, ones = node.reshape(start, []), [1] * rank(x)
    x = _edged(node, _dilated(node, x, start, base_dilations), start, padding)
    each = zip(window_dimensions, window_strides or ones, window_dilations or ones, strict=True)
    for axis, (taps, stride, dilation) in enumerate(each):
        if min(taps, stride, dilation) < 1:
            raise RuleError("windows, strides and dilations must be positive")
        x = node.emit("np.sliding_window_view", x, size=(taps - 1) * dilation + 1, axis=axis)
        x = node.index(
            x, [*[_ALL] * axis, slice(None, None, stride), ..., slice(0, None, dilation)]
        )
        x = node.cast(node.emit(reduce, x, axis=-1), dtype(start))
    return node.emit(combine, x, start)


def _starts(
    node: Node, indices: Value, vector_axis: int, axes: Ints, spread: Ints
) -> dict[int, Value]:
    """The start along each of `axes`, with a dimension of 1 at each of `spread`."""
    if vector_axis == rank(indices):
        indices = node.emit("np.expand_dims", indices, axis=-1)
    parts = (node.along(node.wide(indices), vector_axis, at) for at in range(len(axes)))
    starts = (node.emit("np.expand_dims", part, axis=list(spread)) for part in parts)
    return dict(zip(axes, starts, strict=True))


def _places(
    node: Node,
    starts: dict[int, Value],
    lengths: Sequence[Size],
    dropped: Ints,
    spread: Ints,
    count: int,
) -> list[Value]:
    """For each axis of the operand, its index at every element of the slices, of rank `count`."""
    kept = [axis for axis in range(len(lengths)) if axis not in dropped]
    positions = dict(zip(kept, spread, strict=True))
    places = []
    for axis, length in enumerate(lengths):
        sizes = [length if at == positions.get(axis) else 1 for at in range(count)]
        offsets = node.reshape(node.emit("np.arange", 0, length, 1), sizes)
        places.append(node.emit("np.add", starts[axis], offsets) if axis in starts else offsets)
    return places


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
    """A start is moved as far as it takes for its slice to fit."""
    starts = _starts(node, indices, index_vector_dim, start_index_map, offset_dims)
    for axis, start in starts.items():
        room = node.compute("np.subtract", node.size(x, axis), slice_sizes[axis])
        starts[axis] = node.emit("np.clip", start, 0, room)
    count = rank(indices) - (index_vector_dim < rank(indices)) + len(offset_dims)
    return node.index(
        x, _places(node, starts, slice_sizes, collapsed_slice_dims, offset_dims, count)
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
    """An update that falls outside is dropped."""
    body = node.frame.callee(update_computation_subgraph_index)
    replaces = not body.operators and list(body.outputs) == list(body.inputs[1:])
    combine = "set" if replaces else _body(node, update_computation_subgraph_index)[0]
    spread, given = update_window_dims, iter(update_window_dims)
    lengths = [
        1 if axis in inserted_window_dims else node.size(updates, next(given, rank(updates)))
        for axis in range(rank(x))
    ]
    starts = _starts(node, indices, index_vector_dim, scatter_dims_to_operand_dims, spread)
    places = _places(node, starts, lengths, inserted_window_dims, spread, rank(updates))
    for axis in starts:  # Each such axis gets a spare element at its end.
        within = node.emit("np.minimum", places[axis], node.size(x, axis))
        places[axis] = node.emit("np.maximum", within, -1)
    spare = [width for axis in range(rank(x)) for width in (0, int(axis in starts))]
    x = node.write(padded(node, x, node.constant(0, dtype(x)), spare), places, updates, combine)
    return node.index(x, [slice(-1) if axis in starts else _ALL for axis in range(rank(x))])
