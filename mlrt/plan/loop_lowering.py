"""Lowers a `while` loop whose trip count follows from shapes and constants to a native loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt.plan import container_lowering, thresholds
from mlrt.plan.container_lowering import ListValue
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.trip_counts import LoopCondition
from mlrt_ops.core import dtypes, symbolic
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import Progression, View

DEPENDS_ON_DATA = "it depends on the data"


def count_trips(code: ModuleCode, body: str, initial: Sequence[Any]) -> int:
    """Return the trip count of a loop that is entered with the carried values `initial`."""
    induction = code.induction(body)
    if induction.is_counted:
        integers = {
            position: _known(initial[position]).integers[0]
            for position in induction.deciding_params
        }
        shapes = {position: x.shape for position, x in enumerate(initial) if type(x) is View}
        trips = induction.trip_count(integers, shapes)
        # A counter that would wrap around has to do so in NumPy.
        if all(_progression(initial[p], induction.steps[p], trips) for p in integers):
            return trips
        raise NotNative("its counter overflows")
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


def lower_loop(
    code: ModuleCode,
    emitter: CpuEmitter,
    body: str,
    initial: Sequence[Any],
    trips: int,
    lower_trip: Callable[[Sequence[Any]], Sequence[Any]],
) -> list[Any]:
    """Emit a native loop, and return its results. `lower_trip` lowers the body on carried values.

    Carried tensors get buffers of their own, and lists grow in place.
    """
    if any(value is None for value in initial):
        raise NotNative("it carries an empty optional")
    linear, steps = code.linear(body), code.induction(body).steps
    changing = [
        position
        for position, param in enumerate(linear.inputs)
        if linear.outputs[position] is not param and steps.get(position) != 0
    ]
    tensors = [position for position in changing if not isinstance(initial[position], ListValue)]
    results = list(initial)
    with emitter.loop(trips, [initial[position] for position in tensors]) as loop:
        variables = dict(zip(tensors, loop.variables, strict=True))
        for position in changing:
            results[position] = variables.get(position) or ListValue((), position)
        for position in variables.keys() & steps.keys():
            values = _progression(initial[position], steps[position], trips)
            variables[position].buffer.progression = values
        returned = lower_trip(list(results))
        for position in changing:
            value = returned[position]
            if position in variables:
                if type(value) is not View:
                    raise NotNative("its loop replaces a tensor by a list or an optional")
                loop.update(variables[position], value)
            elif parts := _appended_parts(value, position):
                appended = loop.concatenate_trips(container_lowering.concatenate(emitter, parts))
                results[position] = ListValue((*initial[position].parts, appended))
            else:
                results[position] = initial[position]
    for position, x in variables.items():
        if (values := x.buffer.progression) is not None:
            results[position] = View.of_integers([values.last + values.step], x.dtype, x.shape)
    return results


def _appended_parts(returned: Any, position: int) -> Sequence[View]:
    """Return what one trip appends to the list that is carried at `position`."""
    if not isinstance(returned, ListValue) or returned.carried_position != position:
        raise NotNative("its loop replaces a list")
    return returned.parts
