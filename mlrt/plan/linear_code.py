"""Code in the form that lowering reads: one stream in program order, a node per fusion group."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Function, Module, Op, Value
from mlrt.passes.rejoin import original_order, rejoin
from mlrt.plan import fusion_groups
from mlrt.plan.growth import Appends, find_appends
from mlrt.plan.induction import Induction
from mlrt.plan.trip_counts import LoopCondition
from mlrt_ops.kernels.creation import CONST
from mlrt_ops.lowering.fusion_groups import Group, group_of
from mlrt_ops.lowering.views import View


@attrs.frozen(eq=False)
class Node:
    """One fusion group or control op of a `LinearCode`."""

    op: Op  # For a fusion group, its first.
    operands: Sequence[Value]
    results: Sequence[Value]
    group: Group | None  # None for a control op.


@attrs.frozen(eq=False)
class LinearCode:
    """The ops of a region or a function, as one sequence of nodes."""

    inputs: Sequence[Value]
    constants: dict[Value, View]
    nodes: Sequence[Node]
    outputs: Sequence[Value]


def linearize(
    ops: Sequence[Op],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    source: Callable[[Value], Value] = lambda value: value,
) -> LinearCode:
    """Return `ops` as linear code, with each valid fusion group as one node.

    `source` maps a value that came from another stream to the value in the unsplit function.
    """
    original_of = {
        attrs.evolve(op, operands=tuple(map(source, op.operands))): op
        for op in ops
        if op.definition is not CONST
    }
    outputs = list(map(source, outputs))
    use_counts = Counter(itertools.chain(outputs, *(op.operands for op in original_of)))
    constants = {v: View.of(v.constant) for v in use_counts if v.constant is not None}
    nodes = []
    for _, marked_ops in itertools.groupby(original_of, lambda op: op.group or op):
        marked = list(marked_ops)
        is_fused = len(marked) == 1 or fusion_groups.can_fuse(marked, use_counts)
        for group in [marked] if is_fused else [[op] for op in marked]:
            first = group[0]
            if fusion_groups.builtin_kernel(first) is None:
                nodes.append(Node(original_of[first], first.operands, first.results, None))
            else:
                operands, members = fusion_groups.as_members(group)
                results = group[-1].results
                nodes.append(Node(original_of[first], operands, results, group_of(members)))
    return LinearCode(inputs, constants, nodes, outputs)


class ModuleCode:
    """A module's functions with their streams undone, each worked out on first use.

    The rest of the planner and the cost model see through streams only by way of this class.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        # Whether `fit_memory` has planned when the module's tensors are freed.
        self.has_memory_budget = any(f.signature.scheduled for f in module.functions.values())
        self._linear: dict[str, LinearCode] = {}
        self._conditions: dict[str, LoopCondition | None] = {}
        self._inductions: dict[str, Induction] = {}

    @functools.cached_property
    def appends(self) -> Appends:
        """The concatenations that run in place. Spare capacity would break a memory budget."""
        return Appends(set(), set()) if self.has_memory_budget else find_appends(self.module)

    def program_order(self, function: Function) -> tuple[list[Op], Callable[[Value], Value]]:
        """Return the ops of `function` and its streams in their order before splitting.

        The second result maps an operand that came through a stream's parameter or a future to the
        value that was sent.
        """
        return original_order(self.module, function)

    def linear(self, name: str) -> LinearCode:
        """Return the function `name` and its streams as linear code."""
        if name not in self._linear:
            function = self.module.functions[name]
            ops, source = self.program_order(function)
            self._linear[name] = linearize(ops, function.params, function.returns, source)
        return self._linear[name]

    def loop_condition(self, body: str) -> LoopCondition | None:
        """Return the condition of the loop body `body`, or None if it cannot run by itself."""
        if body not in self._conditions:
            self._conditions[body] = LoopCondition.of(rejoin(self.module, body))
        return self._conditions[body]

    def induction(self, body: str) -> Induction:
        """Return the counters of the loop body `body`."""
        if body not in self._inductions:
            self._inductions[body] = Induction.of(rejoin(self.module, body))
        return self._inductions[body]

    def callees_of(self, ops: Sequence[Op]) -> list[Function]:
        """Return the functions that `ops` call, at any depth."""
        names = [name for op in ops for name in op.callees()]
        return self.module.bottom_up(names) if names else []

    def variable_ops(self, ops: Sequence[Op]) -> list[Op]:
        """Return the reads and writes of variables among `ops`, and in all that they call."""
        reachable = itertools.chain(ops, *(function.ops for function in self.callees_of(ops)))
        return [op for op in reachable if op.definition in (control.READ_VARIABLE, *control.WRITES)]
