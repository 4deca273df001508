"""Finds the nodes that some results of a graph need, looking into calls, branches and loops.

A saved function often returns far more than inference uses, such as every intermediate that a
gradient would want. Those must not be carried round loops, nor count as unsupported.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import attrs

from mlrt.frontends.saved_model import v1_control_flow
from mlrt.frontends.saved_model.graph import Endpoint, Graph, Library, NodeDef, sort_nodes
from mlrt.frontends.saved_model.registry import OPERATORS
from mlrt_ops.core.types import RuleError

Positions: TypeAlias = frozenset[int]
NOTHING: Positions = frozenset()
FIRST: Positions = frozenset([0])

CALLS = ("PartitionedCall", "StatefulPartitionedCall", "BatchFunction")
IFS = ("If", "StatelessIf")
CASES = ("Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
MAX_NESTING = 48  # The importer recurses, and must stay within Python's recursion limit.
_READS_FIRST_INPUT = ("Assert", "Print")  # Their other inputs are only printed.


@attrs.frozen
class Step:
    """A node to translate, with the positions of the outputs and inputs that are used."""

    node: NodeDef
    outputs: Positions
    inputs: Positions


@attrs.frozen(eq=False)
class Plan:
    """The steps that compute the `results` of a graph and have its effects, in order."""

    graph: Graph
    results: Positions
    steps: Sequence[Step]
    params: Positions  # Those that are used.
    has_effects: bool


class Pruner:
    """Makes plans, and remembers them. Raises `RuleError` for a graph that is malformed."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._plans: dict[tuple[Graph, Positions], Plan] = {}
        self._ordered: dict[Graph, tuple[Graph, list[NodeDef]]] = {}
        self._callers: list[Graph] = []

    def plan(self, graph: Graph, results: Iterable[int]) -> Plan:
        key = (graph, frozenset(results))
        if key not in self._plans:
            if graph in self._callers:
                raise RuleError(f"the functions have a cycle: {graph.name} calls itself")
            if len(self._callers) >= MAX_NESTING:
                raise RuleError(f"functions are nested over {MAX_NESTING} deep")
            self._callers.append(graph)
            try:
                self._plans[key] = self._make_plan(*key)
            finally:
                self._callers.pop()
        return self._plans[key]

    def callee_plans(self, node: NodeDef, outputs: Positions) -> list[Plan]:
        """The plans of the functions that `node` runs, to give its `outputs`.

        Those of an If are for true and then for false. Those of a While are for its condition, and
        then for its body, whose results are all the carried values that the loop needs.
        """
        attributes = node.attributes
        if node.op in LOOPS:
            condition = self.plan(attributes["cond"], FIRST)
            body = self.plan(attributes["body"], outputs | condition.params)
            while not body.params <= body.results:
                body = self.plan(attributes["body"], body.results | body.params)
            return [condition, body]
        if node.op in IFS:
            return [self.plan(attributes[key], outputs) for key in ("then_branch", "else_branch")]
        if node.op in CASES:
            return [self.plan(branch, outputs) for branch in attributes["branches"]]
        return [self.plan(attributes["f"], outputs)] if node.op in CALLS else []

    def unsupported(self, plan: Plan) -> Counter[str]:
        """How many nodes of each operator with no translator `plan` and its callees have."""
        nodes: set[NodeDef] = set()
        pending, seen = [plan], {plan}
        while pending:
            for step in pending.pop().steps:
                nodes.add(step.node)
                callees = set(self.callee_plans(step.node, step.outputs)) - seen
                seen |= callees
                pending += callees
        return Counter(node.op for node in nodes if node.op not in OPERATORS)

    def _make_plan(self, original: Graph, results: Positions) -> Plan:
        if original not in self._ordered:
            structured = v1_control_flow.structure(original)
            self._ordered[original] = structured, sort_nodes(structured.nodes)
        graph, nodes = self._ordered[original]
        if not results <= frozenset(range(len(graph.results))):
            raise RuleError(f"{graph.name} has only {len(graph.results)} results")
        params = {tensor: position for position, tensor in enumerate(graph.params)}
        used_params: set[int] = set()
        used_outputs: defaultdict[str, set[int]] = defaultdict(set)
        steps, has_effects = [], False
        awaited = {*graph.targets, *(name for node in nodes for name in node.controls)}

        def use(tensors: Iterable[Endpoint]) -> None:
            for tensor in tensors:
                if tensor in params:
                    used_params.add(params[tensor])
                else:
                    used_outputs[tensor.node].add(tensor.output)

        use(graph.results[position] for position in results)
        for node in reversed(nodes):
            outputs = frozenset(used_outputs.get(node.name, ()))
            callees = self.callee_plans(node, outputs)
            node_has_effects = self._has_effects(node, node.name in awaited) or any(
                x.has_effects for x in callees
            )
            if outputs or node_has_effects:
                steps.append(Step(node, outputs, _used_inputs(node, outputs, callees)))
                use(node.inputs[position] for position in steps[-1].inputs)
                has_effects |= node_has_effects
        return Plan(graph, results, steps[::-1], frozenset(used_params), has_effects)

    def _has_effects(self, node: NodeDef, is_awaited: bool) -> bool:
        """Whether `node` itself has effects.

        An unknown operator may, if a control edge waits for it. So may one that takes a variable,
        even if the edge waits only for a user of its output.
        """
        if operator := OPERATORS.get(node.op):
            return operator.has_effects
        library = self._library
        return library.takes_state(node.op) or (is_awaited and not library.is_stateless(node.op))


def _used_inputs(node: NodeDef, outputs: Positions, callees: Sequence[Plan]) -> Positions:
    everything = frozenset(range(len(node.inputs)))
    if not callees:
        used = FIRST if node.op in _READS_FIRST_INPUT else everything
        return everything & (outputs if node.op == "IdentityN" else used)
    has_selector = node.op in (*IFS, *CASES)
    for callee in callees:
        if (count := len(callee.graph.params)) != len(node.inputs) - has_selector:
            raise RuleError(f"{callee.graph.name} takes {count} inputs, unlike {node.name!r}")
    if node.op in LOOPS:
        return everything & callees[1].results
    arguments = frozenset(position + has_selector for x in callees for position in x.params)
    return arguments | FIRST if has_selector else arguments
