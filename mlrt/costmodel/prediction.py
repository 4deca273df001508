"""Plays one call in a simulation, and keeps what came of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from mlrt.costmodel import features
from mlrt.costmodel.abstract_control import RehearsedControl
from mlrt.costmodel.abstract_interpreter import AbstractInterpreter
from mlrt.costmodel.abstract_values import AbstractValue, Buffer
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.script import Script
from mlrt.costmodel.simulator import Busy, Chain, Frame, Simulation
from mlrt.errors import DeadlockError, printable
from mlrt.eventlog.history import History
from mlrt.plan.inline import UNSPLIT_NS
from mlrt.runtime.entry import Entry
from mlrt.runtime.inline_call import BRIEF_NS
from mlrt_ops.core.types import TensorType
from mlrt_scheduler.policy import HEAVY_NS


@attrs.frozen
class Prediction:
    rehearsal: AbstractInterpreter
    history: History
    chain: Chain
    ns: float


@attrs.frozen
class Stage:
    """Everything about a call but its inputs."""

    entry: Entry
    script: Script
    machine: Machine
    scenario: Scenario
    workers: int
    computes: bool  # Whether the caller's own thread does heavy work.

    def predict(self, inputs: Sequence[AbstractValue]) -> Prediction:
        """For a call among others like it. The first play finds how cold they leave the caches."""
        overheads = self.machine.overheads
        first = self.play(inputs, 0, overheads.call)
        direct = self.computes and first.rehearsal.announced_ns < self._unscheduled_ns()
        return self.play(
            inputs, first.rehearsal.traffic, overheads.direct_call if direct else overheads.call
        )

    def _unscheduled_ns(self) -> int:
        """A call with less work than this runs without the scheduler."""
        if self.entry.is_brief:
            return BRIEF_NS
        if not self.entry.direct:
            return 0
        return UNSPLIT_NS if self.script.name in self.script.shortcuts else HEAVY_NS

    def play(self, inputs: Sequence[AbstractValue], period: int, call_ns: float) -> Prediction:
        simulation = Simulation(self.machine.overheads, self.workers, self.computes)
        rehearsal = RehearsedControl(self.script, self.machine, self.scenario, simulation, period)
        outputs = []  # They outlive the call.

        def root() -> Frame:
            yield Busy(call_ns)
            outputs.append((yield rehearsal.function(self.script.name, list(inputs))))
            yield Busy(0, sum(map(self._copy_ns, outputs[0])))

        stream = simulation.run(root())
        if not stream.done:
            raise DeadlockError(
                printable(f"@{self.script.name} would deadlock; run it for a report of the cycle")
            )
        history = History(simulation.events.copy(), 0, round(simulation.now))
        return Prediction(rehearsal, history, stream.chain, simulation.now)

    def _copy_ns(self, output: AbstractValue) -> float:
        if not isinstance(output.type, TensorType) or not output.nbytes or not is_copied(output):
            return 0
        run = output.run or output.nbytes // output.type.dtype.itemsize
        return self.machine.price(features.relayout(output.type, run)).compute_ns


def is_copied(output: AbstractValue) -> bool:
    """The caller gets a copy of an output that is strided, or part of an input or constant."""
    return output.run is not None or not owns_memory(output)


def owns_memory(ghost: AbstractValue) -> bool:
    return any(_buffers(ghost.memory))


def _buffers(memory: object) -> Iterator[Buffer]:
    pending = [memory]
    while pending:
        if isinstance(held := pending.pop(), Buffer):
            yield held
        elif isinstance(held, list):
            pending += held
