"""`Scope`: the abstract interpreter's state for one call of one function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.placements import PlacedOp
from mlrt.costmodel.simulator import Future
from mlrt.ir.graph import Op, Value
from mlrt.plan.execution_plan import Body, FunctionPlan
from mlrt_ops.core import types


class Scope:
    """The live values of one call of a function, and the sizes of its named dimensions.

    A value is an `AbstractValue`, or a simulated `Future` for a future, a promise or a stream.
    """

    def __init__(self, plan: FunctionPlan, body: Body) -> None:
        self.plan, self.body, self.function = plan, body, plan.function.name
        self.values: dict[Value, Any] = {}
        self.sizes: dict[str, int] = {}
        self.loops: list[Future] = []  # The `async_while` loops to join before returning.
        self.decline_reason: str | None = None  # Why the innermost enclosing region is not native.
        self.placed: PlacedOp | None = None  # The record for `explain` of the op that is running.

    def read(self, value: Value) -> Any:
        if value.constant is None:
            return self.values[value]
        return AbstractValue(value.type, value.constant)

    def write(self, targets: Sequence[Value], results: Sequence[Any]) -> None:
        """Assign `results` to `targets`, and learn the sizes that the targets' types name."""
        for value, result in zip(targets, results, strict=True):
            self.values[value] = result
            is_abstract = isinstance(result, AbstractValue)
            actual_shape: Sequence[Any] = types.shape_of(result.type) if is_abstract else ()
            for dim, size in zip(types.shape_of(value.type), actual_shape, strict=False):
                if not isinstance(dim, int) and dim.name is not None:
                    self.sizes.setdefault(dim.name, size)

    def release(self, released: Sequence[Value]) -> None:
        for value in released:
            self.values.pop(value, None)

    def source_position(self, op: Op) -> int:
        """Return the op's position in its function as written, before it was split into streams."""
        return op.origin or self.body.positions[op]
