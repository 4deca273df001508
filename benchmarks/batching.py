"""64 clients send MiniLM short queries: batched, beside asyncio with onnxruntime on two threads."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import mlrt
from benchmarks import harness

CLIENTS, QUERIES, ROUNDS = 64, 1024, 5
Query = dict[str, np.ndarray]


def queries(seed: int) -> list[Query]:
    chance = np.random.default_rng(seed)
    ids = [chance.integers(1000, 30000, (1, chance.integers(5, 17))) for _ in range(QUERIES)]
    return [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in ids
    ]


async def load(
    ask: Callable[[Query], Awaitable[np.ndarray]], work: list[Query]
) -> tuple[float, float, list[np.ndarray]]:
    """Queries a second, the 99th percentile of latency, and the answers."""
    pending, answers, latencies = iter(enumerate(work)), {}, []

    async def client() -> None:
        for index, query in pending:
            asked = time.perf_counter()
            answers[index] = await ask(query)
            latencies.append(time.perf_counter() - asked)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    rate = len(work) / (time.perf_counter() - began)
    return rate, float(np.percentile(latencies, 99)), [answers[i] for i in range(len(work))]


async def compare() -> None:
    plain = mlrt.load(harness.minilm_path())
    batched = plain.batched(pad={"sequence_length": 0})
    session = harness.session(harness.minilm_path(), 1)
    loop = asyncio.get_running_loop()
    async with mlrt.open_runtime(workers=2) as runtime:
        with ThreadPoolExecutor(2) as pool:

            async def ours(query: Query) -> np.ndarray:
                return (await runtime.run(batched, query))["last_hidden_state"]

            async def theirs(query: Query) -> np.ndarray:
                return (await loop.run_in_executor(pool, session.run, None, query))[0]

            rounds, worst = [], 0.0
            for seed in range(1 + ROUNDS):  # The first round compiles, and plans most shapes.
                work = queries(seed)
                rounds.append([await load(side, work) for side in (ours, theirs)])
                for got, wanted in zip(rounds[-1][0][2], rounds[-1][1][2], strict=True):
                    assert got.shape == wanted.shape
                    worst = max(worst, np.abs(got - wanted).max())
        own = max(
            np.abs(got - plain.run_sync(query)["last_hidden_state"]).max()
            for got, query in zip(rounds[-1][0][2], work, strict=True)
        )
    assert max(worst, own) <= 1e-4, (worst, own)
    (rate, peer_rate), (p99, peer_p99) = (
        [statistics.median(each[side][figure] for each in rounds[1:]) for side in (0, 1)]
        for figure in (0, 1)
    )
    counts = batched.batch_statistics()
    print(
        f"{CLIENTS} clients, queries a second: {rate:.0f}, asyncio with onnxruntime "
        f"{peer_rate:.0f}, ratio {rate / peer_rate:.2f}"
    )
    harness.report(f"{CLIENTS} clients, 99th percentile", p99, "onnxruntime", peer_p99)
    print(f"in the first round, from cold: ratio {rounds[0][0][0] / rounds[0][1][0]:.2f}")
    print(
        f"{counts.requests / counts.batches:.1f} queries a batch; answers are within {own:.1e} of "
        f"unbatched ones, and {worst:.1e} of onnxruntime's"
    )


def main() -> None:
    asyncio.run(compare())


if __name__ == "__main__":
    main()
