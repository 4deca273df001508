"""What the runtime itself costs: a hand-off between streams, a small kernel, a call, an item."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np
import onnx
import trio

import mlrt
from benchmarks import harness
from mlrt import passes
from mlrt.execution.item_buffer import CAPACITY
from mlrt.text import parser

HANDOFFS, REPEATS = 1000, 10
ITEMS = 5000


def handoffs() -> None:
    """Each side starts a task, really suspends until it delivers a value, and joins it."""
    type = "tensor<4xf32>"
    steps = "".join(
        f"""
        %p{i}, %f{i} = mlrt.allocate_futures() {{num = 1}}
        %h{i} = mlrt.async(%v{i}, %p{i}) {{callee = @deliver}}
        %v{i + 1} = mlrt.await(%f{i}) : {type}
        mlrt.await_handle(%h{i})"""
        for i in range(HANDOFFS)
    )
    program = mlrt.parse(f"""
        func.func @deliver(%x: {type}, %p: !mlrt.promise) {{
          mlrt.promise(%p, %x)
          return
        }}
        func.func @main(%v0: {type}) -> {type} {{ {steps}
          return %v{HANDOFFS}
        }}""")
    x = np.arange(4, dtype=np.float32)

    async def with_asyncio() -> np.ndarray:
        async def deliver(value: np.ndarray, future: asyncio.Future) -> None:
            future.set_result(value)

        value, loop = x, asyncio.get_running_loop()
        for _ in range(HANDOFFS):
            future = loop.create_future()
            task = loop.create_task(deliver(value, future))
            value = await future
            await task
        return value

    async def with_trio() -> np.ndarray:
        async def deliver(value: np.ndarray, box: list, event: trio.Event) -> None:
            box.append(value)
            event.set()

        value = x
        async with trio.open_nursery() as nursery:  # One for all: trio's cheapest join.
            for _ in range(HANDOFFS):
                box, event = [], trio.Event()
                nursery.start_soon(deliver, value, box, event)
                await event.wait()
                (value,) = box
        return value

    async def with_mlrt() -> np.ndarray:
        return (await program.run(x))["output_0"]

    async def repeat(side: Callable[[], Awaitable[np.ndarray]]) -> None:
        for _ in range(REPEATS):  # So that starting the event loop counts for little.
            assert (await side()).tolist() == x.tolist()

    times = harness.compare(
        lambda: trio.run(repeat, with_mlrt),
        lambda: asyncio.run(repeat(with_asyncio)),
        lambda: trio.run(repeat, with_trio),
    )
    ours, *peers = (taken / (REPEATS * HANDOFFS) for taken in times)
    for name, theirs in zip(("asyncio", "trio"), peers, strict=True):
        harness.report("hand-off: start, promise, await, join", ours, name, theirs)


def items() -> None:
    """A loop hands each count to a reader. Each peer is a Python producer with a bounded queue."""

    def trip(i: np.ndarray) -> np.ndarray:
        mlrt.emit(i)
        return i + 1

    program = mlrt.trace(lambda n: mlrt.while_loop(lambda i: i < n, trip, np.int64(0)), ITEMS)
    counts = np.arange(ITEMS)

    async def stream() -> None:
        async with program.stream(ITEMS) as items:
            assert [item async for item in items][-1] == ITEMS - 1

    def stream_sync() -> None:
        with program.stream_sync(ITEMS) as items:
            assert list(items)[-1] == ITEMS - 1

    async def produce(put: Callable[[np.ndarray], Awaitable[None]]) -> None:
        for count in counts:
            await put(np.array(count))

    async def with_trio() -> None:
        sender, receiver = trio.open_memory_channel[np.ndarray](CAPACITY)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(produce, sender.send)
            assert [await receiver.receive() for _ in counts][-1] == ITEMS - 1

    async def with_asyncio() -> None:
        channel: asyncio.Queue[np.ndarray] = asyncio.Queue(CAPACITY)
        async with asyncio.TaskGroup() as group:
            group.create_task(produce(channel.put))
            assert [await channel.get() for _ in counts][-1] == ITEMS - 1

    def with_thread() -> None:
        channel: queue.Queue[np.ndarray] = queue.Queue(CAPACITY)
        thread = threading.Thread(target=lambda: [channel.put(np.array(x)) for x in counts])
        thread.start()
        assert [channel.get() for _ in counts][-1] == ITEMS - 1
        thread.join()

    for what, ours, peer, theirs in [
        ("stream, trio", partial(trio.run, stream), "a channel", partial(trio.run, with_trio)),
        (
            "stream, asyncio",
            lambda: asyncio.run(stream()),
            "a queue",
            lambda: asyncio.run(with_asyncio()),
        ),
        ("stream_sync", stream_sync, "a thread and a queue", with_thread),
    ]:
        times = harness.compare(ours, theirs)
        harness.report(f"an item and its trip: {what}", times[0] / ITEMS, peer, times[1] / ITEMS)


def small_kernels(length: int, repeat: int) -> None:
    text, names = harness.chain(length, 4)
    program = mlrt.Program(passes.optimize(parser.parse(text), fusion=False))
    nodes = [
        onnx.helper.make_node(name[:3].title(), [f"v{i}", "y"], [f"v{i + 1}"])
        for i, name in enumerate(names)
    ]
    v0, y, last = (onnx.helper.make_tensor_value_info(n, 1, [4]) for n in ("v0", "y", f"v{length}"))
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "chain", [v0, y], [last]),
        ir_version=8,
        opset_imports=[onnx.helper.make_opsetid("", 17)],
    )
    peer = harness.session(model.SerializeToString(), 1, optimize=False)
    inputs = dict(
        zip(("v0", "y"), np.random.default_rng(0).random((2, 4), np.float32), strict=True)
    )
    ours, theirs = partial(program.run_sync, inputs), partial(peer.run, None, inputs)
    np.testing.assert_array_equal(ours()["output_0"], theirs()[0])
    times = harness.compare(ours, theirs, repeat=repeat)
    harness.report(
        f"run_sync of {length:,} small kernel(s), unfused", times[0], "onnxruntime", times[1]
    )


if __name__ == "__main__":
    handoffs()
    items()
    small_kernels(1000, repeat=50)
    small_kernels(1, repeat=5000)
