"""Reading a call's items: back-pressure, deadlines, leaving early, under every kind of caller."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest
import trio
import trio.testing

import mlrt
import mlrt.testing
from mlrt.api.runtime import with_engine
from mlrt.execution.item_buffer import CAPACITY
from mlrt.runtime.engine import Engine
from tests.faults import handling

INT = mlrt.TensorSpec((), "int64")
ENDLESS = 2**62


def counter(step=lambda i: i):
    """A program that emits `step(i)` for each i below its input, and returns the count."""

    def trip(i):
        mlrt.emit(step(i))
        return i + 1

    return mlrt.trace(lambda n: {"count": mlrt.while_loop(lambda i: i < n, trip, np.int64(0))}, INT)


def kernel(function, **options):
    return mlrt.kernel("test.step", results=[INT], **options)(function)


def recording_counter(**options):
    """A `counter`, and the list of the trips that it has begun."""
    trips = []
    return counter(kernel(lambda i: trips.append(int(i)) or i, **options)), trips


def run_mocked(test):
    return trio.run(test, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.fixture(params=["trio", "asyncio", "sync"])
def read(request):
    """A function that reads up to `count` of a call's items into `seen`, and returns the reader."""

    async def read_async(program, inputs, seen, count):
        async with program.stream(*inputs) as items:
            async for item in items:
                seen.append(int(item))
                if len(seen) == count:
                    return None
            return await items.result()

    def read(program, *inputs, seen, count=None):
        if request.param == "trio":
            return trio.run(read_async, program, inputs, seen, count)
        if request.param == "asyncio":
            return asyncio.run(read_async(program, inputs, seen, count))
        with program.stream_sync(*inputs) as items:
            for item in items:
                seen.append(int(item))
                if len(seen) == count:
                    return None
            return items.result()

    return read


@pytest.mark.parametrize("count", [0, 1, 10 * CAPACITY + 3])
def test_items_come_in_order_and_then_the_outputs(read, count):
    seen = []
    assert read(counter(), count, seen=seen) == {"count": count}
    assert seen == list(range(count))


def test_run_drops_the_items():
    assert counter().run_sync(10 * CAPACITY) == {"count": 10 * CAPACITY}
    assert trio.run(counter().run, 10 * CAPACITY) == {"count": 10 * CAPACITY}


def test_a_program_that_emits_nothing_has_an_empty_stream(read):
    seen = []
    assert read(mlrt.function(lambda x: (x + 1, "text")), np.int64(1), seen=seen) == (2, "text")
    assert seen == []


