"""Lowers a `while` loop to a native loop.

The loop is *counted* if its trips follow from shapes and constants. Otherwise it is *conditional*,
and native code tests the condition before each trip.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt.plan import container_lowering, thresholds
from mlrt.plan.container_lowering import ListValue, appended_parts
from mlrt.plan.induction import Induction
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.trip_counts import LoopCondition
from mlrt_ops.core import dtypes, symbolic
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.cpu.loop_builder import LoopBuilder
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import Progression, View

DEPENDS_ON_DATA = "it depends on the data"

LowerTrip: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]  # Lowers a body on carried values.


def count_trips(code: ModuleCode, body: str, initial: Sequence[Any]) -> int:
    """Return the trip count of a loop that is entered with the carried values `initial`."""
    induction = code.induction(body)
    if induction.is_counted:
        if (trips := _trips_within_bounds(induction, initial)) is None:
            raise NotNative("its counter overflows")
        return trips
    if (condition := code.loop_condition(body)) is None:
        raise NotNative(DEPENDS_ON_DATA)
    arrays = [_known(initial[position]).value for position in condition.element_params]
    for position in condition.shape_params:
        if type(x := initial[position]) is not View:
            raise NotNative(DEPENDS_ON_DATA)
        arrays.append(symbolic.derive(_placeholder, x.dtype, *x.shape))
    count = functools.partial(_run_condition, condition)
    if (trips := symbolic.derive(count, *arrays, key=count)) == 0:
        raise NotNative(f"it makes over {thresholds.MAX_COUNTED_TRIPS:,} trips, or fails")
    return trips


def _trips_within_bounds(induction: Induction, initial: Sequence[Any]) -> int | None:
    """Return the trips that the loop's bounds allow, or None if a counter would wrap around."""
    integers = {
        position: _known(initial[position]).integers[0] for position in induction.deciding_params
    }
    shapes = {position: x.shape for position, x in enumerate(initial) if type(x) is View}
    if (trips := induction.trip_count(integers, shapes)) is None:
        return None
    fit = all(_progression(initial[p], induction.steps[p], trips) for p in integers)
    return trips if fit else None


def _known(value: Any) -> View:
    if type(value) is not View or not value.is_known:
        raise NotNative(DEPENDS_ON_DATA)
    return value


def _placeholder(dtype: dtypes.DType, *shape: int) -> dtypes.Array:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _run_condition(condition: LoopCondition, *arrays: dtypes.Array) -> int:
    """Return the trips that `condition` allows, or 0 if they cannot be counted."""
    positions = (*condition.element_params, *condition.shape_params)
    initial = dict(zip(positions, arrays, strict=True))
    return condition.count_trips(initial, thresholds.MAX_COUNTED_TRIPS) or 0


def _progression(first: Any, step: int, trips: int) -> Progression | None:
    """Return the values of a counter that starts as `first`, if that is known and they all fit."""
    if type(first) is not View or not first.is_known:
        return None
    values = Progression(first.integers[0], step, trips)
    lowest, highest = dtypes.limits(first.dtype)
    return values if lowest <= values.last + step <= highest else None


def lower_counted_loop(
    code: ModuleCode,
    emitter: CpuEmitter,
    body: str,
    initial: Sequence[Any],
    trips: int,
    lower_trip: LowerTrip,
) -> list[Any]:
    """Emit a counted loop, and return its results. Lists grow in place."""
    carried = _Carried(code, body, initial)
    with emitter.loop(trips, carried.tensors) as loop:
        carried.emit_trip(emitter, loop, trips, lower_trip)
    results = carried.values
    for position, x in carried.variables.items():
        if (values := x.buffer.progression) is not None:
            results[position] = View.of_integers([values.last + values.step], x.dtype, x.shape)
    return results


def lower_conditional_loop(
    code: ModuleCode,
    emitter: CpuEmitter,
    body: str,
    condition: Any,
    initial: Sequence[Any],
    lower_trip: LowerTrip,
) -> list[Any]:
    """Emit a loop that starts if `condition` holds, and return its results.

    What it appends to a list has the shape of one trip's, and can only be a result of the region.
    """
    carried = _Carried(code, body, initial)
    with emitter.loop(1, [*carried.tensors, _as_condition(condition)]) as loop:
        returned = carried.emit_trip(emitter, loop, _max_trips(code, body, initial), lower_trip)
        loop.update(loop.variables[-1], _as_condition(returned[-1]))
        loop.repeat_while(loop.variables[-1])
    for x in carried.variables.values():
        x.buffer.progression = None
    return carried.values


def _as_condition(x: Any) -> View:
    if type(x) is not View or x.size != 1 or x.dtype.kind != "b":
        raise NotNative("its condition is not one boolean")
    return x.as_strided((), ())


def _max_trips(code: ModuleCode, body: str, initial: Sequence[Any]) -> int | None:
    """Return the bound that counters put on the trips of a conditional loop, if they are known."""
    induction = code.induction(body)
    is_known = all(initial[position].is_known for position in induction.deciding_params)
    return _trips_within_bounds(induction, initial) if induction.has_bounds and is_known else None


class _Carried:
    """The values that a native loop carries. Each tensor that changes is one of its variables.

    Attributes:
        tensors: The first values of those variables.
        values: All the carried values: the first, and after `emit_trip` the last.
    """

    def __init__(self, code: ModuleCode, body: str, initial: Sequence[Any]) -> None:
        if any(value is None for value in initial):
            raise NotNative("it carries an empty optional")
        linear, self._steps = code.linear(body), code.induction(body).steps
        changing = [
            position
            for position, param in enumerate(linear.inputs)
            if linear.outputs[position] is not param and self._steps.get(position) != 0
        ]
        self._lists = [position for position in changing if type(initial[position]) is ListValue]
        self._positions = [position for position in changing if position not in self._lists]
        self.tensors = [initial[position] for position in self._positions]
        self.values = list(initial)
        self.variables: dict[int, View] = {}

    def emit_trip(
        self, emitter: CpuEmitter, loop: LoopBuilder, max_trips: int | None, lower_trip: LowerTrip
    ) -> Sequence[Any]:
        """Emit the body and the updates of the variables, and return what the body returns."""
        self.variables = dict(zip(self._positions, loop.variables, strict=False))
        for position, x in self.variables.items():
            if position in self._steps and max_trips is not None:
                first, step = self.values[position], self._steps[position]
                x.buffer.progression = _progression(first, step, max_trips)
            self.values[position] = x
        arguments = list(self.values)
        for position in self._lists:
            arguments[position] = ListValue((), prefix=position)
        returned = lower_trip(arguments)
        for position in self._lists:
            if parts := appended_parts(returned[position], position):
                appended = loop.concatenate_trips(container_lowering.concatenate(emitter, parts))
                before = self.values[position]
                self.values[position] = ListValue((*before.parts, appended), before.prefix)
        for position, x in self.variables.items():
            if type(returned[position]) is not View:
                raise NotNative("its loop replaces a tensor by a list or an optional")
            loop.update(x, returned[position])
        return returned
