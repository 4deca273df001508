"""Functions that read one row of a model's result, beside the same model computing all rows.

    python -m benchmarks.needed_rows

The decoder's rows need the folder that `export_decoders` has filled, in MLRT_TEST_DECODERS.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mlrt
from benchmarks import decoders, harness

Feed = dict[str, np.ndarray]


def measure(what: str, path: str, feed: Feed, select: Callable[[Any], Any]) -> None:
    """Time `select` of the model's first result. Its other results are returned whole."""
    model = mlrt.load(path)

    def traced(*inputs: Any) -> list[Any]:
        first, *others = model.run_sync(*inputs).values()
        return [select(first), *others]

    inputs = [feed[name] for name in model.inputs]
    narrowed = mlrt.trace(traced, *model.inputs.values())
    for threads in (1, 2):
        peer = partial(harness.session(path, threads).run, None, feed)
        bind = partial(harness.on_workers, workers=threads)
        with bind(narrowed) as program, bind(model) as whole:
            ours, all_rows = (partial(x.run_sync, *inputs) for x in (program, whole))
            np.testing.assert_allclose(next(iter(ours().values())), select(peer()[0]), atol=2e-3)
            times = harness.compare(ours, all_rows, peer, rounds=5)
        cells = [what, threads, *map(harness.seconds, times), f"{times[0] / times[2]:.2f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    print("| work | threads | mlrt | mlrt, all rows | onnxruntime | ratio |")
    for batch in (1, 16):
        what, feed = f"MiniLM's first token, {batch}x128", harness.minilm_inputs(batch, 128)
        measure(what, harness.minilm_path(), feed, lambda hidden: hidden[:, 0])
    if not (folder := os.environ.get("MLRT_TEST_DECODERS")):
        print("The decoder is skipped: MLRT_TEST_DECODERS is not set.")
        return
    feed = decoders.feed_of(decoders.text(128), decoders.EMPTY)
    what, path = "SmolLM2-135M's last logits, 128 tokens", str(Path(folder, "smol.onnx"))
    measure(what, path, feed, lambda logits: logits[:, -1])


if __name__ == "__main__":
    main()
