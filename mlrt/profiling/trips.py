"""Counts a `while` loop's trips without running it, where its condition needs only small values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.link.units import builtin
from mlrt.profiling.ghosts import UNKNOWN, Ghost
from mlrt_ops import types

MOST_STEPS = 2_000_000  # A second or two.


def count_trips(body: Function, carried: Sequence[Ghost]) -> int | None:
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
    try:
        values: dict[Value, Any] = {v: given[v].blank() for v in (*shapes_only, *dict(moves))}
        steps = [(_bound(op), op.operands, op.results[0]) for op in ops]
        with np.errstate(all="ignore"):
            for trip in range(1, MOST_STEPS // (len(steps) + 2)):
                for run, operands, result in steps:
                    values[result] = run(*[values[value] for value in operands])
                if not values[body.returns[-1]]:
                    return trip
                values.update([(param, values[returned]) for param, returned in moves])
    except Exception:  # The real run will fail too, and say why.
        return None
    return None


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
