"""MiniLM and ResNet-50 on a device beside PyTorch, and the time that mlrt adds to a launch.

It takes the first accelerator. Without one it takes XLA's CPU device, and smaller batches, which
shows only that it works. Both sides compute in full float32, from inputs on the host to outputs on
the host. It needs `pip install torch transformers onnxscript`, and keeps the export of ResNet-50 in
MLRT_EXPORTS if that is set. With the argument `overhead` it needs none of that.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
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

    target = "cpu" if device.startswith("xla-cpu") else "cuda"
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
    harness.report(f"{name}, on {device}", mine, "PyTorch", peer)


def added_s(call: Callable[[], Any], count: int, replay: bool) -> float:
    """Return the median time of a call, without that from XLA's dispatch to its last result.

    A CPU device empties the host's caches, as a GPU would not. With `replay`, XLA runs only once.
    """
    import jax

    execute, inside, results = jax.stages.Compiled.__call__, [], []

    def timed(compiled: Any, *arrays: Any) -> Any:
        start = time.perf_counter()
        if not (replay and results):
            results[:] = jax.block_until_ready(execute(compiled, *arrays))
        inside.append(time.perf_counter() - start)
        return results.copy()

    async def measure() -> list[float]:
        added = []
        for _ in range(count):
            start = time.perf_counter()
            if not isinstance(outputs := call(), dict):
                await outputs
            added.append(time.perf_counter() - start - inside.pop())
        return added

    with mock.patch.object(jax.stages.Compiled, "__call__", timed):
        return statistics.median(trio.run(measure))


def overhead(name: str, program: mlrt.Program, feed: Any, device: str, count: int) -> None:
    placed = program.with_options(device=device)
    timed = placed.with_options(timeout=60)
    placed(feed)
    ways = {"run_sync": placed.run_sync, "with a timeout": timed.run_sync, "await run": placed.run}
    for replay in (False, True):
        times = (added_s(partial(run, feed), count, replay) for run in ways.values())
        cells = (f"{way} {harness.seconds(s)}" for way, s in zip(ways, times, strict=True))
        print(f"added to a launch of {name}{', replayed' * replay}: {', '.join(cells)}")


def main() -> None:
    device = mlrt.devices()[1]
    print(f"{device} is {device.kind}")
    minilm = mlrt.load(harness.minilm_path())
    weights, x = large_models.noise(64, 64), large_models.noise(1, 64)
    overhead(
        "one layer", mlrt.trace(lambda x: np.tanh(x @ weights), x), {"x": x}, str(device), 2000
    )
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
