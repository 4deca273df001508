"""Interleaved timing, and the peers and inputs that several benchmarks share."""

from __future__ import annotations

import contextlib
import queue
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime
import trio

import mlrt

ROUNDS = 15
SETTLE_S = 0.1  # onnxruntime's threads spin after a call; let them stop before the other side.


def compare(
    *sides: Callable[[], object], repeat: int = 1, rounds: int = ROUNDS, settle_s: float = SETTLE_S
) -> list[float]:
    """Return each side's median seconds a call.

    The sides take turns. A turn is a pause of `settle_s`, a warm-up call, and `repeat` timed calls.
    """
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, side_times in zip(sides, times, strict=True):
            time.sleep(settle_s)
            side()
            start = time.perf_counter()
            for _ in range(repeat):
                side()
            side_times.append((time.perf_counter() - start) / repeat)
    return [statistics.median(side_times) for side_times in times]


def seconds(value: float) -> str:
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("us", 1e6)
    return f"{value * scale:.3g} {unit}"


def report(what: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{what:44} {seconds(ours):>8}  {peer} {seconds(theirs)}  ratio {ours / theirs:.2f}")


@contextlib.contextmanager
def on_workers(program: mlrt.Program, workers: int) -> Iterator[mlrt.Program]:
    """Bind `program` to a new runtime with `workers` workers, for use from synchronous code."""
    opened: queue.SimpleQueue[mlrt.Runtime] = queue.SimpleQueue()
    finished, future = mlrt.promise()

    async def hold() -> None:
        async with mlrt.open_runtime(workers) as runtime:
            opened.put(runtime)
            await future

    thread = threading.Thread(target=trio.run, args=(hold,))
    thread.start()
    try:
        yield program.with_options(runtime=opened.get())
    finally:
        finished.set(None)
        thread.join()


def session(model: str | bytes, threads: int, optimize: bool = True, parallel: bool = False) -> Any:
    """Return an onnxruntime session. With `parallel`, its threads run different ops at once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    if parallel:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.intra_op_num_threads, options.inter_op_num_threads = 1, threads
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def minilm_path(variant: str = "model") -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{variant}.onnx")


def minilm_inputs(batch: int, length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def chain(length: int, size: int, seed: int = 0) -> tuple[str, list[str]]:
    """Return the text of a chain of random elementwise ops on `size` floats, and their names."""
    names = list(np.random.default_rng(seed).choice(["add", "multiply", "subtract"], length))
    type = f"tensor<{size}xf32>"
    lines = [f"%v{i + 1} = np.{name}(%v{i}, %y)" for i, name in enumerate(names)]
    header = f"func.func @main(%v0: {type}, %y: {type}) -> {type} {{"
    return "\n".join([header, *lines, f"return %v{length}", "}"]), names
