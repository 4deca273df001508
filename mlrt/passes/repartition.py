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

# A measurement permanently replaces a built-in kernel's estimate only if it is this many times
# larger, and by a margin that timing noise does not explain.
_UNDERESTIMATE_FACTOR = 2
_UNDERESTIMATE_MARGIN_NS = 50_000


def repartition(module: Module, measure: Callable[[Module], Mapping[Op, int]]) -> Module:
    """Return a copy of `module` that is split into streams by measured costs.

    `measure` takes the rejoined module, and returns nanoseconds by op. For a member of a fusion
    group, that is the time of the whole group.
    """
    rejoined = unsplit(module)
    measured = measure(rejoined)
    estimate_costs(rejoined)
    costs: dict[Op, int] = {}
    for function in rejoined.functions.values():
        group_sizes = Counter(op.group for op in function.ops if op.group)
        for op in function.ops:
            if op in measured and isinstance(op.definition, Kernel):
                costs[op] = max(DISPATCH_NS, measured[op] // group_sizes.get(op.group, 1))
                op.fixed_cost = op.fixed_cost or _should_fix_cost(op, op.definition, costs[op])
    estimate_costs(rejoined, costs)
    return split_into_streams(rejoined)


def _should_fix_cost(op: Op, kernel: Kernel, measured_ns: int) -> bool:
    """Whether the measured cost should apply to every call, whatever its shapes.

    A user's kernel has no work rule. A built-in kernel's cost should go on following each call's
    shapes, unless those are static and the estimate was far too low.
    """
    if not kernel.builtin:
        return True
    has_static_shapes = all(
        isinstance(value.type, TensorType) and dims.static_size(value.type.shape) is not None
        for value in (*op.operands, *op.results)
    )
    is_underestimated = measured_ns > _UNDERESTIMATE_FACTOR * op.cost + _UNDERESTIMATE_MARGIN_NS
    return has_static_shapes and not op.group and is_underestimated
