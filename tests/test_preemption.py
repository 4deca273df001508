"""Giving way changes no bit, and with priorities and shedding leaves nothing behind.

For a long run: python -m tests.test_preemption 2000
"""

import asyncio
import functools
import gc
import random
import sys
import weakref
from collections import Counter

import numpy as np
import pytest

import mlrt
from mlrt_ops.core.threads import GIVE_WAY, CancelFlag
from mlrt_ops.cpu import thread_pool
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_scheduler.pool import Pool
from tests.batching.test_shared_passes import IDS, encode, ids
from tests.helpers import I64, floats
from tests.plan import test_random_programs
from tests.test_schedules import workers_alive

W = floats(128, 128) / 11
FILTERS = floats(16, 16, 3, 3, seed=1) / 12


def counted_loop(trips):
    step = lambda state: (state[0] + 1, np.tanh(state[1] @ W) + state[1])  # noqa: E731
    return mlrt.while_loop(lambda state: state[0] < trips, step, (0, np.asarray(W, like=trips)))[1]


def conditional_loop(x):
    return mlrt.while_loop(lambda x: x.max() < 40, lambda x: x + np.abs(np.tanh(x @ W)), x)


def convnet(x):
    x = mlrt.nn.relu(mlrt.nn.conv(x, FILTERS[:, :, :1, :1]))
    x = mlrt.nn.max_pool(mlrt.nn.conv(x, FILTERS[:, :1], groups=16), 2)
    return mlrt.nn.conv(x, FILTERS).mean((2, 3))


@mlrt.kernel("app.shift", results=[mlrt.TensorSpec((None, 128), "float32")], pure=True)
def shift(x):
    return np.roll(x, 1, 0)


def two_streams(x):
    blas = x.astype(float) @ W.astype(float)
    return shift(np.tanh(x @ W)) @ W + mlrt.try_call(conditional_loop, lambda x: x, x), blas


@functools.cache
def cases():
    """Programs that take a millisecond or a few, each with an input and its undisturbed outputs."""
    encoder, image, rows = mlrt.trace(encode, IDS), floats(2, 16, 96, 96), floats(600, 128)
    pairs = [
        (mlrt.trace(counted_loop, I64), np.array(40)),
        (mlrt.trace(conditional_loop, W), W),
        (mlrt.trace(convnet, image), image),
        (mlrt.trace(two_streams, rows), rows),
        (encoder, ids(100, rows=4)),
        *[(batched := encoder.batched(), ids(9)), (batched, ids(14)), (batched, ids(30))],
    ]
    return [(program, x, bits(program.run_sync(x))) for program, x in pairs]


def bits(outputs):
    return [x.tobytes() for x in outputs.values()]


@pytest.fixture
def stop_after_every_task(monkeypatch):
    """Returns a function after which all native runs do that, and a count of their stops."""
    stops, (run, serve) = Counter(), thread_pool._entry_points()

    def run_one_task(encoding, arrays, record, queue, flag, *others):
        asking = CancelFlag(flag[0])
        asking[GIVE_WAY] = 1
        outcome = run(encoding, arrays, record, queue, asking, *others)
        stops["with helpers" if queue else "alone"] += isinstance(outcome, bytes)
        return outcome

    def begin():
        monkeypatch.setattr(thread_pool, "_entry_points", lambda: (run_one_task, serve))
        return stops

    return begin


@pytest.mark.parametrize("workers", [1, 3])
async def test_plans_that_stop_after_every_task_give_the_same_bits(workers, stop_after_every_task):
    expected = cases()
    stops = stop_after_every_task()
    async with mlrt.open_runtime(workers) as runtime:
        for program, x, outputs in expected:
            assert bits(await runtime.run(program, x)) == outputs
    assert stops["with helpers" if workers > 1 else "alone"] > 100


def test_random_programs_are_right_if_they_stop_after_every_task(
    native_plans, stop_after_every_task
):
    stops = stop_after_every_task()
    test_random_programs.check_many(range(15))
    assert stops.total() > 100


async def disturbed_call(runtime, rng, outcomes):
    program, x, expected = rng.choice(cases())
    limit = rng.choice([None, 60, rng.random() * 0.02])
    program = program.with_options(runtime=runtime, priority=rng.randint(-1, 2), timeout=limit)
    on_thread, patience = rng.random() < 0.3, rng.choice([60, 60, rng.random() * 0.01])
    await asyncio.sleep(rng.random() * 0.015)
    try:
        if on_thread:
            outputs = await asyncio.to_thread(program.run_sync, x)
        else:
            outputs = await asyncio.wait_for(program.run(x), patience)
    except (mlrt.DeadlineError, mlrt.OverloadedError) as error:
        assert limit < 1
        outcomes[type(error).__name__] += 1
    except TimeoutError:
        assert patience < 1
        outcomes["cancelled"] += 1
    else:
        assert bits(outputs) == expected
        outcomes["same bits"] += 1


async def scenario(seed, outcomes):
    rng, limits = (
        random.Random(seed),
        {"max_in_flight": 5, "max_queued": 99} if seed % 4 == 3 else {},
    )
    async with mlrt.open_runtime(1 + seed % 3, shed=seed % 5 > 0, **limits) as runtime:
        calls = [disturbed_call(runtime, random.Random(rng.random()), outcomes) for _ in range(20)]
        await asyncio.wait_for(asyncio.gather(*calls), 120)
    pool, shedder = runtime._engine.pool, runtime._engine.shedder
    assert (pool.busy, pool.queued, pool.running_jobs(), pool._suspended) == (0, 0, [], {})
    assert not (pool._asked or runtime._engine.calls or (shedder and shedder._tickets))


def run_scenarios(seeds, monkeypatch):
    outcomes, flags = Counter(), []
    suspend, for_one_call = Pool._suspend, IntraOpPool.for_one_call

    def counted(pool, job):
        outcomes["gave way"] += 1
        suspend(pool, job)

    def watched(threads):
        flags.append(weakref.ref((threads := for_one_call(threads)).cancel_flag))
        return threads

    cases()
    monkeypatch.setattr(Pool, "_suspend", counted)
    monkeypatch.setattr(IntraOpPool, "for_one_call", watched)
    threads = workers_alive()
    for seed in seeds:
        asyncio.run(scenario(seed, outcomes))
    gc.collect()
    assert workers_alive() == threads
    assert flags and not any(flag() is not None for flag in flags)  # Each call holds one.
    return outcomes


def test_seeded_traffic_with_priorities_preemption_and_shedding(monkeypatch):
    outcomes = run_scenarios(range(30), monkeypatch)
    assert outcomes.keys() == {
        "same bits",
        "gave way",
        "cancelled",
        "DeadlineError",
        "OverloadedError",
    }


if __name__ == "__main__":
    print(dict(run_scenarios(range(int(sys.argv[1])), pytest.MonkeyPatch())))
