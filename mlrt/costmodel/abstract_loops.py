"""Loops, in a rehearsal. A long one is sampled: each trip that is played stands for several."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.costmodel.abstract_interpreter import AbstractInterpreter, Scope
from mlrt.costmodel.abstract_values import UNKNOWN, AbstractValue, Buffer, size_of
from mlrt.costmodel.scenario import LOOPS
from mlrt.costmodel.simulator import Busy, Frame, Future, Stream
from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt_ops.core import types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.types import TensorList
from mlrt_scheduler.policy import BACK_EDGE

ASSUMED_TRIPS = 10
_MAX_COUNTED_OPS = 100_000  # That are really run to count trips. The rest is extrapolated.
_PLAYED = 12  # Trips of a `while` before it is sampled, and then samples.
_PLAYED_AT_ONCE = 128  # Trips of a concurrent loop.
_SAMPLES = 512  # Of a loop whose trips may differ in cost.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and fall in step with no period.
_LONGEST_LIST = 1 << 20


def _trips(interpreter: AbstractInterpreter, op: Op, known: int | None, least: int = 0) -> int:
    op_id, scenario = interpreter.op_ids[op], interpreter.scenario
    if op_id in scenario.trips:
        trips, source = scenario.trips[op_id], "as given"
    elif known is not None:
        trips, source = max(0, known), "worked out from its inputs"
    elif scenario.seen.get(op_id):
        trips = round(scenario.seen.get(next(op.callees()), 0) / scenario.seen[op_id])
        source = "as measured"
    else:
        trips = max(least, ASSUMED_TRIPS)
        source = "at the least" if least > ASSUMED_TRIPS else "a guess: they depend on its data"
    interpreter.assume(
        op, f"makes {trips:,} trip{'s' * (trips != 1)}, {source}", "trips", trips != known
    )
    return trips


def _standing_for(interpreter: AbstractInterpreter, weight: float, frame: Frame) -> Frame:
    stream = interpreter.simulation.stream
    scale, stream.scale = stream.scale, stream.scale * weight
    yield Busy(interpreter.overheads.lap)
    results = yield frame
    stream.scale = scale
    yield BACK_EDGE
    return results


def _lengthened(
    interpreter: AbstractInterpreter, value: AbstractValue, length: int
) -> AbstractValue:
    """A list, with the items of the trips that were not played."""
    if not isinstance(value.data, TensorList) or not 0 < len(value.data) < length:
        return value
    items, missing = value.data.items(), length - len(value.data)
    rest = AbstractValue(
        types.TensorType(np.dtype("u1"), (min(missing * items[-1].nbytes, 2**48),))
    )
    interpreter.log(None, interpreter.simulation.now, rest := attrs.evolve(rest, memory=Buffer()))
    longer = TensorList(items + items[-1:] * min(missing, _LONGEST_LIST))
    return AbstractValue(value.type, longer, [value.memory, rest.memory])


def _length(value: AbstractValue) -> int:
    return len(value.data) if isinstance(value.data, TensorList) else 0


def _settled(before: Sequence[Any], carried: Sequence[AbstractValue]) -> bool:
    return list(before) == [types.erase_dim_names(value.type) for value in carried]


def _varies(interpreter: AbstractInterpreter, body: str) -> bool:
    steering = (control.COND, control.CASE, *LOOPS)
    return any(op.definition in steering for f in interpreter.model.reachable(body) for op in f.ops)


def _within(sample: int, weight: float) -> int:
    """The trip that is played for the `sample`th stretch of `weight` trips."""
    return int((sample + sample * _GOLDEN % 1) * weight)


def _ahead(
    recent: Sequence[Sequence[Any]], carried: Sequence[AbstractValue], trips: int
) -> list[AbstractValue]:
    """What is carried `trips` after the last of three trips, whose small values were `recent`."""

    def moved(value: AbstractValue, first: Any, second: Any, third: Any) -> AbstractValue:
        if not all(isinstance(x, np.ndarray) for x in (first, second, third)):
            return value
        if np.array_equal(first, second) and np.array_equal(second, third):
            return value
        is_counter = third.dtype.kind in "iuf" and first.size == second.size == third.size == 1
        with np.errstate(all="ignore"):
            if is_counter and np.isclose(third - second, second - first):
                counter = np.asarray(third + (third - second) * float(trips)).astype(third.dtype)
                return AbstractValue.of(counter, value.memory)
        return value.forgotten()

    return list(map(moved, carried, *recent))


def _small(carried: Sequence[AbstractValue]) -> list[Any]:
    return [x.data if size_of(x.type) <= types.MAX_KNOWN_VALUES else None for x in carried]


def _count_trips(
    interpreter: AbstractInterpreter, body: str, carried: Sequence[AbstractValue]
) -> int | None:
    """The trips of a loop whose first condition is true, if they follow from known values."""
    condition = interpreter.model.plan.code.loop_condition(body)
    if condition is None or interpreter.steps_left <= 0:
        return None
    if any(carried[at].data is UNKNOWN for at in condition.element_params):
        return None
    initial = {at: carried[at].blank() for at in condition.element_params + condition.shape_params}
    max_trips = max(1, _MAX_COUNTED_OPS // (condition.op_count + 2))
    trips = condition.count_trips(initial, max_trips, extrapolate=True)
    interpreter.steps_left -= min(trips or 0, _MAX_COUNTED_OPS) // 10
    return trips


def while_(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    again, *carried = operands
    operands.clear()
    body = attributes["body"].name
    varies = _varies(interpreter, body)
    counted = _count_trips(interpreter, body, carried) if again.number() else None
    trips = None
    if counted is not None or interpreter.op_ids[op] in interpreter.scenario.trips:
        trips = _trips(interpreter, op, counted)
    lengths = list(map(_length, carried))
    shapes: list[types.Type] = []
    recent = deque([_small(carried)], 3)
    played, done, weight, sample, budget = 0, 0.0, 1.0, 0, interpreter.steps_left
    while True:
        if trips is None and again.number() == 0:
            trips = _trips(interpreter, op, played)
        elif trips is None and (again.number() is None or interpreter.steps_left < 0):
            trips = _trips(interpreter, op, None, played)
        if trips is not None and done > trips - 0.5:
            break
        # Shapes that change from trip to trip are followed for as long as is affordable.
        if trips is not None and weight == 1 and played:
            if interpreter.steps_left < 0:
                weight = trips - done
            elif played >= _PLAYED and _settled(shapes, carried):
                affordable = (
                    interpreter.steps_left // 2 * played // max(1, budget - interpreter.steps_left)
                )
                samples = min(_SAMPLES, affordable) if varies else 0
                weight = max(1, (trips - done) / max(_PLAYED, samples))
        if weight > 1 and len(recent) == recent.maxlen:
            carried, sample = _ahead(recent, carried, _within(sample, weight)), sample + 1
            if varies:
                interpreter.assume(op, "is sampled, so its rare trips may be missed", guess=False)
        shapes = [types.erase_dim_names(value.type) for value in carried]
        *carried, again = yield from _standing_for(
            interpreter, weight, interpreter.function(body, carried)
        )
        played, done = played + 1, done + weight
        if weight == 1:
            recent.append(_small(carried))
    if weight == 1:
        return carried
    return [
        _lengthened(
            interpreter, value.forgotten(), round(start + (_length(value) - start) * done / played)
        )
        for value, start in zip(carried, lengths, strict=True)
    ]


def _chain(initial: Sequence[Any]) -> list[Future]:
    return [Future(True, value) for value in initial]


def _extend(futures: list[Future]) -> list[Future]:
    """The next trip's (future, promise) pairs, flattened. `futures` moves on."""
    before, futures[:] = list(futures), [Future() for _ in futures]
    return [end for pair in zip(before, futures, strict=True) for end in pair]


