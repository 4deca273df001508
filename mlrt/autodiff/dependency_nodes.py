"""The nodes of the dependency graph: IR values, variables, and state that has been written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from mlrt.ir.cells import Cell
from mlrt.ir.graph import Value
from mlrt_ops.core import types
from mlrt_ops.core.types import FUTURE, TENSOR, Type, is_inexact


@attrs.frozen
class WrittenState:
    """The node for the values that have been stored in a variable or a queue.

    Derivatives do not flow through state. This node is tracked only so that such a flow can be
    reported as an error.
    """

    location: Cell | str  # The variable, or the name of the queue.


# A node of the dependency graph. All reads of a variable share one node, its cell. A promise and
# its future share one node, the future.
Node: TypeAlias = Value | Cell | WrittenState
# An input or output of a function, in terms that the caller and the callee share. An int is the
# position of a parameter, or a position in `call_like_ops.output_values`.
Endpoint: TypeAlias = int | Cell | WrittenState
# For each output of a function, the inputs that the output depends on.
Summary: TypeAlias = dict[Endpoint, set[Endpoint]]


def node_at(endpoint: Endpoint, values: Sequence[Value]) -> Node:
    """Look a positional endpoint up in `values`. A state endpoint is already a node."""
    return values[endpoint] if isinstance(endpoint, int) else endpoint


def may_hold_floats(value: Value) -> bool:
    """Whether `value` is inexact, or has a type that does not rule that out."""
    return is_inexact(value.type) or types.innermost_type(value.type) in (TENSOR, FUTURE)


def cotangent_type(node: Node) -> Type:
    """The type of a parameter that takes the node's cotangent. A future's cotangent is a tensor."""
    assert not isinstance(node, WrittenState)
    return types.forget_values(node.type) if types.is_data(node.type) else TENSOR
