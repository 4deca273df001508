"""MiniLM and ResNet-50 on a device beside PyTorch, and the time that mlrt adds to a launch.

It takes the first accelerator. Without one it takes XLA's CPU device, and smaller batches, which
shows only that it works. Both sides compute in full float32, from inputs on the host to outputs on
the host. It needs `pip install torch transformers onnxscript`, and keeps the export of ResNet-50 in
MLRT_EXPORTS if that is set. With the argument `overhead` it needs none of that.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import trio

import mlrt
from benchmarks import harness
from tests.frontends.onnx import large_models

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves memory for PyTorch.


def beside_pytorch(name: str, program: mlrt.Program, model: Any, feed: Any, device: str) -> None:
    import torch

    target = "cuda" if device.startswith(("cuda", "rocm")) else "cpu"
    if target == "cuda" and not torch.cuda.is_available():
        sys.exit(f"JAX has {device}, but this build of PyTorch has no GPU")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    model, placed = model.eval().to(target), program.with_options(device=device)

    def ours() -> Any:
        return next(iter(placed(feed).values()))

    def theirs() -> Any:
        with torch.inference_mode():
            inputs = {key: torch.from_numpy(x).to(target) for key, x in feed.items()}
            return model(**inputs)[0].cpu().numpy()

    np.testing.assert_allclose(ours(), want := theirs(), 0, 1e-3 * np.abs(want).max())
    repeat, rounds = (1, 3) if target == "cpu" else (10, harness.ROUNDS)
    mine, peer = harness.compare(ours, theirs, repeat=repeat, rounds=rounds)
    harness.report(f"{name}, on {device}", mine, f"PyTorch on {target}", peer)


def added_s(ways: dict[str, Callable[[], Any]], count: int, replay: bool) -> dict[str, float]:
    """Return each way's median time a launch, without that from XLA's dispatch to its last result.

    A CPU device empties the host's caches, as a GPU would not. With `replay`, XLA runs only once.
    """
    import jax

    execute, inside, results = jax.stages.Compiled.__call__, [], []
    times: dict[str, list[float]] = {way: [] for way in ways}

    def timed(compiled: Any, *arrays: Any) -> Any:
        start = time.perf_counter()
        if not (replay and results):
            results[:] = jax.block_until_ready(execute(compiled, *arrays))
        inside.append(time.perf_counter() - start)
        return results.copy()

    async def measure(names: list[str]) -> None:
        for _, way, _ in itertools.product(range(count // 10), names, range(10)):
            inside.clear()
            start = time.perf_counter()
            if inspect.iscoroutine(outputs := ways[way]()):
                await outputs
            times[way].append((time.perf_counter() - start - sum(inside)) / len(inside))

    with mock.patch.object(jax.stages.Compiled, "__call__", timed):
        trio.run(measure, [way for way in ways if "asyncio" not in way])
        asyncio.run(measure([way for way in ways if "asyncio" in way]))
    return {way: statistics.median(values) for way, values in times.items()}


def bare_launch(placed: mlrt.Program, feed: Any) -> Callable[[], Any]:
    """Return a function that makes the program's one launch with JAX alone, from host to host."""
    import jax

    execute = jax.stages.Compiled.__call__
    with mock.patch.object(jax.stages.Compiled, "__call__", autospec=True) as spy:
        spy.side_effect = execute
        want = list(placed(feed).values())
    ((compiled, *arrays),) = [call.args for call in spy.call_args_list]
    is_wide = any(array.dtype.itemsize == 8 for array in arrays)

    def launch() -> Any:
        with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
            return [np.asarray(result) for result in compiled(*arrays)]

    np.testing.assert_equal(launch()[: len(want)], want)
    return launch


def overhead(name: str, program: mlrt.Program, feed: Any, device: str, count: int) -> None:
    """Report what mlrt adds to JAX's own launch, and to that launch when it waits in the same way.

    JAX can only block. To time out or to await, its users too hand the launch to a thread.
    """
    placed = program.with_options(device=device)
    bare, limited = bare_launch(placed, feed), placed.with_options(timeout=60)
    with ThreadPoolExecutor(1) as pool:
        pairs = {
            "run_sync": (partial(placed, feed), bare),
            "with a timeout": (partial(limited, feed), lambda: pool.submit(bare).result(60)),
            "await, trio": (partial(placed.run, feed), partial(trio.to_thread.run_sync, bare)),
            "await, asyncio": (partial(placed.run, feed), partial(asyncio.to_thread, bare)),
        }
        ways = {way: ours for way, (ours, _) in pairs.items()}
        ways |= {f"JAX {way}": theirs for way, (_, theirs) in pairs.items()}
        for replay in (False, True):
            times = added_s(ways, count, replay)
            print(f"added to a launch of {name}{', replayed' * replay}:")
            for way in pairs:
                over = (times[way] - times[f"JAX {peer}"] for peer in ("run_sync", way))
                blocking, alike = (f"{added * 1e6:5.0f} us" for added in over)
                print(f"  {way:16}{blocking} over blocking JAX, {alike} over JAX that waits so")


def loop_overhead(weights: Any, x: Any, device: str) -> None:
    def repeat(x: Any, trips: Any) -> Any:
        def trip(state: Any) -> Any:
            return state[0] + 1, np.tanh(state[1] @ weights)

        return mlrt.while_loop(lambda state: state[0] < trips, trip, (np.int64(0), x))[1]

    placed = mlrt.trace(repeat, x, np.int64(0)).with_options(device=device, timeout=60)
    placed(x, 1)
    (added,) = added_s({"await": partial(placed.run, x, 100)}, 20, replay=False).values()
    print(f"added to each launch of a loop, awaited with a timeout: {harness.seconds(added)}")


def main() -> None:
    device = mlrt.devices()[1]
    print(f"{device} is {device.kind}")
    minilm = mlrt.load(harness.minilm_path())
    weights, x = large_models.noise(64, 64), large_models.noise(1, 64)
    overhead(
        "one layer", mlrt.trace(lambda x: np.tanh(x @ weights), x), {"x": x}, str(device), 1000
    )
    loop_overhead(weights, x, str(device))
    overhead("MiniLM", minilm, harness.minilm_inputs(1, 8), str(device), 100)
    if sys.argv[1:] == ["overhead"]:
        return
    import transformers

    batch = 2 if device.kind == "cpu" else 32
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    feed = harness.minilm_inputs(batch, 128)
    beside_pytorch(f"MiniLM, {batch}x128", minilm, model, feed, str(device))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("MLRT_EXPORTS", scratch))
        resnet = mlrt.load(large_models.exported("resnet", True, folder)[0])
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    feed = {"pixel_values": large_models.noise(batch, 3, 224, 224)}
    beside_pytorch(f"ResNet-50, batch {batch}", resnet, model, feed, str(device))


if __name__ == "__main__":
    main()
