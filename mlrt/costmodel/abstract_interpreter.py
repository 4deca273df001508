"""Runs an execution plan on abstract values, as frames for a `Simulation` to schedule.

It takes the same steps as the plan's generated code. In place of computing, each step yields how
long it would keep a thread busy.
"""

from __future__ import annotations

import abc
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.costmodel import abstract_devices, abstract_values
from mlrt.costmodel.abstract_regions import run_native_region
from mlrt.costmodel.abstract_values import AbstractValue, Buffer
from mlrt.costmodel.accounting import Accounts
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.masked_regions import UnknownMasks, find_skipping
from mlrt.costmodel.open_results import dimension_names, is_open
from mlrt.costmodel.placements import Backend, PlacedOp, Placement
from mlrt.costmodel.scenario import Assumption, ResultHint, Scenario
from mlrt.costmodel.scope import Scope
from mlrt.costmodel.scripts import Acquire, Await, Release
from mlrt.costmodel.simulator import Busy, Frame, Future, Simulation
from mlrt.costmodel.step_features import KernelModel, PlanModel, RegionModel
from mlrt.errors import InputError
from mlrt.eventlog.recording import FunctionEntered
from mlrt.ir import control, device_ops
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan import thresholds
from mlrt.plan.boundaries import has_native_form
from mlrt.plan.execution_plan import (
    Body,
    FunctionPlan,
    KernelRun,
    KernelStep,
    OpStep,
    RegionAttempt,
    RegionStep,
    Step,
)
from mlrt.plan.native_region import NativeRegion
from mlrt.plan.profitability import LARGE_SCATTER, LONG_UPDATE, TOO_SMALL
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType, Type

# The interpreter may take one step for each op, and this many more. Once they are spent, it
# samples loops as coarsely as it can, and assumes that recursion ends.
_EXTRA_STEPS = 20_000
_MAX_OVERRUN = 10  # A recursion that overruns the budget of steps so many times is an error.
_UNREPORTED_OPS = (control.CALL, control.CAST, control.READ_VARIABLE)  # They cost next to nothing.


