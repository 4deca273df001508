"""Lowers a region for a family of shapes, by partial evaluation.

Whatever follows from shapes and constants is computed here, symbolically where it has to be: sizes,
branches and trip counts. What remains becomes commands. An op that depends on the data in any other
way, or that would fail, raises `NotNative`.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt.plan import container_lowering, loop_lowering, thresholds
from mlrt.plan.container_lowering import ListValue
from mlrt.plan.linear_code import LinearCode, ModuleCode, Node
from mlrt_ops.core import types
from mlrt_ops.core.attributes import with_defaults
from mlrt_ops.core.symbolic import is_symbolic
from mlrt_ops.core.threads import planning_checkpoint
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorType, Type
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering import fusion_groups
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.fusion_groups import Inference
from mlrt_ops.lowering.views import View


class Specializer:
    """Lowers one region. A value is a `View`, a `ListValue`, or None for an empty optional.

    Attributes:
        origins: Each op that was lowered, with how often it runs. Commands refer to it by index.
        current_op: The op that is being lowered, to blame if that fails.
        inferences: By origin, the types of each kernel.
        function_runs: How often each function is entered.
        kernel_runs: How many kernels NumPy would call in place of the region.
        written: The last value that each variable was given, which later reads see.
        updated: The variables that have to be unchanged when the writes are made.
    """

    def __init__(
        self,
        code: ModuleCode,
        emitter: CpuEmitter,
        variables: Mapping[Cell, View],
        cancel_flag: Any,
        lone_loop: Op | None,
    ) -> None:
        """`lone_loop` is the region's only op, if that is a loop. No other may be conditional."""
        self._lone_loop = lone_loop
        self._code, self._emitter = code, emitter
        self._variables, self._cancel_flag = variables, cancel_flag
        self.origins: list[tuple[Op, int]] = []
        self.current_op: Op | None = None
        self.inferences: dict[int, Inference] = {}
        self.function_runs: Counter[str] = Counter()
        self.kernel_runs = 0
        self._depth = 0  # How deeply the call that is being lowered is nested.
        self.written: dict[Cell, View] = {}
        self.updated: set[Cell] = set()
        self._is_in_loop = False
        self._trips = 1  # The trip count of the native loop that is being lowered, if any.

    def numpy_ns(self) -> float:
        """Return how long NumPy's kernels would compute in place of the region."""
        runs = self.origins
        return sum(x.numpy_cost.ns * runs[origin][1] for origin, x in self.inferences.items())

    def lower_call(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        """Lower a call of the function `name`, checking its signature as a real call would."""
        signature = self._code.module.functions[name].signature
        self._depth += 1
        self.function_runs[name] += self._trips
        if self._depth > thresholds.MAX_REGION_DEPTH:
            raise NotNative(f"its calls nest over {thresholds.MAX_REGION_DEPTH} deep")
        sizes: dict[str, Any] = {}
        for argument, port in zip(arguments, signature.params, strict=True):
            _check_type(argument, port.type, sizes)
        results = self.lower_code(self._code.linear(name), arguments, sizes)
        for result, port in zip(results, signature.results, strict=True):
            _check_type(result, port.type, sizes)
        self._depth -= 1
        return results

    def lower_code(
        self, code: LinearCode, inputs: Sequence[Any], sizes: dict[str, Any]
    ) -> list[Any]:
        """Lower `code` and return its outputs. `sizes` holds the named sizes met so far."""
        if len(self.origins) + len(code.nodes) > thresholds.MAX_REGION_OPS:
            raise NotNative(f"it has over {thresholds.MAX_REGION_OPS:,} ops")
        values: dict[Value, Any] = {**code.constants, **dict(zip(code.inputs, inputs, strict=True))}
        for node in code.nodes:
            planning_checkpoint(self._cancel_flag)
            self._emitter.origin, self.current_op = len(self.origins), node.op
            self.origins.append((node.op, self._trips))
            operands = [values[value] for value in node.operands]
            if node.group is None:
                results = self._lower_control(node.op, operands, sizes)
                values.update(zip(node.results, results, strict=True))
            else:
                values[node.results[0]] = self._lower_kernel(node, operands)
        return [values[value] for value in code.outputs]

    def _lower_kernel(self, node: Node, operands: list[Any]) -> Any:
        assert node.group is not None
        self.kernel_runs += len(node.group.members) * self._trips
        if rule := container_lowering.RULES.get(node.group.members[0].kernel):
            return rule(self._emitter, *operands, **node.op.attributes)
        if not all(type(x) is View for x in operands):
            raise NotNative("it takes a list or an optional")
        origin, emitter = self._emitter.origin, self._emitter
        checkpoint = emitter.checkpoint()
        result, self.inferences[origin] = fusion_groups.lower(emitter, node.group, operands)
        # Lowering it as a concatenation has checked the operands, and shown which sizes are equal.
        if node.op in self._code.appends.ops and not result.is_known and result.size:
            first, *others = (x.simplified() for x in operands)
            # A value that this plan computes cannot be lengthened, and is best left in its layout.
            if not first.buffer.is_temporary and all(x.dtype == first.dtype for x in others):
                emitter.rollback(checkpoint)
                axis = node.op.attributes.get("axis", 0) % len(first.shape)
                return emitter.append(first, others, axis)
        return result

    def _lower_control(self, op: Op, operands: list[Any], sizes: dict[str, Any]) -> list[Any]:
        """Lower a control op, by following the callee, branch or trips that it would take."""
        attributes = with_defaults(op.attributes, op.definition.attributes)
        if op.definition is control.CAST:
            _check_type(operands[0], op.results[0].type, sizes)
            return operands
        if (cell := attributes.get("variable")) is not None:
            return self._lower_variable_op(op, cell, operands)
        if op.definition is control.CALL:
            return self.lower_call(attributes["callee"].name, operands)
        selector, *arguments = operands
        if op.definition is control.COND:
            branch = attributes["then" if _constant_scalar(selector, "b") else "else"]
            return self.lower_call(branch.name, arguments)
        if op.definition is control.CASE:
            if not 0 <= (index := _constant_scalar(selector, "iu")) < len(attributes["branches"]):
                raise NotNative("its branch index is out of range")
            return self.lower_call(attributes["branches"][index].name, arguments)
        return self._lower_while(op, selector, arguments)

    def _lower_variable_op(self, op: Op, cell: Cell, operands: list[Any]) -> list[Any]:
        """Lower a read or a write. Writes are only noted, to be made when the plan has run."""
        if op.definition is not control.ASSIGN_VARIABLE:
            current = self.written.get(cell) or self._variables[cell]
            if op.definition is control.READ_VARIABLE:
                return [current]
            self.updated.add(cell)
            operands = self.lower_call(op.attributes["callee"].name, [current, *operands])
        _check_type(operands[0], cell.type, {})
        self.written[cell] = operands[0]
        return operands[: len(op.results)]

    def _lower_while(self, op: Op, condition: Any, carried: list[Any]) -> list[Any]:
        """Lower a loop: unrolled if it is short, and otherwise as a native loop."""
        code, emitter, body = self._code, self._emitter, op.attributes["body"].name
        try:
            is_entered = _constant_scalar(condition, "b")
            trips = loop_lowering.count_trips(code, body, carried) if is_entered else 0
        except NotNative:
            if op is not self._lone_loop:
                raise
            # The loop may be waiting for another call to write the variable.
            if any(cell.mutable for cell in self._variables):
                raise NotNative("each of its trips has to read a variable afresh") from None
            lower_trip = functools.partial(self._lower_trip, op, 1)
            return loop_lowering.lower_conditional_loop(
                code, emitter, body, condition, carried, lower_trip
            )
        if not is_symbolic(trips) and trips <= thresholds.MAX_UNROLLED_TRIPS:
            for _ in range(trips):
                carried = self.lower_call(body, carried)[:-1]
            return carried
        if self._is_in_loop:
            raise NotNative("it is inside another loop")
        lower_trip = functools.partial(self._lower_trip, op, trips)
        return loop_lowering.lower_counted_loop(code, emitter, body, carried, trips, lower_trip)

    def _lower_trip(self, loop: Op, trips: int, arguments: Sequence[Any]) -> Sequence[Any]:
        self._is_in_loop, self._trips = True, trips
        returned = self.lower_call(loop.attributes["body"].name, arguments)
        self._is_in_loop, self._trips, self.current_op = False, 1, loop
        self._emitter.origin = len(self.origins) - 1
        return returned


def _check_type(value: Any, declared: Type, sizes: dict[str, Any]) -> None:
    """Raise NotNative unless `value` has the type `declared`. Adds named sizes to `sizes`."""
    if isinstance(declared, OptionalType):
        return None if value is None else _check_type(value, declared.element, {})
    if isinstance(value, ListValue) and isinstance(declared, ListType):
        for part in value.parts:
            _check_type(part.index(0, 0), declared.element, {})
        return
    try:
        actual = TensorType(value.dtype, value.shape) if type(value) is View else None
        if actual is not None and types.implies(actual, types.erase_internal_dims(declared), sizes):
            return
    except RuleError:
        pass
    raise NotNative(f"a value does not fit its declared type, {declared}")


def _constant_scalar(value: Any, dtype_kinds: str) -> int:
    """Return a constant selector's value. Raises NotNative if `value` is anything else."""
    is_scalar = type(value) is View and value.size == 1 and value.dtype.kind in dtype_kinds
    if not is_scalar or not value.is_known:
        raise NotNative(loop_lowering.DEPENDS_ON_DATA)
    return int(value.simplified().integers[0])
