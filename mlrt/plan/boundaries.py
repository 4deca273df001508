"""Finds the ops that end a native region (its *boundaries*), and the reason for each.

Some ops can never be inside a region: they have effects, or they depend on the data in a way that a
plan for fixed shapes cannot follow. Whether other ops can be native depends on the shapes, so only
lowering can tell. A region with such an op falls back on smaller regions on either side of it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from mlrt.errors import escape_controls
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.plan import thresholds
from mlrt.plan.data_dependence import DataDependence, Dependence
from mlrt.plan.fusion_groups import builtin_kernel, declared_work_ps
from mlrt.plan.linear_code import ModuleCode
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType, Type
from mlrt_ops.kernels.concatenate import CONCATENATE
from mlrt_ops.kernels.creation import CONST
from mlrt_scheduler.policy import HEAVY_NS

# The control ops that lowering can follow into their callees.
STRUCTURED_CONTROL = (control.CALL, control.COND, control.CASE, control.WHILE)


class Strength(enum.IntEnum):
    """How large a region a boundary rules out. Each strength ends more regions than the last."""

    # Ends only the regions that a larger region falls back on. Loops and list ops are weak.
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
    """

    by_op: Mapping[Op, Boundary]
    dependence: DataDependence
    op_count: int
    refusal: str | None
    obstacle: str | None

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
        dependence = DataDependence(function, ops, source)
        by_op: dict[Op, Boundary] = {}
        obstacle = None
        op_count = len(ops)
        for op in ops:
            if reason := self._obstacle(op):
                by_op[op] = Boundary(
                    Strength.HARD, reason, is_slow=op.definition not in control.WRITES
                )
                obstacle = obstacle or f"has {op.name} at {op.location}"
            elif boundary := self._boundary(op, dependence):
                by_op[op] = boundary
            op_count += sum(self._callees[n].op_count for n in op.callees() if n in self._callees)
        if obstacle is None and any(op.definition is control.READ_VARIABLE for op in ops):
            obstacle = "reads a variable"  # A region's operands omit its callees' variables.
        returns = set(map(source, function.returns))
        refusal = _growing_input(function, ops, returns, source)
        if len(ops) > thresholds.MAX_REGION_OPS:
            refusal = f"its function has over {thresholds.MAX_REGION_OPS:,} ops, too many to plan"
        return Boundaries(by_op, dependence, op_count, refusal, obstacle)

    def _obstacle(self, op: Op) -> str | None:
        """Return why `op` can be in no region, whatever its operands are; or None."""
        if isinstance(op.definition, Kernel):
            if not op.definition.builtin:
                return f"{escape_controls(op.name)} is your own kernel, which runs in Python"
            return f"{op.name} has a stated cost, so it runs by itself" if op.fixed_cost else None
        if op.definition in (control.CAST, control.READ_VARIABLE):
            return None
        if op.definition not in STRUCTURED_CONTROL:
            return f"{op.name} has effects or waits, so the scheduler runs it"
        for name in op.callees():
            callee = self._callees.get(name)
            if obstacle := "is recursive" if callee is None else callee.obstacle:
                return f"it calls @{escape_controls(name)}, which {obstacle}"
        return None

    def _boundary(self, op: Op, dependence: DataDependence) -> Boundary | None:
        """Return the boundary, if any, that an op with no `_obstacle` makes."""
        cause = dependence.varying_cause(op)
        if op.definition in STRUCTURED_CONTROL:
            reason = self._data_dependent_control(op, dependence)
            if cause is not None or reason is not None:
                return Boundary(
                    Strength.HARD, reason or _varying_reason(op, cause or op), is_slow=True
                )
            is_loop = op.definition is control.WHILE
            return Boundary(Strength.WEAK if is_loop else Strength.MEDIUM, is_slow=True)
        if cause is not None:
            return Boundary(Strength.HARD, _varying_reason(op, cause), _may_be_heavy(op))
        if op.definition is control.CAST:
            # A cast compares named sizes with those of the whole function's parameters.
            if any(map(dims.public_name, types.shape_of(op.results[0].type))):
                return Boundary(Strength.MEDIUM)
            return None if types.is_tensor(op.results[0].type) else Boundary(Strength.WEAK)
        kernel = builtin_kernel(op)
        return None if kernel is None else _kernel_boundary(op, kernel, dependence)

    def _data_dependent_control(self, op: Op, dependence: DataDependence) -> str | None:
        """Return a reason if the data surely decides this branch or trip count; otherwise None."""
        if op.definition is control.CALL:
            return None
        selector, *arguments = op.operands
        if op.definition is not control.WHILE:
            on_data = dependence.of_value(selector) is Dependence.DATA
            return "the branch that it takes depends on the data" if on_data else None
        condition = self._code.loop_condition(op.attributes["body"].name)
        positions = () if condition is None else condition.element_params
        deciding = [selector, *(arguments[position] for position in positions)]
        if condition is None or Dependence.DATA in map(dependence.of_value, deciding):
            return "its number of trips depends on the data"
        return None


