"""One template serves a family of shapes; and how templates come to be made."""

import gc
import threading
import time

import numpy as np
import pytest
import trio

import mlrt
from mlrt.execution.plan_cache import PlanCache
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core.threads import NEVER_CANCELLED
from mlrt_ops.host import garbage
from tests.faults import succeeds_in_child
from tests.helpers import assert_same, floats, gather

W = floats(96, 96, seed=1) / 10
ROWS = mlrt.TensorSpec(("rows", 96), "float32")


def layers(x):
    for _ in range(16):
        x = np.tanh(x @ W) + x
    return x


def assert_matches_numpy(program, function, *inputs):
    want = function(*inputs)
    want = list(want) if isinstance(want, tuple) else [want]
    assert_same(list(program(*inputs).values()), want, 1e-3)


def test_a_cache_that_grows_is_planned_once_for_each_bucket(region_runs, templates):
    def decode(x, cache):
        cache = np.concatenate([cache, layers(x)])
        return mlrt.nn.softmax(x @ cache.T) @ cache, cache

    program, cache = mlrt.trace(decode, floats(1, 96), ROWS), floats(17, 96)
    for seed in range(120):
        assert_matches_numpy(program, decode, x := floats(1, 96, seed=seed), cache)
        cache = np.concatenate([cache, x])
    assert len(region_runs) == 120 and len(templates) == 2


def test_strides_are_sizes_too(region_runs, templates):
    program = mlrt.trace(layers, ROWS)
    for rows, step, width in [(20, 2, 96), (33, 3, 100), (64, 1, 97), (128, 5, 128)]:
        assert_matches_numpy(program, layers, floats(rows * step, width)[::step, :96])
    assert len(region_runs) == 4 and len(templates) == 1


def test_sizes_that_fail_a_guard_get_a_template_of_their_own(region_runs, templates):
    def choose(x):
        return mlrt.cond(x.shape[0] % 2 == 0, lambda: layers(x), lambda: layers(x[1:]) * 2)

    program = mlrt.trace(choose, ROWS)
    for rows in (20, 21, 40, 77, 128, 19):
        assert_matches_numpy(program, choose, floats(rows, 96))
    assert len(region_runs) == 6 and len(templates) == 2


def test_a_template_never_serves_sizes_that_do_not_fit():
    spec = mlrt.TensorSpec((None, 96), "float32")
    program = mlrt.trace(lambda x, y: layers(x) + y, spec, spec)
    program(floats(20, 96), floats(20, 96))
    with pytest.raises(mlrt.KernelError, match="np.add"):
        program(floats(20, 96), floats(21, 96))


async def test_concurrent_first_calls_plan_once_and_off_the_event_loop(templates, monkeypatch):
    threads, lower = [], NativeRegion.lower
    spy = lambda *args: threads.append(threading.current_thread()) or lower(*args)  # noqa: E731
    monkeypatch.setattr(NativeRegion, "lower", spy)
    inputs = [floats(rows, 96) for rows in range(20, 32)]
    async with mlrt.open_runtime(4) as runtime:
        answers = await gather(mlrt.trace(layers, ROWS).with_options(runtime=runtime), inputs)
    assert_same([answer["output_0"] for answer in answers], list(map(layers, inputs)), 1e-3)
    assert len(templates) == 1 and threading.main_thread() not in threads


async def test_a_waiting_call_plans_if_the_one_that_was_planning_is_cancelled(monkeypatch):
    program, x, lower = mlrt.trace(layers, ROWS), floats(20, 96), NativeRegion.lower
    inside, cancelled, answers = threading.Event(), threading.Event(), []

    def late(*arguments):
        inside.set()
        cancelled.wait()
        return lower(*arguments)

    async def first():
        with scope:
            await program.run(x)

    async def second():
        answers.append((await program.run(x))["output_0"])

    monkeypatch.setattr(NativeRegion, "lower", late)
    scope = trio.CancelScope()
    with trio.fail_after(30):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(first)
            await trio.to_thread.run_sync(inside.wait)
            nursery.start_soon(second)
            await trio.testing.wait_all_tasks_blocked(0.02)
            scope.cancel()
            await trio.testing.wait_all_tasks_blocked()
            cancelled.set()
    assert scope.cancelled_caught and gc.isenabled()
    assert_same(answers, [layers(x)], 1e-3)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_paused_while_planning_and_then_restored(was_enabled, monkeypatch):
    states, lower = [], NativeRegion.lower
    monkeypatch.setattr(
        NativeRegion, "lower", lambda *a: states.append(gc.isenabled()) or lower(*a)
    )
    program = mlrt.trace(layers, ROWS)
    try:
        if not was_enabled:
            gc.disable()
        program(floats(20, 96))
        assert states == [False] and gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_the_collector_resumes_when_planning_fails(monkeypatch):
    monkeypatch.setattr(NativeRegion, "lower", lambda *_: 1 / 0)
    with pytest.raises(mlrt.KernelError, match="failed to compile") as kept:
        mlrt.trace(layers, ROWS)(floats(20, 96))
    assert gc.isenabled() and kept.value


def test_the_collector_resumes_when_a_call_times_out_between_steps_of_planning(monkeypatch):
    compile = PlanCache._compile

    def endless(*arguments):
        while True:
            yield 0
        yield from compile(*arguments)

    monkeypatch.setattr(PlanCache, "_compile", endless)
    with pytest.raises(mlrt.DeadlineError) as kept:
        mlrt.trace(layers, ROWS).with_options(timeout=0.05)(floats(20, 96))
    assert gc.isenabled() and kept.value


def test_the_collector_resumes_after_the_last_of_several_pauses_and_in_a_child():
    with garbage.collector_paused:
        with garbage.collector_paused:
            assert succeeds_in_child(lambda: np.testing.assert_(gc.isenabled()))
        assert not gc.isenabled()
    assert gc.isenabled()


def test_calls_whose_timeouts_are_shorter_than_planning_succeed_in_the_end(monkeypatch, templates):
    program, lower = mlrt.trace(layers, ROWS), NativeRegion.lower

    def lower_slowly(self, pattern, sizes, env, cancel_flag):
        while cancel_flag is not NEVER_CANCELLED and not cancel_flag[0]:
            time.sleep(0.001)
        return lower(self, pattern, sizes, env, cancel_flag)

    monkeypatch.setattr(NativeRegion, "lower", lower_slowly)
    x = floats(200, W.shape[0])
    while len(templates) < 2:
        with pytest.raises(mlrt.DeadlineError):
            program.with_options(timeout=0.02)(x)
    for thread in threading.enumerate():
        if thread.name == "mlrt-planner":
            thread.join()
    assert_matches_numpy(program.with_options(timeout=20), layers, x)
    assert len(templates) == 3


async def test_regions_stay_whole_when_a_call_is_started_with_futures(region_runs, templates):
    program = mlrt.trace(lambda x, y: (layers(x), layers(layers(x) + y)), ROWS, ROWS)
    async with mlrt.open_runtime(2) as runtime:
        for rows in (20, 50, 99):
            x, y = floats(rows, 96), floats(rows, 96, seed=2)
            promise, future = mlrt.promise()
            outputs = runtime.start(program, x, future)
            assert_same([await outputs["output_0"]], [layers(x)], 1e-3)  # Before `y` is given.
            promise.set(y)
            assert_same([await outputs["output_1"]], [layers(layers(x) + y)], 1e-2)
    assert [region.op_count >= 48 for region in region_runs] == [True] * 6 and len(templates) == 2
