"""Rewrites the loops whose trips hand values on through futures as plain loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.autodiff.emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.tracing.scope import Scope, Trace
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.gradient_rule import Term, rt
from mlrt_ops.core.types import TensorType, Type


def _is_pipelined(op: Op) -> bool:
    carries = op.definition is control.MAP_FN and op.attributes.get("carried")
    return bool(carries) or op.definition is control.ASYNC_WHILE


def unbatch(trace: Trace, ops: Sequence[Op]) -> None:
    """Make plain calls of batched ones: what the backward half keeps has no rows to cut apart."""
    for op in ops:
        if op.definition is control.BATCH:
            callee = op.attributes["callee"]
            op.definition, op.attributes = control.CALL, {"callee": callee}
            op.operands = op.operands[: len(trace.signatures[callee.name].params)]


def lowered(trace: Trace, function: Function) -> Function:
    if not any(map(_is_pipelined, function.ops)):
        return function
    emitter, params, returns = copied(trace, function)
    ops = emitter.scope.builder.ops
    return Function(function.signature, params, ops, returns, function.return_location)


def copied(trace: Trace, function: Function) -> tuple[ScopeEmitter, list[Value], list[Value]]:
    """A scope of its own with the function's ops, and its parameters and results there."""
    unbatch(trace, function.ops)
    location = function.signature.location
    emitter = ScopeEmitter(Scope(trace, location), location)
    builder = emitter.scope.builder
    params = [builder.parameter(port.type) for port in function.signature.params]
    new = dict(zip(function.params, params, strict=True))
    for op in function.ops:
        operands = [new[value] for value in op.operands]
        if _is_pipelined(op):
            emitter.location = op.location
            lower = _map if op.definition is control.MAP_FN else _pipeline
            results: Sequence[Value] = emitter.values(
                lower(emitter, op, list(map(emitter.term, operands)))
            )
        else:
            results = builder.copy(op, operands)
        new.update(zip(op.results, results, strict=True))
    emitter.location = function.return_location
    pairs = zip(function.returns, function.signature.results, strict=True)
    returns = [emitter.cast(emitter.term(new[value]), port.type) for value, port in pairs]
    return emitter, params, emitter.values(returns)


def futures(emitter: ScopeEmitter, count: int) -> tuple[list[Term], list[Term]]:
    """So many promises, and their futures."""
    made = emitter.add(control.ALLOCATE, [], {"num": count}) if count else []
    return made[:count], made[count:]


def fulfilled(emitter: ScopeEmitter, values: Sequence[Term]) -> list[Term]:
    promises, results = futures(emitter, len(values))
    for pair in zip(promises, values, strict=True):
        emitter.add(control.SET_PROMISE, pair)
    return results


def _trip(
    body: ScopeEmitter, op: Op, first: Sequence[Term], state: Sequence[Term], last: Sequence[Term]
) -> tuple[list[Term], list[Term]]:
    """Calls the op's body. Gives the next state, and what the body returned."""
    promises, coming = futures(body, len(state))
    pairs = [x for pair in zip(fulfilled(body, state), promises, strict=True) for x in pair]
    rows = body.add(control.CALL, [*first, *pairs, *last], {"callee": op.attributes["body"]})
    return body.add(control.AWAIT_ALL, coming, {}, [types.anonymous(x.type) for x in state]), rows


def loop(
    emitter: ScopeEmitter,
    body: ScopeEmitter,
    name: str,
    start: Sequence[Term],
    params: Sequence[Term],
    returns: Sequence[Term],
) -> list[Term]:
    """A `while` of `body`, an inner scope. `start` and `returns` end with the condition."""
    *state, again = body.values(returns)
    kept = list(body.scope.captures.values())
    callee = body.scope.finish(name, [*body.values(params), *kept], [*state, *kept, again])
    operands = [start[-1], *start[:-1], *map(emitter.term, body.scope.captures)]
    return emitter.add(control.WHILE, operands, {"body": callee})[: len(state)]


def _map(emitter: ScopeEmitter, op: Op, operands: Sequence[Term]) -> list[Term]:
    carried, count = op.attributes["carried"], operands[0].reshape([]).astype(dtypes.I64)
    kinds: list[Any] = [value.type for value in op.results[carried:]]
    lists = [emitter.emit("mlrt.list", [], {"element": kind.element}) for kind in kinds]
    start = [emitter.integer(0), *operands[1 : carried + 1], *lists]
    body = emitter.inner()
    index, *state = params = [body.parameter(types.anonymous(x.type)) for x in start]
    after, rows = _trip(body, op, [], state[:carried], [index, *operands[carried + 1 :]])
    returns = [index + 1, *after, *map(rt.list_append, state[carried:], rows), index + 1 < count]
    return loop(emitter, body, "map", [*start, count > 0], params, returns)[1:]


def _sizeless(type: Type) -> Type:
    return TensorType(type.dtype, (UNKNOWN,) * type.rank) if isinstance(type, TensorType) else type


def _pipeline(emitter: ScopeEmitter, op: Op, operands: Sequence[Term]) -> list[Term]:
    condition, *start = operands[: len(op.results) + 1]
    body = emitter.inner()
    params = [body.parameter(_sizeless(x.type)) for x in start]
    promise, again = futures(body, 1)
    after, _ = _trip(body, op, promise, params, operands[len(op.results) + 1 :])
    returns = [*after, *body.add(control.AWAIT, again)]
    return fulfilled(emitter, loop(emitter, body, "pipeline", [*start, condition], params, returns))
