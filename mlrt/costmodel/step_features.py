"""Derives the abstract result and the cost features of each step of an execution plan.

Nothing is priced here: `machine` turns features into times. Nothing is chosen here either. To learn
whether a step is native, this module lowers the plan's own regions, as a real call would.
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
from mlrt.costmodel.native_features import NativeFeatures, PlanFeatures
from mlrt.costmodel.open_results import OpenResults
from mlrt.ir.graph import Op, Value
from mlrt.plan import sharing
from mlrt.plan.execution_plan import (
    Body,
    KernelStep,
    ModulePlan,
    RegionAttempt,
    RegionStep,
    leaf_steps,
)
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.plan.native_region import LoweredRegion, NativeRegion
from mlrt.plan.profitability import TOO_SMALL
from mlrt.plan.shape_families import Layout
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.symbolic import actual
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.core.work import Work, free
from mlrt_ops.cpu import assembler
from mlrt_ops.cpu.allocation import Allocation
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View, dense_strides

Features: TypeAlias = CostFeatures | NativeFeatures
# Makes up an op's result, given its inferred type or the error from its type rule.
Guess: TypeAlias = Callable[[Op, Type | RuleError, Sequence[AbstractValue]], AbstractValue]


@attrs.frozen
class KernelModel:
    """How one fusion group runs for operands of known types, and the features to price it by."""

    features: Sequence[Features]
    work_ns: float  # The work rules' estimate, which the scheduler is told before the group runs.
    native: RegionModel | None = None  # Set if its single-kernel region accepts.
    decline_reason: str | None = None  # Set if its single-kernel region was tried, and declined.
    is_view: bool = False  # Whether the result shares the memory of the inputs.
    overwrites: int | None = None  # The position of the input whose buffer the result reuses.

    @property
    def is_native(self) -> bool:
        return self.native is not None


@attrs.frozen
class RegionModel:
    """A native region that accepts its operands: its commands, and their cost features."""

    lowered: LoweredRegion
    features: PlanFeatures
    temporary_bytes: int  # The region's peak memory, without its outputs.
    kernels: Mapping[int, NativeFeatures]  # By origin, for one run of each that has commands.
    callbacks: Mapping[int, Sequence[CostFeatures]]  # Likewise, for those that run in NumPy.

    def features_of(self, origin: int) -> list[Features]:
        """Return all that one run of a kernel is priced by."""
        native = [self.kernels[origin]] if origin in self.kernels else []
        return [*self.callbacks.get(origin, ()), *native]

    def runs_of(self, origin: int) -> int:
        """Return how often a kernel runs in one run of the plan, or one trip of a lone loop."""
        return actual(self.lowered.origins[origin][1])


def dense_layout(type: Any) -> Layout:
    """Return a tensor type's layout in C order. Abstract values have no real strides."""
    return type.dtype, type.shape, dense_strides(type.shape, type.dtype.itemsize)


