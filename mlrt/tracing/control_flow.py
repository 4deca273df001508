"""Branches and loops that depend on traced values. Outside a trace they are plain Python."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt.api.lists import TensorList
from mlrt.api.variables import Variable
from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt.tracing import size_names
from mlrt.tracing.errors import trace_error
from mlrt.tracing.lists import TracedList, make_tracer
from mlrt.tracing.loop_types import Kind, Kinds, LoopTypes
from mlrt.tracing.scope import ACTIVE, Scope, current
from mlrt.tracing.side_effects import contained
from mlrt.tracing.tracer import (
    Tracer,
    WeakScalar,
    asarray,
    coerce,
    emit,
    mark_possible_aliases,
    result_type,
)
from mlrt.tracing.user_functions import invoke, invoke_inner, lift
from mlrt.values import pytrees
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.types import RuleError, TensorType, Type

Function = Callable[..., Any]


def cond(condition: Any, then: Function, otherwise: Function, /, *operands: Any) -> Any:
    """`then(*operands)` if the condition, of one element, holds; else `otherwise(*operands)`."""
    if not _is_traced(condition):
        return _call(then if condition else otherwise, operands)
    flag = asarray(condition, dtypes.BOOL).value
    (yes, no), inputs, results = _alternatives([then, otherwise], operands)
    return results(current().emit(control.COND, [flag, *inputs], {"then": yes, "else": no}))


def case(index: Any, branches: Sequence[Function], /, *operands: Any) -> Any:
    """`branches[index](*operands)`. An index that is negative or too large is an error."""
    if not _is_traced(index):
        if not 0 <= operator.index(index) < len(branches):
            raise InputError(f"index {index} is out of range for {len(branches)} branches")
        return _call(branches[index], operands)
    chosen = asarray(index).value
    callees, inputs, results = _alternatives(branches, operands)
    return results(current().emit(control.CASE, [chosen, *inputs], {"branches": callees}))


def try_call(
    function: Function, fallback: Any, /, *operands: Any, timeout: float | None = None
) -> Any:
    """`function(*operands)`, unless it fails or takes more than `timeout` seconds.

    Then it is cancelled, and the result is `fallback(*operands)`, or `fallback` if that is a value.
    """
    if ACTIVE.get() is None:
        raise InputError("mlrt.try_call belongs in traced code: decorate with @mlrt.function")
    if isinstance(timeout, Tracer | Variable):
        raise trace_error("a timeout must be a Python number that is known while tracing")
    second = fallback if callable(fallback) else lambda *_: fallback
    (attempt, instead), inputs, results = _alternatives([function, second], operands)
    given: dict[str, Any] = {"callee": attempt, "fallback": instead}
    if timeout is not None:
        given["timeout"] = float(timeout)
    return results(current().emit(control.TRY, inputs, given))


def _is_traced(x: Any) -> bool:
    return isinstance(x, Tracer) or (isinstance(x, Variable) and ACTIVE.get() is not None)


def _call(function: Function, operands: Sequence[Any]) -> Any:
    return function(*operands) if ACTIVE.get() is None else invoke(function, *operands)


def _like(structure: pytrees.Structure, tree: Any, who: str) -> list[Any]:
    try:
        return [lift(leaf) for leaf in pytrees.leaves_like(structure, tree)]
    except ValueError as error:
        raise trace_error(f"{who}: {error}") from None


def _common(leaves: Sequence[Any], who: str) -> Kind:
    """The type that takes in these leaves, and whether it is weak. None if none is traced."""
    if not all(isinstance(leaf, Tracer) for leaf in leaves):
        if any(isinstance(leaf, Tracer) or leaf != leaves[0] for leaf in leaves):
            raise trace_error(f"{who}: got {' and '.join(builtins.map(repr, leaves))} in one place")
        return None
    weak = [leaf for leaf in leaves if isinstance(leaf, WeakScalar)]
    found = [types.map_dims(leaf.type, lambda dim: dim) for leaf in leaves]
    if weak:
        scalar = TensorType(result_type(*leaves), ())
        found = [
            scalar if isinstance(x, WeakScalar) else t for x, t in zip(leaves, found, strict=True)
        ]
    common = found[0]
    for other in found[1:]:
        try:
            common = types.either(common, other)
            if isinstance(other, TensorType) and not isinstance(common, TensorType):
                raise RuleError
        except RuleError:
            raise trace_error(
                f"{who}: got {found[0]} and {other} in one place",
                "Make their dtypes and numbers of dimensions agree: see astype and np.zeros_like.",
            ) from None
    return common, len(weak) == len(leaves)


def _assemble(
    structure: pytrees.Structure,
    leaves: Sequence[Any],
    kinds: Sequence[Kind],
    values: Sequence[Value],
    owner: str = "",
) -> Any:
    """The tree with `values` in place of its traced leaves."""
    supply = iter(values)

    def replaced(kind: tuple[Type, bool]) -> Tracer:
        # A list is the loop's own to append to, and `+=` makes a new scalar.
        shared = isinstance(kind[0], TensorType) and kind[0].rank > 0
        return make_tracer(
            current().refine_result_type(next(supply), kind[0]), owner * shared, kind[1]
        )

    pairs = zip(leaves, kinds, strict=True)
    return pytrees.build(structure, iter([replaced(kind) if kind else x for x, kind in pairs]))


def _values(leaves: Sequence[Any], kinds: Sequence[Kind]) -> list[Value]:
    return [coerce(leaf, kind[0]).value for leaf, kind in zip(leaves, kinds, strict=True) if kind]


def _alternatives(
    branches: Sequence[Function], operands: Sequence[Any]
) -> tuple[list[FunctionRef], list[Value], Callable[[Sequence[Value]], Any]]:
    """Functions that take the same operands, those operands, and a way to nest their results."""
    outer, who = current(), "the branches must return alike"
    if not branches:
        raise trace_error("this needs at least one branch")
    scopes = [outer.inner() for _ in branches]
    originals: list[list[Any]] = []
    returned: list[list[Any]] = []
    for scope, branch in zip(scopes, branches, strict=True):
        with scope.recording():
            tree = invoke_inner(branch, *operands)
            if not returned:
                structure = pytrees.flatten(tree)[1]
            originals.append(_like(structure, tree, who))
            returned.append([_pinned(leaf) for leaf in originals[-1]])
    kinds = [_common(leaves, who) for leaves in zip(*returned, strict=True)]
    returns = []
    for scope, leaves in zip(scopes, returned, strict=True):
        with scope.recording():
            returns.append(_values(leaves, kinds))
    inputs = list({value: None for scope in scopes for value in scope.captures})
    callees = [
        scope.finish(branch, [scope.capture(value) for value in inputs], values)
        for scope, branch, values in zip(scopes, branches, returns, strict=True)
    ]

    def nested(results: Sequence[Value]) -> Any:
        origins = [[value.type for value in values] for values in zip(*returns, strict=True)]
        size_names.equate(results, origins)
        tree = _assemble(structure, returned[0], kinds, results)
        size_names.inherit(results, origins)
        return _one_of(originals, tree)

    return callees, inputs, nested


def _one_of(originals: Sequence[Sequence[Any]], result: Any) -> Any:
    """`result`, whose leaves may be any of these lists'."""
    leaves = pytrees.flatten(result)[0]
    for candidates in originals:
        mark_possible_aliases(leaves, candidates)
    return result


