"""Turns a traced function for each replica into streams that promises and futures connect.

In a replica, a collective becomes two steps: set a promise to this replica's part, and await the
combined result. The caller's stream awaits the parts and combines them. It does so in the order of
the replicas, so each replica gets the same bits in every run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from mlrt.errors import TraceError, escape_controls
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Location, Module, Op, Port, Value
from mlrt.tracing.linking import rename_callees
from mlrt.tracing.replicas.collectives import GATHER, SUM
from mlrt.tracing.scope import Scope, Trace
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import FUTURE, PROMISE, TensorType, Type


@attrs.frozen
class Replica:
    """A function as it was traced, and the values of the caller that it takes."""

    callee: FunctionRef
    arguments: Sequence[Value]


class _Channel(NamedTuple):
    """A promise, and the future that gets its value."""

    promise: Value
    future: Value


def launch(scope: Scope, replicas: Sequence[Replica]) -> list[list[Value]]:
    """Emit the ops that run the replicas at once, and wait for all. Returns each one's results."""
    streams = [_ReplicaStream(scope.trace, index, x.callee) for index, x in enumerate(replicas)]
    _check_collectives_match([stream.collectives for stream in streams])
    collective_count = len(streams[0].collectives)
    combined = _allocate_channels(scope, collective_count)
    handles: list[Value] = []
    part_channels, result_channels = [], []  # For each replica.
    for replica, stream in zip(replicas, streams, strict=True):
        outgoing = _allocate_channels(scope, collective_count + len(stream.traced.returns))
        operands = [
            *replica.arguments,
            *(channel.future for channel in combined),
            *(channel.promise for channel in outgoing),
        ]
        handles += scope.emit(control.ASYNC, operands, {"callee": stream.callee})
        part_channels.append(outgoing[:collective_count])
        result_channels.append(outgoing[collective_count:])
    for number, channel in enumerate(combined):
        ops = [stream.collectives[number] for stream in streams]
        value = _combine_parts(scope.builder, ops, [x[number].future for x in part_channels])
        scope.builder.emit(control.SET_PROMISE, [channel.promise, value], {}, ops[0].location)
    results = [
        _await_results(scope, replica, stream.traced, channels)
        for replica, stream, channels in zip(replicas, streams, result_channels, strict=True)
    ]
    scope.emit(control.AWAIT_ALL_HANDLE, handles, {})
    return results


def _allocate_channels(scope: Scope, count: int) -> list[_Channel]:
    values = scope.emit(control.ALLOCATE, [], {"num": count}) if count else ()
    return list(map(_Channel, values[:count], values[count:]))


def _await_results(
    scope: Scope, replica: Replica, traced: Function, channels: Sequence[_Channel]
) -> list[Value]:
    """Await a replica's results, with the types that a call of `traced` would give them."""
    result_types = control.check_call([x.type for x in replica.arguments], traced.signature)[1]
    return [
        scope.emit(control.AWAIT, [channel.future], {}, [types.erase_internal_dims(type)])[0]
        for channel, type in zip(channels, result_types, strict=True)
    ]


def _error_at(op: Op, message: str) -> TraceError:
    return TraceError(escape_controls(f"{op.location}: {message}"))


def _check_collectives_match(collectives: Sequence[Sequence[Op]]) -> None:
    """Raise unless the replicas have the same collectives in order, with parts that can combine."""
    for ops in itertools.zip_longest(*collectives):
        for index, op in enumerate(ops):
            if _collective_key(op) != _collective_key(ops[0]):
                raise _error_at(
                    op or ops[0],
                    "every replica must take part in the same collectives, in the same order, "
                    f"but where replica 0 {_describe(ops[0])}, replica {index} {_describe(op)}",
                )
        for index, op in enumerate(ops):
            try:
                types.implies(_part_type(op), _part_type(ops[0]))
            except types.RuleError:
                first, other = ops[0].operands[0].type, op.operands[0].type
                message = f"replica 0 gives {first}, but replica {index} {other}"
                raise _error_at(op, message) from None


