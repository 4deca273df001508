"""Variables, and the restoring of their values from the checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt.frontends.emitter import I32
from mlrt.frontends.lowerings import indexing
from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.operators.indexing import COMBINE, update_slice
from mlrt.frontends.saved_model.registry import operator
from mlrt.frontends.saved_model.values import Output, Reference, Resource, Stored, Variable
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # The `shared_name` of an unshared resource.
_ROW_COMBINE = {**COMBINE, "Mul": "multiply"}


def shared_resource(node: Node, make: Callable[[str], Resource]) -> Resource:
    """The resource that a node creates or refers to. `make` creates it, given its name."""
    definition = node.step.node
    name = definition.attributes.get("shared_name", "")
    if not name or name == _ANONYMOUS:
        return node.context.shared(id(definition.attributes), lambda: make(definition.name))
    key = (definition.attributes.get("container", ""), name, "Table" in node.op)
    return node.context.shared(key, lambda: make(name))


@operator("VarHandleOp", handles=True)
def var_handle(node: Node, *, dtype: DType, shape: Shape | None) -> Resource:
    return shared_resource(node, lambda name: Variable(name, protos.tensor_type(dtype, shape)))


@operator("VariableV2", "Variable", handles=True)
def variable_v2(node: Node, *, dtype: DType, shape: Shape | None) -> Reference:
    if node.op == "Variable" and shape == ():  # This old operator writes no shape as a scalar's.
        shape = None
    return Reference(_variable_of(var_handle(node, dtype=dtype, shape=shape)))


def _variable_of(handle: Output) -> Variable:
    variable = handle.variable if isinstance(handle, Reference) else handle
    if not isinstance(variable, Variable):
        raise RuleError("its first input must be a variable")
    return variable


@operator("ReadVariableOp", handles=True)
def read_variable(node: Node, handle: Output) -> Value:
    return node.read(_variable_of(handle))


@operator("VarIsInitializedOp", "IsVariableInitialized", handles=True)
def is_initialized(node: Node, handle: Output) -> Value:
    return node.constant(_variable_of(handle).initial is not None)


@operator("VariableShape", handles=True)
def variable_shape(node: Node, handle: Output, *, out_type: DType = I32) -> Value:
    return node.cast(node.emit("np.shape", read_variable(node, handle)), out_type)


@operator("ResourceGather", handles=True)
def resource_gather(node: Node, handle: Output, indices: Output, *, batch_dims: int = 0) -> Value:
    table, rows = read_variable(node, handle), node.tensor(indices)
    return indexing.gather(node, table, rows, axis=batch_dims, batch_dims=batch_dims)


@operator("ResourceGatherNd", handles=True)
def resource_gather_nd(node: Node, handle: Output, indices: Output) -> Value:
    return indexing.gather_nd(node, read_variable(node, handle), node.tensor(indices))


@operator("AssignVariableOp", "Assign", handles=True, effects=True)
def assign(node: Node, handle: Output, x: Output) -> Reference:
    variable = _variable_of(handle)
    if node.scope.is_initializer:
        variable.initial, variable.failure = node.known(x), None
        return Reference(variable)
    node.context.written.add(variable)
    value = node.tensor(x)
    if variable in node.context.mutable:  # Otherwise the signature will be translated again.
        attributes = {"variable": node.context.cell(variable)}
        node.builder.emit(control.ASSIGN_VARIABLE, [value], attributes, node.location)
    return Reference(variable, value)


def _update(node: Node, handle: Output, update: Callable[[Value], Value]) -> Reference:
    """Replace a variable's value by `update` of it, atomically, so that no change is lost."""
    variable, context = _variable_of(handle), node.context
    if node.scope.is_initializer or variable not in context.mutable:
        return assign(node, handle, update(node.read(variable)))
    context.written.add(variable)
    cell: Any = context.cell(variable)
    return Reference(variable, context.module.emit_update(node, cell, update))


@operator("AssignAddVariableOp", "AssignAdd", handles=True, effects=True)
@operator("AssignSubVariableOp", "AssignSub", handles=True, effects=True)
def assign_add(node: Node, handle: Output, x: Output) -> Reference:
    kernel, change = "np.add" if "Add" in node.op else "np.subtract", node.tensor(x)
    return _update(
        node,
        handle,
        lambda old: node.emit(kernel, old, node.with_type(change, _variable_of(handle).type)),
    )


@operator(*(f"ResourceScatter{kind}" for kind in _ROW_COMBINE), handles=True, effects=True)
@operator(*(f"Scatter{kind}" for kind in _ROW_COMBINE), handles=True, effects=True)
def scatter(node: Node, handle: Output, indices: Output, updates: Output) -> Reference:
    rows, values = indexing.check_non_negative(node, node.tensor(indices)), node.tensor(updates)
    combine = _ROW_COMBINE[node.op.partition("Scatter")[2]]
    return _update(node, handle, lambda old: node.setitem(old, [rows], values, combine))


@operator(*(f"ResourceScatterNd{kind}" for kind in COMBINE), handles=True, effects=True)
def scatter_nd(node: Node, handle: Output, indices: Output, updates: Output) -> Reference:
    index, values = indexing.split_coordinates(node, node.tensor(indices)), node.tensor(updates)
    combine = COMBINE[node.op.partition("ScatterNd")[2]]
    return _update(node, handle, lambda old: node.setitem(old, index, values, combine))


@operator("ResourceStridedSliceAssign", "StridedSliceAssign", handles=True, effects=True)
def assign_slice(node: Node, handle: Output, *inputs: Output) -> Reference:
    *bounds, values = map(node.tensor, inputs)
    return _update(node, handle, lambda old: update_slice(node, old, *bounds, values))


@operator("RestoreV2", handles=True)
def restore(node: Node, prefix: Output, names: Output, slices: Output) -> Sequence[Stored]:
    """The tensors that the model's own checkpoint has under `names`, whatever `prefix` says."""
    if not node.scope.is_initializer:
        raise RuleError("mlrt never lets a model touch files")
    bundle = node.context.open_bundle()
    pairs = zip(node.known(names).array.flat, node.known(slices).array.flat, strict=True)
    return [
        Stored(lambda name=name, part=part: bundle.read(name)[_slice_of(part)])  # type: ignore[misc]
        for name, part in pairs
    ]


def _slice_of(specification: str) -> tuple[Any, ...]:
    """The index of a partition such as "10 4 5,3:-": a shape, then starts and lengths."""
    extents = specification.rpartition(" ")[2].split(":") if specification else []
    numbers = (None if extent == "-" else list(map(int, extent.split(","))) for extent in extents)
    return (*(slice(x[0], x[0] + x[1]) if x else slice(None) for x in numbers), ...)
