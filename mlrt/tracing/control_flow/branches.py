"""`mlrt.cond`, `mlrt.case` and `mlrt.try_call`, which choose among functions."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlrt.api.variables import Variable
from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt.tracing import size_names, untraced
from mlrt.tracing.control_flow.trees import (
    as_flag,
    build_tree,
    common_types,
    lift_leaves,
    mark_aliases,
    snapshot,
    traced_values,
)
from mlrt.tracing.errors import trace_error, usage_error, user_location
from mlrt.tracing.scope import ACTIVE, Scope, current
from mlrt.tracing.tracer import (
    Tracer,
    asarray,
)
from mlrt.tracing.user_functions import check_functions, invoke, invoke_inner
from mlrt.values import pytrees
from mlrt.values.call_sites import use_of_result
from mlrt.values.lazy_coroutine import value_of

_BRANCH_RULE = "the branches must return alike"  # For errors to quote.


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
    flag = as_flag(condition)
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
    if callable(branches) or (isinstance(branches, Mapping) and _is_traced(index)):
        raise usage_error("mlrt.case takes a list of functions: mlrt.case(index, [f, g], x)")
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
        InputError: Outside a trace, `function` is not callable, or the timeout is not a number of
            zero or more.
        TraceError: In traced code, the same; also if the timeout is traced, or the two results
            differ in nesting, dtype or rank.

    Example:
        >>> get = mlrt.function(lambda x, i: mlrt.try_call(lambda: x[i], -1))
        >>> int(get(np.array([10, 20]), np.array(5)))
        -1
    """
    check_functions(function)  # Or the failure to call it would itself be a reason to fall back.
    functions = [function, fallback if callable(fallback) else lambda *_: fallback]
    if _is_traced(timeout):
        raise trace_error("a timeout must be a Python number that is known while tracing")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise usage_error(f"timeout must be zero or more seconds, not {timeout!r}")
    if ACTIVE.get() is None:
        arguments = functions, operands, timeout, str(user_location())
        return untraced.run(use_of_result(), untraced.try_call, *arguments)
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
        check_functions(function)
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
                self._leaves.append(lift_leaves(self._structure, result, _BRANCH_RULE))
                snapshots.append([snapshot(leaf) for leaf in self._leaves[-1]])
        _trace_differing_strings(scopes, snapshots)
        self._leaf_types = common_types(self._structure, snapshots, _BRANCH_RULE)
        self._returns: list[list[Value]] = []
        for scope, leaves in zip(scopes, snapshots, strict=True):
            with scope.recording():
                self._returns.append(traced_values(leaves, self._leaf_types))
        self.inputs = list({value: None for scope in scopes for value in scope.captures})
        self.callees = [
            scope.finish(branch, [scope.capture(value) for value in self.inputs], returns)
            for scope, branch, returns in zip(scopes, branches, self._returns, strict=True)
        ]

    def build_result(self, op_results: Sequence[Value]) -> Any:
        """The tree for the user's code, from the results of the op that calls the branches."""
        origins = [[value.type for value in values] for values in zip(*self._returns, strict=True)]
        size_names.equate(op_results, origins)
        tree = build_tree(self._structure, self._leaves[0], self._leaf_types, op_results)
        size_names.inherit(op_results, origins)
        mark_aliases(tree, self._leaves)
        return tree


def _trace_differing_strings(scopes: Sequence[Scope], results: Sequence[list[Any]]) -> None:
    """In the branches' flattened `results`, make a tracer of each string that not all return."""
    for index, leaves in enumerate(list(zip(*results, strict=True))):
        if not all(isinstance(leaf, str) and leaf == leaves[0] for leaf in leaves):
            for scope, result in zip(scopes, results, strict=True):
                if isinstance(result[index], str):
                    with scope.recording():
                        result[index] = asarray(result[index])
