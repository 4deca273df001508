"""Activity analysis: which values depend on which, through kernels, calls, futures and state.

A `DependencyGraph` describes one sequence of ops. `ActivityAnalysis` summarises the functions that
those ops call.

Only values that may hold floats are tracked, with one exception. *Encoded floats* are integers or
text that still carry the information of floats, such as quantized weights or a float's bits.
Treating them as constants would silently give a zero gradient, so they are tracked in order to
raise an error.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mlrt.autodiff.call_like_ops import (
    CALLS,
    LOOPS,
    call_arguments,
    call_outputs,
    future_of,
    output_values,
)
from mlrt.autodiff.dependency_nodes import (
    Endpoint,
    Node,
    Summary,
    WrittenState,
    may_hold_floats,
    node_at,
)
from mlrt.autodiff.loop_lowering import lower_function, unbatch_calls
from mlrt.autodiff.no_gradient import NO_CUSTOM_RULE, no_gradient_error
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Function, Op, Value
from mlrt.tracing.scope import Trace
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.gradient_rule import NotDifferentiable, ZeroGradient
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import FUTURE, PROMISE, is_inexact

_SETS_PROMISE = (control.SET_PROMISE, control.PROMISE_FUTURE)
_FORWARDS_OPERANDS = (control.AWAIT, control.AWAIT_ALL, control.CAST)
_READS_STATE = (control.READ_VARIABLE, control.DEQUEUE, control.DEQUEUE_OR)
_WRITES_STATE = (*control.WRITES, control.ENQUEUE)
_MOVES_NO_DATA = (
    control.ALLOCATE,
    control.AWAIT_HANDLE,
    control.AWAIT_ALL_HANDLE,
    control.CLOSE_QUEUE,
    control.EMIT,  # Its item leaves the program, and nothing reads it back.
    control.ALLOCATE_CONTROL,
    control.PROMISE_CONTROL,
    control.AWAIT_CONTROL,
    control.AWAIT_ALL_CONTROL,
)


class Dependency(NamedTuple):
    """One output of an op, and the op's inputs that the output depends on."""

    output: Node
    inputs: Sequence[Node]


class ActivityAnalysis:
    """Caches the lowered form and the dependency summary of each function of a trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        # Maps each function that outputs encoded floats, and each variable or queue that stores
        # some, to the op that encoded them.
        self.encoders: dict[str | WrittenState, Op] = {}
        self._functions: dict[str, Function] = {}
        self._summaries: dict[str, Summary | None] = {}  # None while it is being computed.
        self._being_differentiated: set[str] = set()

    def function(self, name: str) -> Function:
        """The function of this name, with its pipelined loops lowered."""
        if name not in self._functions:
            self._functions[name] = lower_function(self.trace, self.trace.functions[name])
        return self._functions[name]

    @contextlib.contextmanager
    def differentiating(self, name: str, caller: Op) -> Iterator[None]:
        """Mark a function as being differentiated, so that recursion raises an error."""
        if name in self._being_differentiated:
            raise no_gradient_error(caller, f"@{name} calls itself; write it as a loop")
        self._being_differentiated.add(name)
        try:
            yield
        finally:
            self._being_differentiated.remove(name)

    def call_summary(self, op: Op) -> Summary:
        """The summary of a call, a branch or a loop, over all its callees and trip counts."""
        merged: Summary = {}
        for name in op.callees():
            for output, inputs in self._function_summary(name).items():
                merged.setdefault(output, set()).update(inputs)
        if op.definition is control.WHILE:
            # After zero trips, each result is its initial value.
            for index in range(len(op.results)):
                merged.setdefault(index, set()).add(index)
            merged.pop(len(op.results), None)  # The body's condition is no output of the loop.
        if op.definition in LOOPS:
            _close_over_trips(merged, results_are_carried=op.definition is control.WHILE)
        return merged

    def _function_summary(self, name: str) -> Summary:
        """Return, and cache, the inputs that each output of the named function depends on."""
        if name in self._summaries:
            cached = self._summaries[name]
            return self._recursive_summary(name) if cached is None else cached
        self._summaries[name] = None
        function = self.function(name)
        graph = DependencyGraph(self, function.ops)
        inputs: list[Endpoint] = [*range(len(function.params)), *graph.state_nodes()]
        input_nodes = [node_at(endpoint, function.params) for endpoint in inputs]
        masks = {node: 1 << bit for bit, node in enumerate(input_nodes)}
        graph.propagate(masks)
        outputs: dict[Endpoint, Node] = {
            node: node for node in input_nodes if isinstance(node, WrittenState)
        }
        outputs.update(enumerate(output_values(function.returns, function.params)))
        summary: Summary = {}
        for endpoint, node in outputs.items():
            summary[endpoint] = {inputs[bit] for bit in _set_bits(masks.get(node, 0))}
            if isinstance(node, Value) and node in graph.encoders:
                self.encoders[name] = graph.encoders[node]
        self._summaries[name] = summary
        return summary

    def _recursive_summary(self, name: str) -> Summary:
        """The summary for a recursive call: every output depends on every parameter."""
        function = self.trace.functions[name]
        num_outputs = len(output_values(function.returns, function.params))
        return {output: set(range(len(function.params))) for output in range(num_outputs)}


def _set_bits(mask: int) -> Iterator[int]:
    """The positions of the bits that are 1, lowest first."""
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _close_over_trips(summary: Summary, results_are_carried: bool) -> None:
    """Extend the summary of one trip, in place, to any number of trips.

    This is a transitive closure: the state that one trip writes is an input of the next, and so
    are the trip's results if `results_are_carried`.
    """
    for inputs in summary.values():
        pending = list(inputs)
        while pending:
            endpoint = pending.pop()
            if results_are_carried or not isinstance(endpoint, int):
                new_inputs = summary.get(endpoint, set()) - inputs
                inputs |= new_inputs
                pending += new_inputs


def _can_encode_floats(value: Value) -> bool:
    """Whether `value` holds integers or text."""
    dtype = types.dtype_of(types.innermost_type(value.type))
    return dtype is not None and not is_inexact(value.type) and dtype != dtypes.BOOL


def _encoding_reason(op: Op) -> str | None:
    """Return why a kernel's integer or text results are encoded floats, or None if not."""
    assert isinstance(op.definition, Kernel)
    if isinstance(rule := op.definition.gradient, NotDifferentiable):
        return rule.reason
    if not op.definition.builtin:
        return NO_CUSTOM_RULE if rule is None else None
    is_text = any(types.dtype_of(value.type) == dtypes.STRING for value in op.results)
    return "it writes floats as text" if is_text else None


