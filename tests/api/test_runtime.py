"""Runtimes: started calls, futures, admission and statistics."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from mlrt.execution.context import FREE_THREADED
from tests.helpers import I64, SQUARE, floats, function_of, program

# y needs only a; z needs both. The shared step makes them easy to tangle.
TWO_OUTPUTS = """func.func @main(%a: I, %b: I) -> (I {mlrt.name = "z"}, I {mlrt.name = "y"}) {
  %s = np.negative(%a) {cost = COST}
  %t = np.square(%b) {cost = COST}
  %z = np.add(%s, %t) {cost = COST}
  %y = np.multiply(%s, %s) {cost = COST}
  return %z, %y
}"""
PAIR = TWO_OUTPUTS.replace("COST", "1")


@pytest.mark.parametrize("cost", ["1", "9000000"])
async def test_each_output_resolves_as_soon_as_its_inputs_allow(cost, tmp_path):
    program(TWO_OUTPUTS.replace("COST", cost)).save(tmp_path / "p.mlrt")
    async with mlrt.open_runtime() as runtime:
        (set_a, a), (set_b, b) = mlrt.promise(), mlrt.promise()
        futures = runtime.start(mlrt.load(tmp_path / "p.mlrt"), a, b=b)
        threading.Thread(target=set_a.set, args=(3,)).start()
        assert await futures["y"] == 9 and not futures["z"].done()
        set_b.set(4)
        assert await futures["z"] == 13


async def test_an_early_output_is_the_callers_to_change(autojump_clock):
    @mlrt.kernel("test.slow", results=[I64])
    async def slow(x):
        await trio.sleep(1)
        return x.sum()

    loaded = program(
        function_of(
            "%x = np.stack(%a, %a) %y = test.slow(%x) return %x, %y", types=["I"], results=2
        )
    )
    async with mlrt.open_runtime() as runtime:
        early, late = runtime.start(loaded, 2).values()
        (await early)[...] = 0
        assert trio.current_time() == 0
        assert await late == 4


async def test_programs_chain_through_futures():
    square = mlrt.parse(SQUARE)
    async with mlrt.open_runtime() as runtime:
        promise, value = mlrt.promise()
        for _ in range(3):
            value = runtime.start(square, value)["y"]
        promise.set([1])
        assert (await square.run(value))["y"].tolist() == [677]


async def test_a_failed_broken_or_wrong_input_fails_the_outputs_that_are_left():
    cause = ValueError("upstream")
    async with mlrt.open_runtime() as runtime:
        for spoil, error, message in [
            (
                lambda promises: promises.clear(),
                mlrt.BrokenPromiseError,
                "dropped without being set",
            ),
            (
                lambda promises: promises[0].fail(cause),
                mlrt.BrokenPromiseError,
                "input 'b'.*upstream",
            ),
            (lambda promises: promises[0].set(1.5), mlrt.InputError, "input 'b': 1.5"),
        ]:
            *promises, b = mlrt.promise()
            futures = runtime.start(program(PAIR), 3, b)
            assert await futures["y"] == 9
            spoil(promises)
            with pytest.raises(error, match=message):
                await futures["z"]
            assert await futures["y"] == 9


def test_a_promise_is_set_once():
    promise, future = mlrt.promise()
    with pytest.raises(mlrt.DeadlineError):
        future.result(timeout=0)
    promise.set(1)
    with pytest.raises(mlrt.Error, match="already"):
        promise.set(2)
    assert future.result() == 1


async def test_the_block_waits_for_its_calls_and_raises_what_nobody_saw(autojump_clock):
    @mlrt.kernel("test.slow", results=[I64])
    async def slow(x):
        await trio.sleep(1)
        return 1 // int(x)

    loaded = program(function_of("%r = test.slow(%a) return %r", types=["I"]))
    with pytest.raises(mlrt.KernelError, match="ZeroDivisionError"):
        async with mlrt.open_runtime() as runtime:
            runtime.start(loaded, 0)
            good = runtime.start(loaded, 1)["output_0"]
    assert good.result() == 1
    with pytest.raises(mlrt.Error, match="closed"):
        await runtime.run(loaded, 1)


async def test_an_exception_in_the_block_cancels_its_calls_and_is_not_wrapped():
    promise, future = mlrt.promise()
    with pytest.raises(KeyError):
        async with mlrt.open_runtime() as runtime:
            futures = runtime.start(program(PAIR), future, future)
            raise KeyError
    with pytest.raises(mlrt.Error, match="cancelled"):
        await futures["y"]
    promise.set(1)


async def test_overload_is_refused_at_once_and_queued_calls_keep_their_order(autojump_clock):
    log = []

    @mlrt.kernel("test.slow", results=[I64])
    async def slow(x):
        log.append((int(x), trio.current_time()))
        await trio.sleep(1)
        return x

    loaded = program(function_of("%r = test.slow(%a) return %r", types=["I"]))
    async with mlrt.open_runtime(max_in_flight=1, max_queued=3) as runtime:
        runtime.start(loaded, 0)
        impatient = runtime.start(loaded.with_options(timeout=0.5), 1)["output_0"]
        runtime.start(loaded, 2), runtime.start(loaded, 3)
        with pytest.raises(mlrt.OverloadedError, match="1 calls in flight and 3 queued"):
            await runtime.run(program(PAIR), 1, 2)
        statistics = runtime.statistics()
        assert (statistics.calls_in_flight, statistics.calls_queued, trio.current_time()) == (
            1,
            3,
            0,
        )
        with pytest.raises(mlrt.DeadlineError):
            await impatient
        runtime.start(loaded, 4)
    assert log == [(0, 0), (2, 1), (3, 2), (4, 3)]


async def test_heavy_work_stays_within_the_budget():
    running, most, lock = [], [], threading.Lock()

    @mlrt.kernel("test.f", results=[I64])
    def count(x):
        with lock:
            running.append(x)
            most.append(len(running))
        threading.Event().wait(0.001)
        running.pop()
        return x

    loaded = program(
        function_of("%x = test.f(%a) %y = test.f(%a) return %x, %y", types=["I"], results=2)
    )
    async with mlrt.open_runtime(workers=2) as runtime, trio.open_nursery() as nursery:
        for x in range(20):
            nursery.start_soon(runtime.run, loaded, x)
            nursery.start_soon(
                trio.to_thread.run_sync, loaded.with_options(runtime=runtime).run_sync, x
            )
    assert len(most) == 80 and max(most) <= 2


async def test_statistics_say_what_each_call_waits_for():
    entered, release = threading.Event(), threading.Event()
    mlrt.kernel("test.hold", results=[I64])(lambda x: entered.set() or int(release.wait(20)))
    hold = program(function_of("%r = test.hold(%a) return %r", types=["I"]))
    promise, future = mlrt.promise()
    async with mlrt.open_runtime(workers=1) as runtime:
        runtime.start(hold, 1)
        await trio.to_thread.run_sync(entered.wait, 20)
        runtime.start(hold, 2)
        runtime.start(program(PAIR), 1, future)
        runtime.start(program(function_of('%r = mlrt.dequeue() {queue = "q"} return %r')))
        await trio.testing.wait_all_tasks_blocked()
        statistics = runtime.statistics()
        release.set(), promise.set(1), runtime.queue("q").put_sync(1)
    assert statistics.busy_workers == 1
    wanted = [
        ("<text>:1:1", "its kernels to finish")
        if FREE_THREADED
        else ("<text>:2:1", "test.hold to finish"),
        ("<text>:2:1", "a worker"),
        ("<text>:1:1", "input 'b', from a promise that the host holds"),
        ("<text>:2:1", "an item from queue 'q'"),
    ]
    for call, want in zip(statistics.calls, wanted, strict=True):
        assert [(wait.location, wait.waiting_for) for wait in call.waits] == [want]


def test_run_sync_from_many_threads():
    x = floats(200, 200)
    body = """%x = np.matmul(%a, %a) %t = np.tanh(%a) %y = np.matmul(%t, %a)
        %r = np.add(%x, %y) return %r"""
    loaded = mlrt.parse(function_of(body, x))
    with ThreadPoolExecutor(8) as threads:
        got = list(threads.map(lambda k: loaded.run_sync(x * (k % 4))["output_0"], range(200)))
    for k, result in enumerate(got):
        np.testing.assert_array_equal(result, got[k % 4])
    np.testing.assert_allclose(got[1], x @ x + np.tanh(x) @ x, atol=1e-3)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_works_although_the_parent_was_busy():
    entered, release = threading.Event(), threading.Event()

    @mlrt.kernel("test.hold", results=[I64], resource="r")
    def hold(x):
        entered.set()
        return int(x.any() or release.wait(60))

    @mlrt.kernel("test.wait", results=[I64])
    async def wait(x):
        await trio.sleep(0)
        return x

    mlrt.kernel("test.block", results=[I64], blocking=True)(lambda x: x)
    x = floats(300, 300)
    body = """%w = test.wait(%a) %k = test.block(%w) %h = test.hold(%k)
        %m = np.matmul(%b, %b) return %h, %m"""
    loaded = program(function_of(body, np.int64(0), x, results=2))
    want = loaded.run_sync(1, x)
    entered.clear()
    busy = threading.Thread(target=loaded.run_sync, args=(0, x))
    busy.start()
    entered.wait(20)

    def in_child():
        np.testing.assert_equal(loaded.with_options(timeout=20).run_sync(1, x), want)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    release.set()
    busy.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 1.5}, {"max_queued": 1}, {"max_in_flight": 0}]
)
def test_bad_options(options):
    with pytest.raises(mlrt.InputError, match=next(iter(options))):
        mlrt.open_runtime(**options)


async def test_the_default_budget_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("MLRT_WORKERS", "5")
    async with mlrt.open_runtime() as runtime:
        assert runtime.workers == 5
    monkeypatch.setenv("MLRT_WORKERS", "many")
    with pytest.raises(mlrt.InputError, match="MLRT_WORKERS must be an integer"):
        mlrt.open_runtime()


def test_seeds_explore_orders_and_replay_them():
    log = []
    mlrt.kernel("test.log", results=[])(lambda x: log.append(int(x)))
    loaded = program("func.func @main(%a: I, %b: I) { test.log(%a) test.log(%b) return }")

    async def order(runtime):
        log.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime.run, loaded, 1, 2)
            nursery.start_soon(loaded.run, 3, 4)
        return tuple(log)

    orders = mlrt.testing.explore(order, seeds=150)
    assert len(set(orders)) > 16
    assert [mlrt.testing.replay(order, seed) for seed in range(150)] == orders

    async def racy(runtime):
        assert (await order(runtime))[0] != 4

    first = next(seed for seed, order in enumerate(orders) if order[0] == 4)
    with pytest.raises(AssertionError, match=rf"replay\(test, seed={first}\)"):
        mlrt.testing.explore(racy, seeds=150)
