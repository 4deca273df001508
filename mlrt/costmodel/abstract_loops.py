"""The abstract interpreter's rules for `while`, `map_fn` and `async_while`.

A long loop is sampled, as `loop_sampling` describes. The rules for the two concurrent loops have
the same structure as their implementations in `mlrt.execution.parallel_loops`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.costmodel.abstract_interpreter import AbstractInterpreter
from mlrt.costmodel.abstract_values import UNKNOWN, AbstractValue
from mlrt.costmodel.loop_sampling import WhileSampler, pad_list, sampled_trip
from mlrt.costmodel.scope import Scope
from mlrt.costmodel.simulator import Busy, Frame, Future, Stream
from mlrt.ir.effects import iterations_in_flight
from mlrt.ir.graph import Op
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.types import TensorList
from mlrt_scheduler.policy import BACK_EDGE

_GUESSED_TRIPS = 10  # For a loop whose trip count depends on unknown data.
_MAX_COUNTED_OPS = 100_000  # So many ops are really run to count trips. The rest is extrapolated.
_COUNTED_TRIPS_PER_STEP = 10  # Counting a trip is cheaper than a step of the interpreter.
_CONCURRENT_SAMPLES = 128  # For a concurrent loop, unless its limit calls for more.
_SAMPLES_PER_STREAM = 4  # So that a concurrent loop's start and end do not dominate its samples.


def while_loop(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    """Simulate `mlrt.while`: its first trips exactly, and then samples of the rest."""
    condition, *carried = operands
    operands.clear()
    body = attributes["body"].name
    counted = _count_trips(interpreter, body, carried) if condition.as_integer() else None
    trips = None  # Until it is known, the loop follows its condition trip by trip.
    if counted is not None or _has_given_trips(interpreter, op):
        trips = _decide_trips(interpreter, op, counted)
    sampler = WhileSampler(interpreter, op, body, carried)
    while True:
        if trips is None:
            trips = _trips_from_condition(interpreter, op, condition, sampler.simulated)
        if _is_finished(sampler.covered, trips):
            return sampler.results(carried)
        carried = sampler.before_trip(carried, trips)
        frame = interpreter.function(body, carried)
        *carried, condition = yield from _weighted_trip(interpreter, sampler.weight, frame)
        sampler.after_trip(carried)


def expected_trips(interpreter: AbstractInterpreter, op: Op, operands: Sequence[Any]) -> int:
    """Return the trips of a `while`, without simulating any."""
    condition, *carried = operands
    counted = condition.as_integer()
    if counted:
        counted = _count_trips(interpreter, op.attributes["body"].name, carried)
    return _decide_trips(interpreter, op, counted)


def map_fn(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    """Simulate `mlrt.map_fn`, whose trips are shared among up to `limit` streams."""
    body, carried_count = attributes["body"].name, attributes["carried"]
    limit = iterations_in_flight(interpreter.model.plan.module, attributes)
    trips = _decide_trips(interpreter, op, operands[0].as_integer())
    carried = _CarriedFutures(operands[1 : 1 + carried_count])
    invariants = operands[1 + carried_count :]
    samples = _concurrent_samples(interpreter, trips, limit)
    unclaimed = iter(range(samples))
    rows: list[list[AbstractValue]] = []  # The results of each simulated trip.

    def run_trips() -> Frame:
        for sample in unclaimed:
            weight = trips / samples
            index = AbstractValue.of(np.int64(sampled_trip(sample, samples, weight)))
            arguments = [*carried.next_trip(), index]
            frame = interpreter.function(body, arguments + invariants)
            rows.append((yield from _weighted_trip(interpreter, weight, frame)))

    stream_count = min(limit, samples)
    yield Busy(interpreter.overheads.stream * stream_count)
    streams = [interpreter.simulation.spawn(run_trips()) for _ in range(stream_count)]
    yield from _await_all(interpreter, streams)
    results = yield from _await_all(interpreter, carried.futures)
    for column in range(len(op.results) - carried_count):
        items = TensorList([row[column].without_elements().data_or_placeholder() for row in rows])
        gathered = AbstractValue.of(items, [row[column].memory for row in rows])
        results.append(pad_list(interpreter, gathered, trips))
    return results


def async_while(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    """Simulate `mlrt.async_while`, which returns futures at once and runs each trip as a stream."""
    simulation, overheads = interpreter.simulation, interpreter.overheads
    body, carried_count = attributes["body"].name, len(op.results)
    limit = iterations_in_flight(interpreter.model.plan.module, attributes)
    carried = _CarriedFutures(operands[1 : 1 + carried_count])
    invariants = operands[1 + carried_count :]
    promises = [Future() for _ in range(carried_count)]

    def start_trips(condition: AbstractValue) -> Frame:
        running: deque[Stream] = deque()
        trips = (
            _decide_trips(interpreter, op, computed=None)
            if _has_given_trips(interpreter, op)
            else None
        )
        covered, weight, is_sampling = 0.0, 1.0, False
        while True:
            if trips is None:
                trips = _trips_from_condition(interpreter, op, condition, round(covered))
            if _is_finished(covered, trips):
                break
            if trips is not None and not is_sampling:
                remaining, is_sampling = trips - covered, True
                weight = remaining / _concurrent_samples(interpreter, round(remaining), limit)
            if len(running) == limit:
                yield from interpreter.wait(running.popleft())
            yield Busy((overheads.stream + overheads.promise) * weight)
            next_condition = Future()
            frame = interpreter.function(body, [next_condition, *carried.next_trip(), *invariants])
            running.append(simulation.spawn(_weighted_trip(interpreter, weight, frame)))
            condition = yield from interpreter.wait(next_condition)
            covered += weight
        yield from _await_all(interpreter, list(running))
        results = yield from _await_all(interpreter, carried.futures)
        for promise, result in zip(promises, results, strict=True):
            simulation.fulfil(promise, result)

    yield Busy(overheads.stream)
    scope.loops.append(simulation.spawn(start_trips(operands[0])))
    return promises


class _CarriedFutures:
    """The carried values of a concurrent loop, as the futures that its latest trip will set."""

    def __init__(self, initial: Sequence[Any]) -> None:
        self.futures = [Future(done=True, value=value) for value in initial]

    def next_trip(self) -> list[Future]:
        """Return the next trip's arguments: a future and then a promise for each carried value."""
        previous, self.futures = self.futures, [Future() for _ in self.futures]
        return [end for pair in zip(previous, self.futures, strict=True) for end in pair]