class PlanModel:
    """Models the steps of `plan` that the function `root` reaches, caching by operand types.

    If `native_unavailable` is given, every region declines with it as the reason.
    """

    def __init__(self, plan: ModulePlan, root: str, native_unavailable: str | None = None) -> None:
        self.plan, self.root, self._native_unavailable = plan, root, native_unavailable
        self.reachable = functools.cache(lambda name: plan.module.bottom_up([name]))
        self.op_ids = plan.op_ids([root])
        self.open_results = OpenResults(self.op_ids)
        arrays = (v.constant for f in self.reachable(root) for op in f.ops for v in op.results)
        sizes = {
            id(array): dtypes.collapse_broadcast(array).nbytes
            for array in arrays
            if array is not None
        }
        self.constant_bytes = sum(sizes.values())
        # For each member of a group, which of its kernel's measured dispatch times applies.
        self._dispatch_forms = functools.cache(features.forms_of)
        self.mask_analyses: dict[object, Any] = {}  # The cache of `masked_regions`.
        self._regions: dict[object, RegionModel | str] = {}
        self._kernels: dict[object, KernelModel] = {}
        self._inferred: dict[object, Type | RuleError] = {}

    def model_region(
        self,
        attempt: RegionAttempt,
        inputs: Sequence[AbstractValue],
        workers: int,
        shares: bool = False,
    ) -> RegionModel | str:
        """Return how the region would run with these inputs, or its reason for declining.

        `shares` is for a region in a batched function whose calls share their passes.
        """
        if not all(abstract_values.is_fixed(value.type) for value in inputs):
            return "the shapes of its operands are not known before it runs"
        region, placeholders = attempt.region, [value.data_or_placeholder() for value in inputs]
        if attempt.guard is not None and not attempt.guard.holds(placeholders):
            return TOO_SMALL
        operand_types = [value.type for value in inputs]
        operand_types += [types.type_of(cell.value) for cell in region.variables]
        elements = {
            position: np.asarray(array)
            for position, array in region.specialized_elements(placeholders).items()
            if inputs[position].data is not UNKNOWN
        }
        return self.lower(region, list(map(dense_layout, operand_types)), elements, workers, shares)

    def lower(
        self,
        region: NativeRegion,
        layouts: list[Layout],
        elements: dict[int, Any],
        workers: int,
        shares: bool = False,
    ) -> RegionModel | str:
        """Lower `region` and derive its features, or return its reason for declining."""
        key = (region, workers, shares, *layouts, *(array.tobytes() for array in elements.values()))
        if key in self._regions:
            return self._regions[key]
        try:
            lowered = region.lower_for(layouts, elements)
            if shares:
                sharing.prepare_for_sharing(region, lowered.commands)
        except NotNative as declined:
            return self._regions.setdefault(key, declined.reason)
        model = self._native_unavailable or _model_lowered(region, lowered, workers)
        return self._regions.setdefault(key, model)

    def model_kernel(
        self, step: KernelStep, body: Body, inputs: list[AbstractValue], guess: Guess, workers: int
    ) -> tuple[AbstractValue, KernelModel]:
        """Return the abstract result of `step`, and the model of how it is computed."""
        group, values = step.group, list(inputs)
        for member, instruction in zip(group.members, group.instructions, strict=True):
            operands = [values[index] for index in member.operands]
            values.append(self._evaluate(member, instruction.op, operands, guess))
        contiguous_run = inputs[0].contiguous_run if inputs else None
        spare = next(iter(body.spare_operands.get(group.first_op, ())), None)
        # The key has all that the model depends on, so that a network's equal layers share one.
        key = (
            contiguous_run,  # Reshaping a strided view copies it.
            spare,  # An update in place copies nothing.
            group.first_op in self.plan.code.appends.ops,
            workers,
            step.min_work_ns if step.region else None,  # Whether native code is tried.
            self._dispatch_forms(group),
            *((m.kernel, m.operands, *m.attributes.items()) for m in group.members),
            *(types.erase_dim_names(value.type) for value in values),
            *(value.constant is None for value in group.inputs),  # Weights are priced differently.
        )
        if key not in self._kernels:
            value_types = [value.type for value in values]
            self._kernels[key] = self._build_kernel_model(
                step, value_types, contiguous_run, spare, workers
            )
        result, model = values[-1], self._kernels[key]
        if model.is_view and inputs:
            op = group.instructions[-1].op
            contiguous_run = abstract_values.contiguous_run_of_view(op, inputs[0], result.type)
            result = attrs.evolve(result, contiguous_run=contiguous_run)
        return result, model

    def fold_small_values(
        self, step: RegionStep, body: Body, live: Mapping[Value, AbstractValue]
    ) -> dict[Value, AbstractValue]:
        """Constant-fold the small values inside a native region, from the `live` values.

        A lowered region's outputs have unknown elements. The interpreter needs those of counters,
        flags and masks, which may decide what runs later, so it gets them from the region's
        fallback.
        """
        results: dict[Value, AbstractValue] = {}

        def read(value: Value) -> AbstractValue | None:
            if value.constant is not None:
                return AbstractValue(value.type, value.constant)
            return results.get(value) or live.get(value)

        for leaf in leaf_steps(step.fallback):
            if not isinstance(leaf, KernelStep):
                continue
            inputs = list(filter(None, map(read, leaf.group.inputs)))
            may_fold = _is_small(leaf.group.result.type) or all(
                map(abstract_values.may_be_mask, inputs)
            )
            if may_fold and len(inputs) == len(leaf.group.inputs):
                result, _ = self.model_kernel(leaf, body, inputs, _declared_result, workers=1)
                if result.data is not UNKNOWN:
                    results[leaf.group.result] = result
        return results

    def _evaluate(
        self, member: Member, op: Op, operands: Sequence[AbstractValue], guess: Guess
    ) -> AbstractValue:
        """Return a kernel's abstract result, with its elements if they are cheap to compute."""
        inferred = self._infer(member, operands)
        if isinstance(inferred, RuleError):
            return guess(op, inferred, operands)
        elements = abstract_values.evaluate(member, operands, inferred)
        if elements is UNKNOWN:
            return guess(op, inferred, operands)
        # An abstract list holds placeholders, so its length is real but its elements are not.
        reads_list = not all(types.is_tensor(value.type) for value in operands)
        is_length = reads_list and not member.kernel.aliases and np.ndim(elements) == 0
        result = AbstractValue.of(elements)
        return result.without_elements() if reads_list and not is_length else result

    def _infer(self, member: Member, operands: Sequence[AbstractValue]) -> Type | RuleError:
        """Return the kernel's result type, or the error that its type rule raised."""
        operand_types = [value.type for value in operands]
        key = (member.kernel, *member.attributes.items(), *operand_types)
        if key not in self._inferred:
            try:
                (self._inferred[key],) = member.kernel.infer(operand_types, member.attributes)
            except RuleError as error:
                self._inferred[key] = error
        return self._inferred[key]

    def _build_kernel_model(
        self,
        step: KernelStep,
        value_types: list[Type],
        contiguous_run: int | None,
        spare: int | None,
        workers: int,
    ) -> KernelModel:
        """Model a group as native if its region accepts, and otherwise as NumPy calls.

        `value_types` lists the types of the group's inputs, and then of its members' results.
        `contiguous_run` is that of the first input. `spare` is the position of an operand that the
        first kernel may overwrite.
        """
        group, kernel, result = step.group, step.group.members[-1].kernel, value_types[-1]
        in_numpy = features.of_members(
            group, value_types, self._dispatch_forms(group), self.constant_bytes
        )
        work_ns, declined = sum(member.reference_ns for member in in_numpy), None
        if step.region is not None and work_ns >= step.min_work_ns:
            native = self._lower_kernel(step.region, group, value_types, workers)
            if isinstance(native, RegionModel):
                return KernelModel(list(native.kernels.values()), work_ns, native)
            declined = native
        if group.first_op in self.plan.code.appends.ops:
            kept = abstract_values.size_of(value_types[0]) / (abstract_values.size_of(result) or 1)
            in_numpy = [features.appended(in_numpy[0], 1 - kept)]
        model = KernelModel(in_numpy, work_ns, decline_reason=declined)
        if (
            contiguous_run is not None
            and _copies_if_strided(kernel)
            and isinstance(result, TensorType)
        ):
            return attrs.evolve(
                model, features=[*in_numpy, features.relayout(result, contiguous_run)]
            )
        if spare is not None:
            if len(in_numpy) == 1 and not features.is_elementwise(kernel):
                # An update such as `x[i] = y` writes part of its operand, and copies none of it.
                model = attrs.evolve(model, features=[features.without_copy(in_numpy[0])])
            return attrs.evolve(model, overwrites=group.members[0].operands[spare])
        # An aliasing kernel with no work, such as indexing with slices alone, is a view too.
        is_view = _returns_view(kernel, value_types) or (kernel.aliases and not work_ns)
        return attrs.evolve(model, is_view=is_view)

    def _lower_kernel(
        self, region: NativeRegion, group: FusionGroup, value_types: Sequence[Type], workers: int
    ) -> RegionModel | str:
        type_of = dict(zip(group.inputs, value_types, strict=False))
        operand_types = [type_of[value] for value in group.variable_inputs]
        if not all(map(abstract_values.is_fixed, operand_types)):
            return "the shapes of its operands are not known before it runs"
        return self.lower(region, list(map(dense_layout, operand_types)), {}, workers)