def _varying_reason(op: Op, cause: Op) -> str:
    """Word the reason for an op whose shapes vary from call to call because of `cause`."""
    if op is cause and op.definition is control.READ_VARIABLE:
        return "the function can change the shape of this variable at each call"
    if op is cause:
        return f"the shape of the result of {op.name} depends on the data"
    return (
        f"its shapes depend on the data, through {cause.name} at {cause.location}, so each call "
        "would need a new native plan; a fixed size with a mask avoids that"
    )


def _kernel_boundary(op: Op, kernel: Kernel, dependence: DataDependence) -> Boundary | None:
    """Return the boundary, if any, that a built-in kernel with stable shapes makes."""
    value_types = [value.type for value in (*op.operands, *op.results)]
    if not all(map(types.is_tensor, value_types)):
        return Boundary(Strength.WEAK, f"{op.name} works on a list or an optional value")
    if any(types.dtype_of(type) is dtypes.STRING for type in value_types):
        reason = f"{op.name} works on strings, which native code cannot hold"
        return Boundary(Strength.HARD, reason, _may_be_heavy(op))
    if dependence.of_result_shape(op) is Dependence.UNCERTAIN:
        return Boundary(Strength.WEAK)
    if has_native_form(kernel):
        return None
    # A light kernel is a host callback inside its region, unless that would have to copy an
    # operand which NumPy can change in place.
    is_heavy = _may_be_heavy(op)
    if is_heavy or (kernel.in_place is not None and not isinstance(kernel.run, np.ufunc)):
        return Boundary(Strength.MEDIUM, f"{op.name} has no native form", is_heavy)
    return None


def _may_be_heavy(op: Op) -> bool:
    """Whether the kernel needs a worker slot, or its declared shapes do not tell."""
    work_ps = declared_work_ps(op)
    return not isinstance(work_ps, int) or work_ps // 1000 >= HEAVY_NS


def _growing_input(
    function: Function, ops: Sequence[Op], returns: set[Value], source: Callable[[Value], Value]
) -> str | None:
    """Return a reason if the function returns an input made longer, like a decoder's cache.

    Every call would then have new shapes, and making its native plan would cost more than it saves.
    """
    params = set(function.params)
    for op in ops:
        if op.definition is CONCATENATE and op.results[0] in returns:
            axis = CONCATENATE.resolve(op.operand_types, op.attributes)[1]["axis"]
            operands = set(map(source, op.operands))
            growing = {value for value in operands & params if _can_grow(value.type, axis)}
            if growing and operands - growing:
                return (
                    f"the function returns an input made longer, at {op.location}, so each call "
                    "would need a new native plan; a cache of fixed size avoids that"
                )
    return None


def _can_grow(type: Type, axis: int) -> bool:
    return isinstance(type, TensorType) and not isinstance(type.shape[axis], int)
