"""Loops, in a rehearsal. A long one is sampled: each trip that is played stands for several."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.costmodel.abstract_interpreter import AbstractInterpreter, Scope
from mlrt.costmodel.abstract_values import AbstractValue, Buffer, size_of
from mlrt.costmodel.scenario import LOOPS
from mlrt.costmodel.simulator import Busy, Frame, Future, Stream
from mlrt.costmodel.trip_counts import MOST_STEPS, count_trips
from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt_ops.core import types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.types import TensorList
from mlrt_scheduler.policy import BACK_EDGE

ASSUMED_TRIPS = 10
_PLAYED = 12  # Trips of a `while` before it is sampled, and then samples.
_PLAYED_AT_ONCE = 128  # Trips of a concurrent loop.
_SAMPLES = 512  # Of a loop whose trips may differ in cost.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and fall in step with no period.
_LONGEST_LIST = 1 << 20


def _trips(play: AbstractInterpreter, op: Op, known: int | None, least: int = 0) -> int:
    site, scenario = play.script.sites[op], play.scenario
    if site in scenario.trips:
        trips, source = scenario.trips[site], "as given"
    elif known is not None:
        trips, source = max(0, known), "worked out from its inputs"
    elif scenario.seen.get(site):
        trips = round(scenario.seen.get(next(op.callees()), 0) / scenario.seen[site])
        source = "as measured"
    else:
        trips = max(least, ASSUMED_TRIPS)
        source = "at the least" if least > ASSUMED_TRIPS else "a guess: they depend on its data"
    play.assume(op, f"makes {trips:,} trip{'s' * (trips != 1)}, {source}", "trips", trips != known)
    return trips


def _standing_for(play: AbstractInterpreter, weight: float, frame: Frame) -> Frame:
    stream = play.simulation.stream
    scale, stream.scale = stream.scale, stream.scale * weight
    yield Busy(play.overheads.lap)
    results = yield frame
    stream.scale = scale
    yield BACK_EDGE
    return results


def _lengthened(play: AbstractInterpreter, ghost: AbstractValue, length: int) -> AbstractValue:
    """A list, with the items of the trips that were not played."""
    if not isinstance(ghost.data, TensorList) or not 0 < len(ghost.data) < length:
        return ghost
    items, missing = ghost.data.items(), length - len(ghost.data)
    rest = AbstractValue(
        types.TensorType(np.dtype("u1"), (min(missing * items[-1].nbytes, 2**48),))
    )
    play.log(None, play.simulation.now, rest := attrs.evolve(rest, memory=Buffer()))
    longer = TensorList(items + items[-1:] * min(missing, _LONGEST_LIST))
    return AbstractValue(ghost.type, longer, [ghost.memory, rest.memory])


def _length(ghost: AbstractValue) -> int:
    return len(ghost.data) if isinstance(ghost.data, TensorList) else 0


def _settled(before: Sequence[Any], carried: Sequence[AbstractValue]) -> bool:
    return list(before) == [types.anonymous(ghost.type) for ghost in carried]


def _varies(play: AbstractInterpreter, body: str) -> bool:
    steering = (control.COND, control.CASE, *LOOPS)
    return any(op.definition in steering for f in play.script.reach(body) for op in f.ops)


def _within(sample: int, weight: float) -> int:
    """The trip that is played for the `sample`th stretch of `weight` trips."""
    return int((sample + sample * _GOLDEN % 1) * weight)


def _ahead(
    recent: Sequence[Sequence[Any]], carried: Sequence[AbstractValue], trips: int
) -> list[AbstractValue]:
    """What is carried `trips` after the last of three trips, whose small values were `recent`."""

    def moved(ghost: AbstractValue, first: Any, second: Any, third: Any) -> AbstractValue:
        if not all(isinstance(x, np.ndarray) for x in (first, second, third)):
            return ghost
        if np.array_equal(first, second) and np.array_equal(second, third):
            return ghost
        is_counter = third.dtype.kind in "iuf" and first.size == second.size == third.size == 1
        with np.errstate(all="ignore"):
            if is_counter and np.isclose(third - second, second - first):
                value = np.asarray(third + (third - second) * float(trips)).astype(third.dtype)
                return AbstractValue.of(value, ghost.memory)
        return ghost.forgotten()

    return list(map(moved, carried, *recent))


def _small(carried: Sequence[AbstractValue]) -> list[Any]:
    return [x.data if size_of(x.type) <= types.MAX_KNOWN_VALUES else None for x in carried]


def while_(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    again, *carried = operands
    operands.clear()
    body = given["body"].name
    varies = _varies(play, body)
    countable = again.number() and play.steps_left > 0
    counted = count_trips(play.script.unsplit(body), carried) if countable else None
    play.steps_left -= min(counted or 0, MOST_STEPS) // 10
    trips = None
    if counted is not None or play.script.sites[op] in play.scenario.trips:
        trips = _trips(play, op, counted)
    lengths = list(map(_length, carried))
    shapes: list[types.Type] = []
    recent = deque([_small(carried)], 3)
    played, done, weight, sample, budget = 0, 0.0, 1.0, 0, play.steps_left
    while True:
        if trips is None and again.number() == 0:
            trips = _trips(play, op, played)
        elif trips is None and (again.number() is None or play.steps_left < 0):
            trips = _trips(play, op, None, played)
        if trips is not None and done > trips - 0.5:
            break
        # Shapes that change from trip to trip are followed for as long as is affordable.
        if trips is not None and weight == 1 and played:
            if play.steps_left < 0:
                weight = trips - done
            elif played >= _PLAYED and _settled(shapes, carried):
                affordable = play.steps_left // 2 * played // max(1, budget - play.steps_left)
                samples = min(_SAMPLES, affordable) if varies else 0
                weight = max(1, (trips - done) / max(_PLAYED, samples))
        if weight > 1 and len(recent) == recent.maxlen:
            carried, sample = _ahead(recent, carried, _within(sample, weight)), sample + 1
            if varies:
                play.assume(op, "is sampled, so its rare trips may be missed", guess=False)
        shapes = [types.anonymous(ghost.type) for ghost in carried]
        *carried, again = yield from _standing_for(play, weight, play.function(body, carried))
        played, done = played + 1, done + weight
        if weight == 1:
            recent.append(_small(carried))
    if weight == 1:
        return carried
    return [
        _lengthened(
            play, ghost.forgotten(), round(start + (_length(ghost) - start) * done / played)
        )
        for ghost, start in zip(carried, lengths, strict=True)
    ]


def _chain(initial: Sequence[Any]) -> list[Future]:
    return [Future(True, value) for value in initial]


def _extend(futures: list[Future]) -> list[Future]:
    """The next trip's (future, promise) pairs, flattened. `futures` moves on."""
    before, futures[:] = list(futures), [Future() for _ in futures]
    return [end for pair in zip(before, futures, strict=True) for end in pair]


