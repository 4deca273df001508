"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.onnx import control_flow
from mlrt.frontends.onnx.control_flow import Trip
from mlrt.frontends.onnx.importer import Subgraph
from mlrt.frontends.onnx.registry import Ints, Node, dtype, operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.types import UnrankedType


@operator("If")
def if_(
    node: Node, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Value]:
    condition = node.checked(condition, UnrankedType(dtypes.BOOL))
    return control_flow.choose(node, condition, [else_branch, then_branch])


@operator("Loop")
def loop(
    node: Node,
    count: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: Subgraph,
) -> Sequence[Value]:
    """The body's condition ends the loop even if none was passed in, as in onnxruntime."""

    def trip(inner: Node, index: Value, carried: Sequence[Value]) -> Trip:
        counters = [index, inner.constant(True, dtypes.BOOL)]
        for at, counter in enumerate(counters):
            if getattr(body.declared("input", at), "shape", ()):
                counters[at] = inner.reshape(counter, 1)
        again, *results = body(inner, *counters, *carried)
        return Trip(results[: len(initial)], results[len(initial) :], again)

    most = count and node.cast(node.scalar(count), dtypes.I64)
    finals, rows = control_flow.repeat(node, trip, initial, most, condition)
    first = 1 + len(initial)
    stacks = [r.stacked(node, 0, body.declared("output", at)) for at, r in enumerate(rows, first)]
    return [*finals, *stacks]


def _split(inputs: Sequence[Value], scanned: int) -> tuple[Sequence[Value], Sequence[Value]]:
    if not 0 < scanned <= len(inputs):
        raise ValueError(f"cannot scan {scanned} of {len(inputs)} inputs")
    return inputs[:-scanned], inputs[-scanned:]


def _index(node: Node, x: Value, key: str, *operands: Value, axis: int = 0) -> Value:
    return node.narrowed(node.index(node.unrounded(x), key, *operands, axis=axis), dtype(x))


def _each(name: str, given: Ints, count: int) -> list[int]:
    if given and len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, not {count}")
    return given or [0] * count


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
    initial, scanned = _split(inputs, num_scan_inputs)
    axes = _each("scan_input_axes", scan_input_axes, len(scanned))
    backwards = _each("scan_input_directions", scan_input_directions, len(scanned))
    count, *others = (node.size(x, axis) for x, axis in zip(scanned, axes, strict=True))
    for other in others:
        node.require(node.equal(count, other), "the scanned inputs differ in length")
    sources = [
        (_index(node, x, "::-1", axis=axis) if back else x, axis)
        for x, axis, back in zip(scanned, axes, backwards, strict=True)
    ]

    def trip(inner: Node, index: Value, carried: Sequence[Value]) -> Trip:
        results = body(inner, *carried, *(_index(inner, x, "?", index, axis=a) for x, a in sources))
        return Trip(results[: len(initial)], results[len(initial) :])

    finals, rows = control_flow.repeat(node, trip, initial, count)
    axes = _each("scan_output_axes", scan_output_axes, len(rows))
    backwards = _each("scan_output_directions", scan_output_directions, len(rows))
    results = list(finals)
    for collected, axis, back in zip(rows, axes, backwards, strict=True):
        stack = collected.stacked(node, axis, body.declared("output", len(results)))
        results.append(_index(node, stack, "::-1", axis=axis) if back else stack)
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
    """A scan of each entry of a batch, whose results are padded with zeros to one length."""
    initial, scanned = _split(inputs, num_scan_inputs)
    longest = node.size(scanned[0], 1)

    def trip(inner: Node, index: Value, carried: Sequence[Value]) -> Trip:
        count = longest if lengths is None else inner.index(lengths, "?", index)
        results = scan_9(
            inner,
            *(_index(inner, x, "?", index) for x in initial),
            *(_index(inner, x, "?, :?", index, count) for x in scanned),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        padded = []
        for y in results[len(initial) :]:
            kind, y = dtype(y), inner.unrounded(y)
            blank = inner.vector(longest, inner.sizes(y, start=1))
            zeros = inner.emit("np.full", inner.zero(dtype(y)), blank)
            padded.append(inner.narrowed(inner.emit("np.setitem", zeros, y, count, key=":?"), kind))
        return Trip((), [*results[: len(initial)], *padded])

    return [
        rows.stacked(node)
        for rows in control_flow.repeat(node, trip, (), node.size(scanned[0], 0))[1]
    ]
