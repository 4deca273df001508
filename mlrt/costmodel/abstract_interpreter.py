"""Walks a program's functions with ghosts for values, as frames for a `Simulation` to schedule."""

from __future__ import annotations

import abc
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.bytecode.registers import Bytecode
from mlrt.costmodel import abstract_values
from mlrt.costmodel.abstract_values import AbstractValue, Buffer
from mlrt.costmodel.features import CostFeatures
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.scenario import Assumption, Scenario
from mlrt.costmodel.script import Plan, Script, Taped
from mlrt.costmodel.simulator import Busy, Chain, Frame, Future, Outside, Simulation
from mlrt.errors import InputError
from mlrt.eventlog.recording import Entered
from mlrt.formatting import duration
from mlrt.ir.graph import Op, Value
from mlrt.ir.op_ids import OpId
from mlrt.plan import fusion_groups
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.plan.inline import UNSPLIT_NS
from mlrt_ops.core import dims
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType, Type

SPARE_STEPS = 20_000  # Beyond one for each op. Then loops are sampled, and recursion ends.
_VARIES = " (the first time; later ones differ)"
_BYTES_PER_NS = 20  # Python's own work fills the caches too.


@attrs.define
class Tally:
    count: float = 0
    work_ns: float = 0  # On one worker.
    taken_ns: float = 0  # In this simulation.
    flops: float = 0
    bytes: float = 0
    loads: Sequence[CostFeatures] = ()  # Of its last run.


class Scope:
    """One call of a function: its live values, and the sizes of its named dimensions."""

    def __init__(self, function: str) -> None:
        self.function = function
        self.values: dict[Value, Any] = {}
        self.sizes: dict[str, int] = {}
        self.loops: list[Future] = []  # Pipelined ones, which it joins before it returns.

    def read(self, value: Value) -> Any:
        return (
            self.values[value]
            if value.constant is None
            else AbstractValue(value.type, value.constant)
        )

    def write(self, made: Sequence[Value], results: Sequence[Any]) -> None:
        for value, result in zip(made, results, strict=True):
            self.values[value] = result
            actual = getattr(getattr(result, "type", None), "shape", ())
            for dim, size in zip(getattr(value.type, "shape", ()), actual, strict=False):
                if not isinstance(dim, int) and dim.name is not None:
                    self.sizes.setdefault(dim.name, size)

    def release(self, released: Sequence[Value]) -> None:
        for value in released:
            self.values.pop(value, None)


