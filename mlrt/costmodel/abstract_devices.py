"""The abstract interpreter's rules for launches and transfers.

No calibration covers a device, so these take no time unless the scenario gives them one. A region
is traced to learn its outputs' shapes, which compiles nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt import formatting
from mlrt.costmodel.abstract_values import UNKNOWN, AbstractValue, is_fixed
from mlrt.costmodel.placements import Backend, Placement
from mlrt.costmodel.scope import Scope
from mlrt.costmodel.simulator import Frame
from mlrt.errors import InputError, KernelError
from mlrt.ir import device_ops
from mlrt.ir.device_ops import DeviceRegion
from mlrt.ir.graph import Op
from mlrt_ops.core.device_tensor import HOST

NOTE = (
    "The speed of a device is not known, so its launches and transfers count as taking no time, "
    "and its memory is left out. `profile` measures them, and `times` takes the results."
)


@attrs.frozen
class OnDevice:
    """The `memory` of an abstract value that is on a device."""

    name: str


def device_of(value: AbstractValue) -> str:
    return value.memory.name if isinstance(value.memory, OnDevice) else HOST


def describe_transfer(values: Sequence[AbstractValue], target: str) -> str | None:
    """Return what bringing `values` to `target` moves, or None if they are all there."""
    if not (moved := [value for value in values if device_of(value) != target]):
        return None
    sources = " and ".join(dict.fromkeys(map(device_of, moved)))
    size = formatting.size(sum(value.nbytes for value in moved))
    return f"it moves {size} from {sources} to {target}"


def run(interpreter: Any, op: Op, operands: Sequence[AbstractValue], scope: Scope) -> Frame:
    """Simulate one of `device_ops` for an `AbstractInterpreter`, and return its results."""
    function = scope.plan.source.name
    if op.definition is device_ops.LAUNCH:
        region = op.attributes["region"]
        results, needs_device = _launch(interpreter, op, region, operands, scope)
        placement = Placement(function, Backend.XLA, None, region) if needs_device else None
    else:
        target = op.attributes.get("device", HOST)
        memory = None if target == HOST else OnDevice(target)
        results = [
            x if device_of(x) == target else attrs.evolve(x, memory=memory) for x in operands
        ]
        is_weight = all(value.constant is not None for value in op.operands)  # It moves only once.
        reason = None if is_weight else describe_transfer(operands, target)
        placement = Placement(function, Backend.TRANSFER, reason, op) if reason else None
    if placement is not None:
        order = (scope.source_position(op),)
        placed = interpreter.placements.add(placement, op, interpreter.op_ids[op], order)
        overhead_ns = interpreter.overheads.async_kernel * (op.definition is device_ops.LAUNCH)
        start = yield from interpreter.wait_outside(placed, overhead_ns, scope.function)
        interpreter.log(op, start, result=None)
    return results


def _launch(
    interpreter: Any, op: Op, region: DeviceRegion, inputs: Sequence[AbstractValue], scope: Scope
) -> tuple[list[AbstractValue], bool]:
    """Return a region's outputs, and whether it has any work for its device."""
    memory = OnDevice(region.device)
    code = _specialize(interpreter, op, region, inputs)
    if code is None:
        guesses = (
            interpreter.guess(op, x.type, inputs, scope, i) for i, x in enumerate(op.results)
        )
        return [attrs.evolve(guess, memory=memory) for guess in guesses], True
    interpreter.device_work_ns += code.work_ps / 1000 * interpreter.simulation.stream.scale
    outputs = [
        AbstractValue(type, memory=memory) if x.constant is None else AbstractValue.of(x.constant)
        for x, type in zip(code.outputs, code.output_types, strict=True)
    ]
    return outputs, code.needs_device


def _specialize(
    interpreter: Any, op: Op, region: DeviceRegion, inputs: Sequence[AbstractValue]
) -> Any:
    """Return the region's `Specialization`, or None if the sizes that were assumed do not fit."""
    from mlrt.execution.device_runner import runner_of  # It imports JAX.

    if not all(is_fixed(value.type) for value in inputs):
        return None
    operands: list[Any] = [value.type for value in inputs]
    for position in region.static_inputs:
        operands[position] = inputs[position].data
        if operands[position] is UNKNOWN:
            interpreter.assume(op, "gets sizes that only a run can tell", "input")
            type: Any = inputs[position].type
            operands[position] = np.ones(type.shape, type.dtype)
    runner = runner_of(region)
    try:
        operands = list(runner.with_variables(operands))
        return runner.warm_up(operands) if interpreter.compiles else runner.trace(operands)
    except KernelError as error:
        if interpreter.has_guessed:
            return None
        raise InputError(f"with these shapes, {error}") from None
