"""Writes one bytecode function as Python, with its registers as locals.

The usual form is a generator, `f(call, depth, *arguments)`, that speaks the protocol of
`mlrt_scheduler.call` and returns a list, if anything. It announces the cost of each run of
kernels, worked out from the real sizes, and looks for cancellation before every kernel.

A short function of built-in kernels also gets a *direct* form, `f(call, *arguments)`. It needs
no scheduler, and returns None if the work turns out to be more than light.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt.bytecode.registers import Instruction
from mlrt.codegen.control_writer import ControlWriter, Linkage
from mlrt.codegen.source import Source
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt.plan import fusion_groups
from mlrt.plan.buffer_reuse import spare_operands
from mlrt.plan.fusion_groups import FusionGroup
from mlrt_ops.core import dims
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.types import TensorType
from mlrt_ops.core.work import DISPATCH_NS
from mlrt_scheduler.policy import HEAVY_NS

_MAKE_FUTURES = (control.ALLOCATE, control.ALLOCATE_CONTROL, control.MAP_FN, control.ASYNC_WHILE)
_SILENT_NS = 50_000  # A frame may do this much without telling the scheduler.
_FEW_ELEMENTS = 32  # However they broadcast, operands this small make light work.


class FunctionWriter:
    def __init__(
        self, source: Source, steps: Sequence[FusionGroup | Instruction], linkage: Linkage
    ) -> None:
        self._source, self._steps, self._linkage = source, steps, linkage
        self._function = source.bytecode.function
        self._control = ControlWriter(source, linkage)
        self._wanted = {
            name
            for step in steps
            if isinstance(step, FusionGroup)
            for name in fusion_groups.symbols(step.work) or ()
        }
        self._sizes: dict[str, str] = {}  # The local that holds each symbol's size.
        self._spare = spare_operands(self._function, linkage.owned.get(self._function.name, ()))
        self._taped = linkage.taped.get(self._function.name)
        self._silent = 0
        self._direct = False

    def generator(self, name: str, shortcut: Callable[..., Any] | None) -> Callable[..., Any]:
        """`shortcut` is a direct form to try first."""
        source, steps = self._source, self._steps
        with source.block(f"def {name}(call, depth, {source.names(self._function.params)})"):
            source.line("if False: yield")
            if self._taped is not None:
                attempt = (
                    f"{source.refer(self._taped.run)}(call, {source.names(self._function.params)})"
                )
                source.line(f"if t := (yield from {attempt}): return t")
            if shortcut is not None:
                attempt = f"{source.refer(shortcut)}(call, {source.names(self._function.params)})"
                with source.block(f"if not call.attention and (t := {attempt})"):
                    source.release(self._function.params)
                    source.line(f"yield {_SILENT_NS}")
                    source.line("return t")
            makers = (op for op in self._function.ops if op.definition in _MAKE_FUTURES)
            if not all(map(source.family.is_compiler_op, makers)):  # The compiler's make no cycle.
                source.line("call.may_cycle = True")
            self._enter()
            index = 0
            while index < len(steps):
                step = steps[index]
                if isinstance(step, FusionGroup):
                    index += self._run(index)
                    continue
                source.op = step.op
                self._instruction(step)
                self._bind_sizes(step.op.results)
                source.release(step.released)
                self._announce(0, 1)
                index += 1
            self._control.leave()
        return source.define(name)  # type: ignore[no-any-return]

    def direct(self, name: str, most_ns: int = HEAVY_NS) -> Callable[..., Any] | None:
        source = self._source
        found = [step for step in self._steps if isinstance(step, FusionGroup)]
        self._direct = True
        with source.block(f"def {name}(call, {source.names(self._function.params)})"):
            self._try_tape()
            self._enter()
            total = dims.total(unit.announced for unit in found)
            if not all(map(self._known, [total, *(unit.work for unit in found)])):
                whole = fusion_groups.together(found)
                if not whole.is_measurable:
                    return None
                measure = f"{source.refer(whole.measurer(most_ns))}({source.names(whole.inputs)})"
                source.line(f"if {measure} >= {most_ns}: return None")
            elif not isinstance(total, int):
                source.line(f"if {self._nanoseconds(total)} >= {most_ns}: return None")
            elif total >= most_ns * 1000:
                return None
            for unit in found:
                if self._known(unit.work):
                    self._unit(unit, unit.work)
                else:
                    self._measured(unit)
            self._control.leave()
        return source.define(name)  # type: ignore[no-any-return]

    def only_taped(self, name: str) -> Callable[..., Any]:
        """A direct form for a function that has none but its tapes."""
        with self._source.block(f"def {name}(call, {self._source.names(self._function.params)})"):
            self._try_tape()
        return self._source.define(name)  # type: ignore[no-any-return]

    def _try_tape(self) -> None:
        if self._taped is not None:
            source = self._source
            attempt = (
                f"{source.refer(self._taped.at_once)}(call, {source.names(self._function.params)})"
            )
            source.line(f"if t := {attempt}: return None if t is True else t")

    def _enter(self) -> None:
        self._control.enter()
        self._bind_sizes(self._function.params)
        self._source.release(self._source.bytecode.unused_params)

    def _instruction(self, instruction: Instruction) -> None:
        self._control.write(instruction)

    def _bind_sizes(self, values: Sequence[Value]) -> None:
        for value in values if len(self._sizes) < len(self._wanted) else ():
            for axis, dim in enumerate(
                value.type.shape if isinstance(value.type, TensorType) else ()
            ):
                name = None if isinstance(dim, int) else dim.name
                if name in self._wanted and name not in self._sizes:
                    local = self._sizes[name] = f"d{len(self._sizes)}"
                    self._source.line(f"{local} = {self._source.name(value)}.shape[{axis}]")

    def _known(self, work: Dim) -> bool:
        names = fusion_groups.symbols(work)
        return names is not None and all(name in self._sizes for name in names)

    def _nanoseconds(self, work: Dim) -> str:
        return (
            str(work // 1000)
            if isinstance(work, int)
            else f"({dims.spell(work, self._sizes)}) // 1000"
        )

    def _announce(self, work: Dim, kernels: int) -> None:
        if isinstance(work, int):
            self._silent += work // 1000 + kernels * DISPATCH_NS
            if self._silent < _SILENT_NS:
                return
        self._silent = 0
        self._source.line(f"yield {self._nanoseconds(work)}")

    def _run(self, start: int) -> int:
        """Write the units from `start` whose work is known by now. Returns how many."""
        run, work = fusion_groups.run_from(self._steps, start, self._known)
        first = self._steps[start]
        assert isinstance(first, FusionGroup)
        self._source.op = first.instructions[0].op
        if not run:
            self._measured(first)
            return 1
        self._announce(work, sum(len(unit.members) for unit in run))
        for unit in run:
            self._unit(unit, unit.work)
        return len(run)

    def _measured(self, unit: FusionGroup) -> None:
        source, op = self._source, unit.instructions[0].op
        measure = f"{source.refer(unit.measurer())}({source.names(unit.inputs)})"
        if unit.members[0].kernel.scalar_expr is not None:
            elements = " + ".join(f"{source.name(value)}.size" for value in unit.inputs)
            measure = f"0 if {elements} < {_FEW_ELEMENTS} else {measure}"
        source.line(f"w = {measure}")
        if self._direct:
            pass
        elif op.fixed_cost:
            self._announce(op.cost * 1000, 1)
        else:
            source.line("if w: yield w")
            self._announce(0, len(unit.members))
        self._unit(unit, None)

    def _unit(self, unit: FusionGroup, work: Dim | None) -> None:
        """`work` is None if the local `w` holds it, in nanoseconds."""
        source = self._source
        tuned, least = None, 0
        if not isinstance(work, int) or work >= fusion_groups.TUNING_NS * 1000:
            tuned, least = self._linkage.tuned(unit)
        if tuned is None or (isinstance(work, int) and work < least * 1000):
            self._plain(unit)
        else:
            attempt = f"{source.refer(tuned)}(call.threads, {source.names(unit.inputs)})"
            if not isinstance(work, int):
                attempt += (
                    f" if {'w' if work is None else self._nanoseconds(work)} >= {least} else None"
                )
            source.op = unit.instructions[-1].op
            self._checkpoint()
            source.line(f"t = {attempt}")
            with source.block("if t is None"):
                self._plain(unit)
            with source.block("else"):
                released = [v for i in unit.instructions for v in i.released]
                source.release([value for value in released if value in unit.inputs])
                if unit.result not in released:
                    source.line(f"{source.name(unit.result)} = t")
                source.line("t = None")
        if unit.result not in unit.instructions[-1].released:
            self._bind_sizes([unit.result])

    def _plain(self, unit: FusionGroup) -> None:
        source = self._source
        for instruction, member in zip(unit.instructions, unit.members, strict=True):
            op = source.op = instruction.op
            spare = self._spare.get(op, ())
            run = source.refer(member.kernel.link(op.operand_types, op.attributes, spare))
            self._checkpoint()
            source.line(f"{source.name(op.results[0])} = {run}({source.names(op.operands)})")
            source.release(instruction.released)

    def _checkpoint(self) -> None:
        if not self._direct:
            self._source.line("if call.attention: yield 0")
