"""Launches under the scheduler: overlap, deadlines, priorities, batches, items and failures."""

import asyncio
import math
import threading
import time

import numpy as np
import pytest
import trio

import mlrt
from mlrt.execution import launches
from mlrt.execution.device_runner import runner_of
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.xla import executables
from mlrt_scheduler import policy
from mlrt_scheduler.call import Call
from mlrt_scheduler.runners import resuming_runner
from tests.devices.common import DEVICE
from tests.devices.test_placement import ROWS, W, X, assert_close, layer, place, repeat
from tests.helpers import gather


class Gate:
    """Holds up each call of a method of `Executable` until `open`, as a slow device would."""

    def __init__(self, monkeypatch, method):
        self.entered, self._opened = [], threading.Event()
        original = getattr(executables.Executable, method)

        def held(executable, *arguments):
            self.entered.append(arguments[0])
            assert self._opened.wait(60)
            return original(executable, *arguments)

        monkeypatch.setattr(executables.Executable, method, held)
        self.open = self._opened.set


@pytest.fixture
def gate(monkeypatch):
    gates = []
    yield lambda method="launch": gates.append(Gate(monkeypatch, method)) or gates[-1]
    for each in gates:
        each.open()
    while launches.queue_of(DEVICE).turns.serving:
        time.sleep(0.001)


async def until(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.001)


@pytest.mark.parametrize("method", ["launch", "__init__"])
async def test_waiting_for_xla_holds_neither_the_loop_nor_a_worker(gate, method):
    did_host_work = threading.Event()

    @mlrt.kernel("app.host_work", results=[ROWS], cost=0.01)
    def host_work(x):
        did_host_work.set()
        return x + 1

    placed, held = place(lambda x: layer(x) + host_work(x)), gate(method)
    async with mlrt.open_runtime(workers=1) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, placed, X)
        await until(lambda: held.entered and did_host_work.is_set())
        await runtime.run(mlrt.trace(host_work, X), X)  # It needs the only worker.
        assert "XLA to compile" in str(runtime.statistics()) or method == "launch"
        held.open()


def test_under_asyncio():
    async def main():
        return await asyncio.gather(*map(place(layer).run, [X] * 5))

    for outputs in asyncio.run(main()):
        assert_close(outputs["output_0"], layer(X))


async def test_one_thread_makes_a_chain_of_launches_while_the_owner_sleeps(monkeypatch):
    monkeypatch.setattr(resuming_runner, "_MAX_DELAY_S", math.inf)
    monkeypatch.setattr(policy, "SLICE_S", math.inf)
    placed = place(lambda x, trips: repeat(lambda i, y: layer(y), x, trips), X, np.int64(0))
    want = placed(X, 20)["output_0"]
    polls, poll = [], Call.poll
    monkeypatch.setattr(Call, "poll", lambda *x: polls.append(1) or poll(*x))
    assert_close((await placed.run(X, 20))["output_0"], want)
    # A thread that ends its task before the owner has begun to wait for it hands the stream back.
    assert len(polls) < 20


def test_a_light_kernel_after_a_launch_may_make_a_placed_call():
    inner = place(layer, timeout=60)

    @mlrt.kernel("app.nested", results=[ROWS], cost=1e-6)
    def nested(x):
        return inner(x)["output_0"]

    assert_close(place(lambda x: layer(nested(layer(x))))(X)["output_0"], layer(layer(layer(X))))


async def test_large_outputs_are_copied_off_the_loop(monkeypatch):
    threads, take = [], DeviceTensor.take_to_host
    monkeypatch.setattr(
        DeviceTensor, "take_to_host", lambda x: threads.append(threading.get_ident()) or take(x)
    )
    outputs = await place(lambda x: np.broadcast_to(x, (1 << 20,)) + 1, np.float32([1])).run([1])
    assert (outputs["output_0"] == 2).all() and threading.get_ident() not in threads != []


def test_a_deadline_stops_further_launches(traffic):
    def forever(x):
        return mlrt.while_loop(lambda y: y.sum() < 1e9, layer, x)

    placed = place(forever, X)
    placed.warm_up()
    with pytest.raises(mlrt.DeadlineError):
        placed.with_options(timeout=0.2)(X)
    trio.run(until, lambda: not launches.queue_of(DEVICE).turns.serving)
    count = len(traffic.launches)
    assert_close(place(layer)(X)["output_0"], layer(X))
    assert len(traffic.launches) == count + 1


async def test_a_cancelled_call_ends_during_its_launch_and_writes_nothing(gate):
    state = mlrt.Variable(np.float32(0))
    placed, held = place(lambda x: state.assign_add(x.sum())), gate()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(placed.run, X)
        await until(lambda: held.entered)
        nursery.cancel_scope.cancel()
    held.open()
    await until(lambda: not launches.queue_of(DEVICE).turns.serving)
    assert state.read() == 0


