"""Overlap on two workers, many streams and calls at once, and the event loop's responsiveness."""

from __future__ import annotations

import functools
import gc
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import trio
from threadpoolctl import threadpool_limits

import mlrt
from benchmarks import harness


def two_branches(what: str, op: str, plain: Callable[..., np.ndarray]) -> None:
    """Time two independent chains of `op` on one and two workers, and `plain` in NumPy."""
    type = "tensor<512x512xf32>"
    lines = [
        f"%{branch}{i + 1} = {op.format(f'%{branch}{i}', f'%{branch}0')}"
        for branch in "ab"
        for i in range(24)
    ]
    program = mlrt.parse(
        f"func.func @main(%a0: {type}, %b0: {type}) -> ({type}, {type}) {{\n"
        + "\n".join([*lines, "return %a24, %b24 }"])
    )
    a, b = np.random.default_rng(0).random((2, 512, 512), np.float32) / 256

    def branch(first: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda x, _: plain(x, first), range(24), first)

    with (
        harness.on_workers(program, 1) as one,
        harness.on_workers(program, 2) as two,
        ThreadPoolExecutor(2) as threads,
        threadpool_limits(1),
    ):
        np.testing.assert_equal(one.run_sync(a, b), two.run_sync(a, b))
        np.testing.assert_allclose(one.run_sync(a, b)["output_0"], branch(a), rtol=1e-3)
        slow, fast, in_turn, threaded = harness.compare(
            lambda: one.run_sync(a, b),
            lambda: two.run_sync(a, b),
            lambda: [branch(a), branch(b)],
            lambda: list(threads.map(branch, (a, b))),
        )
    print(
        f"two branches of {what}: {harness.seconds(slow)} on one worker, "
        f"{harness.seconds(fast)} on two, {slow / fast:.2f} times faster; "
        f"NumPy on two threads {in_turn / threaded:.2f}"
    )


# A binary tree of streams. Every leaf waits at one gate, which opens only once all have arrived.
TREE = """
func.func @leaf(%n: tensor<i64>, %gate: !mlrt.future,
                %arrived: !mlrt.promise, %sum: !mlrt.promise) {
  mlrt.promise_control(%arrived)
  mlrt.await_control(%gate)
  mlrt.promise(%sum, %n)
  return
}
func.func @fork(%n: tensor<i64>, %gate: !mlrt.future,
                %arrived: !mlrt.promise, %sum: !mlrt.promise) {
  %two = np.const() {value = dense<2> : tensor<i64>}
  %half = np.floor_divide(%n, %two)
  %rest = np.subtract(%n, %half)
  %p:4, %f:4 = mlrt.allocate_futures() {num = 4}
  %left = mlrt.async(%half, %gate, %p#0, %p#1) {callee = @node}
  %right = mlrt.async(%rest, %gate, %p#2, %p#3) {callee = @node}
  mlrt.await_all_control(%f#0, %f#2)
  mlrt.promise_control(%arrived)
  %a, %b = mlrt.await_all(%f#1, %f#3) : tensor<i64>, tensor<i64>
  %total = np.add(%a, %b)
  mlrt.promise(%sum, %total)
  mlrt.await_all_handle(%left, %right)
  return
}
func.func @node(%n: tensor<i64>, %gate: !mlrt.future,
                %arrived: !mlrt.promise, %sum: !mlrt.promise) {
  %one = np.const() {value = dense<1> : tensor<i64>}
  %many = np.greater(%n, %one)
  mlrt.cond(%many, %n, %gate, %arrived, %sum) {then = @fork, else = @leaf}
  return
}
func.func @main(%n: tensor<i64>) -> tensor<i64> {
  %p:3, %f:3 = mlrt.allocate_futures() {num = 3}
  %tree = mlrt.async(%n, %f#0, %p#1, %p#2) {callee = @node}
  mlrt.await_control(%f#1)
  mlrt.promise_control(%p#0)
  %total = mlrt.await(%f#2)
  mlrt.await_handle(%tree)
  return %total
}
"""


def report_growth(what: str, run: Callable[[int], None], most: int) -> None:
    """Report the time per item for `most` items and for a tenth as many, and any memory leak."""
    few, many = harness.compare(lambda: run(most // 10), lambda: run(most), rounds=3)
    harness.report(f"{most:,} {what}, each", many / most, f"{most // 10:,}:", few / (most // 10))
    blocks = []
    for _ in range(5):
        run(most)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    print(f"  allocated blocks after each of five repeats: {blocks}")


def live_streams() -> None:
    program = mlrt.parse(TREE)

    def run(leaves: int) -> None:
        assert program.run_sync(leaves)["output_0"] == leaves

    report_growth("streams waiting at once", run, 100_000)


def concurrent_calls() -> None:
    arrivals: list[tuple[list[int], trio.Event]] = []

    @mlrt.kernel("benchmark.meet", results=[mlrt.TensorSpec((), "int64")])
    async def meet(x: np.ndarray) -> np.ndarray:
        missing, everyone = arrivals[-1]
        missing[0] -= 1
        if not missing[0]:
            everyone.set()
        await everyone.wait()
        return x

    program = mlrt.parse("""func.func @main(%x: tensor<i64>) -> tensor<i64> {
        %y = benchmark.meet(%x)
        %z = np.add(%y, %y)
        return %z }""")

    async def call(x: int) -> None:
        assert (await program.run(x))["output_0"] == 2 * x

    async def run(count: int) -> None:
        arrivals[:] = [([count], trio.Event())]
        async with trio.open_nursery() as nursery:
            for x in range(count):
                nursery.start_soon(call, x)

    report_growth("calls in flight at once", lambda count: trio.run(run, count), 10_000)


async def timer_lateness() -> None:
    """Report how late another trio task's timer fires while MiniLM keeps the workers busy."""
    program = mlrt.load(harness.minilm_path())

    async def lateness() -> float:
        late = []
        for _ in range(1500):
            due = time.perf_counter() + 0.002
            await trio.sleep(0.002)
            late.append(time.perf_counter() - due)
        return float(np.percentile(late, 99))

    async def flat_out(inputs: dict[str, np.ndarray]) -> None:
        while True:
            await program.run(inputs)

    for batch, length in ((1, 16), (16, 128)):
        inputs = harness.minilm_inputs(batch, length)
        await program.run(inputs)
        idle = await lateness()
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(flat_out, inputs)
            busy = await lateness()
            nursery.cancel_scope.cancel()
        harness.report(
            f"timer lateness at p99, MiniLM {batch}x{length} flat out", busy, "idle", idle
        )


if __name__ == "__main__":
    two_branches("matmuls", "np.matmul({}, {})", np.matmul)
    two_branches("NumPy kernels that do not split", "np.arctan({})", lambda x, _: np.arctan(x))
    live_streams()
    concurrent_calls()
    trio.run(timer_lateness)
