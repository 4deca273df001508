"""Runs a group of fusable kernels as one native loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from mlrt_ops import halves
from mlrt_ops.attributes import Attributes
from mlrt_ops.dtypes import F32, Array
from mlrt_ops.formula import Expr, Unsupported, flatten
from mlrt_ops.kernel import Kernel
from mlrt_ops.plans import PlanCache
from mlrt_ops.team import Team
from mlrt_ops.types import RuleError, TensorType, Type, dtype_of


@attrs.frozen
class Member:
    """One kernel of a group. Operands count the group's inputs first, then its members."""

    kernel: Kernel
    attributes: Attributes
    operands: tuple[int, ...]


def stand_in(position: int, type: TensorType, constant: Array | None) -> Expr:
    """An operand as formulas see it: scalar constants become literals."""
    is_half = type.dtype in halves.HALVES
    if constant is not None and constant.ndim == 0:
        return Expr.literal(constant, F32 if is_half else constant.dtype)
    if is_half:
        return halves.loaded(Expr.input(position, halves.STORED, type.rank), type.dtype)
    return Expr.input(position, type.dtype, type.rank)


def apply_formula(
    kernel: Kernel, given: Attributes, operands: Sequence[Type], exprs: Sequence[Expr]
) -> Expr:
    """If this has a higher rank than the kernel's result, its last axis, of 1, is dropped."""
    data, attributes = kernel.resolve(operands, given)
    if kernel.formula is None or len(data) < len(operands):
        raise Unsupported
    (result,) = kernel.infer(operands, given)
    assert isinstance(result, TensorType)
    if not kernel.widens and any(dtype_of(x) in halves.HALVES for x in (*operands, result)):
        raise Unsupported
    expr, is_half = kernel.formula(*exprs, **attributes), result.dtype in halves.HALVES
    if expr.dtype != (F32 if is_half else result.dtype):
        raise Unsupported
    return halves.rounded(expr, result.dtype) if is_half else expr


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
                args = [exprs[index] for index in member.operands]
                if any(x.rank > type.rank for x, type in zip(args, given, strict=True)):
                    return _decline  # Only the last member may drop an axis.
                exprs.append(apply_formula(member.kernel, member.attributes, given, args))
                known += member.kernel.infer(given, member.attributes)  # type: ignore[arg-type]
        except (RuleError, Unsupported):
            return _decline
        if any(type.size == 0 for type in known):
            return _decline
        from mlrt_ops.native import walks

        root, result = exprs[-1], known[-1]
        if result.dtype in halves.HALVES:
            root = halves.stored(root, result.dtype)
        return walks.plan(flatten(root), operands, result) or _decline
