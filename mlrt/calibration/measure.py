"""Measures this machine, and returns its `Calibration`.

A *probe* is a small program around one kernel. It runs as any program does, and the profiler's
event log times it. Each time becomes a sample, together with the kernel's cost features. A probe
that runs as a native plan is timed by `native_times` instead, and gives no samples but rates.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any

import attrs
import numpy as np

from mlrt import passes
from mlrt.api.program import Program, first_entry
from mlrt.calibration import native_probes, native_times, probes
from mlrt.calibration.contention import CrowdingTimer, PauseTimer
from mlrt.calibration.dispatch_times import DispatchTimer
from mlrt.calibration.event_loop_times import EventLoopTimer
from mlrt.calibration.native_times import PlanTimer
from mlrt.calibration.probes import Probe, Sketch
from mlrt.calibration.scheduler_overheads import SchedulerTimer
from mlrt.calibration.typical import typical
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.calibration_file import Calibration, Overheads, Sample, cpu_name
from mlrt.costmodel.features import CostFeatures
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.native_rates import NativeRates
from mlrt.costmodel.prediction import Predictor
from mlrt.costmodel.python_counts import COLD_BYTES
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.step_features import PlanModel
from mlrt.errors import Error
from mlrt.ir.op_ids import OpId
from mlrt.profiler.profiles import profile, recorded_calls
from mlrt.runtime.engine import Engine
from mlrt_ops.core import types
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.work import free
from mlrt_ops.kernels import KERNELS
from mlrt_scheduler import cpu_limits

BUDGET_S = 21.0  # A slow machine makes fewer rounds, to finish in about this time.
_MAX_OVERRUN = 1.6  # Past this share of the budget, the remaining kernels get no samples.
_MIN_ROUNDS = 5  # The kernels that are in no sweep are spread over this many rounds.
_MAX_ROUNDS = 7
_LONG_ENOUGH_NS = 600_000  # An example stops growing once it takes this long,
_TOO_LONG_NS = 10_000_000  # and is not run if it is expected to take this long.
_RETIMED_NS = 20_000  # A shorter example is mostly dispatch, which is timed in every round.
# What a probe raises when growing an example has made it invalid.
_INVALID_PROBE = (Error, ValueError, LookupError, AttributeError, ArithmeticError)
# Only for finding a probe's cost features, which depend on no calibration.
_BLANK_MACHINE = Machine(Calibration("", Overheads(*[1.0] * len(attrs.fields(Overheads))), {}, []))

Progress = Callable[[str, float], object]  # Takes what is being measured, and the share done.
_MAX_SERIAL_FRACTION = 1.5  # Bounds the effect of a noisy time on two workers.


def _compile(probe: Probe) -> tuple[Program, Sequence[Any]]:
    sketch = Sketch()
    return Program(passes.optimize(sketch.module(probe(sketch)))), sketch.inputs


class _ProbeTimer:
    """Compiles one probe, and collects the times of its kernels on one and on two workers."""

    def __init__(self, probe: Probe) -> None:
        program, self._inputs = _compile(probe)
        self._entry = first_entry(program)
        model = PlanModel(self._entry.plan, self._entry.name)
        inputs = [AbstractValue(types.type_of(x)) for x in self._inputs]
        totals = Predictor(model, _BLANK_MACHINE, Scenario(), 1).simulate(inputs).interpreter.totals
        features_by_op = {
            op_id: [x for x in op.features if not isinstance(x, CostFeatures) or x.reference_ns]
            for op_id, op in totals.items()
        }
        # Leave out a fusion group that runs kernel by kernel: its time is not that of any one.
        self.features: dict[OpId, CostFeatures] = {
            op_id: candidates[0]
            for op_id, candidates in features_by_op.items()
            if len(candidates) == 1 and isinstance(candidates[0], CostFeatures)
        }
        # Nanoseconds, by cost features and number of workers.
        self.times: defaultdict[tuple[CostFeatures, int], list[float]] = defaultdict(list)

    def measure(self, engine: Engine, runs: int) -> None:
        if not self.features:
            return
        with profile() as recording:
            for _ in range(runs + 1):
                engine.run_sync(self._entry, self._inputs, {}, None)
        for call in recorded_calls(recording)[1:]:  # The first warms up.
            times = call.history().times
            for op_id, features in self.features.items():
                self.times[features, engine.pool.size] += times[op_id]

    def samples(self) -> Iterator[Sample]:
        for features in dict.fromkeys(self.features.values()):
            one_worker = typical(self.times[features, 1])
            two_workers = typical(self.times[features, 2] or [one_worker])
            # Amdahl's law for two workers. Above 1, the second worker makes the kernel slower.
            serial_fraction = min(_MAX_SERIAL_FRACTION, max(0, 2 * two_workers / one_worker - 1))
            yield Sample(features, one_worker, round(serial_fraction, 3))


def _time_growing_sizes(sizes: list[list[Probe]], engines: list[Engine]) -> Iterator[_ProbeTimer]:
    """Time one example at growing sizes, until it takes long enough or cannot grow.

    `sizes` has the ways to grow the example to each size. The first that is valid is used.
    """
    for alternatives in sizes:
        samples: list[Sample] = []
        for probe in alternatives:
            with contextlib.suppress(*_INVALID_PROBE):
                timer = _ProbeTimer(probe)
                if any(x.reference_ns > _TOO_LONG_NS for x in timer.features.values()):
                    return
                for engine in engines:
                    timer.measure(engine, runs=2)
                samples = list(timer.samples())
                break
        if samples:
            yield timer
        if not samples or samples[0].ns > _LONG_ENOUGH_NS:
            return


def _time_kernel(kernel: Kernel, engines: list[Engine]) -> Iterator[_ProbeTimer]:
    """Time the kernel's examples, on two workers as well if NumPy can use a second for it."""
    for sizes in probes.scaled_examples(kernel):
        yield from _time_growing_sizes(sizes, engines if kernel.tune else engines[:1])


