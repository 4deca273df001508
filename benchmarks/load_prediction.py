"""`mlrt cost --rate` beside measured latency, at 40% and 75% of the measured highest rate.

Arguments choose the cases whose names contain them. Requests arrive at random on one trio loop.
Kernels' times come from a calibration, and again from a profile. The simulation is also given the
real arrivals, since so few of them are by themselves a large part of the error at 75%.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import trio

import mlrt
from benchmarks import harness
from benchmarks.prediction import floats, fresh_calibration, layers
from mlrt.api.program import prepare_question
from mlrt.costmodel import cost_query
from mlrt.costmodel import load as load_model
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.replay import Workload
from mlrt.profiler import measured_costs

LOADS = (0.4, 0.75)
TURN_S, TURNS = 1.25, 4  # For each load. The cases take turns, since the machine's speed drifts.
CAPACITY_S = 0.6
PROFILE_S = 1.0


class Case(NamedTuple):
    name: str
    program: mlrt.Program
    inputs: dict[str, Any]
    workers: int
    clients: int  # Enough to saturate it.


def cases() -> Iterator[Case]:
    minilm, query = mlrt.load(harness.minilm_path()), harness.minilm_inputs(1, 16)
    yield Case("MiniLM 1x16", minilm, query, 1, 8)
    yield Case("MiniLM 1x16", minilm, query, 2, 8)
    yield Case("MiniLM 1x16, shared passes", minilm.batched(), query, 1, 48)
    yield Case("MiniLM 1x16, shared passes", minilm.batched(), query, 2, 96)
    weights = [floats(1024, 1024) for _ in range(8)]
    dense = mlrt.trace(lambda x: layers(x, weights), mlrt.TensorSpec(("rows", 1024), "float32"))
    yield Case("dense layers, joined rows", dense.batched(), {"x": floats(4, 1024)}, 1, 32)

    @mlrt.kernel("bench.fetch", results=[mlrt.TensorSpec((32, 1024), "float32")], cost=10.5e6)
    async def fetch(x: np.ndarray) -> np.ndarray:
        await trio.sleep(0.01)
        return x

    x = floats(32, 1024)
    pipeline = mlrt.trace(lambda x: layers(fetch(layers(x, weights[:2])), weights[2:]), x)
    yield Case("layers around a lookup", pipeline, {"x": x}, 2, 32)
    rows = mlrt.TensorSpec(("rows", 4), "float32")

    # Its time does not depend on the machine, so these errors are those of the queueing alone.
    @mlrt.kernel("bench.sleep", results=[rows], cost=30e6)
    def sleep(x: np.ndarray) -> np.ndarray:
        time.sleep(0.03)
        return x

    stated, row = mlrt.trace(lambda x: sleep(x), rows), {"x": floats(1, 4)}
    yield Case("a stated cost", stated, row, 6, 12)
    yield Case("a stated cost, joined rows", stated.batched(8, assume_independent=True), row, 2, 32)


async def highest_rate(case: Case) -> float:
    """Return the throughput of clients that each make one call after another, by Little's law."""
    latencies: list[float] = []

    async def client() -> None:
        await runtime.run(case.program, case.inputs)
        while (start := time.perf_counter()) < end or not latencies:
            await runtime.run(case.program, case.inputs)
            latencies.append(time.perf_counter() - start)

    end = time.perf_counter() + CAPACITY_S
    async with mlrt.open_runtime(case.workers) as runtime, trio.open_nursery() as nursery:
        for _ in range(case.clients):
            nursery.start_soon(client)
    return case.clients / statistics.mean(latencies)


async def requests_at(case: Case, rate: float, seed: int) -> list[tuple[float, float]]:
    """Return when each request began, and its latency, in order of arrival."""
    times: list[tuple[float, float]] = []

    async def request() -> None:
        start = time.perf_counter()
        await runtime.run(case.program, case.inputs)
        times.append((start, time.perf_counter() - start))

    # Given their number, the times of Poisson arrivals are uniform.
    arrivals = np.sort(np.random.default_rng(seed).uniform(0, TURN_S, round(rate * TURN_S)))
    async with mlrt.open_runtime(case.workers) as runtime:
        await runtime.run(case.program, case.inputs)  # It starts the workers.
        async with trio.open_nursery() as nursery:
            began = trio.current_time()
            for arrival in arrivals:
                await trio.sleep_until(began + arrival)
                nursery.start_soon(request)
    return sorted(times)


