"""Code that was written for `@mlrt.function` gives the same results without the decorator."""

import asyncio
import bdb
import inspect
import logging
import sys
import threading
import traceback

import numpy as np
import pytest
import trio
import trio.testing

import mlrt
from tests.tracing.common import VECTOR, X, agree, assert_alike

V = X[1]
SCALAR = mlrt.TensorSpec((), "float32")
RUNNERS = {"trio": trio.run, "asyncio": lambda function, *x: asyncio.run(function(*x))}


@pytest.fixture
def kernels():
    class Kernels:
        @staticmethod
        @mlrt.kernel("test.plain", results=[VECTOR])
        def plain(x):
            return x + 1

        @staticmethod
        @mlrt.kernel("test.on_trio", results=[VECTOR])
        async def on_trio(x):
            await trio.sleep(0)
            return x * 2

        @staticmethod
        @mlrt.kernel("test.on_asyncio", results=[VECTOR, SCALAR], loop="asyncio")
        async def on_asyncio(x):
            await asyncio.sleep(0)
            return -x, np.float32(3)

        @staticmethod
        @mlrt.kernel("test.note", results=[])
        async def note(x):
            Kernels.log.append(x.tolist())

        @staticmethod
        @mlrt.kernel("test.fail", results=[VECTOR])
        async def fail(x):
            raise LookupError("no such row")

        @staticmethod
        @mlrt.kernel("test.hang", results=[VECTOR])
        async def hang(x):
            await trio.sleep_forever()

        @staticmethod
        @mlrt.kernel("test.hang_on_asyncio", results=[VECTOR], loop="asyncio")
        async def hang_on_asyncio(x):
            await asyncio.Event().wait()

    Kernels.log = []
    return Kernels


def test_a_plain_function_uses_async_kernels_without_awaiting_them(kernels):
    program = mlrt.trace(lambda x: {"y": x - 1}, VECTOR)

    def pipeline(x):
        doubled = kernels.on_trio(x)
        negated, three = kernels.on_asyncio(kernels.plain(doubled))
        kernels.note(negated)
        rows = mlrt.map(kernels.on_trio, np.stack([x, doubled]))
        return {
            "operators": (1 - doubled) * doubled + (doubled > 2) + doubled[::-1] @ x,
            "methods": doubled.sum() + np.tanh(doubled) * three + doubled.shape[0],
            "program": program(kernels.on_trio(x))["y"],
            "rows": rows,
            "branch": mlrt.cond(x[0] > 0, kernels.on_trio, np.abs, x) + 0,
            "case": mlrt.case(x.argmin(), [kernels.on_trio, np.abs], x) + 0,
            "loop": mlrt.while_loop(lambda s: s.max() < 50, kernels.on_trio, doubled),
            "batch": mlrt.batch_function(kernels.on_trio, x, assume_independent=True) + 0,
            "stream": mlrt.spawn(kernels.on_asyncio, x).result(),
            "tried": mlrt.try_call(lambda: {"y": kernels.on_trio(x)}, {"y": x}),
        }

    agree(pipeline, [V])
    assert kernels.log == [[-3, -5, -7]] * 2


@pytest.mark.parametrize("library", RUNNERS)
def test_an_async_function_awaits_whatever_traced_code_may(kernels, library):
    program = mlrt.trace(lambda x: {"y": x - 1}, VECTOR)

    async def step(x):
        negated, _ = await kernels.on_asyncio(await kernels.on_trio(x))
        return (await program.run(-negated))["y"]

    async def is_small(x):
        return (await kernels.plain(x)).max() < 50

    async def pipeline(x):
        early = mlrt.spawn(step, x)
        mlrt.emit(x)
        return [
            await step(x),
            await mlrt.try_call(step, x, x, timeout=60),
            mlrt.try_call(step, x, x, timeout=60),
            await mlrt.try_call(kernels.fail, step, x),
            await mlrt.cond(x[0] > 0, np.abs, step, x),
            mlrt.cond(x[0] < 0, np.abs, step, x) + 0,
            await mlrt.map(step, np.stack([x, x])),
            await mlrt.while_loop(is_small, step, x * 2),
            kernels.on_trio(x) + 0,
            await early,
        ]

    assert_alike(RUNNERS[library](pipeline, V), mlrt.function(pipeline).run_sync(V))


def test_an_async_kernel_still_gives_a_coroutine_for_any_event_loop(kernels):
    async def gather():
        return await asyncio.gather(kernels.on_asyncio(V), asyncio.create_task(kernels.note(V)))

    assert inspect.iscoroutine(coroutine := kernels.on_asyncio(V))
    assert asyncio.run(coroutine)[1] == asyncio.run(gather())[0][1] == 3
    assert trio.run(kernels.on_trio, V).tolist() == [2, 4, 6]


def test_a_helper_passes_on_whatever_awaitable_its_function_gives(kernels):
    program = mlrt.trace(lambda x: {"y": x + 1}, VECTOR)

    async def step(x):
        await asyncio.sleep(0)
        return x + 1

    async def main():
        later = mlrt.cond(True, step, None, V)
        return [
            *await asyncio.gather(later, mlrt.case(0, [step], V)),
            *await asyncio.gather(*mlrt.cond(True, lambda: [step(V), step(V)], None)),
            (await asyncio.wait_for(mlrt.batch_function(program.run, V), 60))["y"],
            await mlrt.cond(True, lambda: asyncio.create_task(step(V)), None),
        ]

    assert_alike(asyncio.run(main()), [V + 1] * 6)
    assert list(mlrt.cond(True, program.run, None, V).keys()) == ["y"]
    mlrt.cond(True, kernels.note, None, V)
    assert kernels.log == [V.tolist()]


