"""A bounded cache of decisions made for one layout of operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from mlrt_ops.core.dtypes import Array

Plan = TypeVar("Plan")
MAX_PLANS = 256


def remember(plans: dict[object, Plan], key: object, plan: Plan) -> Plan:
    """Makes room by forgetting the oldest. It is safe without a lock."""
    plans[key] = plan
    if len(plans) > MAX_PLANS:
        for old in list(plans.copy())[: MAX_PLANS // 8]:
            plans.pop(old, None)
    return plan


class PlanCache(Generic[Plan]):
    """Keyed by all that native code relies on: dtypes, shapes and strides."""

    def __init__(self, make: Callable[..., Plan]) -> None:
        self._make = make
        self._plans: dict[object, Plan] = {}

    def get(self, operands: Sequence[Array]) -> Plan:
        key = tuple([(x.dtype, x.shape, x.strides) for x in operands])
        plan = self._plans.get(key)
        return remember(self._plans, key, self._make(*operands)) if plan is None else plan
