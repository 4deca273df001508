"""Reverse mode: goes over ops from last to first, and adds up the gradient of each value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlrt.gradients import splitting
from mlrt.gradients.emitter import ScopeEmitter
from mlrt.gradients.flows import CALLS, LOOPS, Flows, Key, Region, Written, no_gradient
from mlrt.gradients.rules import partials
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Location, Op, Value
from mlrt.tracing.scope import Scope
from mlrt_ops import dims, types
from mlrt_ops.gradients.common import zeros
from mlrt_ops.gradients.terms import Term, Update, rt, xp
from mlrt_ops.kernel import Kernel
from mlrt_ops.types import FUTURE, TensorType


def state_error(op: Op, written: Written) -> Exception:
    place = written.place
    what = str(place) if isinstance(place, Cell) else f"queue {types.quote(place)}"
    return no_gradient(op, f"{what} has been written to, and gradients do not flow through state")


class Reverse:
    """The ops are those of `home`. The gradient's go in `scope`: the same, or one inside it."""

    def __init__(self, flows: Flows, home: Scope, scope: Scope) -> None:
        self.flows = flows
        self.ahead = ScopeEmitter(home, home.location)
        self.back = ScopeEmitter(scope, home.location)
        self._totals: dict[Key, Term] = {}
        self._updates: dict[Key, list[tuple[Update, Location]]] = {}
        self._settled: dict[Key, Op] = {}  # The sweep has passed the ops that make these.

    def primal(self, value: Value) -> Term:
        return self.back.term(value, self.ahead.scope)

    def has(self, key: Key) -> bool:
        return key in self._totals or key in self._updates

    def add(self, key: Key, found: Term | Update | None) -> None:
        if found is None:
            return
        if key in self._settled:
            raise no_gradient(self._settled[key], "its streams wait for each other in turn")
        assert not isinstance(key, Written)
        if isinstance(found, Update):
            self._updates.setdefault(key, []).append((found, self.back.location))
            return
        found = self.back.conformed(found, key.type)
        if (total := self._totals.get(key)) is None:
            self._totals[key] = found
        elif not isinstance(key.type, TensorType):
            self._totals[key] = rt.accumulate(total, found)
        elif total.core is total or found.core is found:
            self._totals[key] = total.core + found.core
        else:
            self._totals[key] = (total.core + found.core).broadcast_like(total)

    def total(self, key: Key) -> Term:
        """All of its gradient so far, which may be zeros."""
        total, location = self._totals.get(key) or self._zeros(key), self.back.location
        for update, origin in self._updates.pop(key, ()):
            self.back.location = origin
            total = update.add_to(total)
        self._totals[key], self.back.location = total, location
        return total

    def take(self, key: Key) -> Term:
        """Its total, for a loop that goes on adding to it, and then gives it back."""
        self.total(key)
        return self._totals.pop(key)

    def _zeros(self, key: Key) -> Term:
        assert not isinstance(key, Written)
        if isinstance(key, Cell):
            if isinstance(key.type, TensorType) and dims.static_size(key.type.shape) is not None:
                zero = self.back.integer(0).like(0, key.type.dtype)
                return xp.full(zero, shape=key.type.shape)
            return zeros(*self.back.add(control.READ_VARIABLE, [], {"variable": key}))
        if key.type != FUTURE:
            return zeros(self.primal(key))
        # A function can keep a value for its gradient, but not a future that it has made.
        emitter = self.back if key.op is None else self.ahead
        (value,) = emitter.add(control.AWAIT, [self.primal(key)])
        return zeros(self.back.adopt(value))

    def run(self, ops: Sequence[Op], sources: Iterable[Key]) -> None:
        region = Region(self.flows, ops)
        marks = dict.fromkeys(sources, 1)
        active = region.spread(marks)
        for op in reversed(list(region.in_order())):
            links = [link for link in region.links[op] if op in active and self.has(link[0])]
            self._settled.update((key, op) for key, _ in region.links[op] if type(key) is Value)
            wanted = {key for _, inputs in links for key in inputs if key in active[op]}
            if not wanted:
                continue
            self.ahead.location = self.back.location = op.location
            for key in wanted:
                if isinstance(key, Value) and (origin := region.disguised.get(key)):
                    raise no_gradient(origin, origin.definition.gradient.reason)  # type: ignore[union-attr]
            if isinstance(op.definition, Kernel):
                self._kernel(op, wanted)
            elif op.definition in LOOPS:
                splitting.through_loop(self, op, active[op])
            elif op.definition in CALLS:
                splitting.through_call(self, op, active[op], wanted)
            else:
                self._control(op, links, wanted)

    def _kernel(self, op: Op, wanted: set[Key]) -> None:
        positions = [at for at, value in enumerate(op.operands) if value in wanted]
        given = list(map(self.total, op.results))
        results, operands = (list(map(self.primal, each)) for each in (op.results, op.operands))
        found = partials(self.back, op, positions, given, results, operands)
        for at, partial in zip(positions, found, strict=True):
            self.add(op.operands[at], partial)

    def _control(
        self, op: Op, links: Sequence[tuple[Key, Sequence[Key]]], wanted: set[Key]
    ) -> None:
        for key in wanted:
            if isinstance(key, Written):
                raise state_error(op, key)
        if op.definition is control.UPDATE_VARIABLE:
            raise state_error(op, Written(op.attributes["variable"]))
        if op.definition is control.DEQUEUE_OR:  # Of its default.
            g, blank = self.total(op.results[0]), zeros(self.primal(op.operands[0]))
            self.add(op.operands[0], rt.select(self.primal(op.results[1]), blank, g))
            return
        for output, inputs in links:
            for key in wanted.intersection(inputs):
                self.add(key, self.total(output))


def pull(
    scope: Scope,
    ops: Sequence[Op],
    sources: Sequence[Term],
    targets: Sequence[Term],
    given: Sequence[Term],
) -> list[Term | None]:
    """The gradients of `sources` by these ops of `scope`, if `given` are those of `targets`."""
    sweep = Reverse(Flows(scope.trace), scope, scope)
    keys = sweep.back.values(sources)
    sweep.back.location = ops[0].location if ops else scope.location
    for target, g in zip(targets, given, strict=True):
        sweep.add(sweep.back.value(target), sweep.back.adopt(g))
    sweep.run(ops, keys)
    return [sweep.total(key) if sweep.has(key) else None for key in keys]