class AbstractInterpreter(abc.ABC):
    """Kernels are here; `RehearsedControl` adds the other ops."""

    def __init__(
        self,
        script: Script,
        machine: Machine,
        scenario: Scenario,
        simulation: Simulation,
        period: int,
    ) -> None:
        """`period` is the `traffic` of the call before this one."""
        self.script, self.scenario, self.simulation = script, scenario, simulation
        self.overheads, self._machine = machine.overheads, machine
        self.tallies: defaultdict[OpId, Tally] = defaultdict(Tally)
        self.by_function: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.assumptions: dict[tuple[Op, str], Assumption] = {}
        self.announced_ns = 0.0
        self.traffic = 0  # The bytes that kernels have moved so far.
        self.steps_left = SPARE_STEPS + len(script.sites)
        self.branched: Counter[str] = Counter()  # How often each branch was assumed.
        self._guessed = False
        self._last_run: defaultdict[str, int] = defaultdict(lambda: -period)
        self._resources: dict[str, Future] = {}

    @abc.abstractmethod
    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame: ...

    def assume(self, op: Op, what: str, option: str = "", guess: bool = True) -> None:
        self._guessed |= guess
        made = Assumption(str(op.location), op.name, what, option)
        first = self.assumptions.setdefault((op, option), made)
        if first != made and not first.what.endswith(_VARIES):
            self.assumptions[op, option] = attrs.evolve(first, what=first.what + _VARIES)

    def function(self, name: str, arguments: list[Any]) -> Frame:
        if taped := self.script.tape(name, arguments, self.simulation.workers):
            return (yield from self._play(taped, name, arguments))
        bytecode, steps = self._form(name, arguments)
        self.simulation.log(Entered(name))
        self.by_function[name]["runs"] += round(self.simulation.stream.scale)
        scope = Scope(name)
        scope.write(bytecode.function.params, arguments)
        arguments.clear()
        scope.release(bytecode.unused_params)
        index = 0
        while index < len(steps):
            step, length = steps[index], 1
            if isinstance(step, FusionGroup):
                run, _ = fusion_groups.run_from(
                    steps, index, lambda w: fusion_groups.symbols(w) is not None
                )
                length = len(run) or 1
                if not run:  # Its work is looked up from its operands' shapes.
                    yield Busy(self.overheads.function * 2)
                yield from self._run(run or [step], scope)
            else:
                op = step.op
                operands = [scope.read(value) for value in op.operands]
                scope.release([value for value in step.released if value.op is not op])
                act = self._user_kernel if isinstance(op.definition, Kernel) else self.control
                scope.write(op.results, (yield from act(op, operands, scope)))
                operands.clear()
                scope.release(step.released)
            index += length
            self.steps_left -= length
            if self.steps_left < -10 * (SPARE_STEPS + len(self.script.sites)):
                raise InputError(f"@{name} recurses too long for its cost to be worked out")
        for loop in scope.loops:
            yield from self.wait(loop)
        return [scope.read(value) for value in bytecode.function.returns]

    def _play(self, taped: Taped, name: str, arguments: list[Any]) -> Frame:
        drafter, priced, stream = taped.drafter, taped.priced, self.simulation.stream
        for function, runs in drafter.entries.items():
            self.simulation.log(Entered(function))
            self.by_function[function]["runs"] += round(runs * stream.scale)
        self.announced_ns += priced.ns
        yield priced.ns
        yield Busy(self.overheads.direct_call)  # A tape takes about as long to set up.
        arena = AbstractValue(
            TensorType(np.dtype(np.uint8), (priced.arena_bytes,)), memory=Buffer()
        )
        results = [
            arguments[x]
            if isinstance(x, int)
            else AbstractValue(TensorType(x.dtype, x.shape), memory=Buffer())
            for x in taped.results
        ]
        for ghost in (arena, *(x for x in results if x not in arguments)):
            self.log(None, self.simulation.now, ghost)
        scope, scale = Scope(name), stream.scale
        for origin, (op, runs) in enumerate(drafter.origins):
            if self.script.sites[op].kind == "computes":
                load = priced.by_origin.get(origin)
                busy = self._price(op, Plan([load] if load else [], 0))
                busy = attrs.evolve(busy, serial=1) if origin in priced.serial_origins else busy
                stream.scale = scale * runs
                start = yield from self._compute(op, busy, scope, [load] if load else [])
                stream.scale = scale
                self.log(op, start, None)
        self.steps_left -= len(drafter.origins)
        arguments.clear()
        return results

    def _form(self, name: str, arguments: list[Any]) -> tuple[Bytecode, Sequence[Any]]:
        if whole := self.script.shortcuts.get(name):
            scope, together = Scope(name), self.script.together(name)
            scope.write(whole[0].function.params, arguments)
            work = dims.substitute(dims.total(unit.announced for unit in whole[1]), scope.sizes)
            if not isinstance(work, int) and together.is_measurable:
                work = together.work_with([scope.read(value).type for value in together.inputs])
            if isinstance(work, int) and work < UNSPLIT_NS * 1000:
                return whole
        return self.script.code[name]

    def call(self, callee: FunctionRef, arguments: list[Any]) -> Frame:
        yield Busy(self.overheads.function)
        return (yield self.function(callee.name, arguments))

    def guess(
        self, op: Op, type: Type | RuleError, like: Sequence[Any], scope: Scope
    ) -> AbstractValue:
        if isinstance(type, RuleError):
            if not self._guessed:  # Otherwise the fault may be ours.
                raise InputError(f"{op.location}: with these shapes, {op.name} fails: {type}")
            self.assume(op, f"would fail with the sizes assumed: {type}", "shape")
            type = op.results[0].type
        fixed = abstract_values.guess(
            type, [x for x in like if isinstance(x, AbstractValue)], scope.sizes
        )
        if isinstance(fixed, TensorType) and not abstract_values.follows(type, scope.sizes):
            self.assume(op, f"gives shape {list(fixed.shape)}")
        return AbstractValue(fixed)

    def _run(self, run: Sequence[FusionGroup], scope: Scope) -> Frame:
        """The scheduler hears of a run's cost first, so its types are worked out first."""
        plans = [self._plan(unit, scope) for unit in run]
        ops = [unit.instructions[0].op for unit in run]
        announced = sum(
            op.cost if op.fixed_cost else plan.announced_ns
            for op, plan in zip(ops, plans, strict=True)
        )
        self.announced_ns += announced
        yield announced
        for unit, op, plan in zip(run, ops, plans, strict=True):
            start = yield from self._compute(op, self._price(op, plan), scope, plan.loads)
            shared = unit.inputs if plan.is_view else []
            shared = shared if plan.overwrites is None else [unit.inputs[plan.overwrites]]
            memory = [scope.read(value).memory for value in shared] or Buffer()
            scope.values[unit.result] = attrs.evolve(scope.values[unit.result], memory=memory)
            del memory
            self.log(op, start, scope.values[unit.result])
            scope.release([value for i in unit.instructions for value in i.released])

    def _plan(self, unit: FusionGroup, scope: Scope) -> Plan:
        inputs = [scope.read(value) for value in unit.inputs]
        result, plan = self.script.plan(unit, inputs, functools.partial(self.guess, scope=scope))
        scope.write([unit.result], [result])
        return plan

    def _price(self, op: Op, plan: Plan) -> Busy:
        fixed = compute = serial = 0.0
        for load in plan.loads:
            price = self._machine.price(load)
            fixed += price.fixed_ns(self.traffic - self._last_run[load.kernel])
            self.traffic += load.bytes + round(price.warm_ns * _BYTES_PER_NS)
            self._last_run[load.kernel] = self.traffic
            compute += price.compute_ns
            serial += price.compute_ns * price.serial
        busy = Busy(fixed, compute, serial / compute if compute else 1)
        if op.fixed_cost:
            self.assume_time(op, "computes for", op.cost)
        return busy.lasting(op.cost, stated=True) if op.fixed_cost else busy

    def _compute(
        self, op: Op, busy: Busy, scope: Scope, loads: Sequence[CostFeatures] = ()
    ) -> Frame:
        site, simulation = self.script.sites[op], self.simulation
        scale, start = simulation.stream.scale, simulation.now
        if site in self.scenario.times:
            busy = busy.lasting(self.scenario.time(site, busy.ns), not self.scenario.times[site][0])
        yield busy
        tally = self._count(site, busy.ns, start, scope, "compute_ns")
        tally.flops += sum(load.flops for load in loads) * scale
        tally.bytes += sum(load.bytes for load in loads) * scale
        tally.loads = loads
        return start

    def _count(self, site: OpId, ns: float, start: float, scope: Scope, kind: str) -> Tally:
        stream, tally = self.simulation.stream, self.tallies[site]
        tally.count += stream.scale
        tally.work_ns += ns * stream.scale
        tally.taken_ns += self.simulation.now - start
        self.by_function[scope.function][kind] += round(ns * stream.scale)
        stream.chain = Chain(stream.chain.ns + ns * stream.scale, site, stream.chain)
        return tally

    def log(self, op: Op | None, start: float, result: AbstractValue | None) -> None:
        detail = None
        if result is not None and isinstance(result.memory, Buffer):
            detail = weakref.ref(result.memory, self.simulation.events.append), result.nbytes
        self.simulation.log(op and self.script.sites[op], round(start), detail)

    def _user_kernel(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        assert isinstance(op.definition, Kernel)
        effects, turn = op.definition.effects, Future()
        if effects.resource is not None:
            earlier, self._resources[effects.resource] = self._resources.get(effects.resource), turn
            self.simulation.stream.resource_released = turn
            if earlier is not None:
                yield from self.wait(earlier)
        if effects.waits_on is None:
            self.assume_time(op, "computes for", op.cost)
            yield op.cost
            start = yield from self._compute(op, Busy(self.overheads.plain_kernel, op.cost), scope)
        else:
            cancellable = effects.waits_on != "thread"
            start = yield from self.outside(op, self.overheads.async_kernel, scope, cancellable)
        self.simulation.fulfil(turn, None)
        results = [
            attrs.evolve(self.guess(op, value.type, operands, scope), memory=Buffer())
            for value in op.results
        ]
        for index, result in enumerate(results or [None]):
            self.log(None if index else op, start, result)
        return results

    def assume_time(self, op: Op, verb: str, ns: float) -> None:
        site = self.script.sites[op]
        source = "as given" if site in self.scenario.times else "its stated cost"
        self.assume(op, f"{verb} {duration(self.scenario.time(site, ns))}, {source}", "time", False)

    def outside(self, op: Op, overhead_ns: float, scope: Scope, cancellable: bool = True) -> Frame:
        site, simulation = self.script.sites[op], self.simulation
        self.assume_time(op, "waits", op.cost)
        ns = self.scenario.time(site, op.cost)
        yield Busy(overhead_ns / 4)  # The rest passes on other threads.
        start = simulation.now
        yield Outside((ns + overhead_ns * 3 / 4) * simulation.stream.scale, op.name, cancellable)
        self._count(site, ns, start, scope, "wait_ns")
        return start

    def wait(self, future: Future) -> Frame:
        if not future.done:
            yield future
        stream = self.simulation.stream
        stream.chain = max(stream.chain, future.chain, key=lambda chain: chain.ns)
        return future.value
