"""Counts the trips of a `while` loop without running it, by running only its condition.

That works where the condition depends on small values, such as counters, and on shapes. Lowering
uses the count for native loops, and the cost model for its predictions.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.plan.fusion_groups import builtin_kernel
from mlrt_ops.core import dims, types
from mlrt_ops.core.dtypes import Array

State: TypeAlias = list[Any]  # The carried values that the condition depends on.
Trip: TypeAlias = Callable[[State], tuple[State, bool]]  # Returns the next state and condition.
_MAX_DOUBLINGS = 40  # Extrapolation looks no further than a trillion trips.


class LoopCondition:
    """The backward slice of a loop's body from its condition, through all earlier trips.

    Attributes:
        element_params: Positions of the carried values whose elements the condition reads.
        shape_params: Positions of the carried values whose shapes alone it reads.
    """

    def __init__(self, body: Function, needed: set[Value], shape_only: set[Value]) -> None:
        self._body = body
        self._ops = [op for op in body.ops if not needed.isdisjoint(op.results)]
        self.element_params = [
            position for position, param in enumerate(body.params) if param in needed
        ]
        self.shape_params = [
            position for position, param in enumerate(body.params) if param in shape_only
        ]

    @staticmethod
    def of(body: Function) -> LoopCondition | None:
        """Slice the condition from `body`, which has no streams. None if it cannot run alone."""
        next_value = dict(zip(body.params, body.returns, strict=False))
        needed: set[Value] = set()
        shapes_read: set[Value] = set()
        pending = [body.returns[-1]]
        while pending:
            if (value := pending.pop()) in needed:
                continue
            needed.add(value)
            if value.op is None:
                pending.append(next_value[value])
            elif not _is_cheap_and_pure(value.op):
                return None
            elif (kernel := builtin_kernel(value.op)) and not kernel.reads_data:
                shapes_read.update(value.op.operands)
            else:
                pending += value.op.operands
        shape_only = shapes_read - needed
        if not all(_keeps_its_shape(value, next_value.get(value)) for value in shape_only):
            return None
        return LoopCondition(body, needed, shape_only)

    @property
    def op_count(self) -> int:
        return len(self._ops)

    def count_trips(
        self, initial: Mapping[int, Array], max_trips: int, extrapolate: bool = False
    ) -> int | None:
        """Return the trip count of a loop that is entered, or None if it cannot be counted.

        Args:
            initial: By position, the first value of each of `element_params`, and any array with
                the shape of each of `shape_params`.
            max_trips: How many trips to run at most.
            extrapolate: Whether to estimate the rest of a longer loop, as if each trip added the
                same amount to every carried value.
        """
        state = [initial[position] for position in self.element_params]
        if any(np.size(value) > types.MAX_KNOWN_VALUES for value in state):
            return None
        try:
            trip = self._compile(initial)
            with np.errstate(all="ignore"):
                for count in range(1, max_trips + 1):
                    state, again = trip(state)
                    if not again:
                        return count
                remaining = _extrapolate(trip, state) if extrapolate else None
        except Exception:  # The real run will fail too, and say why.
            return None
        return None if remaining is None else max_trips + remaining

    def _compile(self, initial: Mapping[int, Array]) -> Trip:
        """Return a function that runs the condition's ops for one trip."""
        body = self._body
        values: dict[Value, Any] = {
            body.params[position]: initial[position] for position in self.shape_params
        }
        steps = [(_implementation(op), op.operands, op.results[0]) for op in self._ops]
        params = [body.params[position] for position in self.element_params]
        returns = [body.returns[position] for position in self.element_params]

        def trip(state: State) -> tuple[State, bool]:
            values.update(zip(params, state, strict=True))
            for run, operands, result in steps:
                values[result] = run(*[values[value] for value in operands])
            again = control.selector_value(values[body.returns[-1]], "b")
            return [values[value] for value in returns], bool(again)

        return trip


def _is_cheap_and_pure(op: Op) -> bool:
    if op.definition is control.CAST:
        return True
    kernel = builtin_kernel(op)
    if kernel is None or not kernel.effects.pure:
        return False
    result = op.results[0]
    size = dims.static_size(types.shape_of(result.type)) or 0
    return result.constant is not None or size <= types.MAX_KNOWN_VALUES


def _keeps_its_shape(value: Value, next_value: Value | None) -> bool:
    """Whether `value` is a carried value that has the same shape in every trip."""
    if next_value is None or next_value is value:
        return next_value is value
    before, after = value.type, next_value.type
    if not (isinstance(before, types.TensorType) and isinstance(after, types.TensorType)):
        return False
    return dims.UNKNOWN not in before.shape and before.shape == after.shape


def _implementation(op: Op) -> Callable[..., Any]:
    kernel = builtin_kernel(op)
    return kernel.link(op.operand_types, op.attributes) if kernel else lambda value: value


def _extrapolate(trip: Trip, start: State) -> int | None:
    """Return how many trips remain after `start`, by bisection, or None if there is no end.

    Raises ValueError unless every trip that is tried adds the same stride to the state.
    """
    stride = [after - before for before, after in zip(start, trip(start)[0], strict=True)]

    def has_stopped(trips: int) -> bool:
        state = [value + step * (trips - 1) for value, step in zip(start, stride, strict=True)]
        following, again = trip(state)
        if not all(map(np.array_equal, following, map(np.add, state, stride))):
            raise ValueError("the stride changes")
        return not again

    bound = next((2**power for power in range(_MAX_DOUBLINGS) if has_stopped(2**power)), None)
    return bound and bisect.bisect_left(range(bound), True, bound // 2 + 1, key=has_stopped)
