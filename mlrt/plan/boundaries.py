"""Finds the ops that end a native region (its *boundaries*), and the reason for each.

Some ops can never be inside a region: they wait or run Python, or the data decides their result's
shape or what they do. Whether other ops can be native depends on the shapes, so only
lowering can tell. A region with such an op falls back on smaller regions on either side of it.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Mapping

import attrs

from mlrt.errors import escape_controls
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.plan import thresholds
from mlrt.plan.data_dependence import DataDependence, Dependence
from mlrt.plan.fusion_groups import builtin_kernel, declared_work_ps
from mlrt.plan.linear_code import ModuleCode
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.kernels.creation import CONST
from mlrt_scheduler.policy import HEAVY_NS

# The control ops that lowering can follow into their callees.
STRUCTURED_CONTROL = (control.CALL, control.COND, control.CASE, control.WHILE)
_DATA_BRANCH = "the branch that it takes depends on the data"


class Strength(enum.IntEnum):
    """How large a region a boundary rules out. Each strength ends more regions than the last."""

    # Ends only the regions that a larger region falls back on: loops, list ops and updates.
    WEAK = enum.auto()
    # Ends every region but a whole function's. Calls are medium, since all the callers then share
    # the callee's region. So is a heavy kernel with no native form, which streams can overlap.
    MEDIUM = enum.auto()
    HARD = enum.auto()  # Ends every region.


@attrs.frozen
class Boundary:
    """The record for an op that ends native regions."""

    strength: Strength
    reason: str | None = None  # For `explain`. None if the op or its callee may still be native.
    is_slow: bool = False  # Whether other work could usefully overlap it.


@attrs.frozen(eq=False)
class Boundaries:
    """The boundaries of one function as it was written, in whichever of its streams they lie.

    Attributes:
        op_count: The number of the function's ops, with those of its callees.
        refusal: Why the function gets no region of several kernels, or None if it may.
        obstacle: Why no caller's region can include the function, or None if one may.
        writes: Whether the function, or one that it calls, writes to a variable.
        loops: The loops that may each be a region, if they are in no larger one.
    """

    by_op: Mapping[Op, Boundary]
    dependence: DataDependence
    op_count: int
    refusal: str | None
    obstacle: str | None
    writes: bool
    loops: Container[Op]

    @property
    def any_hard(self) -> bool:
        return any(boundary.strength is Strength.HARD for boundary in self.by_op.values())


def has_native_form(kernel: Kernel) -> bool:
    """Whether lowering can turn the kernel into commands, or compute its result from shapes."""
    return kernel.scalar_expr is not None or kernel.lowering is not None or not kernel.reads_data


class BoundaryFinder:
    """Analyses the functions of one module. Callees have to come before their callers."""

    def __init__(self, code: ModuleCode) -> None:
        self._code = code
        self._callees: dict[str, Boundaries] = {}

    def add(self, function: Function) -> Boundaries:
        """Analyse a function of the module, and remember it for its callers."""
        boundaries = self._callees[function.name] = self.analyse(function)
        return boundaries

    def analyse(self, function: Function) -> Boundaries:
        """Return the boundaries of `function`, without remembering them for its callers."""
        ops, source = self._code.program_order(function)
        ops = [op for op in ops if op.definition is not CONST]
        bounds = [value for op in ops for value in self._loop_bounds(op)]
        dependence = DataDependence(function, ops, source, bounds)
        by_op: dict[Op, Boundary] = {}
        loops, obstacle, refusal = set(), None, None
        for op in ops:
            if reason := self._obstacle(op):
                is_slow = op.definition not in control.WRITES
                by_op[op] = Boundary(Strength.HARD, reason, is_slow)
                obstacle = obstacle or f"has {op.name} at {op.location}"
            elif boundary := self._boundary(op, dependence):
                by_op[op] = boundary
                if op.definition is control.WHILE:
                    loops.add(op)
        callees = [self._callees[n] for op in ops for n in op.callees() if n in self._callees]
        op_count = len(ops) + sum(callee.op_count for callee in callees)
        writes = any(op.definition in control.WRITES for op in ops) or any(
            callee.writes for callee in callees
        )
        if len(ops) > thresholds.MAX_REGION_OPS:
            refusal = f"its function has over {thresholds.MAX_REGION_OPS:,} ops, too many to plan"
        return Boundaries(by_op, dependence, op_count, refusal, obstacle, writes, loops)

    def _loop_bounds(self, op: Op) -> list[Value]:
        """Return the operands whose values a native plan needs, to bound the counters of a loop.

        A loop that the data may end early needs them only to write at its counter.
        """
        if op.definition is not control.WHILE or self._obstacle(op):
            return []
        body, (selector, *carried) = op.attributes["body"].name, op.operands
        induction = self._code.induction(body)
        bounds = [carried[position] for position in induction.deciding_params]
        if induction.is_counted:
            return [selector, *bounds]
        kernels = (builtin_kernel(node.op) for node in self._code.linear(body).nodes)
        return bounds if any(kernel and kernel.updates_part for kernel in kernels) else []

    def _obstacle(self, op: Op) -> str | None:
        """Return why `op` can be in no region, whatever its operands are; or None."""
        if isinstance(op.definition, Kernel):
            if not op.definition.builtin:
                return f"{escape_controls(op.name)} is your own kernel, which runs in Python"
            return f"{op.name} has a stated cost, so it runs by itself" if op.fixed_cost else None
        if op.definition in (control.CAST, control.READ_VARIABLE, control.ASSIGN_VARIABLE):
            return None
        if op.definition not in (*STRUCTURED_CONTROL, control.UPDATE_VARIABLE):
            return f"{op.name} has effects or waits, so the scheduler runs it"
        for name in op.callees():
            callee = self._callees.get(name)
            if obstacle := "is recursive" if callee is None else callee.obstacle:
                return f"it calls @{escape_controls(name)}, which {obstacle}"
            if op.definition is control.WHILE and callee is not None and callee.writes:
                return "it writes to a variable, which other calls should see after each trip"
            if op.definition is control.WHILE and name in self._code.appends.bodies:
                return "it lengthens what it carries, so its body is planned for each trip's shapes"
        return None

    def _boundary(self, op: Op, dependence: DataDependence) -> Boundary | None:
        """Return the boundary, if any, that an op with no `_obstacle` makes."""
        if not dependence.counts.isdisjoint(op.results):
            reason = f"the result of {op.name} decides the trips of a loop"
            return Boundary(Strength.HARD, reason, _may_be_heavy(op))
        if op.definition is control.UPDATE_VARIABLE:
            return Boundary(Strength.WEAK)
        if op.definition in STRUCTURED_CONTROL:
            is_loop = op.definition is control.WHILE
            if self._data_decides(op, dependence):  # Such a loop may still be a region by itself.
                return Boundary(Strength.HARD, None if is_loop else _DATA_BRANCH, is_slow=True)
            return Boundary(Strength.WEAK if is_loop else Strength.MEDIUM, is_slow=True)
        if dependence.of_result_shape(op) is Dependence.DATA:
            reason = f"the shape of the result of {op.name} depends on the data"
            return Boundary(Strength.HARD, reason, _may_be_heavy(op))
        if op.definition is control.CAST:
            # A cast compares named sizes with those of the whole function's parameters.
            if any(map(dims.public_name, types.shape_of(op.results[0].type))):
                return Boundary(Strength.MEDIUM)
            return None if types.is_tensor(op.results[0].type) else Boundary(Strength.WEAK)
        kernel = builtin_kernel(op)
        return None if kernel is None else _kernel_boundary(op, kernel, dependence)

    def _data_decides(self, op: Op, dependence: DataDependence) -> bool:
        """Whether the data surely decides the branch or the trip count of a control op."""
        if op.definition is control.CALL:
            return False
        selector, *arguments = op.operands
        if op.definition is not control.WHILE:
            return dependence.of_value(selector) is Dependence.DATA
        body = op.attributes["body"].name
        deciding = self._loop_bounds(op) if self._code.induction(body).is_counted else []
        if not deciding and (condition := self._code.loop_condition(body)):
            deciding = [selector, *(arguments[position] for position in condition.element_params)]
        return not deciding or Dependence.DATA in map(dependence.of_value, deciding)


def _kernel_boundary(op: Op, kernel: Kernel, dependence: DataDependence) -> Boundary | None:
    """Return the boundary, if any, that a built-in kernel makes, if no data decides its shape."""
    value_types = [value.type for value in (*op.operands, *op.results)]
    if not all(map(types.is_tensor, value_types)):
        return Boundary(Strength.WEAK, f"{op.name} works on a list or an optional value")
    if any(types.dtype_of(type) is dtypes.STRING for type in value_types):
        reason = f"{op.name} works on strings, which native code cannot hold"
        # Looking strings up, or moving them, is too quick to divide the clusters around it for.
        reads_text = kernel.kind in (KernelKind.CODING, KernelKind.REDUCTION)
        return Boundary(Strength.HARD, reason, reads_text and _may_be_heavy(op))
    if dependence.of_result_shape(op) is Dependence.UNCERTAIN:
        return Boundary(Strength.WEAK)
    if has_native_form(kernel):
        return Boundary(Strength.WEAK) if kernel.updates_part else None
    if (
        kernel.kind is KernelKind.CREATION
        and dependence.of_value(op.results[0]) is Dependence.SHAPES
    ):
        return None  # Such as a range of positions, which lowering computes for each shape.
    # A light kernel is a host callback inside its region, unless that would have to copy an
    # operand which NumPy can change in place.
    is_heavy = _may_be_heavy(op)
    if is_heavy or kernel.updates_part:
        return Boundary(Strength.MEDIUM, f"{op.name} has no native form", is_heavy)
    return None


def _may_be_heavy(op: Op) -> bool:
    """Whether the kernel needs a worker slot, or its declared shapes do not tell."""
    work_ps = declared_work_ps(op)
    return not isinstance(work_ps, int) or work_ps // 1000 >= HEAVY_NS
