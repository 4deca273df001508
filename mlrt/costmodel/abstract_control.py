"""The control ops, for the abstract interpreter. Loops are in `abstract_loops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt.costmodel import abstract_loops
from mlrt.costmodel.abstract_interpreter import AbstractInterpreter, Scope
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.simulator import Attempt, Busy, Frame, Future
from mlrt.ir import control
from mlrt.ir.graph import Control, Op
from mlrt_ops.core.attributes import Attributes, FunctionRef, with_defaults


class ControlInterpreter(AbstractInterpreter):
    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        attributes = with_defaults(op.attributes, op.definition.attributes)
        return (yield from RULES[op.definition](self, op, attributes, operands, scope)) or []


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
    branches = attributes.get("branches") or (attributes["else"], attributes["then"])
    index = operands.pop(0).number()
    endless = interpreter.steps_left < 0 and any(
        _recurses(interpreter, branch, scope) for branch in branches
    )
    if index is None or endless or not 0 <= index < len(branches):
        chosen = _likeliest(interpreter, branches, scope)
        interpreter.assumed_branches[chosen.name] += max(
            1, round(interpreter.simulation.stream.scale)
        )
        reason = ", to end a recursion too long to follow" if endless else ""
        interpreter.assume(op, f"takes @{chosen.name}{reason}", "" if endless else "input")
    else:
        chosen = branches[index]
    return (yield from interpreter.call(chosen, operands))


def _recurses(interpreter: AbstractInterpreter, branch: FunctionRef, scope: Scope) -> bool:
    return any(
        function.name == scope.function for function in interpreter.model.reachable(branch.name)
    )


def _likeliest(
    interpreter: AbstractInterpreter, branches: Sequence[FunctionRef], scope: Scope
) -> FunctionRef:
    """One that ends any recursion; then each as often as it was seen, or else the costliest."""

    def rank(branch: FunctionRef) -> tuple[bool, float, int]:
        return (
            not _recurses(interpreter, branch, scope),
            interpreter.scenario.seen.get(branch.name, 0)
            / (interpreter.assumed_branches[branch.name] + 0.5),
            sum(op.cost for op in _ops_of(interpreter, branch.name)),
        )

    return max(branches, key=rank)


def _ops_of(interpreter: AbstractInterpreter, name: str) -> Sequence[Op]:
    """The ops of a function and its streams."""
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
    return [
        interpreter.simulation.spawn(
            interpreter.function(attributes["callee"].name, list(operands))
        )
    ]


def _allocate(
    interpreter: AbstractInterpreter, op: Op, attributes: Attributes, *_: object
) -> Frame:
    yield Busy(interpreter.overheads.promise / 2 * attributes["num"])
    return [Future() for _ in range(attributes["num"])] * 2


def _promise(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
    yield Busy(interpreter.overheads.promise / 2)
    interpreter.simulation.fulfil(operands[0], operands[1] if operands[1:] else None)


def _forward(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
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


def _try(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    simulation, outcome = interpreter.simulation, Attempt()

    def attempt() -> Frame:
        simulation.fulfil(
            outcome, (yield from interpreter.call(attributes["callee"], list(operands)))
        )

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
    """A lone request, which runs in its own call."""
    yield Busy(interpreter.overheads.plain_kernel)
    del operands[len(interpreter.model.plan.module.functions[attributes["callee"].name].params) :]
    return (yield from interpreter.call(attributes["callee"], operands))


def _queue(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    scope: Scope,
) -> Frame:
    if isinstance(op.definition, Control) and op.definition.waits:
        assert scope.placed is not None
        overhead_ns = interpreter.overheads.promise
        start = yield from interpreter.wait_outside(scope.placed, overhead_ns, scope.function)
        interpreter.log(op, start, None)
    return [interpreter.guess(op, value.type, operands, scope) for value in op.results]


def _read(interpreter: AbstractInterpreter, op: Op, attributes: Attributes, *_: object) -> Frame:
    yield Busy(0)
    return [AbstractValue.of(attributes["variable"].value).forgotten()]


def _assign(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
    yield Busy(interpreter.overheads.plain_kernel, operands[0].nbytes / 16)


def _update(
    interpreter: AbstractInterpreter,
    op: Op,
    attributes: Attributes,
    operands: list[Any],
    *_: object,
) -> Frame:
    yield Busy(interpreter.overheads.plain_kernel)
    old = yield from _read(interpreter, op, attributes)
    return (yield from interpreter.call(attributes["callee"], [*old, *operands]))


RULES: dict[object, Callable[[AbstractInterpreter, Op, Attributes, list[Any], Scope], Frame]] = {
    control.CALL: _call,
    control.COND: _branch,
    control.CASE: _branch,
    control.WHILE: abstract_loops.while_,
    control.MAP_FN: abstract_loops.map_fn,
    control.ASYNC_WHILE: abstract_loops.async_while,
    control.CAST: _cast,
    control.ASYNC: _async,
    control.ALLOCATE: _allocate,
    control.ALLOCATE_CONTROL: _allocate,
    control.SET_PROMISE: _promise,
    control.PROMISE_CONTROL: _promise,
    control.PROMISE_FUTURE: _forward,
    control.AWAIT: _await,
    control.AWAIT_ALL: _await,
    control.AWAIT_CONTROL: _await,
    control.AWAIT_ALL_CONTROL: _await,
    control.AWAIT_HANDLE: _await,
    control.AWAIT_ALL_HANDLE: _await,
    control.TRY: _try,
    control.BATCH: _batch,
    control.READ_VARIABLE: _read,
    control.ASSIGN_VARIABLE: _assign,
    control.UPDATE_VARIABLE: _update,
    control.ENQUEUE: _queue,
    control.DEQUEUE: _queue,
    control.DEQUEUE_OR: _queue,
    control.CLOSE_QUEUE: _queue,
}
