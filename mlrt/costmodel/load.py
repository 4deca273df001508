"""Predicts a program's latency under load, the most that it can serve, and the workers it needs.

Requests arrive at random (a Poisson process, with a fixed seed), and have the same sizes. The
highest sustainable rate is the throughput of a closed loop, with clients to fill every batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from mlrt.costmodel import scripts
from mlrt.costmodel.batch_costs import BatchCosts
from mlrt.costmodel.cost_query import Subject
from mlrt.costmodel.loaded_simulation import LoopCosts
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Caller, Predictor
from mlrt.costmodel.python_counts import coldness
from mlrt.costmodel.replay import Replay, Workload
from mlrt.costmodel.scripts import Batchable, Recorder, Script
from mlrt.costmodel.simulator import Busy, Outside
from mlrt.costmodel.variation import PAUSES_NS, Variation
from mlrt_scheduler import cpu_limits

COMFORTABLE_LOAD = 0.75  # Of the highest rate. Beyond this, latency climbs steeply.
MAX_WORKERS = 256  # That are considered. One process is of little use with more.
_MAX_SIMULATED_WORKERS = 4  # The capacity of more is extrapolated, which saves many seconds.
_STEP_BUDGET = 100_000  # For one run with random arrivals, which bounds its time.
_STEPS_PER_CALL, _STEPS_PER_TURN = 6, 8  # What a call and a turn in a batch add to a script's own.
_MIN_CALLS, _MAX_CALLS = 200, 20_000
_MAX_CLIENTS = 4096
_WARM_UP_SHARE = 0.05  # Of the calls, which find the queues emptier than usual.


class Capacity(NamedTuple):
    """The highest sustainable rate, in requests a second, and what limits it."""

    rate: float
    bottleneck: str
    # The rate that no number of workers would exceed, and what limits that.
    ceiling: float
    last_bottleneck: str

    def scaled(self, factor: float) -> Capacity:
        """Return the capacity of `factor` times as many workers."""
        if self.rate * factor < self.ceiling:
            return self._replace(rate=self.rate * factor)
        return self._replace(rate=max(self.rate, self.ceiling), bottleneck=self.last_bottleneck)


def record(subject: Subject, machine: Machine, workers: int, timeout: float | None) -> Workload:
    """Simulate one `await program.run` on an idle runtime, and return it for replaying."""
    caller = Caller(blocks=False, timeout=timeout, function_waits=subject.entry.effects.waits)
    predictor = Predictor(subject.model, machine, subject.scenario, workers, caller, Recorder)
    warm = predictor.predict(subject.inputs)
    traffic = warm.interpreter.traffic

    @functools.cache
    def script_after(other_traffic: int) -> Script:
        prediction = predictor.simulate(subject.inputs, traffic + other_traffic, warm.is_inline)
        recorder = prediction.interpreter.simulation
        assert isinstance(recorder, Recorder)
        return recorder.script

    # In a pause, other processes and other tenants of the host take the caches.
    by_pause = [script_after(round(ns * machine.rates["idle.bytes"])) for ns in PAUSES_NS]
    work = [scripts.work_of(script) for script in by_pause]
    priced_ns = sum(x.compute_ns for x in work[0] if x.serial is not None) or math.inf
    extra_ns = (sum(x.ns for x in steps) - sum(x.ns for x in work[0]) for steps in work)
    variation = attrs.evolve(
        subject.scenario.variation or Variation(kernels=machine.spread),
        after_pauses=[1 + max(0, ns) / priced_ns for ns in extra_ns],
    )
    costs = LoopCosts.of(machine, warm.is_inline, coldness(traffic))
    return Workload(by_pause[0], warm.is_inline, machine, BatchCosts(predictor), costs, variation)


def _steps_per_call(workload: Workload) -> float:
    steps = scripts.walk(workload.script)
    turns = sum(repeats for step, repeats in steps if isinstance(step, Batchable))
    return _STEPS_PER_CALL + len(steps) + turns * _STEPS_PER_TURN


def _utilisations(replay: Replay) -> dict[str, float]:
    """Return the share of the time so far that each thing which calls compete for has been busy."""
    simulation = replay.simulation
    busy_ns = {
        "workers": simulation.worker_ns / simulation.workers,
        "event loop": simulation.owner_ns,
        "GIL": simulation.python_ns,
        **{f"resource {name!r}": ns for name, ns in replay.resource_ns.items()},
    }
    return {name: ns / (simulation.now or 1) for name, ns in busy_ns.items()}


def capacity(workload: Workload, workers: int, cores: int) -> Capacity:
    """Return the throughput of clients that each make one call after another."""
    steps = scripts.walk(workload.script)
    work_ns, waiting_ns = (
        sum(step.ns * repeats for step, repeats in steps if type(step) is kind)
        for kind in (Busy, Outside)
    )
    batch = max((x.batcher.max_rows for x, _ in steps if isinstance(x, Batchable)), default=1)
    waiting_clients = waiting_ns / max(1, work_ns) * workers * min(batch, 4)
    clients = min(_MAX_CLIENTS, math.ceil(2 * (workers * batch + waiting_clients)) + 8)
    replay, latencies = Replay(workload, workers, cores, vary=False), []
    calls = 3 * clients

    def on_end(ns: float) -> None:
        latencies.append(ns)
        if len(latencies) + clients <= calls:
            replay.call(on_end)

    for _ in range(clients):
        replay.call(on_end)
    replay.finish()
    # By Little's law, from the second round: the first started together, and the last thins out.
    latency_ns = float(np.mean(latencies[clients : 2 * clients]))
    bounds = {
        name: calls * 1e9 / max(1, replay.simulation.now * share)
        for name, share in _utilisations(replay).items()
    }
    bottleneck = min(bounds, key=bounds.__getitem__)
    # Calls that take turns finish in bunches, so one round may look better than is possible.
    rate = min(bounds[bottleneck], clients * 1e9 / max(1, latency_ns))
    del bounds["workers"]
    last_bottleneck = min(bounds, key=bounds.__getitem__)
    return Capacity(rate, bottleneck, bounds[last_bottleneck], last_bottleneck)


def random_gaps(workload: Workload, rate: float) -> list[float]:
    """Return the nanoseconds between as many random arrivals as there is time to simulate."""
    calls = int(np.clip(_STEP_BUDGET / _steps_per_call(workload), _MIN_CALLS, _MAX_CALLS))
    # Evenly spaced quantiles in a random order, so that the gaps add up to just this rate.
    quantiles = (np.random.default_rng(0).permutation(calls) + 0.5) / calls
    return list((-np.log1p(-quantiles) * 1e9 / rate).tolist())


def latencies(
    workload: Workload, workers: int, cores: int, gaps: Sequence[float]
) -> dict[str, Any]:
    """Return the percentiles and the utilisation when requests arrive with these `gaps`."""
    replay, times_ns, gaps_ns = Replay(workload, workers, cores), list[float](), iter(gaps)

    def arrive() -> None:
        replay.call(times_ns.append)
        if (gap_ns := next(gaps_ns, None)) is not None:
            replay.simulation.after(gap_ns, arrive)

    arrive()
    replay.finish()
    percentiles = np.percentile(times_ns[int(len(gaps) * _WARM_UP_SHARE) :], [50, 95, 99]) / 1e9
    sizes = [size for queue in replay.queues.values() for size in queue.sizes]
    return {
        **dict(zip(("p50_s", "p95_s", "p99_s"), percentiles.tolist(), strict=True)),
        "utilisation": min(1, max(_utilisations(replay).values())),
        "mean_batch": float(np.mean(sizes)) if sizes else None,
    }


def cores_for(workers: int) -> int:
    """Return the cores that `workers` are taken to have: this machine's, or else one each."""
    return max(workers, cpu_limits.usable_cpus())


