"""Kernels that take a tensor, a list or an optional alike. Differentiation emits them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.gradient_rule import SHAPE_ONLY, LinearRule, ZeroGradient
from mlrt_ops.core.kernel import KernelKind, define, example
from mlrt_ops.core.types import RuleError, TensorList, TensorType, Type
from mlrt_ops.core.work import free, per_result
from mlrt_ops.gradients.combinators import pass_through
from mlrt_ops.gradients.optionals import SELECT
from mlrt_ops.lowering import data_movement as lowering

_ITEMS = TensorList([np.ones((2, 3), np.float32), np.zeros((2, 3), np.float32)])


def _first_operand_type(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    """The first operand's type without its known elements. The others must be compatible."""
    for operand in operands:
        if not types.is_data(operand):
            raise RuleError(f"needs a tensor, a list or an optional, got {operand}")
        types.join(operand, operands[0])
    return (types.forget_values(operands[0]),)


STOP_GRADIENT = define(
    "mlrt.stop_gradient",  # Compilation keeps it, as a program may be differentiated later.
    kind=KernelKind.ELEMENTWISE,
    run=lambda x: x,
    type_rule=_first_operand_type,
    work=free,
    aliases=True,
    scalar_expr=lambda x: x,
    widens_float16=True,
    axis_map=axis_maps.elementwise,
    gradient=ZeroGradient("that is its purpose"),
    examples=[example((2, 3)), example(_ITEMS)],
)


def _zeros_like(x: Any) -> Any:
    if isinstance(x, TensorList):
        return TensorList([_zeros_like(item) for item in x.items()])
    if x is None:
        return None
    return np.ndarray(x.shape, x.dtype, bytes(x.itemsize), 0, (0,) * x.ndim)


def _first_numeric_type(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    if any(types.dtype_of(types.innermost_type(x)) == dtypes.STRING for x in operands):
        raise RuleError("needs numbers, got strings")
    return _first_operand_type(operands, attributes)


define(
    "mlrt.zeros_like",  # The zeros are a broadcast, and take no memory.
    kind=KernelKind.WHOLE_VALUE,
    run=_zeros_like,
    type_rule=_first_numeric_type,
    work=free,
    aliases=True,  # So that nothing writes to them.
    lowering=lowering.zeros_like,
    gradient=SHAPE_ONLY,
    examples=[example((2, 3)), example(_ITEMS)],
)


def _accumulate(a: Any, b: Any) -> Any:
    if isinstance(a, TensorList) and isinstance(b, TensorList) and len(a) == len(b):
        return TensorList(list(map(_accumulate, a.items(), b.items())))
    if a is None and b is None:
        return None
    if types.type_of(a) != types.type_of(b) or isinstance(a, TensorList):
        raise RuleError("needs operands of one dtype, shape and length")
    return np.add(a, b)


define(
    "mlrt.accumulate",  # The sum of two values of the same structure, dtype and shape.
    kind=KernelKind.WHOLE_VALUE,
    run=_accumulate,
    type_rule=_first_numeric_type,
    arity=(2, 2),
    work=per_result(1),
    gradient=LinearRule(pass_through),
    examples=[example((2, 3), (2, 3)), example(_ITEMS, _ITEMS)],
)


def _select_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    types.implies(operands[0], TensorType(dtypes.BOOL, ()))
    return (types.join(*(_first_operand_type([x], {})[0] for x in operands[1:])),)


define(
    "mlrt.select",  # The second operand if the first is true, else the third. Shapes may differ.
    kind=KernelKind.WHOLE_VALUE,
    run=lambda condition, yes, no: yes if condition else no,
    type_rule=_select_rule,
    arity=(3, 3),
    work=free,
    aliases=True,
    shape_operands=slice(1),
    gradient=SELECT,
    examples=[example(np.True_, (2, 3), (4, 3)), example(np.False_, _ITEMS, _ITEMS)],
)
