"""Runs native regions: compiles a plan for each layout of the operands, and keeps the recent ones.

A native plan cannot say which op went wrong. When it fails, the region's fallback runs from the
start, which is safe because a region has no effects, and raises the error in its proper place.
If the fallback succeeds instead, the native code was at fault, and the user is told.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from mlrt.errors import KernelError
from mlrt.eventlog.native_counters import RegionOrigins
from mlrt.execution.context import CallContext, Context
from mlrt.execution.inline_form import NeedsScheduler
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan import thresholds
from mlrt.plan.borrowed_outputs import Borrowed
from mlrt.plan.native_region import Extent, LoweredRegion, NativeRegion
from mlrt_ops.core.bounded_cache import remember
from mlrt_ops.core.threads import KernelCancelled
from mlrt_ops.cpu.availability import unavailable_reason
from mlrt_ops.cpu.failure import FailureKind, NativeFailure
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_ops.lowering.errors import NotNative
from mlrt_scheduler.policy import HEAVY_NS

if TYPE_CHECKING:
    from mlrt_ops.cpu.native_plan import NativePlan
Result = TypeVar("Result")

_MAX_WARNINGS = 20  # The most distinct warnings for one module.
_log = logging.getLogger("mlrt")
_UNPLANNED: Any = object()  # A miss in the cache of plans, where None means "declined".
_warned_unavailable = False


@attrs.frozen(eq=False)
class _Compiled:
    """A region's native plan for one layout of its operands."""

    plan: NativePlan
    borrowed: Sequence[tuple[int, Borrowed]]  # The outputs that `plan` does not give, by position.
    origins: RegionOrigins | None  # For profiles. A single kernel is timed by its caller.

    def outputs(self, results: list[Any], operands: Sequence[Any]) -> list[Any]:
        """Insert the borrowed outputs among the plan's `results`, and return that list."""
        for position, (operand, view, needs_copy) in self.borrowed:
            if operand is None:
                assert view is not None
                results.insert(position, view.value.copy() if needs_copy else view.value)
            else:
                array = operands[operand]
                results.insert(position, array if view is None else view.as_array(array))
        return results


