"""Times native plans, command by command and as whole calls, and fits the rates to those times."""

from __future__ import annotations

import ctypes
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from mlrt.api.program import Program, first_entry
from mlrt.calibration import fitting
from mlrt.calibration.fitting import Timing
from mlrt.calibration.typical import typical
from mlrt.costmodel import native_rates, python_counts
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.native_features import CommandFeatures
from mlrt.costmodel.native_rates import NativeRates
from mlrt.costmodel.step_features import PlanModel, RegionModel
from mlrt.costmodel.variation import quantiles_of
from mlrt.plan import thresholds
from mlrt.plan.borrowed_outputs import Borrowed
from mlrt.runtime.engine import Engine
from mlrt_ops.core import types
from mlrt_ops.cpu.native_plan import PHASE_ORIGIN

# Other data that is read between two runs of a memory probe: from a little to more than any cache.
BALLAST_BYTES = (0, 14 << 20, 46 << 20, 110 << 20, 240 << 20)
_TURN_NS = 200_000  # A shorter run is repeated for about this long,
_MAX_REPEATS = 8  # or this often.
_WARM_UPS = 3  # A cache takes a few runs to give up what it held before.
_MAX_CALL_NS = 400_000  # In a longer call, noise would hide the time spent in Python.
_WEIGHTY_NS = 1_500  # A shorter command counts for less, since the clock is much of its time.
_CLOCK, _BASE_CALL = "calibration.clock", "calibration.call"  # Fitted, but of no use afterwards.
_SPREAD_QUANTILES = 20