def _pinned(leaf: Any) -> Any:
    """What `leaf` holds now, as a value of this scope."""
    return (
        make_tracer(leaf.value, weak=isinstance(leaf, WeakScalar))
        if isinstance(leaf, Tracer)
        else leaf
    )


def while_loop(condition: Function, body: Function, state: Any, /) -> Any:
    """`while condition(state): state = body(state)`, and then the state.

    The state may nest. Its sizes may change from one trip to the next; its dtypes may not.
    """
    if ACTIVE.get() is None:
        leaves, structure = pytrees.flatten(
            state
        )  # As in a program, the containers are the loop's.
        state = pytrees.build(structure, (x.copy() if type(x) is TensorList else x for x in leaves))
        while condition(state):
            state = body(state)
        return state
    outer, who = current(), "the body must return a state like the one that it takes"
    given, structure = pytrees.flatten(state)
    leaves = [_pinned(lift(leaf)) for leaf in given]
    start = [_common([leaf], who) for leaf in leaves]
    params: list[Value] = []
    after: list[Any] = []

    def state_in(scope: Scope, kinds: Kinds) -> tuple[list[Value], Any]:
        values = [scope.builder.parameter(kind[0]) for kind in kinds if kind]
        return values, _assemble(structure, leaves, kinds, values, "the state of a loop")

    def trace_body(scope: Scope, kinds: Kinds) -> Kinds:
        nonlocal params, after
        with scope.recording():
            params, before = state_in(scope, kinds)
            taken = [_pinned(leaf) for leaf in pytrees.flatten(before)[0]]
            after = _like(structure, _trip(body, before), who)
            found = [_common(pair, who) for pair in zip(taken, after, strict=True)]
        return [kind and (outer.visible_type(kind[0]), kind[1]) for kind in found]

    def trace_condition(kinds: Kinds) -> Callable[[Sequence[Value]], Value]:
        """Traced once, it can be copied both in front of the loop and to the end of the body."""
        test = outer.inner()
        with test.recording():
            taken, state = state_in(test, kinds)
            flag = asarray(_trip(condition, state), dtypes.BOOL).value

        def copied(values: Sequence[Value]) -> Value:
            current().splice(test, new := dict(zip(taken, values, strict=True)))
            return new[flag]

        return copied

    scope, kinds = LoopTypes.of(outer, start).settle(outer, start, trace_body)
    with scope.recording():
        returns = _values(after, kinds)
    initial = _values(leaves, kinds)
    holds = trace_condition(exact := _with_fixed_sizes(kinds, returns))
    with scope.recording():
        again = holds(returns)
    if exact != kinds:
        holds = trace_condition(_with_fixed_sizes(kinds, initial))
    first = holds(initial)
    kept = list(scope.captures.values())
    callee = scope.finish(body, [*params, *kept], [*returns, *kept, again])
    results = outer.emit(control.WHILE, [first, *initial, *scope.captures], {"body": callee})
    given = [None if isinstance(leaf, TracedList) else leaf for leaf in given]
    tree = _assemble(structure, leaves, kinds, results)
    origins = [[start.type, end.type] for start, end in zip(initial, returns, strict=True)]
    size_names.inherit(results[: len(origins)], origins)
    return _one_of([given, after], tree)


