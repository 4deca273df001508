"""Fusion groups, the unit in which built-in kernels are planned, and the work that they do.

A group is the kernels that the fusion pass marked to run as one loop, or else a single kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.bytecode.registers import Bytecode, Instruction
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import RuleError, TensorList, TensorType, Type
from mlrt_ops.core.work import free
from mlrt_ops.kernels.creation import CONST

# A kernel on a tensor list is assumed to copy each item, at this speed and fixed cost.
_LIST_BYTES_PER_NS = 16
_LIST_ITEM_NS = 200


def builtin_kernel(op: Op) -> Kernel | None:
    """Return the op's kernel, or None if it is a control op or a user's kernel."""
    return op.definition if isinstance(op.definition, Kernel) and op.definition.builtin else None


@attrs.define(eq=False)
class FusionGroup:
    """Adjacent built-in kernels, of which only the last has a result that is used outside."""

    instructions: Sequence[Instruction]
    inputs: list[Value]
    members: list[Member]
    work_ps: Dim  # Without dispatch. It may be a polynomial in the function's sizes, or UNKNOWN.

    @property
    def first_op(self) -> Op:
        return self.instructions[0].op

    @property
    def result(self) -> Value:
        return self.instructions[-1].op.results[0]

    @property
    def variable_inputs(self) -> list[Value]:
        """The distinct inputs that are not constants."""
        return [value for value in dict.fromkeys(self.inputs) if value.constant is None]

    @property
    def announced_ps(self) -> Dim:
        """The work that the scheduler is told to expect: a stated cost overrides the work rule."""
        op = self.first_op
        return op.cost * 1000 if op.fixed_cost else self.work_ps

    def work_ps_for(self, input_types: Sequence[Type]) -> Dim:
        """Return the work for these input types, which may be more exact than those declared."""
        value_types = list(input_types)
        total: Dim = 0
        try:
            for member in self.members:
                operands = [value_types[index] for index in member.operands]
                value_types += member.kernel.infer(operands, member.attributes)
                total += _work_ps(member.kernel, operands, value_types[-1], member.attributes)
        except RuleError:
            return 0  # The kernel will say what is wrong.
        return total


Item: TypeAlias = FusionGroup | Instruction  # An instruction is a control op or a user's kernel.


class WorkMeter:
    """Computes a group's work from its real inputs, where the declared types leave it unknown."""

    def __init__(self, group: FusionGroup) -> None:
        self._group = group
        self._by_shapes: LruCache[int] = LruCache()

    def measure_ns(self, unknown_ns: float, *inputs: Any) -> float:
        """Return the work on `inputs`, or `unknown_ns` if it depends on their elements."""
        if isinstance(inputs[0], TensorList):
            items = inputs[0].items()
            return sum(item.nbytes // _LIST_BYTES_PER_NS + _LIST_ITEM_NS for item in items)
        key = tuple([(x.dtype, x.shape) for x in inputs])
        if (work_ns := self._by_shapes.get(key)) is None:
            work_ns = self._by_shapes.put(key, self._infer_ns(inputs))
        return unknown_ns if work_ns < 0 else work_ns

    def _infer_ns(self, inputs: Sequence[Any]) -> int:
        """Return the work for the shapes of `inputs`, or -1 if the shapes do not decide it."""
        input_types = [
            types.type_of(array) if value.constant is None else value.type
            for value, array in zip(self._group.inputs, inputs, strict=True)
        ]
        work_ps = self._group.work_ps_for(input_types)
        return work_ps // 1000 if isinstance(work_ps, int) else -1


def count_layers(ops: Iterable[Op]) -> int:
    """Return how many of `ops` may be native products or convolutions with constant weights."""
    return sum(
        kernel.kind in (KernelKind.CONTRACTION, KernelKind.WINDOW)
        and any(value.constant is not None for value in op.operands[1:2])
        and types.dtype_of(op.results[0].type) not in (dtypes.F64, dtypes.I64)
        for op in ops
        if (kernel := builtin_kernel(op))
    )


def declared_work_ps(op: Op) -> Dim:
    """Return the work of a built-in kernel for its declared types, and 0 for any other op."""
    kernel = builtin_kernel(op)
    return _work_ps(kernel, op.operand_types, op.results[0].type, op.attributes) if kernel else 0


def _work_ps(kernel: Kernel, operands: Sequence[Type], result: Type, attributes: Attributes) -> Dim:
    if kernel.work is free:
        return 0
    data, resolved = kernel.resolve(operands, attributes)
    ranked = [type for type in data if isinstance(type, TensorType)]
    if len(ranked) < len(data) or not isinstance(result, TensorType):
        return UNKNOWN
    return kernel.work(ranked, result, resolved).picoseconds


def as_members(ops: Sequence[Op]) -> tuple[list[Value], list[Member]]:
    """Return the inputs of these built-in kernels, and the kernels as the members of one group."""
    results = [op.results[0] for op in ops]
    inputs = [value for op in ops for value in op.operands]
    if len(ops) > 1:
        internal = set(results)
        inputs = [value for value in dict.fromkeys(inputs) if value not in internal]
    position = {value: index for index, value in enumerate([*inputs, *results])}
    members = []
    for op in ops:
        kernel = builtin_kernel(op)
        assert kernel is not None
        members.append(Member(kernel, op.attributes, tuple([position[v] for v in op.operands])))
    return inputs, members


def _make_group(instructions: Sequence[Instruction], work_cache: dict[object, Dim]) -> FusionGroup:
    ops = [instruction.op for instruction in instructions]
    inputs, members = as_members(ops)
    work_ps: Dim = 0
    for op, member in zip(ops, members, strict=True):
        result = op.results[0].type
        key = (member.kernel, result, *op.operand_types, *op.attributes.items())
        if key not in work_cache:
            work_cache[key] = _work_ps(member.kernel, op.operand_types, result, op.attributes)
        work_ps += work_cache[key]
    return FusionGroup(instructions, inputs, members, work_ps)


def combine(groups: Sequence[FusionGroup]) -> FusionGroup:
    """Merge `groups` into one, so that their total work can be computed before any starts."""
    return _make_group([instruction for group in groups for instruction in group.instructions], {})


def total_work_ps(items: Iterable[Item]) -> Dim:
    return dims.total(item.work_ps if isinstance(item, FusionGroup) else UNKNOWN for item in items)


def items_of(bytecode: Bytecode) -> list[Item]:
    """Return the function's fusion groups and other instructions, leaving out constants."""
    function = bytecode.function
    use_counts = Counter(value for op in function.ops for value in op.operands)
    use_counts.update(function.returns)
    remaining = iter(bytecode.instructions)
    work_cache: dict[object, Dim] = {}
    items: list[Item] = []
    for ops in function.fusion_groups():
        instructions = [next(remaining) for _ in ops]
        if len(ops) > 1 and can_fuse(ops, use_counts):
            items.append(_make_group(instructions, work_cache))
            continue
        for instruction in instructions:
            if builtin_kernel(instruction.op) is None:
                items.append(instruction)
            elif instruction.op.definition is not CONST:
                items.append(_make_group([instruction], work_cache))
    return items


def instructions_of(items: Iterable[Item]) -> list[Instruction]:
    return [
        instruction
        for item in items
        for instruction in (item.instructions if isinstance(item, FusionGroup) else [item])
    ]


def can_fuse(ops: Sequence[Op], use_counts: Counter[Value]) -> bool:
    """Whether ops that a file marks as fused form a valid group. If not, they run one by one.

    Each needs a scalar expression, and only the last result may be used outside the group.
    """
    inner_uses = Counter(value for op in ops for value in op.operands)
    return all((kernel := builtin_kernel(op)) and kernel.scalar_expr for op in ops) and all(
        0 < use_counts[op.results[0]] == inner_uses[op.results[0]] for op in ops[:-1]
    )


def symbols_of(work: Dim) -> set[str] | None:
    """Return the names of the sizes that `work` depends on, or None if it is UNKNOWN."""
    if work is UNKNOWN:
        return None
    return work.names if isinstance(work, dims.Sym) else set()
