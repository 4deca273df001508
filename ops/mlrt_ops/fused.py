"""Runs a group of fusable kernels as one native loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from mlrt_ops.attributes import Attributes
from mlrt_ops.dtypes import Array
from mlrt_ops.formula import Expr, Unsupported, flatten
from mlrt_ops.kernel import Kernel, Tuned
from mlrt_ops.plans import PlanCache
from mlrt_ops.team import Team
from mlrt_ops.types import RuleError, TensorType, Type


@attrs.frozen
class Member:
    """One kernel of a group. Operands count the group's inputs first, then its members."""

    kernel: Kernel
    attributes: Attributes
    operands: tuple[int, ...]


def stand_in(position: int, type: TensorType, constant: Array | None) -> Expr:
    """An operand as formulas see it: scalar constants become literals."""
    if constant is not None and constant.ndim == 0:
        return Expr.literal(constant, constant.dtype)
    return Expr.input(position, type.dtype, type.rank)


def apply_formula(
    kernel: Kernel, given: Attributes, operands: Sequence[Type], exprs: Sequence[Expr]
) -> Expr:
    data, attributes = kernel.resolve(operands, given)
    if kernel.formula is None or len(data) < len(operands):
        raise Unsupported
    return kernel.formula(*exprs, **attributes)


def _decline(team: Team, *operands: Array) -> None:
    return None


class FusedGroup:
    """A tuned implementation of `members`, of which only the last is used outside.

    It declines (gives None) whatever it cannot run, bad operands included: the members then run
    one by one, and the right one reports the error.
    """

    def __init__(self, members: Sequence[Member], constants: Sequence[Array | None]) -> None:
        self._members = members
        self._constants = constants
        self._plans = PlanCache(self._plan)

    def __call__(self, team: Team, *operands: Array) -> Any:
        return self._plans.get(operands)(team, *operands)

    def _plan(self, *operands: Array) -> Callable[..., Any]:
        known = [TensorType(x.dtype, x.shape) for x in operands]
        try:
            exprs = list(map(stand_in, range(len(known)), known, self._constants))
            for member in self._members:
                given = [known[index] for index in member.operands]
                (result,) = member.kernel.infer(given, member.attributes)
                assert isinstance(result, TensorType)
                known.append(result)
                args = [exprs[index] for index in member.operands]
                exprs.append(apply_formula(member.kernel, member.attributes, given, args))
        except (RuleError, Unsupported):
            return _decline
        if any(type.size == 0 for type in known):
            return _decline
        from mlrt_ops.native import rows

        plan: Tuned = rows.plan(flatten(exprs[-1]), operands, known[-1].shape)
        return plan
