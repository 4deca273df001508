"""Runs the translators over a subgraph's operators, anew wherever the subgraph is used."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.errors import ProgramError
from mlrt.frontends.tflite import integers, registry, tensors
from mlrt.frontends.tflite.emitter import UnknownRank, dtype
from mlrt.frontends.tflite.functions import Functions
from mlrt.frontends.tflite.records import Model, Subgraph, Tensor
from mlrt.frontends.tflite.registry import Node, Operand, Resource, Translator
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Location, Value
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, TensorType, UnrankedType

Held: TypeAlias = Value | Resource

MAX_NESTING = 32
# A subgraph is translated once for each use, and a loop's a few times more.
_SPARE_OPERATORS = 10_000
_REPETITIONS = 32

_signature_of = functools.cache(inspect.signature)


class Importer:
    """What all of a model's subgraphs share."""

    def __init__(self, model: Model, file: str, file_size: int, weights: TrainableWeights) -> None:
        self.model, self.file, self.weights = model, file, weights
        self.functions = Functions()
        self.constants = tensors.Constants(file_size)
        self.cells: dict[Resource, Cell] = {}
        self.initial: dict[Resource, Sequence[Array]] = {}  # A value, or keys and values.
        self.initialized: set[int] = set()  # The subgraphs that CALL_ONCE has run.
        count = sum(len(subgraph.operators) + 1 for subgraph in model.subgraphs)
        self._allowance = _SPARE_OPERATORS + _REPETITIONS * count

    def spend(self, operators: int) -> None:
        self._allowance -= operators
        if self._allowance < 0:
            raise RuleError(f"subgraphs are used over {_REPETITIONS} times each, through nesting")


@attrs.define(eq=False)
class Frame:
    """One translation of a subgraph."""

    importer: Importer
    builder: Builder
    path: tuple[int, ...]  # Its index, after those of its callers.
    values: dict[int, Held]  # By tensor.
    # Under CALL_ONCE, what has been assigned to each resource.
    assigned: dict[Resource, Sequence[Value]] | None = None

    @property
    def subgraph(self) -> Subgraph:
        return self.importer.model.subgraphs[self.path[-1]]

    def callee(self, index: int) -> Subgraph:
        subgraphs = self.importer.model.subgraphs
        if not 0 <= index < len(subgraphs):
            raise RuleError(f"it refers to subgraph {index} of {len(subgraphs)}")
        if index in self.path:
            raise RuleError(f"the subgraphs have a cycle: subgraph {index} calls itself")
        if len(self.path) > MAX_NESTING:
            raise RuleError(f"subgraphs are nested over {MAX_NESTING} deep")
        return subgraphs[index]

    def call(self, index: int, arguments: Sequence[Held], **changes: Any) -> list[Held]:
        callee = self.callee(index)
        if len(arguments) != len(callee.inputs):
            raise RuleError(
                f"subgraph {index} takes {len(callee.inputs)} inputs, got {len(arguments)}"
            )
        values = dict(zip(callee.inputs, arguments, strict=True))
        return attrs.evolve(self, path=(*self.path, index), values=values, **changes).run()

    def run(self) -> list[Held]:
        subgraph, file = self.subgraph, self.importer.file
        self.importer.spend(len(subgraph.operators) + 1)
        for number, operator in enumerate(subgraph.operators):
            names = [subgraph.tensors[index].name for index in operator.outputs[:1]]
            place = Location(file, node=f"{operator.name} -> {''.join(names) or number}")
            try:
                inputs = [None if i < 0 else self.read(i, place) for i in operator.inputs]
                node = Node(self.builder, place, operator, self)
                self._keep(node, self._with_ranks(node, inputs))
            except ProgramError:
                raise
            except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
                # Operands and options of the wrong form show up as any of these.
                raise place.error(str(error)) from error
        return [self.read(index, Location(file)) for index in subgraph.outputs]

    def _with_ranks(self, node: Node, inputs: Sequence[Held | None]) -> Sequence[Any]:
        """Translates an operator, for each rank of an input if that is needed and unknown."""
        start = len(self.builder.ops)
        try:
            return _translate(node, inputs) or []
        except UnknownRank:
            values = (x for x in inputs if isinstance(x, Value))
            if (x := next((x for x in values if isinstance(x.type, UnrankedType)), None)) is None:
                raise
        del self.builder.ops[start:]

        def translate(ranked: Value) -> Sequence[Value]:
            self.importer.spend(1)
            return self._with_ranks(node, [ranked if each is x else each for each in inputs])

        return self.importer.functions.for_each_rank(node, x, translate)

    def read(self, index: int, place: Location) -> Held:
        if index in self.values:
            return self.values[index]
        tensor = self.subgraph.tensors[index]
        if tensor.is_variable:
            raise RuleError(f"tensor {tensor.name!r} is a variable inside a branch or a loop")
        if tensors.is_constant(tensor):
            array = self.importer.constants.get(tensor)
            place = attrs.evolve(place, node=tensor.name)
            if cell := self.importer.weights.cell_for((self.path[-1], index), tensor.name, array):
                given = {"variable": cell}
                (self.values[index],) = self.builder.emit("mlrt.read_variable", [], given, place)
            else:
                self.values[index] = self.builder.constant(array, place)
            return self.values[index]
        if any(index in operator.outputs for operator in self.subgraph.operators):
            raise RuleError(
                f"tensor {tensor.name!r} is used before it is computed: the graph has a cycle, "
                "or is out of order"
            )
        raise RuleError(f"nothing computes tensor {tensor.name!r}, and it has no data")

    def _keep(self, node: Node, results: Sequence[Held]) -> None:
        operator = node.operator
        if len(results) != len(operator.outputs):
            raise RuleError(f"it gives {len(results)} outputs, not {len(operator.outputs)}")
        for index, result in zip(operator.outputs, results, strict=True):
            tensor = self.subgraph.tensors[index]
            if isinstance(result, Value) and dtype(result) != tensors.dtype_of(tensor):
                raise RuleError(
                    f"it gives {result.type}, but {tensor.name!r} is declared as {tensor.dtype}"
                )
            self.values[index] = self._ranked(result, tensor, node.location)

    def _ranked(self, x: Held, declared: Tensor, place: Location) -> Held:
        """Where inference loses the rank, the declared one stands in, and the run checks it."""
        if not isinstance(x, Value) or not isinstance(x.type, UnrankedType):
            return x
        type = TensorType(x.type.dtype, (UNKNOWN,) * len(declared.shape))
        return self.builder.emit(control.CAST, [x], {}, place, [type])[0] if type.rank else x