def _collective_key(op: Op | None) -> object:
    """Return the parts of a collective that must be equal in every replica's matching one."""
    return op and (op.definition, op.attributes["tag"], op.attributes.get("axis"))


def _describe(op: Op | None) -> str:
    """Describe a collective, or the lack of one, in words that follow "replica 1" in an error."""
    if op is None:
        return "has no more"
    tag = op.attributes["tag"]
    prefix = "the gradient of " if tag.endswith("'") else ""
    return f"has {prefix}the {tag.split()[0]} at {op.location}"


def _part_type(op: Op) -> Type:
    """The type of a collective's operand, without the sizes in which replicas may differ."""
    type = types.erase_dim_names(op.operands[0].type)
    if op.definition is GATHER and isinstance(type, TensorType):
        axis = op.attributes["axis"]
        return TensorType(type.dtype, (*type.shape[:axis], UNKNOWN, *type.shape[axis + 1 :]))
    return type


def _has_static_shape(type: Type) -> bool:
    return isinstance(type, TensorType) and dims.static_size(type.shape) is not None


def _combine_parts(builder: Builder, ops: Sequence[Op], futures: Sequence[Value]) -> Value:
    """Await the parts of one collective, whose op in each replica is in `ops`, and combine them."""

    def emit(name: Any, *operands: Value, **attributes: Any) -> Value:
        return builder.emit(name, operands, attributes, ops[0].location)[0]

    parts: list[Value] = []
    for op, future in zip(ops, futures, strict=True):
        part_type = types.erase_dim_names(op.operands[0].type)
        parts += builder.emit(control.AWAIT, [future], {}, op.location, [part_type])
    if ops[0].definition is GATHER:
        return emit("np.concatenate", *parts, axis=ops[0].attributes["axis"])
    shapes_vary = not all(_has_static_shape(part.type) for part in parts)
    total, *rest = parts
    for index, part in enumerate(rest, 1):
        if shapes_vary:  # Without this check, a size of 1 would broadcast.
            same = emit("np.equal", emit("np.shape", parts[0]), emit("np.shape", part))
            message = f"replica {index} gives all_reduce another shape than replica 0 does"
            part = emit("mlrt.ensure", part, same, message=message)
        total = emit("np.add", total, part)
    return total


