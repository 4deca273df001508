"""Queues, between Python code and programs."""

import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from tests.helpers import function_of, program

STAGE = """
func.func @forward(%x: I) { %y = np.square(%x) mlrt.enqueue(%y) {queue = "out"} return }
func.func @finish(%x: I) { mlrt.close_queue() {queue = "out"} return }
func.func @step(%zero: I) -> (I, tensor<i1>) {
  %x, %open = mlrt.dequeue_or(%zero) {queue = "in"}
  mlrt.cond(%open, %x) {then = @forward, else = @finish}
  return %zero, %open
}
func.func @main(%zero: I) {
  %start = np.const() {value = dense<true> : tensor<i1>}
  mlrt.while(%start, %zero) {body = @step}
  return
}"""


def test_a_program_streams_between_two_queues():
    loaded = program(STAGE)

    async def stream(runtime):
        source, sink = runtime.queue("in", 2), runtime.queue("out", 1)

        async def produce():
            for x in range(8):
                await source.put(x)
            source.close()

        runtime.start(loaded, 0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(produce)
            return [int(item) async for item in sink]

    assert mlrt.testing.explore(stream, seeds=30) == [[x * x for x in range(8)]] * 30


async def test_back_pressure_reaches_the_host():
    async with mlrt.open_runtime() as runtime:
        source, sink = runtime.queue("in", 2), runtime.queue("out", 1)
        runtime.start(program(STAGE), 0)
        for x in range(4):  # One in "out", one in the program's hands, and two in "in".
            await source.put(x)
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(mlrt.DeadlineError, match="room in queue 'in'"):
            source.put_sync(4, timeout=0)
        source.close()
        assert [int(item) async for item in sink] == [0, 1, 4, 9]


def test_cancelled_consumers_lose_no_item():
    take = program(function_of('%r = mlrt.dequeue() {queue = "q"} : I return %r'))

    async def scenario(runtime):
        queue = runtime.queue("q")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime.run, take)
            nursery.start_soon(queue.get)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
            queue.put_sync(1)
        return (await runtime.run(take))["output_0"]

    assert mlrt.testing.explore(scenario, seeds=20) == [1] * 20


async def test_closing_wakes_waiters_and_keeps_what_is_queued():
    put = program('func.func @main(%x: I) { mlrt.enqueue(%x) {queue = "q", capacity = 1} return }')
    take = program(function_of('%r = mlrt.dequeue() {queue = "q"} return %r'))
    async with mlrt.open_runtime() as runtime:
        x = np.array(1)
        await runtime.run(put, x)
        x[...] = 2  # The queue has its own copy.

        async def blocked():
            with pytest.raises(mlrt.QueueClosedError, match="<text>:1:.*queue 'q' is closed"):
                await runtime.run(put, 3)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(blocked)
            await trio.testing.wait_all_tasks_blocked()
            runtime.queue("q").close()
        assert (await runtime.run(take))["output_0"] == 1
        with pytest.raises(mlrt.QueueClosedError, match="closed and empty"):
            await runtime.run(take)
        with pytest.raises(mlrt.InputError, match="capacity 1, not 5"):
            runtime.queue("q", 5)


async def test_an_item_of_the_wrong_type_is_a_kernel_error():
    async with mlrt.open_runtime() as runtime:
        await runtime.queue("q").put(1.5)
        with pytest.raises(mlrt.KernelError, match="expected tensor<i64>, got tensor<f64>"):
            await runtime.run(
                program(function_of('%r = mlrt.dequeue() {queue = "q"} : I return %r'))
            )
