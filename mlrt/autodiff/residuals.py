"""Splits a callee into a primal function that outputs residuals, and a backward pass.

Residuals are the callee's values that its backward pass reads. How they reach the caller depends
on the op, and each `save_*` function implements one way:

| op | the residuals leave the callee as |
|---|---|
| `call` | extra results |
| `map_fn` | extra results, which the op collects in lists with one item per trip |
| `async` | values sent through extra promises |
| `cond`, `case`, `try_call` | extra lists, with one item if that branch ran and otherwise none |
| `while` | extra lists in the loop's state, with one item per trip |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlrt.autodiff.activity import ActivityAnalysis
from mlrt.autodiff.call_like_ops import callee_attributes, output_values
from mlrt.autodiff.cotangents import Backpropagate, Cotangents
from mlrt.autodiff.dependency_nodes import Endpoint, Node, cotangent_type, node_at
from mlrt.autodiff.loop_lowering import copy_function
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.graph import Op, Value
from mlrt.passes.simplify import live_ops
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.gradient_rule import Term, rt


class SplitCallee:
    """A copy of one callee of an op, and its backward pass.

    Call `differentiate` first. Then a `save_*` function finishes the primal copy and makes the op
    call it, and `emit_backward` inlines the backward pass into the caller's.
    """

    def __init__(self, analysis: ActivityAnalysis, op: Op, name: str) -> None:
        self._analysis, self._op, self._name = analysis, op, name
        self.primal_emitter, self.params, self.returns = copy_function(
            analysis.trace, analysis.function(name)
        )
        self.outputs = output_values(self.returns, self.params)
        # The backward pass: its parameters, ops and results, and the primals that it reads.
        self.cotangent_params: list[Value] = []
        self._backward_ops: Sequence[Op] = ()
        self._backward_results: list[Value | None] = []
        self._captures: dict[Value, Value] = {}

    def differentiate(
        self,
        backpropagate: Backpropagate,
        active_inputs: Sequence[Endpoint],
        seeded_nodes: Sequence[Node],
        wanted_inputs: Sequence[Endpoint],
        instantiate_zeros: bool = True,
    ) -> None:
        """Build a backward pass from the cotangents of `seeded_nodes` to those of `wanted_inputs`.

        An input that gets no cotangent has zeros if `instantiate_zeros`, and otherwise None.
        """
        primal_scope, backward = self.primal_emitter.scope, self.primal_emitter.inner()
        cotangents = Cotangents(self._analysis, primal_scope, backward.scope)
        seeds = [cotangents.emitter.parameter(cotangent_type(node)) for node in seeded_nodes]
        for node, seed in zip(seeded_nodes, seeds, strict=True):
            cotangents.add(node, seed)
        sources = [node_at(endpoint, self.params) for endpoint in active_inputs]
        with self._analysis.differentiating(self._name, self._op):
            backpropagate(cotangents, list(primal_scope.builder.ops), sources)

        self.cotangent_params = backward.values(seeds)
        results: list[Value | None] = []
        for endpoint in wanted_inputs:
            node = node_at(endpoint, self.params)
            has_result = instantiate_zeros or cotangents.has(node)
            results.append(backward.value(cotangents.total(node)) if has_result else None)
        self._backward_results = results
        # Dead ops are dropped first, so that they cause no residuals.
        self._backward_ops = live_ops(backward.scope.builder.ops, filter(None, results))
        used = {*results, *(value for op in self._backward_ops for value in op.operands)}
        self._captures = {
            primal: param for primal, param in backward.scope.captures.items() if param in used
        }

    def residuals(self, available: Sequence[Value]) -> list[Value]:
        """The primals that the backward pass reads, except those `available` to the caller."""
        excluded = set(available)
        return [value for value in self._captures if value not in excluded]

    def finish_primal(self, extra_params: Sequence[Value], returns: Sequence[Value]) -> FunctionRef:
        """Add the primal copy to the trace, with these results and any extra parameters."""
        return self.primal_emitter.scope.finish(self._name, [*self.params, *extra_params], returns)

    def emit_backward(
        self,
        emitter: ScopeEmitter,
        seeds: Sequence[Term],
        fetch_primal: Callable[[Value], Term],
    ) -> list[Term | None]:
        """Inline the backward pass into `emitter`, and return the wanted inputs' cotangents.

        `seeds` are the cotangents of the seeded nodes. `fetch_primal` returns the caller's term
        for a residual or a parameter of the callee.
        """
        bindings = [*zip(self.cotangent_params, seeds, strict=True)]
        bindings += [(param, fetch_primal(primal)) for primal, param in self._captures.items()]
        value_map = {
            param: emitter.value(emitter.cast(emitter.adopt(term), param.type))
            for param, term in bindings
        }
        emitter.copy_ops(self._backward_ops, value_map)
        return [
            None if value is None else emitter.term(value_map[value])
            for value in self._backward_results
        ]


def save_as_results(
    caller: ScopeEmitter, op: Op, callee: SplitCallee, residuals: Sequence[Value]
) -> list[Term]:
    """Make a `call` return the residuals, or a `map_fn` a list of each. Return those results."""
    attribute = "body" if op.definition is control.MAP_FN else "callee"
    primal = callee.finish_primal([], [*callee.returns, *residuals])
    return caller.extend_op(op, op.operands, {attribute: primal})


def save_through_promises(
    caller: ScopeEmitter, op: Op, callee: SplitCallee, residuals: Sequence[Value]
) -> list[Term]:
    """Make an `async` op's stream send the residuals through promises. Return them, awaited."""
    emitter = callee.primal_emitter
    params = [emitter.parameter(types.PROMISE) for _ in residuals]
    for promise, residual in zip(params, residuals, strict=True):
        emitter.add(control.SET_PROMISE, [promise, emitter.term(residual)])
    with caller.inserting_before(op):
        promises, futures = caller.allocate_futures(len(residuals))
    primal = callee.finish_primal(emitter.values(params), [])
    caller.extend_op(op, [*op.operands, *caller.values(promises)], {"callee": primal})
    return [
        caller.await_future(future, residual.type)
        for future, residual in zip(futures, residuals, strict=True)
    ]


