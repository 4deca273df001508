"""Joins tensors along an existing axis or a new one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, type_rules
from mlrt_ops.core.attributes import INT
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.dtypes import STRING
from mlrt_ops.core.gradient_rule import LinearRule
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.gradients import layout as gradients
from mlrt_ops.lowering import data_movement as lowering


def _common_shape(shapes: Sequence[Shape], skip: int | None = None) -> list[Dim]:
    """The shape that all of `shapes` have, ignoring axis `skip`. Static sizes win over symbols."""
    result = list(shapes[0])
    for shape in shapes[1:]:
        if len(shape) != len(result) or any(
            dims.differ(a, b)
            for i, (a, b) in enumerate(zip(result, shape, strict=True))
            if i != skip
        ):
            raise RuleError(f"cannot join shape {list(shapes[0])} with {list(shape)}")
        result = [b if isinstance(b, int) else a for a, b in zip(result, shape, strict=True)]
    return result


def _concatenate_shape(*shapes: Shape, axis: int) -> Sequence[Dim]:
    axis = type_rules.normalize_axis(axis, len(shapes[0]))
    result = _common_shape(shapes, axis)
    result[axis] = dims.total(shape[axis] for shape in shapes)
    return result


def _stack_shape(*shapes: Shape, axis: int) -> Sequence[Dim]:
    result = _common_shape(shapes)
    result.insert(type_rules.normalize_axis(axis, len(result) + 1), len(shapes))
    return result


def _concatenate_axis_map(use: KernelUse) -> list[AxisMap]:
    """Every axis stays in place, except the one along which several operands are joined."""
    joined = use.axes() if len(use.operands) > 1 else []
    return [
        axis_maps.right_aligned(use.first_operand_rank, use.first_operand_rank, joined)
        for _ in use.operands
    ]


def _stack_axis_map(use: KernelUse) -> list[AxisMap]:
    """Every axis is mapped. Those at or after the new axis move up by one."""
    new_axis = use.attributes["axis"] % use.result.rank
    return [
        [axis + (axis >= new_axis) for axis in range(use.first_operand_rank)] for _ in use.operands
    ]


def _prepare_stack(*parts: TensorType, axis: int) -> Callable[..., Any] | None:
    """A `run` without the checks of `np.stack`, which take most of its time on small parts."""
    dtype, rank = parts[0].dtype, parts[0].rank
    if dtype == STRING or any(x.dtype != dtype for x in parts):
        return None
    if rank:
        axis %= rank + 1
        with_new_axis = operator.itemgetter((*[slice(None)] * axis, None))
        return lambda *arrays: np.concatenate(list(map(with_new_axis, arrays)), axis)
    return lambda *numbers: np.array(numbers, dtype)


CONCATENATE = define(
    "np.concatenate",
    kind=KernelKind.COPY,
    run=lambda *parts, axis: np.concatenate(parts, axis),
    type_rule=tensor_rule(_concatenate_shape, type_rules.promote),
    arity=(1, None),
    attributes={"axis": INT(0)},
    symbolic_operands=slice(None),
    axis_map=_concatenate_axis_map,
    lowering=lowering.concatenate,
    gradient=LinearRule(gradients.concatenate),
    examples=[example((2, 3), (2, 3), (2, 3), axis=-1)],
)

define(
    "np.stack",
    kind=KernelKind.COPY,
    run=lambda *parts, axis: np.stack(parts, axis),
    type_rule=tensor_rule(_stack_shape, type_rules.promote),
    arity=(1, None),
    attributes={"axis": INT(0)},
    symbolic_operands=slice(None),
    prepare=_prepare_stack,
    axis_map=_stack_axis_map,
    lowering=lowering.stack,
    gradient=LinearRule(gradients.stack),
    examples=[example((2, 3), (2, 3), (2, 3), axis=-1)],
)
