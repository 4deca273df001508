"""`with_options(priority=...)`: the order in which calls get workers, and who gives way to whom."""

import pickle
import signal
import threading

import numpy as np
import pytest
import trio

import mlrt
from mlrt.api.runtime import portable_options, with_engine
from mlrt.execution.context import FREE_THREADED
from mlrt.plan.native_region import NativeRegion
from mlrt.runtime.engine import Engine
from mlrt_ops.core.threads import check_cancelled
from mlrt_ops.cpu import segments
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_scheduler import pool as pool_module
from tests.faults import handling
from tests.helpers import I64, floats
from tests.urgency_fixtures import Desk, until

pytestmark = pytest.mark.usefixtures("desks_never_stall")

W = floats(96, 96) / 10
ENDLESS = 4_000_000  # Trips, which take minutes.


@pytest.mark.parametrize("limits", [{}, {"max_in_flight": 1, "max_queued": 9}], ids=str)
async def test_calls_go_by_priority_then_by_deadline_then_by_age(limits, no_fair_turns):
    desk = Desk()
    async with mlrt.open_runtime(1, **limits) as runtime:
        await desk.occupy(runtime)
        await desk.enqueue(runtime, 7, priority=-1, timeout=100)
        await desk.enqueue(runtime, 5)
        await desk.enqueue(runtime, 6)
        await desk.enqueue(runtime, 4, timeout=900)
        await desk.enqueue(runtime, 3, timeout=300)
        await desk.enqueue(runtime, 2, priority=1)
        await desk.enqueue(runtime, 1, priority=8)
        assert [call.priority for call in runtime.statistics().calls] == [0, -1, 0, 0, 0, 0, 1, 8]
        desk.open.set()
    assert desk.log == list(range(8))
    assert runtime.statistics().queue_time_s > 0


@pytest.mark.parametrize("priority, order", [(1, [0, 9, 1]), (0, [0, 1, 9])])
async def test_a_chain_of_kernels_gives_way_between_two(priority, order, no_fair_turns):
    desk = Desk()
    chain = mlrt.trace(lambda x: desk.kernel(desk.kernel(x) + 1), I64)
    async with mlrt.open_runtime(1) as runtime:
        runtime.start(chain, 0)
        await until(lambda: desk.log)
        await desk.enqueue(runtime, 9, priority=priority)
        desk.open.set()
    assert desk.log == order


async def test_every_way_to_call_keeps_the_priority(no_fair_turns):
    desk = Desk()
    function = mlrt.function(lambda x: desk.kernel(x)).with_options(priority=1)
    attempt = mlrt.trace(lambda x: mlrt.try_call(desk.kernel, lambda x: x, x), I64)

    async def stream(runnable, x):
        async with runnable.stream(x) as items:
            assert [item async for item in items] == []

    async with mlrt.open_runtime(1) as runtime, trio.open_nursery() as nursery:
        function = function.with_options(runtime=runtime)
        program = function.program(I64)
        await desk.occupy(runtime)
        await desk.enqueue(runtime, 9)
        nursery.start_soon(function.run, np.int64(1))
        nursery.start_soon(trio.to_thread.run_sync, function.run_sync, np.int64(1))
        nursery.start_soon(program.run, 1)
        nursery.start_soon(trio.to_thread.run_sync, program.run_sync, 1)
        nursery.start_soon(stream, program, 1)
        nursery.start_soon(runtime.run, attempt.with_options(priority=1), 1)
        await until(lambda: runtime._engine.pool.queued == 7)
        desk.open.set()
    assert desk.log == [0, *[1] * 6, 9]


async def test_a_low_priority_finishes_under_a_flood():
    desk, done = Desk(), trio.Event()

    async def flood():
        while not done.is_set():
            await runtime.run(loop.with_options(priority=1), 3000, W)

    loop = mlrt.trace(recur, I64, W)
    async with mlrt.open_runtime(1) as runtime, trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(flood)
        await until(lambda: runtime._engine.pool.queued > 3)
        with trio.fail_after(60):
            await runtime.run(desk.program, 1)
        assert runtime.statistics().calls_in_flight  # The flood had not let up.
        nursery.cancel_scope.cancel()


def recur(trips, x):
    step = lambda state: (state[0] + 1, np.tanh(state[1] @ W))  # noqa: E731
    return mlrt.while_loop(lambda state: state[0] < trips, step, (0, x))[1]


