"""Calls, kernels and cancellation under asyncio, and with trio kernels under it."""

import asyncio
import contextlib
import threading

import anyio
import pytest
import trio

import mlrt
from tests.helpers import I64, SQUARE, forever, function_of, program

ONE = function_of("%r = test.f(%a) return %r", types=["I"])


def test_runtime_futures_and_queues():
    async def main():
        async with mlrt.open_runtime(workers=2) as runtime:
            promise, future = mlrt.promise()
            y = runtime.start(mlrt.parse(SQUARE), future)["y"]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(y, 0.001)  # Giving up on a future harms nothing.
            asyncio.get_running_loop().call_soon(promise.set, [2])
            queue = runtime.queue("q", capacity=1)
            return await asyncio.gather(y, queue.get(), queue.put(7))

    y, item, _ = asyncio.run(main())
    assert (y.tolist(), item) == ([5], 7)


def test_asyncio_kernels_run_on_the_callers_loop_and_overlap():
    async def main():
        both, loop = asyncio.Barrier(2), asyncio.get_running_loop()

        @mlrt.kernel("test.f", results=[I64], loop="asyncio")
        async def meet(x):
            assert asyncio.get_running_loop() is loop
            return await both.wait()

        loaded = program("""
        func.func @f(%a: I) -> I { %r = test.f(%a) return %r }
        func.func @zero(%a: I) -> I { return %a }
        func.func @main(%a: I) -> (I, I) {
          %x = test.f(%a)
          %y = mlrt.try_call(%a) {callee = @f, fallback = @zero}
          return %x, %y
        }""")
        return await loaded.with_options(timeout=20).run(9)

    assert sorted(asyncio.run(main()).values()) == [0, 1]


@pytest.mark.parametrize("library", [asyncio, trio])
@pytest.mark.parametrize("how", ["cancel", "deadline", "block fails"])
def test_cancellation_reaches_kernels_before_the_caller_is_back(library, how):
    log = []

    async def main():
        entered, arrival = mlrt.promise()

        @mlrt.kernel("test.f", results=[I64], loop=library.__name__)
        async def wait(x):
            try:
                entered.set(None)
                await library.sleep(100)
            finally:
                log.append("kernel cancelled")

        if how == "deadline":
            task = asyncio.create_task(program(ONE).with_options(timeout=60).run(1))
            await arrival
            loop = asyncio.get_running_loop()
            loop.time = lambda clock=loop.time: clock() + 61
            with pytest.raises(mlrt.DeadlineError):
                await task
        elif how == "cancel":
            task = asyncio.create_task(program(ONE).run(1))
            await arrival
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        else:
            with pytest.raises(KeyError):
                async with mlrt.open_runtime() as runtime:
                    runtime.start(program(ONE), 1)
                    await arrival
                    raise KeyError
        log.append("caller back")
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())
    assert log == ["kernel cancelled", "caller back"]


def test_a_kernel_that_is_cancelled_from_outside_fails_its_call():
    @mlrt.kernel("test.f", results=[I64], loop="asyncio")
    async def cancelled(x):
        asyncio.current_task().cancel()
        await asyncio.sleep(100)

    with pytest.raises(mlrt.KernelError, match="cancelled"):
        asyncio.run(program(ONE).run(1))


def test_asyncio_timeout_stops_an_endless_loop():
    async def main():
        async with asyncio.timeout(0.02):
            await forever(1).run(1)

    with pytest.raises(TimeoutError):
        asyncio.run(main())


@pytest.mark.parametrize("library", [asyncio, trio])
def test_run_sync_inside_a_running_loop_as_in_a_notebook(library):
    @mlrt.kernel("test.f", results=[I64], loop=library.__name__)
    async def wait(x):
        await library.sleep(0)
        return x + 1

    async def cell():
        return program(ONE).run_sync(1)["output_0"]

    assert asyncio.run(cell()) == trio.run(cell) == 2


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["kernel", "its own task", "callback", "stops the loop"])
def test_no_kernel_can_end_the_shared_loop(error, where):
    def leave():
        raise error

    async def in_task():
        leave()

    @mlrt.kernel("test.f", results=[I64], loop="asyncio")
    async def kernel(x):
        loop = asyncio.get_running_loop()
        if x and where == "kernel":
            leave()
        elif x and where == "its own task":
            await asyncio.create_task(in_task())
        elif x:
            loop.call_soon(leave if where == "callback" else loop.stop)
            await asyncio.sleep(0)
        return x

    loaded = program(ONE).with_options(timeout=20)
    with pytest.raises(error) if where in ("kernel", "its own task") else contextlib.nullcontext():
        loaded.run_sync(1)
    assert loaded.run_sync(0)["output_0"] == 0


def test_system_exit_in_a_kernel_reaches_a_caller_on_the_same_loop():
    @mlrt.kernel("test.f", results=[I64], loop="asyncio")
    async def kernel(x):
        raise SystemExit(3)

    async def main():
        try:
            await program(ONE).run(1)
        except SystemExit as error:
            return error.code

    assert asyncio.run(main()) == 3


@pytest.mark.parametrize("cancelled", ["call", "runtime"])
def test_a_call_that_anyio_cancels_sleeps_until_its_kernel_ends(cancelled):
    entered, release, turns = threading.Event(), threading.Event(), []

    @mlrt.kernel("test.f", results=[I64])
    def slow(x):
        entered.set()
        return int(release.wait(60))

    async def cancel(scope):
        await asyncio.to_thread(entered.wait)
        loop = asyncio.get_running_loop()
        call_soon = loop.call_soon
        loop.call_soon = lambda *args, **kwargs: turns.append(1) or call_soon(*args, **kwargs)
        scope.cancel()
        await asyncio.sleep(0.1)
        release.set()

    async def main():
        with anyio.CancelScope() as scope:
            canceller = asyncio.create_task(cancel(scope))
            async with mlrt.open_runtime(1) as runtime:
                if cancelled == "call":
                    await runtime.run(program(ONE), 1)
                else:
                    runtime.start(program(ONE), 1)
        assert release.is_set() and scope.cancelled_caught
        assert not asyncio.current_task().cancelling()
        await canceller

    asyncio.run(main())
    assert len(turns) < 50


async def _use_asyncio_future():
    await asyncio.Event().wait()


async def _use_trio_nursery():
    async with trio.open_nursery():
        pass


@pytest.mark.parametrize(
    ("declared", "use", "needed"),
    [
        ("trio", lambda: asyncio.sleep(1), "asyncio"),
        ("trio", lambda: asyncio.sleep(0), "asyncio"),
        ("trio", _use_asyncio_future, "asyncio"),
        ("asyncio", lambda: trio.sleep(1), "trio"),
        ("asyncio", _use_trio_nursery, "trio"),
        ("trio", lambda: None, None),
        ("asyncio", lambda: asyncio.wait_for(_fail(), 5), None),
    ],
)
def test_a_kernel_on_the_wrong_loop_is_told_of_the_option(declared, use, needed):
    @mlrt.kernel("test.f", results=[I64], loop=declared)
    async def kernel(x):
        await use()

    with pytest.raises(mlrt.KernelError) as raised:
        program(ONE).with_options(timeout=20).run_sync(1)
    assert f'loop="{needed}"' in str(raised.value) if needed else "loop=" not in str(raised.value)


async def _fail():
    raise RuntimeError("its own fault")