def test_a_kernel_that_c_code_calls_gives_what_its_function_does(kernels):
    async def total(*terms):
        return sum(terms)

    async def main():
        calls = []
        calls.extend(map(kernels.on_asyncio, [V, V * 2, V * 3]))
        calls.remove(last := calls[2])
        results = await asyncio.gather(*calls, last)
        return [x for x, _ in results], await total(*map(kernels.plain, [V, V]))

    assert_alike(asyncio.run(main()), ([-V, -2 * V, -3 * V], 2 * V + 2))
    assert (kernels.on_trio(V) == kernels.on_trio(V)).all()


def test_a_kernel_can_be_awaited_with_no_event_loop(kernels):
    async def main():
        await kernels.note(V)

    with pytest.raises(StopIteration):
        main().send(None)
    assert kernels.log == [V.tolist()]


def test_a_loops_body_may_raise_stop_iteration():
    with pytest.raises(StopIteration):
        mlrt.while_loop(lambda state: True, lambda state: next(iter(())), 0)


def test_a_kernel_that_is_used_twice_runs_once_and_its_results_are_checked():
    calls = []

    @mlrt.kernel("test.count", results=[VECTOR])
    async def count(size):
        calls.append(size)
        return [1.0] * size if size else "text"

    ones = count(2)
    assert ones.dtype == (ones + ones).dtype == np.float32 and calls == [2]
    assert mlrt.try_call(count, None, 0) is None


def test_a_fallback_is_logged_with_its_place_and_cause(kernels, caplog):
    with caplog.at_level(logging.INFO, "mlrt"):
        assert mlrt.try_call(kernels.fail, np.negative, V).tolist() == [-1, -2, -3]
        assert mlrt.try_call(lambda: V[7], -1) == -1
    first, second = caplog.messages
    assert first.startswith("test_untraced.py:") and "falls back: no such row" in first
    assert "out of bounds" in second


@pytest.mark.parametrize("hang", ["hang", "hang_on_asyncio"])
def test_a_timeout_cancels_what_waits(kernels, hang, caplog):
    hang = getattr(kernels, hang)
    program = mlrt.trace(lambda x: hang(x), VECTOR)

    async def indirectly(x):
        return await hang(x)

    async def awaiting():
        return [
            await mlrt.try_call(hang, "late", V, timeout=0.01),
            await mlrt.try_call(indirectly, "late", V, timeout=0.01),
            await mlrt.try_call(program.run, "late", V, timeout=0.01),
            mlrt.try_call(indirectly, "late", V, timeout=0.01),
        ]

    def endless():
        return mlrt.while_loop(lambda n: True, lambda n: n + 1, 0)

    attempts = [hang, indirectly, program, lambda x: hang(x) + 1, lambda x: endless()]
    with caplog.at_level(logging.INFO, "mlrt"):
        results = [mlrt.try_call(attempt, "late", V, timeout=0.01) for attempt in attempts]
        results += [*trio.run(awaiting), *asyncio.run(awaiting())]
    assert results == ["late"] * 13
    assert sum("no result in 0.01 s" in message for message in caplog.messages) == 13


def test_a_blocking_kernel_is_abandoned_and_the_shorter_timeout_counts():
    release = threading.Event()

    @mlrt.kernel("test.block", results=[], blocking=True)
    def block():
        release.wait()

    def inner():
        return mlrt.try_call(block, "inner", timeout=600)

    assert mlrt.try_call(inner, "outer", timeout=0.01) == "outer"
    release.set()


def test_an_awaited_timeout_goes_by_the_loops_clock(kernels):
    async def main():
        return await mlrt.try_call(kernels.hang, "late", V, timeout=3600), trio.current_time()

    clock = trio.testing.MockClock(autojump_threshold=0)
    assert trio.run(main, clock=clock) == ("late", pytest.approx(3600, abs=60))


def test_a_late_result_falls_back_unless_a_debugger_has_paused_it():
    def slow():
        threading.Event().wait(0.02)
        return "result"

    def leave_debugger():
        raise bdb.BdbQuit

    assert mlrt.try_call(slow, "late", timeout=0.01) == "late"
    previous = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        assert mlrt.try_call(slow, "late", timeout=0.01) == "result"
    finally:
        sys.settrace(previous)
    with pytest.raises(bdb.BdbQuit):
        mlrt.try_call(leave_debugger, None)
    with pytest.raises(mlrt.InputError, match="timeout must be"):
        mlrt.try_call(slow, None, timeout="1")


def test_the_users_functions_run_on_the_callers_stack():
    def caller_is_on_stack():
        return any("test_the_users" in frame.name for frame in traceback.extract_stack())

    assert mlrt.spawn(caller_is_on_stack).result()
    assert mlrt.try_call(caller_is_on_stack, False, timeout=60)
    with pytest.raises(ZeroDivisionError):  # As in a program, even if nobody wants the result.
        mlrt.spawn(lambda: 1 / 0)


def test_a_stream_may_wait_for_a_promise_that_is_set_later():
    def pipeline(x):
        promise, future = mlrt.promise(SCALAR)
        reply, replied = mlrt.promise(VECTOR)
        mlrt.spawn(lambda: reply.set(x * future.result()))
        scaled = mlrt.spawn(lambda: x / future.result())
        promise.set(2)
        return scaled.result(), replied.result(), future.result()

    agree(pipeline, [V])


def test_a_stream_that_fails_breaks_its_promises(caplog):
    promise, future = mlrt.promise(SCALAR)
    with pytest.raises(mlrt.InputError, match="does not fit the promise"):
        promise.set(V)
    stream = mlrt.spawn(lambda: promise.set(V[7]))
    for failed in (future, stream):
        with pytest.raises(IndexError):
            failed.result(timeout=60)
    assert "mlrt.spawn started has failed" in caplog.text