class _ReplicaStream:
    """Adds to the trace the function that one replica's stream runs.

    That is a copy of the traced function, whose locations name the replica. After the traced
    parameters, it takes a future of each collective's result, a promise for its part in each
    collective, and a promise for each of its results. Callees that contain a collective are
    inlined, and the others are copied.

    Attributes:
        traced: The function as it was traced.
        collectives: Its collective ops, with those of its callees, in order.
        callee: The new function.
    """

    def __init__(self, trace: Trace, index: int, callee: FunctionRef) -> None:
        self._trace, self._label = trace, f"replica {index}"
        self.traced = trace.functions[callee.name]
        self._functions_with_collectives: set[str] = set()  # Directly, or in a callee.
        functions = Module(trace.functions).bottom_up([callee.name])
        for function in functions:
            if any(map(self._has_collective, function.ops)):
                self._functions_with_collectives.add(function.name)
        self.collectives = list(self._find_collectives(self.traced))
        copied = [f for f in functions[:-1] if f.name not in self._functions_with_collectives]
        self._new_names = {f.name: trace.unused_name(f"{f.name}_replica{index}") for f in copied}
        self._copy_callees(copied)
        stem = callee.name.rpartition("_")[0]
        self.callee = self._add_stream_function(trace.unused_name(f"{stem}_replica{index}"))

    def _has_collective(self, op: Op) -> bool:
        if op.definition in (SUM, GATHER):
            return True
        return not self._functions_with_collectives.isdisjoint(op.callees())

    def _find_collectives(self, function: Function) -> Iterator[Op]:
        for op in filter(self._has_collective, function.ops):
            if op.definition in (SUM, GATHER):
                yield op
            elif op.definition is control.CALL:
                callee = self._trace.functions[op.attributes["callee"].name]
                yield from self._find_collectives(callee)
            else:
                raise _error_at(
                    op,
                    f"a collective runs once in each replica, so it cannot be inside {op.name}\n"
                    "Put the branch or loop around Replicas.run instead.",
                )

    def _with_label(self, location: Location) -> Location:
        return attrs.evolve(location, node="/".join(filter(None, [self._label, location.node])))

    def _copy_callees(self, functions: Sequence[Function]) -> None:
        """Add copies of functions that have no collective, under their new names."""
        signatures = self._trace.signatures
        for function in functions:
            name = self._new_names[function.name]
            signatures[name] = attrs.evolve(function.signature, name=name)
        for function in functions:
            builder = Builder(signatures[self._new_names[function.name]], signatures)
            returns = self._copy_ops(function, builder, builder.params, iter(()))
            self._trace.add(builder.finish(returns, self._with_label(function.return_location)))

    def _add_stream_function(self, name: str) -> FunctionRef:
        """Add the stream's function, which the class's docstring describes, under `name`."""
        traced, count = self.traced, len(self.collectives)
        channel_types = [FUTURE] * count + [PROMISE] * (count + len(traced.returns))
        ports = (Port(f"channel{index}", type) for index, type in enumerate(channel_types))
        signature = attrs.evolve(
            traced.signature, name=name, params=(*traced.signature.params, *ports), results=()
        )
        builder = Builder(signature, self._trace.signatures)
        inputs, ends = builder.params[: len(traced.params)], builder.params[len(traced.params) :]
        futures, part_promises = ends[:count], ends[count : 2 * count]
        results = self._copy_ops(traced, builder, inputs, zip(futures, part_promises, strict=True))
        return_location = self._with_label(traced.return_location)
        for promise, value in zip(ends[2 * count :], results, strict=True):
            builder.emit(control.SET_PROMISE, [promise, value], {}, return_location)
        self._trace.add(builder.finish([], return_location))
        return FunctionRef(name)

    def _copy_ops(
        self,
        function: Function,
        builder: Builder,
        inputs: Sequence[Value],
        collective_ends: Iterator[tuple[Value, Value]],
    ) -> list[Value]:
        """Add the ops of `function`, applied to `inputs`, to `builder`. Returns what it returns.

        `collective_ends` gives, for each collective in turn, the future of its result and the
        promise for this replica's part.
        """
        value_map = dict(zip(function.params, inputs, strict=True))
        pending: dict[Value, tuple[Value, Type, Location]] = {}  # How to await each result.

        def resolve(value: Value) -> Value:
            # A result is awaited at its first use, so that later parts are on their way by then.
            if value not in value_map:
                future, type, location = pending[value]
                (value_map[value],) = builder.emit(control.AWAIT, [future], {}, location, [type])
            return value_map[value]

        for op in function.ops:
            operands, location = list(map(resolve, op.operands)), self._with_label(op.location)
            if op.definition in (SUM, GATHER):
                future, promise = next(collective_ends)
                builder.emit(control.SET_PROMISE, [promise, *operands], {}, location)
                (type,) = op.definition.infer([operands[0].type], op.attributes)
                pending[op.results[0]] = future, types.erase_internal_dims(type), location
                continue
            results: Sequence[Value]
            if self._has_collective(op):
                callee = self._trace.functions[op.attributes["callee"].name]
                results = self._copy_ops(callee, builder, operands, collective_ends)
            else:
                attributes = rename_callees(op.attributes, self._new_names)
                template = attrs.evolve(op, attributes=attributes, location=location)
                results = builder.copy(template, operands)
            value_map.update(zip(op.results, results, strict=True))
        return list(map(resolve, function.returns))
