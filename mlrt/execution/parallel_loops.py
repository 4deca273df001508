"""The loops whose iterations overlap: `map_fn` and `async_while`.

For each carried value, an iteration gets a future from the previous iteration, and a promise to
set for the next. So iterations wait for each other only where they use a carried value.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt.ir.kernel_errors import kernel_error
from mlrt_ops.core.types import RuleError, TensorList
from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import PENDING, Frame, Future, Stream, new_future
from mlrt_scheduler.policy import BACK_EDGE


class _CarriedFutures:
    """A loop's carried values, as the futures that its latest iteration will fulfil."""

    def __init__(self, call: Call, initial: list[Any]) -> None:
        self.futures = [new_future() for _ in initial]
        for future, value in zip(self.futures, initial, strict=True):
            call.fulfil(future, value)

    def next_iteration(self) -> list[Future]:
        """Return the next iteration's arguments: a future and then a promise for each value."""
        previous, self.futures = self.futures, [new_future() for _ in self.futures]
        return [end for pair in zip(previous, self.futures, strict=True) for end in pair]


def _await_all(futures: list[Any]) -> Frame:
    for future in futures:
        if future.value is PENDING:
            yield future
    return [future.value for future in futures]


def map_fn(
    call: Call,
    depth: int,
    operands: list[Any],
    body: Callable[..., Frame],
    *,
    carried: int,
    results: int,
    limit: int,
) -> Frame:
    """Run `body` for each index below the first operand, up to `limit` at a time.

    `carried` values follow that operand, and then the loop's invariants. Of the op's `results`,
    the first are the final carried values. The rest are lists, one for each result of `body`.
    """
    count = control.selector_value(operands[0], "iu")
    state, invariants = _CarriedFutures(call, operands[1 : 1 + carried]), operands[1 + carried :]
    del operands  # So that this frame does not keep the initial values alive.
    columns: list[list[Any]] = [[] for _ in range(results - carried)]
    unclaimed = iter(range(count))
    claim_lock = threading.Lock()

    def run_iterations() -> Frame:
        # Iterations are claimed in order, so any that is waited for has already started.
        while True:
            with claim_lock:
                if (index := next(unclaimed, None)) is None:
                    return
                frame = body(call, depth, *state.next_iteration(), np.int64(index), *invariants)
                for column in columns:
                    column.append(None)
            for column, value in zip(columns, (yield frame) or (), strict=True):
                column[index] = value
            yield BACK_EDGE

    yield from _await_all([call.spawn(run_iterations()) for _ in range(min(limit, count))])
    return [*(yield from _await_all(state.futures)), *map(TensorList, columns)]


def async_while(
    call: Call,
    depth: int,
    operands: list[Any],
    body: Callable[..., Frame],
    *,
    carried: int,
    limit: int,
    op: Op,
) -> list[Future]:
    """Start a loop that runs each iteration as a stream, up to `limit` at a time.

    The operands are the first condition, `carried` values, and the loop's invariants. An iteration
    starts once the previous one has set its condition promise to true.

    Returns a future for each carried value, followed by the loop's own stream, which the calling
    function must join.
    """
    state, invariants = _CarriedFutures(call, operands[1 : 1 + carried]), operands[1 + carried :]
    promises = [new_future() for _ in range(carried)]

    def start_iterations(again: int) -> Frame:
        running: deque[Stream] = deque()
        while again:
            if len(running) == limit:
                yield from _await_all([running.popleft()])
            condition = new_future()
            try:
                running.append(
                    call.spawn(body(call, depth, condition, *state.next_iteration(), *invariants))
                )
                yield condition
                again = control.selector_value(condition.value, "b")
            except RuleError as error:  # This stream has no generated frame to give a location.
                raise kernel_error(op.name, op.location, (), error) from error
            yield BACK_EDGE
        yield from _await_all(list(running))
        for promise, value in zip(promises, (yield from _await_all(state.futures)), strict=True):
            call.fulfil(promise, value)

    return [*promises, call.spawn(start_iterations(control.selector_value(operands[0], "b")))]
