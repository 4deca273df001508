"""Frames for the ops that write to variables. A call that has stopped writes nothing more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlrt.ir.cells import Cell
from mlrt.values import ownership
from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.policy import BACK_EDGE

COPY_BYTES_PER_NS = 16  # A rough rate, to tell the scheduler how long an assignment takes.


def assign(call: Call, depth: int, operands: list[Any], *, variable: Cell) -> Frame:
    yield getattr(operands[0], "nbytes", 0) // COPY_BYTES_PER_NS
    # A copy, because it outlives the borrowed inputs, and may also be handed out as a result.
    variable.swap(variable.admit(ownership.copy_value(operands.pop())), unless=lambda: call.stopped)


def update(
    call: Call, depth: int, operands: list[Any], callee: Callable[..., Frame], *, variable: Cell
) -> Frame:
    while True:
        old = variable.value
        computed = yield callee(call, depth, old, *operands)
        # An operand may be a result of the call too, so only a buffer made here is kept as it is.
        new = variable.admit(*ownership.detach(computed, operands))
        if variable.swap(new, unless=lambda: variable.value is not old or call.stopped):  # noqa: B023
            return [new]
        yield BACK_EDGE