def _await_all(interpreter: AbstractInterpreter, futures: Sequence[Future]) -> Frame:
    for future in futures:
        yield from interpreter.wait(future)
    return [future.value for future in futures]


def _concurrent_samples(interpreter: AbstractInterpreter, trips: int, limit: int) -> int:
    """Return how many trips to simulate, of a loop that runs up to `limit` at once."""
    if interpreter.steps_left <= 0:
        return min(trips, limit)
    return min(trips, max(_CONCURRENT_SAMPLES, _SAMPLES_PER_STREAM * limit))


def _has_given_trips(interpreter: AbstractInterpreter, op: Op) -> bool:
    return interpreter.op_ids[op] in interpreter.scenario.trips


def _decide_trips(
    interpreter: AbstractInterpreter, op: Op, computed: int | None, at_least: int = 0
) -> int:
    """Return the loop's trip count, and report it to the user with its source.

    The sources, in order of preference, are the user, the `computed` count, a profile and a guess.
    """
    op_id, scenario = interpreter.op_ids[op], interpreter.scenario
    if op_id in scenario.trips:
        trips, source = scenario.trips[op_id], "as given"
    elif computed is not None:
        trips, source = max(0, computed), "worked out from its inputs"
    elif loop_runs := scenario.measured_counts.get(op_id):
        body_runs = scenario.measured_counts.get(next(op.callees()), 0)
        trips, source = round(body_runs / loop_runs), "as measured"
    elif at_least > _GUESSED_TRIPS:
        trips, source = at_least, "at the least"
    else:
        trips, source = _GUESSED_TRIPS, "a guess: they depend on its data"
    noun = "trip" if trips == 1 else "trips"
    interpreter.assume(op, f"makes {trips:,} {noun}, {source}", "trips", guess=trips != computed)
    return trips


def _count_trips(
    interpreter: AbstractInterpreter, body: str, carried: Sequence[AbstractValue]
) -> int | None:
    """Return the trip count of a `while` that is entered, if it follows from known values."""
    condition = interpreter.model.plan.code.loop_condition(body)
    if condition is None or interpreter.steps_left <= 0:
        return None
    if any(carried[index].data is UNKNOWN for index in condition.element_params):
        return None
    params = condition.element_params + condition.shape_params
    initial = {index: carried[index].data_or_placeholder() for index in params}
    max_trips = max(1, _MAX_COUNTED_OPS // (condition.op_count + 2))
    trips = condition.count_trips(initial, max_trips, extrapolate=True)
    interpreter.steps_left -= min(trips or 0, _MAX_COUNTED_OPS) // _COUNTED_TRIPS_PER_STEP
    return trips


def _trips_from_condition(
    interpreter: AbstractInterpreter, op: Op, condition: AbstractValue, trips_so_far: int
) -> int | None:
    """Return the trip count once `condition` is false or cannot be followed, and None before."""
    goes_on = condition.as_integer()
    if goes_on == 0:
        return _decide_trips(interpreter, op, trips_so_far)
    if goes_on is None or interpreter.steps_left < 0:
        return _decide_trips(interpreter, op, computed=None, at_least=trips_so_far)
    return None


def _is_finished(covered: float, trips: int | None) -> bool:
    """Whether weights that add up to `covered` account for all the trips, up to rounding."""
    return trips is not None and covered > trips - 0.5


def _weighted_trip(interpreter: AbstractInterpreter, weight: float, body: Frame) -> Frame:
    """Run one trip with its times multiplied by `weight`, and return the body's results."""
    stream = interpreter.simulation.stream
    outer_scale, stream.scale = stream.scale, stream.scale * weight
    yield Busy(interpreter.overheads.lap)
    results = yield body
    stream.scale = outer_scale
    yield BACK_EDGE
    return results
