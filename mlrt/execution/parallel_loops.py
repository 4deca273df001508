"""Loops whose iterations overlap. Carried values pass between them through futures."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.ir import control
from mlrt.ir.failures import kernel_error
from mlrt.ir.graph import Op
from mlrt_ops.core.types import RuleError, TensorList
from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import PENDING, Frame, Future, Stream, new_future
from mlrt_scheduler.policy import BACK_EDGE


class _Chain:
    """The futures that the latest iteration will fulfil."""

    def __init__(self, call: Call, initial: list[Any]) -> None:
        self.futures = [new_future() for _ in initial]
        for future, value in zip(self.futures, initial, strict=True):
            call.fulfil(future, value)

    def extend(self) -> list[Future]:
        """The next iteration's (future, promise) pairs, flattened."""
        before, self.futures = self.futures, [new_future() for _ in self.futures]
        return [end for pair in zip(before, self.futures, strict=True) for end in pair]


def _values(futures: list[Any]) -> Frame:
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
    count = control.selector_value(operands[0], "iu")
    chain, invariants = _Chain(call, operands[1 : 1 + carried]), operands[1 + carried :]
    del operands
    columns: list[list[Any]] = [[] for _ in range(results - carried)]
    indices = iter(range(count))
    claiming = threading.Lock()

    def lane() -> Frame:
        # Lanes claim iterations in order, so the one that another waits for has always started.
        while True:
            with claiming:
                if (index := next(indices, None)) is None:
                    return
                frame = body(call, depth, *chain.extend(), np.int64(index), *invariants)
                for column in columns:
                    column.append(None)
            for column, value in zip(columns, (yield frame) or (), strict=True):
                column[index] = value
            yield BACK_EDGE

    yield from _values([call.spawn(lane()) for _ in range(min(limit, count))])
    return [*(yield from _values(chain.futures)), *map(TensorList, columns)]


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
    """A future for each carried value, and then the stream that its function must join."""
    chain, invariants = _Chain(call, operands[1 : 1 + carried]), operands[1 + carried :]
    promises = [new_future() for _ in range(carried)]

    def launch(again: int) -> Frame:
        running: deque[Stream] = deque()
        while again:
            if len(running) == limit:
                yield from _values([running.popleft()])
            condition = new_future()
            try:
                running.append(
                    call.spawn(body(call, depth, condition, *chain.extend(), *invariants))
                )
                yield condition
                again = control.selector_value(condition.value, "b")
            except RuleError as error:  # No linked frame is below this one to say where.
                raise kernel_error(op.name, op.location, (), error) from error
            yield BACK_EDGE
        yield from _values(list(running))
        for promise, value in zip(promises, (yield from _values(chain.futures)), strict=True):
            call.fulfil(promise, value)

    return [*promises, call.spawn(launch(control.selector_value(operands[0], "b")))]
