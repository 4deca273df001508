"""Writes a function's entry and exit, and its calls, branches, loops, casts and variable reads.

These control ops occur in both forms of a function, the generator and the inline form.
`generator_control_writer` adds the ops that need the scheduler.
The code uses the locals `t` for a callee's results, `c` for a loop's condition, and `sizes` for
the named sizes that run-time type checks compare.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any, TypeAlias

import numpy as np

from mlrt.bytecode.registers import Instruction
from mlrt.codegen.module_globals import ModuleGlobals
from mlrt.codegen.numerics_checks import CheckWriter
from mlrt.codegen.python_source import Source
from mlrt.execution.inline_form import NeedsScheduler
from mlrt.ir import control
from mlrt.ir.graph import Control, Op, Value
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import Attributes, FunctionRef, with_defaults
from mlrt_ops.core.types import TENSOR, TensorType, Type

OpWriter: TypeAlias = Callable[[Any, Instruction, Attributes], None]
_ARRAYS = (np.ndarray, np.generic)


def _has_named_sizes(type: Type) -> bool:
    return any(map(dims.public_name, types.shape_of(type)))


class ControlWriter(abc.ABC):
    """Writes the control ops of one function. A subclass says how its form makes a call."""

    _is_inline: bool

    def __init__(self, source: Source, module_globals: ModuleGlobals) -> None:
        self._source, self._globals = source, module_globals
        self._checks = CheckWriter(source, module_globals)
        function = self._function = source.bytecode.function
        results = zip(function.returns, function.signature.results, strict=True)
        # The results that have to be checked, since inference has not proved their declared types.
        self._unproved = [
            (value, port.type)
            for value, port in results
            if not types.implies(value.type, port.type)
        ]

    @abc.abstractmethod
    def _write_call(self, instruction: Instruction, callee: str, arguments: str) -> None:
        """Write a call of the expression `callee`, which assigns the op's results."""

    @abc.abstractmethod
    def _write_trip(self, op: Op, argument_types: Sequence[Sequence[Type]]) -> None:
        """Write one trip of a loop, which replaces the op's results and `c`."""

    def enter(self) -> None:
        """Write the prologue, which reads the parameters' named sizes if a check needs them."""
        source, function = self._source, self._function
        checked_types = [type for _, type in self._unproved] + [
            result.type
            for op in function.ops
            if isinstance(op.definition, Control)
            and (op.definition.checks_results or op.definition is control.BATCH)
            for result in op.results
        ]
        if any(map(_has_named_sizes, checked_types)):
            sizes = {
                name: f"{source.name(value)}.shape[{axis}]"
                for value in function.params
                for axis, dim in enumerate(types.shape_of(value.type))
                if (name := dims.public_name(dim))
            }
            entries = ", ".join(f"{source.refer(name)}: {size}" for name, size in sizes.items())
            source.line(f"sizes = {{{entries}}}")

    def leave(self) -> None:
        """Write the epilogue, which checks the unproved results and returns."""
        source = self._source
        source.op = None
        for value, type in self._unproved:
            self._check_type(value, type)
        returns = self._function.returns
        source.line(f"return [{source.names(returns)}]" if returns else "return None")

    def write(self, instruction: Instruction) -> None:
        op = instruction.op
        attributes = with_defaults(op.attributes, op.definition.attributes)
        _WRITERS[op.definition](self, instruction, attributes)

    def _check_type(self, value: Value, type: Type) -> None:
        """Write a run-time check that `value` has `type`."""
        source = self._source
        name, type = source.name(value), types.erase_internal_dims(type)
        sizes = "sizes" if _has_named_sizes(type) else "{}"
        check = f"{source.refer(types.check)}({name}, {source.refer(type)}, {sizes})"
        # The usual cases pass without a call.
        needs_check = "True"
        if type == TENSOR:
            needs_check = f"not isinstance({name}, {source.refer(_ARRAYS)})"
        elif isinstance(type, TensorType) and dims.static_size(type.shape) is not None:
            needs_check = (
                f"not isinstance({name}, {source.refer(_ARRAYS)}) or {name}.dtype is not "
                f"{source.refer(type.dtype)} or {name}.shape != {type.shape}"
            )
        source.line(f"if {needs_check}: {check}")

    def _callee(
        self, callee: FunctionRef, *argument_types: Sequence[Type], inline: bool = False
    ) -> str:
        """Return the name of the global through which to call `callee`.

        That global checks its arguments, unless each list in `argument_types` proves them valid.
        """
        signature = self._globals.signature(callee.name)
        proved = all(control.check_call(arguments, signature)[0] for arguments in argument_types)
        name_of = self._globals.function_name if proved else self._globals.define_checked
        return name_of(callee.name, inline or self._is_inline)

    def _release_operands(self, instruction: Instruction) -> None:
        op = instruction.op
        self._source.release([value for value in instruction.released if value.op is not op])

    def _call(self, instruction: Instruction, attributes: Attributes) -> None:
        op = instruction.op
        callee = self._callee(attributes["callee"], op.operand_types)
        self._write_call(instruction, callee, self._source.names(op.operands))

    def _branch(self, instruction: Instruction, attributes: Attributes) -> None:
        source, op = self._source, instruction.op
        selector = source.name(op.operands[0])
        if op.definition is control.COND:
            branches = (attributes["else"], attributes["then"])
            index = f"{source.refer(control.selector_value)}({selector}, 'b')"
        else:
            branches = attributes["branches"]
            index = f"{source.refer(control.branch_index)}({selector}, {len(branches)})"
        table = "".join(f"{self._callee(branch, op.operand_types[1:])}, " for branch in branches)
        self._write_call(instruction, f"({table})[{index}]", source.names(op.operands[1:]))

    def _while(self, instruction: Instruction, attributes: Attributes) -> None:
        source, op = self._source, instruction.op
        condition, *initial = op.operands
        body = attributes["body"].name
        _, returned = control.check_call(op.operand_types[1:], self._globals.signature(body))
        later_types = list(map(types.erase_dim_names, returned[:-1]))
        source.line(f"{source.names(op.results)}c, = {source.names([*initial, condition])}")
        self._release_operands(instruction)
        # The body overwrites the parameters that it owns, so it gets copies of their first values.
        for position in self._globals.plan.functions[body].owned_params:
            name = source.name(op.results[position])
            source.line(f"{name} = {source.refer(np.array)}({name})")
        self._before_loop()
        is_true, read = source.refer(np.True_), source.refer(control.selector_value)
        with source.block(f"while c is {is_true} or {read}(c, 'b')"):
            self._write_trip(op, [op.operand_types[1:], later_types])

    def _before_loop(self) -> None:  # noqa: B027 - only generators need it.
        """Write what `_write_trip` needs."""

    def _cast(self, instruction: Instruction, attributes: Attributes) -> None:
        (operand,), (result,) = instruction.op.operands, instruction.op.results
        self._check_type(operand, result.type)
        self._source.line(f"{self._source.name(result)} = {self._source.name(operand)}")

    def _read_variable(self, instruction: Instruction, attributes: Attributes) -> None:
        cell = self._source.refer(attributes["variable"])
        self._source.assign(instruction.op.results, f"{cell}.value,")


