"""Reverse mode: sweeps over ops from last to first, and applies the VJP of each active op."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlrt.autodiff.activity import ActivityAnalysis, Dependency, DependencyGraph
from mlrt.autodiff.call_like_ops import CALLS, LOOPS
from mlrt.autodiff.control_flow_vjp import call_vjp, loop_vjp
from mlrt.autodiff.cotangents import BackwardStep, Cotangents
from mlrt.autodiff.dependency_nodes import Node
from mlrt.autodiff.kernel_vjp import operand_cotangents
from mlrt.autodiff.no_gradient import check_no_flow_through_state, no_gradient_error
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.autodiff.stream_splitting import split_cyclic_streams
from mlrt.ir import control
from mlrt.ir.graph import Op, Value
from mlrt_ops.core.gradient_rule import CompositeVJP, Term, rt, xp
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import FUTURE, PROMISE
from mlrt_ops.gradients.term_helpers import zeros_like


def backpropagate(cotangents: Cotangents, ops: Sequence[Op], sources: Iterable[Node]) -> None:
    """Propagate the seeds in `cotangents` back through `ops`, to the cotangents of `sources`.

    One sweep is usually enough. But where streams wait for each other in turn, a future gets part
    of its cotangent after the sweep has passed the stream that sets it. VJPs are linear, so another
    sweep propagates just that part.
    """
    graph = split_cyclic_streams(cotangents.analysis, cotangents.primal_emitter, ops)
    masks = dict.fromkeys(sources, 1)
    # A source may be an op's output too. Its cotangent is then put back after the op consumes it.
    consumed: dict[Node, list[Term]] = {source: [] for source in masks}
    active_inputs = graph.propagate(masks)
    order = [op for op in reversed(list(graph.dependency_order())) if op in active_inputs]
    outputs = [
        (op, output)
        for op in order
        for output, _ in graph.dependencies[op]
        if isinstance(output, Value)
    ]
    # Without a true cycle, a path passes through each future at most once.
    max_sweeps = 1 + sum(output.type in (FUTURE, PROMISE) for _, output in outputs)
    for _ in range(max_sweeps):
        for op in order:
            for output, cotangent in _apply_vjp(cotangents, graph, op, active_inputs[op]).items():
                if output in consumed:
                    consumed[output].append(cotangent)
        unfinished = next((op for op, output in outputs if cotangents.has(output)), None)
        if unfinished is None:
            break
    if unfinished is not None:
        raise no_gradient_error(unfinished, "its streams may wait for each other in a circle")
    for source, contributions in consumed.items():
        for contribution in contributions:
            cotangents.add(source, contribution)


def _apply_vjp(
    cotangents: Cotangents, graph: DependencyGraph, op: Op, active_inputs: set[Node]
) -> dict[Node, Term]:
    """Pop the cotangents of the op's outputs, add to those of its inputs, and return the former."""
    dependencies = [
        dependency for dependency in graph.dependencies[op] if cotangents.has(dependency.output)
    ]
    if not dependencies:
        return {}
    cotangents.primal_emitter.location = cotangents.emitter.location = op.location
    output_cotangents = {output: cotangents.pop(output) for output, _ in dependencies}
    wanted = {node for _, inputs in dependencies for node in inputs if node in active_inputs}
    graph.check_not_encoded(wanted)
    if wanted:
        step = BackwardStep(op, cotangents, output_cotangents, active_inputs, wanted)
        if isinstance(op.definition, Kernel):
            _kernel_vjp(step)
        elif op.definition in LOOPS:
            loop_vjp(step, backpropagate)
        elif op.definition in CALLS:
            call_vjp(step, backpropagate)
        else:
            _forwarding_vjp(step, dependencies)
    return output_cotangents


def _kernel_vjp(step: BackwardStep) -> None:
    """Add a kernel's contributions to the cotangents of its wanted operands."""
    op, cotangents = step.op, step.cotangents
    positions = [index for index, value in enumerate(op.operands) if value in step.wanted_inputs]
    contributions = operand_cotangents(
        cotangents.emitter,
        op,
        positions,
        cotangents=list(map(step.cotangent_of, op.results)),
        results=list(map(cotangents.primal, op.results)),
        operands=list(map(cotangents.primal, op.operands)),
        expand_composite=expand_composite,
    )
    for position, contribution in zip(positions, contributions, strict=True):
        cotangents.add(op.operands[position], contribution)


def _forwarding_vjp(step: BackwardStep, dependencies: Sequence[Dependency]) -> None:
    """The VJP of a control op that passes values on unchanged, such as `await` or a read."""
    op, cotangents = step.op, step.cotangents
    check_no_flow_through_state(op, step.wanted_inputs)
    if op.definition is control.DEQUEUE_OR:
        # The default gets the cotangent only if the op did not take an item from the queue.
        default, (item, dequeued) = op.operands[0], op.results
        cotangent, zeros = step.cotangent_of(item), zeros_like(cotangents.primal(default))
        cotangents.add(default, rt.select(cotangents.primal(dequeued), zeros, cotangent))
        return
    for output, inputs in dependencies:
        for node in step.wanted_inputs.intersection(inputs):
            cotangents.add(node, step.cotangent_of(output))


def expand_composite(emitter: ScopeEmitter, composite: CompositeVJP) -> Term | None:
    """Emit the composite's function and its backward pass. Return the operand's cotangent."""
    scope = emitter.scope
    # A new value, so that other uses of the operand in the function count as constants.
    operand = xp.positive(composite.operand)
    start = len(scope.builder.ops)
    result = composite.function(operand)
    ops = scope.builder.ops[start:]

    cotangents = Cotangents(ActivityAnalysis(scope.trace), scope, scope)
    backward = cotangents.emitter
    source = backward.value(operand)
    backward.location = ops[0].location if ops else scope.location
    cotangents.add(backward.value(result), backward.adopt(composite.cotangent))
    backpropagate(cotangents, ops, [source])
    return emitter.adopt(cotangents.total(source)) if cotangents.has(source) else None
