"""The state of an import, at three levels: the model, a subgraph and an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from mlrt.frontends.emitter import Emitter, dtype
from mlrt.frontends.module_builder import ModuleBuilder
from mlrt.frontends.tflite.constant_decoder import ConstantDecoder
from mlrt.frontends.tflite.schema import Model, Operator, Quantization, Subgraph, Tensor
from mlrt.frontends.tflite.tensor_types import declared_dtype, is_constant
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir.builder import Builder
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Location, Value
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import RuleError

MAX_NESTING = 32  # The importer recurses, and must stay within Python's recursion limit.
# A subgraph is translated once for each use, and a loop's body a few times more, so nesting could
# take exponential time. An import may translate each operator _REPETITIONS times on average, plus
# _SPARE_OPERATORS.
_SPARE_OPERATORS = 10_000
_REPETITIONS = 32


@attrs.frozen
class Resource:
    """A handle to a resource variable or a hash table. Handles are resolved at import."""

    kind: str  # "variable" or "table".
    name: str


ValueOrResource: TypeAlias = Value | Resource


@attrs.frozen
class Operand:
    """An operator's input, with the scales and zero points that its tensor declares."""

    value: Value
    quantization: Quantization  # Never None. Without scales it is falsy: `if x.quantization`.

    @property
    def dtype(self) -> DType:
        return dtype(self.value)

    @property
    def scale(self) -> float:
        return float(self.quantization.scale)


class ImportContext:
    """The state that all of a model's subgraphs share."""

    def __init__(self, model: Model, file: str, file_size: int, weights: TrainableWeights) -> None:
        self.model, self.file, self.weights = model, file, weights
        self.module = ModuleBuilder()
        self.constants = ConstantDecoder(file_size)
        self.cells: dict[Resource, Cell] = {}
        # [value] for a variable, and [keys, values] for a table.
        self.initial_contents: dict[Resource, Sequence[Array]] = {}
        self.initialized: set[int] = set()  # The subgraphs that CALL_ONCE has run.
        count = sum(len(subgraph.operators) + 1 for subgraph in model.subgraphs)
        self._budget = _SPARE_OPERATORS + _REPETITIONS * count

    def charge(self, operators: int) -> None:
        """Count translated operators against the import's budget."""
        self._budget -= operators
        if self._budget < 0:
            raise RuleError(f"subgraphs are used over {_REPETITIONS} times each, through nesting")


@attrs.define(eq=False)
class Scope:
    """One translation of a subgraph: the function it is emitted into, and its tensors' values."""

    context: ImportContext
    builder: Builder
    path: tuple[int, ...]  # The indices of the calling subgraphs, and last that of this subgraph.
    values: dict[int, ValueOrResource]  # By tensor index.
    # Inside CALL_ONCE, the values assigned to each resource so far. None elsewhere.
    init_assignments: dict[Resource, Sequence[Value]] | None = None

    @property
    def subgraph(self) -> Subgraph:
        return self.context.model.subgraphs[self.path[-1]]

    def callee(self, index: int) -> Subgraph:
        """Subgraph `index`, after checking that this subgraph may call it."""
        subgraphs = self.context.model.subgraphs
        if not 0 <= index < len(subgraphs):
            raise RuleError(f"it refers to subgraph {index} of {len(subgraphs)}")
        if index in self.path:
            raise RuleError(f"the subgraphs have a cycle: subgraph {index} calls itself")
        if len(self.path) > MAX_NESTING:
            raise RuleError(f"subgraphs are nested over {MAX_NESTING} deep")
        return subgraphs[index]

    def enter(self, index: int, arguments: Sequence[ValueOrResource]) -> Scope:
        """A scope for a call of subgraph `index`, which emits into the same function."""
        callee = self.callee(index)
        if len(arguments) != len(callee.inputs):
            raise RuleError(
                f"subgraph {index} takes {len(callee.inputs)} inputs, got {len(arguments)}"
            )
        values = dict(zip(callee.inputs, arguments, strict=True))
        return attrs.evolve(self, path=(*self.path, index), values=values)

    def read(self, index: int, location: Location) -> ValueOrResource:
        """Return the value of tensor `index`. A constant is emitted when it is first read.

        The variable tensors of an entry point are in `values` from the start, so a missing one must
        belong to a branch or a loop, which is an error.
        """
        if index in self.values:
            return self.values[index]
        tensor = self.subgraph.tensors[index]
        if tensor.is_variable:
            raise RuleError(f"tensor {tensor.name!r} is a variable inside a branch or a loop")
        if is_constant(tensor):
            self.values[index] = self._emit_constant(index, location)
            return self.values[index]
        if any(index in operator.outputs for operator in self.subgraph.operators):
            raise RuleError(
                f"tensor {tensor.name!r} is used before it is computed: the graph has a cycle, "
                "or is out of order"
            )
        raise RuleError(f"nothing computes tensor {tensor.name!r}, and it has no data")

    def _emit_constant(self, index: int, location: Location) -> Value:
        """Emit a constant tensor, or a read of its variable if it is a trainable weight."""
        tensor = self.subgraph.tensors[index]
        array = self.context.constants.get(tensor)
        location = attrs.evolve(location, node=tensor.name)
        if cell := self.context.weights.cell_for((self.path[-1], index), tensor.name, array):
            return self.builder.emit("mlrt.read_variable", [], {"variable": cell}, location)[0]
        return self.builder.constant(array, location)


@attrs.frozen
class Node(Emitter):
    """The operator that is being translated, and the emitter of its ops."""

    operator: Operator
    scope: Scope

    def input_tensor(self, position: int) -> Tensor:
        """Return the file's declaration of the operator's input at `position`."""
        return self.scope.subgraph.tensors[self.operator.inputs[position]]

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def outputs(self) -> Sequence[Tensor]:
        return [self.scope.subgraph.tensors[index] for index in self.operator.outputs]

    @property
    def dtype(self) -> DType:
        """The dtype of the first output, which `quantization` and `scale` also describe."""
        return declared_dtype(self.outputs[0])

    @property
    def quantization(self) -> Quantization:
        return self.outputs[0].quantization

    @property
    def scale(self) -> float:
        return float(self.quantization.scale)
