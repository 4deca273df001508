"""Kernels that fail a call unless a condition holds."""

from __future__ import annotations

import numpy as np

from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.attributes import STRING
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Effects, KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import Work, per_operand
from mlrt_ops.lowering import checks as lowering

_MAX_COUNTED = 4096  # Up to this many elements, counting them is quicker than `all`.


def _is_all_true(condition: Array) -> bool | np.bool_:
    if not condition.ndim:
        return bool(condition)
    size = condition.size
    return np.count_nonzero(condition) == size if size <= _MAX_COUNTED else condition.all()


def _assert(condition: Array, message: str) -> np.bool_:
    if not _is_all_true(condition):
        raise RuleError(message)
    return np.True_


define(
    "mlrt.assert",  # Fails unless every element is true, even if nothing uses the result.
    kind=KernelKind.CHECK,
    run=_assert,
    type_rule=tensor_rule(lambda x, message: (), lambda x, message: dtypes.BOOL),
    attributes={"message": STRING("the assertion is false")},
    effects=Effects(pure=False),
    work=per_operand(1),
    examples=[example(np.array([True, True]))],
)


def _ensure(x: Array, condition: Array, message: str) -> Array:
    if not _is_all_true(condition):
        raise ValueError(message)
    return x


ENSURE = define(
    "mlrt.ensure",  # Returns the first operand, and fails unless the second is all true.
    kind=KernelKind.CHECK,
    run=_ensure,
    type_rule=tensor_rule(type_rules.same_shape),
    arity=(2, 2),
    attributes={"message": STRING},
    work=lambda operands, *_: Work(operands[1].size),
    identity_operand=lambda x, condition: 0 if condition is not None and condition.all() else None,
    aliases=True,
    lowering=lowering.ensure,
    gradient=lambda position, cotangent, *_, message: None if position != 0 else cotangent,
    examples=[
        example((2, 3), np.True_, message="never shown"),
        example((3,), np.ones(3, bool), message="never shown"),
    ],
)
