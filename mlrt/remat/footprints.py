"""Finds the memory and time that each op of a call takes, by abstract interpretation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from mlrt.costmodel import abstract_values
from mlrt.costmodel.abstract_control import ControlInterpreter
from mlrt.costmodel.abstract_values import AbstractValue, list_bytes
from mlrt.costmodel.calibration_file import BUILT_IN, Calibration
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import is_copied, owns_memory
from mlrt.costmodel.scenario import Assumption, Scenario
from mlrt.costmodel.scope import Scope
from mlrt.costmodel.simulator import Frame, Simulation
from mlrt.costmodel.step_features import KernelModel, PlanModel, RegionModel
from mlrt.errors import DeadlockError, escape_controls
from mlrt.ir import control
from mlrt.ir.graph import Module, Op
from mlrt.plan.execution_plan import KernelStep, RegionAttempt
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.plan.native_mode import NativeMode
from mlrt.plan.planner import plan_module
from mlrt.remat.fitting import CallSizes
from mlrt.remat.steps import Footprint
from mlrt.runtime.engine import MAX_WORKERS
from mlrt_ops.core.types import ListType, TensorList
from mlrt_ops.cpu.assembler import temporary_bytes
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering import fusion_groups
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View, dense_strides

_UNFUSED_TEMPORARIES = 2  # A fusion group that runs in NumPy holds about so many at once.
_ANY_NUMBER_OF_TRIPS = 2**62


@attrs.frozen
class Measured:
    """The result of `measure`: the call's sizes, and the assumptions behind them."""

    sizes: CallSizes
    guesses: Sequence[Assumption]
    native_peak_bytes: int | None  # The function's peak memory, if it runs as one native region.


def measure(module: Module, name: str, inputs: Sequence[AbstractValue]) -> Measured:
    """Find the footprints in a call of function `name`. An op that reruns counts at its largest.

    `module` has not been split into streams. Neither `MLRT_NATIVE` nor this machine's calibration
    is used, so that a program compiles the same everywhere.
    """
    machine = Machine(_built_in_calibration())
    simulation = Simulation(machine.overheads, workers=1, computes=True)
    model = PlanModel(plan_module(module, [name], NativeMode.ON, keep_ops=True), name)
    survey = _Survey(model, machine, Scenario(), simulation, 0)
    outputs: list[AbstractValue] = []

    def root() -> Frame:
        outputs.extend((yield survey.function(name, list(inputs))))

    if not simulation.run(root()).done:
        raise DeadlockError(
            escape_controls(f"@{name} would deadlock; run it for a report of the cycle")
        )
    runs = {function: max(1, totals["runs"]) for function, totals in survey.by_function.items()}
    copied_bytes = sum(output.nbytes for output in outputs if is_copied(output))
    native = [
        function
        for function, arguments in survey.arguments.items()
        if _as_native_region(model, function, arguments, workers=1)
    ]
    in_regions = frozenset(f.name for f in module.bottom_up(native)) if native else frozenset()
    regions = filter(
        None, (_as_native_region(model, name, inputs, workers) for workers in (1, MAX_WORKERS))
    )
    peaks = (region.temporary_bytes + sum(map(_bytes, outputs)) for region in regions)
    sizes = CallSizes(survey.footprints, survey.trips, runs, copied_bytes, in_regions)
    return Measured(sizes, survey.guesses, max(peaks, default=None))


def _as_native_region(
    model: PlanModel, name: str, arguments: Sequence[AbstractValue], workers: int
) -> RegionModel | None:
    """Return the model of the function as one native region with an arena, if it would run so."""
    attempt = model.plan.functions[name].whole
    if attempt is None or model.plan.code.has_memory_budget:
        return None
    region = model.model_region(attempt, arguments, workers)
    return region if isinstance(region, RegionModel) else None


@functools.cache
def _built_in_calibration() -> Calibration:
    return Calibration.load(BUILT_IN)


def _bytes(result: Any) -> int:
    if isinstance(result, AbstractValue) and isinstance(result.data, TensorList):
        return list_bytes(result.data)
    return result.nbytes if isinstance(result, AbstractValue) else 0


def _native_scratch_bytes(
    group: FusionGroup, input_types: Sequence[Any], is_fortran: Sequence[bool]
) -> int:
    """Return the temporary bytes of `group` as native code, for inputs in C or Fortran order."""
    operands = []
    for slot, (value, type) in enumerate(zip(group.inputs, input_types, strict=True)):
        order = slice(None, None, -1 if is_fortran[slot] else 1)
        strides = dense_strides(type.shape[order], type.dtype.itemsize)[order]
        operand = View.operand(slot, type.dtype, type.shape, strides)
        operands.append(operand if value.constant is None else View.of(value.constant))
    emitter = CpuEmitter()
    try:
        result, _ = fusion_groups.lower(emitter, fusion_groups.group_of(group.members), operands)
        if emitter.is_empty:
            return 0
        emitter.output(result, len(operands), c_order=False)
    except NotNative:
        return 0
    commands = emitter.finish()
    return 0 if commands.host_callbacks else temporary_bytes(commands)


