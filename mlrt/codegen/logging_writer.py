"""Writes a function so that it also logs each op, to the `Recording` of its call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter_ns

from mlrt.bytecode.registers import Instruction
from mlrt.codegen.control_writer import Linkage
from mlrt.codegen.function_writer import FunctionWriter
from mlrt.codegen.source import Source
from mlrt.eventlog.recording import Begun, Entered
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan.fusion_groups import FusionGroup
from mlrt_ops.core.dims import Dim


class TracedWriter(FunctionWriter):
    def __init__(
        self,
        source: Source,
        steps: Sequence[FusionGroup | Instruction],
        linkage: Linkage,
        sites: Mapping[Op, OpId],
    ) -> None:
        super().__init__(source, steps, linkage)
        self._sites = sites

    def _enter(self) -> None:
        entered = self._source.refer(Entered(self._function.name))
        self._source.line(f"log = call.trace; ran = log.ran; log.entered({entered})")
        super()._enter()

    def _unit(self, unit: FusionGroup, work: Dim | None) -> None:
        source = self._source
        source.line(f"s = {source.refer(perf_counter_ns)}()")
        super()._unit(unit, work)
        site = source.refer(self._sites[unit.instructions[0].op])
        kept = unit.result not in unit.instructions[-1].released
        source.line(f"ran({site}, s, {source.name(unit.result) if kept else None})")

    def _instruction(self, instruction: Instruction) -> None:
        source, op = self._source, instruction.op
        kind, site = self._sites[op].kind, source.refer(self._sites[op])
        if kind == "promises":
            source.line(f"log.sets({site}, {source.name(op.operands[0])})")
        elif kind in ("computes", "waits"):
            source.line(f"s = log.entered({source.refer(Begun(self._sites[op]))})")
        elif kind == "calls":
            source.line(f"s = {source.refer(perf_counter_ns)}()")
        super()._instruction(instruction)
        if kind == "awaits":
            source.line(f"log.got({site}, {source.names(op.operands)})")
        elif kind == "calls":
            source.line(f"ran({site}, s)")
        elif kind in ("computes", "waits"):
            source.line(f"ran({site}, s, {source.names(op.results[:1])})")
            for result in op.results[1:]:
                source.line(f"ran(None, s, {source.name(result)})")
