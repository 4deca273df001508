"""Divides a memory budget among a function and its callees, and plans each of them."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Function, Module, Op, Value
from mlrt.remat import rewriting
from mlrt.remat.order_search import OrderSearch, total_ns
from mlrt.remat.overlap import OverlapPlanner
from mlrt.remat.steps import Footprint, Step, memory_curve, peak_bytes, steps_of
from mlrt_ops.core import attributes

_SINGLE_CALLS = (control.CALL, control.COND, control.CASE, control.TRY)  # Not loops.
_BACKGROUND_CALLS = (control.ASYNC, control.ASYNC_WHILE)  # The callee runs on after the op.
_MAX_DEPTH = 64  # Functions nested deeper are counted, but not changed.


@attrs.frozen
class CallSizes:
    """The memory, time and run counts of a call, from abstract interpretation with its shapes."""

    footprints: Mapping[Op, Footprint]  # Only of the ops that the call reaches.
    trips: Mapping[Op, int]  # The trip count of each concurrent loop.
    runs: Mapping[str, int]  # How many times each function runs.
    copied: int  # The bytes that are copied to return the entry function's results.
    # Functions that run as one native plan. Splitting them into streams would prevent that.
    unsplit: frozenset[str] = frozenset()


@attrs.frozen
class _FunctionPlan:
    """The memory plan of a function: its order of steps, and the segments that get streams."""

    function: Function  # Reordered, with its repeats, but not yet split.
    steps: Sequence[Step]
    peak: int  # Including its streams and its callees.
    # The segments that get streams, as {start: (stop, outputs)}. None for the whole function.
    segments: Mapping[int, tuple[int, Sequence[Value]]] | None
    overlap_limited: bool = False
    repeats: int = 0  # The ops that are recomputed in one run.
    added_ns: int = 0


class Fitter:
    """Plans the memory of an entry function and its callees.

    `module` must be rejoined, so that it has no compiler-made streams. The plans start out as the
    compiler would split the functions. `fit` only ever lowers their peaks, and `module` returns the
    result.
    """

    def __init__(self, module: Module, entry: str, sizes: CallSizes) -> None:
        self._module, self._entry, self._sizes = module, entry, sizes
        self._effects, self._signatures = EffectAnalysis(module), module.signatures
        self._concurrency = dict(sizes.trips)  # The iterations in flight of each concurrent loop.
        self._plans: dict[str, _FunctionPlan] = {}
        self._call_stack: list[str] = []
        # The (function, may_recompute) pairs whose peak is already as low as it can be made.
        self._exhausted: set[tuple[str, bool]] = set()
        self.work_ns = 0  # Of the whole call, before any recomputation.
        self.recursive: list[str] = []  # Functions that recurse, of which one level is counted.
        for function in module.bottom_up([entry]):
            if function.name in sizes.runs:
                self._plan_unchanged(function)
        self._original_concurrency = dict(self._concurrency)

    def _plan_unchanged(self, function: Function) -> None:
        """Record the plan of `function` as the compiler would split it. Callees must come first."""
        runs = self._sizes.runs
        for op in function.ops:
            if op in self._concurrency:
                self._concurrency[op] = min(self._concurrency[op], _concurrency_limit(op))
            self.recursive += [
                name for name in op.callees() if name in runs and name not in self._plans
            ]
        steps = self._steps(function)
        whole_function = OverlapPlanner(function, steps, self._effects).whole_function()
        plan = _FunctionPlan(
            function,
            steps,
            peak_bytes(steps),
            segments={},
            overlap_limited=whole_function is not None,
        )
        if whole_function is not None and function.name not in self._sizes.unsplit:
            plan = _FunctionPlan(function, steps, whole_function.peak, segments=None)
        self._plans[function.name] = plan
        self.work_ns += total_ns(steps) * runs[function.name]

    @property
    def serial_peak(self) -> int:
        """The peak if the entry function had no streams of its own."""
        return peak_bytes(self._plans[self._entry].steps)

    @property
    def peak(self) -> int:
        return self._plans[self._entry].peak

    @property
    def overlap_limited(self) -> bool:
        """Whether some streams or loop iterations that could run at once no longer do."""
        return self._concurrency != self._original_concurrency or any(
            plan.overlap_limited for plan in self._plans.values()
        )

    @property
    def repeats(self) -> int:
        return sum(plan.repeats * self._sizes.runs[name] for name, plan in self._plans.items())

    @property
    def added_ns(self) -> int:
        return sum(plan.added_ns * self._sizes.runs[name] for name, plan in self._plans.items())

    def fit(self, budget: int) -> None:
        """Lower the peak to `budget`, or else as far as possible."""
        self._fit(self._entry, budget, may_recompute=True)

    def _fit(self, name: str, budget: int, may_recompute: bool) -> None:
        """Plan function `name` again for `budget`. Keep the new plan unless its peak is higher."""
        if (
            name not in self._plans
            or name in self._call_stack
            or len(self._call_stack) > _MAX_DEPTH
        ):
            return
        if self._plans[name].peak <= budget or (name, may_recompute) in self._exhausted:
            return
        self._call_stack.append(name)
        function = self._module.functions[name]
        steps, order = self._find_order(function, budget, may_recompute)
        plan = self._make_plan(function, steps, order, budget)
        if plan.peak <= self._plans[name].peak:
            self._plans[name] = plan
        if plan.peak > budget:
            self._exhausted.add((name, may_recompute))
        self._call_stack.pop()

    def _find_order(
        self, function: Function, budget: int, may_recompute: bool
    ) -> tuple[list[Step], list[Step]]:
        """Return the steps of `function`, and the best order of them for `budget`.

        The remedies are tried cheapest first: less overlap in the callees, then recomputation in
        this function, then recomputation in the callees. The steps include their callees' memory,
        so they are rebuilt whenever a callee shrinks.
        """
        search = OrderSearch(steps := self._steps(function))
        if self._shrink_callees(search.without_repeats, budget, may_recompute=False):
            search = OrderSearch(steps := self._steps(function))
        order = search.cheapest_within(budget) if may_recompute else search.without_repeats
        has_callees = any(True for op in function.ops for _ in op.callees())
        # Offer the callees the memory that is free as it is, then the most that can be freed.
        for minimise_caller in (False, True):
            if order is None and has_callees:
                caller_order = search.lowest_peak() if minimise_caller else search.without_repeats
                if self._shrink_callees(caller_order, budget, may_recompute=True):
                    search = OrderSearch(steps := self._steps(function))
                    order = search.cheapest_within(budget)
        return steps, order or search.best_effort(budget)

    def _shrink_callees(self, order: Sequence[Step], budget: int, may_recompute: bool) -> bool:
        """Fit the callees of `order` into what is left of `budget`. Returns whether any shrank.

        Callees that run at the same time each give up the same fraction of their memory.
        """
        peaks = {step: self._callee_peak(step.ops[-1]) for step in order if step.ops}
        peaks = {step: peak for step, peak in peaks.items() if peak}
        if not peaks:
            return False
        lifetimes = _callee_lifetimes(order, peaks)
        live_bytes, callee_bytes = memory_curve(order), [0] * len(order)
        for step, lifetime in lifetimes.items():
            for time in lifetime:
                callee_bytes[time] += peaks[step]
        for step, lifetime in lifetimes.items():
            fraction = min(
                1 - (live_bytes[time] - budget) / callee_bytes[time] for time in lifetime
            )
            if fraction < 1:
                self._fit_callees(step.ops[-1], peaks[step], fraction, may_recompute)
        return any(self._callee_peak(step.ops[-1]) < peak for step, peak in peaks.items())

    def _fit_callees(self, op: Op, peak: int, fraction: float, may_recompute: bool) -> None:
        """Shrink the callees of `op` to a fraction of `peak`. A loop first loses concurrency."""
        budget = max(0, int(peak * fraction))
        if op in self._concurrency:
            iteration_bytes = peak // self._concurrency[op]
            self._concurrency[op] = max(1, min(self._concurrency[op], budget // iteration_bytes))
        for callee in op.callees():
            self._fit(callee, budget // self._concurrency.get(op, 1), may_recompute)

    def _callee_peak(self, op: Op) -> int:
        """Return the most bytes that the functions called by `op` have live at once."""
        peaks = [self._plans[name].peak for name in op.callees() if name in self._plans]
        return max(peaks, default=0) * self._concurrency.get(op, 1)

    def _footprint(self, sources: Mapping[Op, Op], op: Op) -> Footprint:
        """Return the footprint of `op`, with its callees'. `sources` maps copies to originals."""
        op = sources.get(op, op)
        footprint = self._sizes.footprints.get(op) or Footprint((0,) * len(op.results))
        if not (callee_peak := self._callee_peak(op)):
            return footprint
        if op.definition in _BACKGROUND_CALLS and op.results:
            # Count the callee's memory as the first result, which is live until it is awaited.
            return Footprint((callee_peak, *footprint.sizes[1:]))
        # A callee's peak includes its results, but a loop also holds those of earlier iterations.
        counted_twice = sum(footprint.sizes) if op.definition in _SINGLE_CALLS else 0
        return Footprint(footprint.sizes, scratch=max(0, callee_peak - counted_twice))

    def _steps(self, function: Function, sources: Mapping[Op, Op] = {}) -> list[Step]:
        copied_bytes = self._sizes.copied if function.name == self._entry else 0
        return steps_of(function, functools.partial(self._footprint, sources), copied_bytes)

    def _make_plan(
        self, original: Function, original_steps: Sequence[Step], order: Sequence[Step], budget: int
    ) -> _FunctionPlan:
        """Rewrite a function in `order`, and choose the segments that have room for streams."""
        function, sources = rewriting.reorder(original, original_steps, order, self._signatures)
        for op, source in sources.items():
            if self._concurrency.get(source) != self._original_concurrency.get(source):
                op.attributes = {**op.attributes, "limit": self._concurrency[source]}
        steps = self._steps(function, sources)
        overlap = OverlapPlanner(function, steps, self._effects)
        serial_peak = max(overlap.memory_curve)
        segments = []
        if function.name not in self._sizes.unsplit:
            segments = list(overlap.segments_within(max(budget, serial_peak)))
        covers_function = any(segment.stop - segment.start == len(steps) for segment in segments)
        by_start = {
            segment.start: (segment.stop, overlap.outputs(segment.start, segment.stop))
            for segment in segments
        }
        distinct_steps = list(set(order))
        return _FunctionPlan(
            function,
            steps,
            peak=max([serial_peak, *(segment.peak for segment in segments)]),
            segments=None if covers_function else by_start,
            overlap_limited=not covers_function and overlap.whole_function() is not None,
            repeats=_op_count(order) - _op_count(distinct_steps),
            added_ns=total_ns(order) - total_ns(distinct_steps),
        )

    def module(self) -> Module:
        """Return the module with every plan applied."""
        functions, signatures = dict(self._module.functions), dict(self._signatures)
        gets_streams: dict[str, bool] = {}
        for name, plan in self._plans.items():
            parts = [plan.function]
            if plan.segments:
                parts = rewriting.outline_segments(
                    plan.function, plan.steps, plan.segments, signatures
                )
            functions.update((part.name, part) for part in parts)
            gets_streams.update(
                (part.name, part.name != name or plan.segments is None) for part in parts
            )
        return rewriting.split_and_freeze(Module(functions), gets_streams)


def _concurrency_limit(op: Op) -> int:
    return int(attributes.with_defaults(op.attributes, op.definition.attributes)["limit"])


def _op_count(steps: Sequence[Step]) -> int:
    return sum(len(step.ops) for step in steps)


def _callee_lifetimes(order: Sequence[Step], callers: Container[Step]) -> dict[Step, range]:
    """Return the times during which the callees of each of `callers` may be running."""
    last_read = {buffer: time for time, step in enumerate(order) for buffer in step.reads}
    lifetimes = {}
    for time, step in enumerate(order):
        if step in callers:
            in_background = step.ops[-1].definition in _BACKGROUND_CALLS and step.writes
            end = last_read.get(step.writes[0], time) if in_background else time
            lifetimes[step] = range(time, end + 1)
    return lifetimes
