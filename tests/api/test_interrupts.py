"""Ctrl-C, and other signals whose handlers raise, at every moment of every kind of call."""

import _imp
import asyncio
import gc
import itertools
import random
import signal
import threading

import numpy as np
import pytest
import trio

import mlrt
from mlrt.api.queues import Queue
from mlrt.runtime.engine import Engine
from mlrt_ops.cpu import thread_pool
from mlrt_ops.kernels import detection
from mlrt_scheduler import call, semaphores
from tests.faults import Strike, handling, run_script
from tests.frontends.onnx.builders import load, model_of, node
from tests.helpers import I64, floats, forever, function_of, program

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX signals")

ROWS = mlrt.TensorSpec(("n", 64), "float32")
X, W = floats(400, 64), floats(64, 64) / 8
THREE_BRANCHES = """
func.func @main(%x: tensor<?x64xf32>) -> tensor<?x64xf32> {
  %a = np.negative(%x) {cost = 9000000}
  %b = np.square(%x) {cost = 9000000}
  %c = np.sign(%x) {cost = 9000000}
  %ab = np.add(%a, %b)
  %abc = np.add(%ab, %c)
  return %abc
}"""


async def on_trio(x):
    await trio.sleep(0)
    return x


async def on_asyncio(x):
    await asyncio.sleep(0)
    return x


def with_kernel(function=lambda x: x, **options):
    kernel = mlrt.kernel("test.f", results=[ROWS], **options)(function)
    return mlrt.trace(lambda x: kernel(x) + 1, ROWS)


def with_variable():
    count = mlrt.Variable(0)
    return mlrt.trace(lambda x: x * np.sign(count.assign_add(1)).astype(np.float32), ROWS)


def with_try_call():
    kernel = mlrt.kernel("test.f", results=[ROWS])(on_trio)
    return mlrt.trace(lambda x: mlrt.try_call(kernel, lambda x: x, x, timeout=60), ROWS)


KINDS = {
    "inline": lambda: mlrt.trace(lambda x: x[:2] + 1, ROWS),
    "native plan": lambda: mlrt.trace(lambda x: np.tanh(np.tanh(x @ W) @ W), ROWS),
    "lone kernel": lambda: mlrt.trace(lambda x: x @ W, ROWS),
    "blas": lambda: mlrt.trace(lambda x: (y := x.astype(np.float64)) @ (y + 1).T, ROWS),
    "streams": lambda: program(THREE_BRANCHES),
    "streams and a timeout": lambda: program(THREE_BRANCHES).with_options(timeout=60),
    "map": lambda: mlrt.trace(lambda x: mlrt.map(np.sort, x[:3]), ROWS),
    "variable": with_variable,
    "plain kernel": with_kernel,
    "resource": lambda: with_kernel(resource="test"),
    "blocking": lambda: with_kernel(blocking=True, resource="test"),
    "trio kernel": lambda: with_kernel(on_trio, resource="test"),
    "asyncio kernel": lambda: with_kernel(on_asyncio, loop="asyncio"),
    "try_call": with_try_call,
    "batched": lambda: mlrt.trace(lambda x: x * 2, ROWS).batched(1000),
}


@pytest.fixture(params=KINDS)
def subject(request):
    """A program, and a check that its runtime is as good as new."""
    compiled = KINDS[request.param]()
    limited = request.param in ("resource", "streams")
    engine = compiled._engine = Engine(2, max_in_flight=1 if limited else None)
    want = compiled.run_sync(X)["output_0"]

    def check(where):
        assert not engine.calls and not _imp.lock_held(), where
        got = compiled.with_options(timeout=60).run_sync(X)["output_0"]
        assert got.tobytes() == want.tobytes(), where

    with handling(signal.SIGINT, signal.default_int_handler):
        yield compiled, check
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    engine.pool.close()
    assert (engine.pool.busy, engine.pool.queued, semaphores.resource("test").serving) == (0, 0, 0)


