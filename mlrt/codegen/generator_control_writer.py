"""Writes the control ops of a function's generator, and its calls of users' kernels.

These are the ops that need the scheduler: streams, promises, parallel loops, queues, emits, writes
to variables and `try_call`. A call yields its callee's frame, so Python's stack stays shallow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlrt.bytecode.registers import Instruction
from mlrt.codegen.control_writer import ControlWriter, OpWriter
from mlrt.execution import async_ops, parallel_loops, variable_ops
from mlrt.execution.context import MAX_DEPTH
from mlrt.execution.inline_form import NeedsScheduler
from mlrt.ir import control, device_ops
from mlrt.ir.effects import iterations_in_flight
from mlrt.ir.graph import Op
from mlrt.ir.item_structure import item_builder
from mlrt_ops.core.attributes import Attributes, with_defaults
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import FUTURE, PROMISE, Type
from mlrt_scheduler.futures import PENDING, new_future
from mlrt_scheduler.policy import BACK_EDGE

_INLINE_TRIPS_PER_YIELD = 4  # So many light trips fit in one of the scheduler's time slices.


def _raise_too_deep() -> None:
    raise RecursionError(f"calls and streams nest more than {MAX_DEPTH} deep")


class GeneratorControlWriter(ControlWriter):
    """Writes the control ops of a generator. The local `loops` lists its `async_while` loops."""

    _is_inline = False

    @property
    def _has_pipelined_loops(self) -> bool:
        return any(op.definition is control.ASYNC_WHILE for op in self._function.ops)

    def enter(self) -> None:
        super().enter()
        source = self._source
        if self._has_pipelined_loops:
            source.line("loops = []")
        source.op = next((op for op in self._function.ops if list(op.callees())), None)
        if source.op is not None:
            source.line(f"if depth > {MAX_DEPTH}: {source.refer(_raise_too_deep)}()")

    def leave(self) -> None:
        if self._has_pipelined_loops:
            self._source.op = None
            self._source.line("for t in loops: yield t")
        super().leave()

    def write(self, instruction: Instruction) -> None:
        op = instruction.op
        if isinstance(op.definition, Kernel):
            self._user_kernel(op, op.definition)
        elif write := _WRITERS.get(op.definition):
            write(self, instruction, with_defaults(op.attributes, op.definition.attributes))
        else:
            super().write(instruction)

    def _write_call(self, instruction: Instruction, callee: str, arguments: str) -> None:
        self._run_frame(instruction, f"{callee}(call, depth + 1, {arguments})")

    def _run_frame(self, instruction: Instruction, frame: str, keyword: str = "yield") -> None:
        """Write a run of `frame`, releasing the operands first so that the frame can free them."""
        source, results = self._source, instruction.op.results
        source.line(f"t = {frame}")
        self._release_operands(instruction)
        source.line(f"t = {keyword} t")
        if results:
            source.assign(results, "t; t.clear()")  # The scheduler may still hold the list.

    def _before_loop(self) -> None:
        # The local `n` counts trips. It is set to -1 to stop trying them inline.
        self._source.line("n = 0")

    def _write_trip(self, op: Op, argument_types: Sequence[Sequence[Type]]) -> None:
        """Write a trip that tries the body's inline form, and falls back on its generator."""
        source, body = self._source, op.attributes["body"]
        carried, back_edge = source.names(op.results), source.refer(BACK_EDGE)
        body_plan = self._globals.plan.functions[body.name]
        if body_plan.inline is not None and body_plan.can_retry_inline:
            inline_form = self._callee(body, *argument_types, inline=True)
            budget_ns = body_plan.inline.light_budget_ns
            # A body that writes in place cannot give up to have its regions planned, so the
            # generator does that in the first trip.
            inline_from = 1 if body_plan.owned_params else 0
            with source.block(f"if n >= {inline_from} and not call.attention"):
                with source.block("try"):
                    source.line(f"{carried}c, = {inline_form}(call, {budget_ns}, {carried})")
                with source.block(f"except {source.refer(NeedsScheduler)} as gave_up"):
                    # A trip that appends in place and then starts again has to copy its cache.
                    grows = body.name in self._globals.plan.code.appends.bodies
                    unless_planning = "" if grows else " and not gave_up.planning"
                    source.line(f"if gave_up.wasted{unless_planning}: n = -1")
                with source.block("else"):
                    source.line("n += 1")
                    source.line(f"if not n % {_INLINE_TRIPS_PER_YIELD}: yield {back_edge}")
                    source.line("continue")
        source.line(f"t = {self._callee(body, *argument_types)}(call, depth + 1, {carried})")
        source.release(op.results)
        source.line("t = yield t")
        source.line(f"{carried}c, = t; t.clear(); n = n or 1")
        source.line(f"yield {back_edge}")

    def _async(self, instruction: Instruction, attributes: Attributes) -> None:
        source, op = self._source, instruction.op
        callee = self._callee(attributes["callee"], op.operand_types)
        frame = f"{callee}(call, depth + 1, {source.names(op.operands)})"
        source.line(f"{source.name(op.results[0])} = call.spawn({frame})")

    def _allocate(self, instruction: Instruction, attributes: Attributes) -> None:
        source, results = self._source, instruction.op.results
        for promise, future in zip(results, results[attributes["num"] :], strict=False):
            source.line(
                f"{source.name(promise)} = {source.name(future)} = {source.refer(new_future)}()"
            )

    def _promise(self, instruction: Instruction, attributes: Attributes) -> None:
        operands = instruction.op.operands
        no_value = "None" if len(operands) == 1 else ""  # A control promise carries no value.
        self._source.line(f"call.fulfil({self._source.names(operands)}{no_value})")

    def _promise_future(self, instruction: Instruction, attributes: Attributes) -> None:
        source, operands = self._source, instruction.op.operands
        source.line(
            f"call.spawn({source.refer(async_ops.forward)}(call, {source.names(operands)}))"
        )

    def _await(self, instruction: Instruction, attributes: Attributes) -> None:
        source, op = self._source, instruction.op
        for name in map(source.name, op.operands):
            source.line(f"if {name}.value is {source.refer(PENDING)}: yield {name}")
        for future, result in zip(op.operands, op.results, strict=False):
            source.line(f"{source.name(result)} = {source.name(future)}.value")
            self._check_type(result, result.type)

    def _runtime_call(
        self,
        instruction: Instruction,
        implementation: Callable[..., Any],
        *callees: str,
        **settings: Any,
    ) -> str:
        """Return an expression that calls an op's implementation in `mlrt.execution`."""
        source = self._source
        bound = source.refer(functools.partial(implementation, **settings))
        operands = source.names(instruction.op.operands)
        return f"{bound}(call, depth + 1, [{operands}], {', '.join(callees)})"

    def _map_fn(self, instruction: Instruction, attributes: Attributes) -> None:
        op, carried = instruction.op, attributes["carried"]
        arguments = [*[FUTURE, PROMISE] * carried, control.INDEX, *op.operand_types[1 + carried :]]
        body = self._callee(attributes["body"], arguments)
        limit = iterations_in_flight(self._globals.plan.module, attributes)
        settings = {"carried": carried, "results": len(op.results), "limit": limit}
        self._run_frame(
            instruction,
            self._runtime_call(instruction, parallel_loops.map_fn, body, **settings),
            "yield from",
        )
        for result in op.results[:carried]:
            self._check_type(result, result.type)

    def _async_while(self, instruction: Instruction, attributes: Attributes) -> None:
        op = instruction.op
        carried = len(op.results)
        arguments = [PROMISE, *[FUTURE, PROMISE] * carried, *op.operand_types[1 + carried :]]
        body = self._callee(attributes["body"], arguments)
        start = self._runtime_call(
            instruction,
            parallel_loops.async_while,
            body,
            carried=carried,
            limit=iterations_in_flight(self._globals.plan.module, attributes),
            op=op,
        )
        self._source.line(f"{self._source.names(op.results)}t, = {start}; loops.append(t)")

    def _try(self, instruction: Instruction, attributes: Attributes) -> None:
        callees = (
            self._callee(attributes[key], instruction.op.operand_types)
            for key in ("callee", "fallback")
        )
        frame = self._runtime_call(
            instruction,
            async_ops.try_call,
            *callees,
            timeout=attributes["timeout"],
            location=instruction.op.location,
        )
        self._run_frame(instruction, frame, "yield from")

    def _batch(self, instruction: Instruction, attributes: Attributes) -> None:
        # Few programs batch, and the others start sooner without these.
        from mlrt.batching import request_queue
        from mlrt.batching.batcher import batcher_of

        op, batcher = instruction.op, batcher_of(self._globals.plan.original, instruction.op)
        callee = self._callee(attributes["callee"], op.operand_types[: batcher.parameter_count])
        frame = self._runtime_call(
            instruction, request_queue.batch_function, callee, batcher=batcher
        )
        self._run_frame(instruction, frame, "yield from")
        for result in op.results:
            self._check_type(result, result.type)

    def _queue(self, instruction: Instruction, attributes: Attributes) -> None:
        op = instruction.op
        implementation = async_ops.QUEUE_OPS[op.definition]
        self._run_frame(
            instruction, self._runtime_call(instruction, implementation, **attributes), "yield from"
        )
        if op.results:
            self._check_type(op.results[0], op.results[0].type)

    def _emit(self, instruction: Instruction, attributes: Attributes) -> None:
        source, operands = self._source, instruction.op.operands
        build = source.refer(item_builder(attributes["structure"], len(operands)))
        frame = f"{source.refer(async_ops.emit)}(call, {build}, {source.names(operands)})"
        with source.block("if call.items is not None"):
            self._checks.check_item(instruction.op)
            source.line(f"yield from {frame}")

    def _assign(self, instruction: Instruction, attributes: Attributes) -> None:
        self._run_frame(
            instruction,
            self._runtime_call(instruction, variable_ops.assign, **attributes),
            "yield from",
        )

    def _update(self, instruction: Instruction, attributes: Attributes) -> None:
        cell = attributes["variable"]
        callee = self._callee(attributes["callee"], [cell.type, *instruction.op.operand_types])
        frame = self._runtime_call(instruction, variable_ops.update, callee, variable=cell)
        self._run_frame(instruction, frame, "yield from")

    def _device_op(self, instruction: Instruction, attributes: Attributes) -> None:
        from mlrt.execution import launches  # It imports JAX.

        op, op_ids = instruction.op, self._globals.op_ids
        if frame := launches.frame_of(op, op_ids[op] if op_ids else None):
            self._run_frame(instruction, self._runtime_call(instruction, frame), "yield from")
        else:
            self._source.assign(op.results, self._source.names(op.operands))

    def _user_kernel(self, op: Op, kernel: Kernel) -> None:
        source = self._source
        run = kernel.bind(op.operand_types, op.attributes)
        operands = source.names(op.operands)
        if kernel.effects.waits_on is None and kernel.effects.resource is None:
            source.line(f"yield {op.cost}")
            name, function = source.refer(kernel.name), source.refer(run)
            self._checks.assign(op, f"call.run_kernel({name}, {function}, {operands})")
        else:
            frame = source.refer(functools.partial(async_ops.user_kernel, kernel, run, op.cost))
            self._checks.assign(op, f"yield from {frame}(call, {operands})")


