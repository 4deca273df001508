"""Many threads share programs whose caches are cold. Races show most without a GIL."""

import contextvars
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import mlrt
from mlrt.runtime.engine import Engine
from mlrt_ops.core import bounded_cache
from tests.helpers import floats

THREADS = 6
ROWS = mlrt.TensorSpec(("rows", 64), "float32")


@pytest.mark.skipif("free-threading" not in sys.version, reason="this build has a GIL")
def test_no_dependency_turns_the_gil_on():
    import onnx  # noqa: F401
    import safetensors.numpy  # noqa: F401

    mlrt.function(lambda x: np.tanh(x) * x)(floats(10**5))
    assert not sys._is_gil_enabled()


async def test_threads_that_race_through_cold_caches_all_get_right_answers(monkeypatch):
    monkeypatch.setattr(bounded_cache, "MAX_ENTRIES", 3)
    left, right = floats(64, 256) / 8, floats(64, 256, seed=1) / 8
    count = mlrt.Variable(np.int64(0))

    def plain(x):
        return np.tanh(x @ left) * np.tanh(x @ right)

    def counted(x):
        count.assign_add(1)
        return plain(x)

    inputs = [floats(rows, 64, seed=rows) for rows in (1, 7, 64, 300, 301)]
    start, done = threading.Barrier(THREADS), threading.Event()
    async with mlrt.open_runtime(3, feedback=True) as runtime:
        traced = mlrt.function(plain, max_traces=4).with_options(runtime=runtime)
        programs = [mlrt.trace(counted, ROWS), mlrt.trace(plain, ROWS).batched(512)]
        programs = [program.with_options(runtime=runtime) for program in programs]

        def work(number):
            start.wait()
            for x in inputs[number % 2 :: 2] * 2 + inputs:
                for got in (*(program(x)["output_0"] for program in programs), traced(x)):
                    np.testing.assert_allclose(got, plain(x), atol=1e-5)
            return len(inputs[number % 2 :: 2]) * 2 + len(inputs)

        def watch():
            while not done.wait(0.001):
                assert runtime.statistics().busy_workers <= 3

        def race():
            with ThreadPoolExecutor(THREADS + 1) as threads:
                watching = threads.submit(watch)
                try:
                    return sum(threads.map(work, range(THREADS)))
                finally:
                    done.set()
                    watching.result()

        calls = await trio.to_thread.run_sync(race)
    assert np.asarray(count) == calls


def test_a_worker_keeps_nothing_of_the_context_that_started_it():
    request, engine, started = contextvars.ContextVar("request"), Engine(2), threading.Event()

    def handle():
        request.set(body := np.empty(1))
        engine.pool.lend(started.set, 1)
        return weakref.ref(body)

    body = contextvars.Context().run(handle)
    assert started.wait(20) and body() is None
    engine.pool.close()


def test_a_promise_that_another_thread_drops_breaks_while_its_maker_sleeps():
    promise, future = mlrt.promise()
    box = [promise]
    del promise
    (dropper := threading.Timer(0.05, box.clear)).start()
    with pytest.raises(mlrt.BrokenPromiseError):
        future.result(timeout=10)
    dropper.join()
