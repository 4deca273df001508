"""MiniLM in a new process, beside onnxruntime: the time to its first result."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import mlrt
from benchmarks import harness

OURS = """import mlrt
call = mlrt.load(sys.argv[1]).run_sync; run = lambda x: [*call(x).values()]
"""
THEIRS = """import onnxruntime
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options); run = lambda x: session.run(None, x)
"""
SCRIPT = """import sys, numpy as np
{}
def embed(*shape):
    ids = np.arange(np.prod(shape)).reshape(shape) + 1000
    return run(dict(input_ids=ids, attention_mask=ids // ids, token_type_ids=0 * ids))[0]
{}
"""
FIRST = "print(*embed(1, 128)[0, -1, :8])"


def run_child(side: str, model: object, work: str, cache: Path, cold: bool = False) -> list[float]:
    """Run the script `side` and then `work` in a new process, and return the numbers printed."""
    if cold:
        shutil.rmtree(cache, ignore_errors=True)
    # Both sides get compiled bytecode, as an installed package has.
    settings = {"MLRT_CACHE_DIR": str(cache), "MLRT_WORKERS": "2", "PYTHONDONTWRITEBYTECODE": ""}
    settings["PYTHONPYCACHEPREFIX"] = str(cache.with_name("bytecode"))
    command = [sys.executable, "-c", SCRIPT.format(side, work), str(model)]
    printed = subprocess.check_output(command, env=os.environ | settings)
    return list(map(float, printed.split()))


def main(folder: Path) -> None:
    mlrt.load(harness.minilm_path()).save(saved := folder / "minilm.mlrt")
    ours = partial(run_child, OURS, saved, cache=folder / "warm")
    theirs = partial(run_child, THEIRS, harness.minilm_path(), cache=folder / "warm")
    np.testing.assert_allclose(ours(FIRST), theirs(FIRST), atol=1e-4)
    sides = ours, partial(ours, cache=folder / "cold", cold=True), theirs
    *times, peer = harness.compare(*(partial(side, FIRST) for side in sides), rounds=5, settle_s=0)
    for state, taken in zip(("warm", "cold"), times, strict=True):
        harness.report(f"to the first result, code cache {state}", taken, "onnxruntime", peer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
