"""The VJPs of calls, branches and loops.

Each one splits the op's callees (see `residuals`), makes the op save their residuals, and emits
their backward passes: inline for a call, in a branch for a branch, and in a loop for a loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mlrt.autodiff.call_like_ops import (
    active_loop_inputs,
    call_arguments,
    call_outputs,
    callee_attributes,
    callee_names,
    check_loop_takes_no_promise,
    input_endpoints,
)
from mlrt.autodiff.cotangents import Backpropagate, BackwardStep
from mlrt.autodiff.dependency_nodes import Endpoint, WrittenState, node_at
from mlrt.autodiff.loop_lowering import emit_while
from mlrt.autodiff.residuals import (
    SplitCallee,
    save_as_results,
    save_from_branches,
    save_in_loop_state,
    save_through_promises,
)
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.gradient_rule import Term, rt


def call_vjp(step: BackwardStep, backpropagate: Backpropagate) -> None:
    """Add the input cotangents of a `call`, `async`, `cond`, `case` or `try_call`."""
    op, outputs = step.op, call_outputs(step.op)
    seeded = [index for index, output in enumerate(outputs) if output in step.output_cotangents]
    seeds = [step.cotangent_of(outputs[index]) for index in seeded]
    active = input_endpoints(op, step.active_inputs)
    wanted = [
        endpoint
        for endpoint in input_endpoints(op, step.wanted_inputs)
        if not isinstance(endpoint, WrittenState)
    ]
    callees = [SplitCallee(step.cotangents.analysis, op, name) for name in callee_names(op)]
    is_branch = op.definition not in (control.CALL, control.ASYNC)
    for callee in callees:
        seeded_nodes = [callee.outputs[index] for index in seeded]
        # All backward branches must return the same values, so a branch cannot omit a zero.
        callee.differentiate(
            backpropagate, active, seeded_nodes, wanted, instantiate_zeros=is_branch
        )
    if is_branch:
        _add_to_inputs(step, wanted, _emit_backward_branches(step, callees, seeds))
    else:
        _add_to_inputs(step, wanted, _emit_backward_call(step, callees[0], seeds))


def _emit_backward_call(
    step: BackwardStep, callee: SplitCallee, seeds: Sequence[Term]
) -> list[Term | None]:
    """Make a `call` or `async` save its residuals, and inline its callee's backward pass."""
    residuals = callee.residuals(callee.params)
    save = save_as_results if step.op.definition is control.CALL else save_through_promises
    saved = save(step.cotangents.primal_emitter, step.op, callee, residuals)
    primals = dict(zip(residuals, saved, strict=True)) | _arguments_by_param(step, callee)
    return callee.emit_backward(step.cotangents.emitter, seeds, primals.__getitem__)


def _emit_backward_branches(
    step: BackwardStep, callees: Sequence[SplitCallee], seeds: Sequence[Term]
) -> list[Term]:
    """Emit a `cond` or `case` that runs the backward pass of whichever callee ran."""
    op, cotangents = step.op, step.cotangents
    residuals = [value for callee in callees for value in callee.residuals(callee.params)]
    saved = save_from_branches(cotangents.primal_emitter, op, callees, residuals)
    residual_lists = dict(zip(residuals, saved, strict=False))

    def emit_branch(callee: SplitCallee, branch: ScopeEmitter) -> list[Value]:
        arguments = _arguments_by_param(step, callee)

        def fetch_primal(value: Value) -> Term:
            if value in arguments:
                return arguments[value]
            return rt.list_get(branch.adopt(residual_lists[value]), branch.integer(0))

        results: list[Any] = callee.emit_backward(branch, seeds, fetch_primal)
        return branch.values(results)

    branches = [cotangents.emitter.inner() for _ in callees]
    returns = list(map(emit_branch, callees, branches))
    # All branches take the same parameters: every value that any of them has captured.
    captured = list(dict.fromkeys(value for branch in branches for value in branch.scope.captures))
    functions = [
        branch.scope.finish("backward", list(map(branch.scope.capture, captured)), values)
        for branch, values in zip(branches, returns, strict=True)
    ]
    selector = saved[-1] if op.definition is control.TRY else cotangents.primal(op.operands[0])
    definition = control.COND if op.definition is control.COND else control.CASE
    operands = [selector, *map(cotangents.emitter.term, captured)]
    return cotangents.emitter.add(definition, operands, callee_attributes(definition, functions))


def loop_vjp(step: BackwardStep, backpropagate: Backpropagate) -> None:
    """Add the input cotangents of a `while` or a `map_fn`, with a loop over the trips in reverse.

    The backward loop carries a cotangent for each active input that a seeded result depends on.
    """
    op, analysis = step.op, step.cotangents.analysis
    summary = analysis.call_summary(op)
    check_loop_takes_no_promise(op)
    active = active_loop_inputs(op, summary, step.active_inputs)
    seeded = [index for index, result in enumerate(op.results) if result in step.output_cotangents]
    needed = {endpoint for index in seeded for endpoint in summary[index]}
    carried = [
        endpoint
        for endpoint in active
        if endpoint in needed and not isinstance(endpoint, WrittenState)
    ]
    body = SplitCallee(analysis, op, op.attributes["body"].name)
    if op.definition is control.MAP_FN:
        results = _map_vjp(step, backpropagate, body, active, carried, seeded)
    else:
        results = _while_vjp(step, backpropagate, body, active, carried)
    _add_to_inputs(step, carried, results)