def workers_needed(capacity_of: Callable[[int], Capacity], rate: float) -> int | None:
    """Return the fewest workers that can sustain `rate`, or None if no number can."""
    counts = range(1, MAX_WORKERS + 1)
    return next((count for count in counts if capacity_of(count).rate >= rate), None)


def predict(
    subject: Subject, machine: Machine, workers: int, timeout: float | None, rate: float
) -> dict[str, Any]:
    """Return the outcome of `rate` requests a second, as in the JSON of `mlrt cost --rate`."""

    @functools.cache
    def workload_for(has_helpers: bool) -> Workload:
        # A plan for two workers says how well each kernel scales, and so serves for any number.
        return record(subject, machine, max(2, workers) if has_helpers else 1, timeout)

    @functools.cache
    def capacity_of(count: int, spare_cores: int) -> Capacity:
        if count > (most := _MAX_SIMULATED_WORKERS):
            return capacity_of(most, spare_cores).scaled(count / most)
        return capacity(workload_for(count > 1), count, count + spare_cores)

    @functools.cache
    def outcome(count: int, spare_cores: int) -> dict[str, Any]:
        highest, bottleneck, *_ = capacity_of(count, spare_cores)
        found: dict[str, Any] = {"utilisation": rate / highest}
        found |= dict.fromkeys(("p50_s", "p95_s", "p99_s", "mean_batch"))
        if rate < highest:
            workload = workload_for(count > 1)
            found |= latencies(workload, count, count + spare_cores, random_gaps(workload, rate))
        return {
            "workers": count,
            "cores": count + spare_cores,
            "sustainable": rate < highest,
            "max_rate": highest,
            "bottleneck": bottleneck,
            **found,
        }

    # The answer is a number of cores, so none is left over for the event loop.
    needed = workers_needed(lambda count: capacity_of(count, 0), rate / COMFORTABLE_LOAD)
    given = outcome(workers, cores_for(workers) - workers)
    with_needed = needed and outcome(needed, 0)
    return given | {"workers_needed": needed, "with_workers_needed": with_needed}


def without_batches(subject: Subject) -> Subject:
    return subject._replace(scenario=attrs.evolve(subject.scenario, batches=False))
