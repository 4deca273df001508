"""The memory and time that each op of a call takes, found by a rehearsal."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from mlrt.costmodel.abstract_control import RehearsedControl
from mlrt.costmodel.abstract_interpreter import Scope
from mlrt.costmodel.abstract_values import AbstractValue, list_bytes
from mlrt.costmodel.machine import BUILT_IN, Calibration, Machine
from mlrt.costmodel.prediction import is_copied, owns_memory
from mlrt.costmodel.scenario import Assumption, Scenario
from mlrt.costmodel.script import Plan, Script
from mlrt.costmodel.simulator import Frame, Simulation
from mlrt.errors import DeadlockError, printable
from mlrt.ir import control
from mlrt.ir.graph import Module, Op
from mlrt.plan.fusion_groups import FusionGroup
from mlrt.remat.fitting import CallSizes
from mlrt.remat.steps import Footprint
from mlrt.runtime.engine import MAX_WORKERS
from mlrt_ops.core.types import ListType, TensorList

_UNFUSED_TEMPORARIES = 2


@attrs.frozen
class Measured:
    sizes: CallSizes
    guesses: Sequence[Assumption]
    tape_bytes: int | None  # What the entry holds, if it runs as one tape.


def measure(module: Module, name: str, inputs: Sequence[AbstractValue]) -> Measured:
    """`module` has no streams of the compiler's. An op that runs often counts at its largest."""
    machine = Machine(_built_in())
    simulation = Simulation(machine.overheads, 1, True)
    survey = _Survey(Script(module, name, tapes=False), machine, Scenario(), simulation, 0)
    outputs: list[AbstractValue] = []

    def root() -> Frame:
        outputs.extend((yield survey.function(name, list(inputs))))

    if not simulation.run(root()).done:
        raise DeadlockError(printable(f"@{name} would deadlock; run it for a report of the cycle"))
    runs = {function: max(1, totals["runs"]) for function, totals in survey.by_function.items()}
    copied = sum(ghost.nbytes for ghost in outputs if is_copied(ghost))
    script = Script(module, name)
    taped = [each for each, given in survey.arguments.items() if script.tape(each, given, 1)]
    unsplit = frozenset(each.name for each in module.bottom_up(taped)) if taped else frozenset()
    tapes = [script.tape(name, inputs, workers) for workers in (1, MAX_WORKERS) if name in taped]
    return Measured(
        CallSizes(survey.footprints, survey.trips, runs, copied, unsplit),
        survey.guesses,
        max(
            (tape.priced.arena_bytes + sum(map(_bytes, outputs)) for tape in tapes if tape),
            default=None,
        ),
    )


@functools.cache
def _built_in() -> Calibration:
    """Not this machine's own, so that a program compiles the same everywhere."""
    return Calibration.load(BUILT_IN)


def _bytes(result: Any) -> int:
    if isinstance(result, AbstractValue) and isinstance(result.data, TensorList):
        return list_bytes(result.data)
    return result.nbytes if isinstance(result, AbstractValue) else 0


class _Survey(RehearsedControl):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.footprints: dict[Op, Footprint] = {}
        self.trips: dict[Op, int] = {}
        self.arguments: dict[str, list[AbstractValue]] = {}  # Of the first call of each function.
        self._guesses: dict[tuple[Op, str], None] = {}

    @property
    def guesses(self) -> list[Assumption]:
        return [self.assumptions[key] for key in self._guesses]

    def function(self, name: str, arguments: list[Any]) -> Frame:
        if all(isinstance(each, AbstractValue) for each in arguments):
            self.arguments.setdefault(name, list(arguments))
        return super().function(name, arguments)

    def assume(self, op: Op, what: str, option: str = "", guess: bool = True) -> None:
        super().assume(op, what, option, guess)
        if guess:
            self._guesses[op, option] = None

    def _note(self, op: Op, found: Footprint) -> None:
        known = self.footprints.get(op, found)
        self.footprints[op] = Footprint(
            tuple(map(max, known.sizes, found.sizes)),
            max(known.ns, found.ns),
            known.is_view and found.is_view,
            max(known.scratch, found.scratch),
        )

    def _plan(self, unit: FusionGroup, scope: Scope) -> Plan:
        plan = super()._plan(unit, scope)
        op, result = unit.instructions[-1].op, scope.values[unit.result]
        shares = isinstance(unit.result.type, ListType) and unit.members[-1].kernel.aliases
        prices = map(self._machine.price, plan.loads)
        found = Footprint(
            (_bytes(result),),
            op.cost if op.fixed_cost else round(sum(p.warm_ns + p.compute_ns for p in prices)),
            plan.is_view or shares,
        )
        if unit.members[1:] and plan.loads[1:]:  # The group runs as its kernels, one by one.
            largest = max(_bytes(result), *(_bytes(scope.read(value)) for value in unit.inputs))
            temporaries = min(_UNFUSED_TEMPORARIES, len(unit.members) - 1)
            found = attrs.evolve(found, scratch=temporaries * largest)
        needed = self.script.scratch(unit, [scope.read(value) for value in unit.inputs])
        self._note(op, attrs.evolve(found, scratch=max(found.scratch, needed)))
        return plan

    def _user_kernel(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        results = yield from super()._user_kernel(op, operands, scope)
        self._note(op, Footprint(tuple(map(_bytes, results)), op.cost))
        return results

    def control(self, op: Op, operands: list[Any], scope: Scope) -> Frame:
        if op.definition in (control.MAP_FN, control.ASYNC_WHILE):
            count = operands[0].number() if op.definition is control.MAP_FN else None
            self.trips[op] = max(self.trips.get(op, 1), 2**62 if count is None else count)
        results = yield from super().control(op, operands, scope)
        # Inputs, constants and variables take nothing, however they arrive.
        arrives = op.definition in (control.DEQUEUE, control.DEQUEUE_OR)
        sizes = [
            _bytes(x) if isinstance(x, AbstractValue) and (arrives or owns_memory(x)) else 0
            for x in results
        ]
        if op.definition is control.WHILE:
            body = self.script.module.functions[op.attributes["body"].name]
            for index, param in enumerate(body.params):
                if body.returns[index] is param:
                    sizes[index] = 0
        self._note(op, Footprint(tuple(sizes)))
        return results
