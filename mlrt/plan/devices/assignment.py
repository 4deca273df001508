"""Decides which ops of a function run on a device, and why the others stay on the host.

XLA compiles for fixed shapes, so whatever decides a shape has to be known when compiling. That
holds for constants and for what follows from shapes. A few numbers that reach the function from
outside count too, at the price of compiling for each of their values. An op whose shape follows
from anything else stays on the host.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Mapping, Sequence

from mlrt.errors import escape_controls
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.plan.fusion_groups import builtin_kernel
from mlrt_ops.core import dims, types
from mlrt_ops.core.device_tensor import HOST
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.kernels.creation import CONST
from mlrt_ops.xla import kernels

VARIABLE_OPS = (control.READ_VARIABLE, *control.WRITES)


class _Known(enum.IntEnum):
    """When a value's elements are known. A kernel's result has the latest of its operands'."""

    FROM_SHAPES = enum.auto()
    BEFORE_LAUNCH = enum.auto()
    AFTER_LAUNCH = enum.auto()


def static_operands(op: Op) -> list[Value]:
    """Return the operands whose elements XLA needs, to compile `op`."""
    kernel = builtin_kernel(op)
    positions = kernels.static_operands(kernel, op.operand_types, op.attributes) if kernel else ()
    return [op.operands[position] for position in positions]


def has_few_elements(value: Value) -> bool:
    type = value.type
    return isinstance(type, types.TensorType) and types.has_few_elements(
        dims.static_size(type.shape)
    )


def _is_counter(value: Value) -> bool:
    dtype = types.dtype_of(value.type)
    return has_few_elements(value) and dtype is not None and dtype.kind in "iub"


class Assignment:
    """Assigns each op of one function to a device, or leaves it on the host.

    Args:
        default: The device of the ops whose locations name none.
        steady_params: None unless the function runs in a loop. Otherwise the parameters that are
            the same in every trip, since compiling for the values of others would never end.
        is_update: Whether the function is to be part of the region that updates a variable with it.

    Attributes:
        devices: The device of each op that runs on one.
        reasons: Why each other op that was meant for a device is not there.
    """

    def __init__(
        self,
        functions: Mapping[str, Function],
        function: Function,
        default: str,
        steady_params: Container[Value] | None,
        is_update: bool = False,
    ) -> None:
        self._functions, self._in_loop = functions, steady_params is not None and not is_update
        self.devices: dict[Op, str] = {}
        self.reasons: dict[Op, str] = {}
        self._known: dict[Value, _Known] = {}
        for param in function.params:
            is_steady = steady_params is None or param in steady_params
            self._set_from_outside([param], is_steady)
        for op in function.ops:
            if op.definition is CONST:
                self._known[op.results[0]] = _Known.FROM_SHAPES
            elif (device := self._device_for(op, default)) == HOST:
                self._set_from_outside(op.results, not self._in_loop)
            elif reason := self._why_not(op, device):
                self.reasons[op] = reason
                self._set_from_outside(op.results, not self._in_loop)
            else:
                self.devices[op] = device
                self._known.update((value, self._when_known(op)) for value in op.results)

    def _device_for(self, op: Op, default: str) -> str:
        """Return the op's device. One that only looks at shapes follows its operands there."""
        device, kernel = op.location.device or default, builtin_kernel(op)
        if device == HOST and (op.definition is control.CAST or (kernel and not kernel.reads_data)):
            producers = (value.op for value in op.operands if value.op in self.devices)
            return next((self.devices[producer] for producer in producers if producer), HOST)
        return device

    def _set_from_outside(self, values: Sequence[Value], is_steady: bool) -> None:
        for value in values:
            is_given = is_steady and has_few_elements(value)
            self._known[value] = _Known.BEFORE_LAUNCH if is_given else _Known.AFTER_LAUNCH

    def _when_known(self, op: Op) -> _Known:
        if op.definition in VARIABLE_OPS:
            return _Known.AFTER_LAUNCH
        if isinstance(op.definition, Kernel) and not op.definition.reads_data:
            return _Known.FROM_SHAPES
        latest = max(map(self._known.__getitem__, op.operands), default=_Known.FROM_SHAPES)
        is_small = latest is _Known.FROM_SHAPES or has_few_elements(op.results[0])
        return latest if is_small else _Known.AFTER_LAUNCH

    def _why_not(self, op: Op, device: str) -> str | None:
        definition = op.definition
        if isinstance(definition, Kernel):
            return self._why_not_kernel(op, definition)
        if definition is not control.CAST and definition not in VARIABLE_OPS:
            return f"{op.name} is control flow, which the host runs"
        for value in (*op.operands, *op.results):
            if what := kernels.why_not_held(value.type):
                return f"{op.name} works on {what}, which a device region cannot hold"
        if definition is control.UPDATE_VARIABLE:
            callee = self._functions[op.attributes["callee"].name]
            if any(
                inner.definition in VARIABLE_OPS or any(inner.callees()) for inner in callee.ops
            ):
                return "the function of the update has control flow, or uses other variables"
            inner = Assignment(self._functions, callee, device, steady_params=(), is_update=True)
            if any(
                x.definition is not CONST and inner.devices.get(x) != device for x in callee.ops
            ):
                return "the function of the update runs on the host, at least in part"
        return None

    def _why_not_kernel(self, op: Op, kernel: Kernel) -> str | None:
        if not kernel.builtin:
            return f"{escape_controls(op.name)} is your own kernel, which runs in Python"
        if reason := kernels.why_not(kernel, op.operand_types, op.attributes, op.results[0].type):
            return reason
        if _Known.AFTER_LAUNCH in map(self._known.__getitem__, static_operands(op)):
            return f"the sizes in {op.name} depend on the data, or on a loop's trip"
        if self._in_loop and kernel.reads_data and self._only_counts(op):
            return "it counts a loop's trips, which the host needs to know"
        return None

    def _only_counts(self, op: Op) -> bool:
        """Whether `op` is arithmetic on a few integers that are on the host and change."""
        return (
            all(map(_is_counter, (*op.operands, *op.results)))
            and self._when_known(op) is _Known.AFTER_LAUNCH
            and all(
                value.op not in self.devices or self._known[value] is not _Known.AFTER_LAUNCH
                for value in op.operands
            )
        )
