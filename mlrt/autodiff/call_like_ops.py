"""A uniform view of calls, branches and loops: their callees, inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.autodiff.dependency_nodes import Endpoint, Node, Summary, WrittenState
from mlrt.autodiff.no_gradient import no_gradient_error
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.types import PROMISE

LOOPS = (control.WHILE, control.MAP_FN)
CALLS = (control.CALL, control.COND, control.CASE, control.TRY, control.ASYNC)
# The first operand of these is a condition or a branch index, which the callee does not take.
_HAS_SELECTOR = (control.COND, control.CASE, control.WHILE)


def future_of(promise: Value) -> Value:
    """Return the future that was allocated with `promise`.

    A promise that is a parameter has no future in its function, so it is returned itself.
    """
    if promise.op is None:
        return promise
    allocated = promise.op.results  # All the promises, and then all the futures.
    return allocated[allocated.index(promise) + len(allocated) // 2]


def call_arguments(op: Op) -> Sequence[Value]:
    """Return the operands that match the callee's parameters, by position.

    A map's trip count is at the position of its body's index parameter.
    """
    return op.operands[1:] if op.definition in _HAS_SELECTOR else op.operands[:]


def output_values(results: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a function or a call: its results, then the futures of its promise inputs."""
    return [*results, *(future_of(value) for value in inputs if value.type == PROMISE)]


def call_outputs(op: Op) -> list[Value]:
    """The values that match the callee's `output_values`. A stream's handle is not among them."""
    results = () if op.definition is control.ASYNC else op.results
    return output_values(results, call_arguments(op))


def callee_names(op: Op) -> list[str]:
    """The op's callees in its definition's order, which `op.attributes` need not follow."""
    names: list[str] = []
    for attribute in op.definition.attributes:
        setting = op.attributes.get(attribute)
        items = setting if isinstance(setting, tuple) else (setting,)
        names += [item.name for item in items if isinstance(item, FunctionRef)]
    return names


def callee_attributes(definition: Any, callees: Sequence[FunctionRef]) -> dict[str, Any]:
    """The attributes that make a control op call `callees`, given in `callee_names` order."""
    if definition is control.CASE:
        return {"branches": tuple(callees)}
    return dict(zip(definition.attributes, callees, strict=False))


def input_endpoints(op: Op, nodes: set[Node]) -> list[Endpoint]:
    """The endpoints of those inputs of a call that are in `nodes`.

    Arguments come first and then variables, both in a fixed order so that traces are repeatable.
    """
    cells = sorted((node for node in nodes if isinstance(node, Cell)), key=lambda cell: cell.serial)
    positions = [index for index, value in enumerate(call_arguments(op)) if value in nodes]
    return [*positions, *cells, *(node for node in nodes if isinstance(node, WrittenState))]


def active_loop_inputs(op: Op, summary: Summary, active_inputs: set[Node]) -> list[Endpoint]:
    """The inputs of a loop's body that are active at the start of at least one trip."""
    first_trip = input_endpoints(op, active_inputs)
    later_trips = [
        output for output, inputs in summary.items() if not inputs.isdisjoint(first_trip)
    ]
    if op.definition is control.MAP_FN:  # A map's results do not feed its next trip.
        later_trips = [output for output in later_trips if not isinstance(output, int)]
    return list(dict.fromkeys([*first_trip, *later_trips]))


def check_loop_takes_no_promise(op: Op) -> None:
    if any(value.type == PROMISE for value in call_arguments(op)):
        raise no_gradient_error(op, "it carries a promise")
