"""Kernels that gradients are made of, where NumPy's functions will not do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules, types
from mlrt_ops.core.attributes import INT, SIZES, Attributes
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.gradient_rule import SHAPE_ONLY, LinearRule, ZeroGradient
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorList, TensorType, Type
from mlrt_ops.core.work import free, per_operand, per_result
from mlrt_ops.gradients.combinators import from_partials, pass_through
from mlrt_ops.gradients.optionals import SELECT
from mlrt_ops.gradients.scans import RECUR

_ITEMS = TensorList([np.ones((2, 3), np.float32), np.zeros((2, 3), np.float32)])


def _like_first(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    for operand in operands:
        if not types.is_data(operand):
            raise RuleError(f"needs a tensor, a list or an optional, got {operand}")
        types.either(operand, operands[0])
    return (types.map_dims(operands[0], lambda dim: dim),)


STOP_GRADIENT = define(
    "mlrt.stop_gradient",  # It stays in a compiled program, which may yet be differentiated.
    run=lambda x: x,
    rule=_like_first,
    work=free,
    aliases=True,
    formula=lambda x: x,
    widens=True,
    gradient=ZeroGradient("that is its purpose"),
    examples=[example((2, 3)), example(_ITEMS)],
)


def _zeros_like(x: Any) -> Any:
    if isinstance(x, TensorList):
        return TensorList([_zeros_like(item) for item in x.items()])
    if x is None:
        return None
    return np.ndarray(x.shape, x.dtype, bytes(x.itemsize), 0, (0,) * x.ndim)


def _numbers_like_first(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    if any(types.dtype_of(types.innermost(x)) == dtypes.STRING for x in operands):
        raise RuleError("needs numbers, got strings")
    return _like_first(operands, attributes)


define(
    "mlrt.zeros_like",  # Of a tensor, a list or an optional. The zeros take no memory.
    run=_zeros_like,
    rule=_numbers_like_first,
    work=free,
    aliases=True,  # So that nothing writes to them.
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
    "mlrt.accumulate",  # The sum of two tensors, lists or optionals that are alike.
    run=_accumulate,
    rule=_numbers_like_first,
    arity=(2, 2),
    work=per_result(1),
    gradient=LinearRule(pass_through),
    examples=[example((2, 3), (2, 3)), example(_ITEMS, _ITEMS)],
)


def _selected(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    types.implies(operands[0], TensorType(dtypes.BOOL, ()))
    return (types.either(*(_like_first([x], {})[0] for x in operands[1:])),)


define(
    "mlrt.select",  # The second operand or the third, whole. They may differ in shape.
    run=lambda condition, yes, no: yes if condition else no,
    rule=_selected,
    arity=(3, 3),
    work=free,
    aliases=True,
    gradient=SELECT,
    examples=[example(np.True_, (2, 3), (4, 3)), example(np.False_, _ITEMS, _ITEMS)],
)


def _summed_shape(x: Shape, shape: Shape) -> Shape:
    pairs = zip(reversed(shape), reversed(x), strict=False)
    if len(shape) > len(x) or any(dims.differ(own, 1) and dims.differ(own, n) for own, n in pairs):
        raise RuleError(f"shape {list(shape)} does not broadcast to {list(x)}")
    return shape


def _sum_to(x: Array, shape: tuple[int, ...]) -> Any:
    if x.shape == shape:
        return x
    whole = (1,) * (x.ndim - len(shape)) + _summed_shape(x.shape, shape)
    axes = tuple(axis for axis, size in enumerate(whole) if size == 1)
    return np.add.reduce(dtypes.widened(x), axes).astype(x.dtype, copy=False).reshape(shape)


define(
    "mlrt.sum_to",  # Adds up along the axes over which `shape` broadcasts to the operand's.
    run=_sum_to,
    rule=tensor_rule(_summed_shape, lambda x, shape: type_rules.numeric(x)[0]),
    attributes={"shape": SIZES},
    work=per_operand(1),
    aliases=True,
    forwards=lambda x, *shape: 0,
    gradient=from_partials(lambda g, y, x, shape: g.broadcast_like(x)),
    examples=[example((2, 3, 4), shape=[3, 1]), example((2, 3), np.array([2, 3]))],
)


def _recurred_shape(factors: Shape, terms: Shape, axis: int) -> Shape:
    type_rules.normalize_axis(axis, len(terms))
    if len(factors) != len(terms) or any(map(dims.differ, factors, terms)):
        raise RuleError(f"needs operands of one shape, got {list(factors)} and {list(terms)}")
    return terms


def _recur(factors: Array, terms: Array, axis: int) -> Array:
    """Each round doubles how far back an element has looked."""
    _recurred_shape(factors.shape, terms.shape, axis)
    dtype = type_rules.promoted(factors.dtype, terms.dtype)
    result = dtypes.widened(terms.astype(dtype))
    a, total = factors.astype(result.dtype).swapaxes(0, axis), result.swapaxes(0, axis)
    reach = 1
    while reach < len(total):
        total[reach:] += a[reach:] * total[:-reach]
        a[reach:] = a[reach:] * a[:-reach]
        reach *= 2
    return result.astype(dtype, copy=False)


define(
    "mlrt.recur",  # y[t] = factors[t] * y[t - 1] + terms[t], where y[0] = terms[0].
    run=_recur,
    rule=tensor_rule(
        _recurred_shape, lambda *both, axis: type_rules.promoted(*type_rules.numeric(*both))
    ),
    arity=(2, 2),
    attributes={"axis": INT(0)},
    work=per_result(100),
    gradient=RECUR,
    examples=[example((5, 2), (5, 2)), example((2, 3), (2, 3), axis=-1)],
)