class AbstractInterpreter(Accounts, abc.ABC):
    """Simulates one call. It runs kernels and regions, and `abstract_control` adds other ops.

    Attributes:
        steps_left: What remains of the budget that bounds the time to predict. It can be negative.
        announced_ns: The total work that steps have told the scheduler to expect.
        needs_scheduler: Whether the call has taken a step that no inline form has.
        assumed_branches: How often each branch was assumed to be taken.
        assumed_shapes: The open sizes that were guessed, by the keys with which to give them.
        device_work_ns: What the work rules say that the host would take for the launches.
        outputs: The call's results, once it has ended.
    """

    compiles = False  # Whether it is for `warm_up`.
    device_work_ns = 0.0
    outputs: Sequence[AbstractValue] = ()

    def __init__(
        self,
        model: PlanModel,
        machine: Machine,
        scenario: Scenario,
        simulation: Simulation,
        previous_traffic: int,
    ) -> None:
        super().__init__(model.op_ids, machine, scenario, simulation, previous_traffic)
        self.model = model
        self.announced_ns, self.needs_scheduler = 0.0, False
        self.steps_left = self._step_budget = _EXTRA_STEPS + len(model.op_ids)
        self.assumed_branches: Counter[str] = Counter()
        self.assumed_shapes: dict[str, int | list[int]] = {}
        self._hints_taken: Counter[tuple[OpId, int]] = Counter()
        self._resources: dict[str, Future] = {}  # By name: done when its latest user releases it.
        # Why each function did not run as one region. Its streams' ops report that reason too.
        self._function_decline_reasons: dict[str, str | None] = {}

    @abc.abstractmethod
    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        """Run a control op, and return its results."""

    @abc.abstractmethod
    def expected_trips(self, loop: Op, scope: Scope) -> int:
        """Return the trips of a `while` that is not followed trip by trip."""

    def function(self, name: str, arguments: list[Any]) -> Frame:
        """Run the function `name`. It empties `arguments`, so that they can be freed."""
        plan = self.model.plan.functions[name]
        scope = Scope(plan, self._choose_body(plan, arguments))
        if plan.whole is not None:
            if results := (yield from self.try_region(plan.whole, arguments, scope)):
                arguments.clear()
                return results
            self._function_decline_reasons[name] = scope.decline_reason
        scope.decline_reason = self._function_decline_reasons.get(plan.source.name)
        self.needs_scheduler |= plan.inline is None or plan.inline.body is not scope.body
        bytecode = scope.body.bytecode
        self.simulation.log(FunctionEntered(name))
        self.by_function[name]["runs"] += round(self.simulation.stream.scale)
        scope.write(bytecode.function.params, arguments)
        arguments.clear()
        scope.release(bytecode.unused_params)
        yield from self._steps(scope.body.steps, scope)
        for loop in scope.loops:
            yield from self.wait(loop)
        return [scope.read(value) for value in bytecode.function.returns]

    def call(self, callee: FunctionRef, arguments: list[Any]) -> Frame:
        yield Busy(self.overheads.function)
        return (yield self.function(callee.name, arguments))

    def wait(self, future: Future) -> Frame:
        """Await `future` and return its value. The stream inherits the longer critical path."""
        self.simulation.note(Await(future))
        if not future.done:
            yield future
        stream = self.simulation.stream
        stream.chain = max(stream.chain, future.chain, key=lambda chain: chain.ns)
        return future.value

    def _choose_body(self, plan: FunctionPlan, arguments: Sequence[Any]) -> Body:
        """Return the serial body if a real call would take it, and otherwise the usual one."""
        if plan.inline is None or (serial := plan.serial_body) is None:
            return plan.body
        scope = Scope(plan, serial)
        scope.write(serial.bytecode.function.params, arguments)
        takes_serial = plan.inline.is_short(scope.sizes, lambda value: scope.read(value).type)
        return serial if takes_serial else plan.body

    def _steps(self, steps: Sequence[Step], scope: Scope) -> Frame:
        for step in steps:
            if isinstance(step, KernelRun):
                yield from self._kernel_run(step, scope)
            elif isinstance(step, RegionStep):
                yield from self._region_step(step, scope)
            else:
                yield from self._op_step(step, scope)
            self.steps_left -= len(step.kernels) if isinstance(step, KernelRun) else 1
            if self.steps_left < -_MAX_OVERRUN * self._step_budget:
                name = scope.function
                raise InputError(f"@{name} recurses too long for its cost to be worked out")

    def _op_step(self, step: OpStep, scope: Scope) -> Frame:
        op, released = step.instruction.op, step.instruction.released
        operands = [scope.read(value) for value in op.operands]
        scope.release([value for value in released if value.op is not op])
        run = self.user_kernel if isinstance(op.definition, Kernel) else self.control
        if op.definition in device_ops.ALL:
            run = functools.partial(abstract_devices.run, self)
        elif op.definition not in _UNREPORTED_OPS and not scope.plan.source.is_compiler_op(op):
            backend = Backend.USER if isinstance(op.definition, Kernel) else Backend.CONTROL
            reason = step.reason or scope.decline_reason or _why_alone(op, scope)
            scope.placed = self._place(op, scope, backend, reason)
        scope.write(op.results, (yield from run(op, operands, scope)))
        operands.clear()
        scope.release(released)

    def _region_step(self, step: RegionStep, scope: Scope) -> Frame:
        region, outer_reason = step.attempt.region, scope.decline_reason
        inputs = [scope.read(value) for value in region.inputs]
        results = yield from self.try_region(step.attempt, inputs, scope)
        inputs.clear()
        if results is None:
            yield from self._steps(step.fallback, scope)
        else:
            small_values = self.model.fold_small_values(step, scope.body, scope.values)
            for position, value in enumerate(region.outputs):
                if (first := region.extended_lists.get(value)) is not None:
                    results[position] = abstract_values.extended(
                        scope.read(first), results[position]
                    )
                elif value in small_values:
                    results[position] = attrs.evolve(
                        small_values[value], memory=results[position].memory
                    )
            scope.release(step.released)
            scope.write(region.outputs, results)
        scope.decline_reason = outer_reason

    def try_region(
        self, attempt: RegionAttempt, inputs: Sequence[AbstractValue], scope: Scope
    ) -> Frame:
        """Return the region's outputs; or None, with the reason in `scope.decline_reason`."""
        workers, shares = self.simulation.workers, bool(self.sharers)
        model = self.model.model_region(attempt, inputs, workers, shares)
        if isinstance(model, str):
            scope.decline_reason = model
            return None
        region, repeats = attempt.region, 1
        if region.lone_loop and model.lowered.commands.has_conditional_loop:
            repeats = self.expected_trips(region.lone_loop, scope)
        self.announced_ns += model.features.ns * repeats
        skipping = find_skipping(self.model, region, model, inputs, shares)
        if isinstance(skipping, UnknownMasks):
            self._assume_nothing_masked(region, model, skipping)
            skipping = None
        outputs = yield from run_native_region(
            self, region, model, inputs, scope, repeats, skipping
        )
        self.steps_left -= len(model.lowered.origins)
        return outputs

    def _assume_nothing_masked(
        self, region: NativeRegion, model: RegionModel, masks: UnknownMasks
    ) -> None:
        names = " and ".join(map(region.input_name, masks.positions))
        what = f"computes every position, but would skip those that {names} masks"
        assumption = Assumption(str(region.location), f"@{region.function_name}", what, "input")
        self.assumptions[model.lowered.origins[0][0], "mask"] = assumption

    def _kernel_run(self, run: KernelRun, scope: Scope) -> Frame:
        """Model all the run's kernels, announce their total work, and then spend their time."""
        if run.work_ps is None:  # A real call asks a `WorkMeter`, which costs about two calls.
            yield Busy(self.overheads.function * 2)
        models = [self.model_kernel(step, scope) for step in run.kernels]
        ops = [step.group.first_op for step in run.kernels]
        announced_ns = sum(
            op.cost if op.fixed_cost else model.work_ns
            for op, model in zip(ops, models, strict=True)
        )
        self.announced_ns += announced_ns
        yield announced_ns
        for step, op, model in zip(run.kernels, ops, models, strict=True):
            placed, busy = self._place_kernel(step, model, scope), self._price_kernel(step, model)
            start = yield from self.compute(placed, busy, scope.function, model.features)
            self._assign_memory(step, model, scope)
            self.log(op, start, scope.values[step.group.result])
            scope.release(
                [v for instruction in step.group.instructions for v in instruction.released]
            )

    def _price_kernel(self, step: KernelStep, model: KernelModel) -> Busy:
        op = step.group.first_op
        if step.region is None or model.native is None:
            return self.price(op, model.features)
        launching, outside = self.launch(op, step.region, model.native)
        busy = self.price(op, model.features, outside)
        return busy if op.fixed_cost else attrs.evolve(busy, fixed_ns=launching.ns)

    def model_kernel(self, step: KernelStep, scope: Scope) -> KernelModel:
        """Write the step's abstract result to `scope`, and return the step's model."""
        inputs = [scope.read(value) for value in step.group.inputs]
        guess = functools.partial(self.guess, scope=scope)
        result, model = self.model.model_kernel(
            step, scope.body, inputs, guess, self.simulation.workers
        )
        scope.write([step.group.result], [result])
        return model

    def _assign_memory(self, step: KernelStep, model: KernelModel, scope: Scope) -> None:
        """Give the step's result a new buffer, or those that it shares with its inputs."""
        group = step.group
        shared = group.inputs if model.is_view else []
        if model.overwrites is not None:
            shared = [group.inputs[model.overwrites]]
        memory = [scope.read(value).memory for value in shared] or Buffer()
        scope.values[group.result] = attrs.evolve(scope.values[group.result], memory=memory)

    def _place_kernel(self, step: KernelStep, model: KernelModel, scope: Scope) -> PlacedOp:
        """Record whether the kernel ran natively, and if not the most specific reason."""
        op = step.group.first_op
        if step.region is not None and model.is_native:
            self.placements.native_runs[step.region] += 1
            return self._place(op, scope, Backend.NATIVE, reason=None, native=step)
        reason = step.reason or model.decline_reason
        if reason is None and not has_native_form(step.group.members[0].kernel):
            reason = f"{op.name} has no native form"
        reason = reason or scope.decline_reason or _why_alone(op, scope)
        return self._place(op, scope, Backend.NUMPY, reason)

    def _place(
        self, op: Op, scope: Scope, backend: Backend, reason: str | None, native: object = None
    ) -> PlacedOp:
        placement = Placement(scope.plan.source.name, backend, reason, native)
        return self.placements.add(placement, op, self.op_ids[op], (scope.source_position(op),))

    def guess(
        self, op: Op, type: Type | RuleError, like: Sequence[Any], scope: Scope, index: int = 0
    ) -> AbstractValue:
        """Return the result `index` of `op`, of which only the `type` can be worked out.

        Its unknown sizes come from the scenario, or else are guessed from the values `like`.
        `type` is an error if the op's type rule rejected its operands.
        """
        if isinstance(type, RuleError):
            if not self.has_guessed:  # Otherwise an earlier guess may be at fault.
                raise InputError(f"{op.location}: with these shapes, {op.name} fails: {type}")
            self.assume(op, f"would fail with the sizes assumed: {type}", "shape")
            type = op.results[0].type
        elif isinstance(hint := self._hint(op, index), np.ndarray | np.generic):
            return AbstractValue.of(hint)
        elif hint is not None:
            type = abstract_values.with_known_sizes(type, hint)
        type = self.open_type(type, scope)
        examples = [value for value in like if isinstance(value, AbstractValue)]
        fixed = abstract_values.guess_type(type, examples, scope.sizes)
        if isinstance(fixed, TensorType) and not abstract_values.is_fixed_by(type, scope.sizes):
            self.assume(op, f"gives shape {list(fixed.shape)}", "shape" if is_open(op) else "")
            if is_open(op):
                self._name_guessed_sizes(op, index, type, fixed)
        return AbstractValue(fixed)

    def open_type(self, type: Type, scope: Scope) -> Type:
        """A subclass's chance to fill in the sizes that would otherwise be guessed."""
        return type

    def _hint(self, op: Op, index: int) -> ResultHint:
        """Return what the scenario knows of the result `index` of the next run of `op`."""
        if not (runs := self.scenario.results.get(op_id := self.op_ids[op])):
            return None
        run = runs[self._hints_taken[op_id, index] % len(runs)]
        self._hints_taken[op_id, index] += 1
        return run[index] if index < len(run) else None

    def _name_guessed_sizes(self, op: Op, index: int, type: Type, fixed: TensorType) -> None:
        """Add the sizes in `fixed` that `type` lacks to `assumed_shapes`, under the user's keys."""
        shape: list[Any] = list(fixed.shape)
        known, names = types.shape_of(type), dimension_names(op, index)
        axes = [axis for axis, dim in enumerate(known) if not isinstance(dim, int)]
        if axes and len(names) == len(known) and all(names[axis] for axis in axes):
            for axis in axes:
                self.assumed_shapes.setdefault(names[axis] or "", shape[axis])
        else:
            self.assumed_shapes.setdefault(self.model.open_results.key_of(op, index), shape)

    def user_kernel(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        """Simulate a user's kernel from its stated cost and effects, and guess its results."""
        assert isinstance(op.definition, Kernel) and scope.placed is not None
        effects, placed, released = op.definition.effects, scope.placed, Future()
        if effects.resource is not None:
            previous_user = self._resources.get(effects.resource)
            self._resources[effects.resource] = self.simulation.stream.resource_released = released
            if previous_user is not None:
                yield from self.wait(previous_user)
            self.simulation.note(Acquire(effects.resource))
        if effects.waits_on is None:
            self.assume_time(op, "computes for", op.cost)
            yield op.cost
            busy = Busy(self.overheads.plain_kernel, op.cost)
            start = yield from self.compute(placed, busy, scope.function)
        else:
            overhead_ns, cancellable = self.overheads.async_kernel, effects.waits_on != "thread"
            start = yield from self.wait_outside(placed, overhead_ns, scope.function, cancellable)
        if effects.resource is not None:
            self.simulation.note(Release(effects.resource))
            self.simulation.fulfil(released, None)
        results = [
            attrs.evolve(self.guess(op, value.type, operands, scope, index), memory=Buffer())
            for index, value in enumerate(op.results)
        ]
        for index, result in enumerate(results or [None]):
            self.log(None if index else op, start, result)
        return results


def _why_alone(op: Op, scope: Scope) -> str:
    """Return why `op` is not native, given that no region around it was tried."""
    size, reason = 0, TOO_SMALL
    if op.definition is control.UPDATE_VARIABLE:
        size, reason = op.attributes["variable"].value.nbytes, LONG_UPDATE
    elif isinstance(op.definition, Kernel) and op.definition.updates_part:
        size, reason = scope.read(op.results[0]).nbytes, LARGE_SCATTER
    return reason if size > thresholds.MAX_COPIED_FOR_UPDATE_BYTES else TOO_SMALL
