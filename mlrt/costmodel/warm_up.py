"""Implements `warm_up`: makes the native plans that a call would need, without making the call.

The abstract interpreter walks the execution plan, so no kernel runs, nothing waits and no variable
changes. Each native region that it meets is compiled for the layouts that it would really get.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import attrs
import numpy as np

from mlrt.batching.batcher import Batcher, batcher_of
from mlrt.costmodel import abstract_values, input_shapes
from mlrt.costmodel.abstract_control import ControlInterpreter
from mlrt.costmodel.abstract_values import UNKNOWN, AbstractValue, Buffer, with_size
from mlrt.costmodel.cost_query import Question, subject_of
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.scenario import ResultHint, Scenario
from mlrt.costmodel.scope import Scope
from mlrt.costmodel.simulator import Busy, Frame, Simulation
from mlrt.costmodel.step_features import KernelModel, PlanModel
from mlrt.errors import InputError
from mlrt.execution.compiled_region import CompiledRegion
from mlrt.ir import control, dim_labels
from mlrt.ir.graph import Op
from mlrt.plan import shape_families, thresholds
from mlrt.plan.execution_plan import KernelStep, RegionAttempt
from mlrt.plan.native_region import NativeRegion
from mlrt.runtime.entry import Entry
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import with_defaults
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import TensorType, Type
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering import fusion_groups
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import Sizes, View, dense_strides

# A size or a trip count that only the data can tell is planned for, in each bucket up to this.
_MAX_ASSUMED_LENGTH = 1024
_UNGIVEN_SIZE = 128  # The bound on a size that the user does not give, unless it is a batch's.
_MAX_CALLS = 32  # For one shape that the user gives.
# Narrower integers are pixels or sound, and not token ids.
_ID_DTYPES = tuple(map(np.dtype, ("int32", "int64", "uint32")))
_CHANNELS = (1, 3, 4)  # The last size of an image.


def warm_up(entries: Sequence[Entry], question: Question) -> None:
    """Make the plans for calls of the first of `entries` that fits, up to the question's shapes."""
    entry, model, inputs, assumed, scenario = subject_of(entries, question)
    calls, errors = [(inputs, scenario)], []
    covers_smaller_sizes = not question.inputs and not entry.is_placed  # XLA compiles each shape.
    if covers_smaller_sizes:
        combinations = itertools.product(
            _calls_up_to(entry, inputs, assumed), _results_up_to(scenario)
        )
        calls = list(itertools.islice(combinations, _MAX_CALLS))
    lengths = shape_families.one_size_of_each_bucket(_MAX_ASSUMED_LENGTH)
    has_open_sizes = bool(scenario.results)
    for call in calls:
        try:
            has_open_sizes |= _plan_call(entry, model, *call, question.workers, lengths)
        except InputError as error:  # A program need not accept sizes that the user did not give.
            errors.append(error)
            if not assumed and call is calls[0]:
                raise
    if len(errors) == len(calls):
        raise input_shapes.with_hint(errors[-1], assumed) from None
    if not covers_smaller_sizes:
        return
    smallest, _ = calls[-1]
    for length in shape_families.SHORT_ROWS:  # A one-word query has too few tokens for any bucket.
        if (short := _with_short_ids(entry, smallest, length)) or has_open_sizes:
            with contextlib.suppress(InputError):
                _plan_call(entry, model, short or smallest, Scenario(), question.workers, [length])


def _calls_up_to(
    entry: Entry, inputs: Sequence[AbstractValue], assumed: Sequence[str]
) -> Iterator[list[AbstractValue]]:
    """Yield inputs for each combination of buckets up to the sizes of `inputs`, largest first.

    Sizes vary together if they are equal, and have the same label or else the same axis.
    """
    choices: dict[object, list[int]] = {}
    keys: dict[tuple[int, int], object] = {}  # By the position of an input, and an axis.
    for position, (port, value) in enumerate(zip(entry.signature.params, inputs, strict=True)):
        shape: Any = types.shape_of(value.type)
        declared = port.type.shape if isinstance(port.type, TensorType) else ()
        for axis, (dim, size) in enumerate(zip(declared, shape, strict=False)):
            if not isinstance(dim, int):
                key: object = (dim_labels.label_of(dim) or axis, size)
                keys[position, axis] = key
                is_unknown = port.name in assumed and size == 1 and axis > 0
                sizes = shape_families.one_size_of_each_bucket(
                    _UNGIVEN_SIZE if is_unknown else size
                )
                has_one = axis == 0 and size > 1  # A batch often has one row.
                choices.setdefault(key, [*reversed(sizes), *[1] * has_one] or [size])
    for chosen in itertools.islice(itertools.product(*choices.values()), _MAX_CALLS):
        size_of, call = dict(zip(choices, chosen, strict=True)), list(inputs)
        for (position, axis), key in keys.items():
            call[position] = with_size(call[position], axis, size_of[key])
        yield call


