"""IF, WHILE and STABLEHLO_COMPOSITE, which run other subgraphs.

Resources are resolved at import, so only tensors pass through the emitted branches and loops.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.tflite.context import Node, ValueOrResource
from mlrt.frontends.tflite.registry import operator
from mlrt.frontends.tflite.subgraph_translation import inline_subgraph
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError


def _tensors_only(values: Sequence[ValueOrResource]) -> list[Value]:
    return [x for x in values if isinstance(x, Value)]


def _replace_tensors(
    template: Sequence[ValueOrResource], tensors: Sequence[Value]
) -> list[ValueOrResource]:
    """`template` with its tensors replaced by `tensors`, in order, and its resources unchanged."""
    replacements = iter(tensors)
    return [next(replacements) if isinstance(x, Value) else x for x in template]


def _check_same_resources(a: Sequence[ValueOrResource], b: Sequence[ValueOrResource]) -> None:
    """Check that both lists have tensors at the same positions, and equal resources elsewhere."""
    if [isinstance(x, Value) or x for x in a] != [isinstance(x, Value) or x for x in b]:
        raise RuleError("its subgraphs disagree on how many values there are, or which resources")


@operator("IF", takes="resources")
def if_(
    node: Node,
    condition: Value,
    *arguments: ValueOrResource,
    then_subgraph_index: int,
    else_subgraph_index: int,
) -> Sequence[ValueOrResource]:
    branch_outputs: list[list[ValueOrResource]] = []

    def branch(index: int) -> list[Value]:
        branch_outputs.append(inline_subgraph(node.scope, index, arguments))
        _check_same_resources(branch_outputs[0], branch_outputs[-1])
        return _tensors_only(branch_outputs[-1])

    branches = (lambda: branch(then_subgraph_index), lambda: branch(else_subgraph_index))
    results = node.scope.context.module.emit_cond(node, condition, *branches)
    return _replace_tensors(branch_outputs[0], results)


@operator("WHILE", takes="resources")
def while_(
    node: Node, *arguments: ValueOrResource, cond_subgraph_index: int, body_subgraph_index: int
) -> Sequence[ValueOrResource]:
    scope, body = node.scope, node.scope.callee(body_subgraph_index)
    if not len(arguments) == len(body.inputs) == len(body.outputs):
        raise RuleError(f"its body must take and give {len(arguments)} values")
    # A value that the body returns unchanged is not carried, so that weights stay constants.
    carried_positions = [
        position
        for position, x in enumerate(arguments)
        if isinstance(x, Value) and body.inputs[position] != body.outputs[position]
    ]

    def loop_arguments(carried: Sequence[Value]) -> list[ValueOrResource]:
        changed = dict(zip(carried_positions, carried, strict=True))
        return [changed.get(position, x) for position, x in enumerate(arguments)]

    def condition(values: Sequence[ValueOrResource]) -> Value:
        if len(flags := _tensors_only(inline_subgraph(scope, cond_subgraph_index, values))) != 1:
            raise RuleError("its condition must give one tensor")
        return flags[0]

    def step(carried: Sequence[Value]) -> list[Value]:
        next_values = inline_subgraph(scope, body_subgraph_index, loop_arguments(carried))
        _check_same_resources(arguments, next_values)
        return [
            *_tensors_only([next_values[position] for position in carried_positions]),
            condition(next_values),
        ]

    initial = _tensors_only([arguments[position] for position in carried_positions])
    return loop_arguments(
        scope.context.module.emit_while(node, condition(arguments), initial, step)
    )


@operator("STABLEHLO_COMPOSITE", takes="resources")
def composite(
    node: Node, *arguments: ValueOrResource, decomposition_subgraph_index: int
) -> Sequence[ValueOrResource]:
    return inline_subgraph(node.scope, decomposition_subgraph_index, arguments)