def _trip(function: Function, state: Any) -> Any:
    """The containers of `state` were made for this trip, so the function may change them."""
    with contained(function):
        return invoke(function, state)


def _with_fixed_sizes(kinds: Kinds, values: Sequence[Value]) -> Kinds:
    """`kinds`, with the sizes that vary in the loop but are fixed in these values of the state."""
    supply = iter(values)

    def refined(loose: Type, actual: Type) -> Type:
        if isinstance(loose, TensorType) and isinstance(actual, TensorType):
            pairs = zip(loose.shape, actual.shape, strict=True)
            return TensorType(loose.dtype, tuple(b if type(b) is int else a for a, b in pairs))
        return loose

    return [kind and (refined(kind[0], next(supply).type), kind[1]) for kind in kinds]


def map(function: Function, items: Any, /, *, limit: int = 32) -> Any:
    """`function` of each row of `items`, stacked. In a program, `limit` rows run at once.

    `items` is an array or a `TensorList`; or a tuple or dict of them, of one length.
    """
    columns, structure = pytrees.flatten(items)
    if not columns:
        raise InputError("mlrt.map needs an array or a TensorList to go over")
    if ACTIVE.get() is None:
        return _map_now(function, columns, structure)
    outer = current()
    columns = [lift(column) for column in columns]
    count = _length(columns)
    scope = outer.inner()
    with scope.recording():
        index = Tracer(scope.builder.parameter(control.INDEX))
        rows = [_row(column, index) for column in columns]
        leaves, shape = pytrees.flatten(_trip(function, pytrees.build(structure, iter(rows))))
        leaves = [_pinned(lift(leaf)) for leaf in leaves]
        params, returns = [index.value], [x.value for x in leaves if isinstance(x, Tracer)]
    callee = scope.finish(function, [*params, *scope.captures.values()], returns)
    # Rows that write to a variable, or use a queue, must take their turns in order.
    given = {"body": callee, "limit": 1 if outer.trace.has_ordered_effects(callee) else limit}
    lists = iter(outer.emit(control.MAP_FN, [asarray(count).value, *scope.captures], given))
    stacked = [
        _stacked(TracedList(next(lists)), x.type, count) if isinstance(x, Tracer) else x
        for x in leaves
    ]
    return pytrees.build(shape, iter(stacked))


def _length(columns: list[Any]) -> Any:
    for column in columns:
        if not isinstance(column, Tracer) or not (isinstance(column, TracedList) or column.ndim):
            raise trace_error(
                f"mlrt.map goes over arrays with rows, or TensorLists, not {column!r}"
            )
    lengths = [x.length() if isinstance(x, TracedList) else x.shape[0] for x in columns]
    count = next((n for n in lengths if isinstance(n, int)), lengths[0])
    for length in lengths:
        if length is not count and (same := length == count) is not True:
            if same is False:
                raise trace_error(f"mlrt.map needs as many rows in each array, not {lengths}")
            # Only the run can tell: the cast fails unless the difference is 0.
            gap = emit("np.broadcast_to", False, shape=[abs(length - count)])
            current().emit(control.CAST, [gap.value], {}, [TensorType(dtypes.BOOL, (0,))])
    return count


def _row(column: Tracer, index: Tracer) -> Tracer:
    if isinstance(column, TracedList):
        return column[index]
    row = emit("np.take", column, index, axis=0)
    return make_tracer(row.value, "a row of mlrt.map" * bool(row.ndim))


def _stacked(rows: TracedList, row: Type, count: Any) -> Tracer:
    known = current().visible_type(row)
    if not isinstance(known, TensorType) or dims.UNKNOWN in known.shape:
        return rows.stack()
    shape = [count, *known.shape]

    if dims.static_size(known.shape) is not None:
        return emit("np.reshape", rows.stack(), shape=shape)
    # An empty list cannot say how large its rows would have been.
    nothing = np.empty(0, known.dtype)
    result = cond(count > 0, rows.stack, lambda: emit("np.reshape", nothing, shape=shape))
    return emit("np.reshape", result, shape=shape)


def _map_now(function: Function, columns: list[Any], structure: pytrees.Structure) -> Any:
    if len({len(column) for column in columns}) > 1 or not len(columns[0]):
        raise InputError("outside a trace, mlrt.map needs as many rows in each array, and some")
    results = [function(pytrees.build(structure, iter(row))) for row in zip(*columns, strict=True)]
    shape = pytrees.flatten(results[0])[1]
    by_leaf = zip(*(pytrees.leaves_like(shape, result) for result in results), strict=True)
    return pytrees.build(shape, (None if rows[0] is None else np.stack(rows) for rows in by_leaf))
