"""Every real model in some folders, beside the fastest peer, on one thread and on two.

The folders are MLRT_TEST_MODELS, MLRT_TEST_ZOO and MLRT_TEST_NETWORKS. Arguments choose the files
whose names contain them. A ratio leaves out 5 µs of mlrt's time, for the Python call itself.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import mlrt
from benchmarks import harness, peers
from benchmarks.peers import Feed

CALL_S = 5e-6
TOYS = ("hello_world", "multi_signature", "while_loop")
# The first input's shape, where a model leaves more than its batch open.
SHAPES = {
    "ppocr_rec": (6, 3, 32, 317),
    "ppocr_v2_det": (1, 3, 640, 480),
    "silero_vad": (1, 576),
    "sklearn_tree": (500, 20),
    "yunet_dynamic": (1, 3, 480, 640),
}
_TURN_S = 0.03


def feed_for(path: Path, program: mlrt.Program) -> Feed:
    rng, feed = np.random.default_rng(0), {}
    for name, spec in program.inputs.items():
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        shape = shape if feed else SHAPES.get(path.stem, shape)
        if spec.dtype.kind in "iu":
            feed[name] = rng.integers(0, 100, shape).astype(spec.dtype)
        else:  # A boolean is then false: a mask that hides nothing.
            feed[name] = (rng.random(shape) * (spec.dtype != bool)).astype(spec.dtype)
    return feed | {"sr": np.array(16000)} if "sr" in feed else feed


def compare(path: Path, loaded: mlrt.Program, feed: Feed, threads: int) -> tuple[float, str]:
    """Return the ratio to the fastest peer, and the cells that describe the comparison."""
    others = peers.all_for(path, feed, threads)
    with harness.on_workers(loaded, threads) as program:
        ours = partial(program.run_sync, feed)
        ours()
        start = time.perf_counter()
        ours()
        repeat = max(1, round(_TURN_S / (time.perf_counter() - start)))
        settle_s = harness.SETTLE_S / 2 * (threads > 1)
        mine, *theirs = harness.compare(
            ours, *others.values(), repeat=repeat, rounds=9, settle_s=settle_s
        )
    best, name = min(zip(theirs, others, strict=True))
    ratio = (mine - CALL_S) / best
    return ratio, f"{harness.seconds(mine)} | {name}, {harness.seconds(best)} | {ratio:.2f}"


def main() -> None:
    variables = ("MLRT_TEST_MODELS", "MLRT_TEST_ZOO", "MLRT_TEST_NETWORKS")
    folders = [Path(os.environ[name]) for name in variables if name in os.environ]
    paths = [x for folder in folders for x in folder.iterdir() if x.suffix in (".onnx", ".tflite")]
    ratios: list[tuple[float, ...]] = []
    print("| model | mlrt, 1 thread | fastest peer | ratio | 2 threads | fastest peer | ratio |")
    for path in sorted(paths, key=lambda path: path.name):
        is_chosen = not sys.argv[1:] or any(word in path.name for word in sys.argv[1:])
        if path.stem.startswith(TOYS) or not is_chosen:
            continue
        try:
            loaded = mlrt.load(path)
        except mlrt.ProgramError as error:
            print(f"{path.name} is left out: {error}", file=sys.stderr)
            continue
        feed = feed_for(path, loaded)
        for got, want in zip(loaded(feed).values(), peers.oracle(path, feed), strict=True):
            tolerance = 1e-3 * np.abs(want.astype(float)).max() + 1e-6
            np.testing.assert_allclose(got, want, 0, tolerance, err_msg=path.name)
        both, cells = zip(*(compare(path, loaded, feed, count) for count in (1, 2)), strict=True)
        ratios.append(both)
        print(f"| {path.name} | {' | '.join(cells)} |", flush=True)
    if ratios:
        one, two = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"| geometric mean | | | {one:.2f} | | | {two:.2f} |")


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    main()
