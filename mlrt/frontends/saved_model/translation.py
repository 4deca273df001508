"""Translates the nodes of a plan in order. A function is translated anew for each use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mlrt.errors import ProgramError
from mlrt.frontends.emitter import UnknownRank
from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.context import Node, Scope
from mlrt.frontends.saved_model.folder import DamagedFile
from mlrt.frontends.saved_model.graph import Endpoint
from mlrt.frontends.saved_model.pruning import CALLS, Plan
from mlrt.frontends.saved_model.registry import OPERATORS
from mlrt.frontends.saved_model.values import Failure, Output, Reference, Resource
from mlrt.ir.graph import Location, Value
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import RuleError, UnrankedType

# Inputs and attributes of the wrong form show up as any of these.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)
_PASSES_FAILURES = (*CALLS, "IdentityN")  # One failed input does not spoil their other outputs.


class Unsupported(ProgramError):
    """The error for a node whose operator has no translator."""


def translate_graph(scope: Scope, plan: Plan, arguments: Sequence[Output]) -> list[Output]:
    """Emit the plan's steps, and return the graph's results. Unused ones are None."""
    graph, file = plan.graph, scope.context.folder.graph_file.name
    scope.context.charge(len(plan.steps) + 1)
    tensors: dict[Endpoint, Output] = dict(zip(graph.params, arguments, strict=True))
    for step in plan.steps:
        definition = step.node
        node = Node(scope.builder, Location(file, node=definition.name), step, graph, scope)
        inputs = [tensors[x] if i in step.inputs else None for i, x in enumerate(definition.inputs)]
        translate = _translate_or_record_failure if scope.is_initializer else _translate_node
        for index, output in translate(node, inputs).items():
            tensors[Endpoint(definition.name, index)] = output
    return [tensors[x] if i in plan.results else None for i, x in enumerate(graph.results)]


def translate_signature(node: Node, plan: Plan, arguments: Sequence[Output]) -> Sequence[Value]:
    """Emit the graph of a signature, and return its outputs.

    A node branches on the rank of an unranked input, but then its result has no rank either. If a
    later node cannot do without one, the whole graph is emitted for each rank.
    """
    start = len(node.builder.ops)
    try:
        return list(map(node.tensor, translate_graph(node.scope, plan, arguments)))
    except (Unsupported, DamagedFile):
        raise
    except ProgramError as error:
        if (unranked := _first_unranked(arguments)) is None:
            raise
        first_error = error
    del node.builder.ops[start:]

    def translate(ranked: Value) -> Sequence[Value]:
        return translate_signature(node, plan, [ranked if x is unranked else x for x in arguments])

    try:
        return node.context.module.emit_for_each_rank(node, unranked, translate)
    except (ProgramError, RuleError):
        raise first_error from None


def _first_unranked(values: Sequence[Output]) -> Value | None:
    tensors = (x for x in values if isinstance(x, Value))
    return next((x for x in tensors if isinstance(x.type, UnrankedType)), None)


def _translate_node(node: Node, inputs: Sequence[Output]) -> dict[int, Output]:
    """Translate one node, and return the outputs that are used, by position."""
    if node.op not in OPERATORS:
        raise Unsupported(str(node.location.error(f"the operator {node.op} is not supported")))
    try:
        if not OPERATORS[node.op].takes_handles:
            inputs = [x and node.tensor(x) for x in inputs]
        outputs = _translate_for_any_rank(node, inputs)
        if max(node.step.outputs, default=-1) >= len(outputs):
            raise RuleError(f"its output {max(node.step.outputs)} is not supported")
        return {index: _restore_rank(node, index, outputs[index]) for index in node.step.outputs}
    except MALFORMED as error:
        raise node.location.error(f"{node.op}: {error}") from error


def _translate_or_record_failure(node: Node, inputs: Sequence[Output]) -> dict[int, Output]:
    """Translate an initialiser's node. A failure harms only the resources that depend on it."""
    failure = next((x for x in inputs if isinstance(x, Failure)), None)
    if failure is None or node.op in _PASSES_FAILURES:
        try:
            return _translate_node(node, inputs)
        except DamagedFile:
            raise
        except ProgramError as error:
            failure = Failure(str(error))
    for x in inputs:
        if isinstance(resource := x.variable if isinstance(x, Reference) else x, Resource):
            resource.failure = failure
    return dict.fromkeys(node.step.outputs, failure)


def _restore_rank(node: Node, index: int, x: Output) -> Output:
    """If inference lost the rank of `x`, give it the shape that the file notes for it."""
    if not isinstance(x, Value) or not isinstance(x.type, UnrankedType):
        return x
    shapes = node.step.node.attributes.get("_output_shapes", ())
    if index >= len(shapes) or (shape := shapes[index]) is None:
        return x
    if not node.context.trusts_declared_sizes:
        shape = (UNKNOWN,) * len(shape)
    return node.with_type(x, protos.tensor_type(x.type.dtype, shape))


def _translate_for_any_rank(node: Node, inputs: Sequence[Output]) -> Sequence[Output]:
    """Call the translator. If it needs the rank of an unranked input, branch on the rank."""
    start = len(node.builder.ops)
    try:
        return _call_translator(node, inputs)
    except UnknownRank:
        if (unranked := _first_unranked(inputs)) is None:
            raise
    del node.builder.ops[start:]

    def translate(ranked: Value) -> Sequence[Value]:
        node.context.charge(1)
        outputs = _translate_for_any_rank(node, [ranked if x is unranked else x for x in inputs])
        return list(map(node.tensor, outputs))

    return node.context.module.emit_for_each_rank(node, unranked, translate)


@functools.cache
def _attribute_names(translator: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(translator).parameters.values()
    return [x.name for x in parameters if x.kind is inspect.Parameter.KEYWORD_ONLY]


def _call_translator(node: Node, inputs: Sequence[Output]) -> Sequence[Output]:
    translator, given = OPERATORS[node.op].translate, node.step.node.attributes
    attributes = {name: given[name] for name in _attribute_names(translator) if name in given}
    outputs = translator(node, *inputs, **attributes)
    if outputs is None:
        return []
    return outputs if isinstance(outputs, list | tuple) else [outputs]