async def profile_of(case: Case) -> mlrt.Profile:
    """Profile calls that are made one at a time, as `mlrt profile --workers 1` does."""
    async with mlrt.open_runtime(1) as runtime:
        with mlrt.profile():
            await runtime.run(case.program, case.inputs)
        with mlrt.profile() as profile:
            end = time.perf_counter() + PROFILE_S
            while time.perf_counter() < end:
                await runtime.run(case.program, case.inputs)
    profile.to_dict()  # That frees its events.
    return profile


class Measured(NamedTuple):
    highest: float
    profile: mlrt.Profile
    turns: dict[float, list[list[tuple[float, float]]]]  # By load.


def measure(chosen: list[Case], stack: contextlib.ExitStack) -> list[Measured]:
    """Measure in turns. The calibration and the profiles come in the middle of those."""
    rounds = [[trio.run(highest_rate, case) for case in chosen] for _ in range(3)]
    highest = np.median(rounds[1:], axis=0).tolist()  # The first round makes the plans.
    gc.freeze()  # As a server does. A full collection of all these models would take 0.1 s.
    turns: list[dict[float, list[Any]]] = [{load: [] for load in LOADS} for _ in chosen]
    profiles = []
    for turn in range(TURNS):
        if is_middle := turn == TURNS // 2:
            stack.enter_context(fresh_calibration())
        for case, rate, by_load in zip(chosen, highest, turns, strict=True):
            if is_middle:
                profiles.append(trio.run(profile_of, case))
            for load in LOADS:
                by_load[load].append(trio.run(requests_at, case, load * rate, turn))
    return list(map(Measured, highest, profiles, turns))


def workload_of(case: Case, profile: mlrt.Profile | None) -> Workload:
    entries, question = prepare_question(case.program, {}, case.inputs, case.workers, {}, {})
    if profile is not None:
        _, question, _ = measured_costs.with_measurements(profile, entries, question)
    subject = cost_query.subject_of(entries, question)
    return load_model.record(subject, Machine.current(), case.workers, None)


def gaps_of(turns: list[list[tuple[float, float]]]) -> list[float]:
    """Return the nanoseconds between the real arrivals, with time to drain between turns."""
    gaps = [[*np.diff([start for start, _ in turn]), TURN_S] for turn in turns]
    return (np.concatenate(gaps)[:-1] * 1e9).tolist()


def report(case: Case, measured: Measured, errors: dict[str, list[Any]]) -> None:
    """Print a row for each source of kernels' times. It is what `mlrt.cost` predicts from that."""
    machine = case.workers, load_model.cores_for(case.workers)
    for source, profile in (("calibration", None), ("profile", measured.profile)):
        workload = workload_of(case, profile)
        max_rate = load_model.capacity(workload, *machine).rate
        cells = [f"{measured.highest:.0f}/s, {max_rate / measured.highest - 1:+.0%}"]
        for load, turns in measured.turns.items():
            real = np.percentile([latency for turn in turns for _, latency in turn], [50, 95])
            rate = load * measured.highest
            arrivals = {
                f"{source}, given the same arrivals": gaps_of(turns),
                source: load_model.random_gaps(workload, rate),
            }
            for label, gaps in arrivals.items():
                outcome = load_model.latencies(workload, *machine, gaps)
                errors[label].append([outcome["p50_s"], outcome["p95_s"]] / real - 1)
            for real_s, error in zip(real, errors[source][-1], strict=True):
                cells.append(f"{harness.seconds(real_s)}, {error:+.0%}")
        print(f"| {case.name} | {case.workers} | {source} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    words = sys.argv[1:] or [""]
    chosen = [x for x in cases() if any(word in f"{x.name} {x.workers}" for word in words)]
    errors: dict[str, list[Any]] = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        results = measure(chosen, stack)
        columns = [f"{name} at {load:.0%}" for load in LOADS for name in ("p50", "p95")]
        print("Each cell has what was measured, and the error of the prediction.")
        print(f"| program | workers | times from | highest rate | {' | '.join(columns)} |")
        for case, measured in zip(chosen, results, strict=True):
            report(case, measured, errors)
    for label, pairs in sorted(errors.items()):
        for name, column in zip(("p50", "p95"), zip(*pairs, strict=True), strict=True):
            median, worst = statistics.median(map(abs, column)), max(column, key=abs)
            print(f"Error in {name} from a {label}: median {median:.0%}, worst {worst:+.0%}")


if __name__ == "__main__":
    main()
