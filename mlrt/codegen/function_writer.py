"""Writes the steps of a function's plan as Python, with its registers as locals.

There are two forms, which take the same steps:

- The *generator*, `f(call, depth, *arguments)`, is a frame in the protocol of
  `mlrt_scheduler.call`. It announces the work of each run of kernels, worked out from the real
  sizes, and looks for cancellation before every kernel.
- The *inline form*, `f(call, budget, *arguments)`, is a plain function that counts its work
  against a budget. See `mlrt.execution.inline_form`.

Besides registers, the code uses `t` for a step's results, `w` for a kernel's measured work, and
`d0`, `d1`, ... for named sizes.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter_ns
from typing import Any, ClassVar

from mlrt.codegen.control_writer import ControlWriter, InlineControlWriter
from mlrt.codegen.event_logging import LogWriter
from mlrt.codegen.generator_control_writer import GeneratorControlWriter
from mlrt.codegen.module_globals import ModuleGlobals
from mlrt.codegen.numerics_checks import CheckWriter
from mlrt.codegen.python_source import Source
from mlrt.execution.inline_form import NeedsScheduler, run_serially
from mlrt.execution.region_runner import RegionRunner
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt.plan import thresholds
from mlrt.plan.execution_plan import (
    Body,
    CountGuard,
    FunctionPlan,
    KernelRun,
    KernelStep,
    OpStep,
    RegionAttempt,
    RegionStep,
    SizeBinding,
    Step,
)
from mlrt.plan.fusion_groups import FusionGroup, WorkMeter
from mlrt_ops.core import dims
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.work import DISPATCH_NS
from mlrt_ops.host import growth

_OPS_THAT_MAKE_FUTURES = (
    control.ALLOCATE,
    control.ALLOCATE_CONTROL,
    control.MAP_FN,
    control.ASYNC_WHILE,
)
_MAX_UNANNOUNCED_NS = 50_000  # Small kernels of fixed size are announced in batches this large.
_FEW_ELEMENTS = 32  # However they broadcast, operands this small need no measuring.


class _FunctionWriter(abc.ABC):
    """The base class that writes a function's steps, for both forms."""

    _control_writer: ClassVar[type[ControlWriter]]

    def __init__(self, plan: FunctionPlan, body: Body, module_globals: ModuleGlobals) -> None:
        self._plan, self._body, self._globals = plan, body, module_globals
        self._params = body.bytecode.function.params
        self._source = Source(body.bytecode, plan.source, module_globals.namespace)
        self._control = self._control_writer(self._source, module_globals)
        self._log = LogWriter(self._source, module_globals.op_ids)
        self._checks = CheckWriter(self._source, module_globals)
        self._size_locals: dict[str, str] = {}
        self._unannounced_ns = 0

    @abc.abstractmethod
    def _run_region(self, runner: RegionRunner, operands: str) -> str:
        """Return an expression for a region's outputs, which is None if the region declines."""

    @abc.abstractmethod
    def _write_work_check(self, nanoseconds: str, only_if: str = "") -> None:
        """Write the line that precedes that much work: a yield, or a check of the budget."""

    def _checkpoint(self) -> None:  # noqa: B027 - the inline form has none.
        """Write the check for cancellation that comes before each kernel."""

    def _try_whole_region(self) -> None:
        if (attempt := self._plan.whole) is not None and not self._checks.is_on:
            self._source.line(
                f"if t := ({self._attempt_expression(attempt, self._params)}): return t"
            )

    def _enter(self) -> None:
        self._log.function_entry()
        self._control.enter()
        self._bind_sizes(self._body.sizes)
        self._source.release(self._body.bytecode.unused_params)

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, KernelRun):
                self._kernel_run(step)
            elif isinstance(step, RegionStep) and self._checks.is_on:
                self._steps(step.fallback)
                self._bind_sizes(step.sizes)
            elif isinstance(step, RegionStep):
                self._region_step(step)
            else:
                self._op_step(step)

    def _op_step(self, step: OpStep) -> None:
        self._source.op = step.instruction.op
        with self._log.around_op(step.instruction.op):
            self._control.write(step.instruction)
        self._bind_sizes(step.sizes)
        self._source.release(step.instruction.released)
        self._announce(work_ps=0, kernel_count=1)

    def _region_step(self, step: RegionStep) -> None:
        source, region = self._source, step.attempt.region
        source.op = region.first_op
        self._checkpoint()
        source.line(f"t = {self._attempt_expression(step.attempt, region.inputs)}")
        with source.block("if t is None"):
            self._steps(step.fallback)
        with source.block("else"):
            for position, value in enumerate(region.outputs):
                if (first := region.extended_lists.get(value)) is not None:
                    source.line(f"t[{position}] = {source.name(first)}.extend(t[{position}])")
            source.release(step.released)
            if region.outputs:
                source.assign(region.outputs, "t")
            source.line("t = None")
        self._bind_sizes(step.sizes)

    def _attempt_expression(self, attempt: RegionAttempt, inputs: Sequence[Value]) -> str:
        """Return an expression that runs the region on `inputs` if its guard holds, or is None.

        `inputs` may differ from the region's own, which can belong to the function's other body.
        """
        source, guard = self._source, attempt.guard
        run = self._run_region(self._globals.runner(attempt.region), source.names(inputs))
        if guard is None:
            return run
        if isinstance(guard, CountGuard):
            counts = (
                f"abs({source.name(inputs[position])}.item())" for position in guard.positions
            )
            return f"{run} if {' + '.join(counts)} >= {guard.min_trips} else None"
        sizes = {
            symbol: f"{source.name(inputs[position])}.shape[{axis}]"
            for symbol, (position, axis) in guard.sizes.items()
        }
        work_ps = dims.format_dim(guard.work_ps, sizes)
        return f"{run} if {work_ps} >= {guard.min_work_ns * 1000} else None"

    def _kernel_run(self, run: KernelRun) -> None:
        self._source.op = run.kernels[0].group.first_op
        if run.work_ps is None:
            self._measured_kernel(run.kernels[0])
            return
        self._announce(run.work_ps, sum(len(step.group.members) for step in run.kernels))
        for step in run.kernels:
            work_ps = step.group.work_ps
            self._kernel(step, None if isinstance(work_ps, int) else self._nanoseconds(work_ps))

    def _measured_kernel(self, step: KernelStep) -> None:
        """Write a kernel whose work is computed at run time from its operands, into `w`."""
        source, group = self._source, step.group
        measure = self._measure(group, "call.unknown_work_ns")
        if group.members[0].kernel.scalar_expr is not None:
            elements = " + ".join(f"{source.name(value)}.size" for value in group.inputs)
            measure = f"0 if {elements} < {_FEW_ELEMENTS} else {measure}"
        source.line(f"w = {measure}")
        if group.first_op.fixed_cost:
            self._announce(group.announced_ps, kernel_count=1)
        else:
            self._write_work_check("w", only_if="w")
            self._announce(work_ps=0, kernel_count=len(group.members))
        self._kernel(step, "w")

    def _measure(self, group: FusionGroup, unknown_ns: str) -> str:
        """Return an expression for the group's work, or for `unknown_ns` if data decides it."""
        meter = self._source.refer(WorkMeter(group).measure_ns)
        return f"{meter}({unknown_ns}, {self._source.names(group.inputs)})"

    def _kernel(self, step: KernelStep, work_ns: str | None) -> None:
        """Write one fusion group.

        `work_ns` is an expression for its work, to compare with `step.min_work_ns`. It is None if
        the work is fixed, and the planner has made that comparison already.
        """
        hides_results = self._checks.is_on and len(step.group.members) > 1
        with self._log.around_kernel(step.group):
            if hides_results or (step.region is None and step.tuned is None):
                self._numpy_kernels(step.group)
            else:
                self._fast_kernel(step, work_ns)
        self._bind_sizes(step.sizes)

    def _fast_kernel(self, step: KernelStep, work_ns: str | None) -> None:
        """Write a group that tries its native region, then its tuned kernel, and then NumPy."""
        source, group = self._source, step.group
        tuned = (
            step.tuned and f"{source.refer(step.tuned)}(call.threads, {source.names(group.inputs)})"
        )
        attempt = tuned
        if step.region is not None:
            runner = self._globals.runner(step.region)
            native = self._run_region(runner, source.names(group.variable_inputs))
            attempt = f"(t[0] if (t := {native}) else {tuned})"
        if work_ns is not None:
            attempt = f"{attempt} if {work_ns} >= {step.min_work_ns} else None"
        source.op = group.instructions[-1].op
        self._checkpoint()
        source.line(f"t = {attempt}")
        with source.block("if t is None"):
            self._numpy_kernels(group)
        with source.block("else"):
            self._checks.check(group.first_op, "[t]")
            released = [
                value for instruction in group.instructions for value in instruction.released
            ]
            source.release([value for value in released if value in group.inputs])
            if group.result not in released:
                source.line(f"{source.name(group.result)} = t")
            source.line("t = None")

    def _numpy_kernels(self, group: FusionGroup) -> None:
        source = self._source
        for instruction, member in zip(group.instructions, group.members, strict=True):
            op = source.op = instruction.op
            is_checked = self._checks.applies_to(op)  # Then its operands must survive it.
            spare = () if is_checked else self._body.spare_operands.get(op, ())
            if op in self._globals.plan.code.appends.ops:
                run = source.refer(functools.partial(growth.append, **member.attributes))
            else:
                run = source.refer(member.kernel.link(op.operand_types, op.attributes, spare))
            self._checkpoint()
            result = f"{run}({source.names(op.operands)})"
            if is_checked:
                self._checks.assign(op, f"[{result}]")
            else:
                source.line(f"{source.name(op.results[0])} = {result}")
            source.release(instruction.released)

    def _bind_sizes(self, bindings: Sequence[SizeBinding]) -> None:
        for size in bindings:
            local = self._size_locals.setdefault(size.symbol, f"d{len(self._size_locals)}")
            self._source.line(f"{local} = {self._source.name(size.value)}.shape[{size.axis}]")

    def _nanoseconds(self, work_ps: Dim) -> str:
        """Return an expression for `work_ps` in nanoseconds, in terms of the sizes' locals."""
        if isinstance(work_ps, int):
            return str(work_ps // 1000)
        return f"({dims.format_dim(work_ps, self._size_locals)}) // 1000"

    def _announce(self, work_ps: Dim, kernel_count: int) -> None:
        """Write the check for this work, unless it is small enough to join a later check."""
        if isinstance(work_ps, int):
            self._unannounced_ns += work_ps // 1000 + kernel_count * DISPATCH_NS
            if self._unannounced_ns < _MAX_UNANNOUNCED_NS:
                return
        self._unannounced_ns = 0
        self._write_work_check(self._nanoseconds(work_ps))


class GeneratorWriter(_FunctionWriter):
    """Writes a function's generator, which runs under the scheduler."""

    _control_writer = GeneratorControlWriter

    def __init__(self, plan: FunctionPlan, module_globals: ModuleGlobals) -> None:
        super().__init__(plan, plan.body, module_globals)

    def write(self) -> Callable[..., Any]:
        source, function = self._source, self._plan.function
        name, params = (
            self._globals.function_name(function.name, inline=False),
            source.names(self._params),
        )
        with source.block(f"def {name}(call, depth, {params})"):
            source.line("if False: yield")
            self._try_whole_region()
            if self._plan.serial_body is not None:
                # `mlrt.testing` sets `attention` to explore schedules, and so needs the streams.
                inline_form = self._globals.function_name(function.name, inline=True)
                serial = f"yield from {source.refer(run_serially)}({inline_form}, call, {params})"
                source.line(f"if not call.attention and (t := ({serial})): return t")
            makers = (op for op in function.ops if op.definition in _OPS_THAT_MAKE_FUTURES)
            # Only the user's own futures can deadlock, and never those that the compiler added.
            if not all(map(self._plan.source.is_compiler_op, makers)):
                source.line("call.may_cycle = True")
            self._enter()
            self._steps(self._body.steps)
            self._control.leave()
        generator: Callable[..., Any] = source.define(name)
        return generator

    def _run_region(self, runner: RegionRunner, operands: str) -> str:
        return f"(yield from {self._source.refer(runner.run)}(call, {operands}))"

    def _write_work_check(self, nanoseconds: str, only_if: str = "") -> None:
        self._source.line(
            f"if {only_if}: yield {nanoseconds}" if only_if else f"yield {nanoseconds}"
        )

    def _checkpoint(self) -> None:
        self._source.line("if call.attention: yield 0")


class InlineWriter(_FunctionWriter):
    """Writes a function's inline form, which runs without the scheduler."""

    _control_writer = InlineControlWriter
    _control: InlineControlWriter

    def __init__(self, plan: FunctionPlan, module_globals: ModuleGlobals) -> None:
        assert plan.inline is not None
        self._inline = plan.inline
        super().__init__(plan, plan.inline.body or plan.body, module_globals)
        self._region_budget = "budget"  # An expression for the time that a region may take.
        self._give_up = f"raise {self._source.refer(NeedsScheduler)}"

    def write(self) -> Callable[..., Any]:
        source = self._source
        name = self._globals.function_name(self._plan.function.name, inline=True)
        with source.block(f"def {name}(call, budget, {source.names(self._params)})"):
            self._try_whole_region()
            if self._inline.body is None:
                source.line(self._give_up)
            else:
                self._enter()
                with self._within_budget():
                    self._steps(self._body.steps)
                self._control.leave()
        inline_form: Callable[..., Any] = source.define(name)
        return inline_form

    @contextlib.contextmanager
    def _within_budget(self) -> Iterator[None]:
        """Check all the work before it starts if that is possible, and else watch the clock."""
        source, total = self._source, self._inline.total_work
        if total is None:
            self._region_budget = self._control.remaining_budget()
            with source.block("try"):
                source.line(f"until = {source.refer(perf_counter_ns)}() + budget")
                yield
            with source.block(f"except {source.refer(NeedsScheduler)} as gave_up"):
                source.line("gave_up.wasted = True; raise")
            return
        self._region_budget = source.refer(math.inf)
        if isinstance(total, FusionGroup):
            source.line(f"w = {self._measure(total, self._region_budget)}")
        else:
            source.line(f"w = {self._nanoseconds(total)}")
        if self._inline.is_serial:
            source.line(f"if w >= {thresholds.MAX_SERIAL_NS}: {self._give_up}")
        source.line(f"if w >= budget: {self._give_up}(w)")
        yield

    def _measured_kernel(self, step: KernelStep) -> None:
        if self._inline.total_work is not None and step.region is None and step.tuned is None:
            self._kernel(step, work_ns=None)  # The total is checked, and no choice needs its work.
        else:
            super()._measured_kernel(step)

    def _run_region(self, runner: RegionRunner, operands: str) -> str:
        if self._plan.owned_params and self._plan.can_retry_inline:
            return f"{self._source.refer(runner.run_to_end)}(call, {operands})"
        return f"{self._source.refer(runner.run_inline)}(call, {self._region_budget}, {operands})"

    def _write_work_check(self, nanoseconds: str, only_if: str = "") -> None:
        if self._inline.total_work is None:
            remaining = self._control.remaining_budget()
            self._source.line(f"if {nanoseconds} >= {remaining}: {self._give_up}(0)")
