"""Splits streams that wait for each other in turn, such as replicas, into segments that do not.

The backward sweep treats a stream as one op. If a stream sends a value and then waits for the
answer, the dependency graph has a cycle, and the sweep would cover the whole stream repeatedly.

Each segment becomes a stream of its own. It first joins the previous segment, and receives the
values of earlier segments through futures. So the segments do what the stream did, in its order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from mlrt.autodiff.activity import ActivityAnalysis, DependencyGraph
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.tracing.scope import Scope, Trace
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.types import FUTURE, HANDLE, PROMISE


@attrs.frozen
class _Segment:
    """Consecutive ops of a stream's function, with the function's values that enter and leave."""

    ops: Sequence[Op]
    params: Sequence[Value]  # The function's parameters that the segment takes.
    received: Sequence[Value]  # From earlier segments.
    sent: Sequence[Value]  # To later segments.


def split_cyclic_streams(
    analysis: ActivityAnalysis, emitter: ScopeEmitter, ops: Sequence[Op]
) -> DependencyGraph:
    """Return the graph of `ops`, after splitting their streams if the graph has a cycle.

    `ops` belong to the emitter's scope, where the added ops are inserted. The graph includes those.
    """
    graph = DependencyGraph(analysis, ops)
    if not _has_cycle(graph):
        return graph
    new_ops: list[Op] = []
    for op in ops:
        if op.definition is control.ASYNC:
            new_ops += _split_stream(analysis, emitter, op)
        new_ops.append(op)
    return DependencyGraph(analysis, new_ops)


def _has_cycle(graph: DependencyGraph) -> bool:
    """Whether some value is used before it is produced, even in dependency order."""
    if not graph.is_concurrent:
        return False
    used: set[object] = set()
    for op in graph.dependency_order():
        dependencies = graph.dependencies[op]
        used.update(node for _, inputs in dependencies for node in inputs)
        if any(isinstance(output, Value) and output in used for output, _ in dependencies):
            return True
    return False


def _split_points(function: Function) -> list[int]:
    """Indices of the ops that use a caller's future after a caller's promise has been set."""
    last_use = {value: index for index, op in enumerate(function.ops) for value in op.operands}
    points, has_sent = [], False
    # The function's own handles, promises and futures cannot pass between segments, so no split
    # falls at or before the last use of one.
    blocked_until = -1
    for index, op in enumerate(function.ops):
        param_types = {value.type for value in op.operands if value.op is None}
        if FUTURE in param_types and has_sent and blocked_until < index:
            points.append(index)
            has_sent = False
        has_sent |= PROMISE in param_types
        for value in op.results:
            if not types.is_data(value.type):
                blocked_until = max(blocked_until, last_use.get(value, index))
    return points


def _segments(function: Function, split_points: Sequence[int]) -> list[_Segment]:
    """Cut the function's ops at `split_points`, and find the values that cross each cut."""
    bounds = itertools.pairwise([0, *split_points, len(function.ops)])
    op_groups = [function.ops[start:stop] for start, stop in bounds]
    received_by_group = list(map(_values_from_earlier_ops, op_groups))
    crossing = {value for received in received_by_group for value in received}
    segments = []
    for ops, received in zip(op_groups, received_by_group, strict=True):
        used = {value for op in ops for value in op.operands}
        params = [param for param in function.params if param in used or types.is_data(param.type)]
        sent = [value for op in ops for value in op.results if value in crossing]
        segments.append(_Segment(ops, params, received, sent))
    return segments


def _values_from_earlier_ops(ops: Sequence[Op]) -> list[Value]:
    """The operands of `ops` that other ops compute, except constants, which are copied."""
    inside = set(ops)
    operands = dict.fromkeys(value for op in ops for value in op.operands)
    return [
        value
        for value in operands
        if value.op is not None and value.op not in inside and value.constant is None
    ]


def _split_stream(analysis: ActivityAnalysis, emitter: ScopeEmitter, op: Op) -> list[Op]:
    """Make an `async` op run only its last segment. Return the ops that are inserted before it."""
    function = analysis.function(op.attributes["callee"].name)
    if not (split_points := _split_points(function)):
        return []
    segments = _segments(function, split_points)
    crossing = list(dict.fromkeys(value for segment in segments for value in segment.received))
    arguments = dict(zip(function.params, op.operands, strict=True))
    emitter.location = op.location
    scope_ops = emitter.scope.builder.ops
    start = len(scope_ops)
    with emitter.inserting_before(op):
        new_promises, new_futures = emitter.allocate_futures(len(crossing))
        promises = dict(zip(crossing, emitter.values(new_promises), strict=True))
        futures = dict(zip(crossing, emitter.values(new_futures), strict=True))
        previous_handle: list[Value] = []  # Empty for the first segment.
        for segment in segments:
            callee = _segment_function(
                analysis.trace, function, segment, joins_previous=bool(previous_handle)
            )
            operands = [
                *(arguments[value] for value in segment.params),
                *(futures[value] for value in segment.received),
                *(promises[value] for value in segment.sent),
                *previous_handle,
            ]
            if segment is not segments[-1]:
                handle = emitter.add(control.ASYNC, map(emitter.term, operands), {"callee": callee})
                previous_handle = emitter.values(handle)
        inserted = scope_ops[start:]
    emitter.extend_op(op, operands, {"callee": callee})
    return inserted


def _segment_function(
    trace: Trace, original: Function, segment: _Segment, joins_previous: bool
) -> FunctionRef:
    """Build the function that runs one segment of `original`.

    It takes the segment's parameters, a future for each value received, a promise for each value
    sent and, if `joins_previous`, the handle of the previous segment.
    """
    location = segment.ops[0].location
    scope = Scope(trace, location)
    builder = scope.builder
    ports = dict(zip(original.params, original.signature.params, strict=True))
    value_map = {value: builder.parameter(ports[value].type) for value in segment.params}
    futures = [builder.parameter(FUTURE) for _ in segment.received]
    promises = [builder.parameter(PROMISE) for _ in segment.sent]
    handles = [builder.parameter(HANDLE)] if joins_previous else []
    params = [*value_map.values(), *futures, *promises, *handles]
    if joins_previous:
        builder.emit(control.AWAIT_HANDLE, handles, {}, location)
    for value, future in zip(segment.received, futures, strict=True):
        (value_map[value],) = builder.emit(
            control.AWAIT, [future], {}, location, [types.erase_internal_dims(value.type)]
        )
    for op in segment.ops:
        for value in op.operands:
            if value not in value_map and value.op is not None:  # An earlier segment's constant.
                (value_map[value],) = builder.copy(value.op, [])
        results = builder.copy(op, [value_map[value] for value in op.operands])
        value_map.update(zip(op.results, results, strict=True))
    for value, promise in zip(segment.sent, promises, strict=True):
        builder.emit(control.SET_PROMISE, [promise, value_map[value]], {}, location)
    return scope.finish(f"{original.name}_stage", params, [])
