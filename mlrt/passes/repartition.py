"""Splits a compiled module into streams again, from costs that were measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

from mlrt.ir.graph import Module, Op
from mlrt.passes.nominal_costs import estimate_costs
from mlrt.passes.rejoin import unsplit
from mlrt.passes.streams import split_into_streams
from mlrt_ops.core import dims
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType
from mlrt_ops.core.work import DISPATCH_NS

_WRONG = 2  # An estimate is overruled for good only if it is this many times too small.


def repartition(module: Module, measure: Callable[[Module], Mapping[Op, int]]) -> Module:
    """`measure` gets the module unsplit, and gives the nanoseconds of ops or their groups."""
    whole = unsplit(module)
    measured = measure(whole)
    estimate_costs(whole)
    costs: dict[Op, int] = {}
    for function in whole.functions.values():
        members = Counter(op.group for op in function.ops if op.group)
        for op in function.ops:
            if op in measured and isinstance(op.definition, Kernel):
                costs[op] = max(DISPATCH_NS, measured[op] // members.get(op.group, 1))
                op.fixed_cost = op.fixed_cost or _holds_always(op, op.definition, costs[op])
    estimate_costs(whole, costs)
    return split_into_streams(whole)


def _holds_always(op: Op, kernel: Kernel, cost: int) -> bool:
    """A built-in kernel's cost otherwise follows each call's shapes, as it should."""
    static = all(
        isinstance(value.type, TensorType) and dims.static_size(value.type.shape) is not None
        for value in (*op.operands, *op.results)
    )
    return not kernel.builtin or (static and not op.group and cost > _WRONG * op.cost + 50_000)
