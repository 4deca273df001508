"""The state of an import, at three levels: the model, a use of a graph, and a node."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import attrs
import numpy as np

from mlrt.frontends.emitter import Emitter
from mlrt.frontends.module_builder import ModuleBuilder
from mlrt.frontends.saved_model.bundle import Bundle
from mlrt.frontends.saved_model.folder import ModelFolder
from mlrt.frontends.saved_model.graph import Graph, Library
from mlrt.frontends.saved_model.pruning import Plan, Pruner, Step
from mlrt.frontends.saved_model.values import Output, Reference, Stored, Variable
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, types
from mlrt_ops.core.dtypes import STRING, Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.kernels.creation import CONST

T = TypeVar("T")

# A function is translated once for each use, and a loop's body a few times more, so nesting could
# take exponential time. A signature may translate each node of the file _REPETITIONS times on
# average, plus _SPARE_NODES.
_SPARE_NODES = 50_000
_REPETITIONS = 32


class ImportContext:
    """The state that all of a model's signatures share."""

    def __init__(
        self, folder: ModelFolder, meta_graph: Any, weights: TrainableWeights, mmap: bool
    ) -> None:
        self.folder, self._weights, self._mmap = folder, weights, mmap
        self.library = Library(meta_graph)
        self.pruner = Pruner(self.library)
        self.assets = folder.asset_paths(meta_graph)
        self.module = ModuleBuilder()
        self.bundle: Bundle | None = None
        self.trusts_declared_sizes = True  # False once the inputs' shapes have been replaced.
        self.mutable: set[Variable] = set()  # The variables that some signature writes.
        self.written: set[Variable] = set()  # Those that the current signature writes.
        saved = (node.variable for node in meta_graph.object_graph_def.nodes)
        self._untrained = {x.name for x in saved if x.name and not x.trainable}
        self._shared: dict[Hashable, Any] = {}
        self.reset_budget()

    def open_bundle(self) -> Bundle:
        """The checkpoint. A model that restores nothing need not have one."""
        self.bundle = self.bundle or Bundle(self.folder, self._mmap)
        return self.bundle

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object for `key` in this import, which `make` creates at its first use."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def reset_budget(self) -> None:
        self._budget = _SPARE_NODES + _REPETITIONS * self.library.node_count

    def charge(self, nodes: int) -> None:
        """Count translated nodes against the budget."""
        self._budget -= nodes
        if self._budget < 0:
            raise RuleError(f"functions are used over {_REPETITIONS} times each, through nesting")

    def cell(self, variable: Variable) -> Cell | None:
        """The storage of a variable that is written or trainable. None if it is a constant."""
        if variable in self.mutable:
            return self.shared((Cell, variable), lambda: _new_cell(variable))
        name = variable.name
        is_statistic = name in self._untrained or name.endswith(("moving_mean", "moving_variance"))
        return self._weights.cell_for(variable, name, initial_value(variable), is_statistic)


def initial_value(variable: Variable) -> Array:
    if variable.failure is not None:
        raise RuleError(f"the variable {variable.name!r} has no value: {variable.failure.reason}")
    if variable.initial is None:
        raise RuleError(f"nothing restores or initialises the variable {variable.name!r}")
    try:
        types.check(array := variable.initial.array, variable.type, {})
    except RuleError as error:
        raise RuleError(f"the saved value of the variable {variable.name!r}: {error}") from None
    return array


def _new_cell(variable: Variable) -> Cell:
    """The cell of a written variable. One that the model never initialises starts as zeros."""
    type: Any = variable.type
    if variable.initial is not None or variable.failure is not None:
        return Cell(variable.name, type, initial_value(variable).copy())
    sizes = [size if isinstance(size, int) else 0 for size in types.shape_of(type)]
    return Cell(variable.name, type, np.full(sizes, "" if type.dtype == STRING else 0, type.dtype))


@attrs.frozen
class Scope:
    """Where a graph is being translated."""

    context: ImportContext
    builder: Builder
    # In an initialiser, assignments give the resources' first contents, and no code is kept.
    is_initializer: bool = False
    # While a branch that only asserts is emitted inline: a value that is true if it is not taken.
    skipped: Value | None = None


@attrs.frozen
class Node(Emitter):
    """The node that is being translated, and the emitter of its ops."""

    step: Step
    graph: Graph
    scope: Scope

    @property
    def op(self) -> str:
        return self.step.node.op

    @property
    def context(self) -> ImportContext:
        return self.scope.context

    @property
    def callees(self) -> list[Plan]:
        return self.context.pruner.callee_plans(self.step.node, self.step.outputs)

    def shared_constant(self, array: Array) -> Value:
        """A constant that holds `array` itself, so that all its uses are saved and packed once."""
        return self.builder.emit(CONST, (), {"value": array}, self.location)[0]

    def tensor(self, x: Output) -> Value:
        """`x` as a tensor, reading it if it is stored or is a TensorFlow 1 variable."""
        if isinstance(x, Reference):
            return x.value or self.read(x.variable)
        if isinstance(x, Stored):
            return self.shared_constant(x.array)
        if not isinstance(x, Value):
            raise RuleError(f"needs a tensor, got a {type(x).__name__}")
        return x

    def read(self, variable: Variable) -> Value:
        if self.scope.is_initializer or (cell := self.context.cell(variable)) is None:
            return self.shared_constant(initial_value(variable))
        return self.builder.emit(control.READ_VARIABLE, [], {"variable": cell}, self.location)[0]

    def known(self, x: Output) -> Stored:
        """A tensor that must be computable at import, as those of an initialiser are."""
        if isinstance(x, Stored):
            return x
        value = self.tensor(x)
        return Stored(lambda: _evaluate(value))

    def with_type(self, x: Value, type: types.Type) -> Value:
        """`x` with what `type` adds to its own type, which is then checked at run time."""
        if types.implies(x.type, type):
            return x
        return self.builder.emit(control.CAST, [x], {}, self.location, [type])[0]

    def with_rank(self, x: Value, rank: int) -> Value:
        element: Any = types.dtype_of(x.type)
        return self.with_type(x, TensorType(element, (dims.UNKNOWN,) * rank))


def _evaluate(root: Value) -> Array:
    """Compute `root` with NumPy. Raises `RuleError` unless it follows from constants."""
    arrays: dict[Value, Any] = {}
    pending = [root]
    while pending:
        op = (value := pending.pop()).op
        if value in arrays:
            continue
        if op is None or not (isinstance(op.definition, Kernel) or op.definition is control.CAST):
            raise RuleError("needs a tensor that is computed from constants, with no loop")
        if missing := [x for x in op.operands if x not in arrays]:
            pending += [value, *missing]
        elif isinstance(op.definition, Kernel):
            run = op.definition.bind(op.operand_types, op.attributes)
            with np.errstate(all="ignore"):
                arrays[value] = run(*(arrays[x] for x in op.operands))
        else:
            arrays[value] = arrays[op.operands[0]]
    return np.asarray(arrays[root], types.dtype_of(root.type)).view()
