"""Tensor lists, and the tensor arrays of TensorFlow 1.

A list takes one of three forms, which keep the loops that Keras writes in native code:

- A *dense* list is a tensor. It comes from unstacking one, and reading an element is indexing.
- Otherwise `items` is an mlrt list. Slots that are reserved but not yet written are left out of its
  end, so a loop that writes slot `i` on trip `i` only appends.
- A list of one reserved slot is a *log* of every write to that slot, so it too only appends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.frontends.emitter import I32, Size, dtype, is_small, rank, shape, static_values
from mlrt.frontends.lowerings import indexing
from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.frontends.saved_model.values import Output, Resource, TensorList
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError, TensorType, Type, UnrankedType


def _element_type(node: Node, element_dtype: DType, sizes: Value) -> Type:
    """The type for an element shape: -1, or a vector in which -1 is any size."""
    if not isinstance(sizes.type, TensorType) or not rank(sizes) or not is_small(sizes):
        return UnrankedType(element_dtype)
    elements = node.int_elements(sizes)
    known = (size if isinstance(size, int) and size >= 0 else UNKNOWN for size in elements)
    return TensorType(element_dtype, tuple(known))


def _list_of(x: Output) -> TensorList:
    if not isinstance(x, TensorList):
        raise RuleError("needs a tensor list")
    return x


def _new_list(node: Node, element: Type, reserved: Size) -> TensorList:
    return TensorList(node.emit("mlrt.list", element=element), element, reserved)


def _dense_list(x: Value) -> TensorList:
    element = types.erase_dim_names(TensorType(dtype(x), shape(x)[1:]))
    return TensorList(x, element, stored=element)


def _scalar(node: Node, x: Output) -> Size:
    return node.int_elements(node.tensor(x), 1)[0]


def _zeros(node: Node, element: Type, leading: Sequence[int] = ()) -> Value:
    """Zeros of the type `element`, in which an unknown size is 0."""
    element_dtype: Any = types.dtype_of(element)
    sizes = [size if isinstance(size, int) else 0 for size in types.shape_of(element)]
    return node.emit("np.full", node.zero(element_dtype), shape=[*leading, *sizes])


def _grow(node: Node, items: Value, length: Size, fill: Value) -> Value:
    """Append `fill` to an mlrt list until it has at least `length` items."""

    def is_short(items: Value) -> Value:
        return node.emit("np.less", node.emit("mlrt.list_length", items), length)

    def append(carried: Sequence[Value]) -> Sequence[Value]:
        longer = node.emit("mlrt.list_append", carried[0], fill)
        return [longer, is_short(longer)]

    return node.context.module.emit_while(node, is_short(items), [items], append)[0]


def plain(node: Node, x: TensorList) -> TensorList:
    """`x` as an mlrt list with exactly one item for each slot. Unwritten slots hold zeros."""
    items = x.items
    if x.is_dense:
        items = node.emit("mlrt.list_unstack", items)
    elif x.reserved != 0:
        items = _grow(node, items, x.reserved, _zeros(node, x.stored or x.element))
        if x.reserved == 1:
            items = node.emit("mlrt.list", node.emit("mlrt.list_get", items, -1))
    return TensorList(items, x.element, stored=x.stored)


def _admit(node: Node, x: TensorList, item: Output) -> tuple[TensorList, Value]:
    """Check an item that is about to be stored in `x`, and note its type there."""
    value = node.with_type(node.tensor(item), x.element)
    stored = types.erase_dim_names(types.join(x.stored or value.type, value.type))
    return attrs.evolve(x, stored=stored, next_indices=()), value


def _appended(node: Node, x: TensorList, item: Output) -> TensorList:
    x, value = _admit(node, x, item)
    return attrs.evolve(x, items=node.emit("mlrt.list_append", x.items, value))


@operator("EmptyTensorList")
def empty_list(node: Node, sizes: Value, limit: Value, *, element_dtype: DType) -> TensorList:
    return _new_list(node, _element_type(node, element_dtype, sizes), 0)


@operator("TensorListReserve")
def reserve(node: Node, sizes: Value, count: Value, *, element_dtype: DType) -> TensorList:
    return _new_list(node, _element_type(node, element_dtype, sizes), _scalar(node, count))


@operator("TensorListFromTensor")
def from_tensor(node: Node, x: Value, sizes: Value) -> TensorList:
    return _dense_list(x)


@operator("TensorListLength", handles=True)
def length(node: Node, handle: Output) -> Value:
    if (x := _list_of(handle)).is_dense or x.reserved != 0:
        size = node.size(x.items, 0) if x.is_dense else x.reserved
        return node.cast(node.reshape(node.size_vector([size]), []), I32)
    return node.cast(node.emit("mlrt.list_length", x.items), I32)


@operator("TensorListElementShape", handles=True)
def element_shape(node: Node, handle: Output, *, shape_type: DType) -> Value:
    element = _list_of(handle).element
    sizes = [size if isinstance(size, int) else -1 for size in types.shape_of(element)]
    return node.constant(sizes if isinstance(element, TensorType) else -1, shape_type)


@operator("TensorListGetItem", handles=True)
def get_item(node: Node, handle: Output, index: Output, sizes: Output = None) -> Value:
    x, position = _list_of(handle), node.tensor(index)
    if x.is_dense:
        return node.getitem(x.items, [position])
    element = x.stored or x.element
    if x.reserved in (0, 1):
        items = plain(node, x).items
    else:  # Filling every reserved slot for each read would make a loop take quadratic time.
        position = _check_reserved(
            node, x, indexing.check_non_negative(node, node.to_int64(position))
        )
        items = _grow(node, x.items, node.emit("np.add", position, 1), _zeros(node, element))
    return node.with_type(node.emit("mlrt.list_get", items, position), element)


def _check_reserved(node: Node, x: TensorList, position: Value) -> Value:
    is_inside = node.emit("np.less", position, x.reserved)
    return node.ensure(position, is_inside, "the index is beyond the end of the list")


@operator("TensorListSetItem", handles=True)
def set_item(
    node: Node,
    handle: Output,
    index: Output,
    item: Output,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> TensorList:
    x, position, may_grow = _list_of(handle), node.tensor(index), resize_if_index_out_of_bounds
    if may_grow and (x.is_dense or x.reserved != 0):
        x = plain(node, x)
    if x.reserved == 1 or position in x.next_indices:
        return _appended(node, x, item)
    x, value = _admit(node, x, item)
    position = indexing.check_non_negative(node, node.to_int64(position))
    if x.is_dense:
        row = node.reshape(value, node.sizes(x.items)[1:])  # It must not be broadcast.
        return attrs.evolve(x, items=node.setitem(x.items, [position], row))
    items = x.items
    if may_grow or x.reserved != 0:
        if not may_grow:
            position = _check_reserved(node, x, position)
        zeros = node.emit("np.full", node.zero(dtype(value)), node.emit("np.shape", value))
        items = _grow(node, items, node.emit("np.add", position, 1), zeros)
    return attrs.evolve(x, items=node.emit("mlrt.list_set", items, position, value))


@operator("TensorListPushBack", handles=True)
def push_back(node: Node, handle: Output, item: Output) -> TensorList:
    return _appended(node, plain(node, _list_of(handle)), item)


@operator("TensorListPopBack", handles=True)
def pop_back(node: Node, handle: Output, sizes: Output) -> Sequence[Output]:
    x = plain(node, _list_of(handle))
    shorter = attrs.evolve(x, items=node.emit("mlrt.list_erase", x.items, -1))
    return [shorter, get_item(node, x, node.constant(-1))]


@operator("TensorListStack", handles=True)
def stack(node: Node, handle: Output, sizes: Output = None) -> Value:
    if (x := _list_of(handle)).is_dense:
        return x.items
    element = x.stored or x.element
    if x.stored is None and sizes is not None:
        element = types.refine(
            element, _element_type(node, dtype(_zeros(node, element)), node.tensor(sizes))
        )
    stacked = node.emit("mlrt.list_stack", x.items, _zeros(node, element, [0]))
    if not isinstance(element, TensorType):
        return stacked if x.reserved == 0 else node.emit("mlrt.list_stack", plain(node, x).items)
    stacked = node.with_type(stacked, TensorType(element.dtype, (UNKNOWN, *element.shape)))
    if x.reserved == 0:
        return stacked
    if x.reserved == 1:
        stacked = node.getitem(stacked, [slice(-1, None)])
    written, *row_sizes = node.sizes(stacked)
    missing = node.compute_size(
        "np.maximum", node.compute_size("np.subtract", x.reserved, written), 0
    )
    zeros = [0] * len(row_sizes)
    widths = node.size_vector([0, *zeros]), node.size_vector([missing, *zeros])
    padded = node.emit("np.pad", stacked, node.zero(element.dtype), *widths)
    return node.reshape(padded, [x.reserved, *row_sizes])


@operator("TensorListGather", handles=True)
def gather(node: Node, handle: Output, indices: Output, sizes: Output = None) -> Value:
    return indexing.gather(node, stack(node, handle, sizes), node.tensor(indices))


@operator("TensorListScatterV2", "TensorListScatter")
def scatter(
    node: Node, x: Value, indices: Value, sizes: Value, count: Value | None = None
) -> TensorList:
    indices = node.to_int64(indices)
    last = node.emit("nn.reduce_max", node.emit("np.concatenate", indices, np.array([-1])))
    least = 0 if count is None else _scalar(node, count)
    return _scattered(
        node, x, indices, node.compute_size("np.maximum", node.emit("np.add", last, 1), least)
    )


def _scattered(node: Node, x: Value, indices: Value, count: Size) -> TensorList:
    """A list of `count` slots, of which those at `indices` have the rows of `x`."""
    sizes = node.size_vector([count, *node.sizes(x)[1:]])
    zeros = node.emit("np.full", node.zero(dtype(x)), sizes)
    return _dense_list(node.setitem(zeros, [indexing.check_non_negative(node, indices)], x))


@operator("TensorListScatterIntoExistingList", handles=True)
def scatter_into(node: Node, handle: Output, rows: Output, indices: Output) -> TensorList:
    x, values, positions = _list_of(handle), node.tensor(rows), node.tensor(indices)
    if x.stored is None:
        return scatter(node, values, positions, positions, length(node, x))
    index = [indexing.check_non_negative(node, positions)]
    return _dense_list(node.setitem(stack(node, x), index, values))


@operator("TensorListSplit")
def split(node: Node, x: Value, sizes: Value, lengths: Value) -> TensorList:
    items = node.emit("mlrt.list_split", x, lengths)
    element = types.innermost_type(items.type)
    return TensorList(items, element, stored=element)


@operator("TensorListConcatV2", "TensorListConcat", handles=True)
def concatenate(node: Node, handle: Output, *hints: Output) -> Sequence[Value]:
    x = plain(node, _list_of(handle))
    element = x.stored or x.element
    empty = node.getitem(_zeros(node, element), [slice(0)]) if types.shape_of(element) else None
    joined = node.emit("mlrt.list_concatenate", x.items, empty)
    if isinstance(element, TensorType):
        joined = node.with_type(joined, TensorType(element.dtype, (UNKNOWN, *element.shape[1:])))
    return [joined, node.emit("mlrt.list_sizes", x.items)]


# In TensorFlow 1, each operator takes a handle, and a *flow* that orders it after the last write.
# Here the flow is the list itself.


@attrs.define(eq=False)
class _ArrayHandle(Resource):
    grows: bool


@operator("TensorArrayV3")
def tensor_array(
    node: Node, count: Value, *, dtype: DType, element_shape: Shape | None, dynamic_size: bool
) -> Sequence[Output]:
    flow = _new_list(node, protos.tensor_type(dtype, element_shape), _scalar(node, count))
    return [_ArrayHandle(node.step.node.name, dynamic_size), flow]


@operator("TensorArrayWriteV3", handles=True)
def array_write(node: Node, handle: _ArrayHandle, index: Output, x: Output, flow: Output) -> Output:
    return set_item(node, flow, index, x, resize_if_index_out_of_bounds=handle.grows)


@operator("TensorArrayScatterV3", handles=True)
def array_scatter(node: Node, handle: Output, indices: Output, x: Output, flow: Output) -> Output:
    rows, positions = node.tensor(x), node.tensor(indices)
    if _list_of(flow).stored is None and _is_range(positions, shape(rows)[0]):
        return _dense_list(rows)
    return scatter_into(node, flow, rows, positions)


def _is_range(x: Value, count: dims.Dim) -> bool:
    """Whether `x` is known to be 0, 1, ... up to `count`, as it is for an unstacked tensor."""
    if (values := x.constant) is not None:
        return len(values) == count and bool((values == np.arange(len(values))).all())
    while x.op is not None and x.op.name == "np.astype":
        x = x.op.operands[0]
    if x.op is None or x.op.name != "np.arange" or shape(x) != (count,):
        return False
    return [static_values(bound) for bound in x.op.operands[::2]] == [[0], [1]]


@operator("TensorArrayReadV3", handles=True)
def array_read(node: Node, handle: Output, index: Output, flow: Output) -> Value:
    return get_item(node, flow, index)


@operator("TensorArrayGatherV3", handles=True)
def array_gather(node: Node, handle: Output, indices: Output, flow: Output) -> Value:
    stacked, positions = stack(node, flow), node.tensor(indices)
    is_whole = isinstance(stacked.type, TensorType) and _is_range(positions, shape(stacked)[0])
    return stacked if is_whole else indexing.gather(node, stacked, positions)


@operator("TensorArrayConcatV3", handles=True)
def array_concatenate(node: Node, handle: Output, flow: Output) -> Sequence[Value]:
    return concatenate(node, flow)


@operator("TensorArraySizeV3", handles=True)
def array_size(node: Node, handle: Output, flow: Output) -> Value:
    return length(node, flow)
