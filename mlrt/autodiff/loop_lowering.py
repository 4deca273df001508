"""Lowers pipelined loops to plain `while` loops, and batched calls to plain calls.

A pipelined loop (`async_while`, or `map_fn` with carried values) passes state from trip to trip
through futures. The sweeps differentiate only the plain forms, so they work on lowered copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.tracing.scope import Scope, Trace
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.gradient_rule import Term, rt
from mlrt_ops.core.types import TensorType, Type


class FunctionCopy(NamedTuple):
    """A function's ops in an unfinished scope, to which more ops can be added."""

    emitter: ScopeEmitter
    params: list[Value]
    returns: list[Value]


def _is_pipelined(op: Op) -> bool:
    """Whether `op` is a loop that passes state from trip to trip through futures."""
    if op.definition is control.MAP_FN:
        return bool(op.attributes.get("carried"))
    return op.definition is control.ASYNC_WHILE


def unbatch_calls(trace: Trace, ops: Sequence[Op]) -> None:
    """Turn batched calls into plain calls, in place: residuals have no batch axis to split."""
    for op in ops:
        if op.definition is control.BATCH:
            callee = op.attributes["callee"]
            op.definition, op.attributes = control.CALL, {"callee": callee}
            op.operands = op.operands[: len(trace.signatures[callee.name].params)]


def lower_function(trace: Trace, function: Function) -> Function:
    """Return `function` if it has no pipelined loop, and otherwise a lowered copy."""
    if not any(map(_is_pipelined, function.ops)):
        return function
    emitter, params, returns = copy_function(trace, function)
    ops = emitter.scope.builder.ops
    return Function(function.signature, params, ops, returns, function.return_location)


def copy_function(trace: Trace, function: Function) -> FunctionCopy:
    """Copy `function` into a new scope, lowering its pipelined loops and batched calls."""
    unbatch_calls(trace, function.ops)
    location = function.signature.location
    emitter = ScopeEmitter(Scope(trace, location), location)
    builder = emitter.scope.builder
    params = [builder.parameter(port.type) for port in function.signature.params]
    value_map = dict(zip(function.params, params, strict=True))
    for op in function.ops:
        operands = [value_map[value] for value in op.operands]
        results: Sequence[Value]
        if _is_pipelined(op):
            emitter.location = op.location
            lower = _lower_map if op.definition is control.MAP_FN else _lower_async_while
            results = emitter.values(lower(emitter, op, list(map(emitter.term, operands))))
        else:
            results = builder.copy(op, operands)
        value_map.update(zip(op.results, results, strict=True))
    emitter.location = function.return_location
    returns = [
        emitter.cast(emitter.term(value_map[value]), port.type)
        for value, port in zip(function.returns, function.signature.results, strict=True)
    ]
    return FunctionCopy(emitter, params, emitter.values(returns))


def emit_while(
    emitter: ScopeEmitter,
    body: ScopeEmitter,
    name: str,
    initial: Sequence[Term],
    params: Sequence[Term],
    returns: Sequence[Term],
) -> list[Term]:
    """Emit a `while` op whose body is an inner scope of `emitter`, and return its final state.

    `initial` and `returns` hold the state followed by the condition. The values that the body has
    captured are passed along as extra state.
    """
    *state, condition = body.values(returns)
    captured = list(body.scope.captures.values())
    callee = body.scope.finish(
        name, [*body.values(params), *captured], [*state, *captured, condition]
    )
    operands = [initial[-1], *initial[:-1], *map(emitter.term, body.scope.captures)]
    return emitter.add(control.WHILE, operands, {"body": callee})[: len(state)]


def _call_pipelined_body(
    body: ScopeEmitter,
    op: Op,
    leading: Sequence[Term],
    state: Sequence[Term],
    trailing: Sequence[Term],
) -> tuple[list[Term], list[Term]]:
    """Emit one trip of `op` as a plain call. Return the next state, and the call's results.

    Between its `leading` and `trailing` arguments, the callee takes a future and a promise for
    each value of the state.
    """
    promises, next_futures = body.allocate_futures(len(state))
    pairs = zip(body.ready_futures(state), promises, strict=True)
    arguments = [*leading, *(term for pair in pairs for term in pair), *trailing]
    results = body.add(control.CALL, arguments, {"callee": op.attributes["body"]})
    state_types = [types.erase_dim_names(term.type) for term in state]
    return body.add(control.AWAIT_ALL, next_futures, {}, state_types), results


def _lower_map(emitter: ScopeEmitter, op: Op, operands: Sequence[Term]) -> list[Term]:
    """Emit a `while` whose state is the index, the carried values, and the lists of rows so far."""
    num_carried = op.attributes["carried"]
    trip_count = operands[0].reshape([]).astype(dtypes.I64)
    carried, invariants = operands[1 : num_carried + 1], operands[num_carried + 1 :]
    list_types: list[Any] = [value.type for value in op.results[num_carried:]]
    lists = [emitter.emit("mlrt.list", [], {"element": type.element}) for type in list_types]
    initial = [emitter.integer(0), *carried, *lists]

    body = emitter.inner()
    params = [body.parameter(types.erase_dim_names(term.type)) for term in initial]
    index, *state = params
    next_carried, rows = _call_pipelined_body(
        body, op, leading=[], state=state[:num_carried], trailing=[index, *invariants]
    )
    returns = [
        index + 1,
        *next_carried,
        *map(rt.list_append, state[num_carried:], rows),
        index + 1 < trip_count,
    ]
    return emit_while(emitter, body, "map", [*initial, trip_count > 0], params, returns)[1:]


def _without_sizes(type: Type) -> Type:
    return TensorType(type.dtype, (UNKNOWN,) * type.rank) if isinstance(type, TensorType) else type


def _lower_async_while(emitter: ScopeEmitter, op: Op, operands: Sequence[Term]) -> list[Term]:
    """Emit a `while` that finishes each trip before the next. Return futures, as `op` does."""
    condition, *initial = operands[: len(op.results) + 1]
    invariants = operands[len(op.results) + 1 :]
    body = emitter.inner()
    params = [body.parameter(_without_sizes(term.type)) for term in initial]
    (condition_promise,), (condition_future,) = body.allocate_futures(1)
    next_state, _ = _call_pipelined_body(body, op, [condition_promise], params, invariants)
    returns = [*next_state, *body.add(control.AWAIT, [condition_future])]
    final_state = emit_while(emitter, body, "pipeline", [*initial, condition], params, returns)
    return emitter.ready_futures(final_state)
