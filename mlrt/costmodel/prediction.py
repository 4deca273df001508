"""Predicts one call: runs its plan in a simulation, by the path that a real call would take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from mlrt.costmodel import features, python_counts
from mlrt.costmodel.abstract_control import ControlInterpreter
from mlrt.costmodel.abstract_interpreter import AbstractInterpreter
from mlrt.costmodel.abstract_values import AbstractValue, Buffer
from mlrt.costmodel.calibration_file import Overheads
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.simulator import Busy, Chain, Frame, Simulation
from mlrt.costmodel.step_features import PlanModel
from mlrt.errors import DeadlockError, escape_controls
from mlrt.eventlog.history import History
from mlrt.plan import thresholds
from mlrt_ops.core.types import TensorType
from mlrt_scheduler.policy import owner_computes


@attrs.frozen
class Prediction:
    """The outcome of one simulated call, which took `ns`."""

    interpreter: AbstractInterpreter
    events: Sequence[Any]  # Its log.
    chain: Chain  # The critical path.
    ns: float
    is_inline: bool = False

    def history(self) -> History:
        return History(self.events, 0, round(self.ns))


@attrs.frozen
class Caller:
    """How a call is made."""

    blocks: bool = True  # By `run_sync`, and not by `await run`.
    timeout: float | None = None
    function_waits: bool = False  # The function may wait for something outside the call.

    @property
    def computes(self) -> bool:
        """Whether the caller's own thread does heavy work when the call is scheduled."""
        return self.blocks and owner_computes(self.timeout is not None, self.function_waits)


@attrs.frozen
class Predictor:
    """Simulates calls of one function, on one machine, for any inputs."""

    model: PlanModel
    machine: Machine
    scenario: Scenario
    workers: int
    caller: Caller = Caller()
    new_simulation: Callable[[Overheads, int, bool], Simulation] = Simulation

    def predict(self, inputs: Sequence[AbstractValue]) -> Prediction:
        """Predict a call that follows others like it.

        A first simulation finds how cold earlier calls leave the caches, and if they run inline.
        """
        first, caller = self.simulate(inputs).interpreter, self.caller
        inline = self.model.plan.functions[self.model.root].inline
        is_inline = (
            inline is not None
            and not first.needs_scheduler
            and first.announced_ns < inline.budget_ns(caller.timeout, caller.blocks)
        )
        takes_slot = is_inline and first.announced_ns >= thresholds.LIGHT_BUDGET_NS
        return self.simulate(inputs, first.traffic, is_inline, takes_slot)

    def simulate(
        self,
        inputs: Sequence[AbstractValue],
        previous_traffic: int = 0,
        is_inline: bool = False,
        takes_slot: bool = False,
    ) -> Prediction:
        """Simulate one call, after a call that moved `previous_traffic` bytes."""
        overheads, name = self.machine.overheads, self.model.root
        simulation = self.new_simulation(overheads, self.workers, is_inline or self.caller.computes)
        interpreter = ControlInterpreter(
            self.model, self.machine, self.scenario, simulation, previous_traffic
        )
        outputs: list[AbstractValue] = []  # They outlive the call.
        ports = len(inputs), len(self.model.plan.functions[name].function.returns)
        counts = python_counts.of_call(*ports, python_counts.coldness(previous_traffic), takes_slot)

        def root() -> Frame:
            yield Busy(overheads.direct_call if is_inline else overheads.call)
            yield Busy(self.machine.rates.total(counts))
            outputs.extend((yield interpreter.function(name, list(inputs))))
            copies = [ns for ns in map(self._copy_ns, outputs) if ns]
            copy_counts = python_counts.of_copies(sum(ports), len(copies))
            yield Busy(self.machine.rates.total(copy_counts), sum(copies))

        stream = simulation.run(root())
        if not stream.done:
            raise DeadlockError(
                escape_controls(f"@{name} would deadlock; run it for a report of the cycle")
            )
        interpreter.outputs = outputs
        events = simulation.events.copy()
        return Prediction(interpreter, events, stream.chain, simulation.now, is_inline)

    def _copy_ns(self, output: AbstractValue) -> float:
        """Return the time to copy `output` for the caller, or 0 if it is returned as it is."""
        if not isinstance(output.type, TensorType) or not output.nbytes or not is_copied(output):
            return 0
        run = output.contiguous_run or output.nbytes // output.type.dtype.itemsize
        return self.machine.price(features.relayout(output.type, run)).compute_ns


def is_copied(output: AbstractValue) -> bool:
    """Whether the caller gets a copy: the output is strided, or part of an input or constant."""
    return output.contiguous_run is not None or not owns_memory(output)


def owns_memory(value: AbstractValue) -> bool:
    """Whether `value` lies in a buffer that the call allocated."""
    return any(_buffers(value.memory))


def _buffers(memory: object) -> Iterator[Buffer]:
    pending = [memory]
    while pending:
        if isinstance(item := pending.pop(), Buffer):
            yield item
        elif isinstance(item, list):
            pending += item