def save_from_branches(
    caller: ScopeEmitter, op: Op, branches: Sequence[SplitCallee], residuals: Sequence[Value]
) -> list[Term]:
    """Make every branch return a list for each residual of any branch. Return those lists.

    All branches must have the same result types, so a branch returns an empty list for the
    residual of another. A `try_call` gains one more result: the index of the callee that succeeded.
    """
    primals = []
    for index, branch in enumerate(branches):
        emitter, branch_residuals = branch.primal_emitter, set(branch.residuals(branch.params))
        extra_results = [
            rt.list(emitter.term(value))
            if value in branch_residuals
            else _empty_list(emitter, value)
            for value in residuals
        ]
        if op.definition is control.TRY:
            extra_results.append(emitter.integer(index))
        primals.append(branch.finish_primal([], [*branch.returns, *emitter.values(extra_results)]))
    return caller.extend_op(op, op.operands, callee_attributes(op.definition, primals))


def save_in_loop_state(
    caller: ScopeEmitter, op: Op, body: SplitCallee, residuals: Sequence[Value]
) -> list[Term]:
    """Make each trip of a `while` append its residuals to lists. Return the final lists."""
    with caller.inserting_before(op):
        empty_lists = [_empty_list(caller, value) for value in residuals]
    emitter = body.primal_emitter
    *state, condition = body.returns
    params = [emitter.parameter(items.type) for items in empty_lists]
    appended = emitter.values(map(rt.list_append, params, map(emitter.term, residuals)))
    primal = body.finish_primal(emitter.values(params), [*state, *appended, condition])
    return caller.extend_op(op, [*op.operands, *caller.values(empty_lists)], {"body": primal})


def _empty_list(emitter: ScopeEmitter, item: Value) -> Term:
    """An empty list whose elements have the type of `item`."""
    return emitter.emit("mlrt.list", [], {"element": types.erase_dim_names(item.type)})
