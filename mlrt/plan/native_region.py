"""A native region: ops that may run as one native plan, and the decision whether they do.

There is one kind of region, whether it covers a whole function, some of its ops or one kernel.
The decision is made for each layout of its operands, by lowering it and weighing the result. That
compiles nothing, so the cost model asks the same question as a real call, and gets the same answer.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import attrs

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Function, Location, Op, Value
from mlrt.plan import thresholds
from mlrt.plan.fusion_groups import FusionGroup, builtin_kernel
from mlrt.plan.linear_code import LinearCode, ModuleCode, linearize
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.threads import NEVER_CANCELLED
from mlrt_ops.cpu.native_plan import Allocation
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View
from mlrt_scheduler.policy import HEAVY_NS

if TYPE_CHECKING:
    from mlrt.plan.specialization import Specializer
    from mlrt_ops.cpu.commands import CommandList
    from mlrt_ops.cpu.emitter import CpuEmitter
    from mlrt_ops.lowering.fusion_groups import NumpyCost

Layout: TypeAlias = tuple[DType, tuple[int, ...], tuple[int, ...]]  # With its shape and strides.
TOO_SMALL = "it has too little work to gain from native code; larger inputs or batches would"
_CONSTANT = object()  # Stands for any constant, among the things that a value may be a view of.


class Extent(enum.Enum):
    FUNCTION = enum.auto()  # With its streams and its callees.
    OPS = enum.auto()  # Adjacent ops of one stream.
    KERNEL = enum.auto()  # One fusion group.


class Borrowed(NamedTuple):
    """An output that needs no commands: an operand, a view of one, or a constant."""

    operand: int | None  # Its position, or None for a constant.
    view: View | None  # None for the operand itself.
    needs_copy: bool = False


@attrs.frozen(eq=False)
class LoweredRegion:
    """A region for one layout of its operands. See `Specializer` for the last three fields."""

    commands: CommandList
    outputs: Sequence[View | Borrowed]  # The views are the results of `commands`, in order.
    origins: Sequence[tuple[Op, int]]
    numpy_costs: Mapping[int, NumpyCost]
    function_runs: Mapping[str, int]


@attrs.define(eq=False)
class NativeRegion:
    """Its operands are the values of `inputs`, and then those of `variables`.

    Attributes:
        settled: The positions of the inputs that follow from shapes alone. A plan is made for
            their elements, if they are few, as it is for every operand's layout.
        held: The positions of the inputs that its fallback would free on the way.
    """

    extent: Extent
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    variables: Sequence[Cell]
    settled: Sequence[int]
    op_count: int
    location: Location
    _code: ModuleCode
    _ops: Sequence[Op] = ()
    held: Sequence[int] = ()
    _function: str = ""  # Given in place of `_ops` for a whole function.
    _linear: LinearCode | None = None
    _stands_alone: bool = False  # With nothing to fuse, it leaves more to BLAS and NumPy.

    @staticmethod
    def of_function(code: ModuleCode, function: Function, op_count: int) -> NativeRegion:
        variables = _variables_read(code.program_order(function)[0])
        location = function.signature.location
        ports = function.params, function.returns
        return NativeRegion(
            Extent.FUNCTION, *ports, variables, (), op_count, location, code, function=function.name
        )

    @staticmethod
    def of_ops(
        code: ModuleCode,
        ops: Sequence[Op],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        settled: Sequence[int],
        held: Sequence[int],
    ) -> NativeRegion:
        variables, location = _variables_read(ops), ops[0].location
        return NativeRegion(
            Extent.OPS, inputs, outputs, variables, settled, len(ops), location, code, ops, held
        )

    @staticmethod
    def of_group(code: ModuleCode, group: FusionGroup, as_in_cluster: bool) -> NativeRegion:
        ops = [instruction.op for instruction in group.instructions]
        inputs, location = group.variable_inputs, ops[-1].location
        region = NativeRegion(
            Extent.KERNEL, inputs, [group.result], (), (), len(ops), location, code, ops
        )
        region._stands_alone = not as_in_cluster
        return region

    @property
    def first_op(self) -> Op | None:
        return self._ops[0] if self._ops else None

    @property
    def allocation(self) -> Allocation:
        """Under a memory budget, a region holds no more than its kernels would, one by one."""
        is_budgeted = self._code.has_memory_budget and self.extent is not Extent.KERNEL
        return Allocation.PER_BUFFER if is_budgeted else Allocation.ARENA

    def settled_elements(self, operands: Sequence[Any]) -> dict[int, Array]:
        """By position, the operands whose elements a plan is made for."""
        return {at: operands[at] for at in self.settled if _is_small(operands[at])}

    def lower(
        self,
        layouts: Sequence[Layout],
        elements: Mapping[int, Array] = {},
        cancel_flag: Any = NEVER_CANCELLED,
    ) -> LoweredRegion:
        """Lower the region for these operands.

        Raises:
            NotNative: It cannot run natively with them, or would be no faster.
        """
        # These load most of the back end, which a process with only tiny programs never needs.
        from mlrt.plan.specialization import Specializer
        from mlrt_ops.cpu.emitter import CpuEmitter

        if any(dtype.hasobject for dtype, _, _ in layouts):
            raise NotNative("it takes strings, which native code cannot hold")
        held_bytes = sum(layouts[at][0].itemsize * math.prod(layouts[at][1]) for at in self.held)
        if held_bytes > thresholds.MAX_HELD_INPUT_BYTES:
            raise NotNative("one region would keep its large inputs in memory for too long")
        operands = [
            View.of(elements[slot].copy()) if slot in elements else View.operand(slot, *layout)
            for slot, layout in enumerate(layouts)
        ]
        inputs, variable_values = operands[: len(self.inputs)], operands[len(self.inputs) :]
        emitter = CpuEmitter(single_kernel=self._stands_alone)
        variables = dict(zip(self.variables, variable_values, strict=True))
        specializer = Specializer(self._code, emitter, variables, cancel_flag)
        try:
            if self.extent is Extent.FUNCTION:
                results = specializer.lower_call(self._function, inputs)
            else:
                results = specializer.lower_code(self._linear_code(), inputs, {})
        except (NotNative, Unsupported) as error:
            raise NotNative(self._with_place(error.reason, specializer)) from None
        if self.extent is Extent.KERNEL and emitter.is_empty:
            raise NotNative("it is only a view, which NumPy makes at no cost")
        emitter.origin = len(specializer.origins) - 1
        outputs = self._emit_outputs(emitter, results, len(operands))
        commands = emitter.finish()
        if reason := self._why_no_faster(commands, specializer):
            raise NotNative(reason)
        origins, numpy_costs = specializer.origins, specializer.numpy_costs
        return LoweredRegion(commands, outputs, origins, numpy_costs, specializer.function_runs)

    def _linear_code(self) -> LinearCode:
        if self.extent is Extent.FUNCTION:
            return self._code.linear(self._function)
        if self._linear is None:
            self._linear = linearize(self._ops, self.inputs, self.outputs)
        return self._linear

    def _with_place(self, reason: str, specializer: Specializer) -> str:
        if self.extent is Extent.KERNEL or not specializer.origins:
            return reason
        op, _ = specializer.origins[-1]
        return f"native code stops at {op.name}, {op.location}: {reason}"

    def _emit_outputs(
        self, emitter: CpuEmitter, results: Sequence[Any], first_slot: int
    ) -> list[View | Borrowed]:
        code, slot = self._linear_code(), first_slot
        view_sources = self._view_sources() if self.extent is Extent.OPS else {}
        outputs: list[View | Borrowed] = []
        for value, result in zip(code.outputs, results, strict=True):
            if type(result) is not View:
                raise NotNative("it returns a list or an optional")
            if value in code.inputs:
                outputs.append(Borrowed(list(code.inputs).index(value), None))
            elif value in view_sources and (borrowed := _borrow(result, view_sources[value])):
                outputs.append(borrowed)
            else:
                # A function's results go to its caller in C order. Others keep their layout, such
                # as NHWC, for the next region.
                outputs.append(emitter.output(result, slot, self.extent is Extent.FUNCTION))
                slot += 1
        return outputs

    def _view_sources(self) -> dict[Value, set[object]]:
        """For each value, the operands (by position) and constants that NumPy might view for it.

        Only those may be borrowed: `buffer_reuse` overwrites what it takes to be unshared.
        """
        sources: dict[Value, set[object]] = {v: {at} for at, v in enumerate(self.inputs)}
        for op in self._ops:
            kernel = builtin_kernel(op)
            shared: set[object] = set()
            if op.definition is control.READ_VARIABLE:
                shared.add(len(self.inputs) + list(self.variables).index(op.attributes["variable"]))
            elif op.definition is control.CAST or (kernel is not None and kernel.aliases):
                shared.update(*(sources.get(value, {_CONSTANT}) for value in op.operands))
            sources.update(dict.fromkeys(op.results, shared))
        return sources

    def _why_no_faster(self, commands: CommandList, specializer: Specializer) -> str | None:
        callbacks = commands.host_callbacks
        if self.extent is Extent.KERNEL:
            return callbacks[0].reason if callbacks else None
        if commands.has_loop and self.allocation is Allocation.PER_BUFFER:
            return "a native loop cannot free its buffers, as the memory budget requires"
        saved_ns = specializer.kernel_runs * thresholds.DISPATCH_SAVING_NS
        compute_ns = specializer.numpy_ns
        if saved_ns + compute_ns < thresholds.MIN_REGION_NS:
            return TOO_SMALL
        callback_ns = [callback.ns for callback in callbacks]
        # A region runs its callbacks in turn, where streams would overlap the heavy ones.
        if (
            sum(ns for ns in callback_ns if ns > HEAVY_NS) > compute_ns / 8
            or sum(callback_ns) > compute_ns / 2 + saved_ns
            or len(callbacks) * thresholds.HOST_CALLBACK_NS > saved_ns / 2 + compute_ns / 4
        ):
            heaviest = max(callbacks, key=lambda callback: callback.ns)
            return f"too much of the work around it has no native form: {heaviest.reason}"
        if commands.native_kernel_count <= 1 and saved_ns < thresholds.MIN_REGION_NS:
            return TOO_SMALL  # A single kernel is better as a region of its own.
        if commands.scalar_expr_nodes > thresholds.FREE_EXPRESSION_NODES + compute_ns / 1000:
            return "it has so many different expressions that compiling them would not pay"
        return None


def _variables_read(ops: Sequence[Op]) -> list[Cell]:
    reads = (op for op in ops if op.definition is control.READ_VARIABLE)
    return list(dict.fromkeys(op.attributes["variable"] for op in reads))


def _is_small(array: Any) -> bool:
    return bool(array.size <= types.MAX_KNOWN_VALUES and not array.dtype.hasobject)


def _borrow(result: View, sources: set[object]) -> Borrowed | None:
    if not result.is_constant:
        return Borrowed(result.buffer.slot, result) if result.buffer.slot in sources else None
    if _CONSTANT in sources:
        return Borrowed(None, result)
    return Borrowed(None, result, needs_copy=True) if _is_small(result) else None
