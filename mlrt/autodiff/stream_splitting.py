"""Cuts streams that wait for each other in turn, such as replicas, into stages that do not.

The sweep takes a stream as one op, so it would pass again over all of one that sends a value and
then waits for the answer. Each stage is a stream of its own, which joins the one before it and gets
what it needs of the earlier ones through futures. So they do what the stream did, in its order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlrt.autodiff import loop_lowering
from mlrt.autodiff.activity import Flows, Region
from mlrt.autodiff.emitter import ScopeEmitter
from mlrt.autodiff.residuals import before
from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.tracing.scope import Scope
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.types import FUTURE, HANDLE, PROMISE


def staged(flows: Flows, home: ScopeEmitter, ops: Sequence[Op]) -> Region:
    """The region of these ops of `home`, with the stages that had to be added to it."""
    region = Region(flows, ops)
    if not _has_cycle(region):
        return region
    longer: list[Op] = []
    for op in ops:
        if op.definition is control.ASYNC:
            longer += _stage(flows, home, op)
        longer.append(op)
    return Region(flows, longer)


def _has_cycle(region: Region) -> bool:
    used: set[object] = set()
    for op in region.in_order() if region.is_concurrent else ():
        used.update(key for _, inputs in region.links[op] for key in inputs)
        if any(type(key) is Value and key in used for key, _ in region.links[op]):
            return True
    return False


def _cuts(function: Function) -> list[int]:
    """Before each wait for the outside that follows a promise to it."""
    last_use = {value: at for at, op in enumerate(function.ops) for value in op.operands}
    cuts, has_sent, busy_until = [], False, -1
    for at, op in enumerate(function.ops):
        given = {value.type for value in op.operands if value.op is None}
        # Its own handles and promises must be used up first.
        if FUTURE in given and has_sent and busy_until < at:
            cuts.append(at)
            has_sent = False
        has_sent |= PROMISE in given
        for value in op.results:
            if not types.is_data(value.type):
                busy_until = max(busy_until, last_use.get(value, at))
    return cuts


def _stage(flows: Flows, home: ScopeEmitter, op: Op) -> list[Op]:
    """Makes `op` the last stage, and returns the ops that are put in front of it."""
    function = flows.function(op.attributes["callee"].name)
    if not (cuts := _cuts(function)):
        return []
    stages = [function.ops[a:b] for a, b in itertools.pairwise([0, *cuts, len(function.ops)])]
    received = [_taken_by(stage) for stage in stages]
    carried = list(dict.fromkeys(value for each in received for value in each))
    argument = dict(zip(function.params, op.operands, strict=True))
    recorded, home.location = home.scope.builder.ops, op.location
    start = len(recorded)
    with before(home, op):
        promises, futures = (
            dict(zip(carried, home.values(ends), strict=True))
            for ends in loop_lowering.futures(home, len(carried))
        )
        previous: list[Value] = []
        for stage, taken in zip(stages, received, strict=True):
            used = {value for each in stage for value in each.operands}
            params = [x for x in function.params if x in used or types.is_data(x.type)]
            sent = [value for each in stage for value in each.results if value in promises]
            callee = _function(flows, function, stage, params, taken, sent, bool(previous))
            operands = [
                *(argument[value] for value in params),
                *(futures[value] for value in taken),
                *(promises[value] for value in sent),
                *previous,
            ]
            if stage is not stages[-1]:
                inputs = map(home.term, operands)
                previous = home.values(home.add(control.ASYNC, inputs, {"callee": callee}))
        added = recorded[start:]
    home.reissue(op, operands, {"callee": callee})
    return added


def _taken_by(stage: Sequence[Op]) -> list[Value]:
    """What earlier stages have computed for it."""
    inside = set(stage)
    used = dict.fromkeys(value for op in stage for value in op.operands)
    return [x for x in used if x.op is not None and x.op not in inside and x.constant is None]


def _function(
    flows: Flows,
    whole: Function,
    ops: Sequence[Op],
    params: Sequence[Value],
    taken: Sequence[Value],
    sent: Sequence[Value],
    follows: bool,
) -> FunctionRef:
    place = ops[0].location
    scope = Scope(flows.trace, place)
    builder = scope.builder
    declared = dict(zip(whole.params, whole.signature.params, strict=True))
    new = {value: builder.parameter(declared[value].type) for value in params}
    futures = [builder.parameter(FUTURE) for _ in taken]
    promises = [builder.parameter(PROMISE) for _ in sent]
    handles = [builder.parameter(HANDLE)] if follows else []
    ports = [*new.values(), *futures, *promises, *handles]
    if follows:
        builder.emit(control.AWAIT_HANDLE, handles, {}, place)
    for value, future in zip(taken, futures, strict=True):
        (new[value],) = builder.emit(control.AWAIT, [future], {}, place, [types.public(value.type)])
    for op in ops:
        for value in op.operands:
            if value not in new and value.op is not None:
                (new[value],) = builder.copy(value.op, [])
        new.update(zip(op.results, builder.copy(op, [new[x] for x in op.operands]), strict=True))
    for value, promise in zip(sent, promises, strict=True):
        builder.emit(control.SET_PROMISE, [promise, new[value]], {}, place)
    return scope.finish(f"{whole.name}_stage", ports, [])
