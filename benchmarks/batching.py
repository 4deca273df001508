"""64 clients send MiniLM short queries: batched, beside asyncio with onnxruntime on two threads."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import mlrt
from benchmarks import harness

CLIENTS, QUERIES, ROUNDS = 64, 1024, 5
Query = dict[str, np.ndarray]


def queries(seed: int) -> list[Query]:
    rng = np.random.default_rng(seed)
    ids = [rng.integers(1000, 30000, (1, rng.integers(5, 17))) for _ in range(QUERIES)]
    return [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in ids
    ]


class Round(NamedTuple):
    rate: float  # Queries a second.
    p99_s: float  # The 99th percentile of latency.
    answers: list[np.ndarray]


async def run_clients(ask: Callable[[Query], Awaitable[np.ndarray]], work: list[Query]) -> Round:
    """Share `work` among clients, each of which sends a query when its last is answered."""
    pending, answers, latencies = iter(enumerate(work)), {}, []

    async def client() -> None:
        for index, query in pending:
            asked = time.perf_counter()
            answers[index] = await ask(query)
            latencies.append(time.perf_counter() - asked)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    rate = len(work) / (time.perf_counter() - began)
    return Round(rate, float(np.percentile(latencies, 99)), [answers[i] for i in range(len(work))])


def warm_medians(rounds: list[Round]) -> tuple[float, float]:
    """Return the median rate and the median 99th percentile, of all rounds but the first."""
    warm = rounds[1:]
    return statistics.median(r.rate for r in warm), statistics.median(r.p99_s for r in warm)


async def compare() -> None:
    plain = mlrt.load(harness.minilm_path())
    batched = plain.batched()
    session = harness.session(harness.minilm_path(), 1)
    loop = asyncio.get_running_loop()
    async with mlrt.open_runtime(workers=2) as runtime:
        with ThreadPoolExecutor(2) as pool:

            async def ours(query: Query) -> np.ndarray:
                return (await runtime.run(batched, query))["last_hidden_state"]

            async def theirs(query: Query) -> np.ndarray:
                return (await loop.run_in_executor(pool, session.run, None, query))[0]

            our_rounds, peer_rounds, peer_error = [], [], 0.0
            for seed in range(1 + ROUNDS):  # The first round compiles, and plans most shapes.
                work = queries(seed)
                our_rounds.append(await run_clients(ours, work))
                peer_rounds.append(await run_clients(theirs, work))
                for got, want in zip(our_rounds[-1].answers, peer_rounds[-1].answers, strict=True):
                    assert got.shape == want.shape
                    peer_error = max(peer_error, np.abs(got - want).max())
        unbatched_error = max(
            np.abs(got - plain.run_sync(query)["last_hidden_state"]).max()
            for got, query in zip(our_rounds[-1].answers, work, strict=True)
        )
    assert max(peer_error, unbatched_error) <= 1e-4, (peer_error, unbatched_error)
    rate, p99 = warm_medians(our_rounds)
    peer_rate, peer_p99 = warm_medians(peer_rounds)
    counts = batched.batch_statistics()
    print(
        f"{CLIENTS} clients, queries a second: {rate:.0f}, asyncio with onnxruntime "
        f"{peer_rate:.0f}, ratio {rate / peer_rate:.2f}"
    )
    harness.report(f"{CLIENTS} clients, 99th percentile", p99, "onnxruntime", peer_p99)
    print(f"in the first round, from cold: ratio {our_rounds[0].rate / peer_rounds[0].rate:.2f}")
    print(
        f"{counts.requests / counts.batches:.1f} queries a batch; answers are within "
        f"{unbatched_error:.1e} of unbatched ones, and {peer_error:.1e} of onnxruntime's"
    )


def main() -> None:
    asyncio.run(compare())


if __name__ == "__main__":
    main()
