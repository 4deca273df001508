"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.onnx.attributes import Ints
from mlrt.frontends.onnx.branch_builder import emit_branches
from mlrt.frontends.onnx.importer import Subgraph
from mlrt.frontends.onnx.loop_builder import Iteration, emit_loop
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.types import UnrankedType


@operator("If")
def if_(
    node: Node, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Value]:
    condition = node.with_type(condition, UnrankedType(dtypes.BOOL))
    return emit_branches(node, condition, [else_branch, then_branch])


@operator("Loop")
def loop(
    node: Node,
    count: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: Subgraph,
) -> Sequence[Value]:
    """Translate Loop, and return the final carried values and the stacked scan outputs.

    The body's condition ends the loop even if the node has no condition, as in onnxruntime.
    """

    def build_body(inner: Node, index: Value, carried: Sequence[Value]) -> Iteration:
        # The body's first two inputs are scalars, but some exporters declare them as vectors.
        counters = [index, inner.constant(True, dtypes.BOOL)]
        for position, counter in enumerate(counters):
            declared = body.declared_type("input", position)
            if declared is not None and types.shape_of(declared):
                counters[position] = inner.reshape(counter, 1)
        go_on, *results = body(inner, *counters, *carried)
        return Iteration(results[: len(initial)], results[len(initial) :], go_on)

    trip_count = count and node.cast(node.to_scalar(count), dtypes.I64)
    finals, scan_outputs = emit_loop(node, build_body, initial, trip_count, condition)
    first = 1 + len(initial)  # The body's outputs start with the condition and the carried values.
    stacks = [
        output.stack(node, 0, body.declared_type("output", position))
        for position, output in enumerate(scan_outputs, first)
    ]
    return [*finals, *stacks]


def _split_scan_inputs(
    inputs: Sequence[Value], scan_count: int
) -> tuple[Sequence[Value], Sequence[Value]]:
    """Split a Scan's inputs into the initial states and the tensors that it scans."""
    if not 0 < scan_count <= len(inputs):
        raise ValueError(f"cannot scan {scan_count} of {len(inputs)} inputs")
    return inputs[:-scan_count], inputs[-scan_count:]


def _index_without_rounding(
    node: Node, x: Value, expression: str, *operands: Value, axis: int = 0
) -> Value:
    """Index `x` as `node.index` does, keeping the unrounded float32 value of a narrow float."""
    return node.narrow(
        node.index(node.skip_rounding(x), expression, *operands, axis=axis), dtype(x)
    )


def _list_or_zeros(name: str, values: Ints, count: int) -> list[int]:
    """Attribute `name`, which must have `count` entries. They default to 0."""
    if values and len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries, not {count}")
    return values or [0] * count


@operator("Scan", since=9)
def scan_9(
    node: Node,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> Sequence[Value]:
    """Loop over slices of the last `num_scan_inputs` inputs, carrying the other inputs as state."""
    initial, scanned = _split_scan_inputs(inputs, num_scan_inputs)
    axes = _list_or_zeros("scan_input_axes", scan_input_axes, len(scanned))
    directions = _list_or_zeros("scan_input_directions", scan_input_directions, len(scanned))
    trip_count, *other_lengths = (node.dim(x, axis) for x, axis in zip(scanned, axes, strict=True))
    for length in other_lengths:
        node.require(node.equal(trip_count, length), "the scanned inputs differ in length")
    sources = [
        (_index_without_rounding(node, x, "::-1", axis=axis) if is_reversed else x, axis)
        for x, axis, is_reversed in zip(scanned, axes, directions, strict=True)
    ]

    def build_body(inner: Node, index: Value, carried: Sequence[Value]) -> Iteration:
        slices = [_index_without_rounding(inner, x, "?", index, axis=axis) for x, axis in sources]
        results = body(inner, *carried, *slices)
        return Iteration(results[: len(initial)], results[len(initial) :])

    finals, scan_outputs = emit_loop(node, build_body, initial, trip_count)
    axes = _list_or_zeros("scan_output_axes", scan_output_axes, len(scan_outputs))
    directions = _list_or_zeros("scan_output_directions", scan_output_directions, len(scan_outputs))
    results = list(finals)
    for output, axis, is_reversed in zip(scan_outputs, axes, directions, strict=True):
        stack = output.stack(node, axis, body.declared_type("output", len(results)))
        results.append(
            _index_without_rounding(node, stack, "::-1", axis=axis) if is_reversed else stack
        )
    return results


@operator("Scan")
def scan_8(
    node: Node,
    lengths: Value | None = None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = None,
) -> Sequence[Value]:
    """Scan each entry of a batch up to its own length, and pad the scan outputs with zeros."""
    initial, scanned = _split_scan_inputs(inputs, num_scan_inputs)
    max_length = node.dim(scanned[0], 1)

    def build_body(inner: Node, index: Value, carried: Sequence[Value]) -> Iteration:
        count = max_length if lengths is None else inner.index(lengths, "?", index)
        results = scan_9(
            inner,
            *(_index_without_rounding(inner, x, "?", index) for x in initial),
            *(_index_without_rounding(inner, x, "?, :?", index, count) for x in scanned),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        padded = []
        for y in results[len(initial) :]:
            element, y = dtype(y), inner.skip_rounding(y)
            padded_shape = inner.int_vector(max_length, inner.shape_of(y, start=1))
            zeros = inner.emit("np.full", inner.zero(dtype(y)), padded_shape)
            y = inner.emit("np.setitem", zeros, y, count, key=":?")
            padded.append(inner.narrow(y, element))
        return Iteration((), [*results[: len(initial)], *padded])

    _, scan_outputs = emit_loop(node, build_body, (), node.dim(scanned[0], 0))
    return [output.stack(node) for output in scan_outputs]
