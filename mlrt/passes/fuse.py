"""Elementwise fusion: marks groups of kernels that native code can run as one loop.

The pass walks each function backwards, and a kernel joins the group that holds all of its users. So
only a group's last kernel has a result that is used outside the group. The marks are hints: whether
a group is compiled depends on the shapes and dtypes that it meets at run time.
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

# Where in a group a kernel may be; None if it cannot be fused. A reduction that drops its axis
# must be last.
_Role: TypeAlias = Literal["any", "last", None]


@attrs.define(eq=False)
class _Group:
    """A fusion group that is being formed, from its last op backwards."""

    members: list[Op]  # In reverse order.
    inputs: set[Value]  # The arrays that the members read from outside the group.
    iteration_space: Type  # The group's loop covers this type's shape.
    # The static sizes, other than 1, of its operands' last axes. A loop can have only one.
    row_widths: set[int] = attrs.Factory(set)


def fuse(module: Module) -> None:
    """Set `Op.group` throughout `module`, in place, and make each group's members adjacent."""
    for function in module.functions.values():
        _fuse_function(function)


def _fuse_function(function: Function) -> None:
    group_of = _form_groups(function)
    ops: list[Op] = []
    group_count = 0
    for op in function.ops:
        members = group_of[op].members if op in group_of else [op]
        if op is not members[0]:
            continue  # The whole group moves to the position of its last op.
        number = 0
        if len(members) > 1:
            number = group_count = group_count + 1
        for member in reversed(members):
            member.group = number
            ops.append(member)
    function.ops = ops


def _form_groups(function: Function) -> dict[Op, _Group]:
    """Return the group of each op that can be fused, though the op may be its only member."""
    role_cache: dict[object, _Role] = {}
    group_of: dict[Op, _Group] = {}
    # The only group that uses a value, or None if anything outside that group uses it too.
    sole_user: dict[Value, _Group | None] = dict.fromkeys(function.returns)
    for op in reversed(function.ops):
        group = None
        if role := _fusion_role(op, role_cache):
            group = sole_user.get(op.results[0])
            if group is None or role == "last" or not _can_join(op, group):
                iterated = op.operands[0] if role == "last" else op.results[0]
                group = _Group([], set(), iterated.type)
            group.members.append(op)
            group.inputs = _inputs_with(op, group)
            group.row_widths |= _row_widths(op)
            group_of[op] = group
        for value in op.operands:
            sole_user[value] = group if sole_user.get(value, group) is group else None
    return group_of


def _inputs_with(op: Op, group: _Group) -> set[Value]:
    """Return the group's inputs once `op` has joined. Scalar constants do not count."""
    arrays = {value for value in op.operands if value.constant is None or value.constant.ndim}
    return (group.inputs - {op.results[0]}) | arrays


def _row_widths(op: Op) -> set[int]:
    """Return the static sizes, other than 1, of the last axes of the op's operands."""
    last_axes = [types.shape_of(value.type)[-1:] for value in op.operands]
    return {
        size for last_axis in last_axes for size in last_axis if isinstance(size, int) and size != 1
    }


def _can_join(op: Op, group: _Group) -> bool:
    """Whether `op` can join `group` within the size limits, and without repeating work."""
    if len(group.members) >= MAX_MEMBERS or len(_inputs_with(op, group)) > MAX_INPUTS:
        return False
    if len(group.row_widths | _row_widths(op)) > 1:
        return False
    result, space = op.results[0].type, group.iteration_space
    if not (isinstance(result, TensorType) and isinstance(space, TensorType)):
        return True
    # Do not fuse a row that is broadcast over many rows: it would be computed again for each.
    outer_sizes = ((1,) * space.rank + result.shape)[result.rank : -1]
    return result.shape[-1:] in ((), (1,)) or all(
        size != 1 or space_size == 1
        for size, space_size in zip(outer_sizes, space.shape, strict=False)
    )


def _fusion_role(op: Op, role_cache: dict[object, _Role]) -> _Role:
    """Return where in a fusion group `op` may be, or None if it cannot be fused."""
    kernel = op.definition
    if not isinstance(kernel, Kernel) or kernel.scalar_expr is None or op.fixed_cost:
        return None
    # A scalar constant becomes a literal in the scalar expression, so its value matters too.
    operand_keys = [
        value if value.constant is not None and not value.constant.ndim else value.type
        for value in op.operands
    ]
    key = (kernel, *operand_keys, *op.attributes.items())
    if key not in role_cache:
        role_cache[key] = _find_role(op, kernel)
    return role_cache[key]


def _find_role(op: Op, kernel: Kernel) -> _Role:
    """Build the kernel's scalar expression for `op`, to see whether and where it can be fused."""
    # Where a rank or a dtype is not known until run time, assume a vector of float32.
    operand_types = [
        type
        if isinstance(type, TensorType)
        else TensorType(types.dtype_of(type) or dtypes.F32, (1,))
        for type in op.operand_types
    ]
    try:
        exprs = [
            operand_expr(position, operand_types[position], value.constant)
            for position, value in enumerate(op.operands)
        ]
        expr_rank = kernel_expr(kernel, op.attributes, operand_types, exprs).rank
        result_rank = getattr(kernel.infer(operand_types, op.attributes)[0], "rank", 0)
    except (Unsupported, types.RuleError):
        return None
    if expr_rank <= result_rank:
        return "any"
    # The kernel drops an axis. That is safe to fuse only if no type was assumed.
    return "last" if operand_types == op.operand_types else None
