"""The abstract interpreter's rules for control ops. Those for loops are in `abstract_loops`.

A rule is a simulated frame: it yields the time that the op takes, and returns the op's results,
or None if it has none. `RULES` has one for every control op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt.batching.batcher import batcher_of
from mlrt.costmodel import abstract_loops
from mlrt.costmodel.abstract_interpreter import AbstractInterpreter
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.scope import Scope
from mlrt.costmodel.scripts import BeginJoin, End
from mlrt.costmodel.simulator import Attempt, Busy, Frame, Future
from mlrt.execution.variable_ops import COPY_BYTES_PER_NS
from mlrt.ir import control
from mlrt.ir.graph import Control, Op
from mlrt_ops.core.attributes import Attributes, FunctionRef, with_defaults


class ControlInterpreter(AbstractInterpreter):
    """The complete abstract interpreter, which runs control ops by `RULES`."""

    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        attributes = with_defaults(op.attributes, op.definition.attributes)
        return (yield from RULES[op.definition](self, op, attributes, operands, scope)) or []

    def expected_trips(self, loop: Op, scope: Scope) -> int:
        return abstract_loops.expected_trips(self, loop, list(map(scope.read, loop.operands)))


def _call(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    return (yield from interpreter.call(attributes["callee"], operands))


def _branch(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    """Simulate `cond` or `case`. Where the selector cannot be followed, a branch is assumed."""
    branches = attributes.get("branches") or (attributes["else"], attributes["then"])
    index = operands.pop(0).as_integer()
    is_out_of_steps = interpreter.steps_left < 0
    must_end_recursion = is_out_of_steps and any(_recurses(interpreter, b, scope) for b in branches)
    if index is not None and 0 <= index < len(branches) and not must_end_recursion:
        return (yield from interpreter.call(branches[index], operands))
    branch = _choose_branch(interpreter, branches, scope)
    interpreter.assumed_branches[branch.name] += max(1, round(interpreter.simulation.stream.scale))
    if must_end_recursion:
        interpreter.assume(op, f"takes @{branch.name}, to end a recursion too long to follow")
    else:
        interpreter.assume(op, f"takes @{branch.name}", "input")
    return (yield from interpreter.call(branch, operands))


def _recurses(interpreter: AbstractInterpreter, branch: FunctionRef, scope: Scope) -> bool:
    """Whether `branch` may call the function that `scope` is running."""
    callees = interpreter.model.reachable(branch.name)
    return any(function.name == scope.function for function in callees)


def _choose_branch(
    interpreter: AbstractInterpreter, branches: Sequence[FunctionRef], scope: Scope
) -> FunctionRef:
    """Return the branch to assume.

    One that does not recurse is preferred. Among those, each is chosen in proportion to how often
    a profile saw it run. Without a profile, the costliest is chosen.
    """

    def preference(branch: FunctionRef) -> tuple[bool, float, int]:
        times_measured = interpreter.scenario.measured_counts.get(branch.name, 0)
        times_assumed = interpreter.assumed_branches[branch.name]
        return (
            not _recurses(interpreter, branch, scope),
            times_measured / (times_assumed + 0.5),  # Webster's method of apportionment.
            sum(op.cost for op in _ops_of(interpreter, branch.name)),
        )

    return max(branches, key=preference)


def _ops_of(interpreter: AbstractInterpreter, name: str) -> Sequence[Op]:
    """Return the ops of the function `name`, including those of its streams."""
    code = interpreter.model.plan.code
    return code.program_order(code.module.functions[name])[0]


def _cast(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    yield Busy(interpreter.overheads.function / 2)
    return list(operands)


def _async(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    yield Busy(interpreter.overheads.stream)
    frame = interpreter.function(attributes["callee"].name, list(operands))
    return [interpreter.simulation.spawn(frame)]


def _allocate(
    interpreter: AbstractInterpreter, op: Op, attributes: Attributes, *_: object
) -> Frame:
    yield Busy(interpreter.overheads.promise / 2 * attributes["num"])
    futures = [Future() for _ in range(attributes["num"])]
    return futures + futures  # A simulated future also serves as its own promise.


def _set_promise(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
    yield Busy(interpreter.overheads.promise / 2)
    value = operands[1] if len(operands) > 1 else None  # A control promise carries none.
    interpreter.simulation.fulfil(operands[0], value)


def _promise_future(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
    """Simulate `promise_future`, which sets a promise from a future in a stream of its own."""

    def forward(promise: Future, future: Future) -> Frame:
        interpreter.simulation.fulfil(promise, (yield from interpreter.wait(future)))

    yield Busy(interpreter.overheads.stream)
    interpreter.simulation.spawn(forward(*operands))


def _await(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
    for future in operands:
        yield from interpreter.wait(future)
    return [future.value for future in operands[: len(op.results)]]


def _try_call(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    """Simulate `try_call`. The attempt is assumed not to fail, but it may time out."""
    simulation, outcome = interpreter.simulation, Attempt()

    def attempt() -> Frame:
        results = yield from interpreter.call(attributes["callee"], list(operands))
        simulation.fulfil(outcome, results)

    yield Busy(interpreter.overheads.async_kernel)
    simulation.spawn(attempt(), outcome)
    if attributes["timeout"] is not None:
        simulation.expire(outcome, attributes["timeout"] * 1e9 * simulation.stream.scale)
    if (results := (yield from interpreter.wait(outcome))) is not None:
        return results
    interpreter.assume(op, f"times out, and calls @{attributes['fallback'].name}", guess=False)
    return (yield from interpreter.call(attributes["fallback"], operands))


def _batch(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    """Simulate a batch of one request, which runs in that request's own call."""
    yield Busy(interpreter.overheads.plain_kernel)
    callee = interpreter.model.plan.module.functions[attributes["callee"].name]
    del operands[len(callee.params) :]
    batcher = batcher_of(interpreter.model.plan.original, op)
    sharers = [batcher] if batcher.shares_passes and interpreter.scenario.batches else []
    if is_joined := batcher.layout is not None and interpreter.scenario.batches:
        axes = control.batch_axes(callee.signature, attributes)
        operand_types = [AbstractValue(x.type, x.data) for x in operands]  # They hold no memory.
        interpreter.simulation.note(BeginJoin(batcher, callee.name, operand_types, axes))
    interpreter.sharers += sharers
    try:
        results = yield from interpreter.call(attributes["callee"], operands)
    finally:
        for sharer in sharers:
            interpreter.sharers.remove(sharer)
    if is_joined:
        interpreter.simulation.note(End())
    return results


