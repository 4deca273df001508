"""`open_runtime(shed=True)`. Costs are in minutes, so that no real delay changes an outcome."""

import math
import types

import attrs
import numpy as np
import pytest
import trio

import mlrt
from mlrt.runtime import service_times, shedding
from mlrt.runtime.service_times import ServiceTimes
from tests.batching.test_urgency import batched_desk
from tests.helpers import I64, floats
from tests.urgency_fixtures import Desk, until

pytestmark = pytest.mark.usefixtures("no_fair_turns", "desks_never_stall")
MINUTE = 60


async def test_a_call_that_would_be_late_is_refused_at_once_with_both_figures():
    desk = Desk(MINUTE)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await desk.occupy(runtime, timeout=4 * MINUTE)
        for number in (1, 2):
            await desk.enqueue(runtime, number, timeout=4 * MINUTE)
        with pytest.raises(mlrt.OverloadedError) as refusal:
            runtime.start(desk.program.with_options(timeout=4 * MINUTE), 3)
        assert refusal.match("timeout of 240 s: its predicted cost is 63.0 s, and the work ahead")
        assert refusal.match("takes 18[0-9] s")
        await desk.enqueue(runtime, 4, timeout=5 * MINUTE)
        await desk.enqueue(runtime, 5)  # With no deadline, it is never late.
        assert runtime.statistics().shed == 1 and "1 shed" in str(runtime.statistics())
        desk.open.set()
    assert desk.log == [0, 1, 2, 4, 5]


async def test_a_burst_counts_before_any_of_it_has_started():
    desk = Desk(MINUTE)
    program = desk.program.with_options(timeout=2.5 * MINUTE)
    async with mlrt.open_runtime(2, shed=True) as runtime:
        for number in range(1, 5):
            runtime.start(program, number)
        with pytest.raises(mlrt.OverloadedError):
            runtime.start(program, 5)


@pytest.mark.parametrize("is_warm", [False, True])
async def test_a_large_program_is_priced_on_a_worker_or_by_warm_up(monkeypatch, is_warm):
    monkeypatch.setattr(service_times, "_MAX_QUICK_OPS", 0)
    desk, sum_work, in_slot = Desk(MINUTE), service_times._sum_work, []
    async with mlrt.open_runtime(1, shed=True) as runtime:
        if is_warm:
            desk.program.warm_up()
        holds_slot = runtime._engine.pool.holds_slot
        monkeypatch.setattr(
            service_times, "_sum_work", lambda x: in_slot.append(holds_slot()) or sum_work(x)
        )
        await desk.occupy(runtime, timeout=4 * MINUTE)
        with pytest.raises(mlrt.OverloadedError, match="predicted cost is 63.0 s.* takes 6"):
            runtime.start(desk.program.with_options(timeout=1.5 * MINUTE, priority=-1), 1)
        desk.open.set()
    assert in_slot == ([] if is_warm else [True])


async def test_an_idle_runtime_sheds_nothing_even_if_calls_wait_for_the_outside():
    desk, (promise, future) = Desk(60 * MINUTE), mlrt.promise()
    async with mlrt.open_runtime(1, shed=True) as runtime:
        runtime.start(desk.program.with_options(timeout=MINUTE / 2), future)
        await trio.testing.wait_all_tasks_blocked()
        await runtime.run(desk.program.with_options(timeout=MINUTE), 1)
        promise.set(2)
    assert desk.log == [1, 2]


async def test_less_urgent_work_is_not_ahead_unless_it_cannot_give_way():
    desk = Desk(MINUTE)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await desk.occupy(runtime)
        for _ in range(5):
            await desk.enqueue(runtime, 9)
        with pytest.raises(mlrt.OverloadedError):
            await desk.enqueue(runtime, 2, priority=1, timeout=1.5 * MINUTE)
        await desk.enqueue(runtime, 1, priority=1, timeout=2.5 * MINUTE)
        with pytest.raises(mlrt.OverloadedError):
            await desk.enqueue(runtime, 3, priority=-1, timeout=7 * MINUTE)
        desk.open.set()
    assert desk.log == [0, 1, *[9] * 5]


