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

from mlrt.costmodel import abstract_values
from mlrt.costmodel.abstract_values import AbstractValue, Buffer
from mlrt.costmodel.accounting import Accounts
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.placements import Backend, PlacedOp, Placement, Placements
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.simulator import Busy, Frame, Future, Simulation
from mlrt.costmodel.step_features import KernelModel, PlanModel, RegionModel
from mlrt.errors import InputError
from mlrt.eventlog.recording import FunctionEntered
from mlrt.ir import control
from mlrt.ir.graph import Op, Value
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
from mlrt.plan.native_region import TOO_SMALL, Borrowed, NativeRegion
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.lowering.views import View

SPARE_STEPS = 20_000  # Beyond one for each op. Then loops are sampled, and recursion ends.
_BYTE = np.dtype(np.uint8)
_UNREPORTED_OPS = (control.CALL, control.CAST, control.READ_VARIABLE)  # They cost next to nothing.


class Scope:
    """One call of a function: its live values, and the sizes of its named dimensions."""

    def __init__(self, plan: FunctionPlan, body: Body) -> None:
        self.plan, self.body, self.function = plan, body, plan.function.name
        self.values: dict[Value, Any] = {}
        self.sizes: dict[str, int] = {}
        self.loops: list[Future] = []  # Pipelined ones, which it joins before it returns.
        self.declined: str | None = None  # The reason of the innermost region that declined.
        self.placed: PlacedOp | None = None  # The record of the op that it is running.

    def read(self, value: Value) -> Any:
        if value.constant is None:
            return self.values[value]
        return AbstractValue(value.type, value.constant)

    def write(self, targets: Sequence[Value], results: Sequence[Any]) -> None:
        for value, result in zip(targets, results, strict=True):
            self.values[value] = result
            actual_shape = getattr(getattr(result, "type", None), "shape", ())
            for dim, size in zip(getattr(value.type, "shape", ()), actual_shape, strict=False):
                if not isinstance(dim, int) and dim.name is not None:
                    self.sizes.setdefault(dim.name, size)

    def release(self, released: Sequence[Value]) -> None:
        for value in released:
            self.values.pop(value, None)