@pytest.mark.parametrize("options", [{}, {"cost": 100}, {"blocking": True}])
def test_items_before_an_error_come_first(read, options):
    seen, program = [], counter(kernel(lambda i: 12 // (3 - int(i)), **options))
    with pytest.raises(mlrt.KernelError, match=r"test_items.py.*test.step") as raised:
        read(program, 9, seen=seen)
    assert seen == [4, 6, 12]
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_leaving_early_ends_the_call(read):
    engine, seen = Engine(2), []
    program, trips = recording_counter()
    read(with_engine(program, engine), ENDLESS, seen=seen, count=3)
    assert seen == [0, 1, 2]
    assert len(trips) <= 3 + CAPACITY + 1
    assert not engine.calls
    assert not engine.pool.busy


def test_a_stream_that_was_left_frees_its_inputs_without_the_collector(read):
    rows, x = mlrt.trace(lambda x: mlrt.map(mlrt.emit, x), np.arange(99)), np.arange(99)
    reference = weakref.ref(x)
    gc.disable()
    try:
        read(rows, x, seen=[], count=1)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_an_error_that_the_reader_never_reached_is_dropped(read):
    seen = []
    read(counter(kernel(lambda i: 1 // (1 - int(i)), cost=100)), 9, seen=seen, count=1)
    assert seen == [1]


def test_a_kernels_exit_is_raised_even_if_the_reader_leaves():
    failing = threading.Event()

    def exit_later(i):
        if i:
            failing.set()
            raise SystemExit(3)
        return i

    with pytest.raises(SystemExit), counter(kernel(exit_later)).stream_sync(9):
        failing.wait()


def test_a_timeout_ends_an_endless_stream(read):
    with pytest.raises(mlrt.DeadlineError, match=r"timeout of 0\.02 s"):
        read(counter().with_options(timeout=0.02), ENDLESS, seen=[])


def test_inputs_may_be_futures(read):
    promise, future = mlrt.promise()
    seen = []

    @mlrt.kernel("test.provide", results=[INT])
    def provide(x):
        promise.set(5)
        return x

    def sum_later(early, late):
        mlrt.emit(provide(early))
        mlrt.emit(late)
        return early + late

    assert read(mlrt.trace(sum_later, INT, INT), 2, future, seen=seen) == {"output_0": 7}
    assert seen == [2, 5]


def test_with_a_future_as_input_an_item_still_comes_before_a_later_error(read):
    def look_up(index):
        doubled = index * 2
        mlrt.emit(doubled)
        return index[None][doubled]

    promise, future = mlrt.promise()
    promise.set(4)
    seen = []
    with pytest.raises(mlrt.KernelError):
        read(mlrt.trace(look_up, INT), future, seen=seen)
    assert seen == [8]


def test_bad_inputs_are_refused_at_once():
    for stream in (counter().stream, counter().stream_sync):
        with pytest.raises(mlrt.InputError, match="'n'"):
            stream([1, 2])


def test_a_slow_reader_holds_the_call_back_and_frees_its_worker():
    program, trips = recording_counter()

    async def test(runtime):
        async with program.with_options(runtime=runtime).stream(100) as items:
            await trio.sleep(3600)  # Long past any search for a deadlock.
            assert trips == list(range(CAPACITY + 1))
            statistics = runtime.statistics()
            (wait,) = statistics.calls[0].waits
            assert wait.waiting_for == "the caller to take an item"
            assert "test_items.py" in wait.location
            assert statistics.busy_workers == 0
            assert [int(item) async for item in items] == list(range(100))

    mlrt.testing.explore(test, seeds=1)


def test_a_blocked_producer_lets_other_calls_use_the_only_worker():
    program = with_engine(recording_counter(cost=10**6)[0], Engine(1))
    with program.stream_sync(ENDLESS) as stalled, program.stream_sync(50) as other:
        assert next(stalled) == 0
        assert list(other) == list(range(50))
        assert program.run_sync(3) == {"count": 3}


def test_the_call_runs_ahead_while_a_sync_reader_works():
    reached = threading.Event()
    program = counter(kernel(lambda i: (i == CAPACITY and reached.set()) or i))
    with program.stream_sync(ENDLESS) as items:
        assert reached.wait(60)
        assert next(items) == 0


def test_concurrent_calls_get_their_own_items():
    def scaled(factor):
        mlrt.map(lambda i: mlrt.emit(i * factor), np.arange(40))

    program = mlrt.trace(scaled, INT)

    async def client(factor):
        async with program.stream(factor) as items:
            assert [item async for item in items] == list(np.arange(40) * factor)

    async def test(runtime):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(program.run, 7)
            for factor in range(1, 4):
                nursery.start_soon(client, factor)

    mlrt.testing.explore(test, seeds=3)


@pytest.mark.parametrize("count", [5, ENDLESS])
def test_the_deadline_covers_a_slow_readers_time(count):
    async def test():
        seen = []
        with pytest.raises(mlrt.DeadlineError):
            async with counter().with_options(timeout=2.5).stream(count) as items:
                async for item in items:
                    seen.append(item)
                    await trio.sleep(1)
        assert (seen, trio.current_time()) == ([0, 1, 2], 3)

    run_mocked(test)


def test_the_deadline_ends_the_call_while_the_reader_is_away():
    async def test():
        async with (
            mlrt.open_runtime(1) as runtime,
            counter().with_options(timeout=5, runtime=runtime).stream(ENDLESS),
        ):
            await trio.sleep(4)
            assert runtime.statistics().calls_in_flight == 1
            await trio.sleep(2)
            assert runtime.statistics().calls_in_flight == 0

    run_mocked(test)


def test_a_stream_whose_items_were_read_in_time_ends_normally():
    async def test():
        async with counter().with_options(timeout=1).stream(1) as items:
            async for _ in items:
                await trio.sleep(2)
        return await items.result()

    assert run_mocked(test) == {"count": 1}


async def one_a_second(i):
    await trio.sleep(1)
    return i


def test_a_cancelled_read_takes_no_item():
    program = counter(kernel(one_a_second))

    async def test():
        seen = []
        async with program.stream(4) as items:
            while len(seen) < 4:
                with trio.move_on_after(0.3):
                    seen.append((int(await anext(items)), trio.current_time()))
        assert seen == [(0, 1), (1, 2), (2, 3), (3, 4)]

    run_mocked(test)


def test_cancelling_the_block_cancels_the_calls_kernel_first():
    events = []

    async def hang(i):
        try:
            await trio.sleep_forever()
        finally:
            events.append("kernel")

    program = counter(kernel(hang))

    async def test():
        with trio.move_on_after(1):
            try:
                async with program.stream(1) as items:
                    await anext(items)
            except trio.Cancelled:
                events.append("block")
                raise

    run_mocked(test)
    assert events == ["kernel", "block"]


def test_cancelling_an_asyncio_task_ends_its_call():
    engine = Engine(1)
    program = with_engine(counter(), engine)

    async def client(started):
        async with program.stream(ENDLESS) as items:
            async for _ in items:
                started.set()

    async def test():
        task = asyncio.create_task(client(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not engine.calls

    asyncio.run(test())


@pytest.mark.parametrize("run", [trio.run, lambda test: asyncio.run(test())])
def test_an_async_generator_may_yield_from_the_block(run):
    engine = Engine(1)
    program = with_engine(counter(), engine)

    async def squares():
        async with program.stream(ENDLESS) as items:
            async for item in items:
                yield item**2

    async def test():
        async with contextlib.aclosing(squares()) as generator:
            assert [await anext(generator) for _ in range(3)] == [0, 1, 4]
        assert not engine.calls
        with pytest.raises(KeyError):  # Not in a group, and before the call has even started.
            async with program.stream(ENDLESS):
                raise KeyError
        assert not engine.calls

    run(test)


def test_result_skips_the_unread_items():
    async def test():
        async with counter().stream(5 * CAPACITY) as items:
            await anext(items)
            assert await items.result() == {"count": 5 * CAPACITY}
            assert [item async for item in items] == []

    trio.run(test)
    with counter().stream_sync(5 * CAPACITY) as items:
        assert items.result() == {"count": 5 * CAPACITY}


def test_after_the_block_only_a_finished_stream_has_a_result():
    with counter().stream_sync(2) as finished, counter().stream_sync(2) as unfinished:
        assert list(finished) == [0, 1]
        next(unfinished)
    assert (finished.result(), list(finished)) == ({"count": 2}, [])
    for use in (unfinished.result, lambda: next(unfinished)):
        with pytest.raises(mlrt.Error, match="`with` block ended"):
            use()


def test_a_stream_counts_as_a_call_in_flight():
    async def test():
        async with mlrt.open_runtime(1, max_in_flight=1, max_queued=1) as runtime:
            program = counter().with_options(runtime=runtime)
            async with contextlib.AsyncExitStack() as outer:
                async with program.stream(ENDLESS):
                    queued = await outer.enter_async_context(program.stream(2))
                    with pytest.raises(mlrt.OverloadedError):
                        await outer.enter_async_context(program.stream(2))
                    with trio.move_on_after(1) as wait:
                        await anext(queued)
                    assert wait.cancelled_caught
                assert [item async for item in queued] == [0, 1]

    run_mocked(test)


def test_a_runtime_that_closes_ends_its_streams():
    async def test():
        async with contextlib.AsyncExitStack() as stack:
            with contextlib.suppress(KeyError):
                async with mlrt.open_runtime(1) as runtime:
                    program = counter().with_options(runtime=runtime)
                    items = await stack.enter_async_context(program.stream(ENDLESS))
                    await trio.testing.wait_all_tasks_blocked()
                    raise KeyError
            assert [await anext(items) for _ in range(CAPACITY)] == list(range(CAPACITY))
            with pytest.raises(mlrt.Error, match="runtime's block ended"):
                await anext(items)
            with pytest.raises(mlrt.Error, match="runtime is closed"):
                await stack.enter_async_context(program.stream(1))

    trio.run(test)


def test_a_kernel_may_read_a_stream_on_the_only_worker(caplog):
    engine = Engine(1)
    inner = with_engine(counter(lambda i: np.sum(np.ones((300, 300)) * i).astype(int)), engine)

    @mlrt.kernel("test.total", results=[INT])
    def total(n):
        with inner.with_options(timeout=60).stream_sync(n) as items:
            return sum(items)

    assert with_engine(mlrt.trace(total, INT), engine).run_sync(3) == {"output_0": 270_000}
    assert not caplog.records


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_while_waiting_for_an_item_ends_the_call():
    engine = Engine(1)

    async def interrupt(i):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await trio.sleep_forever()

    program = with_engine(counter(kernel(interrupt)), engine)
    with (
        handling(signal.SIGINT, signal.default_int_handler),  # A background job ignores it.
        pytest.raises(KeyboardInterrupt),
        program.stream_sync(1) as items,
    ):
        next(items)
    assert not engine.calls


def test_a_profile_shows_the_emits():
    with mlrt.profile() as profile, counter().stream_sync(3 * CAPACITY) as items:
        assert len(list(items)) == 3 * CAPACITY
    assert "mlrt.emit" in str(profile)
