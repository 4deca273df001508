"""Resource variables, hash tables, and CALL_ONCE, which initialises them.

A resource variable becomes an mlrt variable. A hash table becomes constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.frontends.lowerings import tables
from mlrt.frontends.tflite.context import Node, Resource, ValueOrResource
from mlrt.frontends.tflite.registry import operator
from mlrt.frontends.tflite.schema import Tensor
from mlrt.frontends.tflite.subgraph_translation import translate_subgraph
from mlrt.frontends.tflite.tensor_types import declared_type
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.effects import is_droppable
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims, types
from mlrt_ops.core.dtypes import I64, Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType


@operator("CALL_ONCE", takes="resources")
def call_once(node: Node, *, init_subgraph_index: int) -> None:
    """Run the initialiser at import. What it stores is the resources' initial contents."""
    context, ops = node.scope.context, node.builder.ops
    if init_subgraph_index in context.initialized:
        return
    context.initialized.add(init_subgraph_index)
    start = len(ops)
    assignments: dict[Resource, Sequence[Value]] = {}
    initializer = node.scope.enter(init_subgraph_index, [])
    initializer.init_assignments = assignments
    translate_subgraph(initializer)
    arrays = _evaluate_ops(node, ops[start:])
    del ops[start:]
    for resource, values in assignments.items():
        context.initial_contents[resource] = initial = [arrays[value] for value in values]
        if cell := context.cells.get(resource):  # An earlier operator has used the variable.
            cell.swap(cell.admit(initial[0].view()))


def _evaluate_ops(node: Node, ops: Sequence[Op]) -> dict[Value, Array]:
    """Run `ops` with NumPy, and return the array of each result."""
    arrays: dict[Value, Array] = {}
    for op in ops:
        type = op.results[0].type if is_droppable(op) else None
        if not isinstance(type, TensorType) or (size := dims.static_size(type.shape)) is None:
            raise RuleError("it may compute only tensors of fixed shape, with no branch or loop")
        assert isinstance(op.definition, Kernel)
        node.scope.context.constants.charge(size, type)
        run = op.definition.bind(op.operand_types, op.attributes)
        with np.errstate(all="ignore"):
            arrays[op.results[0]] = np.asarray(run(*(arrays[value] for value in op.operands)))
    return arrays


@operator("VAR_HANDLE", takes="resources")
def var_handle(node: Node, *, container: str = "", shared_name: str = "") -> Resource:
    return Resource("variable", f"{container}/{shared_name}" if container else shared_name)


def _variable_cell(node: Node, variable: Resource, content: Tensor) -> Cell:
    """The variable's cell, which is created at its first use.

    `content` is the tensor that is read or assigned there. The cell has that tensor's declared
    type, widened to cover the initial value. With no initial value, the variable starts as zeros.
    """
    context = node.scope.context
    if variable not in context.cells:
        type: Any = declared_type(content)
        if variable in context.initial_contents:
            (initial,) = context.initial_contents[variable]
            initial_type = types.type_of(initial)
            type = types.join_tensors(type, initial_type) if type.rank else initial_type
        else:
            context.constants.charge(math.prod(content.shape), type)
            initial = np.zeros(content.shape, type.dtype)
        context.cells[variable] = Cell(variable.name, type, initial.view())
    return context.cells[variable]


def _require_kind(resource: ValueOrResource, kind: str) -> None:
    if not isinstance(resource, Resource) or resource.kind != kind:
        raise RuleError(f"its first input must be a {kind}")


@operator("READ_VARIABLE", takes="resources")
def read_variable(node: Node, variable: Resource) -> Sequence[Value]:
    _require_kind(variable, "variable")
    assignments = node.scope.init_assignments
    if assignments and variable in assignments:
        return assignments[variable]
    cell = _variable_cell(node, variable, node.outputs[0])
    return node.builder.emit(control.READ_VARIABLE, [], {"variable": cell}, node.location)


@operator("ASSIGN_VARIABLE", takes="resources")
def assign_variable(node: Node, variable: Resource, x: Value) -> None:
    _require_kind(variable, "variable")
    if node.scope.init_assignments is not None:
        node.scope.init_assignments[variable] = [x]
        return
    cell = _variable_cell(node, variable, node.input_tensor(1))
    node.builder.emit(control.ASSIGN_VARIABLE, [x], {"variable": cell}, node.location)


@operator("HASHTABLE", takes="resources")
def hashtable(node: Node, *, table_id: int = 0) -> Resource:
    return Resource("table", str(table_id))


@operator("HASHTABLE_IMPORT", takes="resources")
def hashtable_import(node: Node, table: Resource, keys: Value, values: Value) -> None:
    """Fill a table. Any later import into the same table is ignored."""
    _require_kind(table, "table")
    if node.scope.init_assignments is not None:
        node.scope.init_assignments.setdefault(table, [keys, values])
    elif keys.constant is not None and values.constant is not None:
        node.scope.context.initial_contents.setdefault(table, [keys.constant, values.constant])
    else:
        raise RuleError("a table can be filled only with constants")


def _sorted_entries(node: Node, table: Resource) -> tuple[Array, Array]:
    """The table's keys, sorted, and their values. For a repeated key, the first value counts."""
    _require_kind(table, "table")
    if table not in node.scope.context.initial_contents:
        raise RuleError(f"nothing has filled table {table.name}")
    keys, values = node.scope.context.initial_contents[table]
    keys, first_indices = np.unique(keys, return_index=True)
    return keys, values.reshape(-1)[first_indices]


@operator("HASHTABLE_SIZE", takes="resources")
def hashtable_size(node: Node, table: Resource) -> Value:
    return node.constant([len(_sorted_entries(node, table)[0])], I64)


@operator("HASHTABLE_FIND", takes="resources")
def hashtable_find(node: Node, table: Resource, queries: Value, default: Value) -> Value:
    return tables.find(node, *_sorted_entries(node, table), queries, node.reshape(default, []))
