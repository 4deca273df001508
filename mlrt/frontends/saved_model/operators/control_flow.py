"""Calls, branches and loops.

Calls are inlined. Resources are resolved at import, so only tensors and lists pass through the
emitted branches and loops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from mlrt.frontends.emitter import dtype, rank, static_values
from mlrt.frontends.saved_model import protos, pruning
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.graph import Endpoint, Graph
from mlrt.frontends.saved_model.operators.tensor_lists import plain
from mlrt.frontends.saved_model.pruning import Plan
from mlrt.frontends.saved_model.registry import operator
from mlrt.frontends.saved_model.translation import translate_graph
from mlrt.frontends.saved_model.values import Output, Reference, Resource, Stored, TensorList
from mlrt.ir.graph import Value
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import BOOL
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.kernels import lists

_ASSERTING = {"Assert", "Const", "Identity", "IdentityN"}  # All that a guarded assertion needs.


@operator(*pruning.CALLS, handles=True)
def call(node: Node, *arguments: Output) -> Sequence[Output]:
    return translate_graph(node.scope, node.callees[0], arguments)


def _selector(node: Node, x: Output) -> Value:
    """A condition or an index. In an initialiser it is computed, since no branch can be emitted."""
    return node.constant(node.known(x).array) if node.scope.is_initializer else node.tensor(x)


def _is_true(node: Node, x: Value) -> Value:
    """TensorFlow's truth: a scalar is true unless it is zero, and any other unless it is empty."""
    if isinstance(x.type, TensorType) and rank(x):
        return node.emit("np.greater", node.emit("np.prod", node.emit("np.shape", x)), 0)
    return x if dtype(x) == BOOL else node.emit("np.not_equal", x, node.zero(dtype(x)))


@operator(*pruning.IFS, handles=True)
def if_(node: Node, selector: Output, *arguments: Output) -> Sequence[Output]:
    condition, plans = _is_true(node, _selector(node, selector)), node.callees
    if condition.constant is not None:
        return translate_graph(node.scope, plans[not condition.constant], arguments)
    if not node.step.outputs and all(x.node.op in _ASSERTING for p in plans for x in p.steps):
        # TensorFlow puts each assertion in a branch, which would end a native region.
        for plan, skipped in zip(
            plans, [node.emit("np.logical_not", condition), condition], strict=True
        ):
            translate_graph(attrs.evolve(node.scope, skipped=skipped), plan, arguments)
        return []
    emit = node.context.module.emit_cond
    return _emit_branches(node, arguments, lambda branches: emit(node, condition, *branches))


@operator(*pruning.CASES, handles=True)
def case(node: Node, selector: Output, *arguments: Output) -> Sequence[Output]:
    """Translate Case, in which an index that is out of range selects the last branch."""
    index, last = _selector(node, selector), len(node.callees) - 1
    index = node.emit(
        "np.where", node.emit("np.less", index, 0), last, node.emit("np.minimum", index, last)
    )
    if index.constant is not None:
        return translate_graph(node.scope, node.callees[index.constant.item()], arguments)
    emit = node.context.module.emit_case
    return _emit_branches(node, arguments, lambda branches: emit(node, index, branches))


def _as_passed(node: Node, x: Output) -> Output:
    """`x` with a stored tensor or a reference made into a tensor."""
    return node.tensor(x) if isinstance(x, Stored | Reference) else x


def _emit_branches(
    node: Node,
    arguments: Sequence[Output],
    emit: Callable[[Sequence[Callable[[], Sequence[Value]]]], Sequence[Value]],
) -> Sequence[Output]:
    """Call `emit` with a callback for each branch, and make its results into the node's outputs."""
    outcomes: list[list[Output]] = []

    def branch(plan: Plan) -> list[Value]:
        results = (_as_passed(node, x) for x in translate_graph(node.scope, plan, arguments))
        outcomes.append([plain(node, x) if isinstance(x, TensorList) else x for x in results])
        passed = (x.items if isinstance(x, TensorList) else x for x in outcomes[-1])
        return [x for x in passed if isinstance(x, Value)]

    values = iter(emit([functools.partial(branch, plan) for plan in node.callees]))
    outputs: list[Output] = []
    for first, *others in zip(*outcomes, strict=True):
        if any(
            type(x) is not type(first) or (isinstance(x, Resource) and x is not first)
            for x in others
        ):
            raise RuleError("its branches give different resources, or different kinds of value")
        if isinstance(first, TensorList):
            outputs.append(_merged_list(next(values), [first, *others]))
        else:
            outputs.append(next(values) if isinstance(first, Value) else first)
    return outputs


def _merged_list(items: Value, sources: Sequence[Any]) -> TensorList:
    """The list whose `items` came from one of `sources`, which have one form."""
    element = functools.reduce(types.join, (x.element for x in sources))
    stored = [x.stored for x in sources if x.stored]
    joined = functools.reduce(types.join, stored) if stored else None
    return TensorList(items, element, sources[0].reserved, joined)