_WRITERS: dict[object, OpWriter] = {
    control.CALL: ControlWriter._call,
    control.COND: ControlWriter._branch,
    control.CASE: ControlWriter._branch,
    control.WHILE: ControlWriter._while,
    control.CAST: ControlWriter._cast,
    control.READ_VARIABLE: ControlWriter._read_variable,
}


class InlineControlWriter(ControlWriter):
    """Writes the control ops of an inline form, whose calls are plain Python calls.

    The local `until` is the time at which the budget runs out.
    """

    _is_inline = True

    def remaining_budget(self) -> str:
        """Return an expression for the nanoseconds that are left of the budget."""
        return f"(until - {self._source.refer(perf_counter_ns)}())"

    def _write_call(self, instruction: Instruction, callee: str, arguments: str) -> None:
        call = f"{callee}(call, {self.remaining_budget()}, {arguments})"
        self._source.assign(instruction.op.results, call)

    def _write_trip(self, op: Op, argument_types: Sequence[Sequence[Type]]) -> None:
        source, carried = self._source, self._source.names(op.results)
        body = self._callee(op.attributes["body"], *argument_types)
        give_up = f"raise {source.refer(NeedsScheduler)}(0)"
        source.line(f"if (budget := {self.remaining_budget()}) <= 0: {give_up}")
        source.line(f"{carried}c, = {body}(call, budget, {carried})")
