"""`mlrt.cond`, `case`, `try_call`, `while_loop` and `map`: control flow on traced values.

Each traces the user's functions in inner scopes, and emits one control op that calls them. Outside
a trace, they are plain Python (see `untraced`). Results and loop states are trees (see `pytrees`).
Their traced leaves pass through the op; any other leaf, such as None, must be equal on each path.
"""

from __future__ import annotations

import builtins
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt.api.variables import Variable
from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt.tracing import size_names, untraced
from mlrt.tracing.errors import trace_error, user_location
from mlrt.tracing.loop_types import LeafType, LeafTypes, LoopTypes
from mlrt.tracing.scope import ACTIVE, Scope, current
from mlrt.tracing.side_effects import forbid_side_effects
from mlrt.tracing.traced_list import TracedList, make_tracer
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
from mlrt.values.call_sites import use_of_result
from mlrt.values.lazy_coroutine import value_of
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.types import RuleError, TensorType, Type

# The rules that errors quote.
_BRANCH_RULE = "the branches must return alike"
_LOOP_RULE = "the body must return a state like the one that it takes"


def cond(
    condition: Any, then: Callable[..., Any], otherwise: Callable[..., Any], /, *operands: Any
) -> Any:
    """Run one of two functions, depending on a condition that may be traced.

    If the condition is traced, both functions are traced, and the program runs only one.

    Args:
        condition: A truth value, or an array of one element.
        then: The function to call if the condition holds.
        otherwise: The function to call if it does not.
        *operands: The arguments for either function.

    Returns:
        The chosen function's result.

    Raises:
        TraceError: The two results differ in nesting, dtype or rank, or a function changes a Python
            value of the code around it.

    Example:
        >>> flip = mlrt.function(lambda x: mlrt.cond(x.sum() < 0, np.negative, np.positive, x))
        >>> flip(np.array([1, -3])).tolist()
        [-1, 3]
    """
    if not _is_traced(condition):
        return _call_directly(then if value_of(condition) else otherwise, operands, use_of_result())
    flag = asarray(condition, dtypes.BOOL).value
    branches = _Branches([then, otherwise], operands)
    attributes = {"then": branches.callees[0], "else": branches.callees[1]}
    return branches.build_result(current().emit(control.COND, [flag, *branches.inputs], attributes))


def case(index: Any, branches: Sequence[Callable[..., Any]], /, *operands: Any) -> Any:
    """Run one of several functions, chosen by an index that may be traced.

    Args:
        index: An integer from 0 to `len(branches) - 1`.
        branches: The functions to choose from.
        *operands: The arguments for any of them.

    Returns:
        `branches[index](*operands)`.

    Raises:
        InputError: The index is not traced, and is out of range.
        KernelError: When the program runs, if a traced index is out of range.
        TraceError: The branches' results differ in nesting, dtype or rank, or a branch changes a
            Python value of the code around it.

    Example:
        >>> reduce = mlrt.function(lambda i, x: mlrt.case(i, [np.min, np.max, np.sum], x))
        >>> int(reduce(np.array(2), np.array([1, 2, 3])))
        6
    """
    if not _is_traced(index):
        if not 0 <= operator.index(index) < len(branches):
            raise InputError(f"index {index} is out of range for {len(branches)} branches")
        return _call_directly(branches[index], operands, use_of_result())
    selector = asarray(index).value
    traced = _Branches(branches, operands)
    attributes = {"branches": traced.callees}
    return traced.build_result(current().emit(control.CASE, [selector, *traced.inputs], attributes))


def try_call(
    function: Callable[..., Any], fallback: Any, /, *operands: Any, timeout: float | None = None
) -> Any:
    """Call a function, and fall back if it fails or takes too long at run time.

    The function is then cancelled, and the reason is logged. The writes to variables that it has
    already made remain. Outside a trace, a timeout can interrupt only its waits for kernels and
    programs, and `mlrt.while_loop`.

    Args:
        function: The function to try.
        fallback: A function of the same arguments, or a value to use as the result.
        *operands: The arguments for either function.
        timeout: The seconds that `function` may take, or None for no limit.

    Returns:
        `function(*operands)`, or else the fallback's result.

    Raises:
        InputError: Outside a trace, the timeout is not a number of zero or more.
        TraceError: The timeout is traced, or the two results differ in nesting, dtype or rank.

    Example:
        >>> get = mlrt.function(lambda x, i: mlrt.try_call(lambda: x[i], -1))
        >>> int(get(np.array([10, 20]), np.array(5)))
        -1
    """
    functions = [function, fallback if callable(fallback) else lambda *_: fallback]
    if ACTIVE.get() is None:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise InputError(f"timeout must be zero or more seconds, not {timeout!r}")
        arguments = functions, operands, timeout, str(user_location())
        return untraced.run(use_of_result(), untraced.try_call, *arguments)
    if isinstance(timeout, Tracer | Variable):
        raise trace_error("a timeout must be a Python number that is known while tracing")
    branches = _Branches(functions, operands)
    attributes: dict[str, Any] = {"callee": branches.callees[0], "fallback": branches.callees[1]}
    if timeout is not None:
        attributes["timeout"] = float(timeout)
    return branches.build_result(current().emit(control.TRY, branches.inputs, attributes))


