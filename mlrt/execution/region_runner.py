"""Runs native regions, with the plan that suits each layout of the operands.

A native plan cannot say which op went wrong. When it fails, the region's fallback runs from the
start, and raises the error in its proper place. That is safe because a region writes to variables
only once its plan has succeeded. If the fallback succeeds instead, the native code was at fault,
and the user is told.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Generator, Mapping, Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, TypeVar, cast

from mlrt.eventlog.events import FellBack
from mlrt.eventlog.native_counters import NativeRun
from mlrt.eventlog.recording import Recording
from mlrt.execution.compiled_region import CompiledRegion
from mlrt.execution.context import CallContext, Context, Sharer
from mlrt.execution.inline_form import NeedsScheduler
from mlrt.execution.native_problems import NativeProblems
from mlrt.execution.plan_cache import PlanCache, Request
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan import thresholds
from mlrt.plan.native_region import Extent, NativeRegion
from mlrt_ops.core.size_program import MISS
from mlrt_ops.core.threads import NEVER_CANCELLED, KernelCancelled
from mlrt_ops.cpu.failure import FailureKind, NativeFailure
from mlrt_scheduler import forks
from mlrt_scheduler.policy import BACK_EDGE

if TYPE_CHECKING:
    from mlrt.execution.mask_runner import MaskRunner

Result = TypeVar("Result")

_VALUE = operator.attrgetter("value")


class RegionRunners:
    """The runners of one module's regions, made on demand."""

    def __init__(self, strict: bool) -> None:
        self._problems = NativeProblems(strict)
        self._runners: dict[NativeRegion, RegionRunner] = {}

    def get(self, region: NativeRegion) -> RegionRunner:
        if region not in self._runners:
            self._runners[region] = RegionRunner(region, self._problems)
        return self._runners[region]


