"""Finds which positions a call would skip, by asking `mlrt.plan.masks` as a real call does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from mlrt.costmodel.abstract_values import UNKNOWN, AbstractValue
from mlrt.costmodel.step_features import PlanModel, RegionModel, dense_layout
from mlrt.ir.graph import Op
from mlrt.plan import thresholds
from mlrt.plan.masks.analysis import MaskPlan, analyse
from mlrt.plan.masks.body import POSITIONS, ROWS
from mlrt.plan.masks.flat_code import CannotSkip, concrete, holds_vectors, tie_sizes
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core.types import TensorType

# About how many NumPy calls it takes to choose the groups, and to move one tensor of one group.
_SELECTION_CALLS, _CALLS_PER_SLICE = 40, 8


@attrs.frozen
class Skipping:
    """How a region runs on just the positions that its masks leave open."""

    body: NativeRegion
    groups: Sequence[RegionModel]  # A run of `body` for each group of rows.
    originals: Mapping[Op, Op]  # The program's op that each op of `body` stands for.
    numpy_calls: int  # In the prelude, and around the groups.


@attrs.frozen
class UnknownMasks:
    """The outcome for a region that could skip positions, if these inputs' elements were known."""

    positions: Sequence[int]


def find_skipping(
    model: PlanModel,
    region: NativeRegion,
    whole: RegionModel,
    inputs: Sequence[AbstractValue],
    shares: bool,
) -> Skipping | UnknownMasks | None:
    """Return how `region` skips positions of `inputs`, or None if it runs as `whole`."""
    is_long = whole.features.ns >= thresholds.BLOCKING_BUDGET_NS
    if not (is_long and region.may_have_mask and any(map(_may_mask, inputs))):
        return None
    arrays = [value.data_or_placeholder() for value in inputs]
    pattern, sizes = tie_sizes(region.inputs, [(x.dtype, x.shape) for x in arrays])
    if (region, pattern) not in model.mask_analyses:
        model.mask_analyses[region, pattern] = analyse(region, pattern)
    if not isinstance(plan := model.mask_analyses[region, pattern], MaskPlan):
        return None
    try:
        if unknown := [at for at in plan.mask_inputs if inputs[at].data is UNKNOWN]:
            plan.check_ordinary_call(sizes)
            return UnknownMasks(unknown)
        return _run_groups(model, plan, arrays, sizes, whole.features.workers, shares)
    except CannotSkip:
        return None


def _run_groups(
    model: PlanModel,
    plan: MaskPlan,
    arrays: Sequence[Any],
    sizes: Mapping[str, int],
    workers: int,
    shares: bool,
) -> Skipping | None:
    body, groups = plan.body, []
    for rows, positions in plan.select(arrays, sizes).groups:
        group = {**sizes, ROWS: len(rows), POSITIONS: positions.shape[1]}
        layouts = [
            dense_layout(TensorType(x.dtype, tuple(concrete(x.group_shape, group))))
            for _, x in body.inputs
        ]
        if isinstance(lowered := model.lower(body.region, layouts, {}, workers, shares), str):
            return None
        groups.append(lowered)
    prelude_calls = sum(
        op.results[0].constant is None and not plan.code.is_body(op.results[0])
        for op in plan.code.ops
    )
    slices = len(groups) * (len(body.inputs) + len(body.outputs))
    calls = _SELECTION_CALLS + prelude_calls + slices * _CALLS_PER_SLICE
    return Skipping(body.region, groups, body.originals, calls)


def _may_mask(value: AbstractValue) -> bool:
    """Whether the input could exclude some positions. This spares most calls the analysis."""
    array = value.data_or_placeholder()
    if array.size <= 1 or holds_vectors(array.dtype, array.shape):
        return False
    return value.data is UNKNOWN or bool((array != array.flat[0]).any())
