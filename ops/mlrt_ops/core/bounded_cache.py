"""Bounded caches of plans, where a plan is whatever was worked out for one layout of operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from mlrt_ops.core.dtypes import Array

Plan = TypeVar("Plan")
MAX_PLANS = 256  # In each cache, so that a stream of new shapes does not grow memory without end.


def remember(plans: dict[object, Plan], key: object, plan: Plan) -> Plan:
    """Store `plan` under `key` and return it. A cache that overflows drops its oldest eighth.

    Threads may share `plans` without a lock: it is iterated only as a copy, and a key that another
    thread has dropped is ignored.
    """
    plans[key] = plan
    if len(plans) > MAX_PLANS:
        for old_key in list(plans.copy())[: MAX_PLANS // 8]:
            plans.pop(old_key, None)
    return plan


class PlanCache(Generic[Plan]):
    """Caches `make_plan(*operands)` by all that native code relies on: dtypes, shapes, strides."""

    def __init__(self, make_plan: Callable[..., Plan]) -> None:
        self._make_plan = make_plan
        self._plans: dict[object, Plan] = {}

    def get(self, operands: Sequence[Array]) -> Plan:
        key = tuple([(x.dtype, x.shape, x.strides) for x in operands])
        plan = self._plans.get(key)
        return remember(self._plans, key, self._make_plan(*operands)) if plan is None else plan
