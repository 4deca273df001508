"""Shares a budget among a function and those that it calls, and plans each of them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Function, Module, Op, Value
from mlrt.remat import rewriting
from mlrt.remat.overlap import Overlap
from mlrt.remat.recompute import Search, cost
from mlrt.remat.steps import Footprint, Step, peak, profile, steps_of
from mlrt_ops.core import attributes

_ONE_SHOT = (control.CALL, control.COND, control.CASE, control.TRY)
_MAX_DEPTH = 64  # Functions nested deeper are counted, but not changed.


@attrs.frozen
class CallSizes:
    """What is known of one call, for the shapes that are planned for."""

    footprints: Mapping[Op, Footprint]  # Ops that it does not reach have none.
    trips: Mapping[Op, int]  # Of concurrent loops.
    runs: Mapping[str, int]  # Of each function.
    copied: int  # The bytes that are copied to hand over the entry's results.
    # Functions that the linker runs as one native call, which streams would only prevent.
    unsplit: frozenset[str] = frozenset()


@attrs.frozen
class _Plan:
    function: Function
    steps: Sequence[Step]
    peak: int  # With its streams, and the functions that it calls.
    stretches: Mapping[int, tuple[int, Sequence[Value]]] | None  # None: split it whole.
    limited: bool = False
    repeats: int = 0
    added_ns: int = 0


class Fitter:
    """`module` has no streams of the compiler's. Each `fit` only ever lowers a function's peak."""

    def __init__(self, module: Module, entry: str, sizes: CallSizes) -> None:
        self._module, self._entry, self._sizes = module, entry, sizes
        self._effects, self._signatures = EffectAnalysis(module), module.signatures
        self._lanes = dict(sizes.trips)
        self._plans: dict[str, _Plan] = {}
        self._active: list[str] = []
        self._exhausted: set[tuple[str, bool]] = set()  # They can go no lower in this way.
        self.work_ns = 0
        self.recursive: list[str] = []
        for function in module.bottom_up([entry]):
            if function.name in sizes.runs:
                self._take_as_compiled(function)
        self._all_lanes = dict(self._lanes)

    def _take_as_compiled(self, function: Function) -> None:
        runs = self._sizes.runs
        for op in function.ops:
            if op in self._lanes:
                self._lanes[op] = min(self._lanes[op], _limit(op))
            self.recursive += [n for n in op.callees() if n in runs and n not in self._plans]
        steps = self._steps(function)
        whole = Overlap(function, steps, self._effects).whole()
        plan = _Plan(function, steps, peak(steps), {}, limited=whole is not None)
        if whole is not None and function.name not in self._sizes.unsplit:
            plan = _Plan(function, steps, whole.peak, None)
        self._plans[function.name] = plan
        self.work_ns += cost(steps) * runs[function.name]

    @property
    def serial_peak(self) -> int:
        """Without the entry's own streams."""
        return peak(self._plans[self._entry].steps)

    @property
    def peak(self) -> int:
        return self._plans[self._entry].peak

    @property
    def limited(self) -> bool:
        return self._lanes != self._all_lanes or any(p.limited for p in self._plans.values())

    @property
    def repeats(self) -> int:
        return sum(plan.repeats * self._sizes.runs[name] for name, plan in self._plans.items())

    @property
    def added_ns(self) -> int:
        return sum(plan.added_ns * self._sizes.runs[name] for name, plan in self._plans.items())

    def fit(self, budget: int) -> None:
        """Get within the budget, or else as low as possible."""
        self._fit(self._entry, budget, repeat=True)

    def _fit(self, name: str, budget: int, repeat: bool) -> None:
        """Overlap is given up before any work is added, and callees are changed last."""
        if name not in self._plans or name in self._active or len(self._active) > _MAX_DEPTH:
            return
        if self._plans[name].peak <= budget or (name, repeat) in self._exhausted:
            return
        self._active.append(name)
        function = self._module.functions[name]
        search = Search(steps := self._steps(function))
        if self._shrink_callees(search.plain, budget, repeat=False):
            search = Search(steps := self._steps(function))
        order = search.cheapest(budget) if repeat else search.plain
        calls = any(True for op in function.ops for _ in op.callees())
        # First in the room that there is; then in the most that this function can make.
        for squeezed in (False, True):
            if order is None and calls:
                base = search.lowest() if squeezed else search.plain
                if self._shrink_callees(base, budget, repeat=True):
                    search = Search(steps := self._steps(function))
                    order = search.cheapest(budget)
        plan = self._plan(function, steps, order or search.nearest(budget), budget)
        self._plans[name] = min(plan, self._plans[name], key=lambda plan: plan.peak)
        if plan.peak > budget:
            self._exhausted.add((name, repeat))
        self._active.pop()

    def _shrink_callees(self, order: Sequence[Step], budget: int, repeat: bool) -> bool:
        """Callees that run at once each give up the same share. Returns whether any did."""
        callers = {step: self._inner(step.ops[-1]) for step in order if step.ops}
        callers = {step: inner for step, inner in callers.items() if inner}
        if not callers:
            return False
        last_read = {buffer: time for time, step in enumerate(order) for buffer in step.reads}
        spans = {
            step: range(time, 1 + (last_read.get(step.makes[0], time) if _lasts(step) else time))
            for time, step in enumerate(order)
            if step in callers
        }
        held, inside = profile(order), [0] * len(order)
        for step, span in spans.items():
            for time in span:
                inside[time] += callers[step]
        for step, span in spans.items():
            share = min(1 - (held[time] - budget) / inside[time] for time in span)
            op, room = step.ops[-1], max(0, int(callers[step] * share))
            if share < 1:
                if op in self._lanes:
                    each = callers[step] // self._lanes[op]
                    self._lanes[op] = max(1, min(self._lanes[op], room // each))
                for callee in op.callees():
                    self._fit(callee, room // self._lanes.get(op, 1), repeat)
        return any(self._inner(step.ops[-1]) < inner for step, inner in callers.items())

    def _inner(self, op: Op) -> int:
        """The most that the functions which `op` calls hold at once."""
        peaks = [self._plans[name].peak for name in op.callees() if name in self._plans]
        return max(peaks, default=0) * self._lanes.get(op, 1)

    def _footprint(self, sources: Mapping[Op, Op], op: Op) -> Footprint:
        op = sources.get(op, op)
        own = self._sizes.footprints.get(op) or Footprint((0,) * len(op.results))
        if not (inner := self._inner(op)):
            return own
        if op.definition in (control.ASYNC, control.ASYNC_WHILE) and op.results:
            return Footprint((inner, *own.sizes[1:]))  # Held until it is joined.
        # The results are part of a callee's peak, but a loop also holds those of earlier trips.
        return Footprint(
            own.sizes, scratch=max(0, inner - sum(own.sizes) * (op.definition in _ONE_SHOT))
        )

    def _steps(self, function: Function, sources: Mapping[Op, Op] = {}) -> list[Step]:
        copied = self._sizes.copied * (function.name == self._entry)
        return steps_of(function, functools.partial(self._footprint, sources), copied)

    def _plan(
        self, old: Function, old_steps: Sequence[Step], order: Sequence[Step], budget: int
    ) -> _Plan:
        function, sources = rewriting.reordered(old, old_steps, order, self._signatures)
        for op, source in sources.items():
            if self._lanes.get(source) != self._all_lanes.get(source):
                op.attributes = {**op.attributes, "limit": self._lanes[source]}
        steps = self._steps(function, sources)
        overlap = Overlap(function, steps, self._effects)
        room = max(budget, *overlap.held)
        stretches = [] if function.name in self._sizes.unsplit else list(overlap.within(room))
        whole = any(each.stop - each.start == len(steps) for each in stretches)
        parts = {s.start: (s.stop, overlap.outputs(s.start, s.stop)) for s in stretches}
        once = set(order)
        return _Plan(
            function,
            steps,
            max([*overlap.held, *(stretch.peak for stretch in stretches)]),
            None if whole else parts,
            limited=not whole and overlap.whole() is not None,
            repeats=sum(len(s.ops) for s in order) - sum(len(s.ops) for s in once),
            added_ns=cost(order) - cost(list(once)),
        )

    def module(self) -> Module:
        functions, signatures = dict(self._module.functions), dict(self._signatures)
        split: dict[str, bool] = {}
        for name, plan in self._plans.items():
            parts = [plan.function]
            if plan.stretches:
                parts = rewriting.extracted(plan.function, plan.steps, plan.stretches, signatures)
            functions.update((part.name, part) for part in parts)
            split.update((part.name, part.name != name or plan.stretches is None) for part in parts)
        return rewriting.scheduled(Module(functions), split)


def _limit(op: Op) -> int:
    return int(attributes.with_defaults(op.attributes, op.definition.attributes)["limit"])


def _lasts(step: Step) -> bool:
    """Whether its callee goes on after it."""
    return step.ops[-1].definition in (control.ASYNC, control.ASYNC_WHILE) and bool(step.makes)
