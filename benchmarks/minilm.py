"""MiniLM from saved bytecode, beside onnxruntime with the same number of threads."""

from __future__ import annotations

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import mlrt
from benchmarks import harness


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "minilm.mlrt")
        mlrt.load(harness.minilm_path()).save(saved)
        loaded = mlrt.load(saved)
        for threads in (1, 2):
            peer = harness.session(harness.minilm_path(), threads)
            with harness.on_workers(loaded, threads) as program:
                for batch, length, repeat in ((1, 16, 20), (1, 128, 5), (16, 128, 1)):
                    inputs = harness.minilm_inputs(batch, length)
                    ours, theirs = (
                        partial(program.run_sync, inputs),
                        partial(peer.run, None, inputs),
                    )
                    np.testing.assert_allclose(
                        ours()["last_hidden_state"], theirs()[0], atol=1e-4, rtol=0
                    )
                    times = harness.compare(ours, theirs, repeat=repeat)
                    what = f"MiniLM {batch}x{length}, {threads} thread(s)"
                    harness.report(what, times[0], "onnxruntime", times[1])

        tracemalloc.start()
        loaded.run_sync(harness.minilm_inputs(16, 128))
        peak = tracemalloc.get_traced_memory()[1]
        largest = 16 * 128 * 1536 * 4
        print(
            f"MiniLM 16x128, peak of live tensors: {peak / 1e6:.1f} MB, "
            f"{peak / largest:.2f} times the largest one"
        )


if __name__ == "__main__":
    main()