async def test_urgent_launches_go_first_and_expired_ones_never_start(gate, monkeypatch):
    queue = launches.queue_of(DEVICE)
    monkeypatch.setattr(queue.turns, "capacity", 1)
    placed = place(lambda n: n + 1, np.int64(0))
    placed(0)
    held = gate()
    async with trio.open_nursery() as nursery:
        for number, priority in enumerate([0, 0, -1, 5]):
            nursery.start_soon(placed.with_options(priority=priority).run, number)
            await until(lambda: len(held.entered) + queue.turns.waiting > number)  # noqa: B023
        with pytest.raises(mlrt.DeadlineError):
            await placed.with_options(timeout=0.01).run(9)
        held.open()
    assert [int(arrays[0]) for arrays in held.entered] == [0, 3, 1, 2]


async def test_a_call_is_shed_if_the_device_has_too_much_ahead_of_it(gate):
    placed = place(layer, X)
    placed(X)
    runner_of(placed._entry.placements[DEVICE, False].single_launch.region).find([X]).seconds = 100
    held = gate()
    async with mlrt.open_runtime(shed=True) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, placed, X)
        await until(lambda: held.entered)
        with pytest.raises(mlrt.OverloadedError, match=f"work ahead of it on {DEVICE}"):
            await runtime.run(placed.with_options(timeout=60), X)
        held.open()


@pytest.mark.parametrize("timeout", [None, 60])
def test_running_out_of_memory_is_a_kernel_error(timeout):
    huge = place(lambda x: np.broadcast_to(x, (1 << 43,)) + 1, np.float32([1]), timeout=timeout)
    for _ in range(2):
        with pytest.raises(mlrt.KernelError, match="xla.launch failed.*RESOURCE_EXHAUSTED"):
            huge([1])
    assert_close(place(layer)(X)["output_0"], layer(X))


async def test_batched_calls_join_their_rows(traffic):
    source = mlrt.trace(layer, ROWS)
    for placed in (source.batched(4).with_options(device=DEVICE), place(layer).batched(4)):
        placed.warm_up()
        traffic.clear()
        for row, outputs in zip(X, await gather(placed, list(X[:, None])), strict=True):
            assert_close(outputs["output_0"], layer(row[None]))
        statistics = placed.batch_statistics()
        assert statistics.requests == 5 > statistics.batches == len(traffic.launches)
        assert not traffic.compiled


async def test_batches_come_in_few_sizes(traffic):
    ids = mlrt.TensorSpec(("n", "length"), "int64")
    source = mlrt.trace(lambda ids: np.asarray(W, like=ids)[ids].sum(2), ids)
    placed = source.batched(6, pad={"length": 0}).with_options(device=DEVICE)
    placed.warm_up(shapes=[{"n": 1, "length": 2}])
    assert len(traffic.compiled) == 4  # For 1, 2, 4 and 6 rows.
    for counts in ([3], [5], [2, 1], [1, 1, 3]):
        requests = [np.arange(count * 2).reshape(-1, 2) + at for at, count in enumerate(counts)]
        for ids, outputs in zip(requests, await gather(placed, requests), strict=True):
            assert_close(outputs["output_0"], W[ids].sum(2))
    assert len(traffic.compiled) == 4 and not placed.batch_statistics().failed_batches
    with pytest.raises(mlrt.KernelError, match="index 99"):
        await placed.run([[0, 1], [2, 3], [4, 99]])


async def test_a_kernel_in_a_batch_sees_only_real_rows():
    seen = []
    record = mlrt.kernel("app.record", results=[ROWS])(lambda x: seen.append(len(x)) or x)
    source = mlrt.trace(lambda x: record(layer(x)), ROWS).batched(8, assume_independent=True)
    await gather(source.with_options(device=DEVICE), list(X[:3, None]))
    assert sum(seen) == 3


def test_calls_whose_rows_cannot_join_are_refused():
    weights = np.tile(W, (64, 64))
    mixing = mlrt.trace(lambda x: (x - x.mean(0)) @ weights, mlrt.TensorSpec(("n", 1024), "f4"))
    with pytest.raises(mlrt.ProgramError, match="merge only by joining their rows"):
        mixing.batched().with_options(device=DEVICE)


def test_items_arrive_before_a_later_error():
    def emitting(x, index):
        mlrt.emit(y := layer(x))
        mlrt.emit({"sum": y.sum()})
        return y[index]

    with place(emitting, X, np.int64(0)).stream_sync(X, 99) as items:
        assert_close(next(items), layer(X))
        assert_close(next(items)["sum"], np.asarray(layer(X).sum()))
        with pytest.raises(mlrt.KernelError, match="index 99"):
            next(items)


async def test_try_call_and_feedback():
    guarded = place(lambda x, i: mlrt.try_call(lambda: x[i], lambda: x[0] * 0), X, np.int64(0))
    async with mlrt.open_runtime(feedback=True) as runtime:
        for index, want in [(1, X[1]), (99, X[0] * 0)] * 4:
            assert_close((await runtime.run(guarded, X, index))["output_0"], want)