class RegionRunner:
    """Runs the native plans of one region. It is thread-safe.

    `run` and `run_inline` return the region's outputs, or None if its fallback is to run.
    """

    def __init__(self, region: NativeRegion, problems: NativeProblems) -> None:
        self.region, self._problems = region, problems
        self._variables, self._shape_derived_inputs = region.variables, region.shape_derived_inputs
        # If not, generated code announces the work to the scheduler, and logs it for profiles.
        self._has_several_kernels = region.extent is not Extent.KERNEL
        # The variables of a fixed shape come last, and always have the same layout.
        self._keyed_count = len(region.inputs) + sum(
            not x.has_fixed_shape for x in region.variables
        )
        self.op_ids: Mapping[Op, OpId] | None = None  # Set once a profile has linked its code.
        self._cache = PlanCache(region, problems, shares=False)
        self._sharing_cache = PlanCache(region, problems, shares=True)  # For batched functions.
        self._find_plan = self._cache.plans.get

    @forks.cached_property
    def masks(self) -> MaskRunner:
        from mlrt.execution.mask_runner import MaskRunner  # Only long calls need it.

        return MaskRunner(self.region, self._problems, RegionRunner)

    def run(self, call: CallContext, *inputs: Any) -> Generator[Any, None, list[Any] | None]:
        """Run under the scheduler, making a plan first if these operands have none."""
        return self._run(call, inputs, call.sharers[-1] if call.sharers else None)

    def _run(
        self, call: CallContext, inputs: tuple[Any, ...], sharer: Sharer | None
    ) -> Generator[Any, None, list[Any] | None]:
        cache = self._cache if sharer is None else self._sharing_cache
        while True:
            operands = inputs
            if self._variables:
                operands += tuple(map(_VALUE, self._variables))
            compiled = cache.plans.get(self._key(call.threads.size, operands), MISS)
            if compiled is MISS:
                compiled = yield from self._obtain(cache, call, operands)
            if compiled is None:
                self._log_failure_to_compile(call, cache, operands)
                return None
            plan = compiled.plan
            may_skip = plan.ns >= thresholds.BLOCKING_BUDGET_NS and self.region.may_have_mask
            if may_skip and (outputs := (yield from self._skip_masked(call, inputs))):
                return outputs
            # A part that may be shared announces itself, once it is to run alone.
            if self._has_several_kernels and not (sharer and plan.starts_with_shared_run):
                yield plan.ns
            start = call.trace and perf_counter_ns()
            try:
                if len(plan.parts) == 1 and call.trace is None and sharer is None:
                    results = plan.run(call.threads, operands)
                else:
                    results = yield from self._run_by_parts(call, compiled, operands, sharer)
            except NativeFailure as failure:
                self._handle_failure(call, failure, start)
                return None
            if not (compiled.borrowed or compiled.written):
                return results
            if (outputs := compiled.finish(call, results, operands)) is not None:
                return outputs
            yield BACK_EDGE  # The scheduler ends a call that has stopped. Any other tries again.

    def _skip_masked(
        self, call: CallContext, inputs: Sequence[Any]
    ) -> Generator[Any, None, list[Any] | None]:
        if call.trace is not None and "masks" not in vars(self):
            with call.trace.planning():  # It imports the analysis.
                return self.masks.run(call, inputs, self.op_ids)
        return self.masks.run(call, inputs, self.op_ids)

    def run_inline(self, call: Context, budget_ns: float, *operands: Any) -> list[Any] | None:
        """Run on the calling thread, with a plan that is cached or quick to patch.

        Raises:
            NeedsScheduler: There is no such plan, or it takes `budget_ns` or longer, or it failed.
                No variable has then been written.
        """
        if self._variables:
            operands += tuple(map(_VALUE, self._variables))
        key = self._key(call.threads.size, operands)
        compiled = self._find_plan(key, MISS)
        if compiled is MISS:
            compiled = self._patch_inline(call, budget_ns, key, operands)
        if compiled is None:
            if call.trace is not None:
                self._log_failure_to_compile(call, self._cache, operands)
            return None
        plan = compiled.plan
        if plan.ns >= budget_ns:
            raise NeedsScheduler(plan.ns)
        try:
            if call.trace is None and not plan.has_conditional_loop:
                results = plan.run(call.threads, operands)
            else:
                results = _exhaust(self._run_by_parts(call, compiled, operands), budget_ns)
        except NativeFailure:
            raise NeedsScheduler from None  # `run` will fail likewise, and report it.
        if not (compiled.borrowed or compiled.written):
            return results
        if (outputs := compiled.finish(call, results, operands)) is None:
            raise NeedsScheduler
        return outputs

    def run_to_end(self, call: Context, *inputs: Any) -> list[Any] | None:
        """Run inline with no budget, for a loop's body that may have overwritten its arguments.

        A scheduled call cannot repeat that trip. So if the shapes have left the family that they
        had in the loop's first trip, the region is planned here, without a worker slot.
        """
        try:
            return self.run_inline(call, math.inf, *inputs)
        except NeedsScheduler:
            if not isinstance(call, CallContext):
                raise
        self.plan_now(call.threads.size, inputs, call.threads.cancel_flag, log=call.trace)
        return _exhaust(self._run(call, inputs, sharer=None))

    def plan_now(
        self,
        workers: int,
        inputs: Sequence[Any],
        cancel_flag: Any = NEVER_CANCELLED,
        shares: bool = False,
        log: Recording | None = None,
    ) -> CompiledRegion | None:
        """Return the plan for `inputs`, making it on this thread if need be. Nothing is run."""
        operands = (*inputs, *[cell.value for cell in self._variables])
        key, request = self._key(workers, operands), Request(self.region, workers, operands, log)
        cache = self._sharing_cache if shares else self._cache
        compiled = _exhaust(cache.obtain(key, request, cancel_flag, rank=None))
        if shares and compiled is not None:
            _plan_lockstep(compiled, workers)
        return compiled

    def _obtain(
        self, cache: PlanCache, call: Context, operands: Sequence[Any]
    ) -> Generator[Any, None, CompiledRegion | None]:
        """A frame that makes the plan for `operands`, which have none."""
        key = self._key((threads := call.threads).size, operands)
        request = Request(self.region, threads.size, operands, call.trace)
        # A call in a kernel's slot must not wait, since the planner may have given it that slot.
        rank = None
        if isinstance(call, CallContext) and not call.runs_in_kernel_slot:
            rank = call.urgency.rank
        return (yield from cache.obtain(key, request, threads.cancel_flag, rank))

    def _patch_inline(
        self, call: Context, budget_ns: float, key: object, operands: Sequence[Any]
    ) -> CompiledRegion | None:
        """Return the plan for a new member of a planned family, or raise `NeedsScheduler`."""
        if (needed_ns := self._cache.patch_ns) < budget_ns:
            request = Request(self.region, call.threads.size, operands, call.trace)
            needed_ns = math.inf
            if (compiled := self._cache.patch(key, request)) is not MISS:
                return compiled
        raise NeedsScheduler(needed_ns, planning=self._obtain(self._cache, call, operands))

    def _run_by_parts(
        self,
        call: Context,
        compiled: CompiledRegion,
        operands: Sequence[Any],
        sharer: Sharer | None = None,
    ) -> Generator[Any, None, list[Any]]:
        """Run a plan, yielding between its parts, and logging them if the call is profiled."""
        plan, threads, advance = compiled.plan, call.threads, None
        share: Any = sharer and functools.partial(sharer.share, cast(CallContext, call))
        arrays = plan.allocate(threads, operands)
        if (log := call.trace) is not None and not compiled.origins:
            advance = log.logging_advance(plan, run=None)
        elif log is not None and self.op_ids:
            run = NativeRun(plan.counter_origins, compiled.origins, self.op_ids, self.region)
            advance = log.logging_advance(plan, run, [arrays[0], *arrays[1 + len(operands) :]])
            share = share and log.logging_share(run, share)
        arrays = yield from plan.run_parts(threads, arrays, BACK_EDGE, advance, share)
        return plan.collect_results(threads, arrays)

    def _key(self, workers: int, operands: Sequence[Any]) -> tuple[Any, ...]:
        """Return all that a plan depends on: the thread count, layouts and built-in elements."""
        key = (workers, *[(x.dtype, x.shape, x.strides) for x in operands[: self._keyed_count]])
        if self._shape_derived_inputs:
            return (
                *key,
                *[x.tobytes() for x in self.region.specialized_elements(operands).values()],
            )
        return key

    def _log_failure_to_compile(
        self, call: Context, cache: PlanCache, operands: Sequence[Any]
    ) -> None:
        if call.trace and (problem := cache.failures.get(self._key(call.threads.size, operands))):
            call.trace.log(FellBack("native", str(self.region.location), f"it {problem}"))

    def _handle_failure(self, call: CallContext, failure: NativeFailure, start: int | None) -> None:
        """Raise if the plan was cancelled. Otherwise warn, now or once the call has succeeded."""
        # The reason is kept, and not the exception, whose traceback holds the run's buffers.
        reason, location, problems = failure.reason, self.region.location, self._problems
        if failure.kind is FailureKind.CANCELLED:
            raise KernelCancelled
        if call.trace is not None:
            call.trace.log(FellBack("native", str(location), reason), start)
        if failure.kind is FailureKind.HAND_BACK:
            problems.warn(location, f"left its work to NumPy, which is slower: {reason}")
        else:
            problem = f"failed where NumPy did not: {reason}"
            call.on_success = lambda: problems.report(location, problem)


def _plan_lockstep(compiled: CompiledRegion, workers: int) -> None:
    """Make the plans by which two calls of `compiled` would share their passes."""
    from mlrt_ops.cpu import assembler, shared_passes

    for part in compiled.plan.parts:
        if isinstance(part, shared_passes.SharedRun):
            rows = 2 * compiled.plan.encoding[part.row_positions]
            _exhaust(part.weights.plan(2, rows, workers, assembler.assemble))


def _exhaust(frame: Generator[Any, None, Result], budget_ns: float = math.inf) -> Result:
    """Run a frame without the scheduler, and return its result.

    Raises:
        NeedsScheduler: The work that it announces reaches the budget.
    """
    try:
        while (budget_ns := budget_ns - next(frame)) > 0:
            pass
        raise NeedsScheduler(0)
    except StopIteration as returned:
        result: Result = returned.value
        return result
