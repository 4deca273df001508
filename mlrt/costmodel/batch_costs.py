"""Gives the script of a batch of any size: of joined rows, or of a shared pass over weights.

Only a few sizes are lowered and priced. The times of the rest are interpolated.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import attrs

from mlrt.costmodel import native_features, scripts
from mlrt.costmodel.abstract_control import ControlInterpreter
from mlrt.costmodel.abstract_values import AbstractValue, with_size
from mlrt.costmodel.native_features import CommandFeatures, NativeFeatures
from mlrt.costmodel.prediction import Predictor
from mlrt.costmodel.scripts import Batchable, BeginJoin, BeginPass, Recorder, Script
from mlrt.costmodel.simulator import Busy, Frame
from mlrt.execution.variable_ops import COPY_BYTES_PER_NS
from mlrt_ops.core import types
from mlrt_ops.core.symbolic import actual
from mlrt_ops.cpu.commands import Command, CommandList
from mlrt_ops.lowering.views import Buffer
from mlrt_scheduler.policy import HEAVY_NS

_PRICED_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # And each power of two from there on.
_CALLS_PER_PORT = 6  # About how many NumPy calls join, split and copy one tensor of one request.


class Subject(NamedTuple):
    """What a `Batchable` step shares with others."""

    key: Hashable  # Steps with equal keys wait in one queue.
    rows: int
    weight_bytes: int = 0  # For a pass.


class BatchCosts:
    """Prices the batches of the calls that `predictor` simulates."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._machine = predictor, predictor.machine
        self._subjects: dict[Batchable, Subject] = {}
        self._joined: dict[Hashable, tuple[Script, float]] = {}
        self._products: dict[Hashable, tuple[float, float]] = {}
        self._scripts: dict[Hashable, tuple[Script, float]] = {}

    def subject(self, step: Batchable) -> Subject:
        if step not in self._subjects:
            self._subjects[step] = _subject(step)
        return self._subjects[step]

    def script(self, step: Batchable, calls: int, workers: int) -> tuple[Script, float]:
        """Return the script of a batch of `calls` like `step`, and a factor for its times."""
        key = (step, calls, workers)
        if key not in self._scripts:
            lower, upper = _bracket(calls)
            part = (calls - lower) / (upper - lower or 1)
            if isinstance(step, BeginJoin):
                (_, below_ns), (script, above_ns) = (self._join(step, n) for n in (lower, upper))
                factor = (below_ns + part * (above_ns - below_ns)) / above_ns if above_ns else 1
                self._scripts[key] = script, factor
            else:
                assert isinstance(step, BeginPass)
                below, above = (self._shared_products(step, n) for n in (lower, upper))
                ns, serial = (a + part * (b - a) for a, b in zip(below, above, strict=True))
                self._scripts[key] = self._pass(step, calls, workers, ns, serial), 1
        return self._scripts[key]

    def _join(self, step: BeginJoin, calls: int) -> tuple[Script, float]:
        """Return the script of a batch of joined rows, and all the work in it."""
        key = (self.subject(step).key, calls)
        if key not in self._joined:
            predictor, rows, traffic = self._predictor, self.subject(step).rows * calls, 0
            operands = [
                with_size(*pair, rows) for pair in zip(step.operands, step.axes, strict=True)
            ]
            for _ in range(2):  # The first finds how cold a batch leaves the caches for the next.
                recorder = Recorder(self._machine.overheads, predictor.workers, False)
                interpreter = ControlInterpreter(
                    predictor.model, self._machine, predictor.scenario, recorder, traffic
                )
                recorder.run(self._joined_call(interpreter, step.callee, operands, calls))
                traffic = interpreter.traffic
            self._joined[key] = recorder.script, sum(x.ns for x in scripts.work_of(recorder.script))
        return self._joined[key]

    def _joined_call(
        self, interpreter: ControlInterpreter, callee: str, operands: list[Any], calls: int
    ) -> Frame:
        def copy(values: list[AbstractValue]) -> Frame:
            copy_ns = sum(value.nbytes for value in values) / COPY_BYTES_PER_NS
            dispatch_ns = self._machine.overheads.function * _CALLS_PER_PORT * len(values) * calls
            yield copy_ns
            yield Busy(dispatch_ns, copy_ns)

        yield from copy(operands)
        yield from copy((yield interpreter.function(callee, list(operands))))

    def _shared_products(self, step: BeginPass, calls: int) -> tuple[float, float]:
        """Return the time on one worker of the products of a pass, and its serial fraction."""
        key = (step.plan.features, calls)
        if key not in self._products:
            commands, workers = CommandList(), self._predictor.workers
            commands.steps = [_for_calls(command, calls) for command in _products(step)]
            plan = native_features.plan_features(commands, workers)
            members = [self._in_lockstep(step, calls, x) for phase in plan.phases for x in phase]
            footprint = max(plan.footprint, step.plan.features.footprint)
            price = self._machine.price(
                NativeFeatures(members, 0, 0, workers, footprint), step.outside
            )
            self._products[key] = price.compute_ns, price.serial
        return self._products[key]

    def _pass(
        self, step: BeginPass, calls: int, workers: int, products_ns: float, serial: float
    ) -> Script:
        """Return the script of a pass. Each call's own work between two products is one task."""
        plan, rates = step.plan.features, self._machine.rates
        footprint = plan.footprint + step.outside
        commands = (x for phase in plan.phases for x in phase if not x.is_shared)
        own = [self._in_lockstep(step, calls, x) for x in commands]
        stages_ns = calls * sum(
            rates.alone(x, footprint).ns * step.plan.runs_of(x.origin) for x in own
        )
        share, part = math.ceil(calls / workers) / calls, 1 / workers
        stages_serial = (share - part) / (1 - part) if workers > 1 else 1
        ns = products_ns + stages_ns
        serial = (products_ns * serial + stages_ns * stages_serial) / (ns or 1)
        launch_ns = self._machine.overheads.call * (1 + calls / 4)  # It patches a plan each time.
        return [HEAVY_NS, Busy(launch_ns, ns * self._correction(step), serial)]

    def _in_lockstep(
        self, step: BeginPass, calls: int, command: CommandFeatures
    ) -> CommandFeatures:
        """Return `command` as it runs in a pass of so many `calls`.

        Between two uses of a temporary, the other calls' data and one product's weights go by.
        """
        weights = self.subject(step).weight_bytes / max(1, len(_products(step)))
        distance = calls * step.plan.features.arena_bytes + weights
        transfers = [
            x if x.distance is None else x._replace(distance=distance) for x in command.transfers
        ]
        return attrs.evolve(command, transfers=transfers)

    def _correction(self, step: BeginPass) -> float:
        """Return the factor by which what-ifs and measurements have changed the plan's time."""
        priced_ns = sum(
            self._machine.price(features, step.outside).compute_ns * step.plan.runs_of(origin)
            for origin in range(len(step.plan.lowered.origins))
            for features in step.plan.features_of(origin)
        )
        recorded_ns = sum(x.compute_ns for x in scripts.work_of(step.alone))
        return recorded_ns / priced_ns if priced_ns else 1