class DependencyGraph:
    """The dependencies of each op in a sequence.

    Building the graph also turns the ops' batched calls into plain calls, in place.
    """

    def __init__(self, analysis: ActivityAnalysis, ops: Sequence[Op]) -> None:
        self._analysis = analysis
        unbatch_calls(analysis.trace, ops)
        self.encoders: dict[Value, Op] = {}  # From encoded floats to the op that encoded them.
        self.dependencies = {op: self._op_dependencies(op) for op in ops}
        self.is_concurrent = any(op.definition in (control.ASYNC, control.ALLOCATE) for op in ops)

    def state_nodes(self) -> list[Cell | WrittenState]:
        """The variables and the written state that the ops use, in order of first use."""
        nodes: dict[Cell | WrittenState, None] = {}
        for dependencies in self.dependencies.values():
            for output, inputs in dependencies:
                nodes.update((n, None) for n in (output, *inputs) if not isinstance(n, Value))
        return list(nodes)

    def producers(self) -> dict[Node, Op]:
        """Map each output node to the last op that has it as an output."""
        return {
            output: op
            for op, dependencies in self.dependencies.items()
            for output, _ in dependencies
        }

    def propagate(self, masks: dict[Node, int]) -> dict[Op, set[Node]]:
        """OR each node's bit mask into the nodes that depend on it, updating `masks` in place.

        Returns the active inputs of each op that has any: those whose mask is nonzero by the time
        the op runs. State that is written only after the op is not among them.
        """
        active_inputs: dict[Op, set[Node]] = {}
        changed = True
        while changed:
            changed = False
            for op, dependencies in self.dependencies.items():
                active = {node for _, inputs in dependencies for node in inputs if masks.get(node)}
                if not active:
                    continue
                active_inputs[op] = active
                for output, inputs in dependencies:
                    mask = old_mask = masks.get(output, 0)
                    for node in inputs:
                        mask |= masks.get(node, 0)
                    masks[output] = mask
                    # Streams do not run in program order, so one pass may not be enough.
                    changed |= self.is_concurrent and mask != old_mask
        return active_inputs

    def needed_for(self, targets: Iterable[Node]) -> set[Node]:
        """The targets, and all the nodes that they depend on."""
        needed, previous_count = set(targets), -1
        while len(needed) != previous_count:
            previous_count = len(needed)
            for dependencies in reversed(self.dependencies.values()):
                needed.update(*(inputs for output, inputs in dependencies if output in needed))
        return needed

    def check_not_encoded(self, nodes: Iterable[Node]) -> None:
        """Raise, at the op that encoded them, if any of `nodes` holds encoded floats."""
        for node in nodes:
            if isinstance(node, Value) and (encoder := self.encoders.get(node)):
                raise no_gradient_error(encoder, str(_encoding_reason(encoder)))

    def dependency_order(self) -> Iterable[Op]:
        """The ops in program order, except that an op that sets a promise precedes its waiters."""
        if not self.is_concurrent:
            return self.dependencies
        producers = {node: op for node, op in self.producers().items() if isinstance(node, Value)}
        # Depth-first postorder. Each entry is an op, and the ops that must still be put before it.
        stack: list[tuple[Op | None, Iterator[Op]]] = [(None, iter(self.dependencies))]
        order: list[Op] = []
        visited: set[Op] = set()
        while stack:
            _, predecessors = stack[-1]
            op = next((op for op in predecessors if op not in visited), None)
            if op is not None:
                visited.add(op)
                nodes = [node for _, inputs in self.dependencies[op] for node in inputs]
                stack.append((op, (producers[node] for node in nodes if node in producers)))
                continue
            finished, _ = stack.pop()
            if finished is not None:
                order.append(finished)
        return order

    def _is_tracked(self, node: Node) -> bool:
        return not isinstance(node, Value) or may_hold_floats(node) or node in self.encoders

    def _tracked(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if may_hold_floats(value) or value in self.encoders]

    def _mark_encoded(self, values: Iterable[Value], encoder: Op) -> None:
        self.encoders.update((value, encoder) for value in values if _can_encode_floats(value))

    def _op_dependencies(self, op: Op) -> list[Dependency]:
        """Return the tracked inputs of each of the op's outputs, and mark any encoded floats."""
        if isinstance(op.definition, Kernel):
            return self._kernel_dependencies(op, op.definition)
        inputs_by_output = dict(self._control_dependencies(op))
        self._add_encoded_dependencies(op, inputs_by_output)
        return [Dependency(output, inputs) for output, inputs in inputs_by_output.items()]

    def _kernel_dependencies(self, op: Op, kernel: Kernel) -> list[Dependency]:
        if isinstance(kernel.gradient, ZeroGradient) or not kernel.reads_data:
            return []
        inputs = self._tracked(op.operands)
        if not inputs:
            return []
        encoder = next((self.encoders[value] for value in inputs if value in self.encoders), None)
        if encoder or _encoding_reason(op):
            self._mark_encoded(op.results, encoder or op)
        return [Dependency(result, inputs) for result in self._tracked(op.results)]

    def _control_dependencies(self, op: Op) -> list[Dependency]:
        definition = op.definition
        if definition in _SETS_PROMISE:
            return [Dependency(future_of(op.operands[0]), self._tracked(op.operands))]
        if definition in _FORWARDS_OPERANDS:
            return [
                Dependency(result, [operand])
                for result, operand in zip(op.results, op.operands, strict=True)
                if may_hold_floats(result)
            ]
        if definition in (*_READS_STATE, *_WRITES_STATE):
            return self._state_dependencies(op)
        if definition in (*CALLS, *LOOPS):
            return self._call_dependencies(op)
        if definition in _MOVES_NO_DATA:
            return []
        raise no_gradient_error(op, "what flows through it is not known")

    def _state_dependencies(self, op: Op) -> list[Dependency]:
        """The dependencies of an op that reads or writes a variable or a queue."""
        location = op.attributes.get("variable", op.attributes.get("queue"))
        written, state_encoders = WrittenState(location), self._analysis.encoders
        operands = self._tracked(op.operands)
        for operand in operands:
            if operand in self.encoders:
                state_encoders[written] = self.encoders[operand]
        if written in state_encoders:
            self._mark_encoded(op.results, state_encoders[written])
        inputs: list[Node] = [*operands, written]
        if isinstance(location, Cell):
            inputs.append(location)
        outputs: list[Node] = [*self._tracked(op.results)]
        if op.definition in _WRITES_STATE:
            outputs.append(written)
        return [Dependency(output, inputs) for output in outputs]

    def _call_dependencies(self, op: Op) -> list[Dependency]:
        """Translate the summary of a call, a branch or a loop into the caller's nodes."""
        if any(value.type == PROMISE for value in op.results):
            raise no_gradient_error(op, "its function returns a promise")
        arguments, outputs = call_arguments(op), call_outputs(op)
        dependencies = []
        for output, endpoints in self._analysis.call_summary(op).items():
            nodes = (node_at(endpoint, arguments) for endpoint in endpoints)
            inputs = list(filter(self._is_tracked, nodes))
            if not isinstance(output, int):
                dependencies.append(Dependency(output, inputs))
            elif inputs and (outputs[output].type == PROMISE or may_hold_floats(outputs[output])):
                dependencies.append(Dependency(outputs[output], inputs))
        return dependencies

    def _add_encoded_dependencies(
        self, op: Op, inputs_by_output: dict[Node, Sequence[Node]]
    ) -> None:
        """Track encoded floats through a control op that takes some, or whose callee makes some.

        This is conservative. Summaries do not say which outputs hold the encoded floats, so every
        output that could is assumed to.
        """
        encoded_operands = [value for value in op.operands if value in self.encoders]
        callee_encoder = next(filter(None, map(self._analysis.encoders.get, op.callees())), None)
        if callee_encoder is not None:
            encoder = callee_encoder
            extra_inputs = [*encoded_operands, *filter(may_hold_floats, op.operands)]
        elif encoded_operands:
            encoder, extra_inputs = self.encoders[encoded_operands[0]], encoded_operands
        else:
            return
        # Whether encoded floats may travel through a future or a promise among the outputs.
        may_send = callee_encoder is not None or not any(op.callees())
        for output in output_values(op.results, op.operands):
            if (may_send and output.type in (FUTURE, PROMISE)) or _can_encode_floats(output):
                self.encoders[output] = encoder
            if self._is_tracked(output):
                inputs_by_output[output] = [*inputs_by_output.get(output, ()), *extra_inputs]
