"""Operators that run other subgraphs, and the variables and tables that outlive a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.frontends.tflite import tensors
from mlrt.frontends.tflite.records import Tensor
from mlrt.frontends.tflite.registry import Node, Resource, operator
from mlrt.frontends.tflite.subgraphs import Held
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.effects import is_droppable
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims, types
from mlrt_ops.core.dtypes import I64, Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType


def _data(held: Sequence[Held]) -> list[Value]:
    return [x for x in held if isinstance(x, Value)]


def _refilled(like: Sequence[Held], values: Sequence[Value]) -> list[Held]:
    """`like`, with its resources as they are and its tensors replaced."""
    rest = iter(values)
    return [next(rest) if isinstance(x, Value) else x for x in like]


def _same_resources(a: Sequence[Held], b: Sequence[Held]) -> None:
    if [isinstance(x, Value) or x for x in a] != [isinstance(x, Value) or x for x in b]:
        raise RuleError("its subgraphs disagree on how many values there are, or which resources")


@operator("IF", takes="resources")
def if_(
    node: Node,
    condition: Value,
    *arguments: Held,
    then_subgraph_index: int,
    else_subgraph_index: int,
) -> Sequence[Held]:
    results: list[list[Held]] = []

    def branch(index: int) -> list[Value]:
        results.append(node.frame.call(index, arguments))
        _same_resources(results[0], results[-1])
        return _data(results[-1])

    branches = (lambda: branch(then_subgraph_index), lambda: branch(else_subgraph_index))
    chosen = node.frame.importer.functions.choose(node, condition, *branches)
    return _refilled(results[0], chosen)


@operator("WHILE", takes="resources")
def while_(
    node: Node, *arguments: Held, cond_subgraph_index: int, body_subgraph_index: int
) -> Sequence[Held]:
    frame, body = node.frame, node.frame.callee(body_subgraph_index)
    if not len(arguments) == len(body.inputs) == len(body.outputs):
        raise RuleError(f"its body must take and give {len(arguments)} values")
    # What the body hands back untouched is not carried, so weights stay constants.
    changing = [
        at
        for at, x in enumerate(arguments)
        if isinstance(x, Value) and body.inputs[at] != body.outputs[at]
    ]

    def state(carried: Sequence[Value]) -> list[Held]:
        changed = dict(zip(changing, carried, strict=True))
        return [changed.get(at, x) for at, x in enumerate(arguments)]

    def condition(values: Sequence[Held]) -> Value:
        if len(flags := _data(frame.call(cond_subgraph_index, values))) != 1:
            raise RuleError("its condition must give one tensor")
        return flags[0]

    def step(carried: Sequence[Value]) -> list[Value]:
        following = frame.call(body_subgraph_index, state(carried))
        _same_resources(arguments, following)
        return [*_data([following[at] for at in changing]), condition(following)]

    start = _data([arguments[at] for at in changing])
    return state(frame.importer.functions.repeat(node, condition(arguments), start, step))


@operator("STABLEHLO_COMPOSITE", takes="resources")
def composite(node: Node, *arguments: Held, decomposition_subgraph_index: int) -> Sequence[Held]:
    return node.frame.call(decomposition_subgraph_index, arguments)


@operator("CALL_ONCE", takes="resources")
def call_once(node: Node, *, init_subgraph_index: int) -> None:
    """Runs now: what it stores is what the variables and tables start with."""
    importer, ops = node.frame.importer, node.builder.ops
    if init_subgraph_index in importer.initialized:
        return
    importer.initialized.add(init_subgraph_index)
    start = len(ops)
    assigned: dict[Resource, Sequence[Value]] = {}
    node.frame.call(init_subgraph_index, [], assigned=assigned)
    arrays = _evaluate(node, ops[start:])
    del ops[start:]
    for resource, values in assigned.items():
        importer.initial[resource] = initial = [arrays[value] for value in values]
        if cell := importer.cells.get(resource):
            cell.swap(cell.admit(initial[0].view()))


def _evaluate(node: Node, ops: Sequence[Op]) -> dict[Value, Array]:
    arrays: dict[Value, Array] = {}
    for op in ops:
        type = op.results[0].type if is_droppable(op) else None
        if not isinstance(type, TensorType) or (size := dims.static_size(type.shape)) is None:
            raise RuleError("it may compute only tensors of fixed shape, with no branch or loop")
        assert isinstance(op.definition, Kernel)
        node.frame.importer.constants.spend(size, type)
        run = op.definition.bind(op.operand_types, op.attributes)
        with np.errstate(all="ignore"):
            arrays[op.results[0]] = np.asarray(run(*(arrays[value] for value in op.operands)))
    return arrays


@operator("VAR_HANDLE", takes="resources")
def var_handle(node: Node, *, container: str = "", shared_name: str = "") -> Resource:
    return Resource("variable", f"{container}/{shared_name}" if container else shared_name)


def _cell(node: Node, variable: Resource, content: Tensor) -> dict[str, Cell]:
    """Its type is the one declared where it is first used, if that takes in its first value."""
    importer = node.frame.importer
    if variable not in importer.cells:
        type: Any = tensors.declared_type(content)
        if variable in importer.initial:
            (initial,) = importer.initial[variable]
            type = (
                types.covering(type, types.type_of(initial))
                if type.rank
                else types.type_of(initial)
            )
        else:
            importer.constants.spend(math.prod(content.shape), type)
            initial = np.zeros(content.shape, type.dtype)
        importer.cells[variable] = Cell(variable.name, type, initial.view())
    return {"variable": importer.cells[variable]}


def _require(resource: Held, kind: str) -> None:
    if not isinstance(resource, Resource) or resource.kind != kind:
        raise RuleError(f"its first input must be a {kind}")


@operator("READ_VARIABLE", takes="resources")
def read_variable(node: Node, variable: Resource) -> Sequence[Value]:
    _require(variable, "variable")
    if variable in (node.frame.assigned or {}):
        return (node.frame.assigned or {})[variable]
    given = _cell(node, variable, node.outputs[0])
    return node.builder.emit(control.READ_VARIABLE, [], given, node.location)


@operator("ASSIGN_VARIABLE", takes="resources")
def assign_variable(node: Node, variable: Resource, x: Value) -> None:
    _require(variable, "variable")
    if node.frame.assigned is not None:
        node.frame.assigned[variable] = [x]
        return
    given = _cell(node, variable, node.frame.subgraph.tensors[node.operator.inputs[1]])
    node.builder.emit(control.ASSIGN_VARIABLE, [x], given, node.location)


@operator("HASHTABLE", takes="resources")
def hashtable(node: Node, *, table_id: int = 0) -> Resource:
    return Resource("table", str(table_id))


@operator("HASHTABLE_IMPORT", takes="resources")
def hashtable_import(node: Node, table: Resource, keys: Value, values: Value) -> None:
    """Only the first import into a table counts."""
    _require(table, "table")
    if node.frame.assigned is not None:
        node.frame.assigned.setdefault(table, [keys, values])
    elif keys.constant is not None and values.constant is not None:
        node.frame.importer.initial.setdefault(table, [keys.constant, values.constant])
    else:
        raise RuleError("a table can be filled only with constants")


def _entries(node: Node, table: Resource) -> tuple[Array, Array]:
    """The keys in order, each with the first value that it was given."""
    _require(table, "table")
    if table not in node.frame.importer.initial:
        raise RuleError(f"nothing has filled table {table.name}")
    keys, values = node.frame.importer.initial[table]
    keys, firsts = np.unique(keys, return_index=True)
    return keys, values.reshape(-1)[firsts]


@operator("HASHTABLE_SIZE", takes="resources")
def hashtable_size(node: Node, table: Resource) -> Value:
    return node.constant([len(_entries(node, table)[0])], I64)


@operator("HASHTABLE_FIND", takes="resources")
def hashtable_find(node: Node, table: Resource, wanted: Value, default: Value) -> Value:
    keys, values = map(node.constant, _entries(node, table))
    default = node.reshape(default, [])
    if not (count := node.size(keys, 0)):
        return node.emit("np.full", default, node.emit("np.shape", wanted))
    places = node.emit(
        "np.minimum",
        node.emit("np.searchsorted", keys, wanted),
        node.compute("np.subtract", count, 1),
    )
    found = node.emit("np.equal", node.emit("np.take", keys, places), wanted)
    return node.emit("np.where", found, node.emit("np.take", values, places), default)
