"""Turns a function for each replica into streams that are joined by promises and futures.

A collective becomes a promise of the replica's part and a wait for the whole. The caller's stream
combines the parts, in the order of the replicas, so each gets the same bits in every run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from mlrt.errors import TraceError, printable
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Location, Module, Op, Port, Value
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


def launch(scope: Scope, replicas: Sequence[Replica]) -> list[list[Value]]:
    """Run the replicas at once. Returns each one's results, once all have ended."""
    lowered = [_Lowering(scope.trace, index, each.callee) for index, each in enumerate(replicas)]
    _check_alike([each.collectives for each in lowered])
    rounds = len(lowered[0].collectives)
    wholes = _channels(scope, rounds)
    handles: list[Value] = []
    parts, results = [], []
    for replica, each in zip(replicas, lowered, strict=True):
        own = _channels(scope, rounds + len(each.traced.returns))
        ends = [*(future for _, future in wholes), *(promise for promise, _ in own)]
        handles += scope.emit(control.ASYNC, [*replica.arguments, *ends], {"callee": each.callee})
        parts.append([future for _, future in own[:rounds]])
        found = control.match([x.type for x in replica.arguments], each.traced.signature)[1]
        results.append(list(zip((future for _, future in own[rounds:]), found, strict=True)))
    for number, (promise, _) in enumerate(wholes):
        ops = [each.collectives[number] for each in lowered]
        whole = _combine(scope.builder, ops, [futures[number] for futures in parts])
        scope.builder.emit(control.SET_PROMISE, [promise, whole], {}, ops[0].location)
    values = [
        [scope.emit(control.AWAIT, [future], {}, [types.public(type)])[0] for future, type in each]
        for each in results
    ]
    scope.emit(control.AWAIT_ALL_HANDLE, handles, {})
    return values


def _channels(scope: Scope, count: int) -> list[tuple[Value, Value]]:
    ends = scope.emit(control.ALLOCATE, [], {"num": count}) if count else ()
    return list(zip(ends[:count], ends[count:], strict=True))


def _problem(op: Op, message: str) -> TraceError:
    return TraceError(printable(f"{op.location}: {message}"))


def _check_alike(collectives: Sequence[Sequence[Op]]) -> None:
    def identity(op: Op | None) -> object:
        return op and (op.definition, op.attributes["tag"], op.attributes.get("axis"))

    def deed(op: Op | None) -> str:
        if op is None:
            return "has no more"
        gradient = "the gradient of " * op.attributes["tag"].endswith("'")
        return f"has {gradient}the {op.attributes['tag'].split()[0]} at {op.location}"

    for ops in itertools.zip_longest(*collectives):
        for index, op in enumerate(ops):
            if identity(op) != identity(ops[0]):
                raise _problem(
                    op or ops[0],
                    "every replica must take part in the same collectives, in the same order, "
                    f"but where replica 0 {deed(ops[0])}, replica {index} {deed(op)}",
                )
        for index, op in enumerate(ops):
            try:
                types.implies(_agreed(op), _agreed(ops[0]))
            except types.RuleError:
                given = f"replica 0 gives {ops[0].operands[0].type}"
                raise _problem(op, f"{given}, but replica {index} {op.operands[0].type}") from None


def _agreed(op: Op) -> Type:
    """What every replica's part must be."""
    type = types.anonymous(op.operands[0].type)
    if op.definition is GATHER and isinstance(type, TensorType):
        axis = op.attributes["axis"]
        return TensorType(type.dtype, (*type.shape[:axis], UNKNOWN, *type.shape[axis + 1 :]))
    return type


def _combine(builder: Builder, ops: Sequence[Op], futures: Sequence[Value]) -> Value:
    def emit(name: Any, *operands: Value, **given: Any) -> Value:
        return builder.emit(name, operands, given, ops[0].location)[0]

    parts = [
        builder.emit(
            control.AWAIT, [future], {}, op.location, [types.anonymous(op.operands[0].type)]
        )[0]
        for op, future in zip(ops, futures, strict=True)
    ]
    if ops[0].definition is GATHER:
        return emit("np.concatenate", *parts, axis=ops[0].attributes["axis"])
    total, *rest = parts
    for index, part in enumerate(rest, 1):
        if any(dims.static_size(getattr(x.type, "shape", (UNKNOWN,))) is None for x in parts):
            # Otherwise a size of 1 would broadcast.
            same = emit("np.equal", emit("np.shape", parts[0]), emit("np.shape", part))
            message = f"replica {index} gives all_reduce another shape than replica 0 does"
            part = emit("mlrt.ensure", part, same, message=message)
        total = emit("np.add", total, part)
    return total


