"""The control ops, in a rehearsal. Loops have a file of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt.costmodel import abstract_loops
from mlrt.costmodel.abstract_interpreter import AbstractInterpreter, Scope
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.simulator import Attempt, Busy, Frame, Future
from mlrt.ir import control
from mlrt.ir.graph import Control, Op
from mlrt_ops.core import attributes
from mlrt_ops.core.attributes import Attributes, FunctionRef


class RehearsedControl(AbstractInterpreter):
    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        given = attributes.with_defaults(op.attributes, op.definition.attributes)
        return (yield from ACTS[op.definition](self, op, given, operands, scope)) or []


def _call(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    return (yield from play.call(given["callee"], operands))


def _branch(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    branches = given.get("branches") or (given["else"], given["then"])
    index = operands.pop(0).number()
    endless = play.steps_left < 0 and any(_recurses(play, branch, scope) for branch in branches)
    if index is None or endless or not 0 <= index < len(branches):
        chosen = _likeliest(play, branches, scope)
        play.branched[chosen.name] += max(1, round(play.simulation.stream.scale))
        reason = ", to end a recursion too long to follow" if endless else ""
        play.assume(op, f"takes @{chosen.name}{reason}", "" if endless else "input")
    else:
        chosen = branches[index]
    return (yield from play.call(chosen, operands))


def _recurses(play: AbstractInterpreter, branch: FunctionRef, scope: Scope) -> bool:
    return any(function.name == scope.function for function in play.script.reach(branch.name))


def _likeliest(
    play: AbstractInterpreter, branches: Sequence[FunctionRef], scope: Scope
) -> FunctionRef:
    """One that ends any recursion; then each as often as it was seen, or else the costliest."""

    def rank(branch: FunctionRef) -> tuple[bool, float, int]:
        return (
            not _recurses(play, branch, scope),
            play.scenario.seen.get(branch.name, 0) / (play.branched[branch.name] + 0.5),
            sum(op.cost for op in play.script.unsplit(branch.name).ops),
        )

    return max(branches, key=rank)


def _cast(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    yield Busy(play.overheads.function / 2)
    return list(operands)


def _async(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    yield Busy(play.overheads.stream)
    return [play.simulation.spawn(play.function(given["callee"].name, list(operands)))]


def _allocate(play: AbstractInterpreter, op: Op, given: Attributes, *_: object) -> Frame:
    yield Busy(play.overheads.promise / 2 * given["num"])
    return [Future() for _ in range(given["num"])] * 2


def _promise(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], *_: object
) -> Frame:
    yield Busy(play.overheads.promise / 2)
    play.simulation.fulfil(operands[0], operands[1] if operands[1:] else None)


def _forward(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], *_: object
) -> Frame:
    def forward(promise: Future, future: Future) -> Frame:
        play.simulation.fulfil(promise, (yield from play.wait(future)))

    yield Busy(play.overheads.stream)
    play.simulation.spawn(forward(*operands))


def _await(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], *_: object
) -> Frame:
    for future in operands:
        yield from play.wait(future)
    return [future.value for future in operands[: len(op.results)]]


def _try(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    simulation, outcome = play.simulation, Attempt()

    def attempt() -> Frame:
        simulation.fulfil(outcome, (yield from play.call(given["callee"], list(operands))))

    yield Busy(play.overheads.async_kernel)
    simulation.spawn(attempt(), outcome)
    if given["timeout"] is not None:
        simulation.expire(outcome, given["timeout"] * 1e9 * simulation.stream.scale)
    if (results := (yield from play.wait(outcome))) is not None:
        return results
    play.assume(op, f"times out, and calls @{given['fallback'].name}", guess=False)
    return (yield from play.call(given["fallback"], operands))


def _batch(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    """A lone request, which runs in its own call."""
    yield Busy(play.overheads.plain_kernel)
    del operands[len(play.script.unsplit(given["callee"].name).params) :]
    return (yield from play.call(given["callee"], operands))


def _queue(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], scope: Scope
) -> Frame:
    if isinstance(op.definition, Control) and op.definition.waits:
        play.log(op, (yield from play.outside(op, play.overheads.promise, scope)), None)
    return [play.guess(op, value.type, operands, scope) for value in op.results]


def _read(play: AbstractInterpreter, op: Op, given: Attributes, *_: object) -> Frame:
    yield Busy(0)
    return [AbstractValue.of(given["variable"].value).forgotten()]


def _assign(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], *_: object
) -> Frame:
    yield Busy(play.overheads.plain_kernel, operands[0].nbytes / 16)


def _update(
    play: AbstractInterpreter, op: Op, given: Attributes, operands: list[Any], *_: object
) -> Frame:
    yield Busy(play.overheads.plain_kernel)
    old = yield from _read(play, op, given)
    return (yield from play.call(given["callee"], [*old, *operands]))


ACTS: dict[object, Callable[[AbstractInterpreter, Op, Attributes, list[Any], Scope], Frame]] = {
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
