"""Reverse mode through the ops that call functions.

A function is split in two. The first half is the function itself, made to hand out the values that
the gradient needs: as results, in lists (of one item for each trip, or of one if the branch is
taken), or through promises. The second half is copied into the caller's gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from mlrt.autodiff import loop_lowering
from mlrt.autodiff.activity import End, Key, Written, arguments, no_gradient, outlets, outlets_of
from mlrt.autodiff.emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt.passes.simplify import live_ops
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.gradient_rule import Term, rt
from mlrt_ops.core.types import TENSOR, Type

if TYPE_CHECKING:
    from mlrt.autodiff.reverse_mode import Reverse


class Split:
    def __init__(self, caller: Reverse, op: Op, name: str) -> None:
        self._caller, self._op, self._name = caller, op, name
        function = caller.flows.function(name)
        self.ahead, self.params, self.returns = loop_lowering.copied(caller.flows.trace, function)
        self.outlets = outlets(self.returns, self.params)

    def key(self, end: End) -> Key:
        return self.params[end] if isinstance(end, int) else end

    def differentiate(
        self, active: Sequence[End], seeded: Sequence[Key], wanted: Sequence[End], fill: bool = True
    ) -> None:
        """The second half takes gradients for `seeded` and gives those of `wanted`: all of them
        with `fill`, and else None for zeros."""
        flows, back = self._caller.flows, self.ahead.inner()
        sweep = type(self._caller)(flows, self.ahead.scope, back.scope)
        seeds = [sweep.back.parameter(gradient_type(key)) for key in seeded]
        for key, seed in zip(seeded, seeds, strict=True):
            sweep.add(key, seed)
        with flows.inside(self._name, self._op):
            sweep.run(list(self.ahead.scope.builder.ops), map(self.key, active))
        keys = list(map(self.key, wanted))
        self.seeds = back.values(seeds)
        self._found = [back.value(sweep.total(k)) if fill or sweep.has(k) else None for k in keys]
        self._ops = live_ops(back.scope.builder.ops, filter(None, self._found))
        used = {*self._found, *(value for op in self._ops for value in op.operands)}
        self._needs = {old: new for old, new in back.scope.captures.items() if new in used}

    def saved(self, fixed: Sequence[Value]) -> list[Value]:
        """What the second half needs from the first, besides parameters that the caller has."""
        known = set(fixed)
        return [value for value in self._needs if value not in known]

    def finish(self, params: Sequence[Value], returns: Sequence[Value]) -> FunctionRef:
        return self.ahead.scope.finish(self._name, [*self.params, *params], returns)

    def replay(
        self, emitter: ScopeEmitter, seeds: Sequence[Term], supply: Callable[[Value], Term]
    ) -> list[Any]:
        pairs = [*zip(self.seeds, seeds, strict=True)]
        pairs += [(new, supply(old)) for old, new in self._needs.items()]
        new = {own: emitter.value(emitter.cast(emitter.adopt(x), own.type)) for own, x in pairs}
        emitter.replay(self._ops, new)
        return [value and emitter.term(new[value]) for value in self._found]


def gradient_type(key: Key) -> Type:
    assert not isinstance(key, Written)
    return types.map_dims(key.type, lambda dim: dim) if types.is_data(key.type) else TENSOR


@contextlib.contextmanager
def before(emitter: ScopeEmitter, op: Op) -> Iterator[None]:
    """What is emitted meanwhile goes in front of `op`."""
    ops = emitter.scope.builder.ops
    start = len(ops)
    yield
    added, at = ops[start:], next(at for at in range(start - 1, -1, -1) if ops[at] is op)
    ops[at:] = [*added, *ops[at:start]]


def _empty(emitter: ScopeEmitter, like: Value) -> Term:
    return emitter.emit("mlrt.list", [], {"element": types.anonymous(like.type)})


def ends_of(op: Op, keys: set[Key]) -> list[End]:
    """The arguments' positions and the state among `keys`, in an order that repeats."""
    cells = sorted((key for key in keys if isinstance(key, Cell)), key=lambda cell: cell.serial)
    positions = [at for at, value in enumerate(arguments(op)) if value in keys]
    return [*positions, *cells, *(key for key in keys if isinstance(key, Written))]


