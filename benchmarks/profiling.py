"""What profiling costs, whether it blames the right thing, and what feedback recovers.

Also how good the automatic partition is. Give the names of sections to run only those.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import trio

import mlrt
from benchmarks import harness


def overhead() -> None:
    loaded = mlrt.load(harness.minilm_path())
    sizes = ((1, 16, 300), (1, 128, 100), (16, 128, 10))
    for workers, (batch, length, pairs) in itertools.product((1, 2), sizes):
        inputs = harness.minilm_inputs(batch, length)
        times: dict[bool, list[float]] = {True: [], False: []}
        with harness.on_workers(loaded, workers) as program:
            results = {}
            # Call by call, since the difference is smaller than the machine's drift.
            for profiled in (True, False, False, True) * (pairs // 2 + 1):
                with mlrt.profile() if profiled else contextlib.nullcontext():
                    start = time.perf_counter()
                    results[profiled] = program.run_sync(inputs)
                    times[profiled].append(time.perf_counter() - start)
        np.testing.assert_equal(results[True], results[False])
        on, off = (statistics.median(times[side][2:]) for side in (True, False))
        harness.report(f"MiniLM {batch}x{length} profiled, {workers} worker(s)", on, "not", off)


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    command = [sys.executable, "-S", "-c", "while True: pass"]
    processes = [subprocess.Popen(command) for _ in range(count)]
    try:
        time.sleep(0.1)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def mean_split(run: Callable[[], object], calls: int = 1) -> tuple[dict[str, float], float]:
    """Return the mean seconds of each part of the critical path, and of a call by our own clock."""
    with mlrt.profile() as profile:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wall_s = (time.perf_counter() - start) / calls
    return profile.to_dict()["mean_split"], wall_s


def attribution() -> None:
    """Slow MiniLM down in known ways, and compare what its profile says with the truth."""
    loaded, inputs = mlrt.load(harness.minilm_path()), harness.minilm_inputs(2, 128)
    with mlrt.profile():  # Links the logging code, and plans nothing that the calls below need.
        loaded.run_sync(harness.minilm_inputs(1, 1))
    for workers in (1, 2):
        with harness.on_workers(loaded, workers) as program:
            run = partial(program.run_sync, inputs)
            (cold, cold_s), (idle, idle_s) = mean_split(run), mean_split(run, 10)
            name = f"{workers} worker(s)"
            explained_s = cold["planning_s"] + cold["gc_s"]
            harness.report(f"first planning and gc, {name}", explained_s, "delay", cold_s - idle_s)
            for per_core in (1, 3):
                with busy_processes(per_core * (os.cpu_count() or 1)):
                    busy, busy_s = mean_split(run, 10)
                what = f"compute on a host {busy_s / idle_s:.1f}x slower, {name}"
                harness.report(what, busy["compute_s"], "idle", idle["compute_s"])
    heap, pauses = [[number] for number in range(1_000_000)], []

    @mlrt.kernel("bench.collects", results=[mlrt.TensorSpec((), "int64")])
    def collects(x: Any) -> Any:
        start = time.perf_counter()
        gc.collect()
        pauses.append(time.perf_counter() - start)
        return x

    split, _ = mean_split(partial(mlrt.trace(collects, np.int64(0)).run_sync, len(heap)), 3)
    harness.report("garbage collection", split["gc_s"], "timed", statistics.mean(pauses))


def program_with_costs(heavy_ns: float, light_ns: float, x: np.ndarray) -> mlrt.Program:
    """Return a program of four sorts and sixteen trivial kernels, which state these costs."""
    spec = mlrt.TensorSpec
    heavy = mlrt.kernel("bench.heavy", results=[spec(x.shape, x.dtype)], cost=heavy_ns)(
        lambda x: np.sort(x)
    )
    light = mlrt.kernel("bench.light", results=[spec((), x.dtype)], cost=light_ns)(lambda x: x[0])
    return mlrt.trace(lambda x: [heavy(x) for _ in range(4)] + [light(x) for _ in range(16)], x)


def feedback() -> None:
    x = np.random.default_rng(0).random(200_000, np.float32)
    (sort_s,) = harness.compare(partial(np.sort, x), settle_s=0)
    true, wrong = program_with_costs(sort_s * 1e9, 1000, x), program_with_costs(1000, 5e6, x)
    with mlrt.profile() as profile:
        for _ in range(10):
            wrong.run_sync(x)

    async def measure() -> None:
        async with mlrt.open_runtime(2) as plain, mlrt.open_runtime(2, feedback=True) as learning:
            sides = {
                "true costs": true.with_options(runtime=plain),
                "wrong costs": wrong.with_options(runtime=plain),
                "wrong costs, compiled with a profile": profile.repartition(wrong).with_options(
                    runtime=plain
                ),
                "wrong costs, with online feedback": wrong.with_options(runtime=learning),
            }
            runs = [partial(program.run_sync, x) for program in sides.values()]
            times = await trio.to_thread.run_sync(
                partial(harness.compare, *runs, repeat=10, rounds=41, settle_s=0)
            )
            for name, run, taken in list(zip(sides, runs, times, strict=True))[1:]:
                np.testing.assert_equal(run(), runs[0]())
                harness.report(name, taken, "true costs", times[0])

    trio.run(measure)


def branches(kernel: str, side: Any, threshold: int | None) -> mlrt.Program:
    """Return four independent uses of `kernel`, on matrices of a fixed, named or unknown side."""
    type = 'tensor<?x?xf32, ["n", "n"]>' if side == "n" else f"tensor<{side}x{side}xf32>"
    operands = "%x#, %x#" if kernel == "np.matmul" else "%x#"
    lines = [f"%y# = {kernel}({operands})".replace("#", str(n)) for n in range(4)]
    params = ", ".join(f"%x{n}: {type}" for n in range(4))
    setting = "" if threshold is None else f"attributes {{mlrt.cost_threshold = {threshold}}}"
    header = f"func.func @main({params}) -> ({', '.join([type] * 4)}) {setting} {{"
    return mlrt.parse("\n".join([header, *lines, "return %y0, %y1, %y2, %y3 }"]))


def partition() -> None:
    """Compare the automatic partition with the better of all-inline and all-parallel."""
    for kernel, sized in itertools.product(("np.matmul", "np.sort"), ("fixed", "named", "unknown")):
        ratios = {}
        for side in (4, 16, 48, 96, 128, 160, 200, 256, 384, 768):
            inputs = np.random.default_rng(0).random((4, side, side), np.float32)
            declared = {"fixed": side, "named": "n", "unknown": "?"}[sized]
            programs = [branches(kernel, declared, limit) for limit in (None, 2**60, 1)]
            with contextlib.ExitStack() as stack:
                placed = [stack.enter_context(harness.on_workers(p, 2)) for p in programs]
                runs = [partial(program.run_sync, *inputs) for program in placed]
                np.testing.assert_equal([runs[1](), runs[2]()], [runs[0]()] * 2)
                repeat = max(1, min(300, 300_000 // side**2))
                auto, *others = harness.compare(*runs, repeat=repeat, rounds=25, settle_s=0)
            ratios[side] = auto / min(others)
        row = "  ".join(f"{side}: {ratio:.2f}" for side, ratio in ratios.items())
        print(f"four {kernel}, {sized} sizes, automatic over the better of the two:\n  {row}")


if __name__ == "__main__":
    sections = {x.__name__: x for x in (overhead, attribution, feedback, partition)}
    for name in sys.argv[1:] or sections:
        sections[name]()
