"""Measures this machine. Probes run as any program does, and the profiler's log times them."""

from __future__ import annotations

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

import attrs

from mlrt import passes
from mlrt.api.program import Program
from mlrt.calibration import probes
from mlrt.calibration.dispatch_times import DispatchTimer
from mlrt.calibration.probes import Probe, Sketch
from mlrt.calibration.scheduler_overheads import SchedulerTimer
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.features import TAPED, CostFeatures
from mlrt.costmodel.machine import Calibration, Machine, Overheads, Sample, cpu_name
from mlrt.costmodel.prediction import Stage
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.script import Script
from mlrt.errors import Error
from mlrt.ir.op_ids import OpId
from mlrt.profiler.profiles import profile
from mlrt.runtime.engine import Engine
from mlrt_ops.core import types
from mlrt_ops.core.work import free
from mlrt_ops.kernels import KERNELS
from mlrt_scheduler import cpu_limits

BUDGET_S = 20.0  # A slow machine makes fewer rounds,
_OVERRUN = 1.25  # and by this share of the budget leaves the remaining kernels to their work rules.
_LEAST_ROUNDS, _ROUNDS = 2, 7
_LONG_ENOUGH_NS = 600_000  # An example stops growing once it takes this long,
_TOO_LONG_NS = 10_000_000  # and is not run if it is expected to take this long.
_TIMED_NS = 2_000  # In a tape, anything shorter is mostly the time to read the clock.
_BLANK = Machine(Calibration("", Overheads(*[1.0] * len(attrs.fields(Overheads))), {}, []))

Progress = Callable[[str, float], object]  # Takes what is being measured, and the share done.


class _Trial:
    def __init__(self, probe: Probe) -> None:
        sketch = Sketch()
        module = passes.optimize(sketch.module(probe(sketch)))
        self._entry, self._inputs = Program(module)._entry, sketch.inputs
        stage = Stage(self._entry, Script(module, self._entry.name), _BLANK, Scenario(), 1, True)
        tallies = stage.play(
            [AbstractValue(types.type_of(x)) for x in self._inputs], 0, 0
        ).rehearsal.tallies
        working = {site: [x for x in t.loads if x.reference_ns] for site, t in tallies.items()}
        # A group that runs kernel by kernel says nothing of any one of them.
        self.loads: dict[OpId, CostFeatures] = {
            site: each[0]
            for site, each in working.items()
            if len(each) == 1 and (each[0].form != TAPED or each[0].reference_ns > _TIMED_NS)
        }
        self.times: defaultdict[tuple[CostFeatures, int], list[float]] = defaultdict(list)

    def measure(self, engine: Engine, runs: int) -> None:
        if not self.loads:
            return
        with profile() as taken:
            for _ in range(runs + 1):
                engine.run_sync(self._entry, self._inputs, {}, None)
        for call in taken._calls[1:]:  # The first warms up.
            times = call.history().times
            for site, load in self.loads.items():
                self.times[load, engine.pool.size] += times[site]

    def samples(self) -> Iterator[Sample]:
        for load in dict.fromkeys(self.loads.values()):
            alone = statistics.median(self.times[load, 1])
            shared = statistics.median(self.times[load, 2] or [alone])
            yield Sample(load, alone, round(min(1.5, max(0, 2 * shared / alone - 1)), 3))


def _ladder(rungs: list[list[Probe]], engines: list[Engine]) -> Iterator[Sample]:
    for ways in rungs:
        samples: list[Sample] = []
        for probe in ways:
            with contextlib.suppress(
                Error, ValueError, LookupError, AttributeError, ArithmeticError
            ):
                trial = _Trial(probe)
                if any(load.reference_ns > _TOO_LONG_NS for load in trial.loads.values()):
                    return
                for engine in engines:
                    trial.measure(engine, 3)
                samples = list(trial.samples())
                break
        yield from samples
        if not samples or samples[0].ns > _LONG_ENOUGH_NS:
            return


def _two_products(sketch: Sketch) -> Any:
    halves = [sketch.op("np.matmul", sketch.noise(400, 400), sketch.noise(400, 400)) for _ in "ab"]
    return sketch.op("np.concatenate", *halves)


def _crowding(pair: _Trial) -> float:
    load = max(pair.loads.values(), key=lambda load: load.flops)
    alone, together = pair.times[load, 1], pair.times[load, 2]
    return max(1, statistics.median(together or alone) / statistics.median(alone))


def measure(progress: Progress, budget_s: float = BUDGET_S) -> Calibration:
    began = monotonic()
    engines = [Engine(workers) for workers in range(1, min(2, cpu_limits.usable_cpus()) + 1)]

    def spent() -> float:
        return (monotonic() - began) / budget_s

    try:
        progress("dispatch", 0)
        dispatch, scheduler = DispatchTimer(), SchedulerTimer(engines[0])
        trials = [(name, _Trial(p)) for name, each in probes.sweeps().items() for p in each]
        pair = _Trial(_two_products)
        waiting = [kernel for kernel in KERNELS.values() if kernel.work is not free][::-1]
        samples: list[Sample] = []
        # Rounds take turns with the examples, so that a noisy second spoils no sweep.
        for number in range(_ROUNDS):
            start = spent()
            progress("dispatch", start)
            dispatch.measure()
            progress("hand-offs", spent())
            scheduler.measure()
            for family, trial in [("hand-offs", pair), *trials]:
                progress(family, spent())
                for engine in engines:
                    trial.measure(engine, 1 if number else 2)
            one_round = spent() - start
            for _ in range(len(waiting) // max(1, _LEAST_ROUNDS - number)):
                kernel = waiting.pop()
                progress("other kernels", spent())
                shares = kernel.tune is not None or kernel.scalar_expr is not None
                for rungs in probes.grown(kernel) if spent() < _OVERRUN else ():
                    samples += _ladder(rungs, engines[: 1 + shares])
            if not waiting and spent() + one_round > 1:
                break
    finally:
        for engine in engines:
            engine.pool.close()
        probes.forget_noise()
    samples += [sample for _, trial in trials for sample in trial.samples()]
    return Calibration(
        cpu_name(), scheduler.overheads(_crowding(pair)), dispatch.dispatch(), samples
    )