def _give(sweep: Reverse, op: Op, ends: Sequence[End], found: Sequence[Term | None]) -> None:
    taken = arguments(op)
    for end, term in zip(ends, found, strict=True):
        sweep.add(taken[end] if isinstance(end, int) else end, term)


def through_call(sweep: Reverse, op: Op, active: set[Key], wanted: set[Key]) -> None:
    outputs, taken = outlets_of(op), arguments(op)
    seeded = [at for at, key in enumerate(outputs) if sweep.is_given(key)]
    seeds = [sweep.given(outputs[at]) for at in seeded]
    ends = [end for end in ends_of(op, wanted) if not isinstance(end, Written)]
    splits = [Split(sweep, op, name) for name in callees(op)]
    is_plain = op.definition in (control.CALL, control.ASYNC)
    for split in splits:
        keys = [split.outlets[at] for at in seeded]
        split.differentiate(ends_of(op, active), keys, ends, fill=not is_plain)
    saved = [value for split in splits for value in split.saved(split.params)]
    keep: dict[Any, Any] = {control.CALL: _keep_in_results, control.ASYNC: _keep_in_futures}
    kept = keep.get(op.definition, _keep_in_lists)(sweep.ahead, op, splits, saved)
    known = dict(zip(saved, kept, strict=False))

    def second_half(split: Split, emitter: ScopeEmitter) -> list[Any]:
        operands = dict(zip(split.params, map(sweep.primal, taken), strict=True))

        def supply(value: Value) -> Term:
            if value in operands or is_plain:
                return operands.get(value) or known[value]
            return rt.list_get(emitter.adopt(known[value]), emitter.integer(0))

        return split.replay(emitter, seeds, supply)

    if is_plain:
        return _give(sweep, op, ends, second_half(splits[0], sweep.back))
    branches = [sweep.back.inner() for _ in splits]
    returns = [e.values(second_half(s, e)) for s, e in zip(splits, branches, strict=True)]
    inputs = list({value: None for branch in branches for value in branch.scope.captures})
    halves = [
        branch.scope.finish("backward", list(map(branch.scope.capture, inputs)), values)
        for branch, values in zip(branches, returns, strict=True)
    ]
    chooser = kept[-1] if op.definition is control.TRY else sweep.primal(op.operands[0])
    definition = control.COND if op.definition is control.COND else control.CASE
    operands = [chooser, *map(sweep.back.term, inputs)]
    _give(sweep, op, ends, sweep.back.add(definition, operands, naming(definition, halves)))


def callees(op: Op) -> list[str]:
    """In the order of the op's definition, which need not be that of its attributes."""
    settings = (op.attributes.get(name) for name in op.definition.attributes)
    flat = (ref for each in settings for ref in (each if isinstance(each, tuple) else (each,)))
    return [ref.name for ref in flat if isinstance(ref, FunctionRef)]


def naming(definition: Any, functions: Sequence[FunctionRef]) -> dict[str, Any]:
    """The attributes that give a control op these functions."""
    if definition is control.CASE:
        return {"branches": tuple(functions)}
    return dict(zip(definition.attributes, functions, strict=False))


def _keep_in_results(
    caller: ScopeEmitter, op: Op, splits: Sequence[Split], saved: Sequence[Value]
) -> list[Term]:
    (split,) = splits
    return caller.reissue(op, op.operands, {"callee": split.finish([], [*split.returns, *saved])})


def _keep_in_futures(
    caller: ScopeEmitter, op: Op, splits: Sequence[Split], saved: Sequence[Value]
) -> list[Term]:
    (split,) = splits
    params = [split.ahead.parameter(types.PROMISE) for _ in saved]
    for promise, value in zip(params, saved, strict=True):
        split.ahead.add(control.SET_PROMISE, [promise, split.ahead.term(value)])
    with before(caller, op):
        promises, futures = loop_lowering.futures(caller, len(saved))
    callee = split.finish(split.ahead.values(params), [])
    caller.reissue(op, [*op.operands, *caller.values(promises)], {"callee": callee})
    pairs = zip(futures, saved, strict=True)
    return [caller.add(control.AWAIT, [f], {}, [types.anonymous(x.type)])[0] for f, x in pairs]


