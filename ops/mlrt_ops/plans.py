"""A bounded cache of decisions made for one layout of operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from mlrt_ops.dtypes import Array

Plan = TypeVar("Plan")
MAX_PLANS = 256


class PlanCache(Generic[Plan]):
    """Keyed by all that native code relies on: dtypes, shapes and strides."""

    def __init__(self, make: Callable[..., Plan]) -> None:
        self._make = make
        self._plans: dict[object, Plan] = {}

    def get(self, operands: Sequence[Array]) -> Plan:
        key = tuple([(x.dtype, x.shape, x.strides) for x in operands])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans = {}  # Simpler than eviction, and safe without a lock.
            plan = self._plans[key] = self._make(*operands)
        return plan
