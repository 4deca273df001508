"""A fused group or a lone built-in kernel: what it costs, and how it might run faster."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.bytecode.registers import Bytecode, Instruction
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Kernel, Tuned
from mlrt_ops.core.layout_cache import PlanCache
from mlrt_ops.core.types import RuleError, TensorList, TensorType, Type
from mlrt_ops.core.work import free
from mlrt_ops.cpu.single_kernel import HEAVY, Lone
from mlrt_ops.kernels.shapes import CONST
from mlrt_scheduler.policy import HEAVY_NS

TUNING_NS = 5_000  # Less work than this is left to NumPy, and compiles nothing.
_LONE_KERNEL_NS = 30_000  # The same for products and windows, whose routines are larger.
_RUN_KERNELS = 32
_LONE_UFUNC_NS = 200_000  # Native code beats one NumPy loop only by using more threads.


def builtin(op: Op) -> Kernel | None:
    return op.definition if isinstance(op.definition, Kernel) and op.definition.builtin else None


def _work(kernel: Kernel, operands: Sequence[Type], result: Type, given: Attributes) -> Dim:
    """Picoseconds, not counting dispatch."""
    if kernel.work is free:
        return 0
    data, attributes = kernel.resolve(operands, given)
    ranked = [type for type in data if isinstance(type, TensorType)]
    if len(ranked) < len(data) or not isinstance(result, TensorType):
        return UNKNOWN
    return kernel.work(ranked, result, attributes).picoseconds


@attrs.define(eq=False)
class FusionGroup:
    instructions: Sequence[Instruction]
    inputs: list[Value]
    members: list[Member]
    work: Dim  # In picoseconds.

    @property
    def result(self) -> Value:
        return self.instructions[-1].op.results[0]

    @property
    def announced(self) -> Dim:
        """The picoseconds that the scheduler is told to expect."""
        op = self.instructions[0].op
        return op.cost * 1000 if op.fixed_cost else self.work

    @property
    def shape(self) -> object:
        """Equal for units that would compile to the same native code."""
        scalars = [
            v.constant.tobytes()
            for v in self.inputs
            if v.constant is not None and not v.constant.ndim
        ]
        return (*((m.kernel, m.operands) for m in self.members), *scalars)

    def tuned(self, least_ns: int) -> tuple[Tuned | None, int]:
        """A faster implementation, and the work from which it is worth trying."""
        constants = [value.constant for value in self.inputs]
        kernel, op, tuned = self.members[0].kernel, self.instructions[0].op, None
        if kernel.tune is not None and len(self.members) == 1:
            tuned = kernel.tune(constants, **kernel.resolve(op.operand_types, op.attributes)[1])
        least = self.least_native_ns(least_ns)
        return (
            (tuned, TUNING_NS) if least is None else (Lone(self.members, constants, tuned), least)
        )

    def least_native_ns(self, least_ns: int) -> int | None:
        """The work from which it runs as a tape of its own, if it ever does."""
        kernel = self.members[0].kernel
        if kernel.scalar_expr is None:
            return _LONE_KERNEL_NS if kernel.name in HEAVY else None
        is_ufunc = len(self.members) == 1 and isinstance(kernel.run, np.ufunc)
        return max(least_ns, _LONE_UFUNC_NS) if is_ufunc else least_ns

    @property
    def is_measurable(self) -> bool:
        """Whether `measurer` gives all that the scheduler would be told."""
        stated = any(instruction.op.fixed_cost for instruction in self.instructions)
        return (
            bool(self.inputs)
            and not stated
            and all(types.is_tensor(value.type) for value in self.inputs)
        )

    def measurer(self, unknown_ns: int = HEAVY_NS) -> Any:
        """A function from the inputs to nanoseconds, for work that types alone do not give."""
        cache = PlanCache(functools.partial(self._measure, unknown_ns))

        def measure(*inputs: Any) -> int:
            if isinstance(inputs[0], TensorList):
                return sum(item.nbytes // 16 + 200 for item in inputs[0].items())
            return cache.get(inputs)

        return measure

    def _measure(self, unknown_ns: int, *inputs: Any) -> int:
        known = [
            types.type_of(given) if value.constant is None else value.type
            for value, given in zip(self.inputs, inputs, strict=True)
        ]
        total = self.work_with(known)
        return total // 1000 if isinstance(total, int) else unknown_ns

    def work_with(self, inputs: Sequence[Type]) -> Dim:
        known = list(inputs)
        total: Dim = 0
        try:
            for member in self.members:
                operands = [known[index] for index in member.operands]
                known += member.kernel.infer(operands, member.attributes)
                total += _work(member.kernel, operands, known[-1], member.attributes)
        except RuleError:
            return 0  # The kernel will say what is wrong.
        return total


def wired(ops: Sequence[Op]) -> tuple[list[Value], list[Member]]:
    """The inputs of these built-in kernels, and each as a member of one group."""
    inside = [op.results[0] for op in ops]
    inputs = [value for op in ops for value in op.operands]
    if len(ops) > 1:
        made = set(inside)
        inputs = [value for value in dict.fromkeys(inputs) if value not in made]
    position = {value: index for index, value in enumerate([*inputs, *inside])}
    members = []
    for op in ops:
        kernel = builtin(op)
        assert kernel is not None
        members.append(Member(kernel, op.attributes, tuple([position[v] for v in op.operands])))
    return inputs, members


def _unit(instructions: Sequence[Instruction], works: dict[object, Dim]) -> FusionGroup:
    ops = [instruction.op for instruction in instructions]
    inputs, members = wired(ops)
    work: Dim = 0
    for op, member in zip(ops, members, strict=True):
        key = (member.kernel, op.results[0].type, *op.operand_types, *op.attributes.items())
        if key not in works:
            works[key] = _work(member.kernel, op.operand_types, op.results[0].type, op.attributes)
        work += works[key]
    return FusionGroup(instructions, inputs, members, work)


def total_work(steps: Sequence[FusionGroup | Instruction]) -> Dim:
    return dims.total(step.work if isinstance(step, FusionGroup) else UNKNOWN for step in steps)


def together(found: Sequence[FusionGroup]) -> FusionGroup:
    """One unit, so that all their work can be measured before any of it starts."""
    return _unit([instruction for unit in found for instruction in unit.instructions], {})


def steps(bytecode: Bytecode) -> Iterator[FusionGroup | Instruction]:
    """The function as units and other instructions. Constants need no step."""
    function = bytecode.function
    uses = Counter(value for op in function.ops for value in op.operands)
    uses.update(function.returns)
    instructions = iter(bytecode.instructions)
    works: dict[object, Dim] = {}
    for ops in function.units():
        group = [next(instructions) for _ in ops]
        if len(ops) > 1 and is_closed(ops, uses):
            yield _unit(group, works)
            continue
        for instruction in group:
            if instruction.op.definition is not CONST:
                yield _unit([instruction], works) if builtin(instruction.op) else instruction


def run_from(
    steps: Sequence[FusionGroup | Instruction], start: int, known: Callable[[Dim], bool]
) -> tuple[list[FusionGroup], Dim]:
    """The next units that the scheduler can be told of at once, and what it is told."""
    run: list[FusionGroup] = []
    work: Dim = 0
    kernels = 0
    for step in steps[start : start + _RUN_KERNELS]:
        if not isinstance(step, FusionGroup) or kernels >= _RUN_KERNELS or not known(step.work):
            break
        if (more := work + step.announced) is UNKNOWN:
            break
        run.append(step)
        work, kernels = more, kernels + len(step.members)
    return run, work


def is_closed(ops: Sequence[Op], uses: Counter[Value]) -> bool:
    """Whether a file's marks make a real group. If not, its members run one by one."""
    inner = Counter(value for op in ops for value in op.operands)
    return all(getattr(builtin(op), "scalar_expr", None) for op in ops) and all(
        0 < uses[op.results[0]] == inner[op.results[0]] for op in ops[:-1]
    )


def symbols(work: Dim) -> set[str] | None:
    """The sizes that `work` depends on; None if it is not known in terms of any."""
    if work is UNKNOWN:
        return None
    return work.names if isinstance(work, dims.Sym) else set()