def _is_traced(x: Any) -> bool:
    return isinstance(x, Tracer) or (isinstance(x, Variable) and ACTIVE.get() is not None)


def _call_directly(function: Callable[..., Any], operands: Sequence[Any], use: str) -> Any:
    """Call a branch that Python has chosen. In a trace, its ops go to the active scope."""
    if ACTIVE.get() is None:
        return untraced.call_branch(use, function, operands)
    return invoke(function, *operands)


class _Branches:
    """Traces functions of which the program runs one, and gives them the same signature.

    Attributes:
        callees: The IR function for each branch.
        inputs: The values that any branch captures. Every callee takes all of them.
    """

    def __init__(self, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> None:
        outer = current()
        if not branches:
            raise trace_error("this needs at least one branch")
        scopes = [outer.inner() for _ in branches]
        self._leaves: list[list[Any]] = []  # Of each branch's result.
        snapshots: list[list[Any]] = []  # The same, unaffected by the later branches.
        for scope, branch in zip(scopes, branches, strict=True):
            with scope.recording():
                result = invoke_inner(branch, *operands)
                if not snapshots:
                    self._structure = pytrees.flatten(result)[1]
                self._leaves.append(_lift_leaves(self._structure, result, _BRANCH_RULE))
                snapshots.append([_snapshot(leaf) for leaf in self._leaves[-1]])
        self._leaf_types = [
            _common_type(leaves, _BRANCH_RULE) for leaves in zip(*snapshots, strict=True)
        ]
        self._returns: list[list[Value]] = []
        for scope, leaves in zip(scopes, snapshots, strict=True):
            with scope.recording():
                self._returns.append(_traced_values(leaves, self._leaf_types))
        self.inputs = list({value: None for scope in scopes for value in scope.captures})
        self.callees = [
            scope.finish(branch, [scope.capture(value) for value in self.inputs], returns)
            for scope, branch, returns in zip(scopes, branches, self._returns, strict=True)
        ]

    def build_result(self, op_results: Sequence[Value]) -> Any:
        """The tree for the user's code, from the results of the op that calls the branches."""
        origins = [[value.type for value in values] for values in zip(*self._returns, strict=True)]
        size_names.equate(op_results, origins)
        tree = _build_tree(self._structure, self._leaves[0], self._leaf_types, op_results)
        size_names.inherit(op_results, origins)
        _mark_aliases(tree, self._leaves)
        return tree


def _lift_leaves(structure: pytrees.Structure, tree: Any, rule: str) -> list[Any]:
    """The leaves of `tree` as tracers. If it does not nest as `structure`, `rule` is broken."""
    try:
        return [lift(leaf) for leaf in pytrees.leaves_like(structure, tree)]
    except ValueError as error:
        raise trace_error(f"{rule}: {error}") from None


def _snapshot(leaf: Any) -> Any:
    """Return a tracer for the current contents of `leaf`, which later writes do not affect."""
    if not isinstance(leaf, Tracer):
        return leaf
    return make_tracer(leaf.value, weak=isinstance(leaf, WeakScalar))


def _common_type(leaves: Sequence[Any], rule: str) -> LeafType | None:
    """The type that covers all of `leaves`, or None if they are equal and not traced.

    If there is no such type, the error quotes `rule`.
    """
    if not all(isinstance(leaf, Tracer) for leaf in leaves):
        if any(isinstance(leaf, Tracer) or leaf != leaves[0] for leaf in leaves):
            raise trace_error(
                f"{rule}: got {' and '.join(builtins.map(repr, leaves))} in one place"
            )
        return None
    first, *others = _promoted_types(leaves)
    common = first
    for other in others:
        try:
            common = types.join(common, other)
            if isinstance(other, TensorType) and not isinstance(common, TensorType):
                raise RuleError
        except RuleError:
            raise trace_error(
                f"{rule}: got {first} and {other} in one place",
                "Make their dtypes and numbers of dimensions agree: see astype and np.zeros_like.",
            ) from None
    return LeafType(common, weak=all(isinstance(leaf, WeakScalar) for leaf in leaves))


def _promoted_types(leaves: Sequence[Tracer]) -> list[Type]:
    """The leaves' types, without known values. A Python number takes the leaves' common dtype."""
    return [
        TensorType(result_type(*leaves), ())
        if isinstance(leaf, WeakScalar)
        else types.forget_values(leaf.type)
        for leaf in leaves
    ]


def _traced_values(leaves: Sequence[Any], leaf_types: LeafTypes) -> list[Value]:
    """The values of the traced leaves, with Python numbers converted to their `leaf_types`."""
    pairs = zip(leaves, leaf_types, strict=True)
    return [coerce(leaf, leaf_type.type).value for leaf, leaf_type in pairs if leaf_type]


def _build_tree(
    structure: pytrees.Structure,
    leaves: Sequence[Any],
    leaf_types: LeafTypes,
    values: Sequence[Value],
    owner: str = "",
) -> Any:
    """The tree of `leaves`, with tracers for `values` in place of its traced leaves.

    With an `owner`, its arrays are read-only (see `make_tracer`).
    """
    remaining = iter(values)

    def next_tracer(leaf_type: LeafType) -> Tracer:
        # A loop may append to its lists, and `+=` makes a new scalar, so neither is read-only.
        is_array = isinstance(leaf_type.type, TensorType) and leaf_type.type.rank > 0
        value = current().refine_result_type(next(remaining), leaf_type.type)
        return make_tracer(value, owner if is_array else "", leaf_type.weak)

    pairs = zip(leaves, leaf_types, strict=True)
    new_leaves = [next_tracer(leaf_type) if leaf_type else leaf for leaf, leaf_type in pairs]
    return pytrees.build(structure, iter(new_leaves))


def _mark_aliases(tree: Any, candidates: Sequence[Sequence[Any]]) -> None:
    """Note that, untraced, the leaves of `tree` could be those of any list in `candidates`."""
    leaves = pytrees.flatten(tree)[0]
    for candidate_leaves in candidates:
        mark_possible_aliases(leaves, candidate_leaves)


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
    if ACTIVE.get() is not None:
        return _WhileLoop(condition, body, state).emit()
    return untraced.run(use_of_result(), untraced.while_loop, condition, body, state)


class _WhileLoop:
    """Traces one `while_loop`.

    The op takes the first value of the condition, the state and the captures. Its body takes the
    state and the captures, and returns them with the next value of the condition.
    """

    def __init__(self, condition: Callable[..., Any], body: Callable[..., Any], state: Any) -> None:
        self._condition, self._body = condition, body
        self._outer = current()
        self._user_leaves, self._structure = pytrees.flatten(state)
        self._initial_leaves = [_snapshot(lift(leaf)) for leaf in self._user_leaves]
        # The body's parameters and the leaves of its result, from the last time it was traced.
        self._params: list[Value] = []
        self._next_leaves: list[Any] = []

    def emit(self) -> Any:
        """Add the loop to the scope around it, and return the final state."""
        outer = self._outer
        initial_types = [_common_type([leaf], _LOOP_RULE) for leaf in self._initial_leaves]
        loop = LoopTypes.for_current_loop(outer, initial_types)
        scope, state_types = loop.find_fixed_point(outer, initial_types, self._trace_body)
        with scope.recording():
            returns = _traced_values(self._next_leaves, state_types)
        initial = _traced_values(self._initial_leaves, state_types)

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

        tree = _build_tree(self._structure, self._initial_leaves, state_types, results)
        origins = [[start.type, end.type] for start, end in zip(initial, returns, strict=True)]
        size_names.inherit(results[: len(origins)], origins)
        # A loop that makes no trip returns the user's own arrays, but copies of the lists.
        arrays = [None if isinstance(leaf, TracedList) else leaf for leaf in self._user_leaves]
        _mark_aliases(tree, [arrays, self._next_leaves])
        return tree

    def _state_parameters(self, scope: Scope, state_types: LeafTypes) -> tuple[list[Value], Any]:
        """Add parameters for the state to `scope`. Returns them, and the state made of them."""
        params = [scope.builder.parameter(leaf.type) for leaf in state_types if leaf]
        owner = "the state of a loop"
        state = _build_tree(self._structure, self._initial_leaves, state_types, params, owner)
        return params, state

    def _trace_body(self, scope: Scope, state_types: LeafTypes) -> LeafTypes:
        """Trace the body in `scope`. Returns types that cover both its state and its result."""
        with scope.recording():
            self._params, state = self._state_parameters(scope, state_types)
            leaves = [_snapshot(leaf) for leaf in pytrees.flatten(state)[0]]
            next_state = _invoke_trip(self._body, state)
            self._next_leaves = _lift_leaves(self._structure, next_state, _LOOP_RULE)
            pairs = zip(leaves, self._next_leaves, strict=True)
            common = [_common_type(pair, _LOOP_RULE) for pair in pairs]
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
            flag = asarray(_invoke_trip(self._condition, state), dtypes.BOOL).value

        def emit_condition(values: Sequence[Value]) -> Value:
            value_map = dict(zip(params, values, strict=True))
            current().splice(scope, value_map)
            return value_map[flag]

        return emit_condition


def _invoke_trip(function: Callable[..., Any], state: Any) -> Any:
    """Call a loop's body or condition, which may change only the new containers of `state`."""
    with forbid_side_effects(function):
        return invoke(function, state)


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


def map(function: Callable[..., Any], items: Any, /, *, limit: int = 32) -> Any:
    """Apply a function to each row of `items`, and stack the results.

    In a program the function is traced once, and rows run concurrently. They run one at a time, in
    order, if the function emits, writes to a variable or uses a resource.

    Args:
        function: A function of one row. Its result may nest.
        items: An array or a `TensorList`. Several of one length may be given in a tuple, list or
            dict, and `function` then gets one such container, with a row of each. To go over a
            Python list itself, use a `for` loop.
        limit: The most rows that a program runs at once.

    Returns:
        The function's result, with a new first axis on each array.

    Raises:
        InputError: `items` has no array. Outside a trace, also if the lengths differ or are 0.
        TraceError: An item has no rows, the lengths differ, or the function changes a Python value
            of the code around it.

    Example:
        >>> row_maxima = mlrt.function(lambda x: mlrt.map(np.max, x))
        >>> row_maxima(np.array([[1, 2], [4, 3]])).tolist()
        [2, 4]
    """
    columns, structure = pytrees.flatten(items)
    if not columns:
        raise InputError("mlrt.map needs an array or a TensorList to go over")
    if ACTIVE.get() is None:
        return untraced.run(use_of_result(), untraced.map_rows, function, columns, structure)
    outer = current()
    columns = [lift(column) for column in columns]
    count = _row_count(columns)
    scope = outer.inner()
    with scope.recording():
        index = Tracer(scope.builder.parameter(control.INDEX))
        row = pytrees.build(structure, iter([_row(column, index) for column in columns]))
        leaves, result_structure = pytrees.flatten(_invoke_trip(function, row))
        leaves = [_snapshot(lift(leaf)) for leaf in leaves]
        params = [index.value]
        returns = [leaf.value for leaf in leaves if isinstance(leaf, Tracer)]
    callee = scope.finish(function, [*params, *scope.captures.values()], returns)
    attributes = {"body": callee, "limit": 1 if outer.trace.has_ordered_effects(callee) else limit}
    lists = iter(outer.emit(control.MAP_FN, [asarray(count).value, *scope.captures], attributes))
    stacked = [
        _stack_rows(TracedList(next(lists)), leaf.type, count) if isinstance(leaf, Tracer) else leaf
        for leaf in leaves
    ]
    return pytrees.build(result_structure, iter(stacked))


def _row_count(columns: list[Any]) -> Any:
    """The common length of `columns`. Lengths that may differ are checked when the program runs."""
    for column in columns:
        if not isinstance(column, Tracer) or not (isinstance(column, TracedList) or column.ndim):
            raise trace_error(
                f"mlrt.map goes over arrays with rows, or TensorLists, not {column!r}"
            )
    lengths = [x.length() if isinstance(x, TracedList) else x.shape[0] for x in columns]
    count = next((length for length in lengths if isinstance(length, int)), lengths[0])
    for length in lengths:
        is_equal = length is count or length == count  # A tracer, if only the run can tell.
        if is_equal is False:
            raise trace_error(f"mlrt.map needs as many rows in each array, not {lengths}")
        if is_equal is not True:
            # This cast fails unless the difference is 0.
            gap = emit("np.broadcast_to", False, shape=[abs(length - count)])
            current().emit(control.CAST, [gap.value], {}, [TensorType(dtypes.BOOL, (0,))])
    return count


def _row(column: Tracer, index: Tracer) -> Tracer:
    """Emit row `index` of an array, as a read-only tracer, or item `index` of a list."""
    if isinstance(column, TracedList):
        return column[index]
    row = emit("np.take", column, index, axis=0)
    return make_tracer(row.value, "a row of mlrt.map" if row.ndim else "")


def _stack_rows(rows: TracedList, row_type: Type, count: Any) -> Tracer:
    """Stack `count` results of type `row_type`, keeping the sizes that the trace knows."""
    row_type = current().visible_type(row_type)
    if not isinstance(row_type, TensorType) or dims.UNKNOWN in row_type.shape:
        return rows.stack()
    shape = [count, *row_type.shape]
    if dims.static_size(row_type.shape) is not None:
        return emit("np.reshape", rows.stack(), shape=shape)
    # An empty list cannot say how large its rows would have been.
    empty = np.empty(0, row_type.dtype)
    result = cond(count > 0, rows.stack, lambda: emit("np.reshape", empty, shape=shape))
    return emit("np.reshape", result, shape=shape)
