"""The kernel that stops a run."""

from __future__ import annotations

import numpy as np

from mlrt_ops.core import dtypes
from mlrt_ops.core.attributes import STRING
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Effects, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import per_operand


def _assert(condition: Array, message: str) -> np.bool_:
    if not (condition.all() if condition.ndim else condition):
        raise RuleError(message)
    return np.True_


define(
    "mlrt.assert",  # It fails unless every element is true, even if nothing uses its result.
    run=_assert,
    rule=tensor_rule(lambda x, message: (), lambda x, message: dtypes.BOOL),
    attributes={"message": STRING("the assertion is false")},
    effects=Effects(pure=False),
    work=per_operand(1),
    examples=[example(np.array([True, True]))],
)