def _translate(node: Node, inputs: Sequence[Held | None]) -> Sequence[Held] | None:
    translator, takes = registry.OPERATORS[node.name]
    if takes == "resources":
        return _apply(translator, node, inputs)
    if Resource in map(type, inputs):
        raise RuleError("it takes tensors, not resources")
    operands = [
        Operand(value, node.frame.subgraph.tensors[index].scheme)
        if isinstance(value, Value)
        else None
        for value, index in zip(inputs, node.operator.inputs, strict=True)
    ]
    if takes == "operands":
        return _apply(translator, node, operands)
    # Indices sometimes have a scale, which means nothing.
    if not any(x and x.scheme and x.dtype.itemsize <= 2 for x in operands):
        return _apply(translator, node, inputs)
    if exact := registry.QUANTIZED.get(node.name):
        results = _apply(exact, node, operands)
        if results is not None:
            return results
    if takes == "integers":
        return _apply(translator, node, inputs)
    results = _apply(translator, node, [x and integers.real(node, x) for x in operands]) or []
    return [
        integers.quantize(node, result, tensor) if tensor.scheme else result
        for result, tensor in zip(results, node.outputs, strict=True)
    ]


def _apply(translator: Translator, node: Node, inputs: Sequence[Any]) -> Sequence[Any] | None:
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
        given = _signature_of(translator).bind(node, *inputs, **options)
    except TypeError as error:
        raise RuleError(f"its inputs or options do not fit: {error}") from None
    for name, value in given.arguments.items():
        omitted = value is None or (isinstance(value, tuple) and None in value)
        if omitted and "None" not in parameters[name].annotation:
            raise RuleError(f"its input {name!r} is required")
    results = translator(node, *inputs, **options)
    return [results] if isinstance(results, Value | Resource) else results