def test_ctrl_c_at_each_moment_of_a_blocking_call_is_raised_and_harms_nothing(subject):
    compiled, check = subject
    for moment in itertools.count():
        try:
            with Strike(moment) as strike:
                compiled.run_sync(X)
        except KeyboardInterrupt:
            check(strike.struck_at)
        else:
            assert strike.struck_at is None, "it was swallowed"
            break
    assert moment > 5


def test_ctrl_c_during_a_call_under_trio_is_raised_and_harms_nothing(subject):
    compiled, check = subject

    async def main(strike):
        with strike:
            await compiled.run(X)

    chance = random.Random(0)
    for moment in itertools.accumulate(iter(lambda: chance.randint(1, 12), 0)):
        try:
            trio.run(main, strike := Strike(moment))
        except KeyboardInterrupt:
            check(strike.struck_at)
        else:
            assert strike.struck_at is None, "it was swallowed"
            break
    assert moment > 50


class Alarm(Exception):
    pass


def test_a_timers_handler_may_raise_at_random_moments(subject):
    compiled, check = subject
    chance, rang = random.Random(0), []

    def ring(number, frame):
        rang.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        raise Alarm

    def call_until_it_rings():  # Python 3.13.0 lets an exception at a loop's end skip a `with`.
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 1e-3))
        while not rang:
            compiled.run_sync(X)

    gc.collect()  # Python would ignore the exception in a finalizer.
    with handling(signal.SIGALRM, ring):
        for _ in range(60):
            with pytest.raises((Alarm, mlrt.Error)) as raised:  # In a kernel, it is a failure.
                call_until_it_rings()
            assert Alarm in (raised.type, type(raised.value.__cause__))
            check(rang.pop())
        assert signal.getsignal(signal.SIGALRM) is ring


def test_a_handler_that_does_not_raise_runs_at_once_and_the_call_goes_on():
    promise, future = mlrt.promise()
    negate = program(function_of("%r = np.negative(%a) return %r", types=["I"]))
    with handling(signal.SIGALRM, lambda *_: promise.set(4)):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        assert negate.run_sync(future)["output_0"] == -4


def test_ctrl_c_is_raised_inside_a_kernel_that_runs_on_the_main_thread():
    steps = []

    @mlrt.kernel("test.f", results=[I64])
    def interrupted(x):
        steps.append(threading.current_thread())
        signal.raise_signal(signal.SIGINT)
        steps.append("went on")

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        mlrt.trace(lambda x: interrupted(x), I64).run_sync(1)
    assert steps == [threading.main_thread()]


def test_ctrl_c_is_raised_inside_a_built_in_kernel_that_loops():
    corners = floats(1, 20_000, 2) * 1000
    boxes, scores = np.concatenate([corners, corners + 1], -1), floats(1, 1, 20_000)
    inputs = {"b": boxes, "s": scores, "most": np.int64([20_000]), "overlap": np.float32([0.5])}
    compiled = load(model_of([node("NonMaxSuppression", "b s most overlap")], inputs))

    def strike_in_the_kernel(number, frame):
        if frame.f_code.co_filename == detection.__file__:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    with handling(signal.SIGALRM, strike_in_the_kernel), pytest.raises(KeyboardInterrupt) as raised:
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.001)
        compiled.run_sync(inputs)
    assert any(str(entry.path) == detection.__file__ for entry in raised.traceback)


def test_a_handler_may_make_a_call_and_then_interrupt_the_one_in_progress():
    inner, results = program(THREE_BRANCHES), []

    def handler(number, frame):
        results.append(inner.run_sync(X))
        raise KeyboardInterrupt

    endless = forever(100)
    with handling(signal.SIGALRM, handler), pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        endless.run_sync(1)
    assert len(results) == 1


def test_a_call_leaves_a_handler_in_c_in_place():
    done = run_script(
        f"""
        import faulthandler, signal, numpy as np, mlrt
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        faulthandler.register(signal.SIGTERM, chain=True)
        mlrt.parse({THREE_BRANCHES!r}).run_sync(np.ones((2, 64), np.float32))
        signal.raise_signal(signal.SIGTERM)
        """
    )
    assert done.stdout.split() == ["handled"] and "most recent call first" in done.stderr


