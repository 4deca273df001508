"""Kernels on tensor lists. Lists are immutable: a kernel that changes one returns a new list."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules, types
from mlrt_ops.core.attributes import INT, TYPE, Attributes
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Kernel, KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import TENSOR, ListType, RuleError, TensorList, TensorType, Type
from mlrt_ops.core.work import free
from mlrt_ops.gradients import lists as gradients

_PAIR = TensorList([np.zeros((2, 3), np.float32), np.ones((2, 3), np.float32)])


def _element(type: Type) -> Type:
    if not isinstance(type, ListType):
        raise RuleError(f"needs a tensor list, got {type}")
    return type.element


def _tensor_element(type: Type) -> Type:
    if not types.is_tensor(element := _element(type)):
        raise RuleError(f"needs a list of tensors, got {type}")
    return element


def _common_element(a: Type, b: Type) -> Type:
    """The most precise element type that includes `a` and `b`.

    Lists nest where a gradient saves the values of a loop inside a loop.
    """
    if isinstance(a, ListType) and isinstance(b, ListType):
        return ListType(_common_element(a.element, b.element))
    for type in (a, b):
        if not types.is_tensor(type):
            raise RuleError(f"a list holds tensors, got {type}")
    left, right = types.dtype_of(a), types.dtype_of(b)
    if left is not None and right is not None and left != right:
        raise RuleError(f"a list holds one dtype, got {a} and {b}")
    return types.erase_dim_names(types.join_tensors(a, b))


def _check_position(type: Type) -> None:
    dtype = types.dtype_of(type)
    scalar = not isinstance(type, TensorType) or type.rank == 0
    if type != TENSOR and (dtype is None or not dtypes.is_integer(dtype) or not scalar):
        raise RuleError(f"a position must be an integer scalar, got {type}")


def _new_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    element_types = [*operands, *filter(None, [attributes["element"]])]
    if not element_types:
        raise RuleError("an empty list needs its type, such as {element = tensor<4xf32>}")
    return (ListType(functools.reduce(_common_element, element_types, element_types[0])),)


def _get_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    _check_position(operands[1])
    return (_element(operands[0]),)


def _store_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    """The type rule of a kernel that takes a list, an optional position, and an item to store."""
    for position in operands[1:-1]:
        _check_position(position)
    return (ListType(_common_element(_element(operands[0]), operands[-1])),)


def _set(items: TensorList, index: Any, item: Array) -> TensorList:
    items[operator.index(index)]  # Raises if it is out of range.
    changed = items.items()
    changed[index] = item
    return TensorList(changed)


def _insert(items: TensorList, index: Any, item: Array) -> TensorList:
    if index == len(items):
        return items.append(item)
    items[operator.index(index)]  # Raises if it is out of range.
    changed = items.items()
    changed.insert(index, item)
    return TensorList(changed)


def _erase(items: TensorList, index: Any) -> TensorList:
    items[operator.index(index)]  # Raises if it is out of range.
    if index in (-1, len(items) - 1):
        return items.without_last()
    changed = items.items()
    del changed[index]
    return TensorList(changed)


def _split(x: Array, sizes: Array, axis: int) -> TensorList:
    """Split `x` along `axis`. `sizes` lists the parts' sizes, or is that of all but the last."""
    axis = type_rules.normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    if sizes.ndim == 0 and sizes > 0:
        edges = [*range(0, length, int(sizes)), length]
    elif sizes.ndim == 1 and (sizes >= 0).all() and sum(sizes.tolist()) == length:
        edges = [0, *itertools.accumulate(sizes.tolist())]
    else:
        raise RuleError(f"cannot split {length} elements into parts of {sizes}")
    outer = [slice(None)] * axis
    return TensorList([x[(*outer, slice(*pair))] for pair in itertools.pairwise(edges)])


def _split_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    def part_shape(x: Shape, sizes: Shape, axis: int) -> Shape:
        axis = type_rules.normalize_axis(axis, len(x))
        return (*x[:axis], UNKNOWN, *x[axis + 1 :])

    return (
        ListType(
            types.erase_dim_names(
                tensor_rule(part_shape, type_rules.require_integer_indices)(operands, attributes)[0]
            )
        ),
    )


def _length_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    _element(operands[0])
    return (TensorType(dtypes.I64, ()),)


def _sizes_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    _tensor_element(operands[0])
    return (TensorType(dtypes.I64, (UNKNOWN,)),)


def _unstack_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    element = _tensor_element(ListType(_common_element(operands[0], operands[0])))
    if isinstance(element, TensorType):
        type_rules.normalize_axis(0, element.rank)
        element = TensorType(element.dtype, element.shape[1:])
    return (ListType(element),)


