"""`mlrt cost --rate` beside measured latency, at 40% and 75% of the measured highest rate.

Arguments choose the cases whose names contain them. Requests arrive at random on one trio loop.
"""

from __future__ import annotations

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

LOADS = (0.4, 0.75)
TURN_S, TURNS = 2.0, 2  # For each load. The cases take turns, since the machine's speed drifts.
CAPACITY_S = 0.6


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


async def latencies_at(case: Case, rate: float, seed: int) -> list[float]:
    latencies: list[float] = []

    async def request() -> None:
        start = time.perf_counter()
        await runtime.run(case.program, case.inputs)
        latencies.append(time.perf_counter() - start)

    # Given their number, the times of Poisson arrivals are uniform.
    arrivals = np.sort(np.random.default_rng(seed).uniform(0, TURN_S, round(rate * TURN_S)))
    async with mlrt.open_runtime(case.workers) as runtime, trio.open_nursery() as nursery:
        began = trio.current_time()
        for arrival in arrivals:
            await trio.sleep_until(began + arrival)
            nursery.start_soon(request)
    return latencies


def measure(chosen: list[Case]) -> tuple[list[float], dict[tuple[int, float], list[float]]]:
    """Return each case's highest rate, and its latencies at each of `LOADS`."""
    rounds = [[trio.run(highest_rate, case) for case in chosen] for _ in range(3)]
    highest = np.median(rounds[1:], axis=0).tolist()  # The first round makes the plans.
    gc.freeze()  # As a server does. A full collection of all these models would take 0.1 s.
    latencies: dict[tuple[int, float], list[float]] = {}
    for turn in range(TURNS):
        for index, case in enumerate(chosen):
            for load in LOADS:
                times = trio.run(latencies_at, case, load * highest[index], turn)
                latencies.setdefault((index, load), []).extend(times)
    return highest, latencies


def predict(case: Case, rate: float) -> dict[str, Any]:
    """Return what `mlrt.cost` does, without its comparison with and without batching."""
    question = prepare_question(case.program, {}, case.inputs, case.workers, {}, {})
    subject = cost_query.subject_of(*question)
    return load_model.predict(subject, Machine.current(), case.workers, None, rate)


def report(chosen: list[Case]) -> None:
    highest, latencies = measure(chosen)
    errors: list[tuple[float, ...]] = []
    print(
        "| program | workers | load | highest rate | p50 | p95 |, each predicted, measured, error"
    )
    for (index, load), times in latencies.items():
        case, rate = chosen[index], load * highest[index]
        estimate = predict(case, rate)
        max_rate = estimate["max_rate"]
        cells = [f"{max_rate:.0f}/s, {highest[index]:.0f}/s, {max_rate / highest[index] - 1:+.0%}"]
        predicted = [estimate["p50_s"] or np.inf, estimate["p95_s"] or np.inf]
        measured = np.percentile(times, [50, 95])
        errors.append(tuple(predicted / measured - 1))
        for pair, error in zip(zip(predicted, measured, strict=True), errors[-1], strict=True):
            cells.append(f"{', '.join(map(harness.seconds, pair))}, {error:+.0%}")
        print(f"| {case.name} | {case.workers} | {load:.0%} | {' | '.join(cells)} |", flush=True)
    for name, column in zip(("p50", "p95"), zip(*errors, strict=True), strict=True):
        median, worst = statistics.median(map(abs, column)), max(column, key=abs)
        print(f"Error in {name}: median {median:.0%}, worst {worst:+.0%}")


def main() -> None:
    words = sys.argv[1:] or [""]
    chosen = [x for x in cases() if any(word in f"{x.name} {x.workers}" for word in words)]
    with fresh_calibration():
        report(chosen)


if __name__ == "__main__":
    main()
