"""Translates a subgraph's operators in order. A subgraph is translated anew for each use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from mlrt.errors import ProgramError
from mlrt.frontends.emitter import UnknownRank, dtype
from mlrt.frontends.tflite import registry
from mlrt.frontends.tflite.context import Node, Operand, Resource, Scope, ValueOrResource
from mlrt.frontends.tflite.quantized_math import dequantize, quantize
from mlrt.frontends.tflite.registry import Translator
from mlrt.frontends.tflite.schema import Tensor
from mlrt.frontends.tflite.tensor_types import declared_dtype
from mlrt.ir import control
from mlrt.ir.graph import Location, Value
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import RuleError, TensorType, UnrankedType

_signature_of = functools.cache(inspect.signature)


def translate_subgraph(scope: Scope) -> list[ValueOrResource]:
    """Emit the ops of the scope's subgraph, and return its outputs."""
    subgraph, file = scope.subgraph, scope.context.file
    scope.context.charge(len(subgraph.operators) + 1)
    for number, operator in enumerate(subgraph.operators):
        output_name = subgraph.tensors[operator.outputs[0]].name if operator.outputs else ""
        location = Location(file, node=f"{operator.name} -> {output_name or number}")
        try:
            inputs = [None if i < 0 else scope.read(i, location) for i in operator.inputs]
            node = Node(scope.builder, location, operator, scope)
            _bind_outputs(node, _translate_for_any_rank(node, inputs))
        except ProgramError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            # Operands and options of the wrong form show up as any of these.
            raise location.error(str(error)) from error
    return [scope.read(index, Location(file)) for index in subgraph.outputs]


def inline_subgraph(
    caller: Scope, index: int, arguments: Sequence[ValueOrResource]
) -> list[ValueOrResource]:
    """Emit the ops of subgraph `index` into the caller's function, and return its outputs."""
    return translate_subgraph(caller.enter(index, arguments))


def _bind_outputs(node: Node, results: Sequence[ValueOrResource]) -> None:
    """Check the results against the declared outputs, and record them in the scope."""
    outputs = node.operator.outputs
    if len(results) != len(outputs):
        raise RuleError(f"it gives {len(results)} outputs, not {len(outputs)}")
    for index, tensor, result in zip(outputs, node.outputs, results, strict=True):
        if isinstance(result, Value):
            if dtype(result) != declared_dtype(tensor):
                raise RuleError(
                    f"it gives {result.type}, but {tensor.name!r} is declared as {tensor.dtype}"
                )
            result = _restore_rank(node, result, tensor)
        node.scope.values[index] = result


def _restore_rank(node: Node, x: Value, declared: Tensor) -> Value:
    """If inference lost the rank of `x`, cast it to the declared rank, which the run checks."""
    if not isinstance(x.type, UnrankedType) or not declared.shape:
        return x
    type = TensorType(x.type.dtype, (UNKNOWN,) * len(declared.shape))
    return node.builder.emit(control.CAST, [x], {}, node.location, [type])[0]


def _translate_for_any_rank(node: Node, inputs: Sequence[ValueOrResource | None]) -> Sequence[Any]:
    """Translate an operator. If that needs the rank of an unranked input, branch on the rank."""
    start = len(node.builder.ops)
    try:
        return _translate_operator(node, inputs) or []
    except UnknownRank:
        values = (x for x in inputs if isinstance(x, Value))
        unranked = next((x for x in values if isinstance(x.type, UnrankedType)), None)
        if unranked is None:
            raise
    del node.builder.ops[start:]

    def translate(ranked: Value) -> Sequence[Value]:
        node.scope.context.charge(1)
        return _translate_for_any_rank(node, [ranked if x is unranked else x for x in inputs])

    return node.scope.context.module.emit_for_each_rank(node, unranked, translate)


def _translate_operator(
    node: Node, inputs: Sequence[ValueOrResource | None]
) -> Sequence[ValueOrResource] | None:
    """Choose the operator's translator, and pass the inputs in the form that it takes."""
    translator, takes = registry.OPERATORS[node.name]
    if takes == "resources":
        return _call_translator(translator, node, inputs)
    operands = _as_operands(node, inputs)
    if takes == "operands":
        return _call_translator(translator, node, operands)
    # Indices, which are wider than 16 bits, sometimes have a scale that means nothing.
    if not any(x and x.quantization and x.dtype.itemsize <= 2 for x in operands):
        return _call_translator(translator, node, inputs)
    if integer_translator := registry.QUANTIZED.get(node.name):
        results = _call_translator(integer_translator, node, operands)
        if results is not None:
            return results
    if takes == "integers":
        return _call_translator(translator, node, inputs)
    return _translate_in_floats(translator, node, operands)


def _as_operands(node: Node, inputs: Sequence[ValueOrResource | None]) -> list[Operand | None]:
    if Resource in map(type, inputs):
        raise RuleError("it takes tensors, not resources")
    return [
        Operand(value, node.input_tensor(position).quantization)
        if isinstance(value, Value)
        else None
        for position, value in enumerate(inputs)
    ]


def _translate_in_floats(
    translator: Translator, node: Node, operands: Sequence[Operand | None]
) -> list[Value]:
    """Dequantize the inputs, run a float translator, and quantize its results."""
    results = _call_translator(translator, node, [x and dequantize(node, x) for x in operands])
    return [
        quantize(node, result, tensor) if tensor.quantization else result
        for result, tensor in zip(results or [], node.outputs, strict=True)
    ]


def _call_translator(
    translator: Translator, node: Node, inputs: Sequence[Any]
) -> Sequence[Any] | None:
    """Check the inputs against the translator's signature, and call it with its options."""
    parameters: Mapping[str, inspect.Parameter] = _signature_of(translator).parameters
    inputs = list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    options = {
        name: value
        for name, value in node.operator.options.items()
        if name in parameters and parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
    }
    try:
        bound = _signature_of(translator).bind(node, *inputs, **options)
    except TypeError as error:
        raise RuleError(f"its inputs or options do not fit: {error}") from None
    for name, value in bound.arguments.items():
        omitted = value is None or (isinstance(value, tuple) and None in value)
        if omitted and "None" not in parameters[name].annotation:
            raise RuleError(f"its input {name!r} is required")
    results = translator(node, *inputs, **options)
    return [results] if isinstance(results, Value | Resource) else results
