"""The ops that write to variables, as frames. A call that has stopped writes nothing more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlrt.ir.cells import Cell
from mlrt.values import ownership
from mlrt_ops.host import growth
from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.policy import BACK_EDGE

COPY_BYTES_PER_NS = 16  # A rough rate, to tell the scheduler how long a copy takes.


def assign(call: Call, depth: int, operands: list[Any], *, variable: Cell) -> Frame:
    """Store the operand in `variable`: a copy, unless it can never change."""
    is_grown = growth.is_grown(operands[0])
    yield 0 if is_grown else getattr(operands[0], "nbytes", 0) // COPY_BYTES_PER_NS
    # The operand may be a borrowed input, which the variable outlives, or a result of the call.
    new = operands.pop() if is_grown else ownership.copy_value(operands.pop())
    variable.swap(variable.admit(new), unless=lambda: call.stopped)


def update(
    call: Call, depth: int, operands: list[Any], callee: Callable[..., Frame], *, variable: Cell
) -> Frame:
    """Atomically set `variable` to `callee(its value, *operands)`, and return the new value.

    No lock is held while `callee` runs. If another write comes first, `callee` runs again.
    """
    while True:
        old = variable.value
        computed = yield callee(call, depth, old, *operands)
        # An operand may also be a result of the call, so only a new buffer is stored uncopied.
        if not growth.is_grown(computed[0]):
            computed = ownership.detach(computed, operands)
        new = variable.admit(computed[0])
        if variable.swap(new, unless=lambda: not variable.holds(old) or call.stopped):  # noqa: B023
            return [new]
        yield BACK_EDGE
