"""Forward mode: follows each active op with the ops that compute the tangents of its results.

A callee takes and returns tangents beside its primals. A promise and its future get a *tangent
promise* and a *tangent future*, through which the tangent travels. So forward mode needs no
residuals, however long a loop runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.autodiff.activity import ActivityAnalysis, Dependency, DependencyGraph
from mlrt.autodiff.call_like_ops import (
    CALLS,
    LOOPS,
    active_loop_inputs,
    call_arguments,
    call_outputs,
    callee_attributes,
    callee_names,
    check_loop_takes_no_promise,
    future_of,
    input_endpoints,
)
from mlrt.autodiff.cotangents import Cotangents
from mlrt.autodiff.dependency_nodes import Endpoint, Node, WrittenState, cotangent_type, node_at
from mlrt.autodiff.kernel_vjp import operand_cotangents
from mlrt.autodiff.loop_lowering import copy_function
from mlrt.autodiff.no_gradient import check_no_flow_through_state
from mlrt.autodiff.reverse_mode import backpropagate, expand_composite
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.gradient_rule import LinearRule, Term, rt
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import FUTURE, PROMISE, Type


class ForwardSweep:
    """Computes tangents in one scope.

    `tangents` starts with those of the sources, and the sweep adds the rest to it.
    """

    def __init__(
        self, analysis: ActivityAnalysis, emitter: ScopeEmitter, tangents: dict[Node, Term]
    ) -> None:
        self._analysis, self._emitter, self._tangents = analysis, emitter, tangents

    def tangent(self, node: Node) -> Term:
        """The node's tangent. A value that has none gets zeros, or a future of zeros."""
        if not isinstance(node, Value) or node in self._tangents:
            return self._tangents[node]
        primal = self._emitter.term(node)
        if node.type != FUTURE:
            return rt.zeros_like(primal)
        (awaited,) = self._emitter.add(control.AWAIT, [primal])
        return self._emitter.ready_futures([rt.zeros_like(awaited)])[0]

    def run(
        self, ops: Sequence[Op], targets: Sequence[Node], active_state: Sequence[WrittenState] = ()
    ) -> None:
        """Interleave tangent ops with `ops`, which must be the last ops of the scope.

        Only the values that `targets` depend on get tangents. `active_state` is the state to which
        a caller has written active values.
        """
        graph = DependencyGraph(self._analysis, ops)
        sources = [node for node in self._tangents if not _is_promise(node)]
        masks: dict[Node, int] = dict.fromkeys([*sources, *active_state], 1)
        active_inputs, needed = graph.propagate(masks), graph.needed_for(targets)
        needs_tangent = {node for node in needed if masks.get(node)}
        # The ops are removed here, and put back one by one among their tangent ops.
        scope_ops = self._emitter.scope.builder.ops
        del scope_ops[len(scope_ops) - len(ops) :]
        earlier_promises = [
            value
            for op in ops
            for value in op.operands
            if value.type == PROMISE and value.op is not None and value.op not in graph.dependencies
        ]
        self._allocate_tangent_futures(earlier_promises, needs_tangent)
        for op in ops:
            self._emitter.location = op.location
            self._apply_jvp(graph, op, active_inputs.get(op, set()), needed)
            if op.definition is control.ALLOCATE:
                self._allocate_tangent_futures(op.results[: len(op.results) // 2], needs_tangent)

    def _apply_jvp(
        self, graph: DependencyGraph, op: Op, active_inputs: set[Node], needed: set[Node]
    ) -> None:
        """Put `op` back in the scope, with whatever computes the tangents of its needed outputs."""
        dependencies = [
            dependency for dependency in graph.dependencies[op] if dependency.output in needed
        ]
        # The active inputs that a needed output depends on.
        wanted = {node for _, inputs in dependencies for node in inputs if node in active_inputs}
        graph.check_not_encoded(wanted)
        # A tangent promise must be set even if the tangent is zero, or its future would hang.
        takes_tangent_promise = any(map(self._has_tangent_promise, op.operands))
        if op.definition in (*CALLS, *LOOPS) and (wanted or takes_tangent_promise):
            self._call_jvp(op, active_inputs, wanted, needed)
            return
        self._emitter.scope.builder.ops.append(op)
        if takes_tangent_promise:
            self._emitter.add(op.definition, map(self.tangent, op.operands))
        elif wanted and isinstance(op.definition, Kernel):
            graph.check_not_encoded(output for output, _ in dependencies)
            self._kernel_jvp(op, op.definition, wanted)
        elif wanted:
            self._forwarding_jvp(op, dependencies, wanted)

    def _has_tangent_promise(self, value: Value) -> bool:
        return value.type == PROMISE and value in self._tangents

    def _allocate_tangent_futures(
        self, promises: Sequence[Value], needs_tangent: set[Node]
    ) -> None:
        """Allocate a tangent promise and future for each promise whose future needs a tangent."""
        for promise in promises:
            if (future := future_of(promise)) in needs_tangent:
                (tangent_promise,), (tangent_future,) = self._emitter.allocate_futures(1)
                self._tangents[promise], self._tangents[future] = tangent_promise, tangent_future

    def _set_tangent(self, value: Value, tangent: Term) -> None:
        self._tangents[value] = self._emitter.conform(tangent, value.type)

    def _kernel_jvp(self, op: Op, kernel: Kernel, wanted: set[Node]) -> None:
        """Emit the tangents of a kernel's results, from those of its `wanted` operands."""
        positions = [
            index
            for index, value in enumerate(op.operands)
            if value in wanted and value in self._tangents
        ]
        if not positions:
            return
        if not isinstance(kernel.gradient, LinearRule):
            self._transpose_vjp(op, positions)
            return
        # The JVP of a linear kernel is the kernel itself, applied to the tangents.
        linear_positions = kernel.gradient.linear_operands or range(len(op.operands))
        operands = [
            self.tangent(value) if index in linear_positions else self._emitter.term(value)
            for index, value in enumerate(op.operands)
        ]
        self._set_tangent(op.results[0], *self._emitter.add(kernel, operands, op.attributes))

    def _transpose_vjp(self, op: Op, positions: Sequence[int]) -> None:
        """Compute a kernel's JVP, by its operands at `positions`, as the transpose of its VJP.

        The VJP is emitted on placeholder cotangents. It is linear in them, so backpropagating the
        operands' tangents through it gives the results' tangents, whatever the placeholders hold.
        """
        emitter = self._emitter
        results = list(map(emitter.term, op.results))
        operands = list(map(emitter.term, op.operands))
        placeholders = [rt.zeros_like(result) for result in results]
        scope_ops = emitter.scope.builder.ops
        start = len(scope_ops)

        vjp = self._new_cotangents(op)
        contributions = operand_cotangents(
            emitter, op, positions, placeholders, results, operands, expand_composite
        )
        for position, contribution in zip(positions, contributions, strict=True):
            vjp.add(op.operands[position], contribution)
        inputs = list(filter(vjp.has, dict.fromkeys(op.operands[index] for index in positions)))
        vjp_results = emitter.values(map(vjp.total, inputs))
        vjp_ops = scope_ops[start:]

        transpose = self._new_cotangents(op)
        for value, vjp_result in zip(inputs, vjp_results, strict=True):
            transpose.add(vjp_result, self._tangents[value])
        sources = emitter.values(placeholders)
        backpropagate(transpose, vjp_ops, sources)
        for result, source in zip(op.results, sources, strict=True):
            if transpose.has(source):
                self._set_tangent(result, emitter.adopt(transpose.total(source)))

    def _new_cotangents(self, op: Op) -> Cotangents:
        cotangents = Cotangents(self._analysis, self._emitter.scope, self._emitter.scope)
        cotangents.emitter.location = op.location
        return cotangents

    def _forwarding_jvp(
        self, op: Op, dependencies: Sequence[Dependency], wanted: set[Node]
    ) -> None:
        """The JVP of a control op that passes values on unchanged, such as `await` or a read."""
        emitter = self._emitter
        if not op.results:
            return
        check_no_flow_through_state(op, wanted)
        for output, inputs in dependencies:
            for node in wanted.intersection(inputs).intersection(self._tangents):
                assert isinstance(output, Value)
                tangent = self._tangents[node]
                if op.definition in (control.AWAIT, control.AWAIT_ALL):
                    tangent = emitter.await_future(tangent, output.type)
                elif op.definition is control.DEQUEUE_OR:
                    # The default's tangent applies only if no item was taken from the queue.
                    zeros = rt.zeros_like(emitter.term(output))
                    tangent = rt.select(emitter.term(op.results[1]), zeros, tangent)
                self._set_tangent(output, tangent)

    def _call_jvp(
        self, op: Op, active_inputs: set[Node], wanted: set[Node], needed: set[Node]
    ) -> None:
        """Give a call, a branch or a loop callees that take and return tangents, and append it."""
        arguments, outputs = call_arguments(op), call_outputs(op)
        summary = self._analysis.call_summary(op)
        if op.definition in LOOPS:
            active = active_loop_inputs(op, summary, active_inputs)
        else:
            active = input_endpoints(op, active_inputs)
        active_state = [endpoint for endpoint in active if isinstance(endpoint, WrittenState)]
        num_results = len(outputs) - sum(map(_is_promise, arguments))
        tangent_outputs: list[Endpoint] = [
            index
            for index in range(num_results)
            if outputs[index] in needed and not summary[index].isdisjoint(active)
        ]
        if op.definition is control.WHILE:
            # The tangents join the loop's state, so the body returns the same ones that it takes.
            check_loop_takes_no_promise(op)
            used = set().union(*(summary[index] for index in tangent_outputs)) - set(active_state)
            tangent_inputs = tangent_outputs = [endpoint for endpoint in active if endpoint in used]
        else:
            promises = {value for value in arguments if self._has_tangent_promise(value)}
            tangent_inputs = input_endpoints(op, wanted.intersection(self._tangents) | promises)
        self._extend_call(op, tangent_inputs, tangent_outputs, active_state)

    def _extend_call(
        self,
        op: Op,
        tangent_inputs: Sequence[Endpoint],
        tangent_outputs: Sequence[Endpoint],
        active_state: Sequence[WrittenState],
    ) -> None:
        """Append `op`, changed to take and return the tangents of these endpoints."""
        emitter, arguments, outputs = self._emitter, call_arguments(op), call_outputs(op)
        tangents = [self.tangent(node_at(endpoint, arguments)) for endpoint in tangent_inputs]
        callees = [
            self._callee_jvp(op, name, tangent_inputs, tangent_outputs, active_state)
            for name in callee_names(op)
        ]
        operands = [*op.operands, *emitter.values(tangents)]
        new_results = emitter.extend_op(op, operands, callee_attributes(op.definition, callees))
        emitter.scope.builder.ops.append(op)
        for endpoint, tangent in zip(tangent_outputs, new_results, strict=True):
            if isinstance(endpoint, int):
                self._set_tangent(outputs[endpoint], tangent)

    def _callee_jvp(
        self,
        op: Op,
        name: str,
        tangent_inputs: Sequence[Endpoint],
        tangent_outputs: Sequence[Endpoint],
        active_state: Sequence[WrittenState],
    ) -> FunctionRef:
        """Build a copy of a callee that also takes and returns the tangents of these endpoints."""
        analysis = self._analysis
        emitter, params, returns = copy_function(analysis.trace, analysis.function(name))
        sources = [node_at(endpoint, params) for endpoint in tangent_inputs]
        tangent_params = [emitter.parameter(_tangent_type(source)) for source in sources]
        sweep = ForwardSweep(analysis, emitter, dict(zip(sources, tangent_params, strict=True)))
        targets = [node_at(endpoint, returns) for endpoint in tangent_outputs]
        promises = filter(_is_promise, sources)
        with analysis.differentiating(name, op):
            sweep.run(list(emitter.scope.builder.ops), [*targets, *promises], active_state)
        tangents = emitter.values(map(sweep.tangent, targets))
        if op.definition is control.WHILE:  # The condition stays last.
            new_returns = [*returns[:-1], *tangents, returns[-1]]
        else:
            new_returns = [*returns, *tangents]
        return emitter.scope.finish(name, [*params, *emitter.values(tangent_params)], new_returns)


def _is_promise(node: Node) -> bool:
    return isinstance(node, Value) and node.type == PROMISE


def _tangent_type(node: Node) -> Type:
    """Return the type of the node's tangent, which for a promise or a future is the same type."""
    if isinstance(node, Value) and not types.is_data(node.type):
        return node.type
    return cotangent_type(node)
