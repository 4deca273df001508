"""How batches treat their members' priorities and deadlines."""

import pytest
import trio

import mlrt
from mlrt.batching import batch_queue, batcher
from tests.batching.test_request_queue import ANY_ROWS, ROWS, Remote
from tests.urgency_fixtures import Desk, until

pytestmark = pytest.mark.usefixtures("no_fair_turns", "desks_never_stall")


def batched_desk(desk, cost=1e6, **options):
    """Return a batched program that adds the sorted rows of each batch to the desk's log."""

    @mlrt.kernel("app.rows", results=[ANY_ROWS], cost=cost)
    def rows(x):
        desk.log.append(sorted(x.tolist()))
        assert x.all() or desk.open.wait(60)
        return x

    return mlrt.trace(lambda x: rows(x), ROWS).batched(assume_independent=True, **options)


async def submit(runtime, program, requests):
    """Start a call for each number and its options, all in one iteration of the event loop."""
    for number, options in requests.items():
        runtime.start(program.with_options(**options), [number])
    await trio.testing.wait_all_tasks_blocked()


async def test_urgent_calls_batch_among_themselves_and_overtake_the_rest():
    desk = Desk()
    program = batched_desk(desk, max_batch_size=4)
    async with mlrt.open_runtime(1) as runtime:
        await submit(runtime, program, {0: {}})
        await until(lambda: desk.log)
        await submit(runtime, program, {number: {} for number in range(3, 9)})
        await submit(runtime, program, {number: {"priority": 1} for number in (1, 2)})
        await until(lambda: runtime._engine.pool.queued)
        desk.open.set()
    assert desk.log[:2] == [[0], [1, 2]]
    assert sorted(row for rows in desk.log[2:] for row in rows) == list(range(3, 9))


async def test_the_earliest_deadlines_fill_the_next_batch_which_is_as_urgent_as_they_are():
    desk = Desk()
    program = batched_desk(desk, max_batch_size=2)
    async with mlrt.open_runtime(1) as runtime:
        await desk.occupy(runtime)
        await desk.enqueue(runtime, 9, timeout=250)
        timeouts = {1: None, 2: 400, 3: 100, 4: None, 5: 200, 6: 300}
        await submit(runtime, program, {n: {"timeout": limit} for n, limit in timeouts.items()})
        desk.open.set()
    assert desk.log == [0, [3, 5], 9, [2, 6], [1, 4]]


async def test_a_call_with_no_deadline_is_not_passed_over_for_ever():
    desk = Desk()
    program = batched_desk(desk, max_batch_size=2)
    async with mlrt.open_runtime(1) as runtime:
        await submit(runtime, program, {0: {}})
        await until(lambda: desk.log)
        await submit(runtime, program, {99: {}})
        await submit(runtime, program, {number: {"timeout": 100} for number in range(1, 61)})
        desk.open.set()
    position = next(index for index, rows in enumerate(desk.log) if 99 in rows)
    assert 2 < position <= batch_queue._BATCHES_PER_FAIR_TURN


@pytest.mark.parametrize("fair_turn", [False, True])
async def test_a_deadline_cuts_the_wait_for_company_short(autojump_clock, fair_turn, monkeypatch):
    if fair_turn:
        monkeypatch.setattr(batch_queue, "_BATCHES_PER_FAIR_TURN", 1)
    remote = Remote(max_delay=60)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(remote.ask, 0)
        nursery.start_soon(remote.ask, 1, 0.125)
        nursery.start_soon(remote.ask, 2, 0.25, 1.5)
    assert remote.log[0] == (0, [0]) and remote.log[1][0] < 0.5 and 2 in remote.log[1][1]


@pytest.mark.parametrize("others, first", [(None, [1]), (310, [1, 2, 3, 4])])
async def test_calls_that_can_wait_stay_out_of_a_batch_that_they_would_make_late(others, first):
    desk = Desk()
    program = batched_desk(desk)
    async with mlrt.open_runtime(1) as runtime:
        await submit(runtime, program, {8: {}, 9: {}})
        await runtime._drain()
        module = program._module
        ops = (op for function in module.functions.values() for op in function.ops)
        op = next(op for op in ops if op.name == "mlrt.batch_function")
        member_times = batcher.batcher_of(module, op).member_times
        (subject,) = member_times
        member_times[subject] = 100
        requests = {1: {"timeout": 300}} | {number: {"timeout": others} for number in (2, 3, 4)}
        await submit(runtime, program, requests)
    assert desk.log[1] == first