def _subject(step: Batchable) -> Subject:
    if isinstance(step, BeginJoin):
        pairs = zip(step.operands, step.axes, strict=True)
        rows: Any = next(types.shape_of(x.type)[axis] for x, axis in pairs if axis >= 0)
        return Subject((step.callee, *(x.type for x in step.operands)), rows)
    assert isinstance(step, BeginPass)
    products = _products(step)
    key = tuple(id(command.weights.buffer.constant) for command in products)
    rows = max((actual(command.row_count) for command in products), default=0)
    return Subject(key, rows, sum(actual(command.reused_bytes) for command in products))


def _products(step: BeginPass) -> list[Command]:
    return [x for x in step.plan.lowered.commands.steps if isinstance(x, Command) and x.is_shared]


def _for_calls(command: Command, calls: int) -> Command:
    """Return a shared product for the rows of so many calls."""
    rows = actual(command.row_count) * calls
    arrays = [x.copy() for x in command.arrays]
    for x in (arrays[0], arrays[-1]):  # The calls' rows of A and of C, as if side by side.
        row_bytes = x.columns * x.itemsize
        x.buffer, x.offset, x.row_strides = Buffer(rows * row_bytes), 0, (row_bytes,)
    return attrs.evolve(command, rows=(rows,), arrays=arrays, ns=actual(command.ns) * calls)


def _bracket(calls: int) -> tuple[int, int]:
    """Return the nearest sizes that are priced: at or below `calls`, and at or above."""
    if calls > _PRICED_SIZES[-1]:
        return 1 << (calls.bit_length() - 1), 1 << (calls - 1).bit_length()
    below, above = (
        bisect.bisect_right(_PRICED_SIZES, calls),
        bisect.bisect_left(_PRICED_SIZES, calls),
    )
    return _PRICED_SIZES[below - 1], _PRICED_SIZES[above]