@operator(*pruning.LOOPS, handles=True)
def while_(node: Node, *arguments: Output) -> Sequence[Output]:
    if node.scope.is_initializer:
        raise RuleError("an initialiser cannot have a loop")
    loop = _Loop(node, list(arguments))
    while True:
        start = len(node.builder.ops)
        try:
            return loop.emit()
        except _Unstable as unstable:
            del node.builder.ops[start:]
            loop.assume_less(unstable.position)


@attrs.define
class _Unstable(Exception):
    """Raised when a trip does not keep what was assumed of a carried list."""

    position: int


class _Loop:
    """Emits a While. What the body returns unchanged is not carried, so weights stay constants.

    It assumes at first that each list keeps its form, and that an empty one gains one item on each
    trip, so that its length equals any counter that starts at 0.
    """

    def __init__(self, node: Node, arguments: list[Output]) -> None:
        self._node, self._arguments = node, arguments
        self._condition, self._body = node.callees
        graph = self._body.graph
        self._carried = [
            position
            for position in sorted(self._body.results)
            if graph.skip_identities(graph.results[position]) != graph.params[position]
        ]
        for position in self._carried:
            arguments[position] = _as_passed(node, arguments[position])
        self._counters = [
            position
            for position in self._carried
            if isinstance(first := arguments[position], Value)
            and static_values(first) == [0]
            and _adds_one(graph, position)
        ]
        self._appended = {
            position
            for position in self._carried
            if isinstance(first := arguments[position], TensorList) and first.is_empty
        }
        self._made_plain: set[int] = set()

    def assume_less(self, position: int) -> None:
        if position in self._appended:
            self._appended.remove(position)
        elif position not in self._made_plain:
            self._made_plain.add(position)
        else:
            raise RuleError(f"its body changes the kind of its value number {position}")

    def emit(self) -> list[Output]:
        node = self._node
        initial: list[Any] = [
            plain(node, x) if position in self._made_plain and isinstance(x, TensorList) else x
            for position, x in enumerate(self._arguments)
        ]
        positions = [p for p in self._carried if isinstance(initial[p], Value | TensorList)]
        last_trip: list[Any] = []

        def trip(values: Sequence[Value]) -> list[Value]:
            by_position = dict(zip(positions, values, strict=True))
            counters = tuple(by_position[position] for position in self._counters)
            before = list(initial)
            for position, value in by_position.items():
                indices = counters if position in self._appended else ()
                before[position] = _with_value(initial[position], value, indices)
            after = translate_graph(node.scope, self._body, before)
            last_trip[:] = before
            for position in self._carried:
                last_trip[position] = self._check_kept(position, before[position], after[position])
            return [
                *(_value_of(last_trip[position]) for position in positions),
                self._test(last_trip),
            ]

        first_values = [_value_of(initial[position]) for position in positions]
        finals = node.context.module.emit_while(node, self._test(initial), first_values, trip)
        for position, value in zip(positions, finals, strict=True):
            is_list = isinstance(initial[position], TensorList)
            sources = [initial[position], last_trip[position]]
            initial[position] = _merged_list(value, sources) if is_list else value
        return initial

    def _test(self, values: Sequence[Output]) -> Value:
        node = self._node
        return _is_true(node, node.tensor(translate_graph(node.scope, self._condition, values)[0]))

    def _check_kept(self, position: int, before: Output, after: Output) -> Output:
        """Check that the body keeps a carried value's representation, and return the value."""
        after = _as_passed(self._node, after)
        if type(after) is not type(before) or (isinstance(after, Resource) and after is not before):
            raise RuleError(f"its body changes the kind of its value number {position}")
        if not (isinstance(before, TensorList) and isinstance(after, TensorList)):
            return after
        op = after.items.op
        appends_once = op and op.definition is lists.APPEND and op.operands[0] is before.items
        if position in self._appended and not appends_once:
            raise _Unstable(position)
        if position in self._made_plain:
            return plain(self._node, after)
        if (after.is_dense, after.reserved) != (before.is_dense, before.reserved):
            raise _Unstable(position)
        return after


def _value_of(x: Value | TensorList) -> Value:
    return x.items if isinstance(x, TensorList) else x


def _with_value(x: Value | TensorList, value: Value, next_indices: tuple[Value, ...]) -> Output:
    if isinstance(x, TensorList):
        return attrs.evolve(x, items=value, next_indices=next_indices)
    return value


def _adds_one(body: Graph, position: int) -> bool:
    """Whether a loop's body returns its parameter at `position` plus the constant 1."""

    def producer(tensor: Endpoint) -> Any:
        source = body.skip_identities(tensor)
        return None if source in body.params else body.nodes.get(source.node)

    total = producer(body.results[position])
    if total is None or total.op not in ("Add", "AddV2"):
        return False
    counter, step = total.inputs
    if body.skip_identities(counter) != body.params[position]:
        return False
    constant = producer(step)
    is_constant = constant is not None and constant.op == "Const"
    return is_constant and protos.decode_tensor(constant.attributes["value"]).tolist() == 1