def test_a_second_ctrl_c_gives_up_on_a_running_kernel():
    release, engine = threading.Event(), Engine(1)

    @mlrt.kernel("test.f", results=[I64])
    def stuck(x):
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.05)
        return int(release.wait(60))

    compiled = mlrt.trace(lambda x: stuck(x), I64).with_options(timeout=60)
    compiled._engine = engine
    with handling(signal.SIGALRM, signal.default_int_handler):
        with pytest.raises(KeyboardInterrupt):
            compiled.run_sync(1)
        signal.setitimer(signal.ITIMER_REAL, 0)
    assert engine.pool.busy == 1
    release.set()
    engine.pool.close()


def test_ctrl_c_cancels_a_long_native_call_on_the_main_thread(monkeypatch):
    compiled = mlrt.trace(lambda x: np.exp(x[:, None] - x).sum(1), mlrt.TensorSpec(("n",), "f4"))
    compiled.run_sync(floats(3000))
    run, serve = thread_pool._entry_points()
    statuses = []

    def interrupted_run(*arguments):
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        statuses.append(run(*arguments))
        return statuses[-1]

    monkeypatch.setattr(thread_pool, "_entry_points", lambda: (interrupted_run, serve))
    with handling(signal.SIGALRM, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        compiled.run_sync(floats(200_000))
    assert statuses == [1]


@pytest.mark.parametrize("moment", [30, 31, 32, 100, 500])
def test_a_loop_without_asyncio_run_survives_ctrl_c_in_a_call(moment):
    """Ctrl-C strikes only in the scheduler. In asyncio's code, it can lose a task's next step."""
    engine, loop = Engine(1), asyncio.new_event_loop()
    endless = forever(100)
    endless._engine = engine
    with handling(signal.SIGINT, signal.default_int_handler):
        task = loop.create_task(endless.run(1))
        with pytest.raises(KeyboardInterrupt), Strike(moment, within=call.__file__) as strike:
            loop.run_until_complete(task)
    assert isinstance(task.exception(), KeyboardInterrupt), strike.struck_at
    assert not engine.calls
    loop.close()


@pytest.mark.parametrize("action", ["set", "put", "get"])
def test_ctrl_c_never_leaves_a_promise_or_a_queue_half_changed(action):
    for moment in itertools.count():
        promise, future = mlrt.promise()
        queue, woken = Queue(Engine(1).find_queue("q", 2)), []
        future._signal.subscribe(lambda woken=woken: woken.append(True))
        queue.put_sync(1)
        act = {"set": promise.set, "put": queue.put_sync, "get": queue.get_sync}[action]
        with handling(signal.SIGINT, signal.default_int_handler):
            try:
                with Strike(moment) as strike:
                    act(2)
            except KeyboardInterrupt:
                pass
            else:
                assert strike.struck_at is None, "it was swallowed"
                break
        if not future.done():
            promise.set(2)
        assert woken == [True]
        while queue.size():
            queue.get_sync(timeout=5)
        queue.put_sync(3, timeout=5)
        assert queue.get_sync(timeout=5) == 3
    assert moment > 5


def test_ctrl_c_at_each_moment_of_a_stream_is_raised_and_ends_its_call():
    compiled = mlrt.trace(lambda x: mlrt.map(mlrt.emit, x), ROWS)
    compiled._engine = Engine(1, max_in_flight=1, max_queued=1)

    def stream(strike):
        with strike, compiled.stream_sync(X[:30]) as items:
            next(items)

    with handling(signal.SIGINT, signal.default_int_handler):
        for moment in itertools.count():
            try:
                stream(strike := Strike(moment))
            except KeyboardInterrupt:
                pass
            else:
                assert strike.struck_at is None, "it was swallowed"
                break
            compiled.with_options(timeout=10).run_sync(X[:1])  # Needs the stream's place.
    assert moment > 50