async def test_a_shed_call_takes_no_place_and_a_refused_one_leaves_no_work():
    desk = Desk(MINUTE)
    async with mlrt.open_runtime(1, shed=True, max_in_flight=1, max_queued=1) as runtime:
        await desk.occupy(runtime, priority=1)
        await desk.enqueue(runtime, 1, priority=1)
        with pytest.raises(mlrt.OverloadedError, match="cannot meet"):
            await desk.enqueue(runtime, 2, timeout=2.5 * MINUTE)
        with pytest.raises(mlrt.OverloadedError, match="is full"):
            await desk.enqueue(runtime, 3)
        assert len(runtime._engine.shedder._tickets) == 2
        desk.open.set()
    assert desk.log == [0, 1] and not runtime._engine.shedder._tickets


async def test_an_urgent_call_still_has_to_wait_for_a_place_in_flight():
    desk, quick = Desk(name="app.busy"), Desk()
    slow = Desk(MINUTE, name="app.slow")
    chain = mlrt.trace(lambda x: slow.kernel(slow.kernel(desk.kernel(x) + 1)), I64)
    async with mlrt.open_runtime(2, shed=True, max_in_flight=1, max_queued=9) as runtime:
        runtime.start(chain, 0)
        await until(lambda: desk.log)
        with pytest.raises(mlrt.OverloadedError, match="ahead of it takes 12[0-9] s"):
            await quick.enqueue(runtime, 1, priority=1, timeout=1.5 * MINUTE)
        desk.open.set()


async def test_one_measurement_corrects_a_cost_that_is_far_too_high():
    desk = Desk(60 * MINUTE)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await runtime.run(desk.program, 1000)
        for number in range(1001, 1006):
            runtime.start(desk.program.with_options(timeout=MINUTE), number)
    assert len(desk.log) == 6


async def test_a_call_that_its_own_cost_sheds_gets_a_try_now_and_then():
    busy, desk = Desk(name="app.busy"), Desk(60 * MINUTE)
    program = desk.program.with_options(timeout=MINUTE)
    async with mlrt.open_runtime(2, shed=True) as runtime:
        await busy.occupy(runtime)
        first = runtime.start(program, 1000)["output_0"]
        with pytest.raises(mlrt.OverloadedError):
            runtime.start(program, 1000)
        await first
        await until(lambda: runtime.statistics().calls_in_flight == 1)
        await runtime.run(program, 1000)
        busy.open.set()


async def test_a_call_that_is_always_shed_for_its_cost_and_a_queue_gets_a_try(monkeypatch):
    busy, desk, clock = Desk(40 * MINUTE, name="app.busy"), Desk(40 * MINUTE), shedding.perf_counter
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await busy.occupy(runtime, priority=1)
        for _ in range(2):
            with pytest.raises(mlrt.OverloadedError):
                await desk.enqueue(runtime, 1, timeout=60 * MINUTE)
        with monkeypatch.context() as patch:
            patch.setattr(shedding, "perf_counter", lambda: clock() + 1000 * MINUTE)
            await desk.enqueue(runtime, 1, timeout=60 * MINUTE)
        busy.open.set()
    assert desk.log == [1]


async def test_a_call_that_is_let_through_to_be_measured_is_not_dropped_from_the_queue():
    busy, desk = Desk(name="app.busy"), Desk(60 * MINUTE, pure=True)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await busy.occupy(runtime)
        probe = await desk.enqueue(runtime, 1, timeout=MINUTE)
        await busy.enqueue(runtime, 2)
        busy.open.set()
        assert await probe == 1


async def test_a_less_urgent_call_is_ahead_only_for_the_kernel_that_it_is_in():
    bulk, quick = Desk(name="app.bulk"), Desk()
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await runtime.run(bulk.program, 1)
        await bulk.occupy(runtime)
        (ticket,) = runtime._engine.shedder._tickets
        ticket.service.correction.restart(1e6)  # As for a loop of so many trips.
        await quick.enqueue(runtime, 1, priority=1, timeout=MINUTE)
        bulk.open.set()
    assert quick.log == [1]


