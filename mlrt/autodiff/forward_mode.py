"""Forward mode: after each op come those that compute the tangents of its results.

A function takes and gives tangents beside its values, and each promise has a twin for the tangent.
So nothing is kept for later, however long a loop runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.autodiff import loop_lowering
from mlrt.autodiff.activity import (
    CALLS,
    LOOPS,
    End,
    Flows,
    Key,
    Link,
    Region,
    Written,
    arguments,
    channel,
    check_passes,
    no_gradient,
    outlets_of,
)
from mlrt.autodiff.emitter import ScopeEmitter
from mlrt.autodiff.kernel_vjp import partials
from mlrt.autodiff.residuals import callees, ends_of, gradient_type, naming, trip_ends
from mlrt.autodiff.reverse_mode import Reverse
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.gradient_rule import LinearRule, Term, rt
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import FUTURE, PROMISE, Type


class Forward:
    def __init__(self, flows: Flows, emitter: ScopeEmitter, tangents: dict[Key, Term]) -> None:
        """`tangents` has those of the sources, and gains the rest. That of a promise, or of a
        future, is its twin."""
        self._flows, self._emitter, self.tangents = flows, emitter, tangents

    def tangent(self, value: Value) -> Term:
        """Zeros, if it has none."""
        if value in self.tangents:
            return self.tangents[value]
        term = self._emitter.term(value)
        if value.type != FUTURE:
            return rt.zeros_like(term)
        (held,) = self._emitter.add(control.AWAIT, [term])
        return loop_lowering.fulfilled(self._emitter, [rt.zeros_like(held)])[0]

    def run(self, ops: Sequence[Op], targets: Sequence[Key], state: Sequence[Written] = ()) -> None:
        """`ops` are the last of the scope. Only what `targets` depend on gets a tangent."""
        region, emitter = Region(self._flows, ops), self._emitter
        sources = [key for key in self.tangents if getattr(key, "type", None) != PROMISE]
        marks: dict[Key, int] = dict.fromkeys([*sources, *state], 1)
        active, needed = region.spread(marks), region.needed_for(targets)
        recorded = emitter.scope.builder.ops
        del recorded[len(recorded) - len(ops) :]
        flowing = {key for key in needed if marks.get(key)}
        # A promise that was made before these ops needs a twin too.
        used = (x for op in ops for x in op.operands if x.type == PROMISE)
        self._twin([x for x in used if x.op is not None and x.op not in region.links], flowing)
        for op in ops:
            emitter.location = op.location
            links = [link for link in region.links[op] if link[0] in needed]
            moving = {key for _, inputs in links for key in inputs if key in active.get(op, ())}
            region.refuse_disguised(moving)
            twinned = any(x.type == PROMISE and x in self.tangents for x in op.operands)
            if op.definition in (*CALLS, *LOOPS) and (moving or twinned):
                self._call(op, active.get(op, set()), moving, needed)
                continue
            recorded.append(op)
            if op.definition is control.ALLOCATE:
                self._twin(op.results[: len(op.results) // 2], flowing)
            elif twinned:
                emitter.add(op.definition, map(self.tangent, op.operands))
            elif moving and isinstance(op.definition, Kernel):
                region.refuse_disguised(output for output, _ in links)
                self._kernel(op, op.definition, moving)
            elif moving:
                self._control(op, links, moving)

    def _twin(self, promises: Sequence[Value], wanted: set[Key]) -> None:
        for promise in promises:
            if (future := channel(promise)) in wanted:
                (self.tangents[promise],), (self.tangents[future],) = loop_lowering.futures(
                    self._emitter, 1
                )

    def _set(self, value: Value, tangent: Term) -> None:
        self.tangents[value] = self._emitter.conformed(tangent, value.type)

    def _kernel(self, op: Op, kernel: Kernel, moving: set[Key]) -> None:
        emitter = self._emitter
        positions = [at for at, x in enumerate(op.operands) if x in moving and x in self.tangents]
        if not positions:
            return
        results, operands = (list(map(emitter.term, each)) for each in (op.results, op.operands))
        if isinstance(kernel.gradient, LinearRule):
            summands = kernel.gradient.summands or range(len(operands))
            given = [
                self.tangent(value) if at in summands else operands[at]
                for at, value in enumerate(op.operands)
            ]
            self._set(op.results[0], *emitter.add(kernel, given, op.attributes))
            return
        # The rule is linear in the result's gradient, so its own gradient is its transpose.
        dummies = [rt.zeros_like(result) for result in results]
        ops = emitter.scope.builder.ops
        start, first = len(ops), Reverse(self._flows, emitter.scope, emitter.scope)
        first.back.location = op.location
        found = partials(emitter, op, positions, dummies, results, operands)
        for at, partial in zip(positions, found, strict=True):
            first.add(op.operands[at], partial)
        keys = [key for key in dict.fromkeys(op.operands[at] for at in positions) if first.has(key)]
        totals = emitter.values(map(first.total, keys))
        rule, second = ops[start:], Reverse(self._flows, emitter.scope, emitter.scope)
        second.back.location = op.location
        for key, total in zip(keys, totals, strict=True):
            second.add(total, self.tangents[key])
        second.run(rule, emitter.values(dummies))
        for value, dummy in zip(op.results, emitter.values(dummies), strict=True):
            if second.has(dummy):
                self._set(value, emitter.adopt(second.total(dummy)))

    def _control(self, op: Op, links: Sequence[Link], moving: set[Key]) -> None:
        emitter = self._emitter
        if not op.results:
            return
        check_passes(op, moving)
        for output, inputs in links:
            for key in moving.intersection(inputs).intersection(self.tangents):
                assert isinstance(output, Value)
                found = self.tangents[key]
                if op.definition in (control.AWAIT, control.AWAIT_ALL):
                    (found,) = emitter.add(
                        control.AWAIT, [found], {}, [types.anonymous(output.type)]
                    )
                elif op.definition is control.DEQUEUE_OR:
                    blank = rt.zeros_like(emitter.term(output))
                    found = rt.select(emitter.term(op.results[1]), blank, found)
                self._set(output, found)

    def _call(self, op: Op, active: set[Key], moving: set[Key], needed: set[Key]) -> None:
        emitter, taken, outputs = self._emitter, arguments(op), outlets_of(op)
        summary = self._flows.of_callees(op)
        ends = trip_ends(summary, op, active) if op.definition in LOOPS else ends_of(op, active)
        count = len(outputs) - sum(value.type == PROMISE for value in taken)
        wanted = [
            at for at in range(count) if outputs[at] in needed and not summary[at].isdisjoint(ends)
        ]
        state = [end for end in ends if isinstance(end, Written)]
        if op.definition is control.WHILE:
            if any(value.type == PROMISE for value in taken):
                raise no_gradient(op, "it carries a promise")
            used = {end for at in wanted for end in summary[at]}
            ends = [end for end in ends if end in used and not isinstance(end, Written)]
        else:
            keys = {key for key in moving if key in self.tangents}
            ends = ends_of(
                op, keys | {x for x in taken if x.type == PROMISE and x in self.tangents}
            )
        given = [self.tangent(taken[e]) if isinstance(e, int) else self.tangents[e] for e in ends]
        functions = [self._function(op, name, ends, state, wanted) for name in callees(op)]
        operands = [*op.operands, *emitter.values(given)]
        gained = emitter.reissue(op, operands, naming(op.definition, functions))
        emitter.scope.builder.ops.append(op)
        for at, tangent in zip(
            ends if op.definition is control.WHILE else wanted, gained, strict=True
        ):
            if isinstance(at, int):
                self._set(outputs[at], tangent)

    def _function(
        self,
        op: Op,
        name: str,
        ends: Sequence[End],
        state: Sequence[Written],
        wanted: Sequence[int],
    ) -> FunctionRef:
        inner, params, returns = loop_lowering.copied(self._flows.trace, self._flows.function(name))
        keys: list[Key] = [params[end] if isinstance(end, int) else end for end in ends]
        kinds = list(map(_tangent_type, keys))
        twins = list(map(inner.parameter, kinds))
        sweep = Forward(self._flows, inner, dict(zip(keys, twins, strict=True)))
        is_loop = op.definition is control.WHILE
        targets: list[Key] = [
            returns[end] if isinstance(end, int) else end for end in (ends if is_loop else wanted)
        ]
        promises = [key for key, kind in zip(keys, kinds, strict=True) if kind == PROMISE]
        with self._flows.inside(name, op):
            sweep.run(list(inner.scope.builder.ops), [*targets, *promises], state)
        found = inner.values(
            sweep.tangents[key] if isinstance(key, Cell) else sweep.tangent(key)  # type: ignore[arg-type]
            for key in targets
        )
        split = len(returns) - is_loop  # A loop's condition stays last.
        every = [*returns[:split], *found, *returns[split:]]
        return inner.scope.finish(name, [*params, *inner.values(twins)], every)


def _tangent_type(key: Key) -> Type:
    return (
        key.type if isinstance(key, Value) and not types.is_data(key.type) else gradient_type(key)
    )
