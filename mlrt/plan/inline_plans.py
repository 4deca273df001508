"""Decides which functions can run inline: on the calling thread, without the scheduler.

Such a function never waits, and has no effects until its very end, so it can be abandoned halfway
and started again under the scheduler if it proves too long. So one that writes to variables runs
inline only as a single native region, and no other inline form calls it.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt.plan import fusion_groups, thresholds
from mlrt.plan.boundaries import STRUCTURED_CONTROL
from mlrt.plan.data_dependence import shape_needs_elements
from mlrt.plan.execution_plan import Body, FunctionPlan, InlinePlan, KernelStep, leaf_steps
from mlrt.plan.fusion_groups import FusionGroup
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import Dim

_INLINE_CONTROL = (*STRUCTURED_CONTROL, control.CAST, control.READ_VARIABLE)


def serial_plan(body: Body) -> InlinePlan | None:
    """Return the inline plan for a body without streams, unless its work is unknown or large."""
    total_work = _total_work(body)
    is_long = isinstance(total_work, int) and total_work >= thresholds.MAX_SERIAL_NS * 1000
    if total_work is None or is_long:
        return None
    return InlinePlan(
        body, is_serial=True, total_work=total_work, light_budget_ns=thresholds.MAX_SERIAL_NS
    )


def with_inline_plans(
    functions: Mapping[str, FunctionPlan], roots: Sequence[str], writers: Container[str]
) -> dict[str, FunctionPlan]:
    """Give inline plans to the roots, to loops' bodies, and to the callees that those need.

    `functions` lists callees first. A function that already has a serial plan keeps it.
    `writers` names those that write to variables.
    """
    possible: dict[str, InlinePlan] = {}
    depths: dict[str, int] = {}
    for name, function in functions.items():
        depth = _inline_depth(function, depths)
        if function.inline is not None:
            possible[name], depths[name] = function.inline, 1
        elif depth is not None:
            possible[name] = _non_serial_plan(function.body)
            depths[name] = depth
        elif function.whole is not None:
            possible[name] = _non_serial_plan(body=None)
            if name not in writers:
                depths[name] = 1
    ops = (op for function in functions.values() for op in function.function.ops)
    wanted = {*roots, *_callees(op for op in ops if op.definition is control.WHILE)}
    for name in reversed(possible):
        if name in wanted and (inline_body := possible[name].body) is not None:
            wanted.update(_callees(inline_body.bytecode.function.ops))
    return {
        name: attrs.evolve(function, inline=possible.get(name)) if name in wanted else function
        for name, function in functions.items()
    }


def _non_serial_plan(body: Body | None) -> InlinePlan:
    """Return the inline plan that runs a function's usual `body`, or only its region if None."""
    total_work = None if body is None else _total_work(body)
    return InlinePlan(
        body, is_serial=False, total_work=total_work, light_budget_ns=thresholds.LIGHT_BUDGET_NS
    )


def _callees(ops: Iterable[Op]) -> Iterator[str]:
    return (name for op in ops for name in op.callees())


def _inline_depth(function: FunctionPlan, callee_depths: Mapping[str, int]) -> int | None:
    """Return how deeply the body's inline calls would nest, or None if it cannot run inline."""
    kernel_count, depth = 0, 1
    for step in leaf_steps(function.body.steps):
        if isinstance(step, KernelStep):
            kernel_count += len(step.group.members)
            continue
        op = step.instruction.op
        if op.definition not in _INLINE_CONTROL or not callee_depths.keys() >= set(op.callees()):
            return None
        depth = max([depth, *(1 + callee_depths[name] for name in op.callees())])
    # A long body is seldom needed by a function that is likely to run as one region.
    limit = thresholds.MAX_SERIAL_KERNELS if function.whole else thresholds.MAX_INLINE_KERNELS
    return depth if kernel_count <= limit and depth <= thresholds.MAX_INLINE_DEPTH else None


def _total_work(body: Body) -> Dim | FusionGroup | None:
    """Return the `InlinePlan.total_work` of `body`: its work, if that is known in advance."""
    steps = list(leaf_steps(body.steps))
    groups = [step.group for step in steps if isinstance(step, KernelStep)]
    if len(groups) < len(steps):
        return None
    total_ps = dims.total(group.announced_ps for group in groups)
    symbols = fusion_groups.symbols_of(total_ps)
    if symbols is not None and symbols <= {binding.symbol for binding in body.sizes}:
        return total_ps
    combined = fusion_groups.combine(groups)
    takes_tensors = all(types.is_tensor(value.type) for value in combined.inputs)
    ops = [instruction.op for instruction in combined.instructions]
    follows_shapes = not any(op.fixed_cost or shape_needs_elements(op) for op in ops)
    return combined if combined.inputs and takes_tensors and follows_shapes else None