class _Lowering:
    """A copy of a function, and of those that it calls, whose locations name the replica.

    After the function's own parameters, it takes a future of each collective's whole, a promise
    for each of its parts, and a promise for each result.
    """

    def __init__(self, trace: Trace, index: int, callee: FunctionRef) -> None:
        self._trace, self._label = trace, f"replica {index}"
        self.traced = trace.functions[callee.name]
        self._collective: set[str] = set()  # The functions that have one, however deep.
        functions = Module(trace.functions).bottom_up([callee.name])
        for function in functions:
            if any(map(self._is_collective, function.ops)):
                self._collective.add(function.name)
        self.collectives = list(self._find(self.traced))
        plain = [f for f in functions[:-1] if f.name not in self._collective]
        self._names = {f.name: trace.unused_name(f"{f.name}_replica{index}") for f in plain}
        for function in plain:
            name = self._names[function.name]
            trace.signatures[name] = attrs.evolve(function.signature, name=name)
        for function in plain:
            builder = Builder(trace.signatures[self._names[function.name]], trace.signatures)
            returns = self._copy(function, builder, builder.params, iter(()))
            trace.add(builder.finish(returns, self._named(function.return_location)))
        self.callee = self._stream(
            trace.unused_name(f"{callee.name.rpartition('_')[0]}_replica{index}")
        )

    def _is_collective(self, op: Op) -> bool:
        return op.definition in (SUM, GATHER) or not self._collective.isdisjoint(op.callees())

    def _find(self, function: Function) -> Iterator[Op]:
        for op in filter(self._is_collective, function.ops):
            if op.definition in (SUM, GATHER):
                yield op
            elif op.definition is control.CALL:
                yield from self._find(self._trace.functions[op.attributes["callee"].name])
            else:
                raise _problem(
                    op,
                    f"a collective runs once in each replica, so it cannot be inside {op.name}\n"
                    "Put the branch or loop around Replicas.run instead.",
                )

    def _named(self, place: Location) -> Location:
        return attrs.evolve(place, node="/".join(filter(None, [self._label, place.node])))

    def _stream(self, name: str) -> FunctionRef:
        traced, rounds = self.traced, len(self.collectives)
        kinds = [FUTURE] * rounds + [PROMISE] * (rounds + len(traced.returns))
        ports = (Port(f"channel{index}", kind) for index, kind in enumerate(kinds))
        signature = attrs.evolve(
            traced.signature, name=name, params=(*traced.signature.params, *ports), results=()
        )
        builder, end = (
            Builder(signature, self._trace.signatures),
            self._named(traced.return_location),
        )
        own, ends = builder.params[: len(traced.params)], builder.params[len(traced.params) :]
        results = self._copy(traced, builder, own, zip(ends[:rounds], ends[rounds:], strict=False))
        for promise, value in zip(ends[2 * rounds :], results, strict=True):
            builder.emit(control.SET_PROMISE, [promise, value], {}, end)
        self._trace.add(builder.finish([], end))
        return FunctionRef(name)

    def _copy(
        self,
        function: Function,
        builder: Builder,
        inputs: Sequence[Value],
        channels: Iterator[tuple[Value, Value]],
    ) -> list[Value]:
        new = dict(zip(function.params, inputs, strict=True))
        awaited: dict[Value, tuple[Value, Type, Location]] = {}

        def get(value: Value) -> Value:
            if value not in new:  # As late as can be, so that all parts are on their way by then.
                future, type, place = awaited[value]
                (new[value],) = builder.emit(control.AWAIT, [future], {}, place, [type])
            return new[value]

        for op in function.ops:
            operands, place = list(map(get, op.operands)), self._named(op.location)
            if op.definition in (SUM, GATHER):
                future, promise = next(channels)
                builder.emit(control.SET_PROMISE, [promise, *operands], {}, place)
                (type,) = op.definition.infer([operands[0].type], op.attributes)
                awaited[op.results[0]] = future, types.public(type), place
                continue
            if self._is_collective(op):
                callee = self._trace.functions[op.attributes["callee"].name]
                results: Sequence[Value] = self._copy(callee, builder, operands, channels)
            else:
                given = {key: self._renamed(setting) for key, setting in op.attributes.items()}
                results = builder.copy(attrs.evolve(op, attributes=given, location=place), operands)
            new.update(zip(op.results, results, strict=True))
        return list(map(get, function.returns))

    def _renamed(self, setting: Any) -> Any:
        if isinstance(setting, tuple):
            return tuple(map(self._renamed, setting))
        return (
            FunctionRef(self._names[setting.name]) if isinstance(setting, FunctionRef) else setting
        )
