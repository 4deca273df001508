"""What cancellation, deadlines and errors stop, and what they wait for."""

import gc
import logging
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import trio

import mlrt
from tests.helpers import I64, forever, function_of, program


def program_of(body, results=1):
    return program(function_of(body, types=["I"], results=results))


async def test_after_a_cancel_the_running_kernel_ends_and_no_other_starts():
    entered, release, log = threading.Event(), threading.Event(), []

    @mlrt.kernel("test.f", results=[I64])
    def hold(x):
        entered.set()
        release.wait(20)
        log.append("kernel ended")
        return x

    loaded = program_of("%x = test.f(%a) %y = test.f(%x) %z = test.f(%a) return %y, %z", 2)
    async with mlrt.open_runtime(workers=1) as runtime, trio.open_nursery() as nursery:
        scope = trio.CancelScope()

        async def call():
            with scope:
                await runtime.run(loaded, 1)
            log.append("caller back")

        nursery.start_soon(call)
        await trio.to_thread.run_sync(entered.wait, 20)
        await trio.testing.wait_all_tasks_blocked()
        # A call that is only queued does not wait for someone else's kernel.
        with pytest.raises(mlrt.DeadlineError):
            await runtime.run(loaded.with_options(timeout=0.01), 2)
        scope.cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert log == []
        release.set()
    assert log == ["kernel ended", "caller back"] and scope.cancelled_caught


async def test_one_deadline_cancels_every_async_kernel(autojump_clock):
    cancelled = []

    @mlrt.kernel("test.f", results=[I64])
    async def wait(x):
        try:
            await trio.sleep(2)
        except trio.Cancelled:
            cancelled.append(trio.current_time())
            raise
        return x

    loaded = program_of("%x = test.f(%a) %y = test.f(%x) %z = test.f(%x) return %y, %z", 2)
    with pytest.raises(TimeoutError, match="timeout of 3.0 s") as caught:
        await loaded.with_options(timeout=3).run(1)
    assert isinstance(caught.value, mlrt.DeadlineError) and cancelled == [3, 3]


async def test_the_first_error_cancels_the_rest_and_frees_the_buffers(autojump_clock):
    buffers = []

    @mlrt.kernel("test.wait", results=[I64])
    async def wait(x):
        buffers.append(weakref.ref(x.base))
        await trio.sleep_forever()

    @mlrt.kernel("test.fail", results=[I64])
    async def fail(x):
        await trio.sleep(1)
        raise KeyError

    loaded = program_of(
        "%v = np.stack(%a, %a) %x = test.wait(%v) %y = test.fail(%a) return %x, %y, %v", 3
    )
    gc.disable()
    try:
        with pytest.raises(mlrt.KernelError, match="test.fail") as caught:
            await loaded.run(1)
        await trio.testing.wait_all_tasks_blocked()
        assert caught.value and buffers[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("cost", [1, 9_000_000], ids=["inline", "on a worker"])
async def test_an_endless_loop_stops_and_starves_nobody(cost):
    async with mlrt.open_runtime(workers=1) as runtime:
        with pytest.raises(mlrt.DeadlineError):
            forever(cost).with_options(timeout=0.02, runtime=runtime).run_sync(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime.run, forever(cost), 1)
            await trio.sleep(0.01)
            other = program_of("%r = np.negative(%a) {cost = 9000000} return %r")
            assert (await runtime.run(other, 1))["output_0"] == -1
            nursery.cancel_scope.cancel()


async def test_nothing_runs_if_time_is_up_on_arrival():
    operands = []
    mlrt.kernel("test.f", results=[I64], cost=1)(lambda x: operands.append(x) or x)
    loaded = program_of("%r = test.f(%a) return %r")
    with pytest.raises(mlrt.DeadlineError):
        await loaded.with_options(timeout=0).run(1)
    with pytest.raises(mlrt.DeadlineError):
        loaded.with_options(timeout=0).run_sync(1)
    with trio.CancelScope() as scope:
        scope.cancel()
        await loaded.run(1)
    assert scope.cancelled_caught and operands == []
    with pytest.raises(mlrt.InputError, match="zero or more seconds"):
        loaded.with_options(timeout=float("nan"))


INTERRUPTED = """
import asyncio, signal, sys, threading, trio
from mlrt.runtime.engine import default_engine
from tests.helpers import forever, program
signal.signal(signal.SIGINT, signal.default_int_handler)
run = {"sync": lambda p: p.run_sync(1), "trio": lambda p: trio.run(p.run, 1),
       "asyncio": lambda p: asyncio.run(p.run(1))}[sys.argv[1]]
after = program("func.func @main(%x: I) -> I { %y = np.negative(%x) {cost = 9000000} return %y }")
def interrupt(delay):
    while not default_engine().calls:
        threading.Event().wait(0.001)
    threading.Event().wait(delay)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
for attempt in range(int(sys.argv[2])):
    endless = forever([1, 9000000][attempt % 2])
    threading.Thread(target=interrupt, args=(0.001 + attempt % 7 / 3000,)).start()
    try:
        run(endless)
    except KeyboardInterrupt:
        assert default_engine().pool.busy == 0 and not default_engine().calls
        print(run(after)["output_0"])
"""


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize(("caller", "times"), [("sync", 200), ("trio", 10), ("asyncio", 10)])
def test_ctrl_c_stops_an_endless_loop_and_leaves_the_runtime_whole(caller, times):
    command = [sys.executable, "-c", INTERRUPTED, caller, str(times)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["-1"] * times, done.stderr


TRY = """
func.func @remote(%x: I) -> I { %y = test.remote(%x) return %y }
func.func @cached(%x: I) -> I { %y = np.negative(%x) return %y }
func.func @main(%x: I) -> I {
  %y = mlrt.try_call(%x) {callee = @remote, fallback = @cached, timeout = 3.0}
  return %y
}"""


@pytest.mark.parametrize(
    ("x", "want", "when", "logged"),
    [(2, 20, 2, None), (9, -9, 3, "no result in 3.0 s"), (1, -1, 1, "ConnectionError")],
)
async def test_fallback_on_timeout_or_error(x, want, when, logged, autojump_clock, caplog):
    @mlrt.kernel("test.remote", results=[I64])
    async def remote(x):
        await trio.sleep(int(x))
        if x == 1:
            raise ConnectionError
        return x * 10

    with caplog.at_level(logging.INFO, "mlrt"):
        assert (await program(TRY).run(x))["output_0"] == want
    assert trio.current_time() == when
    assert logged in caplog.text if logged else not caplog.text


async def test_the_calls_own_deadline_is_not_caught_by_a_fallback(autojump_clock):
    @mlrt.kernel("test.remote", results=[I64])
    async def remote(x):
        await trio.sleep_forever()

    with pytest.raises(mlrt.DeadlineError):
        await program(TRY).with_options(timeout=1).run(1)
    assert trio.current_time() == 1


def test_a_fallback_does_not_wait_for_the_attempts_running_kernel():
    fell_back = threading.Event()
    mlrt.kernel("test.remote", results=[I64])(lambda x: int(fell_back.wait(20)))
    mlrt.kernel("test.cached", results=[I64], cost=1)(lambda x: fell_back.set() or 7)
    loaded = program(TRY.replace("np.negative", "test.cached").replace("3.0", "0.02"))
    assert loaded.run_sync(1)["output_0"] == 7
