"""Marks groups of kernels that native code can run as one loop.

A kernel joins the group that holds all of its users, so only a group's last kernel has a result
that anything else sees. The marks are hints: whether a group is compiled depends on the shapes
and dtypes that it meets at run time.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

from mlrt.ir.graph import Function, Module, Op, Value
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.fusion import kernel_expr, operand_expr
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.types import TensorType, Type

# LLVM's time grows faster than a function's length, and a loop reads few arrays well at once.
MAX_MEMBERS = 64
MAX_INPUTS = 16

# Where in a group a kernel may stand. A reduction that drops its axis must be the last.
_Role: TypeAlias = Literal["any", "last", None]


@attrs.define(eq=False)
class _Group:
    members: list[Op]  # Last first.
    inputs: set[Value]
    space: Type  # What its loop goes over.
    widths: set[int] = attrs.Factory(set)  # Of its rows. One loop can serve only one.


def fuse(module: Module) -> None:
    for function in module.functions.values():
        _fuse(function)


def _fuse(function: Function) -> None:
    answers: dict[object, _Role] = {}
    group_of: dict[Op, _Group] = {}
    # The one group that uses a value, or None if anything else does too.
    user: dict[Value, _Group | None] = dict.fromkeys(function.returns)
    for op in reversed(function.ops):
        group = None
        if role := _role(op, answers):
            group = user.get(op.results[0])
            if group is None or role == "last" or not _fits(op, group):
                group = _Group([], set(), (op.operands if role == "last" else op.results)[0].type)
            group.members.append(op)
            group.inputs = _inputs(op, group)
            group.widths |= _widths(op)
            group_of[op] = group
        for value in op.operands:
            user[value] = group if user.get(value, group) is group else None
    ops: list[Op] = []
    count = 0
    for op in function.ops:
        members = group_of[op].members if op in group_of else [op]
        if members[0] is op:
            count += len(members) > 1
            for member in reversed(members):
                member.group = count if len(members) > 1 else 0
                ops.append(member)
    function.ops = ops


def _inputs(op: Op, group: _Group) -> set[Value]:
    arrays = {value for value in op.operands if value.constant is None or value.constant.ndim}
    return (group.inputs - {op.results[0]}) | arrays


def _widths(op: Op) -> set[int]:
    ends = [getattr(value.type, "shape", ())[-1:] for value in op.operands]
    return {size for end in ends for size in end if isinstance(size, int) and size != 1}


def _fits(op: Op, group: _Group) -> bool:
    if len(group.members) >= MAX_MEMBERS or len(_inputs(op, group)) > MAX_INPUTS:
        return False
    if len(group.widths | _widths(op)) > 1:
        return False
    own, whole = op.results[0].type, group.space
    if not (isinstance(own, TensorType) and isinstance(whole, TensorType)):
        return True
    # A row that is broadcast over many rows would be computed again for each.
    outer = ((1,) * whole.rank + own.shape)[own.rank : -1]
    return own.shape[-1:] in ((), (1,)) or all(
        mine != 1 or theirs == 1 for mine, theirs in zip(outer, whole.shape, strict=False)
    )


def _role(op: Op, answers: dict[object, _Role]) -> _Role:
    kernel = op.definition
    if not isinstance(kernel, Kernel) or kernel.scalar_expr is None or op.fixed_cost:
        return None
    scalars = [v if v.constant is not None and not v.constant.ndim else v.type for v in op.operands]
    key = (kernel, *scalars, *op.attributes.items())
    if key not in answers:
        # Where a type is not known yet, hope for the usual one.
        guesses = [
            type
            if isinstance(type, TensorType)
            else TensorType(types.dtype_of(type) or dtypes.F32, (1,))
            for type in op.operand_types
        ]
        try:
            exprs = list(
                map(operand_expr, range(len(guesses)), guesses, [v.constant for v in op.operands])
            )
            rank = kernel_expr(kernel, op.attributes, guesses, exprs).rank
            drops = rank > getattr(kernel.infer(guesses, op.attributes)[0], "rank", 0)
            certain = guesses == list(op.operand_types)
            answers[key] = "any" if not drops else "last" if certain else None
        except (Unsupported, types.RuleError):
            answers[key] = None
    return answers[key]