def _results_up_to(scenario: Scenario) -> Iterator[Scenario]:
    """Yield a scenario for each combination of buckets up to the open sizes that the user gave.

    Sizes vary together if they are equal, and are all or none of a first axis.
    """
    hints = (hint for (run,) in scenario.results.values() for hint in run)
    given = dict.fromkeys(
        (axis == 0, size)
        for hint in hints
        if isinstance(hint, TensorType)
        for axis, size in enumerate(hint.shape)
        if isinstance(size, int)
    )
    choices = [
        [*reversed(shape_families.one_size_of_each_bucket(size)), *[1] * (is_first and size > 1)]
        or [size]
        for is_first, size in given
    ]

    def resized(hint: ResultHint, size_of: dict[Any, int]) -> ResultHint:
        if not isinstance(hint, TensorType):
            return hint
        shape = (size_of.get((axis == 0, size), size) for axis, size in enumerate(hint.shape))
        return TensorType(hint.dtype, tuple(shape))

    for chosen in itertools.islice(itertools.product(*choices), _MAX_CALLS):
        size_of = dict(zip(given, chosen, strict=True))
        results = scenario.results.items()
        yield Scenario(results={op: [[resized(x, size_of) for x in run]] for op, (run,) in results})


def _with_short_ids(
    entry: Entry, inputs: Sequence[AbstractValue], length: int
) -> list[AbstractValue] | None:
    """Return `inputs` with their rows of token ids, and any masks, cut to `length`.

    Returns None unless there are such rows, all of the same length and longer than `length`. In a
    decoder's step the ids and the mask differ in length, so it is left alone.
    """
    rows: dict[int, TensorType] = {}  # The declared types whose last axis is open, by position.
    for position, (port, value) in enumerate(zip(entry.signature.params, inputs, strict=True)):
        shape = port.type.shape if isinstance(port.type, TensorType) else ()
        is_one_per_row = types.shape_of(value.type) == (1,)  # Such as a user's id.
        if shape and not isinstance(shape[-1], int) and not is_one_per_row:
            rows[position] = cast(TensorType, port.type)
    ids = [type for type in rows.values() if type.dtype in _ID_DTYPES]
    labels = {dim_labels.label_of(type.shape[-1]) for type in ids} - {None}
    call, sizes = list(inputs), set()
    for position, type in rows.items():
        if type.dtype.kind in "iub" or dim_labels.label_of(type.shape[-1]) in labels:
            sizes.add(types.shape_of(call[position].type)[-1])
            call[position] = with_size(call[position], len(type.shape) - 1, length)
    return call if ids and len(sizes) == 1 and cast(int, sizes.pop()) > length else None


def _plan_call(
    entry: Entry,
    model: PlanModel,
    inputs: Sequence[AbstractValue],
    scenario: Scenario,
    workers: int,
    lengths: Sequence[int],
) -> bool:
    """Plan a call, trying each of `lengths` for its data-dependent sizes and trip counts.

    Returns whether it has any of those.
    """
    machine = Machine.current()
    for length in lengths:
        simulation = Simulation(machine.overheads, workers, True)
        interpreter = _Compiler(model, machine, scenario, simulation, 0)
        interpreter.entry, interpreter.assumed_length = entry, length
        simulation.run(_as_stream(interpreter.function(entry.name, list(inputs))))
        if not interpreter.has_assumed_length:
            return False
    return True


def _as_stream(frame: Frame) -> Frame:
    yield frame


