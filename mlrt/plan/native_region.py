"""A native region: ops that may run as one native plan, and their lowering to commands.

One class serves a whole function, some of a function's ops, and a single kernel. A region accepts
or declines each family of shapes (`shape_families`), by lowering itself and checking that this
pays (`profitability`). Lowering compiles nothing, so the cost model calls the same code as a real
call does, and gets the same answer. `mlrt.execution` compiles and runs the commands.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Function, Location, Op, Value
from mlrt.plan import shape_families, thresholds
from mlrt.plan.borrowed_outputs import Borrowed, alias_sources, is_small_array, try_borrow
from mlrt.plan.fusion_groups import FusionGroup, count_layers
from mlrt.plan.linear_code import LinearCode, ModuleCode, linearize
from mlrt.plan.profitability import LONG_UPDATE, why_unprofitable
from mlrt.plan.shape_families import Layout
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.symbolic import ShapeEnv
from mlrt_ops.core.threads import NEVER_CANCELLED
from mlrt_ops.core.types import ListType, Type
from mlrt_ops.cpu.allocation import Allocation
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View

if TYPE_CHECKING:
    from mlrt.plan.specialization import Specializer
    from mlrt_ops.cpu.commands import CommandList
    from mlrt_ops.cpu.emitter import CpuEmitter
    from mlrt_ops.lowering.fusion_groups import Inference


class Extent(enum.Enum):
    """How much code a region covers."""

    FUNCTION = enum.auto()  # A whole function, with its streams and its callees.
    OPS = enum.auto()  # Adjacent ops of one stream.
    KERNEL = enum.auto()  # One fusion group.


@attrs.frozen(eq=False)
class LoweredRegion:
    """A region's commands for a family of shapes. `Specializer` describes the last five fields.

    The results of `commands` are the views among `outputs`, and then the values of `written`.
    """

    commands: CommandList
    outputs: Sequence[View | Borrowed]
    written: Sequence[Cell]
    updated: Collection[Cell]
    origins: Sequence[tuple[Op, int]]
    inferences: Mapping[int, Inference]
    function_runs: Mapping[str, int]


@attrs.define(eq=False)
class NativeRegion:
    """A set of ops that the planner tries to run as one native plan.

    If the region declines, its *fallback* runs: the same ops, as smaller regions or in NumPy. The
    region's *operands* are the values of `inputs`, followed by the current values of `variables`.
    Its writes to variables take effect together, when its plan has run.

    Attributes:
        shape_derived_inputs: The positions of the inputs whose elements follow from shapes and
            constants alone, such as the target of a reshape. Where those are small, their
            elements are known to the native plan, like the operands' sizes.
        function: The function that it is, or in which or in whose streams it lies. None for one
            kernel, and for a region that is made from another.
        freeable_inputs: The positions of the inputs that the fallback would free after their last
            use. The region has to keep them alive until it ends.
    """

    extent: Extent
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    variables: Sequence[Cell]
    shape_derived_inputs: Sequence[int]
    op_count: int
    location: Location
    _code: ModuleCode
    _ops: Sequence[Op] = ()
    freeable_inputs: Sequence[int] = ()
    function: Function | None = None
    _linear: LinearCode | None = None  # `_ops` as lowering reads them, made on first use.
    # Whether to lower as a kernel with no neighbours to fuse with. The emitter then leaves more
    # cases to BLAS and NumPy, and so the result may round differently than in a larger region.
    _is_single_kernel: bool = False

    @staticmethod
    def of_function(
        code: ModuleCode, function: Function, op_count: int, shape_derived_inputs: Sequence[int]
    ) -> NativeRegion:
        """Return the region of a whole function, which has `op_count` ops with its callees."""
        variables = _variables_read(code, function.ops)
        location = function.signature.location
        return NativeRegion(
            Extent.FUNCTION,
            function.params,
            function.returns,
            variables,
            shape_derived_inputs,
            op_count=op_count,
            location=location,
            code=code,
            function=function,
        )

    @staticmethod
    def of_ops(
        code: ModuleCode,
        ops: Sequence[Op],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        shape_derived_inputs: Sequence[int],
        freeable_inputs: Sequence[int],
        function: Function | None = None,
    ) -> NativeRegion:
        """Return the region of adjacent ops of one stream."""
        variables, location = _variables_read(code, ops), ops[0].location
        return NativeRegion(
            Extent.OPS,
            inputs,
            outputs,
            variables,
            shape_derived_inputs,
            len(ops) + sum(len(function.ops) for function in code.callees_of(ops)),
            location,
            code,
            ops,
            freeable_inputs,
            function,
        )

    @staticmethod
    def of_group(code: ModuleCode, group: FusionGroup, as_in_cluster: bool) -> NativeRegion:
        """Return the region of one fusion group.

        With `as_in_cluster`, the group is lowered as it would be inside a larger region, so that
        its result has the same bits.
        """
        ops = [instruction.op for instruction in group.instructions]
        inputs, location = group.variable_inputs, ops[-1].location
        return NativeRegion(
            Extent.KERNEL,
            inputs,
            [group.result],
            variables=(),
            shape_derived_inputs=(),
            op_count=len(ops),
            location=location,
            code=code,
            ops=ops,
            is_single_kernel=not as_in_cluster,
        )

    @property
    def code(self) -> ModuleCode:
        return self._code

    @property
    def function_name(self) -> str:
        return self.function.name if self.function else ""

    def program_order(self) -> tuple[Sequence[Op], Callable[[Value], Value]]:
        """Return its ops, and what `ModuleCode.program_order` does for a function."""
        if self.extent is Extent.FUNCTION:
            return self._code.program_order(self._code.module.functions[self.function_name])
        return self._ops, lambda value: value

    def input_name(self, position: int) -> str:
        """Return the name of an input, or else what computes it, as in "app.tokenize[1]"."""
        function = self.function
        assert function is not None
        value = self._code.program_order(function)[1](self.inputs[position])
        if value.op is None:
            return function.signature.params[list(function.params).index(value)].name
        return f"{value.op.name}[{list(value.op.results).index(value)}]"

    @functools.cached_property
    def may_have_mask(self) -> bool:
        """Whether `mlrt.plan.masks` should analyse it. A lone float input masks nothing."""
        dtypes = [types.dtype_of(value.type) for value in self.inputs]
        is_lone_float = len(dtypes) == 1 and dtypes[0] is not None and dtypes[0].kind == "f"
        has_arena = self.allocation is Allocation.ARENA
        return self.function is not None and has_arena and not (is_lone_float or self.lone_loop)

    @property
    def first_op(self) -> Op | None:
        return self._ops[0] if self._ops else None

    @functools.cached_property
    def layer_count(self) -> int:
        """How many of its ops, and of its callees', multiply with constant weights."""
        ops = self._ops or self._code.module.functions[self.function_name].ops
        callee_ops = (op for function in self._code.callees_of(ops) for op in function.ops)
        return count_layers(itertools.chain(ops, callee_ops))

    @property
    def lone_loop(self) -> Op | None:
        """The region's only op, if that is a `while`."""
        is_one_loop = len(self._ops) == 1 and self._ops[0].definition is control.WHILE
        return self._ops[0] if is_one_loop else None

    @functools.cached_property
    def extended_lists(self) -> dict[Value, Value]:
        """For each list that a lone loop gives, the list that it takes in that place.

        Neither is an operand of the plan. Its output is the items to append, stacked.
        """
        if (loop := self.lone_loop) is None:
            return {}
        pairs = zip(loop.results, loop.operands[1:], strict=True)
        return {result: first for result, first in pairs if isinstance(first.type, ListType)}

    @functools.cached_property
    def operand_types(self) -> list[Type]:
        return [x.type for x in (*self.inputs, *self.variables)]  # type: ignore[attr-defined]

    @property
    def allocation(self) -> Allocation:
        """How the native plan allocates temporaries: in an arena, or one by one.

        Under a memory budget a region of several kernels frees each buffer after its last use, so
        that it needs no more memory than its kernels would.
        """
        is_budgeted = self._code.has_memory_budget and self.extent is not Extent.KERNEL
        return Allocation.PER_BUFFER if is_budgeted else Allocation.ARENA

    def specialized_elements(self, operands: Sequence[Any]) -> dict[int, Array]:
        """Return, by position, the operands whose elements are built into the native plan."""
        return {
            position: operands[position]
            for position in self.shape_derived_inputs
            if is_small_array(operands[position])
        }

    def lower(
        self,
        pattern: shape_families.Pattern,
        sizes: Sequence[Any],
        env: ShapeEnv,
        cancel_flag: Any = NEVER_CANCELLED,
    ) -> LoweredRegion:
        """Lower the region to commands, for operands that `shape_families.describe` has described.

        The new `env` gets the guards under which the outcome holds for other `sizes`, even if that
        is an exception. Lowering stops if `cancel_flag` is set.

        Raises:
            NotNative: The region cannot run natively with these operands, or would be no faster.
        """
        # These load most of the back end, which a process with only tiny programs never needs.
        from mlrt.plan.container_lowering import ListValue
        from mlrt.plan.specialization import Specializer
        from mlrt_ops.cpu.emitter import CpuEmitter

        operands = shape_families.symbolic_operands(pattern, sizes, env)
        if any(x.dtype.hasobject for x in operands):
            raise NotNative("it takes strings, which native code cannot hold")
        retained_bytes = sum(operands[position].buffer.size for position in self.freeable_inputs)
        if retained_bytes > thresholds.MAX_RETAINED_INPUT_BYTES:
            raise NotNative("one region would keep its large inputs in memory for too long")
        inputs, variable_values = operands[: len(self.inputs)], operands[len(self.inputs) :]
        emitter = CpuEmitter(single_kernel=self._is_single_kernel)
        variables = dict(zip(self.variables, variable_values, strict=True))
        specializer = Specializer(self._code, emitter, variables, cancel_flag, self.lone_loop)
        try:
            if self.extent is Extent.FUNCTION:
                results = specializer.lower_call(self.function_name, inputs)
            else:
                lists = [ListValue((), prefix=x) for x in self.extended_lists.values()]
                results = specializer.lower_code(self._linear_code(), [*inputs, *lists], sizes={})
        except (NotNative, Unsupported) as error:
            raise NotNative(self._add_location(error.reason, specializer)) from None
        if self.extent is Extent.KERNEL and emitter.is_empty:
            raise NotNative("it is only a view, which NumPy makes at no cost")
        emitter.origin = len(specializer.origins) - 1  # Copying outputs counts as the last op.
        outputs = self._emit_outputs(emitter, results, operands)
        first_slot = len(operands) + sum(isinstance(output, View) for output in outputs)
        for slot, value in enumerate(specializer.written.values(), first_slot):
            if not emitter.output_in_place(value, slot, operands):
                emitter.output(value, slot)
        commands = emitter.finish()
        if reason := self._why_decline(commands, specializer):
            raise NotNative(reason)
        if self.allocation is Allocation.PER_BUFFER:
            env.pin_inputs()  # A budget is met by reusing buffers of exactly the same size.
        return LoweredRegion(
            commands,
            outputs,
            list(specializer.written),
            specializer.updated,
            specializer.origins,
            specializer.inferences,
            specializer.function_runs,
        )

    def lower_for(
        self, layouts: Sequence[Layout], elements: Mapping[int, Array] = {}
    ) -> LoweredRegion:
        """`lower`, for a caller that wants just these operands. Read its sizes with `actual`."""
        return self.lower(
            *shape_families.describe(self.operand_types, layouts, elements), ShapeEnv()
        )

    def _linear_code(self) -> LinearCode:
        if self.extent is Extent.FUNCTION:
            return self._code.linear(self.function_name)
        if self._linear is None:
            inputs = [*self.inputs, *self.extended_lists.values()]
            self._linear = linearize(self._ops, inputs, self.outputs)
        return self._linear

    def _add_location(self, reason: str, specializer: Specializer) -> str:
        """Prefix `reason` with the op at which lowering stopped, if the region has several."""
        if self.extent is Extent.KERNEL or (op := specializer.current_op) is None:
            return reason
        return f"native code stops at {op.name}, {op.location}: {reason}"

    def _emit_outputs(
        self, emitter: CpuEmitter, results: Sequence[Any], operands: Sequence[View]
    ) -> list[View | Borrowed]:
        """Borrow each result if possible, and otherwise give it the next slot after `operands`."""
        from mlrt.plan.container_lowering import appended_parts, concatenate

        code, slot = self._linear_code(), len(operands)
        sources = {}
        if self.extent is Extent.OPS:
            sources = alias_sources(self._ops, self.inputs, self.variables)
        outputs: list[View | Borrowed] = []
        for value, result in zip(code.outputs, results, strict=True):
            if value in self.extended_lists:
                if not (parts := appended_parts(result, self.extended_lists[value])):
                    raise NotNative("its loop carries a list to which it appends nothing")
                result = parts[0] if len(parts) == 1 else concatenate(emitter, parts)
            if type(result) is not View:
                raise NotNative("it returns a list or an optional")
            if value in code.inputs:
                outputs.append(Borrowed(list(code.inputs).index(value), view=None))
            elif value in sources and (borrowed := try_borrow(result, sources[value])):
                outputs.append(borrowed)
            else:
                # A function's results go to its caller in C order. Others keep their layout, such
                # as NHWC, for the next region.
                c_order = self.extent is Extent.FUNCTION
                in_place = emitter.output_in_place(result, slot, operands)
                outputs.append(in_place or emitter.output(result, slot, c_order))
                slot += 1
        return outputs

    def _why_decline(self, commands: CommandList, specializer: Specializer) -> str | None:
        """Return the reason not to run `commands` natively, or None if there is none."""
        callbacks = commands.host_callbacks
        if self.extent is Extent.KERNEL:
            return callbacks[0].reason if callbacks else None
        if commands.loops and self.allocation is Allocation.PER_BUFFER:
            return "a native loop cannot free its buffers, as the memory budget requires"
        if specializer.updated and specializer.numpy_ns() >= thresholds.MAX_REPEATED_NS:
            return LONG_UPDATE
        trips = thresholds.ASSUMED_TRIPS if commands.has_conditional_loop else 1
        return why_unprofitable(
            commands,
            specializer.kernel_runs * trips,
            self.layer_count,
            lambda: specializer.numpy_ns() * trips,
        )


def _variables_read(code: ModuleCode, ops: Sequence[Op]) -> list[Cell]:
    """Return the variables whose values `ops` may need, with those of a fixed shape last."""
    reads = (op for op in code.variable_ops(ops) if op.definition is not control.ASSIGN_VARIABLE)
    cells = dict.fromkeys(op.attributes["variable"] for op in reads)
    return sorted(cells, key=lambda cell: cell.has_fixed_shape)