async def test_a_measured_kernel_replaces_its_declared_cost_as_work_ahead():
    bulk, quick = Desk(60 * MINUTE, name="app.bulk"), Desk()
    async with mlrt.open_runtime(1, shed=True) as runtime:
        bulk.open.set()
        await runtime.run(bulk.program, 0)
        bulk.open.clear()
        await bulk.occupy(runtime)
        await quick.enqueue(runtime, 1, priority=1, timeout=MINUTE)
        bulk.open.set()
    assert quick.log == [1]


async def test_a_call_that_waits_for_the_outside_is_not_ahead_if_its_deadline_is_later():
    session, quick, (promise, future) = Desk(60 * MINUTE, name="app.s"), Desk(), mlrt.promise()
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await session.enqueue(runtime, future, priority=1, timeout=600 * MINUTE)
        await quick.occupy(runtime)
        await quick.enqueue(runtime, 1, timeout=MINUTE)
        quick.open.set()
        promise.set(1)
    assert quick.log == [0, 1]


async def test_calls_that_wait_for_the_outside_do_not_slow_admission(monkeypatch):
    desk, (promise, future), looks = Desk(), mlrt.promise(), []
    monkeypatch.setattr(shedding, "_needs_workers", looks.append)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        for _ in range(10):
            await desk.enqueue(runtime, future, timeout=MINUTE)
        promise.set(1)
    assert not looks


async def test_a_burst_of_a_batched_program_is_not_priced_as_calls_that_run_alone():
    desk = Desk()
    program = batched_desk(desk, cost=MINUTE * 1e9).with_options(timeout=3 * MINUTE)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        for number in range(1, 31):
            runtime.start(program, [number])
    assert desk.log == [list(range(1, 31))]


async def test_after_a_late_call_a_burst_is_not_counted_on_to_share_its_cost():
    program = batched_desk(Desk(), cost=MINUTE * 1e9)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        with pytest.raises(mlrt.DeadlineError):
            await runtime.run(program.with_options(timeout=0), [1])
        with pytest.raises(mlrt.OverloadedError):
            for number in range(1, 4):
                runtime.start(program.with_options(timeout=3 * MINUTE), [number])


def test_batches_that_prove_to_save_nothing_are_priced_in_full():
    times, row = ServiceTimes(batched_desk(Desk())._entry), [np.ones(1, int)]
    for _ in range(2):
        times.predict(row).record(1, now=0)
    assert times.predict(row, 3).seconds < 0.1
    times.predict(row, 3).record(1, now=0)
    assert times.predict(row, 3).seconds == pytest.approx(1)


def test_a_new_size_is_guessed_from_the_nearest_and_in_proportion_if_it_is_smaller():
    desk = Desk()
    times = times_of(lambda x: desk.kernel(x.sum()), mlrt.TensorSpec(("n",), "int64"))

    def seconds(size):
        return times.predict([np.zeros(size, int)]).seconds

    for _ in range(2):
        times.predict([np.zeros(1000, int)]).record(10, now=0)
    assert [seconds(10), seconds(2000)] == pytest.approx([0.1, 10], rel=0.2)


@pytest.mark.parametrize("pure", [True, False])
async def test_a_queued_call_with_no_effects_is_dropped_once_it_is_hopeless(pure, monkeypatch):
    desk = Desk(MINUTE, pure)
    monkeypatch.setattr(service_times.ServiceTime, "record", lambda *_: None)
    monkeypatch.setattr(service_times.ServiceTime, "is_stale", lambda *_: False)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await desk.occupy(runtime)
        pushed_back = await desk.enqueue(runtime, 1, timeout=3 * MINUTE)
        await desk.enqueue(runtime, 2)
        clock = shedding.perf_counter
        monkeypatch.setattr(shedding, "perf_counter", lambda: clock() + 2.5 * MINUTE)
        desk.open.set()
        if pure:
            with pytest.raises(mlrt.OverloadedError, match="cannot meet"):
                await pushed_back
    assert desk.log == ([0, 2] if pure else [0, 1, 2])