_WRITERS: dict[object, OpWriter] = {
    control.ASYNC: GeneratorControlWriter._async,
    control.ALLOCATE: GeneratorControlWriter._allocate,
    control.ALLOCATE_CONTROL: GeneratorControlWriter._allocate,
    control.SET_PROMISE: GeneratorControlWriter._promise,
    control.PROMISE_CONTROL: GeneratorControlWriter._promise,
    control.PROMISE_FUTURE: GeneratorControlWriter._promise_future,
    control.AWAIT: GeneratorControlWriter._await,
    control.AWAIT_ALL: GeneratorControlWriter._await,
    control.AWAIT_CONTROL: GeneratorControlWriter._await,
    control.AWAIT_ALL_CONTROL: GeneratorControlWriter._await,
    control.AWAIT_HANDLE: GeneratorControlWriter._await,
    control.AWAIT_ALL_HANDLE: GeneratorControlWriter._await,
    control.MAP_FN: GeneratorControlWriter._map_fn,
    control.ASYNC_WHILE: GeneratorControlWriter._async_while,
    control.TRY: GeneratorControlWriter._try,
    control.BATCH: GeneratorControlWriter._batch,
    control.ASSIGN_VARIABLE: GeneratorControlWriter._assign,
    control.UPDATE_VARIABLE: GeneratorControlWriter._update,
    control.EMIT: GeneratorControlWriter._emit,
    control.ENQUEUE: GeneratorControlWriter._queue,
    control.DEQUEUE: GeneratorControlWriter._queue,
    control.DEQUEUE_OR: GeneratorControlWriter._queue,
    control.CLOSE_QUEUE: GeneratorControlWriter._queue,
    **dict.fromkeys(device_ops.ALL, GeneratorControlWriter._device_op),
}