class RegionRunners:
    """The runners of one module's regions, made on demand. They warn of each problem once."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._runners: dict[NativeRegion, RegionRunner] = {}
        self._warnings: set[str] = set()

    def get(self, region: NativeRegion) -> RegionRunner:
        if region not in self._runners:
            self._runners[region] = RegionRunner(region, self._strict, self._warnings)
        return self._runners[region]


class RegionRunner:
    """Compiles, caches and runs the native plans of one region. It is thread-safe.

    `run` and `run_inline` return the region's outputs, or None if its fallback is to run.
    """

    def __init__(self, region: NativeRegion, strict: bool, warnings: set[str]) -> None:
        self.region, self._strict, self._warnings = region, strict, warnings
        self._variables, self._shape_derived_inputs = region.variables, region.shape_derived_inputs
        # If not, generated code announces the work to the scheduler, and logs it for profiles.
        self._has_several_kernels = region.extent is not Extent.KERNEL
        self.op_ids: Mapping[Op, OpId] | None = None  # Set once a profile has linked its code.
        self._plans: dict[object, _Compiled | None] = {}

    def run(self, call: CallContext, *operands: Any) -> Generator[int, None, list[Any] | None]:
        """Run under the scheduler, compiling a plan first if these operands have none."""
        if self._variables:
            operands += tuple([cell.value for cell in self._variables])
        key = self._key(call.threads, operands)
        compiled = self._plans.get(key, _UNPLANNED)
        if compiled is _UNPLANNED:
            compiled = yield from self._compile(call.threads, key, operands)
        if compiled is None:
            return None
        plan = compiled.plan
        if self._has_several_kernels:
            yield plan.ns
        try:
            if len(plan.parts) == 1 and call.trace is None:
                results = plan.run(call.threads, operands)
            else:
                results = yield from self._run_by_parts(call, compiled, operands)
        except NativeFailure as failure:
            self._handle_failure(call, failure)
            return None
        return compiled.outputs(results, operands) if compiled.borrowed else results

    def run_inline(self, call: Context, budget_ns: float, *operands: Any) -> list[Any] | None:
        """Run the cached plan on the calling thread.

        Raises:
            NeedsScheduler: There is no plan for these operands yet, or the plan takes `budget_ns`
                or longer, or it failed.
        """
        if self._variables:
            operands += tuple([cell.value for cell in self._variables])
        key = self._key(call.threads, operands)
        compiled = self._plans.get(key, _UNPLANNED)
        if compiled is None:
            return None
        if compiled is _UNPLANNED:
            raise NeedsScheduler(planning=self._compile(call.threads, key, operands))
        plan = compiled.plan
        if plan.ns >= budget_ns:
            raise NeedsScheduler(plan.ns)
        try:
            if call.trace is None:
                results = plan.run(call.threads, operands)
            else:
                results = _exhaust(self._run_by_parts(call, compiled, operands))
        except NativeFailure:
            raise NeedsScheduler from None  # `run` will fail likewise, and report it.
        return compiled.outputs(results, operands) if compiled.borrowed else results

    def run_to_end(self, call: Context, *operands: Any) -> list[Any] | None:
        """Run inline with no budget, for a loop's body that may have overwritten its arguments.

        A scheduled call cannot repeat that trip. So if the shapes have changed since the loop's
        first trip, the region is planned here, without a worker slot.
        """
        try:
            return self.run_inline(call, math.inf, *operands)
        except NeedsScheduler:
            if not isinstance(call, CallContext):
                raise
        return _exhaust(self.run(call, *operands))

    def _run_by_parts(
        self, call: Context, compiled: _Compiled, operands: Sequence[Any]
    ) -> Generator[int, None, list[Any]]:
        """Run a plan, yielding between its parts, and logging them if the call is profiled."""
        plan, threads = compiled.plan, call.threads
        arrays = plan.allocate(threads, operands)
        advance = plan.advance
        if call.trace is not None and compiled.origins and self.op_ids:
            new_arrays = [arrays[0], *arrays[1 + len(operands) :]]
            advance = call.trace.logging_advance(plan, compiled.origins, self.op_ids, new_arrays)
        for part in plan.parts:
            advance(threads, part, arrays, None)
            if len(plan.parts) > 1:
                yield 0
        return plan.collect_results(threads, arrays)

    def _key(self, threads: IntraOpPool, operands: Sequence[Any]) -> tuple[Any, ...]:
        """Return all that a plan depends on: the thread count, layouts and built-in elements."""
        key = (threads.size, *[(x.dtype, x.shape, x.strides) for x in operands])
        if self._shape_derived_inputs:
            return (
                *key,
                *[x.tobytes() for x in self.region.specialized_elements(operands).values()],
            )
        return key

    def _compile(
        self, threads: IntraOpPool, key: object, operands: Sequence[Any]
    ) -> Generator[int, None, _Compiled | None]:
        """Make and cache the plan for `operands`. It yields first, to do so in a worker slot."""
        region, compiled = self.region, None
        if region.op_count > thresholds.MAX_LIGHT_LOWERING_OPS:
            yield HEAVY_NS
        layouts = [(x.dtype, x.shape, x.strides) for x in operands]
        try:
            lowered = region.lower(
                layouts, region.specialized_elements(operands), threads.cancel_flag
            )
            yield HEAVY_NS
            if self._is_available():
                compiled = yield from self._assemble(lowered, threads)
        except NotNative as declined:
            _log.debug("%s: no native plan for these shapes: %s", region.location, declined.reason)
        except (KernelCancelled, KernelError):
            raise
        except Exception as error:
            self._raise_or_warn(f"failed to compile: {error!r}", error)
        return remember(self._plans, key, compiled)

    def _assemble(
        self, lowered: LoweredRegion, threads: IntraOpPool
    ) -> Generator[int, None, _Compiled]:
        from mlrt_ops.cpu.assembler import assemble

        allocation = self.region.allocation
        plan = yield from assemble(lowered.commands, threads.size, allocation, threads.cancel_flag)
        borrowed = [
            (position, x) for position, x in enumerate(lowered.outputs) if isinstance(x, Borrowed)
        ]
        origins = None
        if self._has_several_kernels:
            origins = RegionOrigins.of(lowered.origins, lowered.function_runs, plan.counter_origins)
        return _Compiled(plan, borrowed, origins)

    def _is_available(self) -> bool:
        """Whether native code can be loaded. If not, this warns once, or raises in strict mode."""
        global _warned_unavailable
        if (reason := unavailable_reason()) is None:
            return True
        if self._strict:
            self._raise_or_warn(f"cannot be loaded: {reason}")
        if not _warned_unavailable:
            _warned_unavailable = True
            _log.warning("native code is off, so kernels run in NumPy, more slowly: %s", reason)
        return False

    def _handle_failure(self, call: CallContext, failure: NativeFailure) -> None:
        """Raise if the plan was cancelled. Otherwise warn, now or once the call has succeeded."""
        reason = failure.reason  # Not the exception, whose traceback holds the run's buffers.
        if failure.kind is FailureKind.CANCELLED:
            raise KernelCancelled
        if failure.kind is FailureKind.HAND_BACK:
            self._warn(f"left its work to NumPy, which is slower: {reason}")
        else:
            call.on_success = lambda: self._raise_or_warn(f"failed where NumPy did not: {reason}")

    def _raise_or_warn(self, problem: str, cause: Exception | None = None) -> None:
        if self._strict:
            place = self.region.location
            raise KernelError(f"{place}: native code {problem} (MLRT_NATIVE=strict)") from cause
        self._warn(f"{problem}; NumPy runs in its place, more slowly")

    def _warn(self, problem: str) -> None:
        if problem not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(problem)
            _log.warning("%s: native code %s", self.region.location, problem)


def _exhaust(frame: Generator[int, None, Result]) -> Result:
    """Run a frame to its end, ignoring what it yields to the scheduler, and return its result."""
    try:
        while True:
            next(frame)
    except StopIteration as returned:
        result: Result = returned.value
        return result
