"""Cuts the body of one function into steps: native regions, runs of kernels, and other ops."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from mlrt.bytecode.registers import Bytecode
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.plan import fusion_groups, thresholds
from mlrt.plan.boundaries import Boundaries, Boundary
from mlrt.plan.buffer_reuse import spare_operands
from mlrt.plan.clustering import Block
from mlrt.plan.data_dependence import DataDependence, Dependence
from mlrt.plan.execution_plan import (
    Body,
    CountGuard,
    KernelRun,
    KernelStep,
    OpStep,
    RegionAttempt,
    RegionStep,
    SizeBinding,
    Step,
    WorkGuard,
)
from mlrt.plan.fusion_groups import FusionGroup, Item
from mlrt.plan.kernel_choices import KernelChoices
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import UNKNOWN, Dim


def region_attempt(
    region: NativeRegion, work_ps: Dim, dependence: DataDependence
) -> RegionAttempt | None:
    """Return the region with its guard, or None if its declared shapes make it too small."""
    min_work_ns = thresholds.min_region_work_ns(region.op_count, region.layer_count)
    if isinstance(work_ps, int) and work_ps // 1000 < min_work_ns:
        return None
    counts = [position for position, x in enumerate(region.inputs) if dependence.is_count(x)]
    min_trips = thresholds.MIN_COUNTED_LOOP_OPS // region.op_count
    if counts and min_trips and all(_is_single(region.inputs[position]) for position in counts):
        return RegionAttempt(region, CountGuard(counts, min_trips))
    bound_sizes = _BoundSizes([work_ps])
    bindings = bound_sizes.bind(region.inputs)
    if min_work_ns <= 0 or isinstance(work_ps, int) or not bound_sizes.covers(work_ps):
        return RegionAttempt(region, guard=None)
    sizes = {size.symbol: (region.inputs.index(size.value), size.axis) for size in bindings}
    return RegionAttempt(region, WorkGuard(sizes, work_ps, min_work_ns))


class _BoundSizes:
    """Tracks which named sizes generated code has read, of those that `works` depend on."""

    def __init__(self, works: Iterable[Dim]) -> None:
        self._wanted = {name for work in works for name in fusion_groups.symbols_of(work) or ()}
        self.bound: set[str] = set()

    def bind(self, values: Sequence[Value]) -> Sequence[SizeBinding]:
        """Return bindings for the needed sizes that first appear in the shapes of `values`."""
        if len(self.bound) == len(self._wanted):
            return ()
        bindings = []
        for value in values:
            for axis, dim in enumerate(types.shape_of(value.type)):
                name = None if isinstance(dim, int) else dim.name
                if name in self._wanted and name not in self.bound:
                    self.bound.add(name)
                    bindings.append(SizeBinding(name, value, axis))
        return bindings

    def covers(self, work: Dim) -> bool:
        """Whether `work` can be computed from the sizes that are bound so far."""
        names = fusion_groups.symbols_of(work)
        return names is not None and names <= self.bound


@attrs.frozen(eq=False)
class Clusters:
    """The clusters of one function as it was written.

    Attributes:
        blocks: The result of `clustering.form_blocks`; empty if the function gets no clusters.
        reason: Why it gets no clusters. None if it has some, or is tried as one region instead.
    """

    function: Function
    boundaries: Boundaries
    blocks: Sequence[Block] = ()
    reason: str | None = None

    @functools.cached_property
    def cluster_of(self) -> dict[Op, Block]:
        return {op: block for block in self.blocks if block.is_cluster for op in block.ops}


class StepCutter:
    """Makes the `Body` of one function of bytecode."""

    def __init__(self, code: ModuleCode, choices: KernelChoices, clusters: Clusters) -> None:
        self._code, self._choices = code, choices
        self._clusters, self._boundaries = clusters, clusters.boundaries

    def cut(self, bytecode: Bytecode, items: Sequence[Item], owned: Sequence[int]) -> Body:
        """Return the steps for `items`. `owned` lists the parameters that they may overwrite."""
        self._sizes = _BoundSizes(item.work_ps for item in items if isinstance(item, FusionGroup))
        param_sizes = self._sizes.bind(bytecode.function.params)
        cluster_of = self._clusters.cluster_of
        if self._code.has_memory_budget:  # A region would hold its inputs past their last uses.
            steps = self._plain_steps(items)
        else:
            steps = self._cut(
                items, lambda i: cluster_of.get(_first_op(i)), self._cut_at_weak_boundaries
            )
        return Body(
            bytecode,
            param_sizes,
            steps,
            spare_operands(bytecode.function, owned, self._code.appends.ops),
        )

    def _cut(
        self,
        items: Sequence[Item],
        region_key: Callable[[Item], object],
        cut_fallback: Callable[[Sequence[Item]], list[Step]],
    ) -> list[Step]:
        """Make a region of each run of items with one truthy key, and plain steps of the rest."""
        steps: list[Step] = []
        for key, run in itertools.groupby(items, region_key):
            span = list(run)
            is_region = key and len(span) > 1
            steps += self._region(span, cut_fallback) if is_region else self._plain_steps(span)
        return steps

    def _cut_at_weak_boundaries(self, items: Sequence[Item]) -> list[Step]:
        """Return a cluster's fallback: smaller regions between its weak boundaries, if any."""
        if not any(map(self._boundary, items)):
            return self._plain_steps(items)
        return self._cut(items, lambda item: self._boundary(item) is None, self._plain_steps)

    def _boundary(self, item: Item) -> Boundary | None:
        ops = (instruction.op for instruction in fusion_groups.instructions_of([item]))
        return next(filter(None, map(self._boundaries.by_op.get, ops)), None)

    def _region(
        self, items: Sequence[Item], cut_fallback: Callable[[Sequence[Item]], list[Step]]
    ) -> list[Step]:
        """Return one `RegionStep` for all `items` if they qualify, and otherwise smaller steps."""
        instructions = fusion_groups.instructions_of(items)
        ops = [instruction.op for instruction in instructions]
        released = {value for instruction in instructions for value in instruction.released}
        inputs = _inputs_of(ops)
        outputs = [value for op in ops for value in op.results if value not in released]
        has_effect = outputs or any(op.definition in control.WRITES for op in ops)
        dead_inputs, ports = [value for value in inputs if value in released], [*inputs, *outputs]
        if len(ops) == 1:  # A lone loop may extend lists: see `NativeRegion.extended_lists`.
            inputs, ports = _without_lists(inputs), _without_lists(ports)
        if not has_effect or not all(types.is_tensor(value.type) for value in ports):
            return cut_fallback(items)
        dependence = self._boundaries.dependence
        shape_derived = _shape_derived_positions(inputs, dependence)
        # Parameters are not freeable: the function's caller keeps them alive in any case.
        freeable = [
            position
            for position, value in enumerate(inputs)
            if value in released and value.op is not None
        ]
        region = NativeRegion.of_ops(
            self._code, ops, inputs, outputs, shape_derived, freeable, self._clusters.function
        )
        attempt = region_attempt(region, fusion_groups.total_work_ps(items), dependence)
        if attempt is None:
            return self._plain_steps(items) if len(items) > 1 else cut_fallback(items)
        bound_before = set(self._sizes.bound)
        fallback = cut_fallback(items)
        self._sizes.bound = bound_before  # Native code binds none of the sizes inside.
        return [RegionStep(attempt, fallback, dead_inputs, self._sizes.bind(outputs))]

    def _plain_steps(self, items: Sequence[Item]) -> list[Step]:
        """Return `items` as runs of kernels and single ops, of which only loops are regions."""
        steps: list[Step] = []
        start = 0
        while start < len(items):
            item = items[start]
            if isinstance(item, FusionGroup):
                groups, work_ps = self._next_run(items[start : start + thresholds.MAX_RUN_KERNELS])
                kernels = list(map(self._kernel_step, groups or [item]))
                steps.append(KernelRun(kernels, work_ps if groups else None))
                start += len(kernels)
            else:
                steps += (
                    self._region([item], self._op_steps)
                    if self._may_be_region(item.op)
                    else self._op_steps([item])
                )
                start += 1
        return steps

    def _may_be_region(self, op: Op) -> bool:
        has_regions = self._clusters.reason is None and not self._code.has_memory_budget
        return has_regions and op in self._boundaries.loops

    def _op_steps(self, items: Sequence[Any]) -> list[Step]:
        return [OpStep(x, self._reason(x), self._sizes.bind(x.op.results)) for x in items]

    def _next_run(self, items: Sequence[Item]) -> tuple[list[FusionGroup], Dim]:
        """Return the leading groups whose work follows from the bound sizes, and their total."""
        groups: list[FusionGroup] = []
        work_ps: Dim = 0
        kernel_count = 0
        for item in items:
            if not isinstance(item, FusionGroup) or not self._sizes.covers(item.work_ps):
                break
            if (
                kernel_count >= thresholds.MAX_RUN_KERNELS
                or (more := work_ps + item.announced_ps) is UNKNOWN
            ):
                break
            groups.append(item)
            work_ps, kernel_count = more, kernel_count + len(item.members)
        return groups, work_ps

    def _kernel_step(self, group: FusionGroup) -> KernelStep:
        is_used = group.result not in group.instructions[-1].released
        sizes = self._sizes.bind([group.result]) if is_used else ()
        # Under a memory budget, a cluster's kernels run natively one by one, whatever their size,
        # so that they round as they did in the program that was fitted.
        as_in_cluster = (
            self._code.has_memory_budget
            and group.first_op in self._clusters.cluster_of
            and self._boundaries.dependence.of_value(group.result) is not Dependence.SHAPES
        )
        region, tuned, min_work_ns = self._choices.for_group(group, as_in_cluster)
        return KernelStep(group, region, tuned, min_work_ns, self._reason(group), sizes)

    def _reason(self, item: Item) -> str | None:
        """Return why `item` is in no larger native region, if the planner can tell."""
        boundary = self._boundary(item)
        return (boundary and boundary.reason) or self._clusters.reason


def _without_lists(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if not isinstance(value.type, types.ListType)]


def _is_single(value: Value) -> bool:
    return dims.static_size(types.shape_of(value.type)) == 1


def _shape_derived_positions(inputs: Sequence[Value], dependence: DataDependence) -> list[int]:
    return [
        position
        for position, value in enumerate(inputs)
        if dependence.of_value(value) is Dependence.SHAPES and _may_hold_sizes(value)
    ]


def _may_hold_sizes(value: Value) -> bool:
    """Whether `value` is short whatever the shapes, unlike a range as long as some axis."""
    return types.has_few_elements(dims.static_size(types.shape_of(value.type)))


def _first_op(item: Item) -> Op:
    return item.first_op if isinstance(item, FusionGroup) else item.op


def _inputs_of(ops: Sequence[Op]) -> list[Value]:
    """Return the distinct non-constant values that `ops` use but do not define."""
    inside = set(ops)
    operands = dict.fromkeys(value for op in ops for value in op.operands)
    return [value for value in operands if value.op not in inside and value.constant is None]