def _retime_if_long(timer: _ProbeTimer, engine: Engine) -> None:
    if any(sample.ns > _RETIMED_NS for sample in timer.samples()):
        timer.measure(engine, runs=2)


def _native_timers(probes: Sequence[Probe], engines: list[Engine]) -> list[PlanTimer]:
    timers = (PlanTimer(*_compile(probe), engines) for probe in probes)
    return [timer for timer in timers if timer.is_native]


class _NativeSweeps:
    """The timers of all the native probes. Where native code is off, they give samples instead."""

    def __init__(self, engines: list[Engine], progress: Callable[[str], object]) -> None:
        self._engines, self._progress = engines, progress
        self.in_numpy: list[tuple[str, _ProbeTimer]] = []
        self._warm: list[tuple[str, PlanTimer]] = []
        for name, sweep in native_probes.sweeps().items():
            for probe in sweep:
                progress(name)
                if (timer := PlanTimer(*_compile(probe), engines)).is_native:
                    self._warm.append((name, timer))
                else:
                    self.in_numpy.append((name, _ProbeTimer(probe)))
        traced = (PlanTimer(*case, engines) for case in native_probes.traced())
        self._warm += [("calls", timer) for timer in traced if timer.is_native]
        self._cold = _native_timers(native_probes.memory_probes(), engines)
        self._pauses = PauseTimer(_native_timers(native_probes.pause_probes(), engines[:1]))
        crowding_probes = native_probes.crowding_probes() if len(engines) > 1 else []
        self.crowding = CrowdingTimer(_native_timers(crowding_probes, engines[:1]))
        self._ballast = np.ones(max(native_times.BALLAST_BYTES) // 8 * bool(self._cold), np.int64)

    def measure(self) -> None:
        for name, timer in self._warm:
            self._progress(name)
            timer.measure()
        if self._cold:
            self._progress("memory")
            native_times.measure_memory(self._cold, self._engines, self._ballast)
            for size in (COLD_BYTES // 4, COLD_BYTES):
                self._warm[0][1].measure_cold_call(self._engines[0], self._ballast[: size // 8])
            self._pauses.measure(self._engines[0])
            self.crowding.measure(self._engines[0])

    def rates(self) -> dict[str, float]:
        rates = native_times.fit_rates([*(timer for _, timer in self._warm), *self._cold])
        return rates and rates | {"idle.bytes": self._pauses.idle_bytes_per_ns(NativeRates(rates))}

    def spread(self) -> list[float]:
        return native_times.spread([timer for _, timer in self._warm])


def measure(progress: Progress, budget_s: float = BUDGET_S) -> Calibration:
    """Calibrate this machine in about `budget_s` seconds, reporting to `progress` on the way."""
    began = monotonic()
    engines = [Engine(workers) for workers in range(1, min(2, cpu_limits.usable_cpus()) + 1)]

    def share_spent() -> float:
        return (monotonic() - began) / budget_s

    try:
        progress("dispatch", 0)
        dispatch, scheduler = DispatchTimer(), SchedulerTimer(engines[0])
        event_loop = EventLoopTimer(engines[0])
        sweeps = [
            (name, _ProbeTimer(probe)) for name, sweep in probes.sweeps().items() for probe in sweep
        ]
        native = _NativeSweeps(engines, lambda name: progress(name, share_spent()))
        sweeps += native.in_numpy
        unsampled = [kernel for kernel in KERNELS.values() if kernel.work is not free][::-1]
        examples: list[_ProbeTimer] = []
        # Every sweep is timed once in each round, so that a noisy second spoils none of them. The
        # other kernels are timed in the gaps after the first rounds, and once more at the end.
        for round_number in range(_MAX_ROUNDS):
            round_start = share_spent()
            progress("dispatch", round_start)
            dispatch.measure()
            progress("hand-offs", share_spent())
            scheduler.measure()
            event_loop.measure()
            for name, timer in sweeps:
                progress(name, share_spent())
                for engine in engines:
                    timer.measure(engine, runs=1 if round_number else 2)
            native.measure()
            round_share = share_spent() - round_start
            for _ in range(len(unsampled) // max(1, _MIN_ROUNDS - round_number)):
                kernel = unsampled.pop()
                progress("other kernels", share_spent())
                if share_spent() < _MAX_OVERRUN:
                    examples += _time_kernel(kernel, engines)
            if share_spent() + round_share > (_MAX_OVERRUN if unsampled else 1):
                break
        for timer in examples:
            progress("other kernels", share_spent())
            _retime_if_long(timer, engines[0])
    finally:
        for engine in engines:
            engine.pool.close()
        probes.forget_noise()
    timers = [*examples, *(timer for _, timer in sweeps)]
    samples = [sample for timer in timers for sample in timer.samples()]
    overheads = scheduler.overheads(native.crowding.slowdown())
    rates = native.rates() | event_loop.rates(overheads)
    return Calibration(cpu_name(), overheads, dispatch.results(), samples, rates, native.spread())