def _keep_in_lists(
    caller: ScopeEmitter, op: Op, splits: Sequence[Split], saved: Sequence[Value]
) -> list[Term]:
    """A `try_call` also says, last, which of its functions gave the results."""
    halves = []
    for index, split in enumerate(splits):
        own, ahead = set(split.saved(split.params)), split.ahead
        lists = [rt.list(ahead.term(x)) if x in own else _empty(ahead, x) for x in saved]
        lists += [ahead.integer(index)] if op.definition is control.TRY else []
        halves.append(split.finish([], [*split.returns, *ahead.values(lists)]))
    return caller.reissue(op, op.operands, naming(op.definition, halves))


def trip_ends(summary: dict[End, set[End]], op: Op, active: set[Key]) -> list[End]:
    """What is active as some trip begins."""
    first = ends_of(op, active)
    later = [end for end, inputs in summary.items() if not inputs.isdisjoint(first)]
    if op.definition is control.MAP_FN:
        later = [end for end in later if not isinstance(end, int)]
    return list(dict.fromkeys([*first, *later]))


def through_loop(sweep: Reverse, op: Op, active: set[Key]) -> None:
    summary, taken = sweep.flows.of_callees(op), arguments(op)
    if any(value.type == types.PROMISE for value in taken):
        raise no_gradient(op, "it carries a promise")
    ends = trip_ends(summary, op, active)
    seeded = [at for at, result in enumerate(op.results) if sweep.is_given(result)]
    needed = {end for at in seeded for end in summary[at]}
    state = [end for end in ends if end in needed and not isinstance(end, Written)]
    split, is_map = Split(sweep, op, op.attributes["body"].name), op.definition is control.MAP_FN
    if is_map:
        rows = [sweep.given(op.results[at]) for at in seeded]
        start = [sweep.take(taken[end] if isinstance(end, int) else end) for end in state]
        keys = [*map(split.key, state), *(split.returns[at] for at in seeded)]
        fixed = split.params
    else:
        rows = []
        start = [sweep.given(op.results[e]) if isinstance(e, int) else sweep.take(e) for e in state]
        keys = [split.returns[end] if isinstance(end, int) else end for end in state]
        fixed = [old for old, new in zip(split.params, split.returns, strict=False) if old is new]
    split.differentiate(ends, keys, state)
    saved = split.saved(fixed) or [split.ahead.value(split.ahead.integer(0))]  # To count trips.
    keep = _keep_in_results_of_map if is_map else _keep_in_state
    lists = dict(zip(saved, keep(sweep.ahead, op, split, saved), strict=True))
    operands = dict(zip(split.params, map(sweep.primal, taken), strict=True))

    body = sweep.back.inner()
    left = body.parameter(control.INDEX)
    params = [body.parameter(types.anonymous(seed.type)) for seed in split.seeds[: len(state)]]
    index = left - 1

    def supply(value: Value) -> Term:
        if value in lists:
            return rt.list_get(body.adopt(lists[value]), index)
        return index if is_map and value is split.params[0] else operands[value]

    seeds = [*params, *(rt.list_get(body.adopt(row), index) for row in rows)]
    returns = [index, *split.replay(body, seeds, supply), index > 0]
    count = rt.list_length(sweep.back.adopt(lists[saved[0]])).astype(dtypes.I64)
    begin = [count, *start, count > 0]
    found = loop_lowering.loop(sweep.back, body, "backward", begin, [left, *params], returns)
    _give(sweep, op, state, found[1:])


def _keep_in_results_of_map(
    caller: ScopeEmitter, op: Op, split: Split, saved: Sequence[Value]
) -> list[Term]:
    return caller.reissue(op, op.operands, {"body": split.finish([], [*split.returns, *saved])})


def _keep_in_state(
    caller: ScopeEmitter, op: Op, split: Split, saved: Sequence[Value]
) -> list[Term]:
    with before(caller, op):
        empty = [_empty(caller, value) for value in saved]
    ahead, (*state, again) = split.ahead, split.returns
    params = [ahead.parameter(items.type) for items in empty]
    longer = ahead.values(map(rt.list_append, params, map(ahead.term, saved)))
    body = split.finish(ahead.values(params), [*state, *longer, again])
    return caller.reissue(op, [*op.operands, *caller.values(empty)], {"body": body})