def _define_join(name: str, function: Any, adds_axis: bool) -> Kernel:
    """Define a kernel that joins a list's items with `function`: `np.stack` or `np.concatenate`."""

    def rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
        element = _tensor_element(operands[0])
        if not isinstance(element, TensorType):
            return (element,)
        axis = type_rules.normalize_axis(attributes["axis"], element.rank + adds_axis)
        rest = element.shape[axis + (not adds_axis) :]
        return (TensorType(element.dtype, (*element.shape[:axis], UNKNOWN, *rest)),)

    def run(items: TensorList, *empty: Array, axis: int, result: Type) -> Any:
        if len(items):
            return function(items.items(), axis, casting="no")
        if empty:
            types.check(empty[0], result, {})
            return empty[0].copy()
        if isinstance(result, TensorType):
            shape: Any = [0 if i == axis % result.rank else n for i, n in enumerate(result.shape)]
            if dims.static_size(shape) is not None:
                return np.empty(shape, result.dtype)
        raise RuleError("the list is empty, and the shape of its elements is not known")

    return define(
        name,
        kind=KernelKind.LIST,
        run=run,
        type_rule=rule,
        arity=(1, 2),  # A second operand is the result for an empty list.
        attributes={"axis": INT(0)},
        takes_result_type=True,
        gradient=gradients.STACK if adds_axis else gradients.CONCATENATE,
        examples=[example(_PAIR), example(_PAIR, axis=-1)],
    )


NEW_LIST = define(
    "mlrt.list",
    kind=KernelKind.LIST,
    run=lambda *items, element: TensorList(list(items)),
    type_rule=_new_rule,
    arity=(0, None),
    attributes={"element": TYPE(None)},
    work=free,
    aliases=True,
    gradient=gradients.NEW,
    examples=[example((2, 3), (4, 3)), example(element=TensorType(dtypes.F32, (2,)))],
)
APPEND = define(
    "mlrt.list_append",
    kind=KernelKind.LIST,
    run=TensorList.append,
    type_rule=_store_rule,
    arity=(2, 2),
    work=free,
    aliases=True,
    gradient=gradients.APPEND,
    examples=[example(_PAIR, (2, 3))],
)
GET = define(
    "mlrt.list_get",
    kind=KernelKind.LIST,
    run=lambda items, index: items[operator.index(index)],
    type_rule=_get_rule,
    arity=(2, 2),
    work=free,
    aliases=True,
    shape_operands=slice(1, 2),
    gradient=gradients.GET,
    examples=[example(_PAIR, np.int64(-1))],
)
SET = define(
    "mlrt.list_set",
    kind=KernelKind.LIST,
    run=_set,
    type_rule=_store_rule,
    arity=(3, 3),
    work=free,
    aliases=True,
    shape_operands=slice(1, 2),
    gradient=gradients.SET,
    examples=[example(_PAIR, np.int64(1), (5, 3))],
)
INSERT = define(
    "mlrt.list_insert",
    kind=KernelKind.LIST,
    run=_insert,
    type_rule=_store_rule,
    arity=(3, 3),
    work=free,
    aliases=True,
    shape_operands=slice(1, 2),
    gradient=gradients.INSERT,
    examples=[example(_PAIR, np.int64(-1), (5, 3))],
)
ERASE = define(
    "mlrt.list_erase",
    kind=KernelKind.LIST,
    run=_erase,
    type_rule=lambda operands, attributes: (ListType(_get_rule(operands, attributes)[0]),),
    arity=(2, 2),
    work=free,
    aliases=True,
    shape_operands=slice(1, 2),
    gradient=gradients.ERASE,
    examples=[example(_PAIR, np.int64(0))],
)
define(
    "mlrt.list_split",
    kind=KernelKind.LIST,
    run=_split,
    type_rule=_split_rule,
    arity=(2, 2),
    attributes={"axis": INT(0)},
    work=free,
    aliases=True,
    shape_operands=slice(1, 2),
    gradient=gradients.SPLIT,
    examples=[example((5, 2), np.int64(2)), example((2, 3), np.array([1, 0, 2]), axis=-1)],
)
LENGTH = define(
    "mlrt.list_length",
    kind=KernelKind.LIST,
    run=lambda items: np.int64(len(items)),
    type_rule=_length_rule,
    work=free,
    examples=[example(_PAIR)],
)
define(
    "mlrt.list_sizes",  # The size of each item along `axis`.
    kind=KernelKind.LIST,
    run=lambda items, axis: np.array([item.shape[axis] for item in items.items()], dtypes.I64),
    type_rule=_sizes_rule,
    attributes={"axis": INT(0)},
    work=free,
    examples=[example(_PAIR, axis=-1)],
)
UNSTACK = define(
    "mlrt.list_unstack",
    kind=KernelKind.LIST,
    run=lambda x: TensorList([x[index, ...] for index in range(len(x))]),
    type_rule=_unstack_rule,
    aliases=True,
    gradient=gradients.UNSTACK,
    examples=[example((3, 2))],
)
STACK = _define_join("mlrt.list_stack", np.stack, adds_axis=True)
_define_join("mlrt.list_concatenate", np.concatenate, adds_axis=False)
