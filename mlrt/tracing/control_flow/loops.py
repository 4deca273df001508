"""`mlrt.while_loop`, which repeats a function on a state while a traced condition holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mlrt import introspection
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt.tracing import size_names, untraced
from mlrt.tracing.control_flow.loop_types import LeafType, LeafTypes, LoopTypes
from mlrt.tracing.control_flow.trees import (
    as_flag,
    build_tree,
    common_types,
    lift_leaves,
    mark_aliases,
    snapshot,
    traced_values,
)
from mlrt.tracing.errors import usage_error
from mlrt.tracing.scope import ACTIVE, Scope, current
from mlrt.tracing.traced_list import TracedList
from mlrt.tracing.user_functions import check_functions, invoke_trip, lift
from mlrt.values import pytrees
from mlrt.values.call_sites import use_of_result
from mlrt_ops.core.types import TensorType, Type

_LOOP_RULE = "the body must return a state like the one that it takes"  # For errors to quote.


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], state: Any, /) -> Any:
    """Run `while condition(state): state = body(state)`, where the condition may be traced.

    Args:
        condition: A function of the state that returns a truth value.
        body: A function of the state that returns the next state.
        state: Arrays, numbers and `TensorList`s, which may nest. It is passed as one argument, even
            if it is a tuple. Sizes may change from one iteration to the next, but dtypes and ranks
            may not. A Python number takes the dtype of the array that the body returns for it.

    Returns:
        The final state.

    Raises:
        TraceError: The body returns another nesting, dtype or rank than it takes, writes to an
            array of the state, or changes a Python value of the code around it.

    Example:
        >>> @mlrt.function
        ... def shrink(x):
        ...     return mlrt.while_loop(lambda s: s.max() > 1, lambda s: s / 2, x)
        >>> shrink(np.array([2.0, 8.0])).tolist()
        [0.25, 1.0]
    """
    _check_takes_state(condition, "condition")
    _check_takes_state(body, "body")
    if ACTIVE.get() is not None:
        return _WhileLoop(condition, body, state).emit()
    return untraced.run(use_of_result(), untraced.while_loop, condition, body, state)


def _check_takes_state(function: Callable[..., Any], role: str) -> None:
    """Raise if `function` wants the state's items as separate arguments, as TensorFlow's do."""
    check_functions(function)
    if inspect.isfunction(function):
        try:
            introspection.signature(function, follow_wrapped=False).bind(None)
        except TypeError:
            raise usage_error(
                f"the {role} of mlrt.while_loop takes the whole state as its one argument; "
                "unpack it inside, as with `i, x = state`"
            ) from None


class _WhileLoop:
    """Traces one `while_loop`.

    The op takes the first value of the condition, the state and the captures. Its body takes the
    state and the captures, and returns them with the next value of the condition.
    """

    def __init__(self, condition: Callable[..., Any], body: Callable[..., Any], state: Any) -> None:
        self._condition, self._body = condition, body
        self._outer = current()
        self._user_leaves, self._structure = pytrees.flatten(state)
        self._initial_leaves = [snapshot(lift(leaf)) for leaf in self._user_leaves]
        # The body's parameters and the leaves of its result, from the last time it was traced.
        self._params: list[Value] = []
        self._next_leaves: list[Any] = []

    def emit(self) -> Any:
        """Add the loop to the scope around it, and return the final state."""
        outer = self._outer
        initial_types = common_types(self._structure, [self._initial_leaves], _LOOP_RULE)
        loop = LoopTypes.for_current_loop(outer, initial_types)
        scope, state_types = loop.find_fixed_point(outer, initial_types, self._trace_body)
        with scope.recording():
            returns = traced_values(self._next_leaves, state_types)
        initial = traced_values(self._initial_leaves, state_types)

        # The condition runs in two places, and sees the sizes that are fixed in each.
        types_after_body = _with_fixed_sizes(state_types, returns)
        emit_condition = self._trace_condition(types_after_body)
        with scope.recording():
            next_flag = emit_condition(returns)
        if types_after_body != state_types:
            emit_condition = self._trace_condition(_with_fixed_sizes(state_types, initial))
        first_flag = emit_condition(initial)

        captured = list(scope.captures.values())
        callee = scope.finish(
            self._body, [*self._params, *captured], [*returns, *captured, next_flag]
        )
        operands = [first_flag, *initial, *scope.captures]
        results = outer.emit(control.WHILE, operands, {"body": callee})

        tree = build_tree(self._structure, self._initial_leaves, state_types, results)
        origins = [[start.type, end.type] for start, end in zip(initial, returns, strict=True)]
        size_names.inherit(results[: len(origins)], origins)
        # A loop that makes no trip returns the user's own arrays, but copies of the lists.
        arrays = [None if isinstance(leaf, TracedList) else leaf for leaf in self._user_leaves]
        mark_aliases(tree, [arrays, self._next_leaves])
        return tree

    def _state_parameters(self, scope: Scope, state_types: LeafTypes) -> tuple[list[Value], Any]:
        """Add parameters for the state to `scope`. Returns them, and the state made of them."""
        params = [scope.builder.parameter(leaf.type) for leaf in state_types if leaf]
        owner = "the state of a loop"
        state = build_tree(self._structure, self._initial_leaves, state_types, params, owner)
        return params, state

    def _trace_body(self, scope: Scope, state_types: LeafTypes) -> LeafTypes:
        """Trace the body in `scope`. Returns types that cover both its state and its result."""
        with scope.recording():
            self._params, state = self._state_parameters(scope, state_types)
            leaves = [snapshot(leaf) for leaf in pytrees.flatten(state)[0]]
            next_state = invoke_trip(self._body, state)
            self._next_leaves = lift_leaves(self._structure, next_state, _LOOP_RULE)
            common = common_types(self._structure, [leaves, self._next_leaves], _LOOP_RULE)
        visible_type = self._outer.visible_type
        return [leaf and LeafType(visible_type(leaf.type), leaf.weak) for leaf in common]

    def _trace_condition(self, state_types: LeafTypes) -> Callable[[Sequence[Value]], Value]:
        """Trace the condition once, in a scope of its own.

        Returns a function that copies its ops into the active scope, for the given values of the
        state, and returns the flag.
        """
        scope = self._outer.inner()
        with scope.recording():
            params, state = self._state_parameters(scope, state_types)
            flag = as_flag(invoke_trip(self._condition, state))

        def emit_condition(values: Sequence[Value]) -> Value:
            value_map = dict(zip(params, values, strict=True))
            current().splice(scope, value_map)
            return value_map[flag]

        return emit_condition


def _with_fixed_sizes(state_types: LeafTypes, values: Sequence[Value]) -> LeafTypes:
    """`state_types`, with the sizes that vary in the loop but are fixed in these `values`."""
    remaining = iter(values)

    def refine(loose: Type, actual: Type) -> Type:
        if isinstance(loose, TensorType) and isinstance(actual, TensorType):
            pairs = zip(loose.shape, actual.shape, strict=True)
            return TensorType(loose.dtype, tuple(b if type(b) is int else a for a, b in pairs))
        return loose

    return [
        leaf and LeafType(refine(leaf.type, next(remaining).type), leaf.weak)
        for leaf in state_types
    ]
