"""Simulates one run of a native region of several kernels: its time, memory and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mlrt.costmodel.abstract_values import AbstractValue, Buffer
from mlrt.costmodel.accounting import Accounts
from mlrt.costmodel.features import CostFeatures
from mlrt.costmodel.masked_regions import Skipping
from mlrt.costmodel.placements import Backend, Placement
from mlrt.costmodel.scope import Scope
from mlrt.costmodel.scripts import BeginPass, End
from mlrt.costmodel.simulator import Busy, Frame
from mlrt.costmodel.step_features import RegionModel, type_of_view
from mlrt.eventlog.recording import FunctionEntered
from mlrt.ir.graph import Op
from mlrt.plan.borrowed_outputs import Borrowed
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core.symbolic import actual
from mlrt_ops.core.types import TensorType
from mlrt_ops.kernels.elementwise import ADD
from mlrt_ops.lowering.views import View

_BYTE = np.dtype(np.uint8)


def run_native_region(
    accounts: Accounts,
    region: NativeRegion,
    model: RegionModel,
    inputs: Sequence[AbstractValue],
    scope: Scope,
    repeats: int,
    skipping: Skipping | None = None,
) -> Frame:
    """Simulate a region that has accepted `inputs`, and return its outputs.

    The model of a conditional loop describes one trip, and `repeats` is then their number.
    """
    simulation = accounts.simulation
    scale = simulation.stream.scale * repeats
    accounts.placements.native_runs[region] += 1
    accounts.placements.input_types[region] = [value.type for value in inputs]
    for function, runs in model.lowered.function_runs.items():
        simulation.log(FunctionEntered(function))
        accounts.by_function[function]["runs"] += round(actual(runs) * scale)
    if not accounts.sharers:
        yield model.features.ns * repeats  # Announces the work to the scheduler.
    plans = skipping.groups if skipping else [model]
    # The temporaries stay alive until this frame returns, and the outputs for longer.
    temporary_bytes = max(plan.temporary_bytes for plan in plans)
    temporaries = AbstractValue(TensorType(_BYTE, (temporary_bytes,)), memory=Buffer())
    accounts.log_allocation(temporaries)
    outputs = [
        _abstract_output(accounts, output, inputs, repeats if value in region.extended_lists else 1)
        for value, output in zip(region.outputs, model.lowered.outputs, strict=True)
    ]
    if skipping:
        price = accounts.machine.price(CostFeatures(ADD.name))
        yield Busy(skipping.numpy_calls * (price.warm_ns + price.cold_ns) / 2)
    for plan in plans:
        launching, outside = accounts.launch(region, skipping.body if skipping else region, plan)
        yield launching
        if accounts.sharers:
            simulation.note(BeginPass(accounts.sharers[-1], plan, outside))
            yield plan.features.ns * repeats  # It needs no worker to queue, but only to run alone.
        if repeats:
            originals = skipping.originals if skipping else {}
            yield from _run_kernels(accounts, region, plan, scope, scale, outside, originals)
        if accounts.sharers:
            simulation.note(End())
    return outputs


def _abstract_output(
    accounts: Accounts, output: View | Borrowed, inputs: Sequence[AbstractValue], repeats: int
) -> AbstractValue:
    """Return an output with a new buffer, or with the memory of the input that it borrows."""
    if isinstance(output, View):
        if repeats != 1:
            output = View.new(output.dtype, (output.shape[0] * repeats, *output.shape[1:]))
        value = AbstractValue(type_of_view(output), memory=Buffer())
        accounts.log_allocation(value)
        return value
    position, view, _ = output
    if view is None:
        assert position is not None
        return inputs[position]
    if position is None:
        return AbstractValue.of(actual(view.value))
    is_variable = position >= len(inputs)
    memory = None if is_variable else [inputs[position].memory]
    return AbstractValue(type_of_view(view), memory=memory)


def _run_kernels(
    accounts: Accounts,
    region: NativeRegion,
    model: RegionModel,
    scope: Scope,
    scale: float,
    outside: int,
    originals: Mapping[Op, Op],
) -> Frame:
    """Spend the time of each of the region's kernels, and record where it ran for `explain`."""
    stream = accounts.simulation.stream
    outer_scale, function = stream.scale, scope.plan.source.name
    callbacks = model.lowered.commands.host_callbacks
    callback_reasons = {callback.origin: callback.reason for callback in callbacks}
    position = -1 if region.first_op is None else scope.source_position(region.first_op)
    for origin, (lowered_op, runs) in enumerate(model.lowered.origins):
        op = originals.get(lowered_op, lowered_op)
        if (op_id := accounts.op_ids.get(op)) is None or op_id.kind != "computes":
            continue
        features = model.features_of(origin)
        busy = accounts.price(op, features, outside)
        if origin in callback_reasons:
            placement = Placement(function, Backend.NUMPY, callback_reasons[origin])
        else:
            placement = Placement(function, Backend.NATIVE, reason=None, native=region)
        placed = accounts.placements.add(placement, op, op_id, (position, origin))
        stream.scale = scale * actual(runs)
        start = yield from accounts.compute(placed, busy, scope.function, features)
        stream.scale = outer_scale
        accounts.log(op, start, result=None)