class Bulk:
    """A native loop that is one call of the driver, so that it can give way only in native code."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(segments, "SEGMENT_NS", 1e15)
        self.program, self.launches = mlrt.trace(recur, I64, W), 0
        launch = IntraOpPool.launch

        def spy(threads, encoding, arrays, segment, times):
            self.launches += segment.end_trip == ENDLESS
            return launch(threads, encoding, arrays, segment, times)

        monkeypatch.setattr(IntraOpPool, "launch", spy)

    async def start(self, runtime, nursery, **options):
        """Start an endless call, and return its cancel scope once it is in native code."""
        scope, before = trio.CancelScope(), self.launches

        async def run():
            with scope:
                await runtime.run(self.program.with_options(**options), ENDLESS, W)

        nursery.start_soon(run)
        await until(lambda: self.launches > before)
        return scope


@pytest.fixture
def bulk(monkeypatch, no_fair_turns):
    return Bulk(monkeypatch)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("options", [{"priority": 1}, {"timeout": 60}], ids=str)
async def test_native_code_gives_way_and_is_not_started_again(bulk, workers, options):
    desk = Desk()
    async with mlrt.open_runtime(workers) as runtime, trio.open_nursery() as nursery:
        for _ in range(workers):
            await bulk.start(runtime, nursery)
        for number in (1, 2, 3):
            with trio.fail_after(60):
                await runtime.run(desk.program.with_options(**options), number)
        await until(
            lambda: (runtime._engine.pool.busy, runtime._engine.pool.queued) == (workers, 0)
        )
        nursery.cancel_scope.cancel()
    assert (desk.log, bulk.launches) == ([1, 2, 3], workers)


async def test_native_code_does_not_give_way_to_an_equal(bulk):
    desk = Desk()
    async with mlrt.open_runtime(1) as runtime, trio.open_nursery() as nursery:
        scope = await bulk.start(runtime, nursery, priority=1)
        future = await desk.enqueue(runtime, 1, priority=1)
        await trio.sleep(0.05)
        assert desk.log == []
        scope.cancel()
        assert await future == 1


async def test_a_suspended_call_says_so_and_can_be_cancelled_without_a_worker(bulk):
    desk = Desk()
    async with mlrt.open_runtime(1) as runtime:
        async with trio.open_nursery() as nursery:
            scope = await bulk.start(runtime, nursery)
            await desk.occupy(runtime, priority=1)
            waits = [wait.waiting_for for wait in runtime.statistics().calls[0].waits]
            assert waits == ["a worker"] or FREE_THREADED
            scope.cancel()
        assert (runtime._engine.pool.busy, runtime._engine.pool.queued) == (1, 0)
        desk.open.set()


async def test_only_so_many_calls_are_suspended_at_once(bulk, monkeypatch):
    monkeypatch.setattr(pool_module, "MAX_SUSPENDED_PER_SLOT", 2)
    desk = Desk()
    async with mlrt.open_runtime(1) as runtime, trio.open_nursery() as nursery:
        scopes = [await bulk.start(runtime, nursery, priority=priority) for priority in range(3)]
        future = await desk.enqueue(runtime, 1, priority=9)
        await trio.sleep(0.05)
        assert desk.log == []
        scopes[0].cancel()
        assert await future == 1
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("from_a_kernel", [False, True])
async def test_an_urgent_call_does_not_wait_for_a_plan_whose_maker_gave_way(
    from_a_kernel, monkeypatch, no_fair_turns, caplog
):
    lower, planners, answered = NativeRegion.lower, [], threading.Event()

    def first_is_slow(region, pattern, sizes, env, cancel_flag):
        planners.append(cancel_flag)
        while cancel_flag is planners[0] and not answered.wait(0.001):
            check_cancelled(cancel_flag)
        return lower(region, pattern, sizes, env, cancel_flag)

    @mlrt.kernel("app.nested", results=[I64])
    def nested(trips):
        loop.run_sync(trips, W)
        return trips

    outer = mlrt.trace(lambda trips, x: nested(trips), I64, W)
    async with mlrt.open_runtime(1) as runtime, trio.open_nursery() as nursery:
        loop = mlrt.trace(recur, I64, W).with_options(runtime=runtime)
        monkeypatch.setattr(NativeRegion, "lower", first_is_slow)
        nursery.start_soon(loop.run, 300, W)
        await until(lambda: planners)
        urgent = outer if from_a_kernel else loop
        try:
            await runtime.run(urgent.with_options(priority=1, timeout=20), 300, W)
        finally:
            answered.set()
    assert not caplog.records  # No kernel stalled.


def test_ctrl_c_reaches_a_main_thread_that_is_suspended(bulk):
    desk, engine = Desk(), Engine(1)

    async def interfere():
        await until(lambda: bulk.launches)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(with_engine(desk.program, engine).with_options(priority=1).run, 0)
            await until(lambda: desk.log)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    other = threading.Thread(target=trio.run, args=(interfere,))
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        other.start()
        with_engine(bulk.program, engine).run_sync(ENDLESS, W)
    desk.open.set()
    other.join()
    engine.pool.close()
    assert (engine.pool.busy, engine.pool.queued, engine.calls) == (0, 0, {})


@pytest.mark.parametrize("priority", [1.5, "high", True, 2**70])
def test_a_priority_is_an_integer(priority):
    with pytest.raises(mlrt.InputError, match="priority must be an integer"):
        mlrt.function(np.negative).with_options(priority=priority)


def test_a_priority_is_kept_like_the_other_options():
    function = mlrt.function(np.negative).with_options(priority=np.int64(-3))
    for other in pickle.loads(pickle.dumps(function)), function.program(W):
        assert portable_options(other.with_options(timeout=1)) == {"timeout": 1, "priority": -3}
    assert portable_options(function.with_options(priority=None)) == {}
    with pytest.raises(mlrt.TraceError, match="its own options would not apply"):
        mlrt.trace(lambda x: function(x), W)
    with pytest.raises(mlrt.InputError, match=r"use with_options\(priority=...\)"):
        function.program(W).run_sync(priority=1)
