"""Models a function as steps that write and read buffers, and measures the memory of an order.

An *order* is a list of steps, which may contain a step more than once to recompute its result. A
read then refers to the most recent write of that buffer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import ListType
from mlrt_ops.kernels.creation import CONST

_NEGLIGIBLE_BYTES = 64  # Shapes and scalars are smaller than the Python objects that hold them.
# A list of more buffers than this keeps them alive to the end, so that the pass stays linear.
_MAX_SHARED_BUFFERS = 64


@attrs.frozen
class Footprint:
    """The memory and time of an op, or of the fusion group that it ends, for the planned shapes."""

    sizes: tuple[int, ...]  # The bytes of each result.
    ns: int = 0
    is_view: bool = False  # The result shares its operands' memory.
    scratch: int = 0  # Bytes that are live only while the op runs.


@attrs.define(eq=False, repr=False)
class Buffer:
    """The memory of one result. Views of that result refer to the same buffer."""

    size: int  # In bytes.
    producer: Step


@attrs.define(eq=False, repr=False)
class Step:
    """The unit of reordering: an op or a fusion group. The function's return has no ops."""

    ops: Sequence[Op]
    inputs: Sequence[Value]  # The operands that come from outside the step.
    reads: Sequence[Buffer]
    writes: Sequence[Buffer] = ()
    ns: int = 0
    scratch: int = 0
    movable: bool = False  # The step is pure, and its results do not escape.
    is_view: bool = False

    @property
    def repeatable(self) -> bool:
        """Whether the step may be run again to recompute its one buffer."""
        return self.movable and len(self.writes) == len(self.ops[-1].results) == 1

    @property
    def allocated_bytes(self) -> int:
        """The memory that must be free for the step to run."""
        return self.scratch + sum(buffer.size for buffer in self.writes)


def steps_of(
    function: Function, footprint: Callable[[Op], Footprint], copied_bytes: int = 0
) -> list[Step]:
    """Return the steps of `function` in program order, ending with its return.

    Constants get no step. `copied_bytes` is the memory for the copies made when results are
    returned.
    """
    buffers_of: dict[Value, Sequence[Buffer]] = {}
    live_to_end: dict[Buffer, None] = {}
    steps = []

    def buffers(values: Iterable[Value]) -> list[Buffer]:
        return list({buffer: None for value in values for buffer in buffers_of.get(value, ())})

    def escape(escaping: Sequence[Buffer], until_end: bool) -> None:
        """Mark buffers that something else refers to, so that evicting them would free nothing."""
        for buffer in escaping:
            buffer.producer.movable = False
        live_to_end.update(dict.fromkeys(escaping if until_end else ()))

    for group in function.fusion_groups():
        last = group[-1]
        if last.definition is CONST:
            continue
        members, usage = set(group), footprint(last)
        inputs = list(
            {value: None for op in group for value in op.operands if value.op not in members}
        )
        step = Step(group, inputs, buffers(inputs), (), usage.ns, usage.scratch, _is_pure(last))
        steps.append(step)
        if usage.is_view and step.movable and _is_plain_view(last, step.reads, buffers(inputs[:1])):
            step.is_view = True
            if len(step.reads) > _MAX_SHARED_BUFFERS:
                escape(step.reads, until_end=True)
            else:
                buffers_of[last.results[0]] = step.reads
            continue
        for value, size in zip(last.results, usage.sizes, strict=True):
            buffers_of[value] = [Buffer(size, step)] if size > _NEGLIGIBLE_BYTES else []
        step.writes = buffers(last.results)
        if last.definition is control.ASYNC:  # The stream keeps its arguments until it is joined.
            buffers_of[last.results[0]] = [*step.writes, *step.reads]
            escape(step.reads, until_end=False)
        elif last.definition in (control.SET_PROMISE, control.ASYNC_WHILE):
            escape([*step.reads, *step.writes], until_end=True)
    reads = list(dict.fromkeys([*buffers(function.returns), *live_to_end]))
    return [*steps, Step((), function.returns, reads, scratch=copied_bytes)]


def _is_pure(op: Op) -> bool:
    kernel = op.definition
    if not isinstance(kernel, Kernel):
        return False
    effects = kernel.effects
    return effects.pure and effects.resource is None and effects.waits_on is None


def _is_plain_view(
    op: Op, reads: Sequence[Buffer], first_operand_buffers: Sequence[Buffer]
) -> bool:
    """Whether a view reads only the buffers that it aliases: its first operand's, or a list's."""
    return isinstance(op.results[0].type, ListType) or len(reads) == len(first_operand_buffers)


def memory_curve(order: Sequence[Step]) -> list[int]:
    """Return the bytes that are live while each step of `order` runs, by backward liveness."""
    live: set[Buffer] = set()
    curve, total = [], 0
    for step in reversed(order):
        for buffer in itertools.chain(step.reads, step.writes):
            if buffer not in live:
                live.add(buffer)
                total += buffer.size
        curve.append(total + step.scratch)
        for buffer in step.writes:
            live.remove(buffer)
            total -= buffer.size
    return curve[::-1]


def peak_bytes(order: Sequence[Step]) -> int:
    return max(memory_curve(order))