def _values(interpreter: AbstractInterpreter, futures: Sequence[Future]) -> Frame:
    for future in futures:
        yield from interpreter.wait(future)
    return [future.value for future in futures]


def _sample(interpreter: AbstractInterpreter, trips: int, limit: int) -> int:
    return min(trips, max(_PLAYED_AT_ONCE, 4 * limit) if interpreter.steps_left > 0 else limit)


def map_fn(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    trips, carried = _trips(interpreter, op, operands[0].number()), attributes["carried"]
    futures, invariants = _chain(operands[1 : 1 + carried]), operands[1 + carried :]
    played = _sample(interpreter, trips, attributes["limit"])
    indices = iter(range(played))
    rows: list[list[AbstractValue]] = []

    def lane() -> Frame:
        for index in indices:
            arguments = [
                *_extend(futures),
                AbstractValue.of(np.int64(_within(index, trips / played))),
            ]
            frame = interpreter.function(attributes["body"].name, arguments + invariants)
            rows.append((yield from _standing_for(interpreter, trips / played, frame)))

    lanes = min(attributes["limit"], played)
    yield Busy(interpreter.overheads.stream * lanes)
    yield from _values(interpreter, [interpreter.simulation.spawn(lane()) for _ in range(lanes)])
    results = yield from _values(interpreter, futures)
    for column in range(len(op.results) - carried):
        items = TensorList([row[column].forgotten().blank() for row in rows])
        gathered = AbstractValue.of(items, [row[column].memory for row in rows])
        results.append(_lengthened(interpreter, gathered, trips))
    return results


def async_while(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    simulation, carried, limit = interpreter.simulation, len(op.results), attributes["limit"]
    futures, invariants = _chain(operands[1 : 1 + carried]), operands[1 + carried :]
    promises = [Future() for _ in range(carried)]

    def launch(again: AbstractValue) -> Frame:
        running: deque[Stream] = deque()
        trips = (
            _trips(interpreter, op, None)
            if interpreter.op_ids[op] in interpreter.scenario.trips
            else None
        )
        done, weight = 0.0, 0.0
        while True:
            if trips is None and again.number() == 0:
                trips = _trips(interpreter, op, round(done))
            elif trips is None and (again.number() is None or interpreter.steps_left < 0):
                trips = _trips(interpreter, op, None, round(done))
            if trips is not None and done > trips - 0.5:
                break
            if trips is not None and not weight:
                weight = (trips - done) / _sample(interpreter, round(trips - done), limit)
            if len(running) == limit:
                yield from interpreter.wait(running.popleft())
            yield Busy(
                (interpreter.overheads.stream + interpreter.overheads.promise) * (weight or 1)
            )
            arguments = [condition := Future(), *_extend(futures), *invariants]
            frame = interpreter.function(attributes["body"].name, arguments)
            running.append(simulation.spawn(_standing_for(interpreter, weight or 1, frame)))
            again, done = (yield from interpreter.wait(condition)), done + (weight or 1)
        yield from _values(interpreter, list(running))
        for promise, value in zip(
            promises, (yield from _values(interpreter, futures)), strict=True
        ):
            simulation.fulfil(promise, value)

    yield Busy(interpreter.overheads.stream)
    scope.loops.append(simulation.spawn(launch(operands[0])))
    return promises
