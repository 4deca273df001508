"""The errors for ops that cannot be differentiated."""

from __future__ import annotations

from collections.abc import Iterable

from mlrt.autodiff.dependency_nodes import Node, WrittenState
from mlrt.errors import TraceError, escape_controls
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op
from mlrt_ops.core import types

NO_CUSTOM_RULE = "none is defined; give it one with @mlrt.kernel(..., gradient=...)"


def no_gradient_error(op: Op, reason: str) -> TraceError:
    """Return the error which says, at the op's location, why `op` has no gradient."""
    return TraceError(
        escape_controls(
            f"{op.location}: {op.name} has no gradient: {reason}\n"
            "To treat its result as a constant, pass that through mlrt.stop_gradient."
        )
    )


def check_no_flow_through_state(op: Op, active_inputs: Iterable[Node]) -> None:
    """Raise if `op`'s result depends on a differentiated input through a variable or a queue.

    `op` is a control op other than a call or a loop.
    """
    # The variables, and the names of the queues, that the dependency passes through.
    containers = [node.location for node in active_inputs if isinstance(node, WrittenState)]
    if op.definition is control.UPDATE_VARIABLE:
        containers.append(op.attributes["variable"])
    if containers:
        container = containers[0]
        name = str(container) if isinstance(container, Cell) else f"queue {types.quote(container)}"
        raise no_gradient_error(
            op, f"{name} has been written to, and gradients do not flow through state"
        )
