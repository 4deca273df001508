"""SavedModels beside TensorFlow, on one thread.

MLRT_TEST_TENSORFLOW names a Python that has TensorFlow. The models are those in the folder
saved_models of MLRT_TEST_ZOO, and some that `tests.frontends.saved_model.oracle` has written to
MLRT_TEST_SAVED_MODELS. Arguments choose the models whose names contain them.
"""

from __future__ import annotations

import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mlrt
from benchmarks import harness
from benchmarks.peers import Feed
from tests.frontends.saved_model.recorded_calls import assert_matches, read_calls

# The batch sizes at which each of the oracle's models is timed.
EXPORTS = {
    "mobilenetv2_keras3": [1],
    "lstm_keras3": [1, 32],
    "transformer_keras3": [1, 16],
    "ranking_keras3": [1, 512],
    "text_keras3": [64],
    "v1_feature_columns": [1, 256],
    "speech": [4],
}
_ROUNDS = 9
_TURN_S = 0.03


def cases() -> Iterator[tuple[Path, int, Feed | None]]:
    """Yield each model's folder with a batch size, and its inputs unless those are to be random."""
    if zoo := os.environ.get("MLRT_TEST_ZOO"):
        for name in ("dtln", "half_plus_two_tf2", "kws"):
            yield Path(zoo, "saved_models", name), 1, None
    if exports := os.environ.get("MLRT_TEST_SAVED_MODELS"):
        for name, batches in EXPORTS.items():
            inputs = read_calls(Path(exports, name))[-1].inputs
            for batch in batches:
                feed = {key: x[np.arange(batch) % len(x)] for key, x in inputs.items()}
                yield Path(exports, name), batch, feed


def random_feed(program: mlrt.Program) -> Feed:
    random = np.random.default_rng(0).standard_normal
    return {
        name: random([size if isinstance(size, int) else 1 for size in spec.shape], np.float32)
        for name, spec in program.inputs.items()
    }


def compare(label: str, folder: Path, feed: Feed | None, ask: Callable[[Any], Any]) -> None:
    """Report the ratio to the faster of TensorFlow's two ways of calling the model."""
    with harness.on_workers(mlrt.load(folder), 1) as program:
        feed = feed or random_feed(program)
        ours = partial(program.run_sync, feed)
        got = ours()
        for name, want in ask((str(folder), feed)).items():
            assert_matches(got[name], want, name)
        start = time.perf_counter()
        ours()
        repeat = max(1, round(_TURN_S / max(time.perf_counter() - start, *ask(1).values())))
        rounds = [
            (*harness.compare(ours, repeat=repeat, rounds=1, settle_s=0), ask(repeat))
            for _ in range(_ROUNDS)
        ]
    mine, theirs = zip(*rounds, strict=True)
    best, way = min((statistics.median(x[way] for x in theirs), way) for way in theirs[0])
    harness.report(label, statistics.median(mine), f"TensorFlow's {way}", best)


def main(python: str) -> None:
    command = [python, "-P", str(Path(__file__).with_name("tensorflow_peer.py"))]
    settings = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=settings, **pipes) as peer:

        def ask(request: Any) -> Any:
            pickle.dump(request, peer.stdin)
            peer.stdin.flush()
            return pickle.load(peer.stdout)

        for folder, batch, feed in cases():
            if not sys.argv[1:] or any(word in folder.name for word in sys.argv[1:]):
                compare(f"{folder.name}, batch of {batch}", folder, feed, ask)


if __name__ == "__main__":
    if tensorflow := os.environ.get("MLRT_TEST_TENSORFLOW"):
        main(tensorflow)
    else:
        print("SavedModels are left out: MLRT_TEST_TENSORFLOW is not set", file=sys.stderr)