def _queue(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    """Simulate any queue op. The sizes of a dequeued item are guessed."""
    if isinstance(op.definition, Control) and op.definition.waits:
        assert scope.placed is not None
        overhead_ns = interpreter.overheads.promise
        start = yield from interpreter.wait_outside(scope.placed, overhead_ns, scope.function)
        interpreter.log(op, start, result=None)
    return [interpreter.guess(op, x.type, operands, scope, i) for i, x in enumerate(op.results)]


def _emit(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    """Simulate `emit`, which drops its item unless the scenario says how long a reader takes."""
    assert scope.placed is not None
    if scope.placed.op_id in interpreter.scenario.times:
        overhead_ns = interpreter.overheads.plain_kernel
        start = yield from interpreter.wait_outside(scope.placed, overhead_ns, scope.function)
    else:
        start = yield from interpreter.compute(scope.placed, Busy(0), scope.function)
    interpreter.log(op, start, result=None)


def _read_variable(
    interpreter: AbstractInterpreter, op: Op, attributes: Attributes, *_: object
) -> Frame:
    yield Busy(0)
    return [AbstractValue.of(attributes["variable"].value).without_elements()]


def _assign_variable(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
    yield Busy(interpreter.overheads.plain_kernel, operands[0].nbytes / COPY_BYTES_PER_NS)


def _update_variable(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
    yield Busy(interpreter.overheads.plain_kernel)
    current = yield from _read_variable(interpreter, op, attributes)
    return (yield from interpreter.call(attributes["callee"], [*current, *operands]))


RULES: dict[object, Callable[[AbstractInterpreter, Op, Attributes, list[Any], Scope], Frame]] = {
    control.CALL: _call,
    control.COND: _branch,
    control.CASE: _branch,
    control.WHILE: abstract_loops.while_loop,
    control.MAP_FN: abstract_loops.map_fn,
    control.ASYNC_WHILE: abstract_loops.async_while,
    control.CAST: _cast,
    control.ASYNC: _async,
    control.ALLOCATE: _allocate,
    control.ALLOCATE_CONTROL: _allocate,
    control.SET_PROMISE: _set_promise,
    control.PROMISE_CONTROL: _set_promise,
    control.PROMISE_FUTURE: _promise_future,
    control.AWAIT: _await,
    control.AWAIT_ALL: _await,
    control.AWAIT_CONTROL: _await,
    control.AWAIT_ALL_CONTROL: _await,
    control.AWAIT_HANDLE: _await,
    control.AWAIT_ALL_HANDLE: _await,
    control.TRY: _try_call,
    control.BATCH: _batch,
    control.READ_VARIABLE: _read_variable,
    control.ASSIGN_VARIABLE: _assign_variable,
    control.UPDATE_VARIABLE: _update_variable,
    control.EMIT: _emit,
    control.ENQUEUE: _queue,
    control.DEQUEUE: _queue,
    control.DEQUEUE_OR: _queue,
    control.CLOSE_QUEUE: _queue,
}
