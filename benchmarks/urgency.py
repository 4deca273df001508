"""Priorities and shedding on one worker, with MiniLM: what urgent calls gain, and others lose."""

from __future__ import annotations

import asyncio
import statistics
import sys
from time import perf_counter
from typing import NamedTuple

import numpy as np

import mlrt
from benchmarks import harness

Inputs = dict[str, np.ndarray]
OUTPUT = "last_hidden_state"
ROUNDS = 5
ROUND_S = 1.5
QUERY_GAP_S = 0.03  # The mean pause between an answer and the next query.
DEADLINE_SERVICE_TIMES = 6
ARRIVALS = 250  # In each round.


async def service_time(program: mlrt.Program, inputs: Inputs, seconds: float = 0.3) -> float:
    """Return the seconds for each call, when the worker always has another waiting."""
    calls, began = 0, perf_counter()

    async def client() -> None:
        nonlocal calls
        while perf_counter() < began + seconds:
            await program.run(inputs)
            calls += 1

    await asyncio.gather(client(), client())
    return (perf_counter() - began) / calls


async def query_latencies(
    program: mlrt.Program, query: Inputs, expected: np.ndarray, rng: np.random.Generator
) -> list[float]:
    latencies, began = [], perf_counter()
    while perf_counter() < began + ROUND_S:
        await asyncio.sleep(rng.exponential(QUERY_GAP_S))
        asked = perf_counter()
        answer = await program.run(query)
        latencies.append(perf_counter() - asked)
        assert np.array_equal(answer[OUTPUT], expected)
    return latencies


async def priorities(model: mlrt.Program) -> None:
    """A 20-token query beside two clients that send batches of 8 x 128."""
    query, batch = harness.minilm_inputs(1, 20), harness.minilm_inputs(8, 128)
    answer, batch_answer = [(await model.run(x))[OUTPUT] for x in (query, batch)]
    rng = np.random.default_rng(0)

    async def beside_bulk(priority: int) -> tuple[list[float], int, float]:
        """Return the queries' latencies, and how many bulk calls ended in how many seconds."""
        urgent, began, batches = model.with_options(priority=priority), perf_counter(), 0
        queries = asyncio.ensure_future(query_latencies(urgent, query, answer, rng))

        async def bulk_client() -> None:
            nonlocal batches
            while not queries.done():
                assert np.array_equal((await model.run(batch))[OUTPUT], batch_answer)
                batches += 1

        await asyncio.gather(bulk_client(), bulk_client())
        return queries.result(), batches, perf_counter() - began

    idle, ahead, equal, throughputs = [], [], [], []
    for _ in range(ROUNDS):
        idle += (alone := await query_latencies(model, query, answer, rng))
        batch_s = await service_time(model, batch, ROUND_S / 2)
        latencies, batches, elapsed_s = await beside_bulk(priority=1)
        batch_s = (batch_s + await service_time(model, batch, ROUND_S / 2)) / 2
        ahead += latencies
        throughputs.append(batches * batch_s / (elapsed_s - len(latencies) * np.median(alone)))
        equal += (await beside_bulk(priority=0))[0]
    for what, latencies in ("higher priority", ahead), ("equal priority", equal):
        harness.report(f"query beside bulk, {what}", np.median(latencies), "idle", np.median(idle))
    p99, idle_p99 = np.percentile(ahead, 99), np.percentile(idle, 99)
    harness.report("the same at higher priority, 99th percentile", p99, "idle", idle_p99)
    print(f"bulk throughput, over what the time left allows: {statistics.median(throughputs):.2f}")


class Traffic(NamedTuple):
    """What became of each call: "on time", "late" or "shed"."""

    outcomes: list[str]
    useful_share: float  # Of the worker's capacity, used by calls that ended on time.


async def offer(model: mlrt.Program, load: float, seed: int) -> Traffic:
    """Send Poisson arrivals at `load` times the capacity, which is measured before and after."""
    query = harness.minilm_inputs(1, 32)
    expected, service_s = (await model.run(query))[OUTPUT], await service_time(model, query)
    program = model.with_options(timeout=DEADLINE_SERVICE_TIMES * service_s)

    async def request(due: float) -> str:
        await asyncio.sleep(due - perf_counter())
        try:
            assert np.array_equal((await program.run(query))[OUTPUT], expected)
        except mlrt.DeadlineError:
            return "late"
        except mlrt.OverloadedError:
            return "shed"
        return "on time"

    gaps, began = np.random.default_rng(seed).exponential(size=ARRIVALS), perf_counter()
    outcomes = await asyncio.gather(*map(request, began + gaps.cumsum() * service_s / load))
    elapsed_s = perf_counter() - began
    service_s = (service_s + await service_time(model, query)) / 2
    return Traffic(outcomes, outcomes.count("on time") * service_s / elapsed_s)


async def shedding(model: mlrt.Program) -> None:
    """The same arrivals go to a runtime that sheds, and to one that does not."""
    async with mlrt.open_runtime(1, shed=True) as sheds, mlrt.open_runtime(1) as queues:
        sides = [model.with_options(runtime=runtime) for runtime in (sheds, queues)]
        heavy = [[await offer(side, 2, seed) for side in sides] for seed in range(ROUNDS)]
        light = [[await offer(side, 0.5, seed) for side in sides] for seed in range(ROUNDS)]
    with_it, without = np.median([[x.useful_share for x in pair] for pair in heavy], axis=0)
    print(f"at twice the capacity, calls on time use {with_it:.0%} of it; unshed, {without:.0%}")
    pairs = [x for ours, plain in light for x in zip(ours.outcomes, plain.outcomes, strict=True)]
    fates = [ours for ours, plain in pairs if plain == "on time"]
    print(
        f"at half the capacity, {fates.count('shed')} of the {len(fates)} calls that are otherwise "
        f"on time are shed: {fates.count('shed') / len(fates):.2%}"
    )


async def main(parts: list[str]) -> None:
    model = mlrt.load(harness.minilm_path())
    if "priorities" in parts:
        async with mlrt.open_runtime(1) as runtime:
            await priorities(model.with_options(runtime=runtime))
    if "shedding" in parts:
        await shedding(model)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["priorities", "shedding"]))
