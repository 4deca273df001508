"""Finds which values of a function follow from its inputs' shapes, and which from their data.

This is a binding-time analysis. A native plan is made for known shapes, so lowering can compute
whatever follows from them, such as the target of a reshape or the trips of a loop. A shape, branch
or trip count that follows from the data ends a region, and is known to the regions after it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence

import numpy as np

from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.plan.fusion_groups import builtin_kernel
from mlrt_ops.core import dims, types
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import RuleError, TensorType, Type


class Dependence(enum.IntEnum):
    """What decides a value's elements. A kernel's result has the highest of its operands'."""

    SHAPES = 0  # Constants and shapes alone.
    UNCERTAIN = 1  # Only lowering can tell, because a callee or a container gives the value.
    DATA = 2


def shape_needs_elements(op: Op) -> bool:
    """Whether the shapes of its operands may not be enough to infer that of `op`'s result."""
    return bool(_deciding_operands(op)) and not _infers_static_shape(op, known_positions=())


def _deciding_operands(op: Op) -> Sequence[int]:
    """Return the positions of the non-constant operands whose elements may decide a shape."""
    kernel = builtin_kernel(op)
    positions = kernel.operands_that_decide_shape(len(op.operands), op.attributes) if kernel else ()
    return [position for position in positions if op.operands[position].constant is None]


def _infers_static_shape(op: Op, known_positions: Sequence[int]) -> bool | None:
    """Whether operand shapes, with the elements at `known_positions`, fix the result's shape.

    The test runs the kernel's type rule with 1 for every unknown size and for every known element.
    So an integer index passes, and a boolean mask does not. Returns None if the rule rejects those
    made-up operands.
    """
    operand_types: list[Type] = []
    for position, value in enumerate(op.operands):
        type = value.type
        if not isinstance(type, TensorType):
            return None
        if value.constant is None:
            shape = tuple(dim if isinstance(dim, int) else 1 for dim in type.shape)
            has_values = position in known_positions and math.prod(shape) <= types.MAX_KNOWN_VALUES
            type = TensorType(type.dtype, shape)
            if has_values:
                type = types.constant_type(np.ones(shape, type.dtype))
        operand_types.append(type)
    kernel = builtin_kernel(op)
    assert kernel is not None
    try:
        (result,) = kernel.infer(operand_types, op.attributes)
    except RuleError:
        return None
    return _is_static(result)


def _is_static(type: Type) -> bool:
    return isinstance(type, TensorType) and dims.static_size(type.shape) is not None


def _is_few_integers(value: Value) -> bool:
    type = value.type
    is_integer = isinstance(type, TensorType) and type.dtype.kind in "iub"
    return is_integer and types.has_few_elements(dims.static_size(types.shape_of(type)))


def _integer_roots(values: Sequence[Value], source: Callable[[Value], Value]) -> set[Value]:
    """Follow `values` back through arithmetic on a few integers, and return where that starts."""
    visited, roots, pending = set(), set(), list(values)
    while pending:
        value = source(pending.pop())
        if value in visited or not _is_few_integers(value):
            continue
        visited.add(value)
        op = value.op
        is_pure = op is not None and (builtin_kernel(op) or op.definition is control.CAST)
        if op is not None and is_pure and all(map(_is_few_integers, op.operands)):
            pending += op.operands
        else:
            roots.add(value)
    return roots


class DataDependence:
    """The analysis of one function, given its ops in program order.

    `source` maps an operand in one of the function's streams to the value in the unsplit function.
    `loop_bounds` are the values that decide the trips of counted loops.

    Attributes:
        counts: The few integers of data from which such bounds are computed. A region that has one
            as an input is planned for its value as for a size, so they count as `SHAPES`.
    """

    def __init__(
        self,
        function: Function,
        ops: Sequence[Op],
        source: Callable[[Value], Value],
        loop_bounds: Sequence[Value] = (),
    ) -> None:
        self._source = source
        self._dependence: dict[Value, Dependence] = {}
        self._result_shapes: dict[Op, Dependence] = {}
        # Only public names mean the same size in all of the function's streams.
        param_dims = (dim for param in function.params for dim in types.shape_of(param.type))
        self._param_sizes = set(filter(None, map(dims.public_name, param_dims)))
        roots = _integer_roots(loop_bounds, source)
        self.counts = roots.intersection(function.params)
        for op in ops:
            self._dependence.update(dict.fromkeys(op.results, self._result_dependence(op)))
            if roots:
                self.counts.update(
                    x for x in op.results if x in roots and self.of_value(x) is Dependence.DATA
                )

    def is_count(self, value: Value) -> bool:
        return self._source(value) in self.counts

    def of_value(self, value: Value) -> Dependence:
        """Return what decides the elements of `value`."""
        value = self._source(value)
        if value.constant is not None or value in self.counts:
            return Dependence.SHAPES
        return self._dependence.get(value, Dependence.DATA)

    def of_result_shape(self, op: Op) -> Dependence:
        """Return what decides the shape of a built-in kernel's result."""
        if op not in self._result_shapes:
            self._result_shapes[op] = self._find_result_shape(op)
        return self._result_shapes[op]

    def _find_result_shape(self, op: Op) -> Dependence:
        deciding = {
            position: self.of_value(op.operands[position]) for position in _deciding_operands(op)
        }
        highest = max(deciding.values(), default=Dependence.SHAPES)
        if highest is Dependence.SHAPES or self._has_stable_shape(op.results[0]):
            return Dependence.SHAPES
        known_positions = [
            position for position, dependence in deciding.items() if dependence is Dependence.SHAPES
        ]
        is_static = _infers_static_shape(op, known_positions)
        if is_static is None:
            return Dependence.UNCERTAIN
        return Dependence.SHAPES if is_static else highest

    def _result_dependence(self, op: Op) -> Dependence:
        if op.definition is control.CAST:
            return self.of_value(op.operands[0])
        if kernel := builtin_kernel(op):
            return self._kernel_dependence(op, kernel)
        has_callee = op.definition in (control.CALL, control.COND, control.CASE, control.WHILE)
        return Dependence.UNCERTAIN if has_callee else Dependence.DATA

    def _kernel_dependence(self, op: Op, kernel: Kernel) -> Dependence:
        values = getattr(op.results[0].type, "values", None)
        if not kernel.reads_data or (values is not None and dims.UNKNOWN not in values):
            return Dependence.SHAPES
        if not all(types.is_tensor(value.type) for value in op.operands):
            return Dependence.UNCERTAIN
        if kernel.kind is KernelKind.RANDOM:
            return Dependence.DATA
        return max(map(self.of_value, op.operands), default=Dependence.SHAPES)

    def _has_stable_shape(self, value: Value) -> bool:
        """Whether the value's declared shape follows from the parameters' shapes."""
        return isinstance(value.type, TensorType) and all(
            isinstance(dim, int) or (dim is not dims.UNKNOWN and dim.names <= self._param_sizes)
            for dim in value.type.shape
        )