class AbstractInterpreter(Accounts, abc.ABC):
    """One simulated call. Kernels and regions are here; `abstract_control` adds the other ops.

    Attributes:
        announced_ns: The work that the scheduler has been told of.
        needs_scheduler: Whether the call has taken a step that no inline form has.
        assumed_branches: How often each branch was assumed to be taken.
    """

    def __init__(
        self,
        model: PlanModel,
        machine: Machine,
        scenario: Scenario,
        simulation: Simulation,
        previous_traffic: int,
    ) -> None:
        super().__init__(model.op_ids, machine, scenario, simulation, previous_traffic)
        self.model, self.placements = model, Placements()
        self.announced_ns, self.needs_scheduler = 0.0, False
        self.steps_left = SPARE_STEPS + len(model.op_ids)
        self.assumed_branches: Counter[str] = Counter()
        self._resources: dict[str, Future] = {}  # For each, when its latest user will release it.
        self._declined_whole: dict[str, str | None] = {}  # By function, for its streams to see.

    @abc.abstractmethod
    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        """Run a control op, and return its results."""

    def function(self, name: str, arguments: list[Any]) -> Frame:
        """Run the function `name`. It empties `arguments`, so that they can be freed."""
        plan = self.model.plan.functions[name]
        scope = Scope(plan, self._choose_body(plan, arguments))
        if plan.whole is not None:
            if results := (yield from self.try_region(plan.whole, arguments, scope)):
                arguments.clear()
                return results
            self._declined_whole[name] = scope.declined
        scope.declined = self._declined_whole.get(plan.source.name)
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
        if not future.done:
            yield future
        stream = self.simulation.stream
        stream.chain = max(stream.chain, future.chain, key=lambda chain: chain.ns)
        return future.value

    def _choose_body(self, plan: FunctionPlan, arguments: Sequence[Any]) -> Body:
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
            if self.steps_left < -10 * (SPARE_STEPS + len(self.model.op_ids)):
                name = scope.function
                raise InputError(f"@{name} recurses too long for its cost to be worked out")

    def _op_step(self, step: OpStep, scope: Scope) -> Frame:
        op, released = step.instruction.op, step.instruction.released
        operands = [scope.read(value) for value in op.operands]
        scope.release([value for value in released if value.op is not op])
        run = self.user_kernel if isinstance(op.definition, Kernel) else self.control
        if op.definition not in _UNREPORTED_OPS and not scope.plan.source.is_compiler_op(op):
            backend = Backend.USER if isinstance(op.definition, Kernel) else Backend.CONTROL
            reason = step.reason or scope.declined or TOO_SMALL
            scope.placed = self._place(op, scope, backend, reason)
        scope.write(op.results, (yield from run(op, operands, scope)))
        operands.clear()
        scope.release(released)

    def _region_step(self, step: RegionStep, scope: Scope) -> Frame:
        region, outer_reason = step.attempt.region, scope.declined
        inputs = [scope.read(value) for value in region.inputs]
        results = yield from self.try_region(step.attempt, inputs, scope)
        inputs.clear()
        if results is None:
            yield from self._steps(step.fallback, scope)
        else:
            small = self.model.small_results(step, scope.body, scope.values)
            for at, value in enumerate(region.outputs):
                if value in small:
                    results[at] = attrs.evolve(small[value], memory=results[at].memory)
            scope.release(step.released)
            scope.write(region.outputs, results)
        scope.declined = outer_reason

    def try_region(
        self, attempt: RegionAttempt, inputs: Sequence[AbstractValue], scope: Scope
    ) -> Frame:
        """The region's outputs; or None, with the reason in `scope.declined`."""
        model = self.model.model_region(attempt, inputs, self.simulation.workers)
        if isinstance(model, str):
            scope.declined = model
            return None
        region, stream = attempt.region, self.simulation.stream
        self.placements.native_runs[region] += 1
        for function, runs in model.lowered.function_runs.items():
            self.simulation.log(FunctionEntered(function))
            self.by_function[function]["runs"] += round(runs * stream.scale)
        self.announced_ns += model.features.ns
        yield model.features.ns
        yield Busy(self.overheads.direct_call)  # A native plan takes about as long to set up.
        # These stay alive until this frame returns, and the outputs for longer.
        temporaries = AbstractValue(TensorType(_BYTE, (model.temporary_bytes,)), memory=Buffer())
        self.log(None, self.simulation.now, temporaries)
        outputs = [self._region_output(output, inputs) for output in model.lowered.outputs]
        yield from self._compute_region(region, model, scope)
        self.steps_left -= len(model.lowered.origins)
        return outputs

    def _region_output(
        self, output: View | Borrowed, inputs: Sequence[AbstractValue]
    ) -> AbstractValue:
        if isinstance(output, View):
            value = AbstractValue(TensorType(output.dtype, output.shape), memory=Buffer())
            self.log(None, self.simulation.now, value)
            return value
        position, view, _ = output
        if view is None:
            assert position is not None
            return inputs[position]
        if position is None:
            return AbstractValue.of(view.value)
        memory = [inputs[position].memory] if position < len(inputs) else None
        return AbstractValue(TensorType(view.dtype, view.shape), memory=memory)

    def _compute_region(self, region: NativeRegion, model: RegionModel, scope: Scope) -> Frame:
        stream, priced = self.simulation.stream, model.features
        scale, function = stream.scale, scope.plan.source.name
        callbacks = {each.origin: each.reason for each in model.lowered.commands.host_callbacks}
        position = -1 if region.first_op is None else _position(region.first_op, scope)
        for origin, (op, runs) in enumerate(model.lowered.origins):
            if self.op_ids[op].kind != "computes":
                continue
            features = [priced.by_origin[origin]] if origin in priced.by_origin else []
            busy = self.price(op, features)
            if origin in priced.serial_origins:
                busy = attrs.evolve(busy, serial=1)
            if origin in callbacks:
                placement = Placement(function, Backend.NUMPY, callbacks[origin])
            else:
                placement = Placement(function, Backend.NATIVE, None, region)
            placed = self.placements.add(placement, op, self.op_ids[op], (position, origin))
            stream.scale = scale * runs
            start = yield from self.compute(placed, busy, scope.function, features)
            stream.scale = scale
            self.log(op, start, None)

    def _kernel_run(self, run: KernelRun, scope: Scope) -> Frame:
        """The scheduler hears of a run's work first, so all its types are worked out first."""
        if run.work_ps is None:  # Its work is looked up from its operands' shapes.
            yield Busy(self.overheads.function * 2)
        models = [self.model_kernel(step, scope) for step in run.kernels]
        ops = [step.group.first_op for step in run.kernels]
        announced_ns = sum(
            op.cost if op.fixed_cost else model.announced_ns
            for op, model in zip(ops, models, strict=True)
        )
        self.announced_ns += announced_ns
        yield announced_ns
        for step, op, model in zip(run.kernels, ops, models, strict=True):
            placed, busy = self._place_kernel(step, model, scope), self.price(op, model.features)
            start = yield from self.compute(placed, busy, scope.function, model.features)
            self._give_memory(step, model, scope)
            self.log(op, start, scope.values[step.group.result])
            scope.release([v for each in step.group.instructions for v in each.released])

    def model_kernel(self, step: KernelStep, scope: Scope) -> KernelModel:
        """Work out the step's result, and write it to `scope`."""
        inputs = [scope.read(value) for value in step.group.inputs]
        guess = functools.partial(self.guess, scope=scope)
        result, model = self.model.kernel(step, scope.body, inputs, guess)
        scope.write([step.group.result], [result])
        return model

    def _give_memory(self, step: KernelStep, model: KernelModel, scope: Scope) -> None:
        """Give the step's result a new buffer, or those that it shares with its inputs."""
        group = step.group
        shared = group.inputs if model.is_view else []
        if model.overwrites is not None:
            shared = [group.inputs[model.overwrites]]
        memory = [scope.read(value).memory for value in shared] or Buffer()
        scope.values[group.result] = attrs.evolve(scope.values[group.result], memory=memory)

    def _place_kernel(self, step: KernelStep, model: KernelModel, scope: Scope) -> PlacedOp:
        op = step.group.first_op
        if step.region is not None and model.is_native:
            self.placements.native_runs[step.region] += 1
            return self._place(op, scope, Backend.NATIVE, None, native=step)
        reason = step.reason or model.declined
        if reason is None and not has_native_form(step.group.members[0].kernel):
            reason = f"{op.name} has no native form"
        return self._place(op, scope, Backend.NUMPY, reason or scope.declined or TOO_SMALL)

    def _place(
        self, op: Op, scope: Scope, backend: Backend, reason: str | None, native: object = None
    ) -> PlacedOp:
        placement = Placement(scope.plan.source.name, backend, reason, native)
        return self.placements.add(placement, op, self.op_ids[op], (_position(op, scope),))

    def guess(
        self, op: Op, type: Type | RuleError, like: Sequence[Any], scope: Scope
    ) -> AbstractValue:
        """A result of `type` for `op`, whose unknown sizes are taken from the values `like`."""
        if isinstance(type, RuleError):
            if not self.has_guessed:  # Otherwise the fault may be ours.
                raise InputError(f"{op.location}: with these shapes, {op.name} fails: {type}")
            self.assume(op, f"would fail with the sizes assumed: {type}", "shape")
            type = op.results[0].type
        examples = [value for value in like if isinstance(value, AbstractValue)]
        fixed = abstract_values.guess_type(type, examples, scope.sizes)
        if isinstance(fixed, TensorType) and not abstract_values.is_fixed_by(type, scope.sizes):
            self.assume(op, f"gives shape {list(fixed.shape)}")
        return AbstractValue(fixed)

    def user_kernel(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        assert isinstance(op.definition, Kernel) and scope.placed is not None
        effects, placed, released = op.definition.effects, scope.placed, Future()
        if effects.resource is not None:
            previous_user = self._resources.get(effects.resource)
            self._resources[effects.resource] = self.simulation.stream.resource_released = released
            if previous_user is not None:
                yield from self.wait(previous_user)
        if effects.waits_on is None:
            self.assume_time(op, "computes for", op.cost)
            yield op.cost
            busy = Busy(self.overheads.plain_kernel, op.cost)
            start = yield from self.compute(placed, busy, scope.function)
        else:
            overhead_ns, cancellable = self.overheads.async_kernel, effects.waits_on != "thread"
            start = yield from self.wait_outside(placed, overhead_ns, scope.function, cancellable)
        self.simulation.fulfil(released, None)
        results = [
            attrs.evolve(self.guess(op, value.type, operands, scope), memory=Buffer())
            for value in op.results
        ]
        for index, result in enumerate(results or [None]):
            self.log(None if index else op, start, result)
        return results


def _position(op: Op, scope: Scope) -> int:
    """The op's place in its function as it was written."""
    return op.origin or scope.body.positions[op]
