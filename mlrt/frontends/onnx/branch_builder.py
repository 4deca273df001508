"""Emits a conditional, given Python functions that emit its branches.

A branch can use outer values freely: they are captured, and become its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from mlrt.frontends.onnx.narrow_floats import deferred_dtype, narrow_deferred, widen_deferred
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.scope import OperandMismatch
from mlrt.frontends.onnx.static_info import constant_value, dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.types import RuleError

BranchBuilder: TypeAlias = Callable[[Node], Sequence[Value]]


@attrs.frozen
class _Branch:
    """A branch whose ops have been emitted, but whose function is not finished."""

    node: Node
    results: list[Value]


def emit_branches(
    node: Node, selector: Value, builders: Sequence[BranchBuilder]
) -> Sequence[Value]:
    """Emit code that runs branch number `selector`, and return the results. True selects branch 1.

    With a constant selector, that branch is emitted inline. Otherwise a branch whose operators
    do not accept their operands is an error only in a run that takes it.
    """
    selector = node.to_scalar(selector)
    if (index := constant_value(selector)) is not None and 0 <= int(index) < len(builders):
        return builders[int(index)](node)
    branches = _build_valid_branches(node, selector, builders)
    if len({len(branch.results) for branch in branches.values()}) > 1:
        raise RuleError("its branches give different numbers of results")
    sources = ([(branch.node, x) for x in branch.results] for branch in branches.values())
    deferred = list(map(deferred_dtype, zip(*sources, strict=True)))
    # All branches take the same arguments: everything that any of them captured.
    arguments = list(
        dict.fromkeys(x for branch in branches.values() for x in branch.node.scope.captured)
    )
    callees = {}
    for number, branch in branches.items():
        params = list(map(branch.node.scope.capture, arguments))
        returns = widen_deferred(branch.node, branch.results, deferred)
        callees[number] = branch.node.scope.finish_private("branch", params, returns)
    results = _emit_dispatch(node, selector, callees, len(builders), arguments)
    return narrow_deferred(node, results, deferred)


def _build_valid_branches(
    node: Node, selector: Value, builders: Sequence[BranchBuilder]
) -> dict[int, _Branch]:
    """Build each branch, by number. For one that fails, emit a check that it is not selected."""
    branches: dict[int, _Branch] = {}
    failures: dict[int, OperandMismatch] = {}
    for number, build in enumerate(builders):
        inner = node.in_new_scope()
        try:
            branches[number] = _Branch(inner, list(map(inner.scope.capture, build(inner))))
        except OperandMismatch as error:
            failures[number] = error
        except RuleError as error:
            failures[number] = OperandMismatch(str(node.location.error(str(error))))
    if not branches:
        # The middle one is an If's `then` branch, or a typical rank if there is a branch per rank.
        raise failures[len(builders) // 2]
    for number, failure in failures.items():
        node.require(node.emit("np.not_equal", selector, number), str(failure))
    return branches


def _emit_dispatch(
    node: Node,
    selector: Value,
    callees: dict[int, FunctionRef],
    branch_count: int,
    arguments: Sequence[Value],
) -> list[Value]:
    """Emit the op that calls the selected branch. `callees` lacks the branches that failed."""
    first = next(iter(callees.values()))
    if len(callees) == 1:
        return node.scope.emit("mlrt.call", arguments, {"callee": first}, node.location)
    if dtype(selector) == dtypes.BOOL:
        sides = {"then": callees[1], "else": callees[0]}
        return node.scope.emit("mlrt.cond", [selector, *arguments], sides, node.location)
    # A failed branch is never selected, so any function can fill its entry.
    table = {"branches": [callees.get(number, first) for number in range(branch_count)]}
    return node.scope.emit("mlrt.case", [selector, *arguments], table, node.location)
