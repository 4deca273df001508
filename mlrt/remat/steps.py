"""A function as steps that make and read buffers, and the memory that an order of them holds.

An order may hold a step more than once. A read is then of the latest buffer that it made.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import ListType
from mlrt_ops.kernels.shapes import CONST

_NEGLIGIBLE_BYTES = 64  # Shapes and scalars: smaller than the objects that hold them.
_MOST_SHARED = 64  # A list of more buffers keeps them to the end, so that the pass stays linear.


@attrs.frozen
class Footprint:
    """What an op, or the group that it ends, takes for the shapes that are planned for."""

    sizes: tuple[int, ...]  # The bytes of each result.
    ns: int = 0
    is_view: bool = False
    scratch: int = 0  # Held only while it runs.


@attrs.define(eq=False, repr=False)
class Buffer:
    size: int
    maker: Step


@attrs.define(eq=False, repr=False)
class Step:
    """An op or a fused group; or, with no ops, the function's return."""

    ops: Sequence[Op]
    inputs: Sequence[Value]
    reads: Sequence[Buffer]
    makes: Sequence[Buffer] = ()
    ns: int = 0
    scratch: int = 0
    movable: bool = False
    is_view: bool = False

    @property
    def repeatable(self) -> bool:
        return self.movable and len(self.makes) == len(self.ops[-1].results) == 1

    @property
    def needs(self) -> int:
        return self.scratch + sum(buffer.size for buffer in self.makes)


def steps_of(
    function: Function, footprint: Callable[[Op], Footprint], copied: int = 0
) -> list[Step]:
    """Constants need no step. `copied` is what is taken to hand the results over."""
    held: dict[Value, Sequence[Buffer]] = {}
    to_the_end: dict[Buffer, None] = {}
    steps = []

    def buffers(values: Iterable[Value]) -> list[Buffer]:
        return list({buffer: None for value in values for buffer in held.get(value, ())})

    def escape(found: Sequence[Buffer], for_good: bool) -> None:
        """Something else holds these, so dropping them would free nothing."""
        for buffer in found:
            buffer.maker.movable = False
        to_the_end.update(dict.fromkeys(found if for_good else ()))

    for unit in function.units():
        last = unit[-1]
        if last.definition is CONST:
            continue
        inside, taken = set(unit), footprint(last)
        inputs = list({v: None for op in unit for v in op.operands if v.op not in inside})
        step = Step(unit, inputs, buffers(inputs), (), taken.ns, taken.scratch, _is_pure(last))
        steps.append(step)
        if taken.is_view and step.movable and _only_shares(last, step.reads, buffers(inputs[:1])):
            step.is_view = True
            if len(step.reads) > _MOST_SHARED:
                escape(step.reads, for_good=True)
            else:
                held[last.results[0]] = step.reads
            continue
        for value, size in zip(last.results, taken.sizes, strict=True):
            held[value] = [Buffer(size, step)] if size > _NEGLIGIBLE_BYTES else []
        step.makes = buffers(last.results)
        if last.definition is control.ASYNC:
            held[last.results[0]] = [*step.makes, *step.reads]
            escape(step.reads, for_good=False)
        elif last.definition in (control.SET_PROMISE, control.ASYNC_WHILE):
            escape([*step.reads, *step.makes], for_good=True)
    reads = list(dict.fromkeys([*buffers(function.returns), *to_the_end]))
    return [*steps, Step((), function.returns, reads, scratch=copied)]


def _is_pure(op: Op) -> bool:
    kernel = op.definition
    if not isinstance(kernel, Kernel):
        return False
    effects = kernel.effects
    return effects.pure and effects.resource is None and effects.waits_on is None


def _only_shares(op: Op, reads: Sequence[Buffer], of_first: Sequence[Buffer]) -> bool:
    """Whether a view needs no buffers but those that it shows."""
    return isinstance(op.results[0].type, ListType) or len(reads) == len(of_first)


def profile(order: Sequence[Step]) -> list[int]:
    """The bytes that are held while each step runs."""
    live: set[Buffer] = set()
    held, total = [], 0
    for step in reversed(order):
        for buffer in itertools.chain(step.reads, step.makes):
            if buffer not in live:
                live.add(buffer)
                total += buffer.size
        held.append(total + step.scratch)
        for buffer in step.makes:
            live.remove(buffer)
            total -= buffer.size
    return held[::-1]


def peak(order: Sequence[Step]) -> int:
    return max(profile(order))