def type_of_view(view: View) -> TensorType:
    return TensorType(view.dtype, tuple(map(actual, view.shape)))


def _model_lowered(region: NativeRegion, lowered: LoweredRegion, workers: int) -> RegionModel:
    plan = native_features.plan_features(lowered.commands, workers)
    work = {
        origin: Work(actual(inference.numpy_cost.flops), actual(inference.numpy_cost.bytes))
        for origin, inference in lowered.inferences.items()
    }
    callbacks = {
        callback.origin: features.of_callback(
            lowered.origins[callback.origin][0].name,
            work.get(callback.origin, Work(0, 0)),
            list(map(type_of_view, callback.operands)),
            type_of_view(callback.result),
            actual(callback.ns),
        )
        for callback in lowered.commands.host_callbacks
    }
    temporary_bytes = plan.arena_bytes
    if region.allocation is Allocation.PER_BUFFER:
        temporary_bytes = assembler.temporary_bytes(lowered.commands)
    flops: Any = {origin: amounts.flops for origin, amounts in work.items()}
    return RegionModel(lowered, plan, temporary_bytes, plan.by_origin(flops), callbacks)


def _is_small(type: Type) -> bool:
    return (
        abstract_values.is_fixed(type) and abstract_values.size_of(type) <= types.MAX_KNOWN_VALUES
    )


def _declared_result(op: Op, inferred: object, operands: object) -> AbstractValue:
    """The `Guess` that makes up a result from the op's declared type alone."""
    return AbstractValue(abstract_values.guess_type(op.results[0].type, (), {}))


def _copies_if_strided(kernel: Kernel) -> bool:
    """Whether the kernel is a general reshape. Adding or dropping an axis of 1 never copies."""
    return kernel.kind is KernelKind.VIEW and kernel.reshapes and kernel.size_attribute is not None


def _returns_view(kernel: Kernel, value_types: Sequence[Type]) -> bool:
    """Whether the kernel's result shares its first operand's memory.

    That holds for an aliasing kernel that does no work, and for one that keeps the type, such as a
    cast to the same dtype. A large second operand rules out a gather that keeps it by chance.
    """
    others_are_small = all(
        abstract_values.size_of(type) <= types.MAX_KNOWN_VALUES for type in value_types[1:-1]
    )
    keeps_type = value_types[0] == value_types[-1] and others_are_small
    return kernel.aliases and (kernel.work is free or keeps_type)
