"""The Python for control ops, users' kernels, and a function's entry and exit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from mlrt.batching import request_queue
from mlrt.batching.batcher import batcher_of
from mlrt.bytecode.registers import Instruction
from mlrt.codegen.source import Source
from mlrt.execution import async_ops, parallel_loops, variable_ops
from mlrt.execution.context import MAX_DEPTH
from mlrt.ir import control
from mlrt.ir.graph import Control, Module, Op, Signature, Value
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.plan.native_regions import Taped
from mlrt_ops.core import attributes, dims, types
from mlrt_ops.core.attributes import Attributes, FunctionRef
from mlrt_ops.core.kernel import Kernel, Tuned
from mlrt_ops.core.types import FUTURE, PROMISE, TENSOR, TensorType, Type
from mlrt_scheduler.futures import PENDING, new_future
from mlrt_scheduler.policy import BACK_EDGE

_ARRAYS = (np.ndarray, np.generic)
_LIGHT_TRIPS = 4  # So many trips of a direct form fit in one of the scheduler's slices.


class Linkage(Protocol):
    """What the code of one function needs to know of the whole module."""

    module: Module
    owned: dict[str, list[int]]  # The parameters that each loop's body may write to.
    direct: dict[str, Callable[..., Any] | None]  # The direct forms that there are so far.

    taped: dict[str, Taped]

    def signature(self, function: str) -> Signature: ...

    def entry(self, function: str, checked: bool) -> str:
        """The global that holds `function`, behind a check of its arguments if `checked`."""

    def tuned(self, unit: FusionGroup) -> tuple[Tuned | None, int]: ...


def _too_deep() -> None:
    raise RecursionError(f"calls and streams nest more than {MAX_DEPTH} deep")


def _names_sizes(type: Type) -> bool:
    return any(map(dims.public_name, getattr(type, "shape", ())))


class ControlWriter:
    def __init__(self, source: Source, linkage: Linkage) -> None:
        self._source, self._linkage = source, linkage
        function = self._function = source.bytecode.function
        pairs = zip(function.returns, function.signature.results, strict=True)
        self._unproved = [
            (v, port.type) for v, port in pairs if not types.implies(v.type, port.type)
        ]
        self._pipelines = any(op.definition is control.ASYNC_WHILE for op in function.ops)

    def enter(self) -> None:
        source, function = self._source, self._function
        checked = [type for _, type in self._unproved] + [
            result.type
            for op in function.ops
            if isinstance(op.definition, Control)
            and (op.definition.receives or op.definition is control.BATCH)
            for result in op.results
        ]
        if any(map(_names_sizes, checked)):
            bound = {
                name: f"{source.name(value)}.shape[{axis}]"
                for value in function.params
                for axis, dim in enumerate(getattr(value.type, "shape", ()))
                if (name := dims.public_name(dim))
            }
            source.line(
                f"sizes = {{{', '.join(f'{source.refer(n)}: {v}' for n, v in bound.items())}}}"
            )
        if self._pipelines:
            source.line("loops = []")
        source.op = next((op for op in function.ops if any(True for _ in op.callees())), None)
        if source.op is not None:
            source.line(f"if depth > {MAX_DEPTH}: {source.refer(_too_deep)}()")

    def leave(self) -> None:
        source = self._source
        source.op = None
        if self._pipelines:
            source.line("for t in loops: yield t")
        for value, type in self._unproved:
            self._check(value, type)
        returns = self._function.returns
        source.line(f"return [{source.names(returns)}]" if returns else "return None")

    def write(self, instruction: Instruction) -> None:
        op = instruction.op
        if isinstance(op.definition, Kernel):
            self._user_kernel(op, op.definition)
        else:
            given = attributes.with_defaults(op.attributes, op.definition.attributes)
            _WRITERS[op.definition](self, instruction, given)

    def _check(self, value: Value, type: Type) -> None:
        source = self._source
        name, type = source.name(value), types.public(type)
        sizes = "sizes" if _names_sizes(type) else "{}"
        check = f"{source.refer(types.check)}({name}, {source.refer(type)}, {sizes})"
        # The usual cases pass without a call.
        suspect = "True"
        if type == TENSOR:
            suspect = f"not isinstance({name}, {source.refer(_ARRAYS)})"
        elif isinstance(type, TensorType) and dims.static_size(type.shape) is not None:
            suspect = (
                f"not isinstance({name}, {source.refer(_ARRAYS)}) or {name}.dtype is not "
                f"{source.refer(type.dtype)} or {name}.shape != {type.shape}"
            )
        source.line(f"if {suspect}: {check}")

    def _callee(self, callee: FunctionRef, *argument_lists: Sequence[Type]) -> str:
        signature = self._linkage.signature(callee.name)
        proved = all(control.match(each, signature)[0] for each in argument_lists)
        return self._linkage.entry(callee.name, not proved)

    def _invoke(self, instruction: Instruction, frame: str, how: str = "yield") -> None:
        """Let go of the operands before the callee runs, so that it can free them."""
        source, op = self._source, instruction.op
        source.line(f"t = {frame}")
        source.release([value for value in instruction.released if value.op is not op])
        source.line(f"t = {how} t")
        self._unpack(op.results)

    def _unpack(self, targets: Sequence[Value]) -> None:
        if targets:
            self._source.assign(targets, "t; t.clear()")  # The scheduler may still hold the list.

    def _call(self, instruction: Instruction, given: Attributes) -> None:
        op = instruction.op
        callee = self._callee(given["callee"], op.operand_types)
        self._invoke(instruction, f"{callee}(call, depth + 1, {self._source.names(op.operands)})")

    def _branch(self, instruction: Instruction, given: Attributes) -> None:
        source, op = self._source, instruction.op
        selector = source.name(op.operands[0])
        if op.definition is control.COND:
            branches = (given["else"], given["then"])
            index = f"{source.refer(control.selector_value)}({selector}, 'b')"
        else:
            branches = given["branches"]
            index = f"{source.refer(control.branch_index)}({selector}, {len(branches)})"
        table = "".join(f"{self._callee(branch, op.operand_types[1:])}, " for branch in branches)
        self._invoke(
            instruction, f"({table})[{index}](call, depth + 1, {source.names(op.operands[1:])})"
        )

    def _while(self, instruction: Instruction, given: Attributes) -> None:
        source, op = self._source, instruction.op
        condition, *initial = op.operands
        function = given["body"].name
        _, returned = control.match(op.operand_types[1:], self._linkage.signature(function))
        later = list(map(types.anonymous, returned[:-1]))
        body = self._callee(given["body"], op.operand_types[1:], later)
        unchecked = body == self._linkage.entry(function, checked=False)
        direct = self._linkage.direct.get(function) if unchecked else None
        carried = source.names(op.results)
        source.line(f"{carried}c, = {source.names([*initial, condition])}")
        source.release([value for value in instruction.released if value.op is not op])
        for position in self._linkage.owned.get(function, ()):
            name = source.name(op.results[position])
            source.line(f"{name} = {source.refer(np.array)}({name})")
        scalar, selected = source.refer(np.True_), source.refer(control.selector_value)
        source.line("n = 0")
        with source.block(f"while c is {scalar} or {selected}(c, 'b')"):
            if direct is not None:
                attempt = f"{source.refer(direct)}(call, {carried})"
                with source.block(f"if not call.attention and (t := {attempt})"):
                    source.line(f"{carried}c, = t; t = None; n += 1")
                    source.line(f"if not n % {_LIGHT_TRIPS}: yield {source.refer(BACK_EDGE)}")
                    source.line("continue")
            source.line(f"t = {body}(call, depth + 1, {carried})")
            source.release(op.results)
            source.line("t = yield t")
            source.line(f"{carried}c, = t; t.clear()")
            source.line(f"yield {source.refer(BACK_EDGE)}")

    def _cast(self, instruction: Instruction, given: Attributes) -> None:
        (operand,), (result,) = instruction.op.operands, instruction.op.results
        self._check(operand, result.type)
        self._source.line(f"{self._source.name(result)} = {self._source.name(operand)}")

    def _async(self, instruction: Instruction, given: Attributes) -> None:
        source, op = self._source, instruction.op
        callee = self._callee(given["callee"], op.operand_types)
        frame = f"{callee}(call, depth + 1, {source.names(op.operands)})"
        source.line(f"{source.name(op.results[0])} = call.spawn({frame})")

    def _allocate(self, instruction: Instruction, given: Attributes) -> None:
        source, results = self._source, instruction.op.results
        for promise, future in zip(results, results[given["num"] :], strict=False):
            source.line(
                f"{source.name(promise)} = {source.name(future)} = {source.refer(new_future)}()"
            )

    def _promise(self, instruction: Instruction, given: Attributes) -> None:
        operands = instruction.op.operands
        self._source.line(
            f"call.fulfil({self._source.names(operands)}{'None' * (len(operands) == 1)})"
        )

    def _promise_future(self, instruction: Instruction, given: Attributes) -> None:
        source, operands = self._source, instruction.op.operands
        source.line(
            f"call.spawn({source.refer(async_ops.forward)}(call, {source.names(operands)}))"
        )

    def _await(self, instruction: Instruction, given: Attributes) -> None:
        source, op = self._source, instruction.op
        for name in map(source.name, op.operands):
            source.line(f"if {name}.value is {source.refer(PENDING)}: yield {name}")
        for future, result in zip(op.operands, op.results, strict=False):
            source.line(f"{source.name(result)} = {source.name(future)}.value")
            self._check(result, result.type)

    def _helper(
        self, instruction: Instruction, helper: Callable[..., Any], *callees: str, **settings: Any
    ) -> str:
        source = self._source
        bound = source.refer(functools.partial(helper, **settings))
        operands = source.names(instruction.op.operands)
        return f"{bound}(call, depth + 1, [{operands}], {', '.join(callees)})"

    def _map_fn(self, instruction: Instruction, given: Attributes) -> None:
        op, carried = instruction.op, given["carried"]
        arguments = [*[FUTURE, PROMISE] * carried, control.INDEX, *op.operand_types[1 + carried :]]
        body = self._callee(given["body"], arguments)
        settings = {"carried": carried, "results": len(op.results), "limit": given["limit"]}
        self._invoke(
            instruction,
            self._helper(instruction, parallel_loops.map_fn, body, **settings),
            "yield from",
        )
        for result in op.results[:carried]:
            self._check(result, result.type)

    def _async_while(self, instruction: Instruction, given: Attributes) -> None:
        op = instruction.op
        carried = len(op.results)
        arguments = [PROMISE, *[FUTURE, PROMISE] * carried, *op.operand_types[1 + carried :]]
        body = self._callee(given["body"], arguments)
        start = self._helper(
            instruction,
            parallel_loops.async_while,
            body,
            carried=carried,
            limit=given["limit"],
            op=op,
        )
        self._source.line(f"{self._source.names(op.results)}t, = {start}; loops.append(t)")

    def _try(self, instruction: Instruction, given: Attributes) -> None:
        callees = (
            self._callee(given[key], instruction.op.operand_types) for key in ("callee", "fallback")
        )
        frame = self._helper(
            instruction,
            async_ops.try_call,
            *callees,
            timeout=given["timeout"],
            location=instruction.op.location,
        )
        self._invoke(instruction, frame, "yield from")

    def _batch(self, instruction: Instruction, given: Attributes) -> None:
        op, batcher = instruction.op, batcher_of(self._linkage.module, instruction.op)
        count = len(batcher.layout.signature.params)
        callee = self._callee(given["callee"], op.operand_types[:count])
        frame = self._helper(instruction, request_queue.batch_function, callee, batcher=batcher)
        self._invoke(instruction, frame, "yield from")
        for result in op.results:
            self._check(result, result.type)

    def _queue(self, instruction: Instruction, given: Attributes) -> None:
        op = instruction.op
        helper = async_ops.QUEUE_OPS[op.name]
        self._invoke(instruction, self._helper(instruction, helper, **given), "yield from")
        if op.results:
            self._check(op.results[0], op.results[0].type)

    def _read(self, instruction: Instruction, given: Attributes) -> None:
        self._source.assign(
            instruction.op.results, f"{self._source.refer(given['variable'])}.value,"
        )

    def _assign(self, instruction: Instruction, given: Attributes) -> None:
        self._invoke(
            instruction, self._helper(instruction, variable_ops.assign, **given), "yield from"
        )

    def _update(self, instruction: Instruction, given: Attributes) -> None:
        cell = given["variable"]
        callee = self._callee(given["callee"], [cell.type, *instruction.op.operand_types])
        frame = self._helper(instruction, variable_ops.update, callee, variable=cell)
        self._invoke(instruction, frame, "yield from")

    def _user_kernel(self, op: Op, kernel: Kernel) -> None:
        source = self._source
        run = kernel.bind(op.operand_types, op.attributes)
        operands = source.names(op.operands)
        if kernel.effects.waits_on is None and kernel.effects.resource is None:
            source.line(f"yield {op.cost}")
            name, function = source.refer(kernel.name), source.refer(run)
            source.assign(op.results, f"call.run_kernel({name}, {function}, {operands})")
        else:
            frame = source.refer(functools.partial(async_ops.user_kernel, kernel, run, op.cost))
            source.assign(op.results, f"yield from {frame}(call, {operands})")


_WRITERS: dict[Control, Callable[[ControlWriter, Instruction, Attributes], None]] = {
    control.CALL: ControlWriter._call,
    control.COND: ControlWriter._branch,
    control.CASE: ControlWriter._branch,
    control.WHILE: ControlWriter._while,
    control.CAST: ControlWriter._cast,
    control.ASYNC: ControlWriter._async,
    control.ALLOCATE: ControlWriter._allocate,
    control.ALLOCATE_CONTROL: ControlWriter._allocate,
    control.SET_PROMISE: ControlWriter._promise,
    control.PROMISE_CONTROL: ControlWriter._promise,
    control.PROMISE_FUTURE: ControlWriter._promise_future,
    control.AWAIT: ControlWriter._await,
    control.AWAIT_ALL: ControlWriter._await,
    control.AWAIT_CONTROL: ControlWriter._await,
    control.AWAIT_ALL_CONTROL: ControlWriter._await,
    control.AWAIT_HANDLE: ControlWriter._await,
    control.AWAIT_ALL_HANDLE: ControlWriter._await,
    control.MAP_FN: ControlWriter._map_fn,
    control.ASYNC_WHILE: ControlWriter._async_while,
    control.TRY: ControlWriter._try,
    control.BATCH: ControlWriter._batch,
    control.READ_VARIABLE: ControlWriter._read,
    control.ASSIGN_VARIABLE: ControlWriter._assign,
    control.UPDATE_VARIABLE: ControlWriter._update,
    control.ENQUEUE: ControlWriter._queue,
    control.DEQUEUE: ControlWriter._queue,
    control.DEQUEUE_OR: ControlWriter._queue,
    control.CLOSE_QUEUE: ControlWriter._queue,
}