class _Survey(ControlInterpreter):
    """An abstract interpreter that runs a call kernel by kernel, recording the footprints."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.footprints: dict[Op, Footprint] = {}
        self.trips: dict[Op, int] = {}  # The most, for each loop whose trips overlap.
        self.arguments: dict[str, list[AbstractValue]] = {}  # Of the first call of each function.
        self._guesses: dict[tuple[Op, str], None] = {}
        self._scratch_bytes: dict[object, int] = {}

    @property
    def guesses(self) -> list[Assumption]:
        return [self.assumptions[key] for key in self._guesses]

    def function(self, name: str, arguments: list[Any]) -> Frame:
        if all(isinstance(argument, AbstractValue) for argument in arguments):
            self.arguments.setdefault(name, list(arguments))
        return super().function(name, arguments)

    def try_region(
        self, attempt: RegionAttempt, inputs: Sequence[AbstractValue], scope: Scope
    ) -> Frame:
        yield from ()  # A region would hide its ops.

    def assume(self, op: Op, what: str, option: str = "", guess: bool = True) -> None:
        super().assume(op, what, option, guess)
        if guess:
            self._guesses[op, option] = None

    def _note(self, op: Op, footprint: Footprint) -> None:
        """Record a run of `op`, keeping the largest sizes and time of all its runs."""
        earlier = self.footprints.get(op, footprint)
        self.footprints[op] = Footprint(
            tuple(map(max, earlier.sizes, footprint.sizes)),
            max(earlier.ns, footprint.ns),
            earlier.is_view and footprint.is_view,
            max(earlier.scratch, footprint.scratch),
        )

    def model_kernel(self, step: KernelStep, scope: Scope) -> KernelModel:
        model, group = super().model_kernel(step, scope), step.group
        op, result = group.instructions[-1].op, scope.values[group.result]
        inputs = [scope.read(value) for value in group.inputs]
        prices = map(self.machine.price, model.features)
        ns = op.cost if op.fixed_cost else round(sum(p.warm_ns + p.compute_ns for p in prices))
        shares_items = isinstance(group.result.type, ListType) and group.members[-1].kernel.aliases
        scratch = self._native_scratch(group, inputs)
        if not model.is_native:
            temporaries = min(_UNFUSED_TEMPORARIES, len(group.members) - 1)
            scratch = max(scratch, temporaries * max(map(_bytes, [result, *inputs])))
        self._note(op, Footprint((_bytes(result),), ns, model.is_view or shares_items, scratch))
        return model

    def _native_scratch(self, group: FusionGroup, inputs: Sequence[AbstractValue]) -> int:
        """Return the most that native code may need for `group` besides its result."""
        input_types = [value.type for value in inputs]
        if not all(map(abstract_values.is_fixed, input_types)):
            return 0
        likely_fortran = tuple(value.contiguous_run == 1 for value in inputs)
        members = ((m.kernel, m.operands, *m.attributes.items()) for m in group.members)
        # The key has all that lowering reads: the kernels, and each input's type, order and origin.
        key = (*members, *input_types, likely_fortran, *(v.constant is None for v in group.inputs))
        if key not in self._scratch_bytes:
            # Results follow their operands' layouts, which may be any.
            orders = {likely_fortran, (False,) * len(inputs), (True,) * len(inputs)}
            self._scratch_bytes[key] = max(
                _native_scratch_bytes(group, input_types, order) for order in orders
            )
        return self._scratch_bytes[key]

    def user_kernel(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        results = yield from super().user_kernel(op, operands, scope)
        self._note(op, Footprint(tuple(map(_bytes, results)), op.cost))
        return results

    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        if op.definition in (control.MAP_FN, control.ASYNC_WHILE):
            count = operands[0].as_integer() if op.definition is control.MAP_FN else None
            trips = _ANY_NUMBER_OF_TRIPS if count is None else count
            self.trips[op] = max(self.trips.get(op, 1), trips)
        results = yield from super().control(op, operands, scope)
        # Inputs, constants and variables take nothing, however they arrive.
        dequeues = op.definition in (control.DEQUEUE, control.DEQUEUE_OR)
        sizes = [
            _bytes(x) if isinstance(x, AbstractValue) and (dequeues or owns_memory(x)) else 0
            for x in results
        ]
        if op.definition is control.WHILE:
            body = self.model.plan.module.functions[op.attributes["body"].name]
            for index, param in enumerate(body.params):
                if body.returns[index] is param:
                    sizes[index] = 0
        self._note(op, Footprint(tuple(sizes)))
        return results