class _Layout(NamedTuple):
    """Stands for an array of which a native plan needs no elements."""

    dtype: DType
    shape: Sizes
    strides: Sizes

    @staticmethod
    def of(value: AbstractValue) -> _Layout:
        type: Any = value.type
        strides = value.strides or dense_strides(type.shape, type.dtype.itemsize)
        return _Layout(type.dtype, type.shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Compiler(ControlInterpreter):
    """An abstract interpreter that compiles regions in place of pricing them."""

    entry: Entry
    assumed_length: int
    compiles, has_assumed_length = True, False

    def open_type(self, type: Type, scope: Scope) -> Type:
        """Set unknown sizes to `assumed_length`, except a batch axis when others are unknown."""
        if isinstance(type, TensorType):
            shape = [dims.substitute(dim, scope.sizes) for dim in type.shape]
            if unknown := [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]:
                self.has_assumed_length = self.has_guessed = True
                is_image = len(shape) == 3 and shape[-1] in _CHANNELS
                if unknown[0] == 0 and len(unknown) > 1 and not is_image:
                    del unknown[0]
                assumed = dict(enumerate(type.shape)) | dict.fromkeys(unknown, self.assumed_length)
                return TensorType(type.dtype, tuple(assumed.values()))
        return type

    def try_region(
        self, attempt: RegionAttempt, inputs: Sequence[AbstractValue], scope: Scope
    ) -> Frame:
        yield Busy(0)
        operands = self._operands(attempt.region, inputs)
        if operands is None or not (attempt.guard is None or attempt.guard.holds(operands)):
            return None
        compiled = self._compile(attempt.region, operands)
        if compiled is None:
            return None
        if compiled.plan.ns >= thresholds.BLOCKING_BUDGET_NS and attempt.region.may_have_mask:
            masks = self.entry.runner_of(attempt.region).masks
            masks.warm_up(self.simulation.workers, operands, bool(self.sharers))
        outputs = _outputs(compiled, inputs)
        for position, value in enumerate(attempt.region.outputs):
            if compiled.plan.has_conditional_loop and value in attempt.region.extended_lists:
                self.has_assumed_length = True
                outputs[position] = with_size(outputs[position], 0, self.assumed_length)
        return outputs

    def model_kernel(self, step: KernelStep, scope: Scope) -> KernelModel:
        inputs = [scope.read(value) for value in step.group.inputs]
        model, strides = super().model_kernel(step, scope), None
        if step.region is not None and (model.is_native or model.decline_reason):
            variables = [scope.read(value) for value in step.group.variable_inputs]
            operands = self._operands(step.region, variables)
            if operands is not None and (compiled := self._compile(step.region, operands)):
                strides = _outputs(compiled, variables)[0].strides
        elif model.is_view:
            strides = _strides_of_view(step, inputs)
        result = step.group.result
        scope.values[result] = attrs.evolve(scope.values[result], strides=strides)
        return model

    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        """Also visit the functions that a real call may enter, but a prediction would not."""
        attributes = with_defaults(op.attributes, op.definition.attributes)
        calls: list[tuple[str, Sequence[Any]]] = []
        if op.definition in (control.COND, control.CASE) and operands[0].as_integer() is None:
            calls = [(name, operands[1:]) for name in op.callees()]
        elif op.definition is control.TRY:
            calls = [(attributes["fallback"].name, operands)]
        elif op.definition is control.BATCH and self._batcher(op).layout:
            callee = self.model.plan.module.functions[attributes["callee"].name].signature
            axes = control.batch_axes(callee, attributes)
            most = attributes["max_batch_size"]
            sizes = shape_families.one_size_of_each_bucket(most)
            if self.entry.is_placed:
                spare_rows = self._batcher(op).spare_rows
                sizes = [rows for rows in range(1, most + 1) if not spare_rows(rows)]
            for rows in sizes:
                batch = [with_size(*pair, rows) for pair in zip(operands, axes, strict=False)]
                calls.append((callee.name, batch))
        for name, arguments in calls:
            is_recursive = any(f.name == scope.function for f in self.model.reachable(name))
            if not is_recursive and all(isinstance(x, AbstractValue) for x in arguments):
                with contextlib.suppress(InputError):  # A branch may be only for other shapes.
                    yield from self.function(name, list(arguments))
        return (yield from super().control(op, operands, scope))

    def _batcher(self, op: Op) -> Batcher:
        return batcher_of(self.model.plan.original, op)

    def _operands(self, region: NativeRegion, inputs: Sequence[AbstractValue]) -> list[Any] | None:
        """Return what the region's runner needs of its inputs, or None if a shape is not known."""
        if not all(abstract_values.is_fixed(value.type) for value in inputs):
            return None
        operands: list[Any] = list(map(_Layout.of, inputs))
        for position in region.shape_derived_inputs:
            (dtype, shape, _), elements = operands[position], inputs[position].data
            if elements is UNKNOWN:
                self.has_assumed_length = True
                elements = np.full(shape, self.assumed_length).astype(dtype)
            operands[position] = elements
        return operands

    def _compile(self, region: NativeRegion, operands: Sequence[Any]) -> CompiledRegion | None:
        return self.entry.runner_of(region).plan_now(
            self.simulation.workers, operands, shares=bool(self.sharers)
        )


def _outputs(compiled: CompiledRegion, inputs: Sequence[AbstractValue]) -> list[AbstractValue]:
    """Return the outputs that `compiled` would give, with their strides."""
    results, views = compiled.plan.results, []
    for shape, dtype, permutation in results[: len(results) - len(compiled.written)]:
        views.append(View.new(dtype, shape).transpose(permutation or range(len(shape))))
    outputs = list(map(_value_of, views))
    for position, (operand, view, _) in compiled.borrowed:
        if view is None:
            outputs.insert(position, inputs[operand or 0])
        else:
            outputs.insert(
                position, AbstractValue.of(view.value) if view.is_known else _value_of(view)
            )
    return outputs


def _value_of(view: View) -> AbstractValue:
    return AbstractValue(TensorType(view.dtype, view.shape), memory=Buffer(), strides=view.strides)


def _strides_of_view(step: KernelStep, inputs: Sequence[AbstractValue]) -> Sizes | None:
    """Return the strides of the view that a kernel gives, or None if it has to copy."""
    if not all(abstract_values.is_fixed(value.type) for value in inputs):
        return None
    views = [
        View.operand(slot, *_Layout.of(value)) if value.data is UNKNOWN else View.of(value.data)
        for slot, value in enumerate(inputs)
    ]
    emitter = CpuEmitter()
    with contextlib.suppress(NotNative):
        view, _ = fusion_groups.lower(emitter, fusion_groups.group_of(step.group.members), views)
        return view.strides if emitter.is_empty else None
    return None
