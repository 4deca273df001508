"""Finds the stretches of a function whose streams fit a budget however they are scheduled."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Control, Function, Op, Value
from mlrt.passes import streams
from mlrt.passes.outline import Placement, Plan
from mlrt.remat.steps import Buffer, Step, profile
from mlrt_ops.core import types


@attrs.frozen
class Stretch:
    """Consecutive steps that have streams, all of which end before the next step begins."""

    start: int
    stop: int
    peak: int


class Overlap:
    def __init__(self, function: Function, steps: Sequence[Step], effects: EffectAnalysis) -> None:
        self._function, self._steps, self._effects = function, steps, effects
        self.held = profile(steps)
        self._made: dict[Buffer, int] = {}
        self._last_use: dict[Buffer | Value, int] = {}
        for time, step in enumerate(steps):
            self._made.update(dict.fromkeys(step.makes, time))
            self._last_use.update(dict.fromkeys([*step.reads, *step.makes, *step.inputs], time))

    def whole(self) -> Stretch | None:
        """The function as the compiler would split it. None if it would not."""
        return self._stretch(0, len(self._steps))

    def within(self, budget: int) -> Iterator[Stretch]:
        whole = self.whole()
        if whole is None or whole.peak <= budget:
            yield from filter(None, [whole])
            return
        times = range(len(self._steps))
        for stays, run in itertools.groupby(times, lambda time: self._stays(self._steps[time])):
            if not stays and (found := list(run)):
                yield from self._halved(found[0], found[-1] + 1, budget)

    def outputs(self, start: int, stop: int) -> list[Value]:
        made = (
            value for step in self._steps[start:stop] for op in step.ops for value in op.results
        )
        return [value for value in made if self._last_use.get(value, 0) >= stop]

    def _stays(self, step: Step) -> bool:
        """Whether it would mean something else in another function."""
        return not step.ops or any(
            streams.is_pinned(op, self._effects)
            or (isinstance(op.definition, Control) and op.definition.receives)
            or not all(map(types.is_data, op.operand_types))
            for op in step.ops
        )

    def _halved(self, start: int, stop: int, budget: int) -> Iterator[Stretch]:
        stretch = self._stretch(start, stop)
        if stretch is not None and stretch.peak <= budget:
            yield stretch
        elif stretch is not None and stop - start > 2:
            # Where least is held, independent pieces of work are most likely to end.
            third, middle = (stop - start) // 3, (start + stop) // 2
            cuts = range(start + third, stop - third + 1)
            cut = min(cuts, key=lambda time: (self._held_before(time), abs(time - middle)))
            yield from self._halved(start, cut, budget)
            yield from self._halved(cut, stop, budget)

    def _held_before(self, time: int) -> int:
        return self.held[time] - self._steps[time].needs

    def _stretch(self, start: int, stop: int) -> Stretch | None:
        steps, part = self._steps[start:stop], self._function
        if len(steps) < len(self._steps):
            outputs = self.outputs(start, stop)
            part = attrs.evolve(part, ops=[op for s in steps for op in s.ops], returns=outputs)
            touched = {buffer: None for step in steps for buffer in (*step.reads, *step.makes)}
            kept = [buffer for buffer in touched if self._last_use[buffer] >= stop]
            steps = [*steps, Step((), outputs, kept)]
        plan = streams.analyse(part, self._effects)
        if not plan.streams:
            return None
        earlier = {b for step in steps for b in step.reads if self._made[b] < start}
        aside = self._held_before(start) - sum(buffer.size for buffer in earlier)
        return Stretch(start, stop, aside + _worst_peak(steps, plan))


def _worst_peak(steps: Sequence[Step], plan: Plan) -> int:
    """The most that any schedule of these streams, on any number of workers, could hold.

    Time is the root's position. Each step has a first and a last time at which it may run.
    """
    stream_of = {s: plan.placement.get(s.ops[0]) if s.ops else None for s in steps}
    first, last = _spans(steps, stream_of)
    changes = [0] * (len(steps) + 1)

    def hold(size: int, start: int, end: int) -> None:
        changes[start] += size
        changes[end + 1] -= size

    users: defaultdict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for buffer in (*step.makes, *step.reads):
            users[buffer].append(step)
    private: set[Buffer] = set()
    for buffer, found in users.items():
        inside = found[0] is buffer.maker
        if inside and stream_of[found[0]] and len({stream_of[step] for step in found}) == 1:
            private.add(buffer)
        else:
            hold(buffer.size, first[found[0]] if inside else 0, max(last[s] for s in found))
    members: defaultdict[Placement | None, list[Step]] = defaultdict(list)
    for step, stream in stream_of.items():
        members[stream].append(step)
    for step in members.pop(None):
        hold(step.scratch, first[step], last[step])
    for own in members.values():
        alone = [
            attrs.evolve(
                s, reads=[*private.intersection(s.reads)], makes=[*private.intersection(s.makes)]
            )
            for s in own
        ]
        hold(max(profile(alone)), first[own[0]], last[own[-1]])
    return max(itertools.accumulate(changes))


def _spans(
    steps: Sequence[Step], stream_of: dict[Step, Placement | None]
) -> tuple[dict[Step, int], dict[Step, int]]:
    step_of: dict[Op | None, Step] = {op: step for step in steps for op in step.ops}
    before: dict[Step, list[Step]] = {}
    latest: dict[Placement | None, Step] = {}
    for step, stream in stream_of.items():
        ops = [value.op for value in step.inputs] + ([stream.after] if stream else [])
        before[step] = [step_of[op] for op in ops if op in step_of]
        before[step] += [latest[stream]] if stream in latest else []
        latest[stream] = step
    first: dict[Step, int] = {}
    for time, step in enumerate(steps):
        earliest = max((first[other] for other in before[step]), default=0)
        first[step] = earliest if stream_of[step] else time
    last = {step: len(steps) - 1 if stream_of[step] else first[step] for step in steps}
    for step in reversed(steps):
        for other in before[step]:
            last[other] = min(last[other], last[step])
    return first, last