def _map_vjp(
    step: BackwardStep,
    backpropagate: Backpropagate,
    body: SplitCallee,
    active: Sequence[Endpoint],
    carried: Sequence[Endpoint],
    seeded: Sequence[int],
) -> list[Term]:
    """Emit the backward loop of a map. Every trip adds to running totals for the `carried` inputs.

    `seeded` has the positions of the results that have cotangents, which are lists of rows.
    """
    op, cotangents = step.op, step.cotangents
    row_cotangents = [step.cotangent_of(op.results[index]) for index in seeded]
    arguments = call_arguments(op)
    initial = [cotangents.pop(node_at(endpoint, arguments)) for endpoint in carried]
    seeded_nodes = [node_at(endpoint, body.params) for endpoint in carried]
    seeded_nodes += [body.returns[index] for index in seeded]
    body.differentiate(backpropagate, active, seeded_nodes, carried)
    residuals = _loop_residuals(body, invariants=body.params)
    saved = save_as_results(cotangents.primal_emitter, op, body, residuals)
    residual_lists = dict(zip(residuals, saved, strict=True))
    return _emit_backward_loop(step, body, residual_lists, initial, row_cotangents)


def _while_vjp(
    step: BackwardStep,
    backpropagate: Backpropagate,
    body: SplitCallee,
    active: Sequence[Endpoint],
    carried: Sequence[Endpoint],
) -> list[Term]:
    """Emit the backward loop of a `while`.

    Each trip maps the cotangents of the body's results to those of its parameters. For a variable
    that the body reads, the loop carries a running total.
    """
    op, cotangents = step.op, step.cotangents
    initial = [
        step.cotangent_of(op.results[endpoint])
        if isinstance(endpoint, int)
        else cotangents.pop(endpoint)
        for endpoint in carried
    ]
    seeded_nodes = [node_at(endpoint, body.returns) for endpoint in carried]
    body.differentiate(backpropagate, active, seeded_nodes, carried)
    invariants = [
        param for param, result in zip(body.params, body.returns, strict=False) if param is result
    ]
    residuals = _loop_residuals(body, invariants)
    saved = save_in_loop_state(cotangents.primal_emitter, op, body, residuals)
    residual_lists = dict(zip(residuals, saved, strict=True))
    return _emit_backward_loop(step, body, residual_lists, initial, row_cotangents=[])


def _loop_residuals(body: SplitCallee, invariants: Sequence[Value]) -> list[Value]:
    """The values to save in each trip. There is at least one, whose list gives the trip count."""
    emitter = body.primal_emitter
    return body.residuals(invariants) or [emitter.value(emitter.integer(0))]


def _emit_backward_loop(
    step: BackwardStep,
    body: SplitCallee,
    residual_lists: Mapping[Value, Term],
    initial: Sequence[Term],
    row_cotangents: Sequence[Term],
) -> list[Term]:
    """Emit a `while` that runs the body's backward pass for each trip, from last to first.

    `initial` has the carried cotangents before the first backward trip, and the result has them
    after the last. `row_cotangents` are lists that hold a further seed for each trip.
    """
    emitter, arguments = step.cotangents.emitter, _arguments_by_param(step, body)
    loop = emitter.inner()
    remaining = loop.parameter(control.INDEX)
    carried = [
        loop.parameter(types.erase_dim_names(param.type))
        for param in body.cotangent_params[: len(initial)]
    ]
    index = remaining - 1

    def fetch_primal(value: Value) -> Term:
        if value in residual_lists:
            return rt.list_get(loop.adopt(residual_lists[value]), index)
        is_map_index = step.op.definition is control.MAP_FN and value is body.params[0]
        return index if is_map_index else arguments[value]

    seeds = [*carried, *(rt.list_get(loop.adopt(rows), index) for rows in row_cotangents)]
    next_carried: list[Any] = body.emit_backward(loop, seeds, fetch_primal)
    returns = [index, *next_carried, index > 0]
    first_list = emitter.adopt(next(iter(residual_lists.values())))
    trip_count = rt.list_length(first_list).astype(dtypes.I64)
    start = [trip_count, *initial, trip_count > 0]
    return emit_while(emitter, loop, "backward", start, [remaining, *carried], returns)[1:]


def _arguments_by_param(step: BackwardStep, callee: SplitCallee) -> dict[Value, Term]:
    """The op's original arguments, without those that it has gained in order to save residuals."""
    arguments = call_arguments(step.op)[: len(callee.params)]
    return dict(zip(callee.params, map(step.cotangents.primal, arguments), strict=True))


def _add_to_inputs(
    step: BackwardStep, inputs: Sequence[Endpoint], contributions: Sequence[Term | None]
) -> None:
    """Add each contribution to the cotangent of the matching input of the step's op."""
    arguments = call_arguments(step.op)
    for endpoint, contribution in zip(inputs, contributions, strict=True):
        step.cotangents.add(node_at(endpoint, arguments), contribution)