class PlanTimer:
    """Collects the times of a program that runs as one native plan, on each of `engines`."""

    def __init__(self, program: Program, inputs: Sequence[Any], engines: Sequence[Engine]) -> None:
        self._entry, self._inputs, self._engines = first_entry(program), inputs, engines
        model = PlanModel(self._entry.plan, self._entry.name)
        attempt = self._entry.plan.functions[self._entry.name].whole
        values = [AbstractValue(types.type_of(x)) for x in inputs]
        self._models: dict[int, RegionModel] = {}
        self._plans: dict[int, Any] = {}
        for workers in (engine.pool.size for engine in engines) if attempt else ():
            assert attempt is not None
            self._region, self._runner = attempt.region, self._entry.runner_of(attempt.region)
            found = model.model_region(attempt, values, workers)
            if not isinstance(found, RegionModel) or (
                workers > 1 and not found.features.wakes_helpers
            ):
                break
            if (compiled := self._runner.plan_now(workers, inputs)) is None:
                break
            self._models[workers], self._plans[workers] = found, compiled.plan
        # By workers, the bytes read between runs, and what was timed.
        self._times: defaultdict[tuple[int, int, str], list[Any]] = defaultdict(list)

    @property
    def is_native(self) -> bool:
        return bool(self._models)

    @property
    def footprint(self) -> int:
        return self._models[1].features.footprint

    def measure(self) -> None:
        """Time the plan with warm caches: its commands, its region, and a whole call."""
        for engine in self._engines[: len(self._models)]:
            workers = engine.pool.size
            self._time(
                workers,
                "region",
                self._runner.run_inline,
                engine.inline_context,
                math.inf,
                *self._inputs,
            )
            if workers == 1:
                self.count(engine, 0)
                if self._plans[1].ns < _MAX_CALL_NS:
                    self._time(1, "call", engine.run_sync, self._entry, self._inputs, {}, None)

    def _time(self, workers: int, what: str, run: Callable[..., object], *arguments: Any) -> None:
        for _ in range(_WARM_UPS if self._plans[1].ns < _MAX_CALL_NS else 1):
            run(*arguments)
        for _ in range(min(_MAX_REPEATS, math.ceil(_TURN_NS / (self._plans[1].ns + 1)))):
            start = perf_counter_ns()
            run(*arguments)
            self._times[workers, 0, what].append(perf_counter_ns() - start)

    def measure_cold_call(self, engine: Engine, ballast: Any) -> None:
        """Time a whole call after `ballast` has pushed Python's own code and data out of cache."""
        for _ in range(_MAX_REPEATS):
            ballast.max()
            start = perf_counter_ns()
            engine.run_sync(self._entry, self._inputs, {}, None)
            self._times[1, ballast.nbytes, "call"].append(perf_counter_ns() - start)

    def count(self, engine: Engine, outside: int | None) -> None:
        """Run the plan with its counters on. They are kept unless `outside` is None."""
        if engine.pool.size in self._plans:
            counters = self._run_with_counters(engine)
            if outside is not None:
                self._times[engine.pool.size, outside, "counters"].append(counters)

    def time_commands(self, engine: Engine) -> int:
        """Run the plan once, and return its time in native code, without any wait for the GIL."""
        origins = self._plans[engine.pool.size].counter_origins
        counters = zip(self._run_with_counters(engine), origins, strict=True)
        return max(1, sum(ns for ns, origin in counters if origin == PHASE_ORIGIN))

    def price(self, rates: NativeRates, outside: float) -> float:
        """Return the time that `rates` give the plan, after `outside` bytes of other traffic."""
        footprint = self.footprint + outside
        return sum(rates.alone(x, footprint).ns * runs for x, runs in self._commands(1))

    def multiply_add_times(self, rates: NativeRates) -> Iterator[float]:
        """Yield the time of each float32 product, over its multiply-adds."""
        for command, _ in self._commands(1):
            if count := command.counts.events.get("gemm.multiply_add"):
                yield float(f"{rates.alone(command, self.footprint).ns / count:.4g}")

    def slowdowns(self) -> list[float]:
        """Return each time of the region over its usual one, unless Python is much of that."""
        times = self._times.get((1, 0, "region"), [])
        usual_ns = typical(times) if times else 0
        return [ns / usual_ns for ns in times if usual_ns > _TURN_NS]

    def _run_with_counters(self, engine: Engine) -> list[int]:
        plan = self._plans[engine.pool.size]
        threads, counters = engine.threads, (ctypes.c_int64 * len(plan.counter_origins))()
        arrays = plan.allocate(threads, [*self._inputs, *(x.value for x in self._region.variables)])
        for part in plan.parts:
            plan.advance(threads, part, arrays, counters)
        plan.collect_results(threads, arrays)
        return list(counters)

    def _commands(self, workers: int) -> list[tuple[CommandFeatures, float]]:
        """Return each command in the order of the counters, with how often it runs."""
        model = self._models[workers]
        runs = [float(model.runs_of(origin)) for origin in range(len(model.lowered.origins))]
        return [(x, runs[x.origin]) for phase in model.features.phases for x in phase]

    def _counted(self, workers: int, outside: int, of_phases: bool) -> Any:
        counters = np.array(typical(self._times[workers, outside, "counters"]))
        return counters[
            (np.array(self._plans[workers].counter_origins) == PHASE_ORIGIN) == of_phases
        ]

    def timings(self) -> Iterator[Timing]:
        """Yield what was measured on one worker."""
        model, commands = self._models[1], self._commands(1)
        for (workers, outside, what), times in self._times.items():
            footprint = self.footprint + outside
            if workers == 1 and what == "counters" and not model.callbacks:
                for (command, runs), ns in zip(
                    commands, self._counted(1, outside, False), strict=True
                ):
                    clock = {_CLOCK: command.counts.events["driver.tile"] * runs}
                    weight = (ns / (ns + _WEIGHTY_NS * runs)) ** 2
                    yield Timing(ns, weight, [(command, runs)], footprint, clock)
                reads = {"profile.clock": sum(x.clock_reads * runs for x, runs in commands)}
                yield Timing(self._counted(1, outside, True).sum(), 1, commands, footprint, reads)
            elif workers == 1 and what == "region":
                counts = python_counts.of_region(
                    self._region, model, python_counts.coldness(footprint)
                )
                yield Timing(typical(times), 2, commands, footprint, counts)
            elif what == "call":
                yield self._call_timing(typical(times), outside)

    def _call_timing(self, ns: float, outside: int) -> Timing:
        """Return the time of a whole call, in which that of its warm region is known."""
        ports, model = (len(self._inputs), len(self._entry.outputs)), self._models[1]
        cold = python_counts.coldness(self.footprint + outside)
        takes_slot = self._plans[1].ns >= thresholds.LIGHT_BUDGET_NS
        borrowed = sum(isinstance(output, Borrowed) for output in model.lowered.outputs)
        counts = python_counts.of_call(*ports, cold, takes_slot) | {
            **python_counts.of_copies(sum(ports), borrowed),
            "python.cold_region": cold - python_counts.coldness(self.footprint),
            _BASE_CALL: 1,
        }
        return Timing(ns, 2, (), 0, counts, typical(self._times[1, 0, "region"]))

    def parallel_timings(self, rates: NativeRates) -> Iterator[Timing]:
        """Yield the times on two workers, scaled to leave out the error of `rates` on one."""
        for (workers, outside, what), times in list(self._times.items()):
            if workers == 1:
                continue
            footprint, counts, known_ns = self.footprint + outside, Counter[str](), 0.0
            if what == "region":
                ratio = typical(times) / typical(self._times[1, 0, what])
                known_ns = rates.total(python_counts.of_region(self._region, self._models[1], 0))
                counts["parallel.wake"] = 1
            else:
                ratio = (
                    self._counted(2, outside, True).sum() / self._counted(1, outside, True).sum()
                )
            ns = ratio * (self.price(rates, outside) + known_ns)
            for command, runs in self._commands(workers):
                total = rates.shared_out(command, footprint)
                known_ns += 0 if command.barriers else total.ns * runs
                if command.barriers:
                    shared = native_rates.parallel_counts(command, total)
                    counts.update({name: number * runs for name, number in shared.items()})
            yield Timing(ns, 1, (), 0, counts, known_ns)


def measure_memory(timers: Sequence[PlanTimer], engines: Sequence[Engine], ballast: Any) -> None:
    """Run the plans in turn, with ever more of `ballast` read between two turns."""
    total = sum(timer.footprint for timer in timers)
    for size in BALLAST_BYTES:
        for engine in engines:
            for is_timed in (False, True):
                ballast[: size // ballast.itemsize].max(initial=0)
                for timer in timers:
                    timer.count(engine, size + total - timer.footprint if is_timed else None)


def spread(timers: Sequence[PlanTimer]) -> list[float]:
    """Return `Calibration.spread`."""
    slowdowns = [ratio for timer in timers for ratio in timer.slowdowns()]
    return [round(ratio, 3) for ratio in quantiles_of(slowdowns, _SPREAD_QUANTILES)]


def fit_rates(timers: Sequence[PlanTimer]) -> dict[str, float]:
    """Return the rates that best explain all that `timers` have measured."""
    if not timers:
        return {}
    rates = fitting.fit([timing for timer in timers for timing in timer.timings()])
    alone = NativeRates(rates)
    if parallel := [timing for timer in timers for timing in timer.parallel_timings(alone)]:
        rates |= fitting.fit(parallel)
    rates["gemm.best"] = min(ns for timer in timers for ns in timer.multiply_add_times(alone))
    return {name: rate for name, rate in rates.items() if name not in (_CLOCK, _BASE_CALL)}
