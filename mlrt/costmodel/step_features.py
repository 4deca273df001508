"""What the steps of an execution plan do with abstract values, as features to be priced.

Every choice is the plan's own. This only asks its regions and reads its thresholds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt.costmodel import abstract_values, features, native_features
from mlrt.costmodel.abstract_values import UNKNOWN, AbstractValue
from mlrt.costmodel.features import CostFeatures
from mlrt.costmodel.native_features import PlanFeatures
from mlrt.ir.graph import Op, Value
from mlrt.plan.execution_plan import (
    Body,
    KernelStep,
    ModulePlan,
    RegionAttempt,
    RegionStep,
    leaf_steps,
)
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.plan.native_region import TOO_SMALL, Layout, LoweredRegion, NativeRegion
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.core.work import free
from mlrt_ops.cpu import assembler
from mlrt_ops.cpu.native_plan import Allocation
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.fusion_groups import NumpyCost
from mlrt_ops.lowering.views import dense_strides

# Makes up an op's result, given its inferred type or the error from its type rule.
Guess: TypeAlias = Callable[[Op, Type | RuleError, Sequence[AbstractValue]], AbstractValue]


@attrs.frozen
class KernelModel:
    """What one fusion group does for operands of known types."""

    features: Sequence[CostFeatures]
    announced_ns: float
    is_native: bool = False
    declined: str | None = None  # Why its single-kernel region said no, if that was asked.
    is_view: bool = False
    overwrites: int | None = None  # The input whose memory the result takes.


@attrs.frozen
class RegionModel:
    lowered: LoweredRegion
    features: PlanFeatures
    temporary_bytes: int  # The most that it holds besides its outputs.


def dense_layout(type: Any) -> Layout:
    """Abstract values have no strides, so C order is assumed."""
    return type.dtype, type.shape, dense_strides(type.shape, type.dtype.itemsize)


class PlanModel:
    """Models the steps of `plan` that the function `root` reaches, caching by operand types.

    If `native_unavailable` is given, every region declines with it as the reason.
    """

    def __init__(self, plan: ModulePlan, root: str, native_unavailable: str | None = None) -> None:
        self.plan, self.root, self._native_unavailable = plan, root, native_unavailable
        self.reachable = functools.cache(lambda name: plan.module.bottom_up([name]))
        self.op_ids = plan.op_ids([root])
        arrays = (v.constant for f in self.reachable(root) for op in f.ops for v in op.results)
        sizes = {
            id(array): dtypes.collapse_broadcast(array).nbytes
            for array in arrays
            if array is not None
        }
        self.constant_bytes = sum(sizes.values())
        self._forms = functools.cache(features.forms_of)
        self._regions: dict[object, RegionModel | str] = {}
        self._kernels: dict[object, KernelModel] = {}
        self._inferred: dict[object, Type | RuleError] = {}

    def model_region(
        self, attempt: RegionAttempt, inputs: Sequence[AbstractValue], workers: int
    ) -> RegionModel | str:
        """The region as it would run with these inputs, or the reason why it would not."""
        if not all(abstract_values.is_fixed(value.type) for value in inputs):
            return "the shapes of its operands are not known before it runs"
        region, placeholders = attempt.region, [value.data_or_placeholder() for value in inputs]
        if attempt.guard is not None and not attempt.guard.holds([x.shape for x in placeholders]):
            return TOO_SMALL
        operand_types = [value.type for value in inputs]
        operand_types += [types.type_of(cell.value) for cell in region.variables]
        elements = {
            at: np.asarray(array)
            for at, array in region.settled_elements(placeholders).items()
            if inputs[at].data is not UNKNOWN
        }
        return self._lower(region, list(map(dense_layout, operand_types)), elements, workers)

    def _lower(
        self, region: NativeRegion, layouts: list[Layout], elements: dict[int, Any], workers: int
    ) -> RegionModel | str:
        key = (region, workers, *layouts, *(array.tobytes() for array in elements.values()))
        if key in self._regions:
            return self._regions[key]
        try:
            lowered = region.lower(layouts, elements)
        except NotNative as declined:
            return self._regions.setdefault(key, declined.reason)

        def describe(origin: int) -> tuple[str, NumpyCost]:
            return lowered.origins[origin][0].name, lowered.numpy_costs.get(origin, NumpyCost())

        priced = native_features.plan_features(
            lowered.commands, workers, describe, self.constant_bytes
        )
        temporary_bytes = priced.arena_bytes
        if region.allocation is Allocation.PER_BUFFER:
            temporary_bytes = assembler.temporary_bytes(lowered.commands)
        model = self._native_unavailable or RegionModel(lowered, priced, temporary_bytes)
        return self._regions.setdefault(key, model)

    def kernel(
        self, step: KernelStep, body: Body, inputs: list[AbstractValue], guess: Guess
    ) -> tuple[AbstractValue, KernelModel]:
        """The abstract result of `step`, and what it takes to compute."""
        group, values = step.group, list(inputs)
        for member, instruction in zip(group.members, group.instructions, strict=True):
            operands = [values[index] for index in member.operands]
            values.append(self._evaluate(member, instruction.op, operands, guess))
        contiguous_run = inputs[0].contiguous_run if inputs else None
        spare = next(iter(body.spare_operands.get(group.first_op, ())), None)
        key = (
            contiguous_run,
            spare,
            step.min_work_ns if step.region else None,
            self._forms(group),
            *((m.kernel, m.operands, *m.attributes.items()) for m in group.members),
            *(types.erase_dim_names(value.type) for value in values),
            *(value.constant is None for value in group.inputs),
        )
        if key not in self._kernels:
            value_types = [value.type for value in values]
            self._kernels[key] = self._model_kernel(step, value_types, contiguous_run, spare)
        result, model = values[-1], self._kernels[key]
        if model.is_view and inputs:
            op = group.instructions[-1].op
            run = abstract_values.contiguous_run_of_view(op, inputs[0], result.type)
            result = attrs.evolve(result, contiguous_run=run)
        return result, model

    def small_results(
        self, step: RegionStep, body: Body, live: Mapping[Value, AbstractValue]
    ) -> dict[Value, AbstractValue]:
        """The small values in a region whose elements follow from the values `live` before it.

        Lowering takes those for data, but they may steer a later branch or loop.
        """
        results: dict[Value, AbstractValue] = {}

        def read(value: Value) -> AbstractValue | None:
            if value.constant is not None:
                return AbstractValue(value.type, value.constant)
            return results.get(value) or live.get(value)

        for leaf in leaf_steps(step.fallback):
            if not isinstance(leaf, KernelStep) or not _is_small(leaf.group.result.type):
                continue
            inputs = list(filter(None, map(read, leaf.group.inputs)))
            if len(inputs) == len(leaf.group.inputs):
                result, _ = self.kernel(leaf, body, inputs, _declared_result)
                if result.data is not UNKNOWN:
                    results[leaf.group.result] = result
        return results

    def _evaluate(
        self, member: Member, op: Op, operands: Sequence[AbstractValue], guess: Guess
    ) -> AbstractValue:
        inferred = self._infer(member, operands)
        if isinstance(inferred, RuleError):
            return guess(op, inferred, operands)
        elements = abstract_values.evaluate(member, operands, inferred)
        if elements is UNKNOWN:
            return guess(op, inferred, operands)
        # An abstract list holds placeholders, so of what is read from one only its length is true.
        reads_list = not all(types.is_tensor(value.type) for value in operands)
        is_length = reads_list and not member.kernel.aliases and np.ndim(elements) == 0
        result = AbstractValue.of(elements)
        return result.without_elements() if reads_list and not is_length else result

    def _infer(self, member: Member, operands: Sequence[AbstractValue]) -> Type | RuleError:
        operand_types = [value.type for value in operands]
        key = (member.kernel, *member.attributes.items(), *operand_types)
        if key not in self._inferred:
            try:
                (self._inferred[key],) = member.kernel.infer(operand_types, member.attributes)
            except RuleError as error:
                self._inferred[key] = error
        return self._inferred[key]

    def _model_kernel(
        self, step: KernelStep, value_types: list[Type], run: int | None, spare: int | None
    ) -> KernelModel:
        """`value_types` has the types of the group's inputs, and then of its members' results."""
        group, kernel, result = step.group, step.group.members[-1].kernel, value_types[-1]
        in_numpy = features.of_members(group, value_types, self._forms(group), self.constant_bytes)
        announced_ns, declined = sum(member.reference_ns for member in in_numpy), None
        if step.region is not None and announced_ns >= step.min_work_ns:
            native = self._lower_kernel(step.region, group, value_types)
            if isinstance(native, RegionModel):
                return KernelModel([native.features.by_origin[0]], announced_ns, is_native=True)
            declined = native
        model = KernelModel(in_numpy, announced_ns, declined=declined)
        if run is not None and _copies_if_strided(kernel) and isinstance(result, TensorType):
            return attrs.evolve(model, features=[*in_numpy, features.relayout(result, run)])
        if spare is not None:
            if len(in_numpy) == 1 and not features.is_elementwise(kernel):
                # It changes a part of that operand, and copies none.
                model = attrs.evolve(model, features=[features.without_copy(in_numpy[0])])
            return attrs.evolve(model, overwrites=group.members[0].operands[spare])
        # Indexing with slices alone, for one, has no work to do.
        is_view = _is_view(kernel, value_types) or (kernel.aliases and not announced_ns)
        return attrs.evolve(model, is_view=is_view)

    def _lower_kernel(
        self, region: NativeRegion, group: FusionGroup, value_types: Sequence[Type]
    ) -> RegionModel | str:
        type_of = dict(zip(group.inputs, value_types, strict=False))
        operand_types = [type_of[value] for value in group.variable_inputs]
        if not all(map(abstract_values.is_fixed, operand_types)):
            return "the shapes of its operands are not known before it runs"
        return self._lower(region, list(map(dense_layout, operand_types)), {}, workers=1)


def _is_small(type: Type) -> bool:
    return (
        abstract_values.is_fixed(type) and abstract_values.size_of(type) <= types.MAX_KNOWN_VALUES
    )


def _declared_result(op: Op, inferred: object, operands: object) -> AbstractValue:
    return AbstractValue(abstract_values.guess_type(op.results[0].type, (), {}))


def _copies_if_strided(kernel: Kernel) -> bool:
    """A reshape to a shape that it is given. Adding or dropping an axis of 1 never copies."""
    return kernel.kind is KernelKind.VIEW and kernel.reshapes and kernel.size_attribute is not None


def _is_view(kernel: Kernel, value_types: Sequence[Type]) -> bool:
    """A cast to the same type is one, but not a matmul or a gather that happens to keep it."""
    others_are_small = all(
        abstract_values.size_of(type) <= types.MAX_KNOWN_VALUES for type in value_types[1:-1]
    )
    keeps_type = value_types[0] == value_types[-1] and others_are_small
    return kernel.aliases and (kernel.work is free or keeps_type)
