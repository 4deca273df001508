"""Counts a `while` loop's trips without running it, where its condition needs only small values."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt.costmodel.abstract_values import UNKNOWN, AbstractValue
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.plan.fusion_groups import builtin
from mlrt_ops.core import types

State: TypeAlias = list[Any]
MOST_STEPS = 100_000  # That are really run.


def count_trips(body: Function, carried: Sequence[AbstractValue]) -> int | None:
    """For a loop whose first condition is true. `body` is not split into streams."""
    needed = _slice(body)
    if needed is None:
        return None
    ops = [op for op in body.ops if not needed.isdisjoint(op.results)]
    shapes_only = [v for op in ops for v in op.operands if v not in needed]
    given = dict(zip(body.params, carried, strict=True))
    if any(value not in given for value in shapes_only) or any(
        ghost.data is UNKNOWN or np.size(ghost.data) > types.MAX_KNOWN_VALUES
        for value, ghost in given.items()
        if value in needed
    ):
        return None
    moves = [pair for pair in zip(body.params, body.returns, strict=False) if pair[0] in needed]
    params, returns = [param for param, _ in moves], [returned for _, returned in moves]

    def trip(state: State) -> tuple[State, bool]:
        values.update(zip(params, state, strict=True))
        for run, operands, result in steps:
            values[result] = run(*[values[value] for value in operands])
        return [values[value] for value in returns], bool(values[body.returns[-1]])

    try:
        values: dict[Value, Any] = {value: given[value].blank() for value in shapes_only}
        steps = [(_bound(op), op.operands, op.results[0]) for op in ops]
        state = [given[param].data for param in params]
        with np.errstate(all="ignore"):
            for count in range(1, MOST_STEPS // (len(steps) + 2)):
                state, again = trip(state)
                if not again:
                    return count
            rest = _gallop(trip, state)
    except Exception:  # The real run will fail too, and say why.
        return None
    return None if rest is None else count + rest


def _gallop(trip: Callable[[State], tuple[State, bool]], start: State) -> int | None:
    """The trips left, by bisection, if each adds the same to every value, as counters do."""
    stride = [after - before for before, after in zip(start, trip(start)[0], strict=True)]

    def stops(trips: int) -> bool:
        state = [x + step * (trips - 1) for x, step in zip(start, stride, strict=True)]
        following, again = trip(state)
        if not all(map(np.array_equal, following, map(np.add, state, stride))):
            raise ValueError("the stride changes")
        return not again

    most = next((2**power for power in range(40) if stops(2**power)), None)
    return most and bisect.bisect_left(range(most), True, most // 2 + 1, key=stops)


def _bound(op: Op) -> Any:
    kernel = builtin(op)
    return kernel.bind(op.operand_types, op.attributes) if kernel else lambda value: value


def _slice(body: Function) -> set[Value] | None:
    """The values whose elements the condition depends on, in this trip or through earlier ones."""
    previous = dict(zip(body.params, body.returns, strict=False))
    needed: set[Value] = set()
    pending = [body.returns[-1]]
    while pending:
        if (value := pending.pop()) in needed:
            continue
        needed.add(value)
        if value.op is None:
            pending.append(previous[value])
        elif kernel := builtin(value.op):
            pending += value.op.operands if kernel.reads_data else ()
        elif value.op.definition is control.CAST:
            pending += value.op.operands
        else:
            return None
    return needed
