"""Records a simulated call as a *script*, which is quick to replay for thousands of calls.

A script is a list of steps for each stream: the requests that it made of the scheduler, and what
it did to futures, resources and batches. Adjacent work is merged wherever the scheduler could not
tell the difference, so a model that runs as one native plan has only a few steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import GeneratorType
from typing import Any, TypeAlias

import attrs

from mlrt.batching.batcher import Batcher
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.simulator import Attempt, Busy, Frame, Future, Outside, Simulation, Stream
from mlrt.costmodel.step_features import RegionModel
from mlrt_scheduler import policy

Script: TypeAlias = list[Any]

TIMEOUT = "a timeout"  # The description of the wait that ends a `try_call`.
_SLICE_NS = policy.SLICE_S * 1e9
_MAX_MERGED_NS = 10_000_000  # A native plan asks for helpers again about this often.
_MAX_PIECES = 16  # That Python work which stands for many trips is cut into, to let others run.


@attrs.frozen
class Spawn:
    """Start a stream, which sets `done` at its end."""

    script: Script
    done: Future


@attrs.frozen
class Await:
    future: Future


@attrs.frozen
class Fulfil:
    future: Future


@attrs.frozen
class Acquire:
    resource: str


@attrs.frozen
class Release:
    resource: str


@attrs.define(eq=False)
class Batchable:
    """Work that a batch may do in the call's place. The steps up to its `End` go in `alone`."""

    batcher: Batcher
    alone: Script = attrs.field(factory=list, kw_only=True)
    repeats: float = attrs.field(default=1, kw_only=True)  # In a sampled loop, above 1.


@attrs.define(eq=False)
class BeginJoin(Batchable):
    """A call of a batched function whose rows can be joined."""

    callee: str
    operands: Sequence[AbstractValue]
    axes: Sequence[int]  # The batch axis of each operand, or a negative number if it has none.


@attrs.define(eq=False)
class BeginPass(Batchable):
    """A run of a native plan whose products with weights can be shared."""

    plan: RegionModel
    outside: int  # The other bytes that are touched between two of its runs.


@attrs.frozen
class End:
    pass


class _Writer:
    """Appends to one stream's script."""

    def __init__(self) -> None:
        self.script: Script = []
        self.last_step_at = 0.0
        self._open = [self.script]  # The scripts of the `Batchable` steps that it is inside.
        self._scales = [1.0]  # What each of those has taken out of its steps, as `repeats`.
        self._has_slot = False  # Whether it has asked for one since it could last have lost it.
        self._unbroken_ns = 0.0  # Its work since it could last have been preempted.

    def cut(self, waited_ns: float) -> None:
        """End the script of a stream that has timed out, `waited_ns` into its last step."""
        steps = self._open[-1]
        if steps and isinstance(last := steps[-1], Outside):
            steps[-1] = attrs.evolve(last, ns=min(last.ns, waited_ns))
        elif steps and isinstance(last, Await) and not last.future.done:
            del steps[-1]
        held = [step for step in steps if isinstance(step, Acquire | Release)][-1:]
        steps += [Release(step.resource) for step in held if isinstance(step, Acquire)]

    def add(self, step: object, scale: float) -> None:
        steps, scale = self._open[-1], scale / self._scales[-1]
        if isinstance(step, Busy):
            self._add_work(Busy(step.fixed_ns * scale, step.compute_ns * scale, step.serial), scale)
        elif isinstance(step, int | float | GeneratorType):
            self._add_request(0 if isinstance(step, GeneratorType) else step)
        elif isinstance(step, End):
            del self._open[-1], self._scales[-1]
            self._has_slot = False
        else:
            steps.append(
                attrs.evolve(step, ns=step.ns / self._scales[-1]) if type(step) is Outside else step
            )
            self._has_slot = False
            if isinstance(step, Batchable):
                step.repeats = scale
                self._open.append(step.alone)
                self._scales.append(self._scales[-1] * scale)

    def _add_request(self, cost: Any) -> None:
        """Keep a cost or a back edge, unless the scheduler would certainly ignore it."""
        if cost >= policy.HEAVY_NS:
            if not self._has_slot:
                self._open[-1].append(cost)
            self._has_slot = True
        elif self._unbroken_ns > _SLICE_NS and (cost is policy.BACK_EDGE or not self._has_slot):
            self._open[-1].append(cost)
            self._has_slot, self._unbroken_ns = False, 0

    def _add_work(self, busy: Busy, scale: float) -> None:
        steps = self._open[-1]
        self._unbroken_ns += busy.ns
        pieces = min(_MAX_PIECES, math.ceil(scale), math.ceil(busy.fixed_ns / _SLICE_NS))
        if pieces > 1:
            piece = Busy(busy.fixed_ns / pieces, busy.compute_ns / pieces, busy.serial)
            resume = [policy.HEAVY_NS] if self._has_slot else []
            steps += [piece, policy.BACK_EDGE, *resume] * pieces
        elif steps and isinstance(steps[-1], Busy) and (merged := _merged(steps[-1], busy)):
            steps[-1] = merged
        elif busy.ns:
            steps.append(busy)


