"""Writes the lines with which a profiled function logs its ops, to the `Recording` of its call.

Only a second link of a program has them, so unprofiled code pays nothing. A native region of
several kernels logs for itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from time import perf_counter_ns

from mlrt.codegen.python_source import Source
from mlrt.eventlog.events import ResultsSeen
from mlrt.eventlog.recording import FunctionEntered, OpStarted
from mlrt.execution.inline_form import NeedsScheduler
from mlrt.ir import device_ops
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan.data_dependence import shape_needs_elements
from mlrt.plan.fusion_groups import FusionGroup


class LogWriter:
    """Wraps the lines of each op in its logging. If `op_ids` is None, it writes nothing."""

    def __init__(self, source: Source, op_ids: Mapping[Op, OpId] | None) -> None:
        self._source, self._op_ids = source, op_ids

    def function_entry(self) -> None:
        if self._op_ids is not None:
            event = self._source.refer(FunctionEntered(self._source.bytecode.function.name))
            self._source.line(f"log = call.trace; ended = log.op_ended; log.started({event})")

    @contextlib.contextmanager
    def around_kernel(self, group: FusionGroup) -> Iterator[None]:
        """Time the lines that are written inside the `with`, and log the group's result."""
        source = self._source
        if self._op_ids is None:
            yield
            return
        op_id = source.refer(self._op_ids[group.first_op])
        source.line(f"start = {source.refer(perf_counter_ns)}()")
        with self._logging_failure(op_id):
            yield
        is_used = group.result not in group.instructions[-1].released
        result = source.name(group.result) if is_used else None
        source.line(f"ended({op_id}, start, {result})")
        if is_used and shape_needs_elements(op := group.instructions[-1].op):
            self._log_results(op)

    @contextlib.contextmanager
    def around_op(self, op: Op) -> Iterator[None]:
        """Log a control op or user's kernel around the lines written inside the `with`."""
        source = self._source
        if self._op_ids is None or op.definition in device_ops.ALL:  # Those log for themselves.
            yield
            return
        kind, op_id = self._op_ids[op].kind, source.refer(self._op_ids[op])
        if kind == "promises":
            source.line(f"log.setting_promise({op_id}, {source.name(op.operands[0])})")
        elif kind in ("computes", "waits"):
            source.line(f"start = log.started({source.refer(OpStarted(self._op_ids[op]))})")
        elif kind == "calls":
            source.line(f"start = {source.refer(perf_counter_ns)}()")
        with self._logging_failure(op_id) if kind == "computes" else contextlib.nullcontext():
            yield
        if kind == "awaits":
            source.line(f"log.awaited({op_id}, {source.names(op.operands)})")
        elif kind == "calls":
            source.line(f"ended({op_id}, start)")
        elif kind in ("computes", "waits"):
            source.line(f"ended({op_id}, start, {source.names(op.results[:1])})")
            for result in op.results[1:]:
                source.line(f"ended(None, start, {source.name(result)})")
            if op.results:
                self._log_results(op)

    @contextlib.contextmanager
    def _logging_failure(self, op_id: str) -> Iterator[None]:
        """Log the end of a kernel that raises, as one that is cancelled does too."""
        with self._source.block("try"):
            yield
        self._source.line(f"except {self._source.refer(NeedsScheduler)}: raise")  # It has not run.
        with self._source.block(f"except {self._source.refer(Exception)}"):
            self._source.line(f"ended({op_id}, start); raise")

    def _log_results(self, op: Op) -> None:
        """Log results whose sizes or elements a prediction could not know."""
        assert self._op_ids is not None
        event = self._source.refer(ResultsSeen(self._op_ids[op]))
        self._source.line(f"log.saw_results({event}, {self._source.names(op.results)})")