def _values(play: AbstractInterpreter, futures: Sequence[Future]) -> Frame:
    for future in futures:
        yield from play.wait(future)
    return [future.value for future in futures]


def _sample(play: AbstractInterpreter, trips: int, limit: int) -> int:
    return min(trips, max(_PLAYED_AT_ONCE, 4 * limit) if play.steps_left > 0 else limit)


def map_fn(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    trips, carried = _trips(play, op, operands[0].number()), given["carried"]
    futures, invariants = _chain(operands[1 : 1 + carried]), operands[1 + carried :]
    played = _sample(play, trips, given["limit"])
    indices = iter(range(played))
    rows: list[list[AbstractValue]] = []

    def lane() -> Frame:
        for index in indices:
            arguments = [
                *_extend(futures),
                AbstractValue.of(np.int64(_within(index, trips / played))),
            ]
            frame = play.function(given["body"].name, arguments + invariants)
            rows.append((yield from _standing_for(play, trips / played, frame)))

    lanes = min(given["limit"], played)
    yield Busy(play.overheads.stream * lanes)
    yield from _values(play, [play.simulation.spawn(lane()) for _ in range(lanes)])
    results = yield from _values(play, futures)
    for column in range(len(op.results) - carried):
        items = TensorList([row[column].forgotten().blank() for row in rows])
        gathered = AbstractValue.of(items, [row[column].memory for row in rows])
        results.append(_lengthened(play, gathered, trips))
    return results


def async_while(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    simulation, carried, limit = play.simulation, len(op.results), given["limit"]
    futures, invariants = _chain(operands[1 : 1 + carried]), operands[1 + carried :]
    promises = [Future() for _ in range(carried)]

    def launch(again: AbstractValue) -> Frame:
        running: deque[Stream] = deque()
        trips = _trips(play, op, None) if play.script.sites[op] in play.scenario.trips else None
        done, weight = 0.0, 0.0
        while True:
            if trips is None and again.number() == 0:
                trips = _trips(play, op, round(done))
            elif trips is None and (again.number() is None or play.steps_left < 0):
                trips = _trips(play, op, None, round(done))
            if trips is not None and done > trips - 0.5:
                break
            if trips is not None and not weight:
                weight = (trips - done) / _sample(play, round(trips - done), limit)
            if len(running) == limit:
                yield from play.wait(running.popleft())
            yield Busy((play.overheads.stream + play.overheads.promise) * (weight or 1))
            arguments = [condition := Future(), *_extend(futures), *invariants]
            frame = play.function(given["body"].name, arguments)
            running.append(simulation.spawn(_standing_for(play, weight or 1, frame)))
            again, done = (yield from play.wait(condition)), done + (weight or 1)
        yield from _values(play, list(running))
        for promise, value in zip(promises, (yield from _values(play, futures)), strict=True):
            simulation.fulfil(promise, value)

    yield Busy(play.overheads.stream)
    scope.loops.append(simulation.spawn(launch(operands[0])))
    return promises