def _merged(first: Busy, second: Busy) -> Busy | None:
    """Return the two as one, unless that would change how they share the workers or the GIL."""
    fixed_ns, compute_ns = first.fixed_ns + second.fixed_ns, first.compute_ns + second.compute_ns
    smaller, larger = sorted((first, second), key=lambda busy: busy.compute_ns)
    is_stated = larger.serial is None
    if smaller.compute_ns > policy.HEAVY_NS and (
        compute_ns > _MAX_MERGED_NS or is_stated != (smaller.serial is None)
    ):
        return None
    if min(first.fixed_ns, second.fixed_ns) and fixed_ns > 2 * _SLICE_NS:
        return None
    serial_ns = sum(x.compute_ns * (1 if x.serial is None else x.serial) for x in (first, second))
    return Busy(
        fixed_ns, compute_ns, None if is_stated or not compute_ns else serial_ns / compute_ns
    )


class Recorder(Simulation):
    """A simulation of one call, which also writes its script."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._writers: dict[Stream, _Writer] = {}
        self._set: set[Future] = set()

    @property
    def script(self) -> Script:
        """The root stream's. A `try_call` times out in it only if it did in this call."""
        return next(iter(self._writers.values())).script

    def note(self, event: object) -> None:
        if isinstance(event, Await) and event.future.done and event.future not in self._set:
            return  # It was made with its value.
        writer = self._writer(self.stream)
        writer.add(event, self.stream.scale)
        writer.last_step_at = self.now

    def spawn(self, frame: Frame, attempt: Attempt | None = None) -> Stream:
        stream = super().spawn(frame, attempt)
        self.note(Spawn(self._writer(stream).script, stream))
        return stream

    def expire(self, attempt: Attempt, ns: float) -> None:
        timer: Script = []

        def time_out() -> None:
            if not attempt.done:
                self._set.add(attempt)
                timer.extend([Outside(ns, TIMEOUT), Fulfil(attempt)])
                for stream in attempt.streams:
                    writer = self._writer(stream)
                    writer.cut(self.now - writer.last_step_at)

        self.note(Spawn(timer, Future()))
        self.after(ns, time_out)
        super().expire(attempt, ns)

    def fulfil(self, future: Future, value: Any) -> None:
        self._set.add(future)
        if future is not self.stream:  # The end of a stream is in its `Spawn`.
            self.note(Fulfil(future))
        super().fulfil(future, value)

    def _writer(self, stream: Stream) -> _Writer:
        if stream not in self._writers:
            self._writers[stream] = _Writer()
        return self._writers[stream]

    def _resume(self, stream: Stream, sent: Any) -> Any:
        self._writer(stream)  # The root stream's comes first.
        request = super()._resume(stream, sent)
        if not isinstance(request, Future):  # Each wait is noted, even for a future that is done.
            self.note(request)
        return request


def work_of(script: Script) -> list[Busy]:
    """Return all the work in a script and its streams, each step times how often it runs."""
    steps = ((step, repeats) for step, repeats in walk(script) if type(step) is Busy)
    return [Busy(x.fixed_ns * n, x.compute_ns * n, x.serial) for x, n in steps]


def walk(script: Script) -> list[tuple[Any, float]]:
    """Return every step of a script and of its streams, with how often it runs."""
    steps, pending = [], [(script, 1.0)]
    while pending:
        script, repeats = pending.pop()
        for step in script:
            steps.append((step, repeats * getattr(step, "repeats", 1)))
            if isinstance(step, Spawn | Batchable):
                pending.append(
                    (step.script if isinstance(step, Spawn) else step.alone, steps[-1][1])
                )
    return steps