async def test_the_margin_grows_when_admitted_calls_are_late_and_then_shrinks(monkeypatch):
    desk, clock = Desk(MINUTE), shedding.perf_counter
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await desk.occupy(runtime)
        late = await desk.enqueue(runtime, 1, timeout=2.5 * MINUTE)
        (function,) = runtime._engine.shedder._functions.values()
        before = function.margin
        with monkeypatch.context() as patch:
            patch.setattr(shedding, "perf_counter", lambda: clock() + 3 * MINUTE)
            desk.open.set()
            await late
            await runtime._drain()
        assert function.margin > before
        for _ in range(30):
            await runtime.run(desk.program, 1)
        assert function.margin == before


@pytest.mark.parametrize(
    ("service_s", "another_succeeded", "grows"),
    [(1, False, True), (1, True, False), (0, False, False)],
)
async def test_a_prediction_grows_while_calls_begin_but_none_ends_in_time(
    service_s, another_succeeded, grows
):
    desk = Desk(MINUTE)
    async with mlrt.open_runtime(1, shed=True) as runtime:
        await desk.occupy(runtime)
        await desk.enqueue(runtime, 1, timeout=3 * MINUTE)
        (ticket,) = (x for x in runtime._engine.shedder._tickets if x.timeout)
        before, urgency = ticket.service.seconds, ticket.call.urgency
        cut_short = types.SimpleNamespace(succeeded=False, service_s=service_s, urgency=urgency)
        ticket.function.successes += another_succeeded
        for _ in range(2):  # The median ignores one.
            shedding._learn_service_time(attrs.evolve(ticket, call=cut_short), urgency.deadline + 1)
        assert (ticket.service.seconds > before) == grows
        desk.open.set()


def test_shed_is_a_flag():
    with pytest.raises(mlrt.InputError, match="shed must be True or False, not 'no'"):
        mlrt.open_runtime(shed="no")


def times_of(function, *specs):
    return ServiceTimes(mlrt.trace(function, *specs)._entry)


def test_the_first_prediction_follows_the_shapes():
    times = times_of(lambda x: x @ x.T, mlrt.TensorSpec(("n", 512), "float32"))
    small, large = (times.predict([floats(n, 512)]).seconds for n in (200, 2000))
    assert large / small == pytest.approx(100, rel=0.1)


def test_an_imported_model_is_predicted_with_its_labels_tied(minilm):
    times = ServiceTimes(mlrt.load(minilm)._entry)
    flops = 2 * 128 * 6 * 12 * 384**2  # Of its products with weights, for 128 tokens.
    assert 10e9 < flops / times.predict([np.ones((1, 128), int)] * 3).seconds < 100e9


def test_measurements_correct_each_size_and_one_slow_call_changes_nothing():
    desk = Desk()
    times = times_of(lambda x: desk.kernel(x.sum()), mlrt.TensorSpec(("n",), "int64"))
    few, many = [np.zeros(3, int)], [np.zeros(3000, int)]
    for arguments, samples in (few, [9, 0.01, 0.01]), (many, [1, 1, 50, 1]):
        for seconds in samples:
            times.predict(arguments).record(seconds, now=0)
    assert [times.predict(x).seconds for x in (few, many)] == pytest.approx([0.01, 1])
    assert not times.predict(many).is_stale(now=1) and times.predict(many).is_stale(now=30)
    assert times.predict([np.zeros(50, int)]).is_stale(now=0)


def test_a_count_of_trips_is_a_size():
    loop = lambda n: mlrt.while_loop(lambda i: i < n, lambda i: i + 1, 0)  # noqa: E731
    times = times_of(loop, I64)
    for trips in (10, 1000) * 3:
        times.predict([np.array(trips)]).record(trips / 1000, now=0)
    assert math.isclose(times.predict([np.array(10)]).seconds, 0.01)
    assert math.isclose(times.predict([np.array(1000)]).seconds, 1)
