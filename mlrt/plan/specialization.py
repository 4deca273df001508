"""Lowers a region for operands of one layout, by partial evaluation.

Whatever follows from shapes and constants is computed here: sizes, branches and trip counts. What
remains becomes commands. An op that depends on the data in any other way, or that would fail,
raises `NotNative`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt.plan import container_lowering, thresholds
from mlrt.plan.container_lowering import ListValue
from mlrt.plan.linear_code import LinearCode, ModuleCode, Node
from mlrt_ops.core import types
from mlrt_ops.core.attributes import with_defaults
from mlrt_ops.core.threads import check_cancelled
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorType, Type
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering import fusion_groups
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.fusion_groups import NumpyCost
from mlrt_ops.lowering.views import View

_DEPENDS_ON_DATA = "it depends on the data"


class Specializer:
    """Lowers one region. A value is a `View`, a `ListValue`, or None for an empty optional.

    Attributes:
        origins: Each op that was lowered, with how often it runs. Commands refer to it by index.
        numpy_costs: By origin, what one run of a kernel would cost in NumPy.
        function_runs: How often each function is entered.
        kernel_runs: How many kernels NumPy would call in place of the region.
        numpy_ns: How long those would compute.
    """

    def __init__(
        self,
        code: ModuleCode,
        emitter: CpuEmitter,
        variables: Mapping[Cell, View],
        cancel_flag: Any,
    ) -> None:
        self._code, self._emitter = code, emitter
        self._variables, self._cancel_flag = variables, cancel_flag
        self.origins: list[tuple[Op, int]] = []
        self.numpy_costs: dict[int, NumpyCost] = {}
        self.function_runs: Counter[str] = Counter()
        self.kernel_runs, self.numpy_ns = 0, 0.0
        self._depth = 0  # How deeply the call that is being lowered is nested.
        self._trips = 1  # The trip count of the native loop that is being lowered, if any.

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
            check_cancelled(self._cancel_flag)
            self._emitter.origin = len(self.origins)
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
        origin = self._emitter.origin
        result, numpy_cost = fusion_groups.lower(self._emitter, node.group, operands)
        self.numpy_ns += numpy_cost.ns * self._trips
        self.numpy_costs[origin] = numpy_cost
        return result

    def _lower_control(self, op: Op, operands: list[Any], sizes: dict[str, Any]) -> list[Any]:
        """Lower a control op, by following the callee, branch or trips that it would take."""
        attributes = with_defaults(op.attributes, op.definition.attributes)
        if op.definition is control.CAST:
            _check_type(operands[0], op.results[0].type, sizes)
            return operands
        if op.definition is control.READ_VARIABLE:
            return [self._variables[attributes["variable"]]]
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
        body = attributes["body"].name
        trips = self._count_trips(body, arguments) if _constant_scalar(selector, "b") else 0
        if trips > thresholds.MAX_UNROLLED_TRIPS:
            return self._lower_loop(body, arguments, trips)
        for _ in range(trips):
            arguments = self.lower_call(body, arguments)[:-1]
        return arguments

    def _count_trips(self, body: str, initial: Sequence[Any]) -> int:
        """Return the trip count of a loop that is entered with the carried values `initial`."""
        condition = self._code.loop_condition(body)
        if condition is None:
            raise NotNative(_DEPENDS_ON_DATA)
        arrays = {}
        for position in (*condition.element_params, *condition.shape_params):
            view = initial[position]
            if type(view) is not View or not (
                view.is_constant or position in condition.shape_params
            ):
                raise NotNative(_DEPENDS_ON_DATA)
            blank = np.broadcast_to(np.zeros((), view.dtype), view.shape)
            arrays[position] = view.value if view.is_constant else blank
        trips = condition.count_trips(arrays, thresholds.MAX_NATIVE_TRIPS)
        if trips is None:
            raise NotNative(f"it makes over {thresholds.MAX_NATIVE_TRIPS:,} trips, or fails")
        return trips

    def _lower_loop(self, body: str, initial: list[Any], trips: int) -> list[Any]:
        """Emit a native loop. Carried tensors get buffers of their own, and lists grow in place."""
        emitter, code = self._emitter, self._code.linear(body)
        if self._trips > 1 or any(value is None for value in initial):
            raise NotNative("it is inside another loop, or carries an empty optional")
        carried = list(initial)
        changing = [
            position
            for position, param in enumerate(code.inputs)
            if code.outputs[position] is not param
        ]
        tensors = [
            position for position in changing if not isinstance(initial[position], ListValue)
        ]
        with emitter.loop(trips, [initial[position] for position in tensors]) as loop:
            variables = dict(zip(tensors, loop.variables, strict=True))
            for position in changing:
                carried[position] = variables.get(position) or ListValue((), position)
            self._trips = trips
            *returned, _ = self.lower_call(body, carried)
            self._trips, emitter.origin = 1, len(self.origins) - 1
            for position in tensors:
                if type(returned[position]) is not View:
                    raise NotNative("its loop replaces a tensor by a list or an optional")
            for position in changing:
                if position in variables:
                    loop.update(variables[position], returned[position])
                elif parts := _appended_parts(returned[position], position):
                    appended = loop.concatenate_trips(
                        container_lowering.concatenate(emitter, parts)
                    )
                    carried[position] = ListValue((*initial[position].parts, appended))
                else:
                    carried[position] = initial[position]
        return carried


def _appended_parts(returned: Any, position: int) -> Sequence[View]:
    """Return what one trip appends to the list that is carried at `position`."""
    if not isinstance(returned, ListValue) or returned.carried_position != position:
        raise NotNative("its loop replaces a list")
    return returned.parts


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
    if not is_scalar or not value.is_constant:
        raise NotNative(_DEPENDS_ON_DATA)
    return int(value.value.item())
