"""Reverse mode: goes over ops from last to first, and adds up the gradient of each value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlrt.autodiff import residuals
from mlrt.autodiff.activity import (
    CALLS,
    LOOPS,
    Flows,
    Key,
    Link,
    Region,
    Written,
    check_passes,
    no_gradient,
)
from mlrt.autodiff.emitter import ScopeEmitter
from mlrt.autodiff.kernel_vjp import partials
from mlrt.autodiff.stream_splitting import staged
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Location, Op, Value
from mlrt.tracing.scope import Scope
from mlrt_ops.core import dims
from mlrt_ops.core.gradient_rule import SparseCotangent, Term, rt, xp
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import FUTURE, PROMISE, TensorType
from mlrt_ops.gradients.array_ops import zeros


class Reverse:
    """The ops are those of `home`. The gradient's go in `scope`: the same, or one inside it."""

    def __init__(self, flows: Flows, home: Scope, scope: Scope) -> None:
        self.flows = flows
        self.ahead = ScopeEmitter(home, home.location)
        self.back = ScopeEmitter(scope, home.location)
        self._totals: dict[Key, Term] = {}
        self._updates: dict[Key, list[tuple[SparseCotangent, Location]]] = {}
        self._given: dict[Key, Term] = {}

    def primal(self, value: Value) -> Term:
        return self.back.term(value, self.ahead.scope)

    def has(self, key: Key) -> bool:
        return key in self._totals or key in self._updates

    def add(self, key: Key, found: Term | SparseCotangent | None) -> None:
        if found is None:
            return
        assert not isinstance(key, Written)
        if isinstance(found, SparseCotangent):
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
        """Its total, which starts again from nothing."""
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
        """Where streams wait for each other in turn, a future gets some of its gradient after its
        stream has been passed. All is linear, so another round takes that part further."""
        region, marks = staged(self.flows, self.ahead, ops), dict.fromkeys(sources, 1)
        kept: dict[Key, list[Term]] = {key: [] for key in marks}
        active = region.spread(marks)
        order = [op for op in reversed(list(region.in_order())) if op in active]
        outputs = {op: [key for key, _ in region.links[op] if type(key) is Value] for op in order}
        rounds = 1 + sum(key.type in (FUTURE, PROMISE) for op in order for key in outputs[op])
        for _ in range(rounds):
            for op in order:
                if links := [link for link in region.links[op] if self.has(link[0])]:
                    self.ahead.location = self.back.location = op.location
                    self._given = {key: self.take(key) for key, _ in links}
                    for key in self._given.keys() & kept.keys():
                        kept[key].append(self._given[key])
                    self._through(region, op, links, active[op])
            if not (late := [op for op in order if any(map(self.has, outputs[op]))]):
                break
        else:
            raise no_gradient(late[0], "its streams may wait for each other in a circle")
        for key, parts in kept.items():
            for part in parts:
                self.add(key, part)

    def is_given(self, output: Key) -> bool:
        return output in self._given

    def given(self, output: Key) -> Term:
        """The gradient of an output of the op that the sweep is at."""
        return self._given.get(output) or self._zeros(output)

    def _through(self, region: Region, op: Op, links: Sequence[Link], active: set[Key]) -> None:
        wanted = {key for _, inputs in links for key in inputs if key in active}
        region.refuse_disguised(wanted)
        if not wanted:
            return
        if isinstance(op.definition, Kernel):
            self._kernel(op, wanted)
        elif op.definition in LOOPS:
            residuals.through_loop(self, op, active)
        elif op.definition in CALLS:
            residuals.through_call(self, op, active, wanted)
        else:
            self._control(op, links, wanted)

    def _kernel(self, op: Op, wanted: set[Key]) -> None:
        positions = [at for at, value in enumerate(op.operands) if value in wanted]
        given = list(map(self.given, op.results))
        results, operands = (list(map(self.primal, each)) for each in (op.results, op.operands))
        found = partials(self.back, op, positions, given, results, operands)
        for at, partial in zip(positions, found, strict=True):
            self.add(op.operands[at], partial)

    def _control(self, op: Op, links: Sequence[Link], wanted: set[Key]) -> None:
        check_passes(op, wanted)
        if op.definition is control.DEQUEUE_OR:  # Of its default.
            g, blank = self.given(op.results[0]), zeros(self.primal(op.operands[0]))
            self.add(op.operands[0], rt.select(self.primal(op.results[1]), blank, g))
            return
        for output, inputs in links:
            for key in wanted.intersection(inputs):
                self.add(key, self.given(output))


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
